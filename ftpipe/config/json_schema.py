"""The JSON Schema of a recipe, from the settings' declarations."""

from types import NoneType
from typing import Any, Literal, get_args, get_origin

from ftpipe.config import CONF
from ftpipe.config.recipe_sweeps import SWEEPER, SWEEPERS
from ftpipe.config.recipe_text import ABOUT
from ftpipe.config.schema import GROUPS, LINKS, SECTIONS, SETTINGS, alternatives
from ftpipe.data.settings import COLUMN_ROLES, SOURCE_KEYS
from ftpipe.pipeline.settings import Setting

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
_SWEEPERS = {f"{verb}/{SWEEPER}": {"enum": list(SWEEPERS)} for verb in ("override ", "")}


def recipe_schema() -> Schema:
    allowed = {key: declared for key, declared in SETTINGS.items() if declared.rules.in_recipes}
    properties = {
        "defaults": {
            "description": "Recipes to extend, and presets to pick.",
            "type": "array",
            "items": {
                "anyOf": [_TEXT, _closed({name: _preset(group) for name, group in _picks().items()} | _SWEEPERS)]
            },
        },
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


def _picks() -> dict[str, str]:
    return {f"{verb}/{group}": group for group in (*GROUPS, "recipe") for verb in ("override ", "")} | {
        group: group for group in GROUPS
    }


def _preset(group: str) -> Schema:
    """Suggest a group's presets without requiring one, since --config-dir can add more."""
    return {**_TEXT, "examples": sorted(path.stem for path in (CONF / group).glob("*.yaml"))}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _setting(declared: Setting) -> Schema:
    options = _options(declared.type, declared)
    default = {} if declared.default in (None, "", {}) else {"default": declared.default}
    return {
        "description": declared.rules.meaning,
        **default,
        "anyOf": options if _TEXT in options else [*options, _OPEN],
    }


def _options(annotation: Any, declared: Setting) -> list[Schema]:
    rules, options = declared.rules, list[Schema]()
    limits = {"minimum": rules.at_least, "maximum": rules.at_most}
    limits |= {"exclusiveMinimum": rules.above, "exclusiveMaximum": rules.below}
    columns = _closed(dict.fromkeys(COLUMN_ROLES, _TEXT))
    source = {**dict.fromkeys(SOURCE_KEYS, _TEXT), "weight": {"type": "number"}, "columns": columns}
    mappings = {"data.columns": columns} | {
        key: {"type": "object"} for key in ("vars", "data.template_args", "data.filter", *LINKS)
    }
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
            options.append({"type": _TYPES[option], **{name: at for name, at in limits.items() if at is not None}})
            options += [_EXPONENT] if option is float else []
        else:
            options.append({"type": _TYPES[option]})
    return options
