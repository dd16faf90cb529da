"""Sharing a step's rows out among ranks. However they are dealt, the gradient is the same."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ftpipe.objectives.dpo import Pair
from ftpipe.training.batches import Row
from ftpipe.training.batching.pair_plan import plan_pairs
from ftpipe.training.batching.plan import ExecutionOptions, MicroBatch, StepPlan, plan_step
from ftpipe.training.batching.prefix_tree import Segment

# Long enough for any model's kernels.
_IDLE_TOKENS = 8


def plan_rows(rows: Sequence[Row], execution: ExecutionOptions) -> StepPlan:
    if execution.ranks == 1:
        pairs = [row for row in rows if isinstance(row, Pair)]
        return plan_pairs(pairs, execution) if pairs else plan_step([each for row in rows for each in row], execution)
    plans = [plan_rows(hand, replace(execution, ranks=1)) for hand in balance_ranks(rows, execution.ranks) if hand]
    whole = StepPlan(
        micro_batches=[each for plan in plans for each in plan.micro_batches],
        tokens=sum(plan.tokens for plan in plans),
        computed_tokens=sum(plan.computed_tokens for plan in plans),
        shared_tokens=sum(plan.shared_tokens for plan in plans),
        labelled_tokens=sum(plan.labelled_tokens for plan in plans),
        longest=max(plan.longest for plan in plans),
        pairs=sum(plan.pairs for plan in plans),
    )
    hands = [plan.micro_batches for plan in plans] + [[]] * (execution.ranks - len(plans))
    needed = max(map(len, hands)) if execution.lockstep else 1
    # Each share keeps the whole step's count of terms, which its loss is divided by.
    rank_plans = [
        replace(whole, micro_batches=[*micro_batches, *[idle_micro_batch()] * (needed - len(micro_batches))])
        for micro_batches in hands
    ]
    return replace(whole, rank_plans=tuple(rank_plans))


def balance_ranks(rows: Sequence[Row], ranks: int) -> list[list[Row]]:
    """Longest first, each to the rank that has the fewest tokens so far."""
    hands: list[list[Row]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, number in sorted((-sum(len(ids) for ids, _ in row), number) for number, row in enumerate(rows)):
        lightest = loads.index(min(loads))
        hands[lightest].append(rows[number])
        loads[lightest] -= size
    return hands


def idle_micro_batch() -> MicroBatch:
    """Takes part in every exchange between ranks, and adds nothing: its one prediction counts no times."""
    return MicroBatch([Segment(np.zeros(_IDLE_TOKENS, np.int64), 0, None, np.zeros((3, 1), np.int64))])
