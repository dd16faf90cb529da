"""Choosing how rows are scored, and evaluating a run's held-out rows before, during and after training."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any

from ftpipe.data.class_labels import LONGEST_LABEL, MOST_LABELS, KnownLabels, are_labels, find_labels
from ftpipe.data.eval_questions import Question, QuestionReader, rows_of
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.rows.label_spellings import as_learned
from ftpipe.data.rows.records import RowError, RowFilter, as_text
from ftpipe.data.rows.row_types import COMPLETION, PROMPT
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.tokens.shards import ShardRows
from ftpipe.inference.evaluation import (
    EvalRows,
    Evaluation,
    Scoring,
    describe_scores,
    evaluate,
    record_scores,
    store_loss,
    weights_in_words,
)
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.objective_runtime import ObjectiveRuntime
from ftpipe.pipeline.cache_store import Task, Work
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line
from ftpipe.pipeline.progress import count
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.run import Run
from ftpipe.scorers.base import Scorer
from ftpipe.scorers.builtin import Choice, Exact, Regex, scorer_suiting
from ftpipe.scorers.settings import NONE
from ftpipe.stages.bound import Bounded
from ftpipe.stages.prepare import Prepared
from ftpipe.stages.tokenize import Tokenized, load_encoder, rows_key
from ftpipe.training.checkpoints import read_state
from ftpipe.training.evaluation import fair_limit, sample_prompts
from ftpipe.training.generation_options import Sampling
from ftpipe.training.objective import sampling_limit
from ftpipe.training.objective_metrics import ByRow, fold_means

VERSION = 2
_FILE = "questions.jsonl"
_ROWS_SEARCHED_FOR_LABELS = 5000
# A file seems sorted if its answers come in runs of this many rows on average.
_ROWS_IN_A_RUN = 3
# Scores that nobody asked for cover as many rows as can reach the token limit within this many new tokens.
_DEFAULT_NEW_TOKENS, _FEWEST_DEFAULT_ROWS, _MOST_DEFAULT_ROWS = 16_384, 32, 500


@dataclass(frozen=True)
class EvalData:
    """Tokenized evaluation rows, with the original rows from which prompts and reference answers are read."""

    context: Context
    request: DataRequest
    prepared: Prepared
    prompt_format: PromptFormat
    # The rows as they are written, and the usable ones as tokens, with those tokens' key.
    feed: Feed
    rows: ShardRows
    key: str
    # Whether these are the first rows of a longer file.
    are_the_first: bool
    name: str = "the held-out rows"
    # How many of the rows that were read have a twin that the model was trained on.
    overlap: int = 0

    @classmethod
    def held_out(
        cls, context: Context, request: DataRequest, prepared: Prepared, bounded: Bounded, tokenized: Tokenized
    ) -> "EvalData | None":
        if not (tokenized.evaluation_feed and tokenized.evaluation):
            return None
        feed, rows, key = tokenized.evaluation_feed, tokenized.evaluation, tokenized.evaluation_key
        are_first, overlap = bounded.first_of is not None, tokenized.overlap
        return cls(context, request, prepared, tokenized.prompt_format, feed, rows, key, are_first, overlap=overlap)

    def scoring(self, scorer: Scorer | None, known_labels: Callable[[], KnownLabels]) -> Scoring | None:
        """Set up scoring of these rows, choosing a scorer if none is passed. Return None if none applies."""
        settings, reporter = self.context.config.eval, self.context.reporter
        if not (scorer := scorer or self._recognized_scorer(known_labels)):
            return None
        questions = self._questions(prefers_calls=scorer.prefers_calls)
        if not self.context.same_run:
            scorer.check(questions)
        if not (usable := list(filter(scorer.applies_to, questions))):
            first = f"The first is: {questions[0].reference.text[:200]}" if questions else "Raise data.max_length."
            if questions and not any(each.reference_tokens for each in questions):
                first = "The rows have none. Name their column with data.columns.answer, or add eval.score=none."
            raise InputError(f"No answer in the data can be scored by {scorer}. {first}")
        known = known_labels() if scorer.compares_labels else KnownLabels()
        usable = self._respelled(usable, known)
        answers = [each.reference.content.strip() for each in usable]
        labels = self._labels(answers, known) if scorer.ranks_labels else []
        if scorer.compares_labels and not labels and (are_labels(Counter(answers)) or set(answers) <= set(known.names)):
            labels = sorted(set(answers))
        self._warn_if_sorted(answers)
        as_trained = sampling_limit(self.context.config.objective.build())
        limit = settings.max_new_tokens or as_trained or fair_limit(max(each.reference_tokens for each in questions))
        sampling = Sampling(limit, choices=self._label_tokens(labels) if scorer.ranks_labels else ())
        if sampling.choices and (context_length := self.context.model.context_length):
            # As in `predict`, a prompt must leave room for every label.
            usable = [each for each in usable if len(each.prompt) + sampling.longest <= context_length]
            if not usable:
                raise InputError(
                    f"No prompt leaves room for the longest label in the model's {context_length:,} tokens."
                )
        if unscored := len(self.rows) - len(usable):
            (reporter.warn if settings.is_on else reporter.info)(
                f"{unscored:,} of {count(len(self.rows), 'row')} get no score: the data's own answer is missing, is "
                f"rated bad, is cut by data.max_length or the model's context, or cannot be read by {scorer}."
            )
        baseline = known.commonest if labels else None
        scoring = Scoring(scorer, usable, self._format, sampling, labels, baseline, is_default=not settings.is_on)
        # An objective that samples has answered every row for its own metrics already.
        return self._affordable(scoring) if scoring.is_default and not as_trained else scoring

    def _recognized_scorer(self, known_labels: Callable[[], KnownLabels]) -> Scorer | None:
        """Pick the scorer for labels, numbers, JSON or tool calls. Only eval.score=auto also scores other answers."""
        settings, row_kind = self.context.config.eval, self.context.config.objective.build().row_kind
        explain = self.context.reporter.info if settings.is_on else self.context.reporter.debug
        # A chosen answer is the better of two, not the only right one.
        if not (self.prompt_format.is_chat and row_kind in (COMPLETION, PROMPT)):
            explain("  eval.score=auto scores nothing here: raw text, pairs and ratings have no one right answer.")
            return None
        questions = self._questions(prefers_calls=False)
        if any(each.follows_a_call for each in questions):
            # The calls have one right answer, which the sentence about their results has not.
            questions = self._questions(prefers_calls=True)
        if not (questions := [each for each in questions if each.reference_tokens]):
            explain("  eval.score=auto scores nothing here: the rows have no answers.")
            return None
        known = KnownLabels() if settings.max_new_tokens else known_labels()
        references = [each.reference for each in self._respelled(questions, known)]
        if known.are_classes and _are_mostly_among([each.content.strip() for each in references], known):
            return Choice()
        return scorer_suiting(references) or (Exact() if settings.is_on else None)

    def _respelled(self, questions: list[Question], known: KnownLabels) -> list[Question]:
        """Give each reference the spelling in which the classifier has learned that label."""
        if not (known.are_classes and self.request.data.merge_labels):
            return questions
        labels = as_learned((each.reference.content.strip() for each in questions), set(known.names))
        pairs = zip(questions, labels, strict=True)
        return [replace(each, reference=replace(each.reference, content=label)) for each, label in pairs]

    def _affordable(self, scoring: Scoring) -> Scoring:
        """Cut the questions down to a random sample, if answering them all could take long beside the training."""
        questions, sampling = scoring.questions, scoring.sampling
        most = min(max(_DEFAULT_NEW_TOKENS // sampling.longest, _FEWEST_DEFAULT_ROWS), _MOST_DEFAULT_ROWS)
        if len(questions) <= most:
            return scoring
        self.context.reporter.info(
            f"  scoring a sample of {most:,} of the {len(questions):,} held-out rows; eval.score=auto scores them all"
        )
        sample = [questions[at] for at in sorted(random.Random(0).sample(range(len(questions)), most))]
        return replace(scoring, questions=sample, sampled_from=len(questions))

    def _labels(self, answers: list[str], known: KnownLabels) -> list[str]:
        """Return the labels to choose from: eval.labels if set, or else those that `predict` chooses from."""
        if typed := typed_labels(self.context):
            if others := sorted(set(answers) - set(typed)):
                self.context.reporter.warn(f"eval.labels lacks answers that the rows have, such as {others[0]!r}.")
            return typed
        if _are_mostly_among(answers, known):
            return known.names
        if known.names or not are_labels(Counter(answers)):
            self.context.reporter.warn(
                "Few of these answers are known labels, so choice picks among the rows' own too."
            )
        labels = sorted({*known.names, *answers})
        are_usable = 1 < len(labels) <= MOST_LABELS and max(map(len, labels)) <= LONGEST_LABEL
        if not (self.prompt_format.is_chat and are_usable):
            raise InputError(
                f"eval.score=choice needs answers that are labels: 2 to {MOST_LABELS:,} different ones, of up to "
                f"{LONGEST_LABEL} characters. These are not. Use another scorer, or list them in eval.labels."
            )
        return labels

    def _warn_if_sorted(self, answers: list[str]) -> None:
        changes = len(list(groupby(answers)))
        if self.are_the_first and changes == len(set(answers)) <= len(answers) / _ROWS_IN_A_RUN:
            self.context.reporter.warn(
                f"The file seems sorted: its first {count(len(self.rows), 'row')} hold "
                f"{count(changes, 'answer')} only. Add data.eval_shuffle=true for a random sample."
            )

    def _questions(self, *, prefers_calls: bool) -> list[Question]:
        def build(work: Work) -> dict[str, Any]:
            encoder = load_encoder(self.request, self.prepared, keeps_copies=True)[0].for_evaluation()
            reader = QuestionReader(encoder, self._format, prefers_calls)
            found = islice((each for row in rows_of(self.feed) for each in reader.questions(row)), len(self.rows))
            with (work.folder / _FILE).open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(each.to_json(), default=str) + "\n" for each in found if each)
            return {}

        spec = {"rows": len(self.rows), "prefers calls": prefers_calls}
        task = Task("questions", VERSION, spec, {"rows": self.key, "stops": self.prompt_format.stop_token_ids})
        entry = self.request.data_store.get_or_build(task, build)
        lines = (entry.folder / _FILE).read_bytes().splitlines()
        return [Question.from_json(json.loads(line), self.request.images.folder) for line in lines]

    def _label_tokens(self, labels: list[str]) -> tuple[tuple[int, ...], ...]:
        question = ["label tokens", VERSION, self.key, labels]
        found = self.request.data_store.memoize(question, lambda: {"tokens": self._format.label_tokens(labels)})
        return tuple(map(tuple, found["tokens"]))

    @cached_property
    def _format(self) -> PromptFormat:
        # A run on raw text can be scored on conversations, and the other way round.
        return replace(self.prompt_format, is_chat=self.prepared.needs_template)


def held_out_scoring(context: Context, prepared: Prepared, bounded: Bounded, tokenized: Tokenized) -> Scoring | None:
    """Set up the scoring of a run's held-out rows, or return None if they are not scored."""
    settings, scoring = context.config.eval, None
    data = EvalData.held_out(context, context.data, prepared, bounded, tokenized)
    if data and settings.score != NONE:
        # Rows that cannot be scored are an error only if the user asked for scores.
        with nullcontext() if settings.is_on else suppress(InputError, RowError):
            scoring = data.scoring(
                context.scorer or _steering_scorer(context), lambda: training_labels(context.data, bounded)
            )
    elif settings.is_on:
        context.reporter.info("  eval.score=auto scores nothing here, since no rows are held out.")
    if settings.by_score and not scoring:
        raise InputError("eval.select_by=score has no score to go by. Name a scorer with eval.score, or remove it.")
    return scoring


