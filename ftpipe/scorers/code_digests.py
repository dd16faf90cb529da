"""Digests of the user's scoring code: of a function with the values that it reads, and of the files that it imports."""

import ast
import inspect
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ftpipe.pipeline.digests import digest_of

# A function can reach a whole model or data set. The values nearest to it are taken first.
_MOST_VALUES = 100_000
_PLAIN = type(None), bool, int, float, complex, str, bytes
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def callable_digest(function: Callable[..., Any]) -> str:
    """Hash a callable's code, and the values that it holds or reads, but not where it was written."""
    found: list[Any] = []
    # The values are kept, so that no id is used twice.
    seen: dict[int, tuple[int, Any]] = {}
    pending: deque[Any] = deque([function])
    while pending and len(found) < _MOST_VALUES:
        if type(value := pending.popleft()) in _PLAIN:
            found.append(hex(value) if type(value) is int else repr(value))
        elif id(value) in seen:
            found.append(seen[id(value)][0])
        else:
            seen[id(value)], parts = (len(found), value), _parts_of(value)
            found.append([type(value).__qualname__, len(parts)])
            pending += parts[: _MOST_VALUES - len(pending)]
    return digest_of(found)


def _parts_of(value: Any) -> list[Any]:
    """Return the values that make this one what it is."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_varnames, *value.co_consts]
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [value.__qualname__, *value.__bases__, *(vars(value).values() if _is_users(value) else ())]
    if isinstance(value, Mapping):
        return [each for item in value.items() for each in item]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return list(value)
    # A compiled pattern, a path or an array has no attributes that say what it holds.
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    state = getattr(value, "__dict__", None) or slots or (type(value).__repr__ is not object.__repr__ and repr(value))
    return [type(value), state, getattr(value, "__wrapped__", None)]


def _parts_of_function(function: FunctionType) -> list[Any]:
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        # A variable that is not assigned yet has an empty cell.
        with suppress(ValueError):
            parts.append(cell.cell_contents)
    # A library's globals hold its caches, which change as it is used.
    if not _is_users(function):
        return parts
    names = dict.fromkeys(_names_in(function.__code__))
    parts += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [each for each in parts if isinstance(each, ModuleType) and _is_users(each)]
    return parts + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that code reads, also in its comprehensions and inner functions."""
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)


def _is_users(definition: Any) -> bool:
    """Return whether a function, class or module is the user's own, and no part of Python or an installed package."""
    module = inspect.getmodule(definition)
    if module is None or module.__name__ == "__main__" or module.__spec__ is None:
        return True
    return module.__spec__.has_location and not str(module.__spec__.origin).startswith(_LIBRARIES)


def imported_files(path: Path, root: Path) -> dict[str, str]:
    """Return the digests, by module name, of the files under `root` that a script imports, directly or not."""
    found: dict[str, str] = {}
    pending = [path]
    while pending:
        for name in _imports_of(pending.pop(), root):
            place = root.joinpath(*name.split("."))
            for file in filter(Path.is_file, [place / "__init__.py", place.with_suffix(".py")]):
                if name not in found:
                    found[name] = digest_of(file.read_bytes().hex())
                    pending.append(file)
    return found


def _imports_of(file: Path, root: Path) -> Iterator[str]:
    """Yield the name of each module and package that a file's import statements may load."""
    # Importing such a file reports the error, with its line.
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            package = []
            if isinstance(node, ast.ImportFrom):
                package = [*file.relative_to(root).parts[: -node.level], *filter(None, [node.module])]
            for alias in node.names:
                parts = ".".join([*package, alias.name]).split(".")
                yield from (".".join(parts[: at + 1]) for at in range(len(parts)))
