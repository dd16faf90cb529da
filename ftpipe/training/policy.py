"""What an objective may ask for while it makes a step's examples: samples, rewards and other models' opinions."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import TokenSequence
from ftpipe.training.sampling import Completion, Sampling


class Predictions(NamedTuple):
    """What a model predicts at each labelled token of one sequence."""

    # Of the token that stands there.
    log_probs: NDArray[np.float32]
    # Its likeliest tokens, with a column for each.
    top_ids: NDArray[np.int32]
    top_log_probs: NDArray[np.float32]


class Graded(NamedTuple):
    """A completion as text, with its rewards. None means that a reward does not apply."""

    asked: str
    text: str
    is_cut_off: bool
    # The weighted sum of the `rewards`, or None if none applies.
    total: float | None
    rewards: dict[str, float | None]


class Policy(Protocol):
    """The model with the weights that it has now."""

    def sample(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> list[Completion]:
        """Complete each prompt. The seeds come from the run's seed, the step and the place in this list."""

    def grade(self, prompts: Sequence[TokenSequence], completions: Sequence[Completion]) -> list[Graded]: ...

    def predictions(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, of_reference: bool = False
    ) -> list[Predictions]:
        """Return its own predictions, or those with the weights that training started from."""

    def taught(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Return the sequences with the teacher's predictions as their `values`."""