def _steering_scorer(context: Context) -> Scorer | None:
    """Return the scorer by which a begun run picks its best step. It must stay, whatever `auto` would pick now."""
    if not (context.config.eval.by_score and context.same_run):
        return None
    metric = context.same_run.record.get("scoring", {}).get("metric")
    return next((each for each in (Exact(), Regex(), Choice()) if str(each) == metric), None)


def training_labels(request: DataRequest, bounded: Bounded) -> KnownLabels:
    """Return the labels of the training data, with those of an earlier run for the same task that it builds on."""
    most = bounded.target
    if most and bounded.train.length:
        # A short run may not train on every label, so more rows are searched than it uses.
        most = max(most, _ROWS_SEARCHED_FOR_LABELS)

    def search() -> dict[str, Any]:
        return asdict(find_labels(rows_of(bounded.train, most), RowFilter(request.data.filter)))

    known = KnownLabels(**request.data_store.memoize(["known labels", VERSION, rows_key(request), most], search))
    parent = Run.as_model(request.model_settings.name)
    inherited = parent.record.get("labels", []) if parent else []
    if known.are_classes and not set(inherited).isdisjoint(known.names):
        return replace(known, names=sorted({*known.names, *inherited}))
    return known


def typed_labels(context: Context) -> list[str]:
    """Return the class labels from the eval.labels setting, as strings without duplicates."""
    return list(dict.fromkeys(as_text(each).strip() for each in context.config.eval.labels or []))


