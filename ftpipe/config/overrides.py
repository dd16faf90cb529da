"""Parsing `key=value` overrides with Hydra's grammar, falling back to plain text for settings that take text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from os import PathLike, fspath
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from ftpipe.config.other_trainer_names import equivalent_of
from ftpipe.config.recipe_lookup import DEEPEST, MAX_BYTES, MOST_VALUES, interpolates_too_deeply
from ftpipe.config.schema import LINKS, setting_for, shortened, takes_text
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.setting_declarations import shown
from ftpipe.runs.shared_recipe import escaped

COMMAND_LINE = "on the command line"
_TAKE_PATHS = ("data.path", "data.eval_path", "data.images_dir", "recipe", *LINKS)
_THROUGH_LINKS = re.compile(rf"([+~]*)((?:(?:{'|'.join(map(re.escape, LINKS))})\.)+)")
_KEEP_THEIR_TYPE = ("data.filter.", "data.template_args.")
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)


@dataclass(frozen=True)
class ParsedOverride:
    """One override from the command line, parsed."""

    key: str
    # The same override in a form that Hydra is sure to parse.
    line: str
    parsed: Override

    @property
    def value(self) -> Any:
        return self.parsed.value()

    @property
    def is_for_hydra(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))


def parse_overrides(lines: Sequence[str], parser: OverridesParser, *, sweep: bool) -> list[ParsedOverride]:
    return [_parse_linked(line, parser, sweep) for line in lines]


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(value: Any, write_text: Callable[[str], str] = lambda text: quoted(escaped(text))) -> str:
    """Format a Python value for use in a Hydra override, by default escaping `${` to prevent interpolation."""
    inner = partial(literal, write_text=write_text)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{inner(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(inner, value))}]"
    if isinstance(value, str | PathLike):
        return write_text(fspath(value))
    # NumPy's numbers and arrays.
    return inner(value.tolist()) if hasattr(value, "tolist") else shown(value)


def requoted(line: str) -> str:
    """Rewrite a Hydra override to use quotes instead of backslash escapes, which ftpipe would read literally."""
    if "\\" not in line or not isinstance(value := OverridesParser.create().parse_override(line).value(), str):
        return line
    return f"{line.partition('=')[0]}={quoted(value)}"


def _parse_linked(line: str, parser: OverridesParser, sweep: bool) -> ParsedOverride:
    """Parse an override whose key may address a nested recipe, such as model.recipe.data.system."""
    if not (match := _THROUGH_LINKS.match(line)):
        return _parse(line, parser, sweep)
    own = _parse(match[1] + line[match.end() :], parser, sweep)
    whole = match[0] + own.line.lstrip("+~")
    return ParsedOverride(match[2] + own.key, whole, parser.parse_override(whole))


def _parse(line: str, parser: OverridesParser, sweep: bool) -> ParsedOverride:
    _, equals, text = line.partition("=")
    key = key_of(line)
    if not equals and not line.startswith("~"):
        raise InputError(
            f"Cannot read '{line}': settings are written key=value, such as data.path=mine.jsonl or "
            "+recipe=quickstart. Put quotes around a value that holds spaces. See ftpipe --help."
        )
    is_text = key == "recipe" or takes_text(key)
    if len(line) > MAX_BYTES:
        raise InputError(f"The value of {key[:100]} is over 1 MB. Is it data? That goes in a file, named by data.path.")
    if interpolates_too_deeply(text):
        raise InputError(f"The value of {key} is nested over {DEEPEST} levels deep. Check each ${{ in it.")
    if excess := _excess_in(text):
        # Prose has commas too, and brackets that never close.
        if is_text and not text.startswith(("[", "{")):
            return _as_text(line, parser)
        raise InputError(f"The value of {key} {excess}.")
    try:
        parsed = parser.parse_override(line)
    except (HydraException, ValueError, OverflowError) as error:
        _refuse_foreign_name(key)
        if not is_text or (key in _TAKE_PATHS and text.startswith("[") and text.endswith("]")):
            raise InputError(
                f"Cannot read {shortened(line)}: {first_line(error)}. Inside a list or mapping, quote each value that "
                """holds spaces, accents or punctuation: "data.path=['año 1.jsonl','b=2.jsonl']"."""
            ) from None
        return _as_text(line, parser)
    if parsed.is_sweep_override():
        if sweep:
            return ParsedOverride(key, line, parsed)
        _refuse_foreign_name(key)
        if is_text and (key not in _TAKE_PATHS or ", " in text):
            return _as_text(line, parser)
        raise InputError(
            f"{line} gives several values. Add -m to sweep over them, write {key}=[{text}] for a list, "
            f"""or "{key}='{text}'" for one value."""
        )
    if is_text and equals and _was_reinterpreted(key, text, parsed.value(), sweep):
        return _as_text(line, parser)
    return ParsedOverride(key, line, parsed)


def _excess_in(value: str) -> str:
    """Say how a value is too large for Hydra's parser, which would overflow its stack or take minutes."""
    marks = re.findall(r"[][(){},]", _QUOTED.sub("", value))
    if marks.count(",") >= MOST_VALUES:
        return f"has over {MOST_VALUES:,} items. Give fewer; for many files, name their folder or a glob"
    if max(accumulate((mark in "[({") - (mark in "])}") for mark in marks), default=0) > DEEPEST:
        return f"is nested over {DEEPEST} levels deep. Check its brackets"
    return ""


def _refuse_foreign_name(key: str) -> None:
    # A key from another trainer often comes with that trainer's syntax. The wrong key is the more useful error.
    if equivalent_of(key) and not key.startswith("hydra"):
        setting_for(key, COMMAND_LINE)


def _was_reinterpreted(key: str, text: str, value: Any, sweep: bool) -> bool:
    """Return whether Hydra's parser altered a text setting's value, such as reading revision=007 as 7."""
    if isinstance(value, str):
        # Hydra drops the backslash from \( and the like. A sweep needs \, for a comma, and a path may need \=.
        is_escaped = "\\" in text and text[0] not in "'\"" and key not in _TAKE_PATHS
        return is_escaped and not (sweep and "\\," in text)
    if value is None or key.startswith(_KEEP_THEIR_TYPE):
        return False
    if isinstance(value, list | dict):
        return key not in _TAKE_PATHS and not key.startswith("vars.")
    # A var keeps its type unless that would change how it is spelled.
    return not key.startswith("vars.") or text != shown(value)


def _as_text(typed: str, parser: OverridesParser) -> ParsedOverride:
    head, _, text = typed.partition("=")
    line = f"{head}={quoted(text)}"
    try:
        return ParsedOverride(key_of(line), line, parser.parse_override(line))
    except HydraException as error:
        raise InputError(f"Cannot read the key {head}: {first_line(error)}.") from None


def key_of(override: str) -> str:
    """Return the key of a line such as `+data.path=rows.csv`."""
    return override.partition("=")[0].lstrip("+~")
