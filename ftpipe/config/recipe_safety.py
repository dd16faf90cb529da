"""The rules that make an untrusted recipe safe to run: which settings, interpolations and files it may use."""

import re
import shlex
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ftpipe.config import RECIPES
from ftpipe.config.layer_merge import MergedLayers
from ftpipe.config.overrides import COMMAND_LINE, literal
from ftpipe.config.schema import SETTINGS, setting_for
from ftpipe.data.tokenizer import BUNDLED_TEMPLATES, is_template_file
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import shown
from ftpipe.runs.shared_recipe import PATH_KEYS

VAR = re.compile(r"(?<!\\)(?:\\\\)*\$\{(vars\.\w+)\}")
# An odd run of backslashes makes "${" plain text.
FORBIDDEN_INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{(?!vars\.\w+\})")
_LONGEST_VALUE = 1 << 20


def map_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a function to each path in a setting's value: a string, or a list of strings and mappings with a `path`."""
    if isinstance(value, list):
        return [map_paths(item, change) for item in value]
    if isinstance(value, dict):
        return {name: map_paths(item, change) if name == "path" else item for name, item in value.items()}
    return change(value) if isinstance(value, str) and is_template_file(value) and value[:1] != "~" else value


def as_typed(key: str, value: Any) -> str:
    """Return the override `key=value`, quoted for a shell."""
    if isinstance(value, list | dict):
        value = literal(value, lambda text: text if text.isidentifier() else f'"{text}"')
    return shlex.quote(f"{key}={shown(value)}")


def refuse_interpolations(value: Any, origin: str, key: str = "") -> None:
    if isinstance(value, str) and FORBIDDEN_INTERPOLATION.search(value):
        raise InputError(
            f"{key} ({origin}) holds {value}, but a recipe may only interpolate ${{vars.name}}. "
            f"Write \\${{ for plain text, or set it on the command line: {as_typed(key, value)}"
        )
    if isinstance(value, dict):
        for name, item in value.items():
            refuse_interpolations(item, origin, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            refuse_interpolations(item, origin, key)


def refuse_reserved(key: str, value: Any, origin: str) -> None:
    """Raise if a recipe sets something reserved for the command line, such as code to run or an output folder."""
    if key.startswith("hydra.") or not setting_for(key, origin).rules.allows_in_recipes(value):
        raise InputError(
            f"{key} ({origin}) cannot be set by a recipe, which may not run code, name programs, reach other hosts "
            "or choose where files are written. Remove it there and, if you want it, type it on the command line: "
            + as_typed(key, value)
        )


def refuse_local_files(key: str, value: Any, origin: str) -> None:
    """Raise if a setting in a downloaded recipe names a local file."""
    # Paths that contain `${vars.*}` are checked after interpolation, by `check_filled_in`.
    for name in _texts(value, "path") if key in PATH_KEYS else ():
        if name != "???" and not VAR.search(name):
            _refuse_local(key, name, origin)


def check_vars_of_recipes(merged: MergedLayers) -> None:
    """Raise if a recipe's `vars.*` value would control a command-line-only setting, or any would expand past 1 MB."""
    for key, held in merged.values.items():
        if key in SETTINGS and not SETTINGS[key].rules.in_recipes:
            for var in _vars_behind(merged, key):
                if merged.values[var].layer.is_recipe:
                    raise InputError(
                        f"{var} ({merged.values[var].origin}) would choose {key} ({held.origin}), which a recipe "
                        f"may not. If you want it, type it on the command line: {as_typed(var, merged.get(var))}"
                    )
    open_keys: set[str] = set()

    @cache
    def length(key: str) -> int:
        # A circle is reported when the vars are filled in.
        if key in open_keys or key not in merged.values:
            return 0
        open_keys.add(key)
        return len(str(merged.get(key))) + sum(map(length, _vars_in(merged.get(key))))

    for key, held in merged.values.items():
        try:
            is_too_long = length(key) > _LONGEST_VALUE
        except RecursionError:
            is_too_long = True
        if is_too_long:
            raise InputError(f"{key} ({held.origin}) grows to over 1 MB once its vars are filled in. Write it out.")


def check_filled_in(merged: MergedLayers, values: dict[str, Any]) -> None:
    """Raise if interpolating `${vars.*}` produced a path or code reference that a recipe may not set."""
    for key, value in values.items():
        runs_code = (check := SETTINGS[key].rules.runs_code) and check(value)
        if key not in (*PATH_KEYS, "model.revision", "data.revision", "objective.teacher_revision") and not runs_code:
            continue
        authors = [merged.values[each] for each in (key, *_vars_behind(merged, key))]
        if recipe := next((held for held in authors if held.layer.is_recipe), None):
            if runs_code:
                refuse_reserved(key, value, recipe.origin)
            # The Hub's client makes a file name of a revision.
            for revision in _texts(value, "revision", bare=key not in PATH_KEYS):
                if ".." in revision or revision.startswith(("/", "\\")):
                    raise InputError(f"The revision {revision} in {key} ({recipe.origin}) is no branch, tag or commit.")
        remote = next((held for held in authors if held.layer.from_url), None)
        if remote and key in PATH_KEYS and not _is_a_typed_var(merged, key):
            for name in _texts(value, "path"):
                if not (remote.layer.folder == RECIPES and name in _texts(remote.value, "path")):
                    _refuse_local(key, name, remote.origin)


def _is_a_typed_var(merged: MergedLayers, key: str) -> bool:
    """Return whether the setting's whole value is one `${vars.name}` that was set on the command line."""
    value = merged.get(key)
    is_one_var = isinstance(value, str) and value.startswith("${") and VAR.fullmatch(value)
    return bool(is_one_var) and all(merged.values[var].origin == COMMAND_LINE for var in _vars_behind(merged, key))


def _refuse_local(key: str, name: str, origin: str) -> None:
    if key == "model.chat_template":
        if name in BUNDLED_TEMPLATES:
            return
        why = f"Of templates it may name {', '.join(BUNDLED_TEMPLATES)} only."
    # Without an owner, `datasets` takes a name such as json to mean the files in the current folder.
    elif not is_hub_id(name) or "/" not in name:
        why = "It may name Hub repositories only, as owner/name."
    elif here := next((path for path in (Path(name), Path("runs", name)) if path.exists()), None):
        why = f"This looks like a Hub id, but {here.absolute()} exists and would be read."
    else:
        return
    raise InputError(
        f"{key} ({origin}) names {name}, but a recipe from a URL names no local file. {why} Save the recipe beside "
        f"your files and give its path; or have it say ??? there, and type on the command line: {as_typed(key, name)}"
    )


def _texts(value: Any, field: str, bare: bool = True) -> Iterator[str]:
    """Yield `item[field]` for each dict item in `value`. If `bare` is true, also yield items that are strings."""
    for item in value if isinstance(value, list) else [value]:
        text = item.get(field) if isinstance(item, dict) else item if bare else None
        if isinstance(text, str):
            yield text


def _vars_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [var for item in (value.values() if isinstance(value, dict) else value) for var in _vars_in(item)]
    return VAR.findall(value) if isinstance(value, str) else []


def _vars_behind(merged: MergedLayers, key: str) -> list[str]:
    """Return the `vars.*` keys that a setting interpolates, directly or through other variables."""
    found = [key]
    for each in found:
        found += [var for var in dict.fromkeys(_vars_in(merged.get(each))) if var in merged.values and var not in found]
    return found[1:]
