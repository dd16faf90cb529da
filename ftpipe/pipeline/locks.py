"""File locks between processes, protection of in-use cache entries from deletion, and background threads."""

import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from ftpipe.pipeline.progress import Reporter

Result = TypeVar("Result")


LEASES, USED = "leases", "used"
# Leased by a sweep whose trials pause. Only their own processes learn their keys, and those end between the rounds.
PAUSED_TRIALS = "paused-trials"


@contextmanager
def locked(path: Path, what: str, reporter: Reporter, *, is_reentrant: bool = False) -> Iterator[None]:
    """Hold a file lock for the block. If another process has it, tell the user and wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.absolute(), is_singleton=is_reentrant)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        reporter.info(f"Another process is working on {what}; waiting for it.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Lease:
    """Protects the cache keys that one command uses from `cache gc`, by listing them in a locked file.

    The protection ends with `end()`, when this object is garbage-collected, or when the process exits.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._list = root / LEASES / f"{uuid.uuid4().hex}.keys"
        self._lock = FileLock(self._list.with_suffix(".lock"), thread_local=False)
        self._keys: set[str] = set()
        self._adding = threading.Lock()
        self.end = weakref.finalize(self, _end, os.getpid(), root, self._list, self._lock, self._keys)

    def add(self, key: str) -> None:
        """Protect a cache key's files from `cache gc`. Call this before checking whether the files exist."""
        with self._adding:
            if key in self._keys:
                return
            with _guard(self._root):
                if not self._keys:
                    self._lock.acquire()
                with self._list.open("a", encoding="utf-8") as file:
                    file.write(f"{key}\n")
                self._keys.add(key)
                (self._root / USED).mkdir(exist_ok=True)
                # In a shared cache the mark may be another user's.
                with suppress(PermissionError):
                    (self._root / USED / key).touch()


@contextmanager
def keys_in_use(root: Path) -> Iterator[set[str]]:
    """Yield the cache keys that running commands use. No command can claim a key until the `with` block ends."""
    # Other commands wait during the block, so keep it short.
    with _guard(root):
        keys: set[str] = set()
        for listed in (root / LEASES).glob("*.keys"):
            try:
                with FileLock(listed.with_suffix(".lock"), timeout=0):
                    listed.unlink(missing_ok=True)
                listed.with_suffix(".lock").unlink(missing_ok=True)
            except (Timeout, PermissionError):
                with suppress(FileNotFoundError):
                    keys.update(listed.read_text(encoding="utf-8").split())
        yield keys


def last_use(root: Path, key: str) -> float:
    try:
        return (root / USED / key).stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _guard(root: Path) -> FileLock:
    (root / LEASES).mkdir(parents=True, exist_ok=True)
    return FileLock(root / LEASES / "guard.lock")


def _end(owner: int, root: Path, listed: Path, lock: FileLock, keys: set[str]) -> None:
    """Stop protecting a command's cache keys from `cache gc`, and update their last-used times."""
    if os.getpid() != owner or not keys:
        return
    # A run of several days uses its tokens until its end.
    for key in keys:
        with suppress(OSError):
            os.utime(root / USED / key)
    with suppress(OSError):
        listed.unlink(missing_ok=True)
        lock.release()
        listed.with_suffix(".lock").unlink(missing_ok=True)


def run_in_background(work: Callable[[], Result]) -> Future[Result]:
    """Run `work` in a daemon thread, which unlike an executor's thread does not keep an interrupted process alive."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
