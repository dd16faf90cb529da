"""Comparing a tuned model with its base model, on held-out or other rows: `ftpipe eval` and `Model.evaluate`."""

import math
import shlex
from collections.abc import Collection, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from ftpipe.config.overrides import key_of, literal
from ftpipe.config.recipe_safety import as_typed
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.rows.column_detection import SPECIAL_KINDS
from ftpipe.data.sources.data_paths import RemainingRows, Source, dataset_items, with_test_split
from ftpipe.images import check_held_out_unchanged
from ftpipe.inference.evaluation import Evaluation, Scoring, evaluate, record_scores
from ftpipe.need_handlers import handlers_of
from ftpipe.objective_runtime import ObjectiveRuntime
from ftpipe.open_model import OpenModel, OpenRun, open_model, open_run, with_extra_models_merged
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter, count
from ftpipe.reports.live_metrics import Monitor
from ftpipe.reports.model_card import Publisher
from ftpipe.runs.context import DataRequest
from ftpipe.runs.migrations import evaluation_id
from ftpipe.runs.run import Run
from ftpipe.scorers.base import Scorer, Scores
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.settings import AUTO, NONE, EvalSettings
from ftpipe.stages.bound import SAMPLE_SEED, bound
from ftpipe.stages.evaluation import EvalData
from ftpipe.stages.export import export_inputs
from ftpipe.stages.prepare import prepare, request_without_idle_settings
from ftpipe.stages.split import earlier_rows, warn_of_unknown_rows
from ftpipe.stages.tokenize import rows_key, seen_among, tokenize, tokenize_task
from ftpipe.training.checkpoints import read_state
from ftpipe.training.objective import Objective, longest_sequence, need_of
from ftpipe.training.objective_needs import ReferenceLogProbs

READS = ("data", "data_cache", "objective", "engine", "eval.score", "eval.regex", "eval.labels", "eval.max_new_tokens")
_OF_THE_SCORER = ("eval.score", "eval.regex", "eval.labels")
# Typing one of these asks for that teacher, whichever the run had.
_OF_THE_TEACHER = {"objective.teacher", "objective.teacher_revision"}
# Here the evaluation data is the only data.
_SYNONYMS = {"data.eval_path": "data.path", "data.eval_split": "data.split"}
_LARGEST_EXPONENT = 700


class Comparison(NamedTuple):
    """The evaluation of a tuned model and its base on the same rows."""

    model: OpenModel
    # As in run.json's `evaluations`.
    result: dict[str, Any]
    # The tuned model's score for each row.
    scores: Scores
    # Identifies the rows and the scorer. Where it is equal, two models can be compared row by row. "" without scores.
    scores_key: str
    # Identifies the rows' tokens and the objective. Where it is equal, two losses or rewards can be compared.
    loss_key: str


def evaluate_named(
    name: str,
    run: Run | None,
    overrides: Sequence[str],
    reporter: Reporter,
    *,
    scorer: Scorer | None = None,
    in_card: bool | None = None,
) -> Comparison:
    """Open the model or run called `name`, and evaluate it against its base model."""
    # A run that the caller has opened before is opened again here, and must still be the same.
    with run.watch.reading() if run else nullcontext():
        lines = _completed_overrides(overrides, run, reporter)
        with open_run(name, lines, READS) if run else open_model(name, lines, READS) as model:
            if run:
                run.watch.check()
            with model.context.model.watch.reading():
                return compare_with_base(model, scorer, in_card=in_card)


