"""Imports a user's Python file as Python would, and keeps the modules of different folders apart."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from ftpipe.pipeline.digests import digest_of
from ftpipe.scorers.code_digests import imported_files

# By file, the digest that a module had when a user's file last imported it in this process.
_IMPORTED: dict[Path, str] = {}


class UserFile:
    """A file with the modules beside it that it imports. They are importable by name only within `importable`."""

    def __init__(self, path: Path) -> None:
        self.path, self._source = path, path.read_bytes()
        self.digest = digest_of(self._source.hex())
        self._root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        self.imports = imported_files(path, self._root)
        self._name = ".".join(path.relative_to(self._root).with_suffix("").parts).removesuffix(".__init__")
        if self._root == path.parent and ("." in path.stem or _is_a_library(path.stem)):
            self._name = f"ftpipe_user_{self.digest[:16]}"
        parts = self._name.split(".")
        neighbours = [name for name in self.imports if not _is_a_library(name)]
        self._names = {*neighbours, *(".".join(parts[:length]) for length in range(1, len(parts) + 1))}
        # The program that calls ftpipe may have imported them already, and set them up. If one is outdated, the others
        # may hold values from it.
        loaded = {name: sys.modules[name] for name in neighbours if name in sys.modules}
        self._modules = loaded if all(map(self._is_current, loaded)) else {}
        self._module: ModuleType | None = None

    def module(self) -> ModuleType:
        """Run the file, unless that has been done, and return its module."""
        if self._module is None:
            invalidate_caches()
            with self.importable():
                self._module = self._executed()
        return self._module

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Let the file's code import its neighbours, and let a process pool find its functions by name."""
        others = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._root))
        try:
            yield
        finally:
            sys.path.remove(str(self._root))
            self._modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
            sys.modules.update(others)

    def _executed(self) -> ModuleType:
        spec = spec_from_file_location(self._name, self.path)
        assert spec is not None
        if package := self._name.rpartition(".")[0]:
            import_module(package)
        # The package may have imported it.
        if package and self._name in sys.modules:
            return sys.modules[self._name]
        module = sys.modules[self._name] = module_from_spec(spec)
        # From the bytes whose digest is in the keys.
        exec(compile(self._source, self.path, "exec"), vars(module))
        return module

    def _is_current(self, name: str) -> bool:
        """Return whether the module of this name that is loaded is this folder's, and has not been edited since."""
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "/")
        return file.is_relative_to(self._root) and _IMPORTED.setdefault(file, self.imports[name]) == self.imports[name]


def _is_a_library(name: str) -> bool:
    """Return whether a file of this name, such as math.py, would hide a module that other code needs."""
    package = name.partition(".")[0]
    loaded = getattr(sys.modules.get(package), "__file__", None)
    return package in (*sys.stdlib_module_names, "ftpipe") or "site-packages" in Path(loaded or "").parts
