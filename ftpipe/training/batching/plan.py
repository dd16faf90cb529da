"""A step's plan: its micro-batches, and the options that they run under."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ftpipe.training.batching.loss import MicroBatchLoss
from ftpipe.training.batching.prefix_tree import Segment

# Called after each micro-batch with the share of the plan that is done. It may raise, to abandon the step.
OnProgress = Callable[[float], None]
PACKING, PREFIX_SHARING, CHUNKED_LOSS, FUSED_LAYERS = FAST_PATHS = (
    "packing",
    "prefix sharing",
    "chunked loss",
    "fused layers",
)
# With static shapes, these take the place of all but the chunked loss.
FUSED_ATTENTION, COMPILED_BLOCKS = "fused attention", "compiled blocks"
# Each tile reads the weights again, which fewer tokens would not repay.
_SMALLEST_TILE = 1024


@dataclass(frozen=True)
class ExecutionOptions:
    """How steps are computed. It is kept in checkpoints, since it decides how sums are rounded."""

    max_tokens: int
    gradient_checkpointing: bool
    fast_paths: tuple[str, ...]
    static_shapes: bool = False
    # Every rank runs the same number of micro-batches, each with its backward before the next forward.
    lockstep: bool = False
    ranks: int = 1
    # With gradient checkpointing: the share of the blocks that have it, and whether their inputs wait in main memory.
    checkpointed_share: float = 1.0
    offloads_activations: bool = False

    @property
    def tile_tokens(self) -> int:
        """Return how many tokens of a longer row a fused MLP takes at once."""
        return max(self.max_tokens, _SMALLEST_TILE)

    @property
    def recomputation(self) -> tuple[float, bool]:
        """Return the share of blocks that are recomputed, and whether it offloads. More of either takes less memory."""
        return (self.checkpointed_share, self.offloads_activations) if self.gradient_checkpointing else (0.0, False)

    def recomputing(self, share: float, offloads: bool) -> "ExecutionOptions":
        return replace(
            self, gradient_checkpointing=share > 0, checkpointed_share=share or 1.0, offloads_activations=offloads
        )

    def checkpointed_blocks(self, blocks: int) -> int:
        return math.ceil(self.recomputation[0] * blocks - 1e-9)


@dataclass(frozen=True)
class MicroBatch:
    """One forward and one backward run of the model. Parents come before their children."""

    segments: list[Segment]
    # Micro-batches that continue this one's tokens. They run between its forward and its backward.
    dependents: list["MicroBatch"] = field(default_factory=list)
    # None stands for the cross-entropy of the segments' targets.
    loss: MicroBatchLoss | None = None

    @property
    def tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @property
    def all_tokens(self) -> int:
        return self.tokens + sum(dependent.all_tokens for dependent in self.dependents)

    @property
    def peak_tokens(self) -> int:
        """Count the most tokens whose activations are held at once."""
        return self.tokens + max((dependent.peak_tokens for dependent in self.dependents), default=0)


@dataclass(frozen=True)
class StepPlan:
    execution: ExecutionOptions
    micro_batches: list[MicroBatch]
    # What the summed loss is divided by. Each rank's plan has the whole step's.
    normalizer: int = 1
    # The sequences in full; those of their tokens that are computed; those that sharing spares; those with a label.
    tokens: int = 0
    computed_tokens: int = 0
    shared_tokens: int = 0
    labelled_tokens: int = 0
    # The most tokens that cannot be split over micro-batches.
    longest: int = 0
    # Each rank's part, where there are several.
    rank_plans: tuple["StepPlan", ...] = ()

    @property
    def peak_tokens(self) -> int:
        return max(each.peak_tokens for each in self.micro_batches)

    @cached_property
    def messages(self) -> list[bytes]:
        """Return what each rank is sent, which is its own part alone."""
        return [pickle.dumps(each, pickle.HIGHEST_PROTOCOL) for each in self.rank_plans]

    def token_counter(self, on_progress: OnProgress | None) -> Callable[[int], None]:
        """Return a function that takes each finished micro-batch's tokens, and reports the share that is done."""
        done, total = 0, sum(each.all_tokens for each in self.micro_batches)

        def add(tokens: int) -> None:
            nonlocal done
            done += tokens
            if on_progress:
                on_progress(done / total)

        return add