def compare_with_base(model: OpenModel, scorer: Scorer | None = None, *, in_card: bool | None = None) -> Comparison:
    """Evaluate the base and the tuned model, and save the result in the run.

    `scorer` overrides eval.score. `in_card` puts the result into the model cards or takes it out. None leaves them.
    """
    settings, objective = model.context.config.eval, model.context.config.objective.build()
    data, rows_format = _other_rows(model) if _names_data(model.typed) else _held_out_rows(model)
    is_from_python, scorer, scoring = bool(scorer), scorer or model.context.scorer, None
    if settings.is_on:
        # The training rows are searched for labels only if the scorer cannot do without.
        searches = scorer and scorer.ranks_labels
        scoring = data.scoring(scorer, model.known_labels if searches else model.recorded_labels)
    if has_loss := _can_measure_objective(model, has_score=bool(scoring)):
        model = replace(model, context=with_extra_models_merged(model.context))

    longest = longest_sequence(objective, data.rows, model.context.max_length)
    with (
        model.loaded(longest, [rows_format, model.prompt_format]) as loaded,
        closing(ObjectiveRuntime(model.context, loaded.at(None))) as runtime,
    ):
        rows = runtime.eval_rows(data.rows, data.key) if has_loss else None
        runtime.free_memory()
        base, tuned = evaluate(runtime.base, rows, scoring), evaluate(loaded, rows, scoring)

    step = read_state(model.checkpoint).step if model.checkpoint else 0
    needs = [each.inputs for each in handlers_of(model.context) if has_loss and each.inputs]
    scored_by: list[Any] = [scoring.scorer.identity if scoring else None, settings.max_new_tokens, settings.labels]
    scored_by += needs
    if scoring and scoring.scorer.imports:
        scored_by.append(scoring.scorer.imports)
    if is_from_python:
        # A function may also read what its digest cannot show, such as a file or a server.
        scored_by.append([base.scores, tuned.scores])
    # Unlike a cache key, this outlasts an upgrade, so that repeating an evaluation replaces it.
    content = [data.request.fingerprints + data.request.eval_fingerprints, data.rows.fingerprint()]
    key = digest_of([content, step, scored_by, model.context.config.objective.name, asdict(objective)])[:8]
    result: dict[str, Any] = {"id": key, "key": key, "data": data.name, "step": step, "rows": len(data.rows)}
    result |= {"scored_rows": 0, "base": _figures(base, objective), "tuned": _figures(tuned, objective)}
    result["overlap"] = data.overlap
    result["metric"] = str(scoring.scorer) if scoring else None
    if model.run:
        result["id"] = evaluation_id(model.run.record, result)
    if scoring:
        model.context.model.watch.check()
        result |= record_scores(scoring, base, tuned, model.run.path if model.run else None, result["id"])
    result["in_card"] = bool(in_card)
    if isinstance(model, OpenRun):
        _store(model, result, in_card)
    return Comparison(model, result, tuned.scores, _scores_key(scoring, settings), _loss_key(model, data, needs))


def _scores_key(scoring: Scoring | None, settings: EvalSettings) -> str:
    if not scoring:
        return ""
    return digest_of([scoring.scorer.identity, settings.max_new_tokens, [each.columns for each in scoring.questions]])


def _loss_key(model: OpenModel, data: EvalData, needs: list[dict[str, Any]]) -> str:
    settings = model.context.config.objective
    objective = settings.build()
    rows = (data.rows.row(at) for at in range(len(data.rows)))
    # Prompts may differ, as by a system prompt, but a loss is on the labelled tokens.
    labels = [digest_of([each.ids[each.loss_mask].tolist() for each in row]) for row in rows]
    base = model.context.model.weights_digest if need_of(objective, ReferenceLogProbs) else None
    source = data.request.eval_fingerprints or data.request.fingerprints
    return digest_of([source, labels, base, needs, objective.metrics.settings_behind("loss", vars(settings))])


def _completed_overrides(overrides: Sequence[str], run: Run | None, reporter: Reporter) -> list[str]:
    """Validate the overrides of `ftpipe eval`, and add a default scorer: the run's own, or else `auto`."""
    typed = set(map(key_of, overrides))
    for key in typed & _SYNONYMS.keys():
        if _SYNONYMS[key] in typed:
            raise InputError(f"{key} and {_SYNONYMS[key]} mean the same here. Keep one of them.")
    lines = [line.replace(key_of(line), _SYNONYMS.get(key_of(line), key_of(line)), 1) for line in overrides]
    typed = set(map(key_of, lines))
    of_the_data = sorted(key for key in typed - {"data.fetch_images"} if key.startswith("data."))
    if of_the_data and not _names_data(typed):
        raise InputError(
            f"{of_the_data[0]} would change the run's own held-out rows. Use it with data.path=OTHER_ROWS."
        )
    if run and run.value("data.eval_rows") == 0 and not _names_data(typed):
        raise InputError(f"{run.name} held no rows out. Name some to evaluate on with data.path=.")
    own = {f"eval.{name}": value for name, value in (run.settings.get("eval", {}) if run else {}).items() if value}
    own.pop("eval.select_by", None)
    if typed.intersection(_OF_THE_SCORER):
        own = {}
    elif names_a_function(own.get("eval.score")):
        reporter.info(f"A run's folder cannot name code. To score as this run did, add --score {own['eval.score']}.")
        own = {"eval.score": AUTO}
    elif own.get("eval.score", NONE) == NONE:
        own = {"eval.score": AUTO}
    # The run's data.eval_rows was for its own data.
    fresh = ["data.eval_rows=null"] if _names_data(typed) else []
    return [*fresh, *(f"{key}={literal(value)}" for key, value in own.items()), *lines]