def _are_mostly_among(answers: Sequence[str], known: KnownLabels) -> bool:
    return 2 * sum(map(set(known.names).__contains__, answers)) > len(answers)


class HeldOut:
    """Evaluates a model on the run's held-out rows, if there are any, and records the results."""

    def __init__(self, runtime: ObjectiveRuntime, tokenized: Tokenized, scoring: Scoring | None) -> None:
        self._runtime, self._tokenized, self._scoring = runtime, tokenized, scoring
        rows = tokenized.evaluation
        self.rows = runtime.eval_rows(rows, tokenized.evaluation_key) if rows else None
        self.scorer_identity = scoring.identity if scoring else None
        self.scores_on_the_way = bool(scoring and not scoring.is_default)
        # By step, the evaluations during training that read all the rows.
        self._whole: dict[int, Evaluation] = {}

    def evaluate(self, model: LoadedModel, *, is_on_the_way: bool = False) -> Evaluation:
        """Measure the loss and the score. On the way to the result, scores are taken only if the user asked."""
        scoring = None if (is_on_the_way or model.is_live) and not self.scores_on_the_way else self._scoring
        is_just_trained = self._keep_loss_from_training(model)
        try:
            evaluation = evaluate(model, self.rows, scoring)
        except FtpipeError as error:
            if not (scoring and scoring.is_default):
                raise
            # If the fault is not in the answers, this raises it again.
            evaluation, self._scoring = evaluate(model, self.rows, None), None
            model.spec.reporter.warn(f"The held-out answers are not scored: {first_line(error)}")
        if evaluation.scores and (evaluation.is_new or is_just_trained) and not model.is_live:
            model.spec.reporter.info(f"  held-out score {evaluation.score_as_text} {weights_in_words(model)}")
        return evaluation

    def _keep_loss_from_training(self, model: LoadedModel) -> bool:
        """Cache a checkpoint's loss if this command measured it during training, and return whether it did."""
        if model.is_live or not (self.rows and self._whole and model.checkpoint):
            return False
        if known := self._whole.get(read_state(model.checkpoint).step):
            store_loss(model, self.rows, known)
        return bool(known)

    def evaluate_during_training(self, model: LoadedModel, step: int) -> Evaluation:
        """Evaluate the weights in training, on the part of the held-out rows that train.eval_subset allows."""
        config, rows = self._runtime.context.config, self.rows
        if not (rows and (size := config.train.eval_subset)):
            evaluation = self.evaluate(model)
        else:
            evaluation = self._evaluate_subset(model, rows, size)
        if rows and (config.train.eval_subset or math.inf) >= len(rows.examples):
            self._whole[step] = replace(evaluation, answers=[], scores=[])
        return evaluation

    def _evaluate_subset(self, model: LoadedModel, rows: EvalRows, size: int) -> Evaluation:
        rows = replace(rows, examples=rows.examples.subset(_evenly_spaced(len(rows.examples), size)))
        if scoring := self._scoring if self._runtime.context.config.eval.by_score else None:
            questions = [scoring.questions[at] for at in _evenly_spaced(len(scoring.questions), size)]
            scoring = replace(scoring, questions=questions)
        return evaluate(model, rows, scoring)

    def metrics(self, evaluation: Evaluation) -> dict[str, Any]:
        """Return the held-out metrics to log in metrics.jsonl for a training step."""
        line: dict[str, Any] = {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        if values := evaluation.by_row.get(self._runtime.objective.metrics.primary.name):
            line["eval_folds"] = fold_means(values)
        if evaluation.score is not None:
            line |= {"eval_score": evaluation.score, "eval_scorer": self.scorer_identity}
        return line

    def row_figures(self, evaluation: Evaluation) -> ByRow:
        """Return each held-out row's loss or reward, its score, and that of the most common label."""
        if not self._scoring:
            return evaluation.by_row
        baseline = {"baseline": self._scoring.baseline_scores} if self._scoring.baseline else {}
        return {**evaluation.by_row, "score": evaluation.scores, **baseline}

    def sample_answers(self, model: LoadedModel, evaluation: Evaluation) -> list[dict[str, Any]]:
        """Return the first train.show_answers held-out prompts, each with the model's generated answer."""
        rows, objective = self._tokenized.evaluation, self._runtime.objective
        how_many = min(self._runtime.context.config.train.show_answers, len(rows or ()))
        if self._scoring or not (rows and how_many):
            return [{**each.question.shown(), "answer": each.reply.shown} for each in evaluation.answers[:how_many]]

        def build(_: Work) -> dict[str, Any]:
            prompts, limit = sample_prompts([rows.row(at) for at in range(how_many)], objective)
            prompt_format, answers = model.spec.prompt_format, []
            for prompt, completion in zip(prompts, model.generate(prompts, Sampling(limit)), strict=True):
                answers.append(
                    {**prompt_format.shown(prompt), "answer": prompt_format.decode_answer(completion.tokens)}
                )
            return {"answers": answers}

        # The texts are cached too, so that a cached run loads no tokenizer.
        spec = {"answers": how_many, "limit": sampling_limit(objective)}
        inputs = {"rows": self._tokenized.evaluation_key, "stops": model.spec.prompt_format.stop_token_ids}
        return list(model.spec.store.get_or_build(model.task("answer", spec, inputs), build).result["answers"])

    def record(self, folder: RunWriter, before: Evaluation, after: Evaluation | None = None) -> None:
        """Write the held-out loss and score into run.json. `after` is None until training has ended."""
        scoring = self._scoring
        with folder.changing() as record:
            record["eval_loss"] = {
                "before": before.metrics.get("loss"),
                "after": after.metrics.get("loss") if after else None,
            }
            record.pop("eval_score", None)
            record.pop("scoring", None)
            record.pop("verdict", None)
            if scoring:
                record["scoring"] = describe_scores(scoring, before)
                record["eval_score"] = {"before": before.score, "after": after.score if after else None}
                if after:
                    record["scoring"] = record_scores(scoring, before, after, folder.path, "held-out")
        if self.rows and after:
            folder.update(**self._runtime.objective.metrics.to_record(before.metrics, after.metrics))


def _evenly_spaced(total: int, most: int) -> list[int]:
    """Return at most `most` indices below `total`. They are spread out, since an evaluation file may be sorted."""
    size = min(total, most)
    return [at * total // size for at in range(size)]


def paired_answers(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return run.json's `answers` field: each sample prompt with the base and the tuned model's answers."""
    return [
        {name: old[name] for name in old if name != "answer"} | {"before": old["answer"], "after": new["answer"]}
        for old, new in zip(before, after, strict=True)
    ]
