"""The `Objective` base class, and the example and batch types that its loss takes. It imports no tensor library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.row_types import COMPLETION, PAIR
from ftpipe.data.sequences import Row
from ftpipe.training.default_rules import SUPERVISED, ObjectiveRules
from ftpipe.training.objective_metrics import Metrics, MetricSet
from ftpipe.training.objective_needs import Need, Policy, Sampler
from ftpipe.training.schedule import SelectedRows, TokenRows

# An array of NumPy, torch or MLX.
Array = Any
ToArray = Callable[[NDArray[Any]], Array]
SomeNeed = TypeVar("SomeNeed", bound=Need)
SomeObjective = TypeVar("SomeObjective", bound="Objective")
# For each example, by its position in the step: the summed log-probability of each sequence's labelled tokens.
SequenceLogProbs = dict[int, list[float]]
# Among a sequence's `values`: further tokens whose log-probabilities the loss reads, with a column for each.
CANDIDATES = "candidates"


@dataclass(frozen=True)
class Example:
    """The input to one term of the loss, such as a preference pair, or a completion with its advantage."""

    sequences: Row
    # Numbers that belong to the whole example, such as a label or an advantage.
    values: Mapping[str, float] = field(default_factory=dict)
    # Each sequence's log-probability under the untrained model, where the objective needs `ReferenceLogProbs`.
    reference_log_probs: NDArray[np.float32] | None = None
    # Examples of one group share their prompt, and so go to one rank.
    group: int | None = None


@dataclass(frozen=True)
class StepExamples:
    """The training examples of one step, with any metrics that were measured while building them."""

    examples: list[Example]
    # Metrics that are known before the loss is, for the step's line in metrics.jsonl.
    metrics: dict[str, Any] = field(default_factory=dict)
    # With sampling: the tokens of all prompts and completions, also of those that are not trained on.
    tokens: int | None = None
    # Sample completions for report.html. They are kept for a few steps only.
    shown: dict[str, Any] | None = None


@dataclass(frozen=True)
class LossBatch:
    """The arrays that a loss is computed from. Sequences are in the order of their examples."""

    # One entry for each sequence. The reference is zero unless the objective needs `ReferenceLogProbs`.
    sequence_log_probs: Array
    lengths: Array
    reference_log_probs: Array
    # One entry for each example.
    values: dict[str, Array]
    # One entry for each token. Some may be padding, so add them up with `sum_by_sequence`. Metrics do not get these.
    log_probs: Array = None
    token_values: dict[str, Array] = field(default_factory=dict)
    # A mask of shape (sequences, tokens) that says which sequence each token belongs to.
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


class LossForm(Enum):
    """What a loss depends on (plain cross-entropy, per-sequence sums, or more), which decides how it is computed."""

    # Backends compute the tokens' cross-entropy directly, and may split an example over micro-batches.
    CROSS_ENTROPY = auto()
    # The loss reads only each row's summed log-probabilities, so held-out metrics can come from cached sums.
    ROW_SUMS = auto()
    GENERAL = auto()


class Notes(NamedTuple):
    """A message and a warning to print before training, about how the objective will treat the user's data."""

    about: str = ""
    warning: str = ""


