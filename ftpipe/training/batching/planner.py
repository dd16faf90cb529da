"""Planning a step: balancing its examples across ranks, and cutting each rank's into micro-batches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ftpipe.training.batching.loss import MicroBatchLoss
from ftpipe.training.batching.micro_batches import cut_forest, fits
from ftpipe.training.batching.plan import PREFIX_SHARING, ExecutionOptions, MicroBatch, StepPlan
from ftpipe.training.batching.prefix_tree import Segment, build_forest
from ftpipe.training.objective import (
    Example,
    LossForm,
    Objective,
)

# Long enough for any model's kernels.
_IDLE_TOKENS = 8


def plan_step(examples: Sequence[Example], objective: Objective, execution: ExecutionOptions) -> StepPlan:
    """Plan one step. However it is balanced and cut, the gradient is the same."""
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
        labelled_tokens=sum(sequence.labelled_tokens for sequence in sequences),
        longest=max(sum(tree.size for tree in forest) for forest in alone) if is_tied else max(needed),
    )
    if execution.ranks == 1:
        return plan
    at_least = max(map(len, by_rank)) if execution.lockstep else 1
    padded = ([*own, *[idle_micro_batch()] * (at_least - len(own))] for own in by_rank)
    return replace(plan, rank_plans=tuple(replace(plan, micro_batches=own) for own in padded))


def balance_ranks(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Return the positions of each rank's examples. The longest go first, each to the rank with the fewest tokens."""
    groups: dict[int | None, list[int]] = {}
    for at, each in enumerate(examples):
        groups.setdefault(each.group, []).append(at)
    # A group stays together, so that its prompt is computed once, unless that would leave a rank idle.
    units = [[at] for at in range(len(examples))] if None in groups or len(groups) < ranks else list(groups.values())
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, unit in sorted(
        (-sum(len(each) for at in unit for each in examples[at].sequences), unit) for unit in units
    ):
        lightest = loads.index(min(loads))
        shares[lightest].extend(unit)
        loads[lightest] -= size
    return shares


def idle_micro_batch() -> MicroBatch:
    """Return a micro-batch that joins every collective and adds nothing: its one prediction has a weight of zero."""
    return MicroBatch([Segment(np.zeros(_IDLE_TOKENS, np.int64), 0, None, np.zeros((3, 1), np.int64))])


def _forest(examples: dict[int, Example], is_tied: bool, execution: ExecutionOptions) -> list[Segment]:
    """Build one rank's prefix trees. With `is_tied`, all of an example's labels must stay in one micro-batch."""
    share = PREFIX_SHARING in execution.fast_paths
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
