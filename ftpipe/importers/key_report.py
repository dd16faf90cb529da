"""Reading another trainer's config, and recording what became of each key so that none is silently ignored."""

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

from ftpipe.config.recipe_lookup import DEEPEST, MAX_BYTES, is_too_deep
from ftpipe.config.schema import GROUPS, SETTINGS, alternatives, checked
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.setting_declarations import shown

T = TypeVar("T")
# Marks a value that the user must still fill in. A recipe that holds it does not run.
MISSING = "???"
OFF = "Switched off."
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "a mapping"}
_LONGEST_SHOWN = 60
_MOST_VALUES = 200_000


class Verdict(Enum):
    TRANSLATED = "Translated"
    NEEDLESS = "Needless here"
    DIFFERS = "Differs in meaning"
    CANNOT = "Cannot be done"


# Under each verdict, keys or wildcard patterns (separated by spaces) with the reason to show for them.
VerdictRules = Mapping[Verdict, Mapping[str, str]]


@dataclass(frozen=True)
class KeyVerdict:
    """One entry in the import report: some config keys, their outcome, and the ftpipe settings that they became."""

    verdict: Verdict
    # Empty if the entry is about a default of the trainer's.
    keys: tuple[str, ...]
    settings: dict[str, Any]
    reason: str


@dataclass
class Ledger:
    """The result of importing a config: the ftpipe settings, and a report of what became of each original key."""

    config: Path
    trainer: str
    # The trainer's names for each of ftpipe's settings, from config/other_trainer_names.py. The usual one comes first.
    names: Mapping[str, str]
    # By ftpipe's keys. A group's name, such as "method", holds the choice.
    settings: dict[str, Any] = field(default_factory=dict)
    entries: list[KeyVerdict] = field(default_factory=list)

    def under(self, verdict: Verdict) -> list[KeyVerdict]:
        return [entry for entry in self.entries if entry.verdict is verdict]


