"""The settings' schema: looking a key up, checking a value, and the JSON Schema of a recipe for editors."""

import math
import operator
from collections.abc import Iterator
from contextlib import nullcontext
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ftpipe.config import CONF
from ftpipe.config.other_trainer_names import advice, equivalent_of, misspelt_equivalent
from ftpipe.data.settings import COLUMN_ROLES, SOURCE_KEYS
from ftpipe.pipeline.errors import Faults, InputError, did_you_mean
from ftpipe.pipeline.setting_declarations import Setting, settings_of, shown
from ftpipe.runs.settings import Config

SETTINGS = settings_of(Config)
GROUPS = ("model", "method", "device", "data", "objective", "engine")
SECTIONS = {key.partition(".")[0] for key in SETTINGS if "." in key}
# Settings whose entries can be set one by one: vars.name=value.
MAPPINGS = ("vars", "data.columns", "data.filter", "data.template_args")
# Each setting that names an earlier recipe, with the setting that then receives that recipe's run folder.
LINKS = {"model.recipe": "model.name", "train.continue_recipe": "train.continue_from"}
# A recipe's `about` section, and the Hydra sweepers that it may pick.
ABOUT = {"purpose": "What the recipe trains, in a line.", "memory": "The memory that it needs, such as 12 GB."}
SWEEPER, SWEEPERS = "hydra/sweeper", ("basic", "search")

# As many as a 64-bit integer has, such as an id in data.filter.
_MOST_DIGITS = 20
_LONGEST_SHOWN = 200
_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", NoneType: "null"}
Schema = dict[str, Any]
_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}
_TEXT = {"type": "string"}
# A required value, a var, and a number such as 1e-4, which YAML 1.1 reads as text.
_OPEN = {"type": "string", "pattern": r"^\?\?\?$|\$\{vars\.\w+\}"}
_EXPONENT = {"type": "string", "pattern": r"^[0-9.]+[eE][-+]?[0-9]+$"}
_SWEEPER: dict[str, Any] = {
    "params": {"description": "Each swept key's values: a list, or as typed after -m.", "type": "object"},
    "n_trials": {"type": "integer", "minimum": 1},
}
# Each rule that limits a number, with the comparison that a value must pass, and its name in JSON Schema.
_LIMITS = {
    "at_least": (operator.ge, "minimum"),
    "above": (operator.gt, "exclusiveMinimum"),
    "at_most": (operator.le, "maximum"),
    "below": (operator.lt, "exclusiveMaximum"),
}


class _Mismatch(Exception):
    """A value does not have the declared type."""


def setting_for(key: str, origin: str) -> Setting:
    """Look up a setting's declaration. If the key is unknown, raise with a hint and where it was set (`origin`)."""
    owner = key.rpartition(".")[0]
    if key in SETTINGS or owner in MAPPINGS:
        return SETTINGS.get(key) or SETTINGS[owner]
    if key in SECTIONS:
        example = next(known for known in SETTINGS if known.startswith(f"{key}."))
        raise InputError(f"{key} ({origin}) is a section, not a setting. Set one of its keys, such as {example}.")
    equivalent = equivalent_of(key)
    hint = advice(equivalent) if equivalent else _nearest(key)
    raise InputError(f"There is no setting {key} ({origin}). {hint}")


def _nearest(key: str) -> str:
    """Return a "Did you mean" hint for an unknown key."""
    known = [*SETTINGS, *GROUPS, "recipe"]
    section, _, name = key.rpartition(".")
    by_name: dict[str, list[str]] = {}
    for other in known:
        by_name.setdefault(other.rpartition(".")[2], []).append(other)
    # Names are compared without their section, which would make any two in it look alike.
    near = [other for match in get_close_matches(name, by_name, n=3, cutoff=0.8) for other in by_name[match]]
    near += [other for other in get_close_matches(key, known, n=1, cutoff=0.93) if section]
    # In a short name, two swapped letters fall below the cutoff.
    near += [other for each, others in by_name.items() if sorted(each) == sorted(name) for other in others]
    close = get_close_matches(key, by_name.get(name) or near, n=1, cutoff=0)
    if close:
        return f"Did you mean {close[0]}?"
    return advice(theirs) if (theirs := misspelt_equivalent(key)) else "ftpipe --cfg job lists them all."


