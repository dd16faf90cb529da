"""The preference objective: rows that are pairs, and their loss as a function of each side's score.

A score is the summed log-probability of a sequence's labelled tokens. The formulas stand once, for NumPy, torch and
MLX alike: `xp` is that library, and the last axis of every array is chosen, then rejected.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.training.batches import Row, TokenRows, TokenSequence

Scores = NDArray[np.float32]
# By the pair's number.
SequenceLogProbs = dict[int, list[float]]
REWARD_FIGURES = ("reward_accuracy", "reward_margin")
# A certain answer has infinite odds.
_HIGHEST_LOG_PROBABILITY = -1e-6


class Pair(list[TokenSequence]):
    """A row of two sequences that share a prompt: the chosen, then the rejected."""

    def __init__(self, sequences: Row, number: int, reference: Scores, objective: ObjectiveSettings) -> None:
        super().__init__(sequences)
        self.number, self.reference, self.objective = number, reference, objective

    @property
    def lengths(self) -> list[int]:
        return [int(labelled[1:].sum()) for _, labelled in self]


class PairRows:
    """Tokenized rows as pairs. `reference` holds the starting policy's scores, where the loss has a use for them."""

    def __init__(self, rows: TokenRows, objective: ObjectiveSettings, reference: Scores | None = None) -> None:
        self._rows, self._objective = rows, objective
        self._reference = np.zeros((len(rows), 2), np.float32) if reference is None else reference

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Pair:
        return Pair(self._rows.row(index), index, self._reference[index], self._objective)

    def lengths(self) -> NDArray[np.int64]:
        return self._rows.lengths()

    @property
    def longest(self) -> int:
        return self._rows.longest


@dataclass(frozen=True)
class Coupling:
    """All that the loss of some pairs needs beside their scores."""

    objective: ObjectiveSettings
    numbers: list[int]
    lengths: Scores
    reference: Scores

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Coupling":
        lengths = np.array([pair.lengths for pair in pairs], np.float32)
        return cls(pairs[0].objective, [pair.number for pair in pairs], lengths, np.stack([p.reference for p in pairs]))


def pair_losses(xp: Any, objective: ObjectiveSettings, scores: Any, lengths: Any, reference: Any) -> Any:
    def minus_log_sigmoid(values: Any) -> Any:
        return xp.logaddexp(xp.zeros_like(values), -values)

    means = scores / lengths
    if objective.loss == "orpo":
        capped = xp.minimum(means, xp.zeros_like(means) + _HIGHEST_LOG_PROBABILITY)
        log_odds = capped - xp.log(-xp.expm1(capped))
        losses = objective.beta * minus_log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
    else:
        gap = objective.gamma if objective.loss == "simpo" else 0.0
        losses = minus_log_sigmoid(_margins(objective, scores, lengths, reference) - gap)
    return losses - objective.sft_weight * means[:, 0]


def figures_of(pairs: Sequence[Pair], scores: Scores) -> dict[str, float]:
    """Means over the pairs. A tie, as before the first step, is half right."""
    coupling = Coupling.of(pairs)
    arguments = coupling.objective, scores.astype(np.float64), coupling.lengths, coupling.reference
    margins = _margins(*arguments)
    return {
        "loss": float(pair_losses(np, *arguments).mean()),
        "reward_accuracy": float(np.mean(np.sign(margins) + 1) / 2),
        "reward_margin": float(margins.mean()),
        "chosen_loss": float(-scores[:, 0].sum() / coupling.lengths[:, 0].sum()),
    }


def in_order(numbers: Sequence[int], scores: SequenceLogProbs) -> Scores:
    return np.array([scores[number] for number in numbers], np.float32)


def described(figures: dict[str, Any], prefix: str = "") -> str:
    """The reward figures among these, if any, to follow a loss."""
    accuracy, margin = (figures.get(prefix + name) for name in REWARD_FIGURES)
    return "" if accuracy is None or margin is None else f", accuracy {accuracy:.0%}, margin {margin:.2f}"


def _margins(objective: ObjectiveSettings, scores: Any, lengths: Any, reference: Any) -> Any:
    """By how much the chosen side's reward is higher."""
    rewards = objective.beta * (scores - reference if objective.needs_reference else scores / lengths)
    return rewards[:, 0] - rewards[:, 1]
