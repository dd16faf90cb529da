"""SHA-256 digests of values and files. A large file's digest is cached, so that it is read only once."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.pipeline.errors import FtpipeError

# Smaller files are hashed faster than they are looked up.
_REMEMBER_FROM_BYTES = 1 << 18
_SECOND = 10**9
_WHILE_READING = (
    "changed while it was being read, so nothing of that reading is stored. "
    "Run the same command again once the file is saved."
)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Digests:
    """Hashes files, and caches each large file's digest by its inode, size and times."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, path: Path) -> str:
        stat = path.stat()
        if stat.st_size < _REMEMBER_FROM_BYTES:
            return _sha256(path)
        memo = self._memo(stat)
        remembered = read_json(memo) or {}
        if remembered.get("stamp") == _stamp(stat) and "sha256" in remembered:
            return str(remembered["sha256"])
        _wait_for_next_tick(stat)
        digest = _sha256(path)
        if _stamp(path.stat()) == _stamp(stat):
            write_json(memo, {"stamp": _stamp(stat), "sha256": digest})
        return digest

    def remember(self, path: Path, digest: str) -> None:
        """Cache a digest that was computed while the file was written, so that the file need not be read again."""
        if (stat := path.stat()).st_size >= _REMEMBER_FROM_BYTES:
            _wait_for_next_tick(stat)
            write_json(self._memo(stat), {"stamp": _stamp(stat), "sha256": digest})

    def of_each(self, paths: Sequence[Path]) -> list[str]:
        # Links to one file share a memo, which two threads must not write at once.
        identities = [(stat.st_dev, stat.st_ino) for stat in map(Path.stat, paths)]
        distinct = dict(zip(identities, paths, strict=True))
        with ThreadPoolExecutor(max_workers=8) as pool:
            digests = dict(zip(distinct, pool.map(self.of, distinct.values()), strict=True))
        return [digests[identity] for identity in identities]

    def mismatch(self, folder: Path, expected: dict[str, str]) -> str | None:
        """Describe the first file in `expected` that is missing or has a different digest, or return None."""
        for name, digest in expected.items():
            if not (folder / name).is_file():
                return f"{name} is missing"
            if self.of(folder / name) != digest:
                return f"{name} has changed"
        return None

    def _memo(self, stat: os.stat_result) -> Path:
        return self._folder / f"{stat.st_dev}-{stat.st_ino}.json"


def write_hashed(path: Path, content: Iterable[Any]) -> str:
    """Write the buffers to a file, fsync it, and return the file's digest."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for buffer in content:
            digest.update(buffer)
            file.write(buffer)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


class Watch:
    """Detects changes to input files. Create it before the files are hashed, and check it after each read."""

    def __init__(self, paths: Sequence[Path] = (), problem: str = _WHILE_READING) -> None:
        """Note the files' state. `problem` follows a changed file's path in the error."""
        stats = {path: path.stat() for path in paths}
        self._stamps = {path: [stat.st_ino, *_stamp(stat)] for path, stat in stats.items()}
        self._problems = dict.fromkeys(paths, problem)
        for stat in stats.values():
            _wait_for_next_tick(stat)

    def __or__(self, other: "Watch") -> "Watch":
        both = Watch()
        both._stamps, both._problems = self._stamps | other._stamps, self._problems | other._problems
        return both

    @property
    def digest(self) -> str:
        """Return a digest of the files' inodes, sizes and times, which changes when any of the files does."""
        return digest_of(list(self._stamps.values()))

    def is_part_of(self, other: "Watch") -> bool:
        """Return whether `other` watches all of these files too, and found them in the same state."""
        return all(other._stamps.get(path) == stamp for path, stamp in self._stamps.items())

    def check(self, only: Path | None = None) -> None:
        for path in self._stamps.keys() & {only} if only else self._stamps:
            stat = path.stat() if path.exists() else None
            if not stat or [stat.st_ino, *_stamp(stat)] != self._stamps[path]:
                raise FtpipeError(f"{path} {self._problems[path]}")

    @contextmanager
    def reading(self, only: Path | None = None) -> Iterator[None]:
        """Raise if a watched file changed during the `with` block, even if the block itself failed."""
        # If the block failed too, the change is the likely cause, and so the better error to show.
        try:
            yield
        except Exception:
            self.check(only)
            raise
        self.check(only)


def _stamp(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _wait_for_next_tick(stat: os.stat_result) -> None:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    # On Windows, ctime is when the file was created.
    changed = stat.st_mtime_ns if sys.platform == "win32" else stat.st_ctime_ns
    tick = 2.0 if changed % _SECOND == 0 else 0.02
    age = (time.time_ns() - changed) / _SECOND
    if 0 <= age < tick:
        time.sleep(tick - age)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
