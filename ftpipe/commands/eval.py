"""Base and tuned model side by side on held-out rows, for `ftpipe eval`."""

import math
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from ftpipe.commands.labels import labels_of
from ftpipe.commands.reopen import Reopened, key_of, with_teacher_merged
from ftpipe.commands.usable import Usable
from ftpipe.config.overrides import literal
from ftpipe.config.recipe_limits import as_typed
from ftpipe.data.rows.detection import SPECIAL_KINDS
from ftpipe.inference.evaluation import EvalRows, Scoring, evaluate, record_scores
from ftpipe.inference.policy import ObjectiveRuntime
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.reports.model_card import Publisher
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.context import DataRequest
from ftpipe.runs.run import Run
from ftpipe.scorers.base import Scorer, Scores
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.settings import AUTO, NONE
from ftpipe.stages.bound import SAMPLE_SEED, bound
from ftpipe.stages.inherited import request_without_idle_settings
from ftpipe.stages.preflight import check_objective
from ftpipe.stages.prepare import prepare
from ftpipe.stages.scoring import RowsToScore
from ftpipe.stages.tokenize import rows_key, tokenize, tokenize_task
from ftpipe.training.batches import TokenRows
from ftpipe.training.checkpoints import read_state
from ftpipe.training.needs import Rewards
from ftpipe.training.objective import longest_sequence, need_of

OPEN = ("data", "data_cache", "objective", "engine", "eval.score", "eval.regex", "eval.labels", "eval.max_new_tokens")
_OF_THE_SCORER = ("eval.score", "eval.regex", "eval.labels")
# Here the evaluation data is the only data.
_SYNONYMS = {"data.eval_path": "data.path", "data.eval_split": "data.split"}
_LARGEST_EXPONENT = 700
_ALWAYS_KEYED = "name", "loss", "beta", "gamma", "sft_weight"


class Comparison(NamedTuple):
    result: dict[str, Any]
    # The tuned model's, row by row, and what identifies those rows and their scorer.
    scores: Scores
    yardstick: str


def eval_overrides(overrides: Sequence[str], run: Run | None, reporter: Reporter) -> list[str]:
    """Complete what the user typed. Unless it names a scorer, the run's own is taken, or else `auto`."""
    typed = set(map(key_of, overrides))
    for key in typed & _SYNONYMS.keys():
        if _SYNONYMS[key] in typed:
            raise InputError(f"{key} and {_SYNONYMS[key]} mean the same here. Keep one of them.")
    lines = [line.replace(key_of(line), _SYNONYMS.get(key_of(line), key_of(line)), 1) for line in overrides]
    typed = set(map(key_of, lines))
    if not _names_data(typed) and (
        idle := sorted(key for key in typed - {"data.fetch_images"} if key.startswith("data."))
    ):
        raise InputError(f"{idle[0]} would change the run's own held-out rows. Use it with data.path=OTHER_ROWS.")
    own = {f"eval.{name}": value for name, value in (run.settings.get("eval", {}) if run else {}).items() if value}
    own.pop("eval.select_by", None)
    if typed.intersection(_OF_THE_SCORER):
        own = {}
    elif names_a_function(own.get("eval.score")):
        reporter.info(f"A run's folder cannot name code. To score as this run did, add --score {own['eval.score']}.")
        own = {"eval.score": AUTO}
    elif own.get("eval.score", NONE) == NONE:
        own = {"eval.score": AUTO}
    # The run's own count belongs to its own data.
    fresh = ["data.eval_rows=null"] if _names_data(typed) else []
    return [*fresh, *(f"{key}={literal(value)}" for key, value in own.items()), *lines]