def _can_measure_objective(model: OpenModel, *, has_score: bool) -> bool:
    """Return whether the training loss or reward can be computed for this evaluation."""
    # A saved run may not name code, so its reward functions must be given again on the command line.
    # Omitting them is an error unless there is an answer score to report instead.
    for handler in handlers_of(model.context):
        if model.run and (key := handler.missing_code()):
            typed = as_typed(key, model.run.value(key))
            advice = f"A run's folder cannot name code. To measure this run's reward, add {typed}"
            if not has_score:
                raise InputError(advice)
            model.context.reporter.info(advice)
            return False
        handler.check_for_eval()
        if model.run and not _OF_THE_TEACHER.intersection(model.typed):
            handler.check_same_as(model.run)
        if model.run and handler.differs_from(model.run):
            model.context.reporter.warn(
                f"{model.name} was not trained with {next(iter(handler.inputs))} named here, so these figures cannot "
                "be compared with its own."
            )
    return True


def _figures(evaluation: Evaluation, objective: Objective) -> dict[str, Any]:
    exponent = evaluation.metrics.get(objective.metrics.perplexity)
    perplexity = None if exponent is None else math.exp(min(exponent, _LARGEST_EXPONENT))
    return {**evaluation.metrics, "perplexity": perplexity, "score": evaluation.score}


def _store(model: OpenRun, result: dict[str, Any], in_card: bool | None) -> None:
    """Save an evaluation result in run.json and the HTML report, and rewrite the model cards if that was asked for."""
    with model.run.changing() as record:
        earlier = record.get("evaluations", [])
        if in_card is None:
            result["in_card"] = any(each["id"] == result["id"] and each["in_card"] for each in earlier)
        record["evaluations"] = [*(each for each in earlier if each["id"] != result["id"]), result]
    if in_card is not None and model.run.export_folder == model.run.path:
        delivered = [name for name, each in model.run.record.get("exports", {}).items() if each.get("path")]
        trained = export_inputs(model.context, model.prompt_format, model.run, model.checkpoint, None)
        Publisher(model.context, result["step"], model.run, model.run, trained).write_cards(delivered)
    Monitor(model.context, model.run).close()


def _names_data(typed: Collection[str]) -> bool:
    return "data" in typed or "data.path" in typed


def _held_out_rows(model: OpenModel) -> tuple[EvalData, PromptFormat]:
    """Return the rows that the run held out, and the format that they were tokenized in."""
    request = _request_for_held_out_rows(model)
    prepared = prepare(request)
    bounded = bound(request, prepared)
    tokenized = tokenize(request, prepared, bounded)
    if not (held_out := EvalData.held_out(model.context, request, prepared, bounded, tokenized)):
        problem = "was trained on all of its evaluation rows" if tokenized.overlap else "held no rows out"
        raise InputError(f"{model.name} {problem}. Name some to evaluate on with data.path=.")
    if model.run:
        check_held_out_unchanged(model.run.record, tokenized.entry.result)
    return replace(held_out, prompt_format=model.prompt_format), tokenized.prompt_format


def _other_rows(model: OpenModel) -> tuple[EvalData, PromptFormat]:
    """Return the rows that data.path names, without those that were trained on, and the format of their tokens."""
    request = _request_for_other_rows(model)
    prepared = prepare(request)
    if prepared.needs_template:
        request = replace(request, data=replace(request.data, control_tokens=model.prompt_format.control_tokens))
    bounded = bound(request, prepared)
    tokenized = tokenize(request, prepared, bounded)
    rows, feed, name = tokenized.train, bounded.train, ", ".join(map(_name_of, request.data.path or []))
    is_part = bool(bounded.target and bounded.target < (bounded.train.length or math.inf))
    is_start = is_part and request.seed is None
    if is_part:
        name = f"{'the start' if is_start else 'a sample'} of {name}"
    trained = earlier_rows(request)
    warn_of_unknown_rows(trained.unknown, request.reporter)
    seen = seen_among(rows, trained)
    # Naming the training split is how a user asks for the score on rows that were trained on.
    is_meant = "data.split" in model.typed and (request.data.split or "").partition("[")[0] == "train"
    left_out = [] if is_meant else seen
    key = digest_of([rows_key(request), len(rows), left_out])
    if left_out:
        rows, feed = rows.without(left_out), RemainingRows(feed, left_out)
        if not rows:
            raise InputError(
                f"{model.name}, or a run before it, was trained on every row of {name} or on a twin of it, so none is "
                "held out. Name other rows or, to score training rows on purpose, add data.split=train."
            )
        read = count(tokenized.counts["read"], "row")
        request.reporter.warn(f"{len(seen):,} of {read} overlap the training rows, and are left out of the figures.")
    elif seen:
        name = f"{name}, with {count(len(seen), 'row')} that it was trained on"
    data = EvalData(model.context, request, prepared, model.prompt_format, feed, rows, key, is_start, name, len(seen))
    return data, tokenized.prompt_format


