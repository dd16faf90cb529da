"""Arranges a step's sequences as prefix trees, so that a prefix shared by several sequences is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Spans, TokenSequence
from ftpipe.pipeline.seeded_shuffle import seed_from

Ids = NDArray[np.int64]
# Sharing fewer tokens saves less than the extra attention call costs.
MIN_SHARED_TOKENS = 8
_NO_TARGET = -1
# Trees are walked by recursion, here and in the backends.
_DEEPEST = 48


@dataclass(eq=False)
class Segment:
    """A node of a prefix tree: a run of tokens that one or more sequences share."""

    tokens: Ids
    # The position of the first token in its sequences.
    start: int
    parent: "Segment | None"
    # One column per prediction: the offset in `tokens`, the token to predict, and how many sequences ask for it.
    targets: Ids
    # Where a loss tells sequences apart, one column per prediction: its example, and which sequence of that.
    owners: Ids = field(default_factory=lambda: np.empty((2, 0), np.int64))
    children: list["Segment"] = field(default_factory=list)
    # How many sequences these tokens stand for.
    sequences: int = 0
    # Image spans, by their offsets in `tokens`. A tree branches before a span or after it, so none is cut.
    spans: Spans = ()

    @cached_property
    def size(self) -> int:
        """Count the tokens in this tree node and its descendants."""
        return len(self.tokens) + sum(child.size for child in self.children)

    @cached_property
    def examples(self) -> set[int]:
        """Return the indices of the examples that have target tokens in this tree node or its descendants."""
        return set(self.owners[0].tolist()).union(*(child.examples for child in self.children))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the arrays in the narrowest integer types, to send fewer bytes to the other ranks."""
        narrow = [each.astype(np.min_scalar_type(each.max(initial=0))) for each in (self.tokens, *self.targets)]
        return {**vars(self), "tokens": narrow[0], "targets": narrow[1:]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: np.array(state[name], np.int64) for name in ("tokens", "targets")})

    def with_descendants(self) -> Iterator["Segment"]:
        yield self
        for child in self.children:
            yield from child.with_descendants()

    def path(self) -> list["Segment"]:
        """Return the tree nodes from the root down to this node."""
        return [*(self.parent.path() if self.parent else []), self]


class _Shifted(NamedTuple):
    """A sequence as input tokens, each with the next token as its target."""

    inputs: Ids
    targets: Ids
    # What sharing compares: the inputs, with spans told apart by their content.
    contents: Ids
    owner: tuple[int, int] | None
    spans: Spans


def build_forest(
    sequences: Sequence[TokenSequence],
    *,
    share: bool,
    owners: Sequence[tuple[int, int]] | None = None,
    prompts_only: bool = False,
) -> list[Segment]:
    """Arrange the sequences as prefix trees. Without `share`, each sequence becomes a tree of one node."""
    # `owners` holds each sequence's (example index, index in the example), for losses that tell sequences apart.
    # Without it, identical targets in a shared prefix are merged into one target with a count.
    rows = [_shifted(each, owners[at] if owners else None) for at, each in enumerate(sequences) if each.labelled_tokens]
    if prompts_only:
        for number, row in enumerate(rows):
            # From the first prediction on, no row is like another.
            row.contents[np.argmax(row.targets != _NO_TARGET) :] = -1 - number
    return _shallow_trees(rows) if share else [_segment([row], 0, len(row.inputs), None) for row in rows]


def inseparable(trees: Sequence[Segment]) -> list[list[Segment]]:
    """Group the prefix trees that must share a micro-batch, such as the two halves of a preference pair."""
    units: list[list[Segment]] = []
    unit_of: dict[int, list[Segment]] = {}
    for tree in trees:
        unit = [tree]
        for earlier in [unit_of[example] for example in tree.examples if example in unit_of]:
            unit[:0] = earlier
            earlier.clear()
        unit_of.update((example, unit) for each in unit for example in each.examples)
        units.append(unit)
    return [unit for unit in units if unit]


def _shifted(sequence: TokenSequence, owner: tuple[int, int] | None) -> _Shifted:
    # Nothing after the last label can affect the loss, so it is left out.
    end = int(np.flatnonzero(sequence.loss_mask)[-1])
    ids = sequence.ids[: end + 1].astype(np.int64)
    contents = ids[:-1].copy()
    for span in sequence.spans:
        contents[span.start : span.stop] = -1 - seed_from(span.digest) % 2**62
    targets = np.where(sequence.loss_mask[1 : end + 1], ids[1:], _NO_TARGET)
    return _Shifted(ids[:-1], targets, contents, owner, sequence.spans)


class _TooDeep(Exception):
    pass


def _shallow_trees(rows: list[_Shifted]) -> list[Segment]:
    """Build prefix trees of limited depth, by halving the set of rows whenever a tree gets too deep."""
    try:
        return _grow(rows, 0, None, 0)
    except _TooDeep:
        rows = sorted(rows, key=lambda row: row.contents.tobytes())
        return _shallow_trees(rows[: len(rows) // 2]) + _shallow_trees(rows[len(rows) // 2 :])


def _grow(rows: list[_Shifted], start: int, parent: Segment | None, depth: int) -> list[Segment]:
    if depth > _DEEPEST:
        raise _TooDeep
    groups: dict[bytes, list[_Shifted]] = {}
    for row in rows:
        if len(row.inputs) > start:
            groups.setdefault(row.contents[start : start + MIN_SHARED_TOKENS].tobytes(), []).append(row)
    segments = []
    for group in groups.values():
        stop = min(len(row.inputs) for row in group)
        for row in group[1:]:
            differences = np.flatnonzero(row.contents[start:stop] != group[0].contents[start:stop])
            stop = start + int(differences[0]) if len(differences) else stop
        segments.append(_segment(group, start, stop, parent))
        segments[-1].children = _grow(group, stop, segments[-1], depth + 1)
    return segments


def _segment(rows: list[_Shifted], start: int, stop: int, parent: Segment | None) -> Segment:
    wanted = np.stack([row.targets[start:stop] for row in rows])
    asking, offsets = np.nonzero(wanted != _NO_TARGET)
    predictions, counts = offsets << 32 | wanted[asking, offsets], np.ones_like(offsets)
    owners = np.empty((2, 0), np.int64)
    if rows[0].owner:
        owners = np.array([row.owner for row in rows], np.int64)[asking].T
    elif len(rows) > 1:
        predictions, counts = np.unique(predictions, return_counts=True)
    targets = np.stack([predictions >> 32, predictions & 0xFFFFFFFF, counts])
    spans = tuple(each.moved(-start) for each in rows[0].spans if start <= each.start < stop)
    return Segment(rows[0].inputs[start:stop], start, parent, targets, owners, sequences=len(rows), spans=spans)


def padded_ids(segments: Sequence[Segment], width: int) -> Ids:
    """Return a right-padded matrix of token ids, with one row for each prefix-tree node."""
    ids = np.zeros((len(segments), width), np.int64)
    for row, segment in zip(ids, segments, strict=True):
        row[: len(segment.tokens)] = segment.tokens
    return ids


def labels_of(segments: Sequence[Segment], offsets: Ids) -> Ids:
    """Return a batch's prediction targets as three rows: position in the batch, token id and count."""
    return np.concatenate([each.targets + np.c_[[at, 0, 0]] for each, at in zip(segments, offsets, strict=True)], 1)
