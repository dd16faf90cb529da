"""A step's sequences as a tree, in which tokens that several begin with stand once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ftpipe.training.batches import TokenSequence

Ids = NDArray[np.int64]
# Sharing fewer tokens saves less than the extra attention call costs.
MIN_SHARED_TOKENS = 8
_NO_TARGET = -1


@dataclass(eq=False)
class Segment:
    tokens: Ids
    # The position of the first token in its sequences.
    start: int
    parent: "Segment | None"
    # One column per prediction: the offset in `tokens`, the token to predict, and how many sequences ask for it.
    targets: Ids
    # Where a loss tells sequences apart: for each prediction, its sequence. Two in a row, from an even one, are a pair.
    owners: Ids = field(default_factory=lambda: np.empty(0, np.int64))
    children: list["Segment"] = field(default_factory=list)

    @cached_property
    def size(self) -> int:
        """Tokens in this segment and all below it."""
        return len(self.tokens) + sum(child.size for child in self.children)

    @cached_property
    def pairs(self) -> set[int]:
        """Those that have labels in this segment or below it."""
        return set((self.owners // 2).tolist()).union(*(child.pairs for child in self.children))

    def with_descendants(self) -> Iterator["Segment"]:
        yield self
        for child in self.children:
            yield from child.with_descendants()

    def path(self) -> list["Segment"]:
        """The segments that this one attends to, itself last."""
        return [*(self.parent.path() if self.parent else []), self]


def build_forest(sequences: Sequence[TokenSequence], *, share: bool, owners: Sequence[int] = ()) -> list[Segment]:
    shifted = [_shifted(ids, labelled) for ids, labelled in sequences if labelled[1:].any()]
    if owners:
        shifted = [np.vstack([row, np.full_like(row[0], owner)]) for row, owner in zip(shifted, owners, strict=True)]
    return _grow(shifted, 0, None) if share else [_segment([row], 0, row.shape[1], None) for row in shifted]


def inseparable(trees: Sequence[Segment]) -> list[list[Segment]]:
    """The trees in units that must share a pass, since they hold labels of one pair. Without pairs, one each."""
    units: list[list[Segment]] = []
    unit_of: dict[int, list[Segment]] = {}
    for tree in trees:
        unit = [tree]
        for earlier in [unit_of[pair] for pair in tree.pairs if pair in unit_of]:
            unit[:0] = earlier
            earlier.clear()
        unit_of.update((pair, unit) for each in unit for pair in each.pairs)
        units.append(unit)
    return [unit for unit in units if unit]


def _shifted(ids: Ids, labelled: NDArray[np.bool_]) -> Ids:
    """Inputs over their targets. Nothing after the last label can affect the loss, so it is left out."""
    end = int(np.flatnonzero(labelled)[-1])
    ids = ids[: end + 1].astype(np.int64)
    return np.stack([ids[:-1], np.where(labelled[1 : end + 1], ids[1:], _NO_TARGET)])


def _grow(rows: list[Ids], start: int, parent: Segment | None) -> list[Segment]:
    groups: dict[bytes, list[Ids]] = {}
    for row in rows:
        if row.shape[1] > start:
            groups.setdefault(row[0, start : start + MIN_SHARED_TOKENS].tobytes(), []).append(row)
    segments = []
    for group in groups.values():
        stop = min(row.shape[1] for row in group)
        for row in group[1:]:
            differences = np.flatnonzero(row[0, start:stop] != group[0][0, start:stop])
            stop = start + int(differences[0]) if len(differences) else stop
        segments.append(_segment(group, start, stop, parent))
        segments[-1].children = _grow(group, stop, segments[-1])
    return segments


def _segment(rows: list[Ids], start: int, stop: int, parent: Segment | None) -> Segment:
    wanted = np.stack([row[1, start:stop] for row in rows])
    asking, offsets = np.nonzero(wanted != _NO_TARGET)
    predictions, counts = offsets << 32 | wanted[asking, offsets], np.ones_like(offsets)
    owners = asking[:0]
    if len(rows[0]) > 2:
        owners = np.array([row[2, 0] for row in rows])[asking]
    elif len(rows) > 1:
        predictions, counts = np.unique(predictions, return_counts=True)
    targets = np.stack([predictions >> 32, predictions & 0xFFFFFFFF, counts])
    return Segment(rows[0][0, start:stop], start, parent, targets, owners)
