"""The objective seam: what a loss is given, and what the loop asks of it. No tensor library is imported here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.tokens.sequence import Row
from ftpipe.training.batches import TokenRows

# An array of NumPy, torch or MLX.
Array = Any
ToArray = Callable[[NDArray[Any]], Array]
Metrics = dict[str, float]
# For each example, by its position in the step: the summed log-probability of each sequence's labelled tokens.
SequenceLogProbs = dict[int, list[float]]


@dataclass(frozen=True)
class Example:
    """One row's sequences, with whatever else its loss needs."""

    sequences: Row
    # Numbers that belong to the whole example, such as a label or an advantage.
    values: Mapping[str, float] = field(default_factory=dict)
    # One for each sequence, under the model that training started from.
    reference_log_probs: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class LossBatch:
    """The arrays that a loss is computed from. Sequences stand in the order of their examples."""

    # One entry for each sequence. Without `needs_reference`, the reference is zero.
    sequence_log_probs: Array
    lengths: Array
    reference_log_probs: Array
    # One entry for each example.
    values: dict[str, Array]
    # One entry for each token. Some may be padding, so add them up with `sum_by_sequence`. Metrics do not get these.
    log_probs: Array = None
    token_values: dict[str, Array] = field(default_factory=dict)
    members: Array = None

    @classmethod
    def of(cls, examples: Sequence[Example], sequence_log_probs: Array, to_array: ToArray = np.asarray) -> "LossBatch":
        lengths = [sequence.labelled_tokens for example in examples for sequence in example.sequences]
        known = [example.reference_log_probs for example in examples if example.reference_log_probs is not None]
        reference = np.concatenate(known) if known else np.zeros(len(lengths))
        both = to_array(np.array([lengths, reference], np.float32))
        values = {name: np.array([each.values[name] for each in examples], np.float32) for name in examples[0].values}
        return cls(sequence_log_probs, both[0], both[1], {name: to_array(each) for name, each in values.items()})

    def sum_by_sequence(self, token_array: Array) -> Array:
        return (self.members * token_array).sum(1)


@dataclass(frozen=True)
class Metric:
    """A metric that each step logs. Evaluations give it too, if the objective `is_sequence_level`."""

    name: str
    # The word that stands before it in a line of text.
    label: str
    is_share: bool = False


@dataclass(frozen=True)
class Objective(ABC):
    """A loss. A subclass is a frozen dataclass whose fields are the `objective` settings that it takes."""

    # The rows that it trains on: "completion" or "pair".
    row_kind: ClassVar[str] = "completion"
    # What `inspect` and the report call a row's sequences, if they have names.
    sequence_names: ClassVar[tuple[str, ...]] = ()
    # The default learning rates.
    adapter_lr: ClassVar[float] = 2e-4
    full_lr: ClassVar[float] = 2e-5
    # The loss is the tokens' cross-entropy. Backends then compute it directly, and may split an example.
    is_cross_entropy: ClassVar[bool] = False
    # The loss reads no single token's log-probability, so held-out metrics can come from cached sums.
    is_sequence_level: ClassVar[bool] = False
    # Those of `metrics` that each step logs, and any metric whose exponential is a perplexity.
    step_metrics: ClassVar[tuple[Metric, ...]] = ()
    perplexity_metric: ClassVar[str] = ""
    perplexity_note: ClassVar[str] = ""

    @property
    def needs_reference(self) -> bool:
        """Say whether the loss reads `reference_log_probs`, which are then computed once and cached."""
        return False

    def defaults(self) -> dict[str, Any]:
        """Return values for the settings whose default depends on others."""
        return {}

    def examples(self, rows: list[Example]) -> list[Example]:
        """Turn one step's rows into the examples that it trains on."""
        return rows

    def normalizer(self, examples: Sequence[Example]) -> int:
        """Return what the step's summed loss is divided by. It covers the whole step, so the cut changes nothing."""
        return len(examples)

    @abstractmethod
    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        """Return the loss summed over the batch. `xp` is the library of its arrays: numpy, torch or mlx.core."""

    def metrics(self, batch: LossBatch) -> Metrics:
        """Return means over the batch, other than the loss. Its arrays are NumPy's."""
        return {}

    def describe(self, metrics: Mapping[str, Any], prefix: str = "") -> str:
        """Return the text that follows a printed loss. The metrics' names start with `prefix`."""
        known = [(each, value) for each in self.step_metrics if (value := metrics.get(prefix + each.name)) is not None]
        return "".join(f", {each.label} {value:{'.0%' if each.is_share else '.2f'}}" for each, value in known)

    def record(self, before: Metrics, after: Metrics) -> dict[str, Any]:
        """Return the fields that the held-out metrics add to run.json."""
        return {}

    @staticmethod
    def recorded(record: Mapping[str, Any], when: str) -> Metrics:
        """Read back from run.json what `record` wrote for "before" or "after" training."""
        return {}

    def summary(self, record: Mapping[str, Any]) -> str:
        """Return the sentence that follows the held-out loss at the end of a run."""
        return ""


@dataclass(frozen=True)
class ExampleSet:
    """Tokenized rows together with the objective that trains on them."""

    rows: TokenRows
    objective: Objective
    # A line for each row, with a column for each of its sequences.
    reference_log_probs: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Iterable[int]) -> list[Example]:
        return self.objective.examples(list(map(self._example, indices)))

    def _example(self, index: int) -> Example:
        row, reference = self.rows.row(index), self.reference_log_probs
        return Example(row, reference_log_probs=None if reference is None else reference[index, : len(row)])


@dataclass(frozen=True)
class MicroBatchLoss:
    """The objective's loss for the examples of one micro-batch, as a function of its tokens' log-probabilities."""

    objective: Objective
    # By their position in the step.
    examples: dict[int, Example]
    # For each prediction, which of these examples' sequences it belongs to; -1 for padding.
    owners: NDArray[np.int64]

    def compute(self, xp: Any, to_array: ToArray, log_probs: Array) -> tuple[Array, Array]:
        """Return the summed loss, and each sequence's log-probability."""
        examples = list(self.examples.values())
        sequences = [sequence for example in examples for sequence in example.sequences]
        # Masked sums. Scattering adds in no fixed order on a GPU, and a matrix product would round to TF32.
        members = to_array(self.owners) == to_array(np.arange(len(sequences)))[:, None]
        batch = replace(
            LossBatch.of(examples, (members * log_probs).sum(1), to_array),
            log_probs=log_probs,
            token_values={name: to_array(self._token_values(sequences, name)) for name in sequences[0].values},
            members=members,
        )
        return self.objective.compute_loss(xp, batch), batch.sequence_log_probs

    def by_example(self, sequence_log_probs: Iterable[float]) -> SequenceLogProbs:
        values = iter(sequence_log_probs)
        return {position: [next(values) for _ in example.sequences] for position, example in self.examples.items()}

    def _token_values(self, sequences: Row, name: str) -> NDArray[Any]:
        # A sequence's predictions stand in the order of its tokens, however they are mixed with others.
        values = np.concatenate([sequence.values[name] for sequence in sequences])
        placed = np.zeros((len(self.owners), *values.shape[1:]), values.dtype)
        placed[np.argsort(self.owners, kind="stable")[-len(values) :]] = values
        return placed
