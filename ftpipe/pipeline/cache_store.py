"""The on-disk cache, in which each result is computed once, stored atomically and verified before reuse."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ftpipe.pipeline.atomic_files import discard, files_under, move, read_json, remove, remove_scratch, write_json
from ftpipe.pipeline.digests import Digests, digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.git_ignore import keep_out_of_git
from ftpipe.pipeline.locks import Lease, locked
from ftpipe.pipeline.progress import Reporter

FORMAT = 1
MANIFEST = "entry.json"
_USUAL_FOLDER = ".ftpipe"
KEY = re.compile(r"[0-9a-f]{32}")
# The cache may share its folder with the user's files, so these match only its own.
_OWN_FILES = (
    "/store.json",
    "/*/" + "[0-9a-f]" * 32 + "*",
    "/digests/[0-9]*-*.json",
    "/leases/guard.lock",
    "/hpu-graphs/",
)

Status = Literal["ran", "cached", "resumed"]
CacheState = Literal["cached", "partial", "new"]
# Says whether the files that a cached result refers to are still there.
Validator = Callable[[dict[str, Any]], bool]


@dataclass(frozen=True)
class Task:
    """Describes a cacheable computation. Its cache key is a hash of its kind, version, settings and inputs."""

    kind: str
    # Increase it whenever the same spec and inputs would give another result.
    version: int
    spec: dict[str, Any]
    # Digests and upstream keys, under names that read well before "changed".
    inputs: dict[str, Any]
    # Used in place of the computed key, so that a stored run keeps the key that it began with.
    pinned_key: str | None = None

    @cached_property
    def record(self) -> dict[str, Any]:
        record = {"kind": self.kind, "version": self.version, "spec": self.spec, "inputs": self.inputs}
        return dict(json.loads(json.dumps(record)))

    @cached_property
    def key(self) -> str:
        return self.pinned_key or digest_of(self.record)[:32]

    def why_new(self, earlier: Iterable[dict[str, Any]]) -> str:
        """Explain a cache miss by naming what changed since the most similar cached computation."""
        records = list(earlier)
        # Another version's keys are made differently, so comparing with them would name changes that are none.
        comparable = [record for record in records if record.get("version") == self.version]
        if records and not comparable:
            return "ftpipe's version changed"
        changes = min(map(self._changes_since, comparable), key=len, default=None)
        # With many changes, the earlier task was other work, and naming them would explain nothing.
        return f"{', '.join(changes)} changed" if changes and len(changes) <= 3 else "not in the cache"

    def _changes_since(self, earlier: dict[str, Any]) -> list[str]:
        changes = []
        for part in ("spec", "inputs"):
            old, new = earlier.get(part, {}), self.record[part]
            changes += [name for name in {**new, **old} if old.get(name) != new.get(name)]
        return changes


def default_cache() -> str:
    return os.environ.get("FTPIPE_CACHE") or _USUAL_FOLDER


@dataclass
class Work:
    """The temporary folder in which a cache entry is being built."""

    folder: Path
    # A builder that resumes earlier work sets this to the reason to show, such as "from step 3".
    resumed: str | None = None


@dataclass(frozen=True)
class Entry:
    """A finished cache entry: its folder, its result, and whether it was just built, resumed or reused."""

    key: str
    folder: Path
    result: dict[str, Any]
    status: Status
    reason: str
    seconds: float


class _LeasingDigests(Digests):
    """A file hasher that also protects each cached file it hashes from `cache gc`, since a read will follow."""

    def __init__(self, root: Path, lease: Lease) -> None:
        super().__init__(root / "digests")
        self._root, self._lease = root.resolve(), lease
        self.only_looking = False

    def of(self, path: Path) -> str:
        if not self.only_looking and (real := path.resolve()).is_relative_to(self._root):
            for folder in real.relative_to(self._root).parts[1:2]:
                if key := KEY.match(folder):
                    self._lease.add(key[0])
        return super().of(path)


class Store:
    """The on-disk cache. While this object lives, `cache gc` keeps the entries it returned, locked or verified."""

    def __init__(self, root: Path, reporter: Reporter) -> None:
        self.root = root
        self._lease = Lease(root)
        self._locked: list[str] = []
        self.digests = _LeasingDigests(root, self._lease)
        self._reporter = reporter
        if root.exists() and not root.is_dir():
            raise InputError(f"The cache {root} is a file. Choose a folder with cache=DIR.")
        marker = read_json(root / "store.json")
        if marker is None:
            write_json(root / "store.json", {"format": FORMAT})
        elif marker.get("format") != FORMAT:
            raise InputError(
                f"The cache {root} has format {marker.get('format')}, and this ftpipe reads format {FORMAT}. "
                "Upgrade ftpipe, or choose another folder with cache=DIR."
            )
        keep_out_of_git(root, ["*"] if root.name == _USUAL_FOLDER else _OWN_FILES)

    def get_or_build(
        self,
        task: Task,
        build: Callable[[Work], dict[str, Any]],
        *,
        resumable: bool = False,
        still_valid: Validator = lambda result: True,
        says_why: bool = True,
    ) -> Entry:
        """Return the cache entry for `task`, calling `build` first if the entry is missing or damaged.

        `resumable` keeps a failed build's files for the next attempt. `says_why` explains a cache miss, which requires
        reading the manifest of every entry of the same kind.
        """
        started = time.perf_counter()
        folder = self.folder_of(task)
        work = Work(folder.with_suffix(".partial"))
        with self.lock(task.key, f"the same {task.kind} step"):
            if folder.exists():
                manifest = read_json(folder / MANIFEST) or {}
                damage = self._damage(folder, manifest)
                if damage is None and still_valid(manifest["result"]):
                    return Entry(task.key, folder, manifest["result"], "cached", "", time.perf_counter() - started)
                damage = damage or "files that it refers to are gone"
                self._reporter.warn(f"The cache entry {folder} is damaged ({damage}); building it again.")
                reason = "its cache entry was damaged"
                remove(work.folder)
                move(folder, work.folder)
            else:
                reason = task.why_new(self._earlier_tasks(task.kind) if says_why else ())
            self._reporter.debug(f"{task.kind} {task.key}: {task.record}")
            result = self._build(task, build, work, resumable)
            move(work.folder, folder)
        status: Status = "resumed" if work.resumed else "ran"
        return Entry(task.key, folder, result, status, work.resumed or reason, time.perf_counter() - started)

    def peek(self, task: Task, *, still_valid: Validator = lambda result: True) -> tuple[CacheState, str]:
        """Return whether a result is cached and, if not, why, without locking it or marking it as used."""
        folder = self.folder_of(task)
        if folder.exists():
            manifest = read_json(folder / MANIFEST) or {}
            self.digests.only_looking = True
            try:
                if self._damage(folder, manifest) is None and still_valid(manifest["result"]):
                    return "cached", ""
            finally:
                self.digests.only_looking = False
            return "new", "its cache entry is damaged"
        if any(folder.with_suffix(".partial").glob("[!.]*")):
            return "partial", "an earlier run left unfinished work"
        return "new", task.why_new(self._earlier_tasks(task.kind))

    def folder_of(self, task: Task) -> Path:
        return self.root / task.kind / task.key

    def recorded(self, task: Task) -> dict[str, Any]:
        """Return a cached result without verifying its files, or an empty dict if there is none."""
        return dict((read_json(self.folder_of(task) / MANIFEST) or {}).get("result", {}))

    def open_folder(self, kind: str, identity: Any) -> Path:
        """Return a cache folder keyed by `identity` and protected from `cache gc`, for the caller to manage."""
        # The folder has no manifest, so the caller must verify its files.
        self._lease.add(key := digest_of(identity)[:32])
        return self.root / kind / key

    def lock(self, name: str, what: str) -> AbstractContextManager[None]:
        self._lease.add(name)
        self._locked.append(name)
        return locked(self.root / "locks" / f"{name}.lock", what, self._reporter)

    def memoize(
        self, question: Any, ask: Callable[[], dict[str, Any]], still_valid: Validator = lambda answer: True
    ) -> dict[str, Any]:
        """Return the cached answer to a slow question, such as which commit a branch names, or else call `ask`."""
        answer = self.get(question)
        if answer is None or not still_valid(answer):
            self.put(question, answer := ask())
        return answer

    def get(self, question: Any) -> dict[str, Any] | None:
        memo = read_json(self._memo(question)) or {}
        return dict(memo["answer"]) if "answer" in memo and memo.get("digest") == digest_of(memo["answer"]) else None

    def put(self, question: Any, answer: dict[str, Any]) -> None:
        write_json(self._memo(question), {"question": question, "answer": answer, "digest": digest_of(answer)})

    def _memo(self, question: Any) -> Path:
        return self.root / "answers" / f"{digest_of(question)[:32]}.json"

    def _build(
        self, task: Task, build: Callable[[Work], dict[str, Any]], work: Work, resumable: bool
    ) -> dict[str, Any]:
        if not resumable:
            remove(work.folder)
        work.folder.mkdir(parents=True, exist_ok=True)
        remove(work.folder / MANIFEST)
        remove_scratch(work.folder)
        locked_before = len(self._locked)
        try:
            # The round trip through JSON gives this run the very types that a later run reads from the manifest.
            result: dict[str, Any] = json.loads(json.dumps(build(work)))
            paths = files_under(work.folder)
            names = [path.relative_to(work.folder).as_posix() for path in paths]
            files = dict(zip(names, self.digests.of_each(paths), strict=True))
            content = {"task": task.record, "result": result, "files": files, "finished": time.time()}
            content["needs"] = self._locked[locked_before:]
            write_json(work.folder / MANIFEST, {**content, "digest": digest_of(content)})
        except BaseException:
            if not resumable:
                discard(work.folder)
            raise
        return result

    def _damage(self, folder: Path, manifest: dict[str, Any]) -> str | None:
        if not _is_intact(manifest):
            return f"{MANIFEST} is unreadable or has changed"
        return self.digests.mismatch(folder, manifest["files"])

    def _earlier_tasks(self, kind: str) -> Iterator[dict[str, Any]]:
        """Yield the settings and inputs of each finished cache entry of this kind, newest first."""
        manifests = [read_json(path) or {} for path in (self.root / kind).glob(f"*/{MANIFEST}")]
        for manifest in sorted(filter(_is_intact, manifests), key=lambda manifest: -manifest["finished"]):
            yield manifest["task"]


def _is_intact(manifest: dict[str, Any]) -> bool:
    return manifest.get("digest") == digest_of({name: value for name, value in manifest.items() if name != "digest"})
