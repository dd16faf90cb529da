"""Between a micro-batch's predictions, in the order that they were packed, and the objective's loss."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Row
from ftpipe.training.needs import Predictions
from ftpipe.training.objective import CANDIDATES, Array, Example, LossBatch, Objective, SequenceLogProbs, ToArray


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