class Keys:
    """Reads one section of another trainer's config, and records what became of each key for the import report.

    Reading a value records nothing. A `keys` argument is a space-separated string of key names, and names that the
    config lacks are ignored.
    """

    def __init__(self, tree: Mapping[Any, Any], ledger: Ledger, prefix: str = "") -> None:
        self.tree = {str(key): value for key, value in tree.items()}
        self.ledger, self._prefix = ledger, prefix
        # The recipe's settings that have been translated, from any mapping of the config.
        self.settings = ledger.settings
        self._open = dict.fromkeys(self.tree)

    def __contains__(self, key: str) -> bool:
        return self.tree.get(key) not in (None, "", [], {})

    def has_any(self, keys: str) -> bool:
        return any(key in self for key in keys.split())

    def name(self, ours: str) -> str:
        """Return the other trainer's usual name for the ftpipe setting `ours`, or "" if there is none."""
        return self.ledger.names[ours].partition(" ")[0]

    def all_names(self, *ours: str) -> str:
        """Return all of the trainer's names for the ftpipe settings in `ours`, separated by spaces."""
        return " ".join(self.ledger.names[each] for each in ours)

    def first(self, names: str) -> str:
        """Of several names for one setting, return the first that the config uses."""
        return next((name for name in names.split() if name in self), names.split()[0])

    def get(self, key: str, kind: type[T]) -> T | None:
        """Return a key's value, or None if it is unset. A value of the wrong type is reported and gives None."""
        value = self.tree[key] if key in self else None
        if value is None or isinstance(value, kind):
            return value
        self._refuse(key, _KINDS[kind])
        return None

    def on(self, keys: str) -> bool:
        """Return whether any of `keys` is true."""
        return any(self.get(key, bool) for key in keys.split())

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
        """Read a list of names, which may be written as comma-separated text."""
        value = self.tree[key] if key in self else []
        items = value.split(",") if isinstance(value, str) else value
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return [name for item in items if (name := str(item).strip())]
        self._refuse(key, "a list of names")
        return []

    def texts(self, key: str) -> list[str]:
        """Read a list of texts whose spaces count, such as tokens."""
        items = self.get(key, list) or []
        if all(isinstance(item, str) for item in items):
            return items
        self._refuse(key, "a list of texts")
        return []

    def inner(self, key: str) -> "Keys":
        """Return a reader for a nested section. The caller must `close` it to report its unhandled keys."""
        tree = self.get(key, dict)
        if tree:
            self._open.pop(key, None)
        return Keys(tree or {}, self.ledger, f"{self._prefix}{key}.")

    def items(self, key: str) -> list["Keys"]:
        """Return a reader for each dict in the list under `key`. A plain string is read as {"path": string}."""
        value = self.tree[key] if key in self else []
        listed = value if isinstance(value, list) else [value] if value else []
        items = [{"path": each} if isinstance(each, str) else each for each in listed]
        if not all(isinstance(item, dict) for item in items):
            self._refuse(key, "a list of mappings")
            return []
        if items:
            self._open.pop(key, None)
        return [Keys(item, self.ledger, f"{self._prefix}{key}[{at}].") for at, item in enumerate(items)]

    def translate(self, keys: str, settings: Mapping[str, Any], note: str = "") -> None:
        """Add `settings` to the recipe, and report them as the translation of the config's `keys`."""
        # If the config has none of `keys`, the settings are reported as the other trainer's defaults.
        self._enter(Verdict.TRANSLATED, keys, settings, note)

    def switch(self, keys: str, settings: Mapping[str, Any], otherwise: str = OFF) -> None:
        """Add `settings` to the recipe if any flag in `keys` is true, or else report the flags as unneeded."""
        if self.on(keys):
            self.translate(keys, settings)
        self.needless(keys, otherwise)

    def only(self, allowed: Mapping[str, tuple[object, ...]], reason: str) -> None:
        """Report each config key in `allowed` as unsupported, unless its value is one of those listed for it."""
        for key, values in allowed.items():
            if key in self and self.tree[key] not in values:
                self.cannot(key, reason)
            self.needless(key, reason)

    def copy(self, ours: str, default: Any = None, key: str = "") -> None:
        """Copy a value unchanged from the imported config to the ftpipe setting `ours`.

        Pass `default` if the other trainer's default differs from ftpipe's. Pass `key` if the other trainer's name for
        the setting is not in config/other_trainer_names.py.
        """
        key = key or self.name(ours)
        is_number = bool({int, float} & set(alternatives(SETTINGS[ours].type)))
        # Reading comes first, since it removes a value that is no number.
        value = self.number(key, default or 0) if is_number else self.tree[key] if key in self else default
        if key in self or default is not None:
            self.translate(key, {ours: value})

    def needless(self, keys: str, reason: str) -> None:
        """Report these config keys as unneeded in ftpipe, skipping any that are already reported."""
        if left := " ".join(key for key in keys.split() if key in self._open and key in self):
            self._enter(Verdict.NEEDLESS, left, {}, reason)

    def differs(self, keys: str, reason: str, settings: Mapping[str, Any] | None = None) -> None:
        self._enter(Verdict.DIFFERS, keys, settings or {}, reason)

    def cannot(self, keys: str, reason: str, settings: Mapping[str, Any] | None = None) -> None:
        self._enter(Verdict.CANNOT, keys, settings or {}, reason)

    def close(self, *tables: VerdictRules) -> None:
        """Report every config key that is still unhandled, using the first matching pattern in `tables`."""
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
                verdict, reason = Verdict.NEEDLESS, OFF
            self.ledger.entries.append(KeyVerdict(verdict, (self._prefix + key,), {}, reason))
        self._open.clear()

    def located(self, name: str) -> Path:
        """Find a file that the config names, in the current folder or in any folder above the config."""
        folders = Path(), *self.ledger.config.absolute().parents
        # Unlike Path.exists, this is false for a name that no file can have.
        return next((folder / name for folder in folders if os.path.exists(folder / name)), Path(name))  # noqa: PTH110

    def has_file(self, name: str) -> bool:
        return os.path.exists(self.located(name))  # noqa: PTH110

    def path(self, name: str) -> str:
        """Make a path in the config relative to the current folder. A Hub id or a missing file is left unchanged."""
        found = self.located(name)
        if found == Path(name):
            return name
        return (found.relative_to(Path.cwd()) if found.is_relative_to(Path.cwd()) else found).as_posix()

    def _refuse(self, key: str, wanted: str) -> None:
        self.cannot(key, f"It must be {wanted}, and is {brief(self.tree[key])}.")
        self.tree[key] = None

    def _enter(self, verdict: Verdict, keys: str, settings: Mapping[str, Any], reason: str) -> None:
        """Add `settings` to the recipe and an entry to the import report. Invalid values are reported instead."""
        present = [key for key in keys.split() if key in self]
        accepted = {}
        for ours, value in settings.items():
            try:
                if value != MISSING and ours not in GROUPS:
                    checked(SETTINGS[ours], value, "translated")
                accepted[ours] = value
            except InputError as error:
                verdict, reason = Verdict.CANNOT, str(error).replace(" (translated)", "")
        self.settings.update(accepted)
        self.ledger.entries.append(KeyVerdict(verdict, tuple(self._prefix + key for key in present), accepted, reason))
        for key in present:
            self._open.pop(key, None)


def brief(value: Any) -> str:
    """Return a value as text that is short enough for a message."""
    text = shown(value) if isinstance(value, str | int | float) else str(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def read_config(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Parse a YAML or JSON config. Return its contents and a list of its duplicate top-level keys."""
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
        # json builds the outermost mapping last, so its names are the ones that stay.
        names[:] = [name for name, _ in pairs]
        return dict(pairs)

    return json.loads(content, object_pairs_hook=mapping), names


def _from_yaml(content: bytes) -> tuple[Any, list[str]]:
    if is_too_deep(content):
        raise ValueError(f"it is nested over {DEEPEST} levels deep")
    root = yaml.compose(content, yaml.SafeLoader)
    # Before the aliases are expanded, which can take gigabytes.
    _check_size(root)
    keys = [key for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
    return yaml.safe_load(content), [key.value for key in keys if isinstance(key, yaml.ScalarNode)]


def _check_size(root: Any) -> None:
    waiting = [(root, 0)]
    for seen, (value, depth) in enumerate(waiting):
        if depth > 2 * DEEPEST or seen > _MOST_VALUES or len(waiting) > _MOST_VALUES:
            raise ValueError("its values are too many or too deeply nested, once aliases are expanded")
        inner = value.value if isinstance(value, yaml.Node) else [*value.values()] if isinstance(value, dict) else value
        waiting += [(each, depth + 1) for each in inner] if isinstance(inner, list | tuple) else []
