"""The data types that describe how a training step is split into micro-batches and computed."""

import math
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Row
from ftpipe.training.objective import CANDIDATES, Array, Example, LossBatch, Objective, SequenceLogProbs, ToArray
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.prefix_tree import Segment

# Called after each micro-batch with the share of the plan that is done. It may raise, to abandon the step.
OnProgress = Callable[[float], None]
PACKING, PREFIX_SHARING, CHUNKED_LOSS, FUSED_LAYERS = "packing", "prefix sharing", "chunked loss", "fused layers"
FAST_PATHS = (PACKING, PREFIX_SHARING, CHUNKED_LOSS, FUSED_LAYERS)
# With static shapes, these take the place of all but the chunked loss.
FUSED_ATTENTION, COMPILED_BLOCKS = "fused attention", "compiled blocks"
# Each tile reads the weights again, which fewer tokens would not repay.
_SMALLEST_TILE = 1024


@dataclass(frozen=True)
class ExecutionOptions:
    """How a step is computed: tokens per micro-batch, speed optimizations and gradient checkpointing."""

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
        """Return how many tokens a fused MLP processes at once when it splits a long row into tiles."""
        return max(self.max_tokens, _SMALLEST_TILE)

    @property
    def recomputation(self) -> tuple[float, bool]:
        """Return the fraction of layers with gradient checkpointing, and whether activations are offloaded to CPU."""
        return (self.checkpointed_share, self.offloads_activations) if self.gradient_checkpointing else (0.0, False)

    def recomputing(self, share: float, offloads: bool) -> "ExecutionOptions":
        return replace(
            self, gradient_checkpointing=share > 0, checkpointed_share=share or 1.0, offloads_activations=offloads
        )

    def checkpointed_blocks(self, blocks: int) -> int:
        return math.ceil(self.recomputation[0] * blocks - 1e-9)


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

    @property
    def temperature(self) -> float:
        """Return the number that the logits are divided by."""
        return getattr(self.objective, "temperature", 1.0)

    def targets(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the token ids whose log-probabilities `compute` needs: the labels, and any teacher's top tokens."""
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
        """Split the micro-batch's predictions by example. Each example must be a single sequence."""
        return {at: Predictions(*(each[self.owners == own] for each in found)) for own, at in enumerate(self.examples)}

    def _token_values(self, sequences: Row, name: str) -> NDArray[Any]:
        # A sequence's predictions stand in the order of its tokens, however they are mixed with others.
        values = np.concatenate([sequence.values[name] for sequence in sequences])
        placed = np.zeros((len(self.owners), *values.shape[1:]), values.dtype)
        placed[np.argsort(self.owners, kind="stable")[-len(values) :]] = values
        return placed


@dataclass(frozen=True)
class MicroBatch:
    """The tokens of one forward and backward pass, as prefix-tree nodes with parents before their children."""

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
    """The micro-batches of one optimizer step, and its token counts."""

    execution: ExecutionOptions
    micro_batches: list[MicroBatch]
    # What the summed loss is divided by. Each rank's plan has the whole step's.
    normalizer: int = 1
    # Counts of tokens: in all sequences, passed through the model, saved by prefix sharing, and labelled.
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
        """Serialize each rank's micro-batches, for sending to that rank."""
        return [pickle.dumps(each, pickle.HIGHEST_PROTOCOL) for each in self.rank_plans]

    def token_counter(self, on_progress: OnProgress | None) -> Callable[[int], None]:
        """Return a callback that takes a finished micro-batch's token count and reports the step's progress."""
        done, total = 0, sum(each.all_tokens for each in self.micro_batches)

        def add(tokens: int) -> None:
            nonlocal done
            done += tokens
            if on_progress:
                on_progress(done / total)

        return add
