"""Reading another trainer's config, and the files that it names."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from ftpipe.config.recipe_urls import MAX_BYTES
from ftpipe.pipeline.errors import InputError, first_line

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
