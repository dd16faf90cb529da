"""Planning a step of pairs. A pair's loss needs both its scores, so all its labels stay in one pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ftpipe.objectives.dpo import Coupling, Pair
from ftpipe.training.batching.plan import (
    PREFIX_SHARING,
    ExecutionOptions,
    MicroBatch,
    StepPlan,
    budget_after,
    can_span,
    plan_forest,
)
from ftpipe.training.batching.prefix_tree import Segment, build_forest, inseparable


def plan_pairs(pairs: Sequence[Pair], execution: ExecutionOptions) -> StepPlan:
    def forest_of(places: list[int]) -> list[Segment]:
        owners = [2 * place + side for place in places for side in (0, 1)]
        sequences = [pairs[owner // 2][owner % 2] for owner in owners]
        return build_forest(sequences, share=PREFIX_SHARING in execution.fast_paths, owners=owners)

    def fitting(places: list[int]) -> list[Segment]:
        """Pairs with one prompt are tied together by it. Where too many are, it is computed more than once."""
        forest, middle = forest_of(places), len(places) // 2
        if _fits(forest, execution.max_tokens, may_span=not execution.lockstep):
            return forest
        return fitting(places[:middle]) + fitting(places[middle:])

    forest = fitting(sorted(range(len(pairs)), key=lambda place: pairs[place][0][0].tobytes()))
    plan = plan_forest(forest, [sequence for pair in pairs for sequence in pair], execution)
    longest = max(sum(tree.size for tree in forest_of([place])) for place in range(len(pairs)))
    return replace(
        plan, micro_batches=[_coupled(each, pairs) for each in plan.micro_batches], pairs=len(pairs), longest=longest
    )


def _fits(trees: list[Segment], budget: int, *, may_span: bool) -> bool:
    """A single pair that is over the budget gets a pass to itself, as any long row does."""
    return all(
        sum(tree.size for tree in unit) <= budget
        or len({pair for tree in unit for pair in tree.pairs}) == 1
        or (may_span and can_span(unit) and _fits(unit[0].children, budget_after(unit[0], budget), may_span=True))
        for unit in inseparable(trees)
    )


def _coupled(current: MicroBatch, pairs: Sequence[Pair]) -> MicroBatch:
    dependents = [_coupled(each, pairs) for each in current.dependents]
    owners = np.concatenate([segment.owners for segment in current.segments])
    if not len(owners):
        return MicroBatch(current.segments, dependents)
    present, sides = np.unique(owners, return_inverse=True)
    return MicroBatch(current.segments, dependents, Coupling.of([pairs[owner // 2] for owner in present[::2]]), sides)
