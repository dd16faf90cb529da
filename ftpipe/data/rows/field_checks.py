"""Reporting the fields of a data file that training would ignore, with the command-line setting that fixes each."""

import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from ftpipe.data.messages import images_in
from ftpipe.data.rows.column_roles import OPTIONAL_COLUMNS, Columns, Shape, columns_named_in
from ftpipe.data.rows.records import Payload, Record, RowError, comparable, parse_record
from ftpipe.data.rows.unused_fields import OPTION, Kind, LeftoverKinds, is_bookkeeping
from ftpipe.pipeline.errors import InputError

_MOST_KINDS, _MOST_NAMES, _LONGEST_CLASS = 6, 12, 40
_PYTHON_LITERAL = re.compile(r"[\[{]+'.*[\]}]", re.DOTALL)
_BAD_VERDICT = re.compile(r"0(\.0)?|-.*|false|no|bad|wrong|incorrect|negative|rejected|undesirable|(thumbs_)?down")
_WRITTEN_OUT = {Kind.JSON, Kind.LIST, Kind.LITERAL}
_THOUGHT = re.compile(r"(^|_)(cot|reasoning|thinking|thoughts?|rationale)($|_)")


def with_leftovers(shape: Shape, sample: Sequence[Payload]) -> Shape:
    """Return the column mapping with notes on the `sample` rows: their unused fields, optional columns and images."""
    kinds: LeftoverKinds = {}
    records, has_images = [], False
    for payload in sample:
        # A broken row is reported only when training reaches it.
        with suppress(RowError):
            records.append(record := parse_record(payload))
            content, leftovers = shape.read_with_leftovers(record)
            has_images |= bool(images_in(getattr(content, "messages", [])))
            for name, kind in leftovers:
                seen = kinds.setdefault(name, [])
                if kind not in seen and len(seen) < _MOST_KINDS:
                    seen.append(kind)
    others = [name for name in kinds if not is_bookkeeping(name)]
    if "text" in shape.columns and len(others) == 1 and _has_few_short_values(records, others[0]):
        kinds[others[0]].append(Kind.CLASS)
    for role, name in shape.columns.items():
        values = [value for record in records if isinstance(value := record.get(name), str)]
        literals = [value for value in values if _PYTHON_LITERAL.fullmatch(value) and not _is_parsed(value, role)]
        if 2 * len(literals) > len(records):
            kinds.setdefault(name, []).append(Kind.LITERAL)
    taken = {name for record in records for name in record if record[name]} - {*kinds, *shape.columns.values()}
    optional = {role: name for role, names in OPTIONAL_COLUMNS.items() for name in names if name in taken}
    if shape.columns.get("prompt") != "instruction":
        optional.pop("context", None)
    if shape.is_text:
        optional.clear()
    return replace(shape, leftovers=kinds, optional=optional, has_images=has_images)


def _is_parsed(literal: str, role: str) -> bool:
    """Return whether a cell holding a Python literal will be parsed, as messages are, and not trained on as text."""
    is_conversation = re.match(r"\[\{'(role|content|from|value)'", literal)
    return role in ("messages", "tools", "history", "images") or bool(is_conversation)


def _has_few_short_values(records: list[Record], name: str) -> bool:
    values = [str(record.get(name)) for record in records]
    return 1 < len(set(values)) <= len(values) / 2 and max(map(len, values)) <= _LONGEST_CLASS


def unused_names(shapes: Sequence[Shape], filtered: Collection[str]) -> str:
    """Return the names of the fields that training does not use, separated by commas."""
    leftovers = {name: kinds for shape in shapes for name, kinds in shape.leftovers.items()}
    names = [name for name, kinds in leftovers.items() if name not in filtered and _WRITTEN_OUT.isdisjoint(kinds)]
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def unread_columns(shape: Shape) -> list[str]:
    """Return the names of the file's columns that are not read at all."""
    # A name with a space is that of a field inside a column, such as "id of a message".
    names = [name for name in shape.leftovers if " " not in name and name not in shape.columns.values()]
    return [name for name in names if _WRITTEN_OUT.isdisjoint(shape.leftovers[name])]


def known_columns(shapes: Sequence[Shape]) -> set[str]:
    sources = [source for shape in shapes for source in (*shape.columns.values(), *shape.optional.values())]
    used = {name for source in sources for name in columns_named_in(source)}
    return used.union(*(shape.leftovers for shape in shapes))


