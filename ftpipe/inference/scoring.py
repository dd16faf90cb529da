"""Scoring a model's answers to some rows, and the record of a base's and a tuned model's scores."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.questions import Question
from ftpipe.data.sequences import Prompt
from ftpipe.inference.generating import Watching, generate, greedy_answers
from ftpipe.inference.session import Session
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import write_text
from ftpipe.pipeline.reporting import figure
from ftpipe.scorers import statistics as summary
from ftpipe.scorers.base import Answered, Scorer, Scores
from ftpipe.training.sampling import Advance, Completion, Sampling


class Scored(NamedTuple):
    answers: list[Answered]
    scores: Scores
    mean: float

    @property
    def shown(self) -> str:
        return figure(self.mean, is_share=summary.is_right_or_wrong(self.scores))


@dataclass(frozen=True)
class Scoring:
    scorer: Scorer
    questions: list[Question]
    format: PromptFormat
    sampling: Sampling
    # The classes, where the answers are such.
    labels: list[str]

    @cached_property
    def identity(self) -> str:
        """Return what tells these scores from others of the same rows."""
        return digest_of([self.scorer.identity, self.sampling.longest, self.sampling.choices])[:8]

    def of(self, session: Session, checkpoint: Path | None) -> Scored:
        return self._scored(greedy_answers(session, checkpoint, self._prompts, self.sampling))

    def now(self, session: Session, check: Callable[[], None]) -> Scored:
        """Score the weights that are being trained. `check` may raise, to stop."""
        with session.context.reporter.progress("answering row", len(self.questions)) as bar:
            show = Watching(bar).after(0)

            def on_advance(advance: Advance) -> None:
                show(advance)
                check()

            completions = generate(session, self._prompts, self.sampling, [0] * len(self.questions), on_advance)
        return self._scored(completions)

    def description(self, *scored: Scored) -> dict[str, Any]:
        is_share = all(summary.is_right_or_wrong(each.scores) for each in scored)
        return {"metric": str(self.scorer), "ranks_labels": self.scorer.ranks_labels, "is_share": is_share}

    def record(self, base: Scored, tuned: Scored, folder: Path | None, name: str) -> dict[str, Any]:
        """Return the fields for run.json, and write every answer into the run's folder."""
        sides, parts = {"base": base, "tuned": tuned}, dict[str, dict[str, float]]()
        for side, each in sides.items():
            own = self.scorer.parts(each.answers)
            if self.labels:
                own["macro F1"] = summary.mean_of([line["f1"] for line in summary.label_table(each.answers)]) or 0.0
            for part, value in own.items():
                parts.setdefault(part, {})[side] = value
        record: dict[str, Any] = {
            **self.description(base, tuned),
            "scored_rows": sum(score is not None for score in tuned.scores),
            "intervals": {side: summary.interval_of(each.scores) for side, each in sides.items()},
            "parts": parts,
            "cut_off": {side: sum(a.reply.is_cut_off for a in each.answers) for side, each in sides.items()},
            "labels": summary.label_table(tuned.answers) if self.labels else [],
            "confusions": summary.confusions(tuned.answers) if self.labels else [],
            "mistakes": summary.worst_mistakes(tuned.answers, tuned.scores),
        }
        if folder:
            record["answers"] = f"evaluations/{name}.jsonl"
            lines = (self._line(at, sides, record["is_share"]) for at in range(len(self.questions)))
            write_text(folder / record["answers"], "".join(lines))
        return record

    @property
    def _prompts(self) -> list[Prompt]:
        return [each.prompt for each in self.questions]

    def _scored(self, completions: list[Completion]) -> Scored:
        answers = []
        for question, (tokens, log_probs) in zip(self.questions, completions, strict=True):
            reply = self.format.parse(tokens)
            answers.append(Answered(question, reply, tokens, sum(log_probs)))
        scores = self.scorer.scores(answers)
        if (mean := summary.mean_of(scores)) is None:
            raise InputError(f"The scorer {self.scorer} returned None for every row, so there is no score.")
        return Scored(answers, scores, mean)

    def _line(self, at: int, sides: dict[str, Scored], is_share: bool) -> str:
        line: dict[str, Any] = {"prompt": self.questions[at].asked, "reference": self.questions[at].reference.shown}
        for side, each in sides.items():
            score = each.scores[at]
            line |= {side: each.answers[at].reply.shown, f"{side}_score": score}
            line |= {f"{side}_is_right": None if score is None else bool(score)} if is_share else {}
        return json.dumps(line, ensure_ascii=False) + "\n"
