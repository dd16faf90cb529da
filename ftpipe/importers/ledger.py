"""The account of a translation, in which every key of the config ends in one of four lists."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from math import isfinite
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ftpipe.config.recipe_files import MAX_BYTES
from ftpipe.config.schema import GROUPS, SETTINGS, checked
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.settings import shown

T = TypeVar("T")
# What the user has still to fill in. A recipe that holds it does not run.
MISSING = "???"
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a mapping"}
_LONGEST_SHOWN = 60


class Verdict(Enum):
    TRANSLATED = "Translated"
    NEEDLESS = "Needless here"
    DIFFERS = "Differs in meaning"
    CANNOT = "Cannot be done"


# Keys or patterns with spaces between them, and the reason.
Rules = Mapping[Verdict, Mapping[str, str]]


@dataclass(frozen=True)
class Entry:
    verdict: Verdict
    # Empty where the trainer's default is what counts.
    keys: tuple[str, ...]
    settings: dict[str, Any]
    reason: str


@dataclass
class Ledger:
    config: Path
    trainer: str = ""
    # By our keys. A group's name holds its choice.
    settings: dict[str, Any] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)

    def under(self, verdict: Verdict) -> list[Entry]:
        return [entry for entry in self.entries if entry.verdict is verdict]


class Keys:
    """One mapping of the config. Reading a key does not account for it: only a verdict does."""

    def __init__(self, tree: Mapping[Any, Any], ledger: Ledger, prefix: str = "") -> None:
        self.tree = {str(key): value for key, value in tree.items()}
        self.ledger, self._prefix = ledger, prefix
        self._open = dict.fromkeys(self.tree)

    def __contains__(self, key: str) -> bool:
        return self.tree.get(key) not in (None, "", [], {})

    def first(self, names: str) -> str:
        """Of several names for one setting, return the first that the config uses."""
        return next((name for name in names.split() if name in self), names.split()[0])

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.tree[key] if key in self else None
        if value is None or isinstance(value, kind):
            return value
        self._refuse(key, _KINDS[kind])
        return None

    def on(self, key: str) -> bool:
        return bool(self.get(key, bool))

    def number(self, key: str, default: float = 0) -> float:
        if key not in self:
            return default
        try:
            # YAML reads 2e-5 as text.
            value = float(str(self.tree[key]))
        except ValueError:
            value = float("nan")
        if isfinite(value):
            return int(value) if value.is_integer() else value
        self._refuse(key, "a number")
        return default

    def names(self, key: str) -> list[str]:
        """Read a list, or text with commas."""
        value = self.tree[key] if key in self else []
        items = value.split(",") if isinstance(value, str) else value
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return [name for item in items if (name := str(item).strip())]
        self._refuse(key, "a list of names")
        return []

    def inner(self, key: str) -> "Keys":
        """Open a mapping, whose keys are then accounted for one by one."""
        tree = self.get(key, dict)
        if tree:
            self._open.pop(key, None)
        return Keys(tree or {}, self.ledger, f"{self._prefix}{key}.")

    def items(self, key: str, bare: str = "path") -> list["Keys"]:
        """Open a list of mappings. An item that is plain text counts as the value of `bare`."""
        value = self.tree[key] if key in self else []
        items = [{bare: each} if isinstance(each, str) else each for each in value] if isinstance(value, list) else []
        if not items and value:
            items = [{bare: value} if isinstance(value, str) else value]
        if not all(isinstance(item, dict) for item in items):
            self._refuse(key, "a list of mappings")
            return []
        if items:
            self._open.pop(key, None)
        return [Keys(item, self.ledger, f"{self._prefix}{key}[{at}].") for at, item in enumerate(items)]

    def translate(self, keys: str, settings: Mapping[str, Any], note: str = "") -> None:
        """Set our settings. Without any of `keys` in the config, they spell out the trainer's default."""
        self._enter(Verdict.TRANSLATED, keys, settings, note)

    def copy(self, key: str, ours: str, default: Any = None) -> None:
        """Translate a key that means the same as ours. `default` is the trainer's, where ours is another."""
        if key in self or default is not None:
            self.translate(key, {ours: self.tree[key] if key in self else default})

    def copy_number(self, key: str, ours: str, default: float | None = None) -> None:
        # Reading comes first, since it removes a value that is no number.
        value = self.number(key, default or 0)
        if key in self or default is not None:
            self.translate(key, {ours: value})

    def needless(self, keys: str, reason: str) -> None:
        if left := " ".join(key for key in keys.split() if key in self._open and key in self):
            self._enter(Verdict.NEEDLESS, left, {}, reason)

    def differs(self, keys: str, reason: str, settings: Mapping[str, Any] | None = None) -> None:
        self._enter(Verdict.DIFFERS, keys, settings or {}, reason)

    def cannot(self, keys: str, reason: str, settings: Mapping[str, Any] | None = None) -> None:
        self._enter(Verdict.CANNOT, keys, settings or {}, reason)

    def close(self, *tables: Rules) -> None:
        """Give a verdict on each key that is left."""
        rules = [
            (pattern, verdict, reason)
            for table in tables
            for verdict, reasons in table.items()
            for patterns, reason in reasons.items()
            for pattern in patterns.split()
        ]
        unknown = (Verdict.CANNOT, "ftpipe does not know it. Check its spelling, or remove it if it does not matter.")
        for key in list(self._open):
            verdict, reason = next((rule[1:] for rule in rules if fnmatchcase(key, rule[0])), unknown)
            if key not in self:
                verdict, reason = Verdict.NEEDLESS, "Left empty."
            # An unknown key that is false may well switch something off.
            elif self.tree[key] in (False, "none", "no") and reason != unknown[1] and verdict is not Verdict.NEEDLESS:
                verdict, reason = Verdict.NEEDLESS, "Switched off."
            self.ledger.entries.append(Entry(verdict, (self._prefix + key,), {}, reason))
        self._open.clear()

    def _refuse(self, key: str, wanted: str) -> None:
        self.cannot(key, f"It must be {wanted}, and is {brief(self.tree[key])}.")
        self.tree[key] = None

    def _enter(self, verdict: Verdict, keys: str, settings: Mapping[str, Any], reason: str) -> None:
        present = [key for key in keys.split() if key in self]
        accepted = {}
        for ours, value in settings.items():
            try:
                if value != MISSING and ours not in GROUPS:
                    checked(SETTINGS[ours], value, "translated")
                accepted[ours] = value
            except InputError as error:
                verdict, reason = Verdict.CANNOT, str(error).replace(" (translated)", "")
        self.ledger.settings |= accepted
        self.ledger.entries.append(Entry(verdict, tuple(self._prefix + key for key in present), accepted, reason))
        for key in present:
            self._open.pop(key, None)


