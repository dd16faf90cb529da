"""Statistics of per-row scores: confidence intervals, per-label precision and recall, and the worst mistakes."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

import numpy as np

from ftpipe.pipeline.progress import shortened
from ftpipe.scorers.base import Answered, Scores

# The normal distribution's 97.5% quantile.
_Z = 1.959964
_SHOWN = 12
# How often chance alone may pass for a gain. It is one side of a 95% interval.
_LEVEL = 0.025
# A change below this share of a figure is none, however steadily the rows show it.
_LEAST_GAIN = 0.005
# Up to this many rows, a p-value is exact for differences that are rounded to so many sizes.
_MOST_EXACT_ROWS, _SIZES = 200, 128


def is_right_or_wrong(scores: Scores) -> bool:
    return set(scores) <= {0, 1, None}


def interval_of(scores: Scores) -> list[float] | None:
    """Return the mean's 95% confidence interval: Wilson's for scores of 0 or 1, and otherwise Student's."""
    known = [each for each in scores if each is not None]
    if not (known and is_right_or_wrong(scores)):
        return _around_the_mean(known)
    share, weight = fmean(known), _Z**2 / len(known)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return [min(max((share + weight / 2 + side * reach) / (1 + weight), 0.0), 1.0) for side in (-1, 1)]


def paired_difference(scores: Scores, others: Scores) -> dict[str, Any] | None:
    """Return the mean per-row difference of two models' scores, and its 95% confidence interval."""
    gaps = [own - other for own, other in zip(scores, others, strict=True) if own is not None and other is not None]
    return {"mean": fmean(gaps), "interval": _around_the_mean(gaps)} if gaps else None


def is_clear_gain(
    own: Scores, others: Scores, *, lower_is_better: bool = False, tries: int = 1, least: float = _LEAST_GAIN
) -> bool:
    """Say whether one model's figures beat another's on the same rows, beyond chance and by the share `least`.

    `tries` is the number of candidates that the first model was picked from on these rows (Bonferroni's correction).
    """
    pairs = np.array([pair for pair in zip(own, others, strict=True) if None not in pair], float).reshape(-1, 2)
    gains = pairs[:, 1] - pairs[:, 0] if lower_is_better else pairs[:, 0] - pairs[:, 1]
    return bool(gains.sum() > least * abs(pairs[:, 1].sum())) and sign_flip_p_value(gains.tolist()) <= _LEVEL / tries


def sign_flip_p_value(gains: Sequence[float]) -> float:
    """Return the chance of so large a sum if each row's gain were as likely to be a loss (a paired permutation test).

    Unlike Student's test, it holds for a few rows, and for scores of 0 or 1, where it is McNemar's exact test.
    """
    changes = np.array([each for each in gains if each])
    if len(changes) > _MOST_EXACT_ROWS:
        return 1 - NormalDist().cdf(changes.sum() / math.sqrt((changes**2).sum()))
    sizes = np.ceil(_SIZES * abs(changes) / abs(changes).max(initial=0)).astype(int)
    # The chance of each total of the sizes of the rows that gain.
    chances = np.ones(1)
    for size in sizes:
        gap = np.zeros(size)
        chances = (np.concatenate([chances, gap]) + np.concatenate([gap, chances])) / 2
    return float(chances[sizes[changes > 0].sum() :].sum())


def fewest_rows(tries: int = 1) -> int:
    """Return the number of rows below which no gain can be clear, even if every row shows it."""
    return math.ceil(math.log2(tries / _LEVEL))


def _around_the_mean(values: Sequence[float]) -> list[float] | None:
    if len(values) < 3:
        return None
    # Fisher's series for Student's quantile. It is 3% short for three values, and within 1% from four on.
    free, z = len(values) - 1, _Z
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    quantile = z + sum(term / free**power for power, term in enumerate(terms, 1))
    return [fmean(values) + side * quantile * stdev(values) / math.sqrt(len(values)) for side in (-1, 1)]


def label_table(answers: Sequence[Answered]) -> list[dict[str, Any]]:
    """Return each class label's precision, recall and F1, leaving out labels that the model made up."""
    pairs = _label_pairs(answers)
    wanted, given = Counter(label for label, _ in pairs), Counter(label for _, label in pairs)
    right = Counter(label for label, other in pairs if label == other)
    return [
        {
            "label": label,
            "rows": rows,
            "precision": right[label] / given[label] if given[label] else None,
            "recall": right[label] / rows,
            "f1": 2 * right[label] / (rows + given[label]),
        }
        for label, rows in sorted(wanted.items())
    ]


def confusions(answers: Sequence[Answered]) -> list[dict[str, Any]]:
    wrong = Counter(pair for pair in _label_pairs(answers) if pair[0] != pair[1])
    return [
        {"label": label, "taken_for": shortened(other), "rows": n} for (label, other), n in wrong.most_common(_SHOWN)
    ]


def worst_mistakes(answers: Sequence[Answered], scores: Scores) -> list[dict[str, Any]]:
    """Return the lowest-scoring answers. Among equal scores, the model's most confident answers come first."""
    known = [(score, each) for score, each in zip(scores, answers, strict=True) if score is not None]
    best = max((score for score, _ in known), default=1)
    wrong = [pair for pair in known if pair[0] < max(best, 1)]
    return [
        {
            **each.question.shown(),
            "prompt": shortened(each.question.asked),
            "reference": shortened(each.question.reference.text),
            "answer": shortened(each.reply.shown),
            "score": score,
            "probability": math.exp(each.log_prob),
        }
        for score, each in sorted(wrong, key=lambda pair: (pair[0], -pair[1].log_prob))[:_SHOWN]
    ]


def _label_pairs(answers: Sequence[Answered]) -> list[tuple[str, str]]:
    return [(each.question.reference.content.strip(), each.reply.content.strip()) for each in answers]
