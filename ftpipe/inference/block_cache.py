"""The cache of a model's per-row results: answers, log-probabilities and a teacher's likeliest tokens.

A block is one cache entry, with the arrays of some rows and those rows' digests. An index lists a task's blocks, so a
row is found in whichever block computed it. An interruption loses one block.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.store import Entry, Store, Task, Work

# A named tuple of arrays, which all have the same length.
Result = TypeVar("Result", bound=NamedTuple)
# Computes a block. Its arguments are the rows' positions and, for a progress bar, the number of rows that are done.
Compute = Callable[[Sequence[int], int], Sequence[Result]]

# A block holds this share of the rows computed before it, so that a large data set makes few entries.
_GROWTH = 0.25
_OPEN_BLOCKS = 32


class BlockSize(NamedTuple):
    """The limits on a block's number of rows."""

    smallest: int
    largest: int


class CachedRows(Generic[Result]):
    """One result for each of the rows' `digests`, which is read from its memory-mapped block when it is indexed."""

    def __init__(
        self,
        store: Store,
        task: Task,
        digests: Sequence[str],
        result_type: type[Result],
        compute: Compute[Result],
        size: BlockSize,
    ) -> None:
        self._type, self._digests = result_type, digests
        # By a row's digest: its block's folder, and its range in that block's arrays.
        self._places: dict[str, tuple[Path, int, int]] = {}
        self._arrays = lru_cache(_OPEN_BLOCKS)(partial(_map_arrays, result_type._fields))
        # How many rows were not in the cache.
        self.computed = 0
        self._fetch(store, task, compute, size)

    def __getitem__(self, index: int) -> Result:
        folder, start, stop = self._places[self._digests[index]]
        return self._type._make(np.array(each[start:stop]) for each in self._arrays(folder))

    def _fetch(self, store: Store, task: Task, compute: Compute[Result], size: BlockSize) -> None:
        """Find the rows among the task's blocks, and compute the missing ones into new blocks."""
        index, wanted = ["blocks", task.key], set(self._digests)
        # With the lock, trials that run side by side compute each row once.
        with store.lock(digest_of(index)[:32], f"the same {task.kind} step"):
            blocks = []
            for block in (store.get(index) or {}).get("blocks", []):
                own = _block_task(task, block)
                if rows := store.recorded(own).get("rows"):
                    blocks.append(block)
                    if not wanted.isdisjoint(rows) and store.peek(own)[0] == "cached":
                        self._add(store.get_or_build(own, lambda _: {}))
            # A row that occurs twice is computed once.
            unique = {digest: at for at, digest in enumerate(self._digests) if digest not in self._places}
            missing, start = list(unique.values()), 0
            while start < len(missing):
                length = min(max(size.smallest, int(start * _GROWTH)), size.largest)
                positions = missing[start : start + length]
                block = digest_of([self._digests[at] for at in positions])
                build = partial(self._build, compute, positions, len(self._digests) - len(missing) + start)
                self._add(store.get_or_build(_block_task(task, block), build, says_why=False))
                blocks = list(dict.fromkeys([*blocks, block]))
                store.put(index, {"blocks": blocks})
                start += len(positions)

    def _build(self, compute: Compute[Result], positions: list[int], done: int, work: Work) -> dict[str, Any]:
        results = compute(positions, done)
        for name, arrays in zip(self._type._fields, zip(*results, strict=True), strict=True):
            # An empty list would turn integers into floats.
            np.save(work.folder / f"{name}.npy", np.concatenate([each for each in arrays if len(each)] or arrays))
        self.computed += len(positions)
        return {"rows": [self._digests[at] for at in positions], "lengths": [len(each[0]) for each in results]}

    def _add(self, block: Entry) -> None:
        ranges = pairwise([0, *accumulate(block.result["lengths"])])
        for digest, (start, stop) in zip(block.result["rows"], ranges, strict=True):
            self._places[digest] = block.folder, start, stop


def _block_task(task: Task, block: str) -> Task:
    return replace(task, inputs={**task.inputs, "rows": block})


def _map_arrays(names: Sequence[str], folder: Path) -> list[Any]:
    return [np.load(folder / f"{name}.npy", mmap_mode="r") for name in names]