def check_leftovers(shape: Shape, place: str, filtered: Collection[str]) -> list[str]:
    """Refuse a file if ignoring its unused fields would harm training, and return warnings for milder cases."""
    # A user who names columns has said that the other columns are not wanted.
    leftovers = {name: kinds for name, kinds in shape.leftovers.items() if shape.detected and name not in filtered}
    as_it_is, warnings = overrides_for(shape.columns | shape.optional), []
    if any(Kind.THREAD in kinds for kinds in leftovers.values()):
        raise InputError(
            f"{place} has a role beside each text, so each row seems to be one turn. Join each conversation's turns "
            f"into one row of messages or, to learn the texts alone: {as_it_is}"
        )
    for name, kinds in leftovers.items():
        what = name if " " in name else f"the column {name}"
        verdicts = [kind.removeprefix(Kind.VERDICT) for kind in kinds if kind.startswith(Kind.VERDICT)]
        if Kind.CLASS in kinds:
            raise InputError(
                f"{place} could be read in several ways. Say which to use:\n"
                f"  {overrides_for({'prompt': shape.columns['text'], 'answer': name})}   (learn to give the {name})\n"
                f"  {as_it_is}   (learn the text alone)"
            )
        if len(verdicts) > 1 or any(map(_BAD_VERDICT.fullmatch, verdicts)):
            advice = _verdict_advice(name, verdicts)
            raise InputError(f"{place}: {what} {advice}\n  To train on every answer: {as_it_is}")
        if Kind.LIST in kinds or Kind.LITERAL in kinds:
            raise InputError(
                f"{place}: {what} holds {'lists' if Kind.LIST in kinds else 'Python literals'}, which would be trained "
                f"with their brackets and quotes. Save it as text or, if that is meant, name the columns: {as_it_is}"
            )
        if Kind.JSON in kinds:
            warnings.append(f"{place}: {what} holds objects, which are trained as JSON. To confirm that: {as_it_is}")
        elif Kind.TEST_SPLIT in kinds and Kind.QUIET in kinds:
            advice = "To leave them out: data.filter.split=train"
            warnings.append(f"{place}: {what} marks test rows among the others. {advice}")
        elif Kind.TEXT in kinds and " " in name:
            using = "To use it, move it into the message's content."
            warnings.append(f"{place}: {what} holds text that is not trained on. {using} To leave it out: {as_it_is}")
    if names := [name for name, kinds in leftovers.items() if Kind.TEXT in kinds and " " not in name]:
        what = f"the column {names[0]} holds" if len(names) == 1 else f"the columns {', '.join(names)} hold"
        using = overrides_for(using_also(shape.columns | shape.optional, names))
        warnings.append(
            f"{place}: {what} text that is not trained on.\n  To use it: {using}\n  To leave it out: {as_it_is}"
        )
    return warnings


def _verdict_advice(name: str, verdicts: list[str]) -> str:
    problem = f"rates the answers ({', '.join(verdicts)}), and all would be learnt alike, bad ones too."
    if " " in name:
        return f'{problem} Give the turns that should not be learnt "weight": 0, and remove that key.'
    values = set(map(comparable, verdicts))
    if values <= {0, 1}:
        keep = shlex.quote(f"data.filter.{name}=true")
        return f"{problem}\n  To learn from both kinds: objective=kto\n  To keep the good rows: {keep}"
    wanted = ">=LOWEST" if all(isinstance(value, float) for value in values) else "VALUE"
    return f"{problem}\n  To keep some rows: {shlex.quote(f'data.filter.{name}={wanted}')}"


def overrides_for(columns: Columns) -> str:
    """Return the shell-quoted `data.columns` arguments that select these columns."""
    return " ".join(shlex.quote(f"data.columns.{role}={' '.join(source.split())}") for role, source in columns.items())


def using_also(columns: Columns, names: list[str]) -> Columns:
    """Extend a column mapping to use the columns `names` too, as reasoning or as part of the prompt."""
    if "answer" in columns and "reasoning" not in columns and (thoughts := list(filter(_THOUGHT.search, names))):
        columns, names = {**columns, "reasoning": thoughts[0]}, [name for name in names if name != thoughts[0]]
    role = next((role for role in ("text", "prompt") if role in columns), "system")
    current = columns.get(role, "")
    before = [f"{{{name}}}" for name in names if not OPTION.fullmatch(name)]
    after = [f"{name[-1].upper()}) {{{name}}}" for name in names if OPTION.fullmatch(name)]
    parts = [*before, current if "{" in current or not current else f"{{{current}}}", *after]
    return {**columns, role: " ".join(filter(None, parts))} if names else columns
