"""Statistics of per-row scores: confidence intervals, per-label precision and recall, and the worst mistakes."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from ftpipe.pipeline.progress import shortened
from ftpipe.scorers.base import Answered, Scores

# The normal distribution's 97.5% quantile.
_Z = 1.959964
_SHOWN = 12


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
