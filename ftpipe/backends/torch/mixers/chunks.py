"""Cutting a micro-batch's segments into chunks, in the order in which a recurrence can take them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ftpipe.backends.torch.layout import Layout
from ftpipe.backends.torch.tensors import to_device


@dataclass(frozen=True)
class Step:
    """Chunks that have equally many before them, with an entry for each head of each."""

    entries: slice
    # So many of them, the first, hand their state on.
    continued: int
    # Which of those states each entry of the next step takes. None if that is one each, in order.
    handed_to: Tensor | None


@dataclass(frozen=True)
class Chunks:
    size: int
    steps: list[Step]
    # For each place of (chunks, heads, size), its row in (tokens, heads). Padding repeats a segment's last token.
    rows: Tensor
    padding: Tensor
    # And for each such row, its place.
    places: Tensor

    def cut(self, packed: Tensor) -> Tensor:
        """Turn (tokens, heads, width) into (chunks * heads, size, width), in fp32."""
        return packed.flatten(0, 1).index_select(0, self.rows).float().unflatten(0, (-1, self.size))

    def cut_with_padding(self, packed: Tensor, fill: float) -> Tensor:
        return self.cut(packed).flatten(0, 1).index_fill_(0, self.padding, fill).unflatten(0, (-1, self.size))

    def joined(self, chunked: Tensor, like: Tensor) -> Tensor:
        return chunked.flatten(0, 1).index_select(0, self.places).view(like.shape).to(like.dtype)


def chunks_of(layout: Layout, heads: int, size: int) -> Chunks:
    """No chunk spans two segments. A segment's first chunk follows its parent's last."""
    firsts, ends, before = [], [], []
    depths: list[int] = []
    last_of: list[int] = []
    for offset, length, parent in zip(layout.offsets, layout.own_lengths, layout.parents, strict=False):
        previous = -1 if parent is None else last_of[parent]
        for first in range(offset, offset + length, size):
            firsts.append(first)
            ends.append(offset + length)
            before.append(previous)
            depths.append(0 if previous < 0 else depths[previous] + 1)
            previous = len(firsts) - 1
        last_of.append(previous)
    is_continued = np.isin(np.arange(len(firsts)), before if layout.kept is None else [*before, last_of[-1]])
    order = np.lexsort((~is_continued, np.array(depths)))
    levels, steps, done = np.split(order, np.cumsum(np.bincount(depths))[:-1]), [], 0
    rank, head = np.argsort(order), np.arange(heads)
    for level, following in zip(levels, [*levels[1:], order[:0]], strict=True):
        givers = rank[np.array(before)[following]] - done
        is_in_order = np.array_equal(givers, np.arange(len(givers)))
        handed_to = None if is_in_order else to_device((givers[:, None] * heads + head).ravel(), layout.device)
        entries = slice(done * heads, (done + len(level)) * heads)
        steps.append(Step(entries, int(is_continued[level].sum()) * heads, handed_to))
        done += len(level)
    tokens, end = np.array(firsts)[order, None, None] + np.arange(size), np.array(ends)[order, None, None]
    rows = (np.minimum(tokens, end - 1) * heads + head[:, None]).ravel()
    is_real = np.broadcast_to(tokens < end, (len(order), heads, size)).ravel()
    places = np.empty(layout.offsets[-1] * heads, np.int64)
    places[rows[is_real]] = np.flatnonzero(is_real)
    return Chunks(size, steps, *(to_device(each, layout.device) for each in (rows, np.flatnonzero(~is_real), places)))
