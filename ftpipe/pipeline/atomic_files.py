"""File operations that leave either the old state or the new one, whenever the process dies."""

import gc
import glob
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ftpipe.pipeline.errors import InputError, is_in_use

SCRATCH_SUFFIX = ".unfinished"
_FICLONE = 0x40049409
_PAUSES = (0, 0.01, 0.05, 0.2, 0.5, 1, 2, 4)


def user_path(text: str) -> Path:
    """Convert a path from the user to a Path with ~ expanded. Raise InputError if the system cannot use it."""
    try:
        path = Path(text).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            path.lstat()
    except (RuntimeError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot use the path {text}: {cause}. Check how it is written.") from None
    return path


def from_cwd(path: Path) -> Path:
    """Return a path relative to the working directory if it lies within it, and otherwise unchanged."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or folder to, and rename it to `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{os.getpid()}{SCRATCH_SUFFIX}")
    remove(scratch)
    try:
        yield scratch
        for path in files_under(scratch) if scratch.is_dir() else [scratch]:
            _sync(path)
        if target.is_dir():
            remove(target)
        move(scratch, target)
    finally:
        discard(scratch)


def _sync(path: Path) -> None:
    """Flush a file to the disk. It is opened for writing, since Windows requires that for fsync."""
    if not (mode := path.stat().st_mode) & stat.S_IWUSR:
        path.chmod(mode | stat.S_IWUSR)
    with path.open("r+b") as written:
        os.fsync(written.fileno())


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder. The target may be an existing file, but not an existing folder."""
    once_free(lambda: source.replace(target))


def once_free(operation: Callable[[], object]) -> None:
    """Retry a file operation for a few seconds while Windows reports that another process has the file open."""
    # A virus scanner, for example, holds a new file open for a moment.
    for pause in _PAUSES:
        try:
            operation()
            return
        except OSError as error:
            if not is_in_use(error):
                raise
        # A dropped model maps its files until its reference cycles are collected.
        gc.collect()
        time.sleep(pause)
    operation()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        once_free(lambda: shutil.rmtree(path))
    else:
        once_free(lambda: path.unlink(missing_ok=True))


def discard(path: Path) -> None:
    """Remove a path and ignore errors, so that cleaning up after a failure does not hide that failure."""
    with suppress(OSError):
        remove(path)


def remove_scratch(folder: Path, *, is_shared: bool = False, of: str = "") -> None:
    """Delete the temporary files that killed processes left in a folder, or only those for the file named `of`."""
    # With `is_shared`, live processes' files are kept. Without it, the caller must hold the folder's lock.
    for path in list(folder.glob(f".{glob.escape(of)}.*{SCRATCH_SUFFIX}" if of else f"**/.*{SCRATCH_SUFFIX}")):
        writer = path.stem.rpartition(".")[2]
        if not (is_shared and writer.isdigit() and int(writer) != os.getpid() and psutil.pid_exists(int(writer))):
            remove(path)


def files_under(folder: Path) -> list[Path]:
    # The order enters keys, and Windows would compare whole paths without case.
    return sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.parts)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def undo_newline_translation(paths: Iterable[Path]) -> None:
    """Convert the line endings of text files to \\n, so that their digests are the same on every system."""
    if os.linesep != "\n":
        for path in paths:
            path.write_bytes(path.read_bytes().replace(os.linesep.encode(), b"\n"))


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the object in a file, or None where the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def clone(source: Path, target: Path) -> None:
    """Copy a file, as a reflink if the file system supports that."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "linux":
        import fcntl

        with source.open("rb") as original, target.open("wb") as copy, suppress(OSError):
            fcntl.ioctl(copy.fileno(), _FICLONE, original.fileno())
            return
    shutil.copyfile(source, target)


def link_or_clone(source: Path, target: Path) -> None:
    """Symlink a file, or copy it if symlinks are not allowed (the default on Windows)."""
    try:
        target.symlink_to(source.absolute())
    except OSError:
        clone(source, target)