def brief(value: Any) -> str:
    text = shown(value) if isinstance(value, str | int | float) else str(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


_DEEPEST, _MOST_VALUES = 30, 200_000


def read_config(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return a YAML or JSON file's mapping, and the keys that it sets more than once. The last of those counts."""
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over 1 MB, which is too large for a config. Is it a data file?")
        tree, names = (_from_json if path.suffix.lower() == ".json" else _from_yaml)(path.read_bytes())
        _check_size(tree)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not plain YAML: {error.problem}.") from None
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error).rstrip('.')}.") from None
    if not isinstance(tree, dict) or not tree:
        raise InputError(f"{path} holds no mapping of settings.")
    return {str(key): value for key, value in tree.items()}, [name for name, n in Counter(names).items() if n > 1]


def _from_json(content: bytes) -> tuple[Any, list[str]]:
    names: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # The outermost one is read last.
        names[:] = [name for name, _ in pairs]
        return dict(pairs)

    return json.loads(content, object_pairs_hook=mapping), names


def _from_yaml(content: bytes) -> tuple[Any, list[str]]:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        # Deep nesting takes the parser minutes.
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST:
            raise ValueError(f"it is nested over {_DEEPEST} levels deep")
    root = yaml.compose(content, yaml.SafeLoader)
    # Before the aliases are expanded, which can take gigabytes.
    _check_size(root)
    keys = [key for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
    return yaml.safe_load(content), [key.value for key in keys if isinstance(key, yaml.ScalarNode)]


def _check_size(root: Any) -> None:
    waiting = [(root, 0)]
    for seen, (value, depth) in enumerate(waiting):
        if depth > 2 * _DEEPEST or seen > _MOST_VALUES or len(waiting) > _MOST_VALUES:
            raise ValueError("its values are too many or too deeply nested, once aliases are expanded")
        inner = value.value if isinstance(value, yaml.Node) else [*value.values()] if isinstance(value, dict) else value
        waiting += [(each, depth + 1) for each in inner] if isinstance(inner, list | tuple) else []


def located(name: str, config: Path) -> Path:
    """Find what a config names, if it exists. Trainers run in a project's root: here, or a folder above the config."""
    for folder in (Path(), *config.absolute().parents):
        if exists(folder / name):
            return folder / name
    return Path(name)


def exists(path: Path) -> bool:
    # Unlike Path.exists, this is false for a name that no file can have.
    return os.path.exists(path)  # noqa: PTH110


def from_here(name: str, config: Path) -> str:
    """Return a config's path as seen from the current folder. A Hub id, or what is not found, stays as it is."""
    found = located(name, config)
    if found == Path(name):
        return name
    return (found.relative_to(Path.cwd()) if found.is_relative_to(Path.cwd()) else found).as_posix()
