"""Cutting prefix trees into micro-batches that fit the token budget: packed, padded, or in static shapes."""

import math
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from ftpipe.training.batching.plan import PACKING, ExecutionOptions, MicroBatch
from ftpipe.training.batching.prefix_tree import Segment, inseparable

# In static shapes, what one more micro-batch costs, in tokens of padding. Each reads all the weights twice, unpacks
# 4-bit ones twice, and launches every kernel. So rows of neighbouring lengths are joined, up to about 2,000 tokens.
_MICRO_BATCH_COST = 1536


def cut_forest(forest: list[Segment], execution: ExecutionOptions) -> list[MicroBatch]:
    cut = _bucketed if execution.static_shapes else _packed if PACKING in execution.fast_paths else _padded
    return cut(forest, execution.max_tokens)


def fits(trees: list[Segment], budget: int, *, may_span: bool) -> bool:
    """Say whether the trees can be cut to the budget. A single example may exceed it, in a micro-batch of its own."""
    return all(
        sum(tree.size for tree in unit) <= budget
        or len({example for tree in unit for example in tree.examples}) == 1
        or (may_span and _can_span(unit) and fits(unit[0].children, _budget_after(unit[0], budget), may_span=True))
        for unit in inseparable(trees)
    )


def _can_span(unit: list[Segment]) -> bool:
    """Say whether the root can be a micro-batch of its own, which its children's micro-batches continue."""
    root = unit[0]
    return len(unit) == 1 and bool(root.children) and not root.owners.size and len(root.examples) != 1


def _budget_after(prefix: Segment, budget: int) -> int:
    # A prefix that nearly fills the budget would otherwise leave micro-batches of one short row each.
    return max(budget - len(prefix.tokens), budget // 2, 1)


def _packed(trees: list[Segment], budget: int) -> list[MicroBatch]:
    units = [(sum(tree.size for tree in unit), unit) for unit in inseparable(trees)]
    spanning = [unit[0] for size, unit in units if size > budget and _can_span(unit)]
    whole = sorted((each for each in units if each[1][0] not in spanning), key=lambda each: -each[0])
    # Even micro-batches need less memory than full ones followed by a small one, and are no slower.
    bins: list[list[Segment]] = [[] for _ in range(math.ceil(sum(min(size, budget) for size, _ in whole) / budget))]
    loads = [0] * len(bins)
    for size, unit in whole:
        emptiest = loads.index(min(loads))
        if loads[emptiest] and loads[emptiest] + size > budget:
            emptiest = len(bins)
            bins.append([])
            loads.append(0)
        bins[emptiest].extend(segment for tree in unit for segment in tree.with_descendants())
        loads[emptiest] += size
    micro_batches = [MicroBatch(segments) for segments in bins if segments]
    return micro_batches + [
        MicroBatch([tree], _packed(tree.children, _budget_after(tree, budget))) for tree in spanning
    ]


def _padded(rows: list[Segment], budget: int) -> list[MicroBatch]:
    """Stack rows of similar length, padded on the right, as the unmodified model takes them."""
    micro_batches: list[MicroBatch] = []
    for unit in sorted(inseparable(rows), key=lambda unit: -_width(unit)):
        if (
            micro_batches
            and (len(micro_batches[-1].segments) + len(unit)) * _width(micro_batches[-1].segments) <= budget
        ):
            micro_batches[-1].segments.extend(unit)
        else:
            micro_batches.append(MicroBatch(unit))
    return micro_batches


def _width(rows: list[Segment]) -> int:
    return max(row.size for row in rows)


def bucket(length: int) -> int:
    """Round a length up to one of eight fixed lengths in each doubling, which adds less than an eighth."""
    spacing = 1 << max(length.bit_length() - 4, 0)
    return -(-length // spacing) * spacing


def _bucketed(rows: list[Segment], budget: int) -> list[MicroBatch]:
    """Stack rows of similar length, a power of two at a time, so that shapes are few.

    Of all ways to cut the rows, sorted by length, this takes the one that costs least in padding and micro-batches.
    """
    units = sorted(inseparable(rows), key=lambda unit: -_width(unit))
    rows_before = [0, *accumulate(len(unit) for unit in units)]
    # For each start: the least cost of the units from there on, where its first micro-batch stops, and its height.
    cheapest = {len(units): (0, 0, 0)}
    for start in reversed(range(len(units))):
        width, choices = bucket(_width(units[start])), []
        for height in _heights(len(units[start]), rows_before[-1] - rows_before[start], budget // width):
            stop = bisect_right(rows_before, rows_before[start] + height) - 1
            choices.append((height * width + _MICRO_BATCH_COST + cheapest[stop][0], stop, height))
        cheapest[start] = min(choices)
    micro_batches, start = [], 0
    while start < len(units):
        _, stop, height = cheapest[start]
        own = [row for unit in units[start:stop] for row in unit]
        micro_batches.append(MicroBatch(own + [_blank_row() for _ in range(height - len(own))]))
        start = stop
    return micro_batches


def _heights(fewest: int, waiting: int, most: int) -> list[int]:
    """List how many rows a micro-batch may have: powers of two within the budget, or else its first unit alone."""
    powers = [1 << exponent for exponent in range((waiting - 1).bit_length() + 1)]
    return [height for height in powers if fewest <= height <= most] or [fewest]


def _blank_row() -> Segment:
    return Segment(np.empty(0, np.int64), 0, None, np.empty((3, 0), np.int64))
