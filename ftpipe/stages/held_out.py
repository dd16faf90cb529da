"""What a run measures on its held-out rows before, during and after training, and how run.json holds it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ftpipe.data.images import thumbnails
from ftpipe.inference.evaluation import answers_to, loss_on
from ftpipe.inference.log_probs import example_set
from ftpipe.inference.scoring import Scored, Scoring
from ftpipe.inference.session import Session
from ftpipe.pipeline.store import Entry
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.objective import ExampleSet


class Measured(NamedTuple):
    loss: Entry | None
    scored: Scored | None
    # The first rows' prompts with their answers, to show.
    shown: list[dict[str, Any]]


class HeldOut:
    def __init__(self, session: Session, tokenized: Tokenized, scoring: Scoring | None) -> None:
        self._session, self._scoring, self._key = session, scoring, tokenized.evaluation_key
        self.examples = example_set(session, tokenized.evaluation, self._key) if tokenized.evaluation else None
        self._tokenized = tokenized.evaluation
        self.scorer_identity = scoring.identity if scoring else None

    def of(self, checkpoint: Path | None, *, shows_answers: bool = True) -> Measured:
        session, how_many = self._session, self._session.context.config.train.show_answers * shows_answers
        if not (self.examples and self._tokenized):
            return Measured(None, None, [])
        loss = loss_on(session, checkpoint, self.examples, self._key)
        if not self._scoring:
            rows = ExampleSet(self._tokenized, self.examples.objective)
            return Measured(loss, None, answers_to(session, checkpoint, rows, self._key, how_many))
        scored = self._scoring.of(session, checkpoint)
        if loss.status != "cached":
            session.context.reporter.info(f"  held-out score {scored.shown} {session.when(checkpoint)}")
        shown = [
            {"prompt": each.question.asked, "answer": each.reply.shown, **thumbnails(each.question.prompt.spans)}
            for each in scored.answers[:how_many]
        ]
        return Measured(loss, scored, shown)

    def score_now(self, check: Callable[[], None]) -> tuple[dict[str, Any], str]:
        scored = self._scoring.now(self._session, check) if self._scoring else None
        return self.metrics(Measured(None, scored, [])), scored.shown if scored else ""

    def metrics(self, measured: Measured) -> dict[str, Any]:
        """Return the fields for a step's line in metrics.jsonl."""
        line = {f"eval_{name}": value for name, value in measured.loss.result.items()} if measured.loss else {}
        scored = measured.scored
        return line | ({"eval_score": scored.mean, "eval_scorer": self.scorer_identity} if scored else {})

    def record(self, folder: RunWriter, before: Measured, after: Measured | None = None) -> None:
        old, new = self.metrics(before), self.metrics(after) if after else {}
        with folder.changing() as record:
            record["eval_loss"] = {"before": old.get("eval_loss"), "after": new.get("eval_loss")}
            record.pop("eval_score", None)
            record.pop("scoring", None)
            if self._scoring and before.scored:
                record["scoring"] = self._scoring.description(before.scored)
                record["eval_score"] = {"before": old["eval_score"], "after": new.get("eval_score")}
            if self._scoring and self._scoring.sampling.choices:
                record["labels"] = self._scoring.labels
            if self._scoring and before.scored and after and after.scored:
                record["scoring"] = self._scoring.record(before.scored, after.scored, folder.path, "held-out")
        if after:
            pairs = zip(before.shown, after.shown, strict=True)
            answers = [
                {"prompt": a["prompt"], "before": a["answer"], "after": b["answer"]}
                | {key: a[key] for key in a.keys() & {"images"}}
                for a, b in pairs
            ]
            folder.update(answers=answers)
        if self.examples and before.loss and after and after.loss:
            folder.update(**self.examples.objective.metrics.to_record(before.loss.result, after.loss.result))
