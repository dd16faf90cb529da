"""Splits a training step's examples across ranks, and into micro-batches that fit a token budget."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from ftpipe.training.objective import Example, LossForm, Objective, labelled_tokens
from ftpipe.training.prefix_tree import Segment, build_forest, inseparable
from ftpipe.training.step_plan import PACKING, PREFIX_SHARING, ExecutionOptions, MicroBatch, MicroBatchLoss, StepPlan

# The length of an idle rank's dummy micro-batch, which is enough for any model's kernels.
_IDLE_TOKENS = 8
# In static shapes, what one more micro-batch costs, in tokens of padding. Each reads all the weights twice, unpacks
# 4-bit ones twice, and launches every kernel. So rows of neighbouring lengths are joined, up to about 2,000 tokens.
_MICRO_BATCH_COST = 1536


def plan_step(examples: Sequence[Example], objective: Objective, execution: ExecutionOptions) -> StepPlan:
    """Split one step's examples over ranks and micro-batches. The gradient does not depend on the split."""
    if not examples:
        # The gradient is zero, and the optimizer takes its step with that.
        idle = StepPlan(execution, [idle_micro_batch()])
        return replace(idle, rank_plans=(idle,) * execution.ranks) if execution.ranks > 1 else idle
    is_tied = objective.loss_form != LossForm.CROSS_ENTROPY
    shares = balance_ranks(examples, execution.ranks) if execution.ranks > 1 else [list(range(len(examples)))]
    forests = [_forest({position: examples[position] for position in share}, is_tied, execution) for share in shares]
    by_rank = [[_with_loss(each, examples, objective) for each in cut_forest(forest, execution)] for forest in forests]
    sequences = [sequence for example in examples for sequence in example.sequences]
    needed = [int(sequence.loss_mask.nonzero()[0][-1]) for sequence in sequences if sequence.loss_mask.any()]
    computed = sum(tree.size for forest in forests for tree in forest)
    alone = (_forest({0: example}, is_tied, execution) for example in examples)
    plan = StepPlan(
        execution,
        micro_batches=[each for own in by_rank for each in own],
        normalizer=objective.normalizer(examples),
        tokens=sum(map(len, sequences)),
        computed_tokens=computed,
        shared_tokens=sum(needed) - computed,
        labelled_tokens=labelled_tokens(examples),
        longest=max(sum(tree.size for tree in forest) for forest in alone) if is_tied else max(needed),
    )
    if execution.ranks == 1:
        return plan
    at_least = max(map(len, by_rank)) if execution.lockstep else 1
    padded = ([*own, *[idle_micro_batch()] * (at_least - len(own))] for own in by_rank)
    return replace(plan, rank_plans=tuple(replace(plan, micro_batches=own) for own in padded))