def compare_with_base(
    model: Usable, typed: Collection[str], scorer: Scorer | None = None, *, in_card: bool = False
) -> Comparison:
    """Evaluate the base and the tuned model, and store the result in the run. `scorer` replaces eval.score."""
    run, settings = model if isinstance(model, Reopened) else None, model.context.config.eval
    rows, to_score, name, has_images = _rows(model, typed)
    scorer, scoring = scorer or model.context.scorer, None
    if settings.is_on:
        recorded = run.saved.record.get("labels", []) if run else []
        scoring = to_score.scoring(scorer, lambda: labels_of(model) if scorer and scorer.ranks_labels else recorded)
    sides, scored = {}, {}
    model, is_measurable = _ready_for_its_objective(model, has_score=bool(scoring))
    own = model.context.config.objective.build()
    longest = longest_sequence(own, rows, model.context.max_length)
    with (
        model.loaded(longest, has_images=has_images or model.tokens.has_images) as tuned,
        closing(ObjectiveRuntime(model.context, tuned.at(None))) as runtime,
    ):
        examples = EvalRows(runtime.example_set(rows), to_score.key, runtime) if is_measurable else None
        runtime.free_offline_teacher()
        for side, weights in (("base", runtime.base), ("tuned", tuned)):
            scored[side] = found = evaluate(weights, examples, scoring)
            exponent = found.metrics.get(own.metrics.perplexity)
            perplexity = None if exponent is None else math.exp(min(exponent, _LARGEST_EXPONENT))
            sides[side] = {**found.metrics, "perplexity": perplexity, "score": found.score}
    step, objective = read_state(model.checkpoint).step if model.checkpoint else 0, model.context.config.objective
    how = [scoring.scorer.identity if scoring else "None", settings.max_new_tokens, _keyed(objective)]
    identity = digest_of([to_score.key, step, *how, *[settings.labels] * bool(settings.labels)])[:8]
    result = {"id": identity, "data": name, "step": step, "rows": len(rows), "scored_rows": 0, **sides, "metric": None}
    if scoring:
        result |= record_scores(scoring, scored["base"], scored["tuned"], run.folder.path if run else None, identity)
    if run:
        _store(run, result | {"in_card": in_card})
    return Comparison(result | {"in_card": in_card}, scored["tuned"].scores if scoring else [], _yardstick(scoring))


def _ready_for_its_objective(model: Usable, *, has_score: bool) -> tuple[Usable, bool]:
    """Return the model with any teacher on disk, and whether the objective's own figures can be measured."""
    context = model.context
    if (
        need_of(context.config.objective.build(), Rewards)
        and not context.config.objective.rewards
        and isinstance(model, Reopened)
    ):
        typed = as_typed("objective.rewards", model.saved.value("objective.rewards"))
        advice = f"A run's folder cannot name code. To measure this run's reward, add {typed}"
        if not has_score:
            raise InputError(advice)
        context.reporter.info(advice)
        return model, False
    try:
        check_objective(context)
    except InputError as error:
        if not context.config.objective.teacher:
            raise
        raise InputError(f"{error}\nTo evaluate without the teacher, add objective=sft.") from None
    return replace(model, context=with_teacher_merged(context)), True


def _keyed(objective: ObjectiveSettings) -> dict[str, Any]:
    """Leave out later settings at their defaults, so that an evaluation keeps its id from release to release."""
    defaults = asdict(ObjectiveSettings())
    return {
        name: value for name, value in asdict(objective).items() if name in _ALWAYS_KEYED or value != defaults[name]
    }


def _yardstick(scoring: Scoring | None) -> str:
    return digest_of(scoring and [scoring.scorer.identity, [each.columns for each in scoring.questions]])


def _store(run: Reopened, result: dict[str, Any]) -> None:
    with run.folder.changing() as record:
        earlier = record.get("evaluations", [])
        record["evaluations"] = [*(each for each in earlier if each["id"] != result["id"]), result]
    in_card = result["in_card"] or any(each["id"] == result["id"] and each.get("in_card", True) for each in earlier)
    if in_card and run.saved.export_folder == run.folder.path:
        delivered = [name for name, each in run.folder.record.get("exports", {}).items() if each.get("path")]
        Publisher(run.context, result["step"], run.folder, run.folder).write_cards(delivered)
    Monitor(run.context, run.folder).close()


def _names_data(typed: Collection[str]) -> bool:
    return "data" in typed or "data.path" in typed