@dataclass(frozen=True)
class Objective(ABC):
    """What training minimizes. Each subclass is a frozen dataclass whose fields are its `objective.*` settings.

    If a subclass has a `temperature` field, the logits in its loss are divided by that value.
    """

    loss_form: ClassVar[LossForm] = LossForm.GENERAL
    # How the default learning rate and length are chosen for it.
    default_rules: ClassVar[ObjectiveRules] = SUPERVISED
    metrics: ClassVar[MetricSet] = MetricSet()

    @property
    def row_kind(self) -> str:
        """Return which kind of row the objective trains on: COMPLETION, PAIR, LABELLED or PROMPT."""
        return COMPLETION

    @property
    def needs(self) -> list[Need]:
        """List what must be provided beside the rows, such as a reference model, a teacher or rewards."""
        return []

    def resolved(self) -> "Objective":
        """Return the objective with its unset settings filled in. Raise InputError for contradictory ones."""
        return self

    def for_training_on(self, count_ratings: Callable[[], tuple[int, int]]) -> "Objective":
        """Return the objective that gives the training rows and notes. It may count the data's good and bad rows."""
        return self

    def rows(self, tokenized: TokenRows, max_length: int) -> TokenRows:
        """Return the tokenized rows with any extra sequences that the loss needs, such as KTO's mismatched answers."""
        # The reference model scores the extra sequences too.
        return tokenized

    def notes(self, tokenized: TokenRows) -> Notes:
        return Notes()

    def examples(self, rows: list[Example], policy: Policy) -> StepExamples:
        """Turn one step's rows into the examples that the step trains on."""
        return StepExamples(rows)

    def normalizer(self, examples: Sequence[Example]) -> int:
        """Return the divisor of the summed loss, counted over the whole step so that micro-batching has no effect."""
        return len(examples)

    @abstractmethod
    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        """Return the loss summed over the batch. `xp` is the library of its arrays: numpy, torch or mlx.core."""

    def compute_metrics(self, batch: LossBatch) -> Metrics:
        """Return the metrics other than the loss, as means over a batch of NumPy arrays."""
        return {}

    def warnings(self, history: Sequence[Mapping[str, Any]], *, is_last: bool) -> dict[str, str]:
        """Return warnings about the metrics logged so far, keyed by name so that each is printed only once."""
        return {}


def need_of(objective: Objective, kind: type[SomeNeed]) -> SomeNeed | None:
    return next((need for need in objective.needs if isinstance(need, kind)), None)


def with_defaults(objective: SomeObjective, **defaults: Any) -> SomeObjective:
    """Return a copy of the objective in which settings that are None take these default values."""
    return replace(objective, **{name: value for name, value in defaults.items() if getattr(objective, name) is None})


def labelled_tokens(examples: Sequence[Example]) -> int:
    return sum(sequence.labelled_tokens for example in examples for sequence in example.sequences)


def sequence_names(objective: Objective) -> tuple[str, ...]:
    """Return the display names of a row's sequences: "chosen" and "rejected" for a pair, and otherwise none."""
    return ("chosen", "rejected") if objective.row_kind == PAIR else ()


def sampling_limit(objective: Objective) -> int:
    """Return the most tokens that the objective samples for a prompt, which is 0 if it does not sample."""
    sampler = need_of(objective, Sampler)
    return sampler.sampling.max_new_tokens if sampler else 0


def longest_sequence(objective: Objective, tokenized: TokenRows, max_length: int) -> int:
    """Return the greatest sequence length in these rows, including any tokens that the objective adds or samples."""
    return objective.rows(tokenized, max_length).longest + sampling_limit(objective)


def largest_step(objective: Objective, rows: list[Example]) -> list[Example]:
    """Return a step's examples with dummy completions of the maximum length, for worst-case estimates."""
    if not (sampler := need_of(objective, Sampler)):
        return rows
    length = sampler.sampling.max_new_tokens
    return [
        Example([row.sequences[0].answered([sample] * length)], group=group if sampler.samples > 1 else None)
        for group, row in enumerate(rows)
        for sample in range(sampler.samples)
    ]


@dataclass(frozen=True)
class LogLikelihood(Objective):
    """The plain negative log-likelihood, used to get log-probabilities from a backend without training."""

    temperature: float = 1.0

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        return -batch.sequence_log_probs.sum()


@dataclass(frozen=True)
class ExampleSet:
    """Tokenized rows together with the objective that trains on them."""

    rows: TokenRows
    objective: Objective
    # The untrained model's log-probabilities, with the shape (rows, sequences of a row).
    reference_log_probs: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Iterable[int]) -> list[Example]:
        return [self._example(index) for index in indices]

    def subset(self, indices: Sequence[int]) -> "ExampleSet":
        reference = None if self.reference_log_probs is None else self.reference_log_probs[list(indices)]
        return ExampleSet(SelectedRows(self.rows, indices), self.objective, reference)

    def _example(self, index: int) -> Example:
        row, reference = self.rows.row(index), self.reference_log_probs
        return Example(row, reference_log_probs=None if reference is None else reference[index, : len(row)])
