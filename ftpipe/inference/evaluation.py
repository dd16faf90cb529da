"""`evaluate` measures a model's loss on some rows, generates an answer for each row, and scores the answers.

It is called before, during and after training, and by sweeps, `ftpipe eval` and the Python API.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftpipe.data.eval_questions import Question
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.pipeline.atomic_files import write_text
from ftpipe.pipeline.cache_store import Task
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import figure
from ftpipe.scorers import statistics
from ftpipe.scorers.base import Answered, Scorer, Scores
from ftpipe.scorers.calibration import calibration_record
from ftpipe.training.checkpoints import read_state
from ftpipe.training.evaluation import Measured, held_out_metrics, metrics_from
from ftpipe.training.generation_options import Sampling
from ftpipe.training.objective import ExampleSet, LossForm
from ftpipe.training.objective_metrics import ByRow, Metrics, mean_of
from ftpipe.training.objective_needs import Policy


@dataclass(frozen=True)
class EvalRows:
    """Tokenized rows, with the objective whose loss is measured on them."""

    examples: ExampleSet
    # The loss's cache key, beside the weights: the objective's settings, and the content of the rows and the needs.
    spec: dict[str, Any]
    inputs: dict[str, Any]
    policy: Callable[[LoadedModel], Policy]


@dataclass(frozen=True)
class Scoring:
    """The setup of a generation-based evaluation: the questions, the sampling options and the scorer."""

    scorer: Scorer
    questions: list[Question]
    format: PromptFormat
    # Its `choices` hold each label's tokens, if the model is to choose among the labels and not write freely.
    sampling: Sampling
    # The classes, where the answers are class labels.
    labels: list[str]
    # The most common label of the training rows, where it is known.
    baseline: str | None = None
    # The user did not ask for scores, so they must neither slow the run down nor fail it.
    is_default: bool = False
    # The number of rows that could be scored, if the questions are only a sample of them.
    sampled_from: int | None = None

    @property
    def baseline_scores(self) -> Scores:
        """Return each question's score for always answering with the most common label."""
        return [float(each.reference.content.strip() == self.baseline) for each in self.questions]

    @property
    def identity(self) -> str:
        """Return a hash of the scoring setup. Two scores are comparable only if their hashes match."""
        return digest_of([self.scorer.identity, self.sampling.longest, self.sampling.choices])[:8]


@dataclass(frozen=True)
class Evaluation:
    """One model's results on some rows."""

    # The loss and the objective's other metrics.
    metrics: Metrics
    # The loss or reward of each row, and any accuracy that the objective has.
    by_row: ByRow
    # One of each for every question. A score is None where the scorer does not apply.
    answers: list[Answered]
    scores: Scores
    # The loss was computed now, and not found in the cache.
    is_new: bool

    @property
    def score(self) -> float | None:
        return mean_of(self.scores)

    @property
    def score_as_text(self) -> str:
        return "" if self.score is None else figure(self.score, is_share=statistics.is_right_or_wrong(self.scores))


def evaluate(model: LoadedModel, rows: EvalRows | None, scoring: Scoring | None) -> Evaluation:
    """Measure the model's loss if `rows` is given, and generate and score its answers if `scoring` is given."""
    (metrics, by_row), is_new = _loss_metrics(model, rows) if rows else (Measured({}, {}), False)
    if rows and is_new and not model.is_live:
        headline = rows.examples.objective.metrics.headline(metrics)
        model.spec.reporter.info(f"  held-out {headline} {weights_in_words(model)}")
    answers = _answers(model, scoring) if scoring else []
    evaluation = Evaluation(metrics, by_row, answers, scoring.scorer.scores(answers) if scoring else [], is_new)
    if scoring and evaluation.score is None:
        raise InputError(f"The scorer {scoring.scorer} returned None for every row, so there is no score.")
    return evaluation


def weights_in_words(model: LoadedModel) -> str:
    """Return a phrase that says which weights a metric describes, such as "before training" or "of the base model"."""
    if model.spec.training:
        return f"at step {read_state(model.checkpoint).step:,}" if model.checkpoint else "before training"
    return "of the tuned model" if model.checkpoint else "of the base model"


