"""What an objective can need beside its rows, and the `Policy` through which it uses those things during a step.

A need is a small value that says what is wanted. `ftpipe/need_handlers.py` checks, keys, estimates and provides it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import TokenSequence
from ftpipe.training.sampling import Completion, Sampling


@dataclass(frozen=True)
class Need:
    """Something that must be provided before an objective can train or be evaluated."""


@dataclass(frozen=True)
class ReferenceLogProbs(Need):
    """The untrained model's log-probability of each sequence. They are computed once and cached."""


@dataclass(frozen=True)
class ReferenceWeights(Need):
    """The untrained model's weights, kept in memory to score sampled text, which no cache can hold."""


@dataclass(frozen=True)
class Sampler(Need):
    """Completions that the model in training writes for each prompt."""

    sampling: Sampling
    samples: int = 1


@dataclass(frozen=True)
class Teacher(Need):
    """A second model's `top_k` likeliest tokens at each labelled position of the data, computed before training."""

    name: str | None
    revision: str | None
    top_k: int
    temperature: float


@dataclass(frozen=True)
class OnlineTeacher(Teacher):
    """A teacher that reads the student's samples during training, and so stays loaded."""


@dataclass(frozen=True)
class Rewards(Need):
    """Scorers that grade sampled completions. The fields are the `objective` settings of the same names."""

    rewards: list[str] | None
    reward_weights: list[float] | None
    answer_regex: str | None
    format_regex: str | None
    target_tokens: int | None
    max_new_tokens: int


class Predictions(NamedTuple):
    """What a model predicts at each labelled token of one sequence."""

    # The log-probability of each label.
    log_probs: NDArray[np.float32]
    # The likeliest tokens at each position, with the shape (labelled tokens, top k).
    top_ids: NDArray[np.int32]
    top_log_probs: NDArray[np.float32]


class Graded(NamedTuple):
    """A completion as text, with its rewards. None means that a reward does not apply."""

    prompt: str
    text: str
    token_count: int
    is_cut_off: bool
    # The weighted sum of the `rewards`, or None if none applies.
    total: float | None
    rewards: dict[str, float | None]


class Policy(Protocol):
    """The model in training, with its current weights, and the rewards and teacher that were set up for it."""

    def sample(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> list[Completion]:
        """Complete each prompt. Its seed comes from the run's seed, the step and the prompt's index in this list."""

    def grade(self, prompts: Sequence[TokenSequence], completions: Sequence[Completion]) -> list[Graded]:
        """Score each completion with the objective's rewards."""

    def predictions(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, of_reference: bool = False
    ) -> list[Predictions]:
        """Return the labels' log-probabilities under the current weights, or under the untrained ones."""

    def with_teacher_predictions(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Return the sequences with the online teacher's predictions as their `values`."""
