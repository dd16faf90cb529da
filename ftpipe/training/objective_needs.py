"""Declarations of what an objective can require besides its data: a reference model, a teacher, sampling or rewards.

`ftpipe/need_handlers/` sets each of these up. During a step, the objective uses them through a `Policy`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import TokenSequence
from ftpipe.training.generation_options import Completion, Sampling


@dataclass(frozen=True)
class Need:
    """Base class for something that an objective requires besides its data, such as a teacher model."""


@dataclass(frozen=True)
class ReferenceLogProbs(Need):
    """Requests each sequence's log-probability under the untrained model, computed once and cached."""


@dataclass(frozen=True)
class ReferenceWeights(Need):
    """Requests that the untrained weights stay in memory, to score sampled text that cannot be scored in advance."""


@dataclass(frozen=True)
class Sampler(Need):
    """Requests `samples` completions of each prompt from the model being trained."""

    sampling: Sampling
    samples: int = 1


@dataclass(frozen=True)
class Teacher(Need):
    """Requests a teacher model's `top_k` likeliest tokens at each target position, computed before training."""

    name: str | None
    revision: str | None
    top_k: int
    temperature: float


@dataclass(frozen=True)
class OnlineTeacher(Teacher):
    """Requests a teacher that stays loaded, to score the student's samples during training."""


@dataclass(frozen=True)
class Rewards(Need):
    """Requests reward functions for sampled completions. The fields are the `objective` settings of the same names."""

    rewards: list[str] | None
    reward_weights: list[float] | None
    answer_regex: str | None
    format_regex: str | None
    target_tokens: int | None
    max_new_tokens: int


class Predictions(NamedTuple):
    """What a model predicts at each target token (a token that counts in the loss) of one sequence."""

    # The log-probability of each label.
    log_probs: NDArray[np.float32]
    # The likeliest tokens at each position, with the shape (labelled tokens, top k).
    top_ids: NDArray[np.int32]
    top_log_probs: NDArray[np.float32]


class Graded(NamedTuple):
    """A sampled completion's text, with the rewards that it received."""

    prompt: str
    text: str
    token_count: int
    is_cut_off: bool
    # The weighted sum of the `rewards`, or None if none applies.
    total: float | None
    # None means that the reward does not apply.
    rewards: dict[str, float | None]


class Policy(Protocol):
    """An objective's access to the model being trained, and to any reward functions and teacher."""

    def sample(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> list[Completion]:
        """Sample a completion for each prompt, seeded by the run's seed, the step and the prompt's index."""

    def grade(self, prompts: Sequence[TokenSequence], completions: Sequence[Completion]) -> list[Graded]:
        """Score each completion with the objective's rewards."""

    def predictions(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, of_reference: bool = False
    ) -> list[Predictions]:
        """Return the target tokens' log-probabilities, under the untrained weights if `of_reference` is set."""

    def with_teacher_predictions(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Run the teacher model on the sequences, and return them with its top-k predictions attached."""
