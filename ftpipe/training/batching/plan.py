"""Cutting a step into passes that fit the token budget. However it is cut, the gradient is the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ftpipe.objectives.dpo import Coupling
from ftpipe.training.batches import TokenSequence
from ftpipe.training.batching.prefix_tree import Ids, Segment, build_forest, inseparable

PACKING, PREFIX_SHARING, CHUNKED_LOSS, FUSED_LAYERS = FAST_PATHS = (
    "packing",
    "prefix sharing",
    "chunked loss",
    "fused layers",
)
# With static shapes, these take the place of all but the chunked loss.
FUSED_ATTENTION, COMPILED_BLOCKS = "fused attention", "compiled blocks"


@dataclass(frozen=True)
class ExecutionOptions:
    """How steps are computed. It is kept in checkpoints, since it decides how sums are rounded."""

    max_tokens: int
    gradient_checkpointing: bool
    fast_paths: tuple[str, ...]
    static_shapes: bool = False
    # Every rank makes the same number of passes, each with its backward before the next forward.
    lockstep: bool = False
    ranks: int = 1


@dataclass(frozen=True)
class MicroBatch:
    """One forward and one backward run of the model. Parents come before their children."""

    segments: list[Segment]
    # Passes that continue this one's tokens. They run between its forward and its backward.
    dependents: list["MicroBatch"] = field(default_factory=list)
    # Where its labels belong to pairs: those pairs, and for each prediction which of their sides it counts for.
    coupling: Coupling | None = None
    sides: Ids | None = None

    @property
    def tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @property
    def all_tokens(self) -> int:
        return self.tokens + sum(dependent.all_tokens for dependent in self.dependents)

    @property
    def peak_tokens(self) -> int:
        """The most tokens whose activations are held at once."""
        return self.tokens + max((dependent.peak_tokens for dependent in self.dependents), default=0)


@dataclass(frozen=True)
class StepPlan:
    micro_batches: list[MicroBatch]
    # The sequences in full; those of their tokens that are computed; those that sharing spares; those with a label.
    tokens: int
    computed_tokens: int
    shared_tokens: int
    labelled_tokens: int
    longest: int
    # Each rank's part, where there are several.
    rank_plans: tuple["StepPlan", ...] = ()
    pairs: int = 0

    @property
    def terms(self) -> int:
        """What the loss is the mean over."""
        return self.pairs or self.labelled_tokens

    @property
    def peak_tokens(self) -> int:
        return max(each.peak_tokens for each in self.micro_batches)


def plan_step(sequences: Sequence[TokenSequence], execution: ExecutionOptions) -> StepPlan:
    forest = build_forest(sequences, share=PREFIX_SHARING in execution.fast_paths)
    if execution.lockstep and PREFIX_SHARING in execution.fast_paths:
        forest = _within_budget(sorted(sequences, key=lambda sequence: sequence[0].tobytes()), execution.max_tokens)
    return plan_forest(forest, sequences, execution)


def plan_forest(forest: list[Segment], sequences: Sequence[TokenSequence], execution: ExecutionOptions) -> StepPlan:
    cut = _bucketed if execution.static_shapes else _packed if PACKING in execution.fast_paths else _padded
    computed = sum(root.size for root in forest)
    needed = [int(labelled.nonzero()[0][-1]) for _, labelled in sequences if labelled.any()]
    return StepPlan(
        micro_batches=cut(forest, execution.max_tokens),
        tokens=sum(len(ids) for ids, _ in sequences),
        computed_tokens=computed,
        shared_tokens=sum(needed) - computed,
        labelled_tokens=sum(int(labelled[1:].sum()) for _, labelled in sequences),
        longest=max(needed),
    )


def _within_budget(neighbours: Sequence[TokenSequence], budget: int) -> list[Segment]:
    """Trees that need no more than one pass each, at the price of computing a prefix once for each."""
    forest = build_forest(neighbours, share=True)
    if len(neighbours) == 1 or all(tree.size <= budget for tree in forest):
        return forest
    middle = len(neighbours) // 2
    return _within_budget(neighbours[:middle], budget) + _within_budget(neighbours[middle:], budget)


def can_span(unit: list[Segment]) -> bool:
    """Whether its root can be a pass of its own, which its children's passes continue."""
    root = unit[0]
    return len(unit) == 1 and bool(root.children) and not len(root.owners) and len(root.pairs) != 1


def budget_after(prefix: Segment, budget: int) -> int:
    # A prefix that nearly fills the budget would otherwise leave passes of one short row each.
    return max(budget - len(prefix.tokens), budget // 2, 1)


def _packed(trees: list[Segment], budget: int) -> list[MicroBatch]:
    units = [(sum(tree.size for tree in unit), unit) for unit in inseparable(trees)]
    spanning = [unit[0] for size, unit in units if size > budget and can_span(unit)]
    whole = sorted((each for each in units if each[1][0] not in spanning), key=lambda each: -each[0])
    # Even passes need less memory than full ones followed by a small one, and are no slower.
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
    return micro_batches + [MicroBatch([tree], _packed(tree.children, budget_after(tree, budget))) for tree in spanning]


def _padded(rows: list[Segment], budget: int) -> list[MicroBatch]:
    """Rows of similar length side by side, padded on the right, as the unmodified model takes them."""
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
    """The next of eight fixed lengths to each doubling, which adds less than an eighth."""
    spacing = 1 << max(length.bit_length() - 4, 0)
    return -(-length // spacing) * spacing


def _bucketed(rows: list[Segment], budget: int) -> list[MicroBatch]:
    """Rows of one bucket side by side, a power of two at a time: few shapes, and no row that is all padding."""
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
