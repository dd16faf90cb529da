"""The `eval` settings."""

from dataclasses import dataclass, replace
from typing import Literal

from ftpipe.data.settings import EVAL_ROWS, EVALUATION
from ftpipe.pipeline.setting_declarations import RUNTIME, build_from, setting
from ftpipe.pipeline.unused_settings import not_with, only_with
from ftpipe.scorers.base import Scorer
from ftpipe.scorers.builtin import SCORERS
from ftpipe.scorers.function import FunctionScorer, names_a_function
from ftpipe.training.generation_options import MOST_NEW_TOKENS

AUTO, NONE = "auto", "none"
SCORE_NAMES = (AUTO, *SCORERS, NONE)


@dataclass(frozen=True)
class EvalSettings:
    score: str | None = setting(
        None,
        f"How to [score](scoring.md) the answers to the held-out rows: {', '.join(SCORE_NAMES)}, or your own function "
        "as FILE.py:NAME. A recipe cannot name a function. Unset: labels, numbers, JSON and tool calls are scored "
        "before and after training, and other answers are not.",
        RUNTIME,
        runs_code=names_a_function,
        needs=[EVALUATION, replace(EVAL_ROWS, except_values=(NONE, AUTO))],
    )
    select_by: Literal["loss", "score"] = setting(
        "loss",
        "The metric for early stopping, for picking the best checkpoint and for ranking runs.",
        RUNTIME,
        needs=[not_with("eval.score", NONE, fix="use eval.score=auto")],
    )
    regex: str | None = setting(
        None,
        "For the `regex` scorer: a pattern whose first group must be the same in the model's and the row's answer.",
        RUNTIME,
        needs=[only_with("eval.score", "regex", None)],
    )
    labels: list[str | int | float | bool] | None = setting(
        None,
        "The labels that the `choice` scorer picks from. Unset: the answers in the data.",
        RUNTIME,
        needs=[only_with("eval.score", "choice", None)],
    )
    max_new_tokens: int | None = setting(
        None,
        "The most tokens in a generated answer. Unset: 1.5 times the data's longest answer.",
        RUNTIME,
        at_least=1,
        at_most=MOST_NEW_TOKENS,
        needs=[not_with("eval.score", NONE, "choice", because=", which writes no answers", fix="name another scorer")],
    )

    @property
    def is_on(self) -> bool:
        """Whether the user asked for scores. Without that, only a recognized task is scored, and less often."""
        return self.score not in (None, NONE)

    @property
    def by_score(self) -> bool:
        return self.select_by == "score"

    def build(self) -> Scorer | None:
        """Return the scorer that `eval.score` names, or None if it is unset, `none` or `auto`."""
        if self.score in SCORERS:
            return build_from(SCORERS[self.score], self)
        return FunctionScorer.load(self.score) if self.score and names_a_function(self.score) else None