def _loss_metrics(model: LoadedModel, rows: EvalRows) -> tuple[Measured, bool]:
    """Return the objective's loss and metrics, and whether any were computed rather than read from the cache."""
    examples = rows.examples

    def measure() -> Measured:
        retry = model.oom_retry
        with model.progress("evaluating row", len(examples)) as on_rows:
            return held_out_metrics(retry, examples, rows.policy(model), on_rows)

    if model.is_live:
        return measure(), True
    task, store = _loss_task(model, rows), model.spec.store
    if examples.objective.loss_form == LossForm.ROW_SUMS and store.peek(task)[0] != "cached":
        # Only the log-probabilities are cached, since they do not depend on the objective's settings.
        log_probs, computed = model.sequence_log_probs(examples.rows)
        return metrics_from(examples, log_probs), computed > 0
    entry = store.get_or_build(task, lambda _: measure()._asdict())
    return Measured(**entry.result), entry.status != "cached"


def store_loss(model: LoadedModel, rows: EvalRows, evaluation: Evaluation) -> None:
    """Cache the loss that a checkpoint's weights had while in training, so that `evaluate` need not measure it."""
    measured = Measured(evaluation.metrics, evaluation.by_row)
    model.spec.store.get_or_build(_loss_task(model, rows), lambda _: measured._asdict(), says_why=False)


def _loss_task(model: LoadedModel, rows: EvalRows) -> Task:
    # An objective may generate answers, which end at the stop tokens.
    inputs = {**rows.inputs, "stops": model.spec.prompt_format.stop_token_ids}
    return model.task("evaluate", {**rows.spec, "figures": Measured._fields}, inputs)


def _answers(model: LoadedModel, scoring: Scoring) -> list[Answered]:
    completions = model.generate([each.prompt for each in scoring.questions], scoring.sampling)
    return [
        Answered(question, scoring.format.parse(tokens), tokens, sum(log_probs))
        for question, (tokens, log_probs) in zip(scoring.questions, completions, strict=True)
    ]


def describe_scores(scoring: Scoring, *evaluations: Evaluation) -> dict[str, Any]:
    """Return the run.json fields that describe the score, such as its name and whether it is an accuracy."""
    is_share = all(statistics.is_right_or_wrong(each.scores) for each in evaluations)
    sample = {"sampled_from": scoring.sampled_from, "scored_rows": len(scoring.questions)}
    fields = {"metric": str(scoring.scorer), "ranks_labels": scoring.scorer.ranks_labels, "is_share": is_share}
    return fields | sample if scoring.sampled_from else fields


def record_scores(
    scoring: Scoring, base: Evaluation, tuned: Evaluation, folder: Path | None, name: str
) -> dict[str, Any]:
    """Return the run.json fields that compare the base and tuned models' scores. Write all answers into `folder`."""
    sides = {"base": base, "tuned": tuned}
    parts: dict[str, dict[str, float]] = {}
    for side, each in sides.items():
        own = scoring.scorer.parts(each.answers)
        if scoring.labels:
            own["macro F1"] = mean_of([line["f1"] for line in statistics.label_table(each.answers)]) or 0.0
        for part, value in own.items():
            parts.setdefault(part, {})[side] = value
    record: dict[str, Any] = {
        **describe_scores(scoring, base, tuned),
        "scored_rows": sum(score is not None for score in tuned.scores),
        "intervals": {side: statistics.interval_of(each.scores) for side, each in sides.items()},
        "parts": parts,
        "cut_off": {side: sum(answer.reply.is_cut_off for answer in each.answers) for side, each in sides.items()},
        "labels": statistics.label_table(tuned.answers) if scoring.labels else [],
        "confusions": statistics.confusions(tuned.answers) if scoring.labels else [],
        "mistakes": statistics.worst_mistakes(tuned.answers, tuned.scores),
    }
    if scoring.baseline:
        record["baseline"] = {"label": scoring.baseline, "score": mean_of(scoring.baseline_scores)}
    if scoring.sampling.choices:
        log_probs, are_right = [each.log_prob for each in tuned.answers], [bool(each) for each in tuned.scores]
        record["calibration"] = calibration_record(log_probs, are_right, scoring.labels)
    if folder:
        record["answers"] = f"evaluations/{name}.jsonl"
        lines = (_answer_line(each, at, sides, record["is_share"]) for at, each in enumerate(scoring.questions))
        write_text(folder / record["answers"], "".join(lines))
    return record


def _answer_line(question: Question, at: int, sides: dict[str, Evaluation], is_share: bool) -> str:
    line: dict[str, Any] = {"prompt": question.asked, "reference": question.reference.shown}
    for side, each in sides.items():
        score = each.scores[at]
        line |= {side: each.answers[at].reply.shown, f"{side}_score": score}
        if is_share:
            line[f"{side}_is_right"] = None if score is None else bool(score)
    return json.dumps(line, ensure_ascii=False) + "\n"
