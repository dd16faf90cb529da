"""A classifier's confidence: the probability of its chosen label, calibrated on rows whose labels are known.

That probability is not normalized over the labels. What the model gives to other texts counts as doubt, since that is
how it reacts to an input that is unlike its training rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftpipe.pipeline.digests import digest_of

# The fit tries each slope with each log-odds for the average row.
_SLOPES, _LEVELS = np.geomspace(1 / 16, 4, 49), np.linspace(-8, 14, 221)
# The prior's standard deviation of the slope's logarithm, and its mean absolute bias.
_SLOPE_SPREAD, _BIAS_SPREAD = 0.5, 1.0
# In fp32, a smaller distance from certainty is rounding.
_LEAST_DOUBT = 1e-6
_DECIMALS = 4


@dataclass(frozen=True)
class Calibration:
    """Platt scaling: a linear map of the chosen label's log-odds, which keeps the order of the rows."""

    slope: float
    bias: float
    # The number of rows that it was fitted on.
    rows: int

    @classmethod
    def fit(cls, log_probs: Sequence[float], are_right: Sequence[bool]) -> "Calibration":
        """Return the likeliest map, under a prior that keeps the model's own probabilities where the rows are few."""
        log_odds, candidates = _log_odds(log_probs), []
        for slope in _SLOPES:
            biases = _LEVELS - slope * log_odds.mean()
            confidences = _confidence(slope * log_odds + biases[:, None], len(log_odds))
            likelihoods = np.log(np.where(are_right, confidences, 1 - confidences)).sum(1)
            posteriors = likelihoods - (np.log(slope) / _SLOPE_SPREAD) ** 2 / 2 - np.abs(biases) / _BIAS_SPREAD
            candidates.append((posteriors.max(), slope, biases[posteriors.argmax()]))
        _, slope, bias = max(candidates)
        return cls(float(slope), float(bias), len(log_odds))

    @classmethod
    def from_record(cls, record: Mapping[str, Any] | None, labels: Sequence[str]) -> "Calibration | None":
        """Read what `calibration_record` returned, unless it was fitted for a choice among other labels."""
        if not record or record["labels_digest"] != _digest(labels):
            return None
        return cls(record["slope"], record["bias"], record["rows"])

    def confidence(self, log_prob: float) -> float:
        """Return the probability that a label is right, given the log-probability with which the model chose it."""
        return round(float(_confidence(self.slope * _log_odds(log_prob) + self.bias, self.rows)), _DECIMALS)


def _log_odds(log_probs: ArrayLike) -> NDArray[np.float64]:
    capped = np.minimum(np.asarray(log_probs, np.float64), -_LEAST_DOUBT)
    return np.asarray(capped - np.log(-np.expm1(capped)))


def _confidence(log_odds: NDArray[np.float64], rows: int) -> NDArray[np.float64]:
    # No answer is surer than rows that are all right could show (Jeffreys' estimate). This also keeps one mislabelled
    # row, on which the model is certain, from flattening the fit.
    ceiling = (rows + 0.5) / (rows + 1)
    return np.asarray(ceiling / (1 + np.exp(-log_odds.clip(-50, 50))))


def _digest(labels: Sequence[str]) -> str:
    return digest_of(sorted(labels))[:16]


def calibration_record(log_probs: Sequence[float], are_right: Sequence[bool], labels: Sequence[str]) -> dict[str, Any]:
    """Return run.json's `calibration`: the fitted map, and the accuracy of the surest tenth, two tenths and so on."""
    calibration = Calibration.fit(log_probs, are_right)
    confidences = np.array([calibration.confidence(each) for each in log_probs])
    coverage = []
    for threshold in np.unique(np.quantile(confidences, np.arange(10) / 10, method="higher")):
        is_answered = confidences >= threshold
        accuracy = float(np.asarray(are_right)[is_answered].mean())
        coverage.append({"threshold": float(threshold), "answered": float(is_answered.mean()), "accuracy": accuracy})
    return {**asdict(calibration), "labels_digest": _digest(labels), "coverage": coverage}
