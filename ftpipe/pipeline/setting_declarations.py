"""Declaring a setting in one place: its default, help text, allowed values and the stages that it affects."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from types import NoneType
from typing import Any, Literal, TypeVar, cast, get_args, get_type_hints

RUNTIME = "runtime"  # Changes how a run executes, never its result.
CONTENT = "content"  # Names files. Their content enters the keys, so moving them reruns nothing.
Member = TypeVar("Member")


@dataclass(frozen=True)
class Condition:
    """A requirement for a setting to have any effect, such as another setting having a certain value."""

    # Another setting's key, or a fact in the words of the config reference: "rows with images".
    subject: str
    # Completes "KEY has no effect ...". It may hold {value}, the subject's, and details that the caller gives.
    cause: str
    # Completes "Remove it, or ...".
    fix: str = ""
    # The subject's values under which the condition holds, or else those under which it fails. A fact must be true.
    allowed: tuple[Any, ...] = ()
    barred: tuple[Any, ...] = ()
    # The setting's own values that depend on the condition. Without these, all do but its default and `except_values`.
    for_values: tuple[Any, ...] = ()
    except_values: tuple[Any, ...] = ()
    # Where it fails, the setting is left out of config.yaml and of keys, and cannot be set even to its default.
    is_strict: bool = False
    # The setting is a mapping, and the fact is the names that its entries may have.
    is_per_entry: bool = False
    # The same settings are right for a longer or a swept run, so this one goes on after a warning.
    only_warns: bool = False

    def holds(self, value: Any) -> bool:
        if self.allowed:
            return any(item in self.allowed for item in (value if isinstance(value, list) else [value]))
        return value not in self.barred if self.barred else bool(value)


@dataclass(frozen=True)
class Rules:
    """A setting's help text, allowed values, conditions and affected stages, as passed to `setting`."""

    meaning: str
    # The stages whose key holds this setting, or RUNTIME or CONTENT.
    shapes: tuple[str, ...]
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None
    # The conditions under which this setting has an effect.
    needs: Sequence[Condition] = ()
    # The setting that this one qualifies, as model.revision does model.name. Changing it drops an inherited value.
    describes: str | None = None
    # A setting that says the same thing another way. Setting either clears the other.
    excludes: str | None = None
    in_recipes: bool = True
    # Says whether a value names code to run. A recipe cannot give such a value.
    runs_code: Callable[[Any], bool] | None = None
    # The names in a table, for a setting of type `str` or `list[str] | None` that picks from it.
    choices: tuple[str, ...] = ()
    # The value that is left out of keys. A later setting names the one that does what ftpipe did without it, so
    # that adding the setting changes no key, and stored runs that lack it get that value whatever its default is.
    neutral: Any = None
    # The value is a list whose order means nothing.
    is_unordered: bool = False

    def allows_in_recipes(self, value: Any) -> bool:
        return self.in_recipes and not (self.runs_code and self.runs_code(value))


def setting(default: Any, meaning: str, *shapes: str, **rules: Any) -> Any:
    assert shapes, "a setting either shapes a stage or is RUNTIME or CONTENT"
    metadata = {"rules": Rules(meaning, shapes, **rules), "default": default}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Setting:
    key: str
    type: Any
    default: Any
    rules: Rules

    @property
    def shapes_training(self) -> bool:
        return any(stage in self.rules.shapes for stage in ("prepare", "bound", "tokenize", "train"))

    @property
    def earlier_value(self) -> Any:
        """Return the value to assume for a stored run that was made before this setting existed."""
        has_neutral = self.rules.neutral is not None or NoneType in get_args(self.type)
        return self.rules.neutral if has_neutral else self.default

    def as_keyed(self, value: Any) -> Any:
        return sorted(set(value)) if self.rules.is_unordered and value else value


@cache
def settings_of(schema: type) -> dict[str, Setting]:
    """Return every setting of a dataclass and of its nested dataclasses, by dotted key."""
    return {found.key: found for found in _walk(schema, "")}


def _walk(schema: type, prefix: str) -> Iterator[Setting]:
    types = get_type_hints(schema)
    for member in fields(schema):
        member_type = types[member.name]
        if isinstance(member_type, type) and is_dataclass(member_type):
            yield from _walk(member_type, f"{prefix}{member.name}.")
        else:
            rules = member.metadata["rules"]
            if rules.choices:
                one: Any = Literal[rules.choices]
                member_type = one if member_type is str else list[one] | None
            yield Setting(prefix + member.name, member_type, member.metadata["default"], rules)


def taking(table: Mapping[str, Any], name: str) -> tuple[str, ...]:
    """Return the keys of `table` (name to dataclass) whose dataclass has a field called `name`."""
    return tuple(key for key, member in table.items() if name in {each.name for each in fields(member)})


def build_from(member: type[Member], settings: object) -> Member:
    """Instantiate the dataclass `member`, taking each field from the attribute of that name in `settings`."""
    return member(**{each.name: getattr(settings, each.name) for each in fields(member)})  # type: ignore[arg-type]


def shown(value: Any) -> str:
    """Format a value as it would be typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def value_of(config: object, key: str) -> Any:
    for name in key.split("."):
        config = getattr(config, name)
    return config


def values_in_effect(config: object) -> dict[str, Any]:
    """Return a config's values by dotted key, omitting those that do not apply (LoRA rank in full fine-tuning)."""
    schema: type = type(config)
    return {
        key: value_of(config, key)
        for key, declared in settings_of(schema).items()
        if all(each.holds(value_of(config, each.subject)) for each in declared.rules.needs if each.is_strict)
    }


def keyed_values(config: object) -> dict[str, Any]:
    """Return a config's applicable values, normalized for cache keys by sorting lists whose order is irrelevant."""
    schema: type = type(config)
    return {key: settings_of(schema)[key].as_keyed(value) for key, value in values_in_effect(config).items()}


def spec_of(config: object, stage: str) -> dict[str, Any]:
    """Return the settings in a stage's cache key: those that affect its output and are not at their neutral value."""
    schema: type = type(config)
    rules = {key: declared.rules for key, declared in settings_of(schema).items()}
    return {
        key: value
        for key, value in keyed_values(config).items()
        if stage in rules[key].shapes and value != rules[key].neutral
    }


def with_values(config: Member, values: Mapping[str, Any]) -> Member:
    """Return a copy of a config with these values, by dotted key."""
    changed: Any = config
    for key, value in values.items():
        name, _, rest = key.partition(".")
        changed = replace(changed, **{name: with_values(getattr(changed, name), {rest: value}) if rest else value})
    return cast(Member, changed)


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def by_key(tree: dict[str, Any], schema: type, prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted keys, leaving out any that the schema does not declare."""
    flat = {}
    for name, value in tree.items():
        if f"{prefix}{name}" in settings_of(schema):
            flat[f"{prefix}{name}"] = value
        elif isinstance(value, dict):
            flat |= by_key(value, schema, f"{prefix}{name}.")
    return flat


def flattened(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten any nested mapping to dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