def flatten(
    tree: dict[Any, Any], origin: str, faults: Faults | None = None, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for nested settings. Unknown keys raise, unless `faults` is given to collect them."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in SECTIONS and value is None:
            continue
        if isinstance(value, dict) and (key in SECTIONS or key == "vars"):
            yield from flatten(value, origin, faults, f"{key}.")
            continue
        with faults.noting() if faults else nullcontext():
            setting_for(key, origin)
            yield key, value


def refuse_faults(faults: Faults, values: dict[str, Any], origin: str) -> None:
    """If errors were already collected in `faults`, also validate `values`, then raise all the errors together."""
    for key, value in values.items() if faults.found else ():
        if key in SETTINGS and value != "???" and "${" not in str(value):
            with faults.noting():
                checked(SETTINGS[key], value, origin)
    faults.raise_any()


def takes_text(key: str) -> bool:
    return key.rpartition(".")[0] in MAPPINGS or (key in SETTINGS and str in alternatives(SETTINGS[key].type))


def checked(declared: Setting, value: Any, origin: str) -> Any:
    """Check a value's type and range. Return it in the declared type, so that 1 and 1.0 give the same cache key."""
    refuse_huge_integers(value, origin, declared.key)
    where = f"{declared.key}={shortened(shown(value))} ({origin})"
    try:
        value = _convert(value, declared.type)
    except _Mismatch:
        hint = did_you_mean(str(value), literal_values(declared.type))
        raise InputError(f"{where} must be {describe(declared.type)}.{hint}") from None
    numbers = [each for each in (value if isinstance(value, list) else [value]) if type(each) in (int, float)]
    if not all(_LIMITS[rule][0](number, limit) for number in numbers for rule, limit in _limits(declared).items()):
        raise InputError(f"{where} must be {describe_range(declared)}.")
    if value == []:
        raise InputError(f"{where} is an empty list. Name at least one item, or leave it unset.")
    return value


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def refuse_huge_integers(value: Any, origin: str, key: str = "") -> None:
    """Raise for a whole number that may be too long to print, or to turn into a float."""
    if isinstance(value, dict):
        refuse_huge_integers(list(value), origin, key or "A key")
        for name, item in value.items():
            refuse_huge_integers(item, origin, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            refuse_huge_integers(item, origin, key)
    elif type(value) is int and abs(value) >= 10**_MOST_DIGITS:
        raise InputError(f"{key} ({origin}) holds a number of over {_MOST_DIGITS} digits. Give a smaller one.")


def describe(annotation: Any) -> str:
    """Return a type annotation in words, for messages and the config reference."""
    names: list[str] = []
    for option in alternatives(annotation):
        if get_origin(option) is Literal:
            names += get_args(option)
        elif get_origin(option) is list:
            names.append(f"a list (each {describe(get_args(option)[0])})")
        elif get_origin(option) is dict:
            names.append("a mapping")
        elif option is not NoneType:
            names.append(_NAMES[option])
    return " or ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else names[0]


def describe_range(declared: Setting) -> str:
    return " and ".join(f"{rule.replace('_', ' ')} {limit}" for rule, limit in _limits(declared).items())


def _limits(declared: Setting) -> dict[str, float]:
    return {rule: limit for rule in _LIMITS if (limit := getattr(declared.rules, rule)) is not None}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or else the type itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def literal_values(annotation: Any) -> list[str]:
    return [word for option in alternatives(annotation) if get_origin(option) is Literal for word in get_args(option)]


def _convert(value: Any, annotation: Any) -> Any:
    for option in alternatives(annotation):
        origin, arguments = get_origin(option), get_args(option)
        if option is Any or (origin is Literal and isinstance(value, str) and value in arguments):
            return value
        if origin is list and isinstance(value, list | str):
            return [_convert(item, arguments[0]) for item in ([value] if isinstance(value, str) else value)]
        if origin is dict and isinstance(value, dict):
            return {_convert(name, str): _convert(item, arguments[1]) for name, item in value.items()}
        if type(value) in (int, float) and option in (int, float):
            if math.isfinite(value) and (option is float or (value == int(value) and abs(value) < 10**_MOST_DIGITS)):
                return option(value)
        elif type(value) is option:
            return value
    raise _Mismatch


def recipe_schema() -> Schema:
    allowed = {key: declared for key, declared in SETTINGS.items() if declared.rules.in_recipes}
    verbs = ("override /", "/")
    picks = {verb + group: _preset(group) for group in (*GROUPS, "recipe") for verb in verbs}
    picks |= {group: _preset(group) for group in GROUPS} | {verb + SWEEPER: {"enum": list(SWEEPERS)} for verb in verbs}
    items = {"anyOf": [_TEXT, _closed(picks)]}
    properties = {
        "defaults": {"description": "Recipes to extend, and presets to pick.", "type": "array", "items": items},
        "hydra": _closed({"mode": {"enum": ["MULTIRUN"]}, "sweeper": _closed(_SWEEPER)}),
        "about": _closed({name: {"description": meaning, **_TEXT} for name, meaning in ABOUT.items()}),
    }
    for key, declared in allowed.items():
        section, _, _ = key.partition(".")
        if section not in SECTIONS:
            properties[key] = _setting(declared)
        elif section not in properties:
            own = {k.partition(".")[2]: _setting(each) for k, each in allowed.items() if k.startswith(f"{section}.")}
            properties[section] = {"anyOf": [_closed(own), _preset(section)]} if section in GROUPS else _closed(own)
    # A setting may also be written by its dotted key.
    for key in (key for key in allowed if "." in key):
        section, _, name = key.partition(".")
        mapping = f"{section}/anyOf/0" if section in GROUPS else section
        properties[key] = {"$ref": f"#/properties/{mapping}/properties/{name}"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "An ftpipe recipe", **_closed(properties)}


def _preset(group: str) -> Schema:
    """Return the JSON Schema of a preset's name. Any name passes, since --config-dir can add presets."""
    return {**_TEXT, "examples": sorted(path.stem for path in (CONF / group).glob("*.yaml"))}


def _closed(properties: dict[str, Schema]) -> Schema:
    """Return the schema of a mapping that allows only these keys."""
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _setting(declared: Setting) -> Schema:
    options = _options(declared.type, declared)
    default = {} if declared.default in (None, "", {}) else {"default": declared.default}
    options += [] if _TEXT in options else [_OPEN]
    return {"description": declared.rules.meaning, **default, "anyOf": options}


def _options(annotation: Any, declared: Setting) -> list[Schema]:
    options: list[Schema] = []
    limits = {_LIMITS[rule][1]: limit for rule, limit in _limits(declared).items()}
    columns = _closed(dict.fromkeys(COLUMN_ROLES, _TEXT))
    source = {**dict.fromkeys(SOURCE_KEYS, _TEXT), "weight": {"type": "number"}, "columns": columns}
    mappings = {key: {"type": "object"} for key in (*MAPPINGS, *LINKS)} | {"data.columns": columns}
    for option in alternatives(annotation):
        if get_origin(option) is Literal:
            options.append({"enum": list(get_args(option))})
        elif get_origin(option) is list:
            items = _options(get_args(option)[0], declared)
            # A single name stands for a list of one.
            options += [{"type": "array", "minItems": 1, "items": {"anyOf": items}}]
            options += [item for item in items if item == _TEXT or "enum" in item]
        elif get_origin(option) is dict:
            options.append(mappings.get(declared.key) or {**_closed(source), "required": ["path"]})
        elif option in (int, float):
            options.append({"type": _TYPES[option], **limits})
            options += [_EXPONENT] if option is float else []
        else:
            options.append({"type": _TYPES[option]})
    return options
