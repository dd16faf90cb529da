"""Sharing a step's rows out among ranks. However they are dealt, the gradient is the same."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ftpipe.objectives.dpo import Pair
from ftpipe.training.batches import Row
from ftpipe.training.batching.pair_plan import plan_pairs
from ftpipe.training.batching.plan import Execution, Pass, Plan, plan_step
from ftpipe.training.batching.prefix_tree import Segment

# Long enough for any model's kernels.
_IDLE_TOKENS = 8


def plan_rows(rows: Sequence[Row], execution: Execution) -> Plan:
    if execution.ranks == 1:
        pairs = [row for row in rows if isinstance(row, Pair)]
        return plan_pairs(pairs, execution) if pairs else plan_step([each for row in rows for each in row], execution)
    plans = [plan_rows(hand, replace(execution, ranks=1)) for hand in deal(rows, execution.ranks) if hand]
    whole = Plan(
        passes=[each for plan in plans for each in plan.passes],
        tokens=sum(plan.tokens for plan in plans),
        computed_tokens=sum(plan.computed_tokens for plan in plans),
        shared_tokens=sum(plan.shared_tokens for plan in plans),
        labelled_tokens=sum(plan.labelled_tokens for plan in plans),
        longest=max(plan.longest for plan in plans),
        pairs=sum(plan.pairs for plan in plans),
    )
    hands = [plan.passes for plan in plans] + [[]] * (execution.ranks - len(plans))
    needed = max(map(len, hands)) if execution.lockstep else 1
    # Each share keeps the whole step's count of terms, which its loss is divided by.
    shares = [replace(whole, passes=[*passes, *[idle_pass()] * (needed - len(passes))]) for passes in hands]
    return replace(whole, shares=tuple(shares))


def deal(rows: Sequence[Row], ranks: int) -> list[list[Row]]:
    """Longest first, each to the rank that has the fewest tokens so far."""
    hands: list[list[Row]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, number in sorted((-sum(len(ids) for ids, _ in row), number) for number, row in enumerate(rows)):
        lightest = loads.index(min(loads))
        hands[lightest].append(rows[number])
        loads[lightest] -= size
    return hands


def idle_pass() -> Pass:
    """Takes part in every exchange between ranks, and adds nothing: its one prediction counts no times."""
    return Pass([Segment(np.zeros(_IDLE_TOKENS, np.int64), 0, None, np.zeros((3, 1), np.int64))])