def _name_of(item: Any) -> str:
    return f"{item['path']} ({item['split']})" if item.get("split") else str(item["path"])


def _request_for_held_out_rows(model: OpenModel) -> DataRequest:
    # Tokenizing needs one training row, to learn the special tokens from.
    request = replace(model.context.data, max_rows=1, length_settings=None, scored_run=model.run, is_for_training=False)
    if not model.run:
        return request
    record = model.run.record
    if (held_out := record["data"]["evaluation"]) and (held_out["truncated"] or "too_long" in held_out["dropped"]):
        request = replace(request, keeps_long_rows=True)
    if changed := _changed_source(request.sources, record["data_fingerprint"]):
        raise InputError(
            f"{changed} has changed since the run, so its held-out rows are no longer known. "
            "Name rows to evaluate on with data.path=."
        )
    if changed := _changed_source(request.eval_sources, record["eval_data_fingerprint"]):
        raise InputError(
            f"{changed} has changed since the run, so it no longer has the run's held-out rows. Restore it or, to "
            f"evaluate on it as it is now, add {shlex.quote(f'data.path={literal(changed)}')}"
        )
    # If the base's tokenizer and template are sure to be those that training had, their tokens are cached.
    trained = record["stages"].get("tokenize")
    is_unchanged = trained and trained["key"] == tokenize_task(replace(model.context.data, resumed_run=model.run)).key
    return request if is_unchanged else _with_runs_tokenizer(request, model.run)


def _changed_source(sources: Sequence[Source], recorded: Sequence[str]) -> str | None:
    """Return the name of the first source whose fingerprint is not the one that a run recorded, if any."""
    for source, then in zip(sources, recorded, strict=False):
        if all(replace(source, row_kind=kind).fingerprint != then for kind in (None, *SPECIAL_KINDS)):
            return source.name
    return None


def _request_for_other_rows(model: OpenModel) -> DataRequest:
    """Return the settings for loading data.path as evaluation data, in the model's prompt format."""
    data = model.context.config.data
    if data.eval_rows == 0 or (data.streaming and data.eval_rows is None):
        raise InputError("Say how many rows to evaluate on, with data.eval_rows=100 or so.")
    if isinstance(data.eval_rows, float):
        raise InputError(f"data.eval_rows={data.eval_rows} is a share. Here it takes a number of rows.")
    max_rows, seed = data.eval_rows, SAMPLE_SEED if data.eval_shuffle else None
    kept = {
        key: value
        for key, value in model.prompt_format.row_settings.items()
        if not any(each.startswith(key) for each in model.typed)
    }
    own = {key.removeprefix("data."): value for key, value in kept.items()}
    data = replace(data, eval_rows=0, eval_path=None, eval_split=None, eval_shuffle=False, test_rows="train", **own)
    # As for held-out rows, only answers count.
    data = replace(data, train_on="answers") if data.train_on == "all" else data
    if "data.overflow" not in model.typed:
        # The run's choice to lose long rows was for training.
        data = replace(data, overflow=None if "data.max_length" in model.typed else "stop")
    items = dataset_items(data.path, {})
    if "data.split" not in model.typed:
        items = [with_test_split(item, data, model.context.store) for item in items]
    request = replace(model.context.data, data=replace(data, path=[*items]), max_rows=max_rows, seed=seed)
    request = replace(request, length_settings=None, scored_run=model.run, is_for_training=False)
    request = replace(request, keeps_long_rows="data.max_length" not in model.typed)
    request = request_without_idle_settings(request, dict.fromkeys(kept, f"in the run {model.name}"))
    return _with_runs_tokenizer(request, model.run) if model.run else request


def _with_runs_tokenizer(request: DataRequest, run: Run) -> DataRequest:
    files = request.model.with_tokenizer(run.tokenizer_folder)
    if request.processor and not files.other_processor:
        # The images' tokens then come from the base's processor.
        files = replace(files, tokenizer_digest=digest_of([files.tokenizer_digest, request.processor.digest]))
    return replace(request, model_settings=replace(request.model_settings, chat_template=None), model_files=files)
