"""Cutting prefix trees into micro-batches that fit the token budget: packed, padded, or in static shapes."""

import math

from ftpipe.training.batching.plan import PACKING, ExecutionOptions, MicroBatch
from ftpipe.training.batching.prefix_tree import Segment, inseparable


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
    """Stack rows of one bucket, a power of two at a time, so that shapes are few and no row is all padding."""
    buckets: dict[int, list[list[Segment]]] = {}
    for unit in inseparable(rows):
        buckets.setdefault(bucket(_width(unit)), []).append(unit)
    micro_batches = []
    for length, waiting in sorted(buckets.items(), reverse=True):
        while waiting:
            taken = 1 << (min(len(waiting), max(budget // (length * len(waiting[0])), 1)).bit_length() - 1)
            micro_batches.append(MicroBatch([row for unit in waiting[:taken] for row in unit]))
            waiting = waiting[taken:]
    return micro_batches
