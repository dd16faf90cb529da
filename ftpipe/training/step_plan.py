"""Between a micro-batch's predictions, in the order that they were packed, and the objective's loss."""

import math
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Row
from ftpipe.training.needs import Predictions
from ftpipe.training.objective import CANDIDATES, Array, Example, LossBatch, Objective, SequenceLogProbs, ToArray
from ftpipe.training.prefix_tree import Segment


@dataclass(frozen=True)
class MicroBatchLoss:
    """The objective's loss for the examples of one micro-batch, as a function of its tokens' log-probabilities."""

    objective: Objective
    # By their position in the step.
    examples: dict[int, Example]
    # For each prediction, which of these examples' sequences it belongs to; -1 for padding.
    owners: NDArray[np.int64]

    @property
    def sequences(self) -> Row:
        return [sequence for example in self.examples.values() for sequence in example.sequences]

    def targets(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the tokens whose log-probabilities `compute` takes: the labels, and any candidates beside each."""
        if CANDIDATES not in self.sequences[0].values:
            return labels
        return np.concatenate([labels[:, None], self._token_values(self.sequences, CANDIDATES)], 1)

    def compute(self, xp: Any, to_array: ToArray, log_probs: Array, fixed: Array) -> tuple[Array, Array]:
        """Return the summed loss, and each sequence's log-probability. `fixed` is `log_probs` without a gradient."""
        examples, sequences, candidates = list(self.examples.values()), self.sequences, None
        if log_probs.ndim == 2:
            log_probs, candidates, fixed = log_probs[:, 0], log_probs[:, 1:], fixed[:, 0]
        names = [name for name in sequences[0].values if name != CANDIDATES]
        # Masked sums. Scattering adds in no fixed order on a GPU, and a matrix product would round to TF32.
        members = to_array(self.owners) == to_array(np.arange(len(sequences)))[:, None]
        batch = replace(
            LossBatch.of(examples, (members * log_probs).sum(1), to_array),
            log_probs=log_probs,
            token_values={name: to_array(self._token_values(sequences, name)) for name in names},
            members=members,
            fixed_log_probs=fixed,
            candidate_log_probs=candidates,
        )
        return self.objective.compute_loss(xp, batch), batch.sequence_log_probs

    def by_example(self, sequence_log_probs: Iterable[float]) -> SequenceLogProbs:
        values = iter(sequence_log_probs)
        return {position: [next(values) for _ in example.sequences] for position, example in self.examples.items()}

    def split(self, found: Predictions) -> dict[int, Predictions]:
        """Cut the micro-batch's predictions into those of its examples, each of which is one sequence."""
        return {at: Predictions(*(each[self.owners == own] for each in found)) for own, at in enumerate(self.examples)}

    def _token_values(self, sequences: Row, name: str) -> NDArray[Any]:
        # A sequence's predictions stand in the order of its tokens, however they are mixed with others.
        values = np.concatenate([sequence.values[name] for sequence in sequences])
        placed = np.zeros((len(self.owners), *values.shape[1:]), values.dtype)
        placed[np.argsort(self.owners, kind="stable")[-len(values) :]] = values
        return placed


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