def balance_ranks(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Return each rank's example indices. Examples are assigned longest first to the rank with the fewest tokens."""
    groups: dict[int | None, list[int]] = {}
    for at, each in enumerate(examples):
        groups.setdefault(each.group, []).append(at)
    # A group stays together, so that its prompt is computed once, unless that would leave a rank idle.
    units = [[at] for at in range(len(examples))] if None in groups or len(groups) < ranks else list(groups.values())
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads, sizes = [0] * ranks, [sum(map(len, each.sequences)) for each in examples]
    for unit in sorted(units, key=lambda unit: -sum(sizes[at] for at in unit)):
        lightest = loads.index(min(loads))
        shares[lightest].extend(unit)
        loads[lightest] += sum(sizes[at] for at in unit)
    return shares


def idle_micro_batch() -> MicroBatch:
    """Return a dummy micro-batch with zero loss, so that an idle rank still takes part in every collective."""
    return MicroBatch([Segment(np.zeros(_IDLE_TOKENS, np.int64), 0, None, np.zeros((3, 1), np.int64))])


def _forest(examples: dict[int, Example], is_tied: bool, execution: ExecutionOptions) -> list[Segment]:
    """Arrange one rank's sequences as prefix trees, so that shared prefixes are computed once."""
    share = PREFIX_SHARING in execution.fast_paths
    # A unit's sequences must share a micro-batch. With `is_tied`, a unit is a whole example.
    units = [[(sequence, (at, n)) for n, sequence in enumerate(each.sequences)] for at, each in examples.items()]
    if not is_tied:
        units = [[owned] for unit in units for owned in unit]

    def build(start: int, stop: int, prompts_only: bool = False) -> list[Segment]:
        owned = [each for unit in units[start:stop] for each in unit]
        owners = [owner for _, owner in owned] if is_tied else None
        return build_forest([sequence for sequence, _ in owned], share=share, owners=owners, prompts_only=prompts_only)

    def fitting(start: int, stop: int) -> list[Segment]:
        # Where a shared prefix binds more tokens together than fit, it is computed once for each half.
        forest, middle = build(start, stop), (start + stop) // 2
        if stop - start <= 1 or fits(forest, execution.max_tokens, may_span=not execution.lockstep):
            return forest
        # A prompt that holds no label can be a micro-batch of its own, which those of its completions continue.
        is_grouped = share and not execution.lockstep and any(each.group is not None for each in examples.values())
        if is_grouped and fits(forest := build(start, stop, True), execution.max_tokens, may_span=True):
            return forest
        return fitting(start, middle) + fitting(middle, stop)

    if not is_tied and not (share and execution.lockstep):
        return build(0, len(units))
    units.sort(key=lambda unit: unit[0][0].ids.tobytes())
    return fitting(0, len(units))


def _with_loss(micro_batch: MicroBatch, examples: Sequence[Example], objective: Objective) -> MicroBatch:
    dependents = [_with_loss(each, examples, objective) for each in micro_batch.dependents]
    positions, numbers = np.concatenate([segment.owners for segment in micro_batch.segments], axis=1)
    if not len(positions):
        return MicroBatch(micro_batch.segments, dependents)
    present, which = np.unique(positions, return_inverse=True)
    own = {position: examples[position] for position in present.tolist()}
    firsts = np.cumsum([0, *(len(example.sequences) for example in own.values())])
    return MicroBatch(micro_batch.segments, dependents, MicroBatchLoss(objective, own, firsts[which] + numbers))


def cut_forest(forest: list[Segment], execution: ExecutionOptions) -> list[MicroBatch]:
    cut = _bucketed if execution.static_shapes else _packed if PACKING in execution.fast_paths else _padded
    return cut(forest, execution.max_tokens)


def fits(trees: list[Segment], budget: int, *, may_span: bool) -> bool:
    """Say whether these prefix trees can be split into micro-batches of at most `budget` tokens."""
    return all(
        sum(tree.size for tree in unit) <= budget
        # A single example cannot be split, so it may exceed the budget.
        or len({example for tree in unit for example in tree.examples}) == 1
        or (may_span and _can_span(unit) and fits(unit[0].children, _budget_after(unit[0], budget), may_span=True))
        for unit in inseparable(trees)
    )


def _can_span(unit: list[Segment]) -> bool:
    """Say whether a shared prefix can run as a micro-batch of its own, with its KV cache reused by later ones."""
    root = unit[0]
    return len(unit) == 1 and bool(root.children) and not root.owners.size and len(root.examples) != 1


def _budget_after(prefix: Segment, budget: int) -> int:
    # A prefix that nearly fills the budget would otherwise leave micro-batches of one short row each.
    return max(budget - len(prefix.tokens), budget // 2, 1)


def _packed(trees: list[Segment], budget: int) -> list[MicroBatch]:
    """Pack prefix trees into micro-batches of about equal size, splitting oversized trees where possible."""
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
    prefixes = [MicroBatch([tree], _packed(tree.children, _budget_after(tree, budget))) for tree in spanning]
    return [MicroBatch(segments) for segments in bins if segments] + prefixes


def _padded(rows: list[Segment], budget: int) -> list[MicroBatch]:
    """Batch rows of similar length with right padding, for models that run without packing."""
    micro_batches: list[MicroBatch] = []
    for unit in sorted(inseparable(rows), key=lambda unit: -_width(unit)):
        last = micro_batches[-1].segments if micro_batches else []
        if last and (len(last) + len(unit)) * _width(last) <= budget:
            last.extend(unit)
        else:
            micro_batches.append(MicroBatch(unit))
    return micro_batches


def _width(rows: list[Segment]) -> int:
    return max(row.size for row in rows)


def bucket(length: int) -> int:
    """Round a sequence length up to a bucket. Eight buckets per power of two keep the padding under an eighth."""
    spacing = 1 << max(length.bit_length() - 4, 0)
    return -(-length // spacing) * spacing


def _bucketed(rows: list[Segment], budget: int) -> list[MicroBatch]:
    """Batch rows of similar length into power-of-two batch sizes, so that few distinct shapes are compiled.

    The rows are sorted by length, then split where the cost of padding and of extra micro-batches is lowest.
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
    """List the batch sizes to try for a static-shape micro-batch, preferring powers of two."""
    powers = [1 << exponent for exponent in range((waiting - 1).bit_length() + 1)]
    return [height for height in powers if fewest <= height <= most] or [fewest]


def _blank_row() -> Segment:
    return Segment(np.empty(0, np.int64), 0, None, np.empty((3, 0), np.int64))