def _rows(model: Usable, typed: Collection[str]) -> tuple[TokenRows, RowsToScore, str, bool]:
    """Run the data stages, for no training row beyond the one that they insist on."""
    request, on_other_data = _data_request(model, typed), _names_data(typed)
    sources = request.sources
    is_changed = isinstance(model, Reopened) and not any(
        [replace(each, row_kind=kind).fingerprint for each in sources] == model.folder.record["data_fingerprint"]
        for kind in (None, *SPECIAL_KINDS)
    )
    if is_changed and not on_other_data:
        raise InputError(
            f"{sources[0].name} has changed since the run, so its held-out rows are no longer known. "
            "Name rows to evaluate on with data.path=."
        )
    prepared = prepare(request)
    tokenized = tokenize(request, prepared, bounded := bound(request, prepared))
    has_images = tokenized.tokens.has_images
    if on_other_data:
        rows, name, size = tokenized.train, ", ".join(source.name for source in sources), bounded.train.length
        is_part, is_sample = bool(bounded.target and bounded.target < (size or math.inf)), request.seed is not None
        if is_part:
            name = f"{'a sample' if is_sample else 'the start'} of {name}"
        key, are_the_first = digest_of([rows_key(request), len(rows)]), is_part and not is_sample
        return (
            rows,
            RowsToScore(model.context, request, prepared, model.tokens, bounded.train, len(rows), key, are_the_first),
            name,
            has_images,
        )
    if tokenized.evaluation is None or bounded.evaluation is None:
        raise InputError(f"{model.name} held no rows out. Name some to evaluate on with data.path=.")
    earlier = model.folder.record.get("rows_with_images", {}) if isinstance(model, Reopened) else {}
    if "evaluation" in earlier and earlier["evaluation"] != tokenized.contents.get("evaluation"):
        raise InputError(
            "A held-out image has changed since the run. Restore it, or name rows to evaluate on with data.path=."
        )
    parts = bounded.evaluation, len(tokenized.evaluation), tokenized.evaluation_key, bounded.takes_the_first
    return (
        tokenized.evaluation,
        RowsToScore(model.context, request, prepared, model.tokens, *parts),
        "the held-out rows",
        has_images,
    )


def _data_request(model: Usable, typed: Collection[str]) -> DataRequest:
    request, on_other_data = replace(model.context.data, max_rows=1, length_settings=None), _names_data(typed)
    data = request.data
    kept: dict[str, Any] = {}
    if on_other_data:
        # Read as training data would be, with nothing set aside.
        if data.eval_rows == 0 or (data.streaming and data.eval_rows is None):
            raise InputError("Say how many rows to evaluate on, with data.eval_rows=100 or so.")
        if isinstance(data.eval_rows, float):
            raise InputError(f"data.eval_rows={data.eval_rows} is a share. Here it takes a number of rows.")
        request = replace(request, max_rows=data.eval_rows, seed=SAMPLE_SEED if data.eval_shuffle else None)
        kept = {
            key: value for key, value in model.tokens.row_settings.items() if not any(t.startswith(key) for t in typed)
        }
        own = {key.removeprefix("data."): value for key, value in kept.items()}
        data = replace(data, eval_rows=0, eval_path=None, eval_split=None, eval_shuffle=False, **own)
        # As for held-out rows, only answers count.
        data = replace(data, train_on="answers") if data.train_on == "all" else data
    origins = dict.fromkeys(kept, f"in the run {model.name}")
    request = request_without_idle_settings(replace(request, data=data), origins)
    return _with_its_tokenizer(request, model, on_other_data) if isinstance(model, Reopened) else request


def _with_its_tokenizer(request: DataRequest, run: Reopened, on_other_data: bool) -> DataRequest:
    """Use the run's own tokenizer and template, unless the base's are sure to be the same, and so are cached."""
    trained = run.saved.record["stages"].get("tokenize")
    if not on_other_data and trained and trained["key"] == tokenize_task(run.context.data).key:
        return request
    files = request.model.with_tokenizer(run.tokens.tokenizer_folder)
    return replace(request, model_settings=replace(request.model_settings, chat_template=None), model_files=files)
