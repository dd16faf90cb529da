"""ROUGE-L's F-measure, from Google's rouge-score."""

import re
from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace

from ftpipe.pipeline.versions import require_package
from ftpipe.scorers.base import Answered, Scorer, Scores

# The library's own tokenizer drops all but ASCII. In scripts without spaces, each character counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])(?:[^\W_]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]))+")


class Rouge(Scorer):
    def __init__(self) -> None:
        require_package("rouge_score", "eval.score=rouge", "'ftpipe[rouge]'")

    def __str__(self) -> str:
        return "ROUGE-L"

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [*_measured("rougeL", answers)]

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        return {f"ROUGE-{n}": fmean(_measured(f"rouge{n}", answers)) for n in (1, 2)}


def _measured(kind: str, answers: Sequence[Answered]) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower())))
    return [float(scorer.score(each.question.reference.content, each.reply.content)[kind].fmeasure) for each in answers]
