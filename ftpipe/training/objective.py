"""The objective seam: what a loss is given, and what the loop asks of it. No tensor library is imported here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.records import COMPLETION
from ftpipe.data.sequences import Row
from ftpipe.training.batches import TokenRows
from ftpipe.training.policy import Policy
from ftpipe.training.sampling import Sampling

# An array of NumPy, torch or MLX.
Array = Any
ToArray = Callable[[NDArray[Any]], Array]
Metrics = dict[str, float]
# For each example, by its position in the step: the summed log-probability of each sequence's labelled tokens.
SequenceLogProbs = dict[int, list[float]]
# Among a sequence's `values`: further tokens whose log-probabilities the loss reads, with a column for each.
CANDIDATES = "candidates"


@dataclass(frozen=True)
class Example:
    """One row's sequences, with whatever else its loss needs."""

    sequences: Row
    # Numbers that belong to the whole example, such as a label or an advantage.
    values: Mapping[str, float] = field(default_factory=dict)
    # One for each sequence, under the model that training started from.
    reference_log_probs: NDArray[np.float32] | None = None
    # Examples of one group share their prompt, and so go to one rank.
    group: int | None = None


@dataclass(frozen=True)
class Step:
    """What an objective makes of one step's rows."""

    examples: list[Example]
    # Figures that are known before the loss is, and anything else for the step's line in metrics.jsonl.
    metrics: dict[str, Any] = field(default_factory=dict)
    # Where the model writes them, the tokens of all sequences, also of those that are not trained on.
    tokens: int | None = None
    # Something for the report to show. It is kept for a few steps only.
    shown: dict[str, Any] | None = None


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
    # The same as `log_probs`, without a gradient.
    fixed_log_probs: Array = None
    candidate_log_probs: Array = None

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
    """A metric that each step logs. Evaluations give it too, where they measure it."""

    name: str
    # The word that stands before it in a line of text.
    label: str
    is_share: bool = False
    # It stands in the line that shows a step's progress.
    is_printed: bool = True


@dataclass(frozen=True)
class Objective(ABC):
    """A loss. A subclass is a frozen dataclass whose fields are the `objective` settings that it takes."""

    # What `inspect` and the report call a row's sequences, if they have names.
    sequence_names: ClassVar[tuple[str, ...]] = ()
    # The default learning rates.
    adapter_lr: ClassVar[float] = 2e-4
    full_lr: ClassVar[float] = 2e-5
    # The loss is the tokens' cross-entropy. Backends then compute it directly, and may split an example.
    is_cross_entropy: ClassVar[bool] = False
    # The loss reads no single token's log-probability, so held-out metrics can come from cached sums.
    is_sequence_level: ClassVar[bool] = False
    # It learns from rewards. They are then what held-out rows measure, and its loss says nothing about progress.
    has_rewards: ClassVar[bool] = False
    # The settings that shape only the update. Held-out figures under different values of any other do not compare.
    update_settings: ClassVar[tuple[str, ...]] = ()
    # Those of `metrics` that each step logs, and any metric whose exponential is a perplexity.
    step_metrics: ClassVar[tuple[Metric, ...]] = ()
    perplexity_metric: ClassVar[str] = ""
    perplexity_note: ClassVar[str] = ""

    @property
    def row_kind(self) -> str:
        """Return which rows it trains on: COMPLETION, PAIR, LABELLED or PROMPT."""
        return COMPLETION

    @property
    def needs_reference(self) -> bool:
        """Say whether the loss reads `reference_log_probs`, which are then computed once and cached."""
        return False

    @property
    def keeps_starting_weights(self) -> bool:
        """Say whether it asks for the reference's predictions on new text, which no cache can hold."""
        return False

    @property
    def teacher_top_k(self) -> int:
        """Return how many of a teacher's likeliest tokens it learns from. 0 means that there is no teacher."""
        return 0

    @property
    def sampling(self) -> Sampling | None:
        """Return how the model writes its own completions, if it does."""
        return None

    @property
    def logit_temperature(self) -> float:
        """Return what logits are divided by before the loss. Samples must be scored as they were drawn."""
        return (self.sampling and self.sampling.temperature) or 1.0

    def defaults(self) -> dict[str, Any]:
        """Return values for the settings whose default depends on others."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Refuse settings that contradict each other, or have no effect."""

    def rows(self, tokenized: TokenRows, max_length: int) -> TokenRows:
        """Return the rows as it reads them. The reference is cached for these."""
        return tokenized

    def longest(self, tokenized: int, max_length: int) -> int:
        """Return how long its sequences can get, given the longest that was tokenized."""
        return tokenized + (self.sampling.max_new_tokens if self.sampling else 0)

    def about(self, rows: TokenRows) -> str:
        """Return a sentence on what it does with these tokenized rows, where that is not plain."""
        return ""

    def doubt(self, rows: TokenRows) -> str:
        """Return a warning, if these tokenized rows are unlikely to be what was meant."""
        return ""

    def step(self, rows: list[Example], policy: Policy) -> Step:
        """Turn one step's rows into the examples that it trains on."""
        return Step(rows)

    def largest_step(self, rows: list[Example]) -> list[Example]:
        """Return examples as large as `step` can make of these tokenized rows, for estimates without a model."""
        return rows

    def held_out(self, rows: list[Example], policy: Policy) -> Metrics | None:
        """Return the figures of held-out rows, or None where they are the loss and the metrics of a step."""
        return None

    def warnings(self, history: Sequence[Mapping[str, Any]], *, is_last: bool) -> dict[str, str]:
        """Return what is amiss in the steps so far. Each is told once, by its name."""
        return {}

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
        shown = (
            f", {each.label} {value:{'.0%' if each.is_share else '.2f'}}" for each, value in known if each.is_printed
        )
        return "".join(shown)

    def headline(self, metrics: Mapping[str, Any], prefix: str = "") -> str:
        """Return the main figures of a step or an evaluation, such as "loss 0.6931, accuracy 50%"."""
        loss = metrics.get(f"{prefix}loss")
        text = "" if self.has_rewards else f"loss {math.nan if loss is None else loss:.4f}"
        return (text + self.describe(metrics, prefix)).removeprefix(", ")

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
class LogLikelihood(Objective):
    """Stands in for an objective where sequences are only scored."""

    temperature: float = 1.0

    @property
    def logit_temperature(self) -> float:
        return self.temperature

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        return -batch.sequence_log_probs.sum()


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
        return list(map(self._example, indices))

    def _example(self, index: int) -> Example:
        row, reference = self.rows.row(index), self.reference_log_probs
        return Example(row, reference_log_probs=None if reference is None else reference[index, : len(row)])
