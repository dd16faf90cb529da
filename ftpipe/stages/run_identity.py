"""Decides whether a command repeats an existing run, and derives its run folder and training cache key.

A command repeats a run if the inputs (data, tokenizer, model, code) and all explicit settings match. Defaults may have
changed since, as after an upgrade. The run then keeps its saved values and its cache key, so that its checkpoints are
found. The comparison uses run.json's `identity` field, which depends on no software version.
"""

import glob
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ftpipe.images import edited_splits, image_fingerprints
from ftpipe.models.experts import may_have_experts
from ftpipe.models.layers import may_have_delta_net
from ftpipe.need_handlers import handlers_of
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.cache_store import KEY, Task
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.progress import Reporter
from ftpipe.pipeline.setting_declarations import keyed_values, settings_of, shown, spec_of, value_of, with_values
from ftpipe.runs import migrations
from ftpipe.runs.context import Context
from ftpipe.runs.lineage import Continuation
from ftpipe.runs.record import Identity
from ftpipe.runs.run import FORMAT, Run
from ftpipe.runs.settings import Config
from ftpipe.scorers.function import names_a_function
from ftpipe.stages.tokenize import evaluation_key, recorded_tokens, rows_key, tokenizer_inputs
from ftpipe.training.checkpoints import TrainingState
from ftpipe.training.default_rules import open_settings

Values = dict[str, Any]

VERSION = 1
# These only name inputs. They may differ, since the inputs' content is compared.
_MODEL_NAMES = ("model.name", "model.revision", "model.chat_template")


def as_same_run(context: Context) -> Context:
    """If this command repeats an existing run, return a context that reuses that run and its saved settings."""
    context = _with_parents_values(context)
    if not (runs := list(_begun_runs(context))):
        return context
    # A missing file is reported before anything is downloaded.
    _ = context.data.sources, context.data.eval_sources
    current, left_open = _training_settings(context), open_keys(context)
    identities = [(run, *_saved_settings(run, context, current)) for run in runs]
    # A run that this very command began comes before one that happens to have the same values.
    for run, saved, given in sorted(identities, key=lambda each: len(each[2] - context.given)):
        # A rule's choice is a default only for a command that leaves it to the rule too. So typing the length that was
        # chosen does not mean a run that stops early.
        fixed = given | context.given | (run.record.get("chosen", {}).keys() - left_open)
        changed = _changed_defaults(context, current, saved, fixed)
        if changed is None or given & left_open or not _may_keep_its_device(context, run):
            continue
        # Where the precision is `auto`, the context takes it from the run.
        config = with_values(context.config, {key: changed[key] for key in changed.keys() - {"device.precision"}})
        same = replace(context, config=config, given=context.given & given, same_run=run)
        if not _has_same_inputs(same, run):
            continue
        # The open settings are compared once the rules have chosen them.
        kept = {key: (value, current[key]) for key, value in changed.items() if key in current.keys() - left_open}
        # A run always keeps its held-out rows, and says so itself if their twins are trained on.
        kept.pop("data.hold_out_by", None)
        warn_of_kept_defaults(context.reporter, run, kept)
        return same
    return context


def open_keys(context: Context) -> set[str]:
    """Return the keys of the settings that the command leaves to a rule."""
    return {f"train.{name}" for name in open_settings(context.config.train, context.given)}


def warn_of_kept_defaults(reporter: Reporter, run: Run, kept: dict[str, tuple[Any, Any]]) -> None:
    """Name the defaults that have changed since a run was begun. `kept` has the run's value and today's, by key."""
    if listed := ", ".join(f"{key}={shown(own)} (now {shown(now)})" for key, (own, now) in kept.items()):
        reporter.warn(
            f"{run.path} was begun under other defaults, and keeps them: {listed}. "
            "For a new run with today's defaults, choose another output=DIR."
        )


def train_task(context: Context) -> Task:
    """Return training's cache key and what went into it. An existing run keeps its original key."""
    config = context.config
    spec, inputs = _key_parts(context)
    inputs = {"the training rows": rows_key(context.data), **inputs}
    if config.train.is_steered_by_evaluation:
        spec["train.eval_every"], inputs["the evaluation rows"] = config.train.eval_every, evaluation_key(context.data)
        if config.eval.by_score:
            spec |= {f"eval.{name}": value for name, value in asdict(config.eval).items() if value and name != "score"}
    run = confirmed_run(context)
    return Task("train", VERSION, spec, inputs, pinned_key=run.record["train_key"] if run else None)


def folder_for(context: Context) -> Path:
    """Return the run folder. If rows have images, the hash in the folder's name is final only after tokenizing."""
    if run := confirmed_run(context):
        return run.path
    output = user_path(context.config.output or "runs")
    return output / f"{context.name}-{train_task(context).key[:8]}" if context.has_keyed_folder else output


def confirmed_run(context: Context) -> Run | None:
    """Return the existing run that this command repeats, or None if there is none or its tokens have changed."""
    if (run := context.same_run) is None:
        return None
    record, tokenized = run.record, recorded_tokens(context.data)
    if edited_splits(record, tokenized).intersection(_trained_on(context)):
        return None
    if tokenized and not migrations.has_same_tokens(record, tokenized, _token_fingerprints(context, tokenized)):
        return None
    return run


def identity_of(context: Context) -> Identity:
    """Return run.json's `identity` field: the settings and digests by which a later command recognizes this run."""
    run = confirmed_run(context)
    earlier_tokens = migrations.token_fingerprints(run.record) if run else {}
    settings = _training_settings(context)
    return Identity(
        settings=settings,
        given=sorted(context.given & settings.keys()),
        inputs=_inputs(context),
        tokens=_token_fingerprints(context, recorded_tokens(context.data)) or earlier_tokens,
    )


def _resolved_config(context: Context) -> Config:
    """Return the config with the values that depend on the device and model, such as precision, filled in."""
    device, method = context.device, context.config.method
    resolved: Values = {"device.kind": device.kind, "device.precision": device.precision}
    resolved["data.overflow"] = context.config.data.effective_overflow
    resolved["method.legacy_experts"] = method.legacy_experts and may_have_experts(context.model.config)
    resolved["method.legacy_targets"] = method.legacy_targets or not may_have_delta_net(context.model.config)
    return with_values(context.config, resolved)


def _training_settings(context: Context) -> Values:
    """Return the resolved value of each setting that affects the trained weights, except paths to user code."""
    config, declared = context.config, settings_of(Config)
    further = [*_MODEL_NAMES] if context.data.eval_sources else [*_MODEL_NAMES, "data.eval_rows"]
    if config.train.is_steered_by_evaluation:
        further += ["train.eval_every", "data.eval_rows", "data.eval_shuffle", "eval.select_by"]
        if config.eval.by_score:
            further += [key for key in declared if key.startswith("eval.")]
    return {
        key: value
        for key, value in keyed_values(_resolved_config(context)).items()
        if (declared[key].shapes_training or key in further)
        and key != "objective.rewards"
        and not (key == "eval.score" and names_a_function(value))
    }


def _key_parts(context: Context) -> tuple[Values, Values]:
    """Return the settings and the input digests that make up training's cache key, apart from the data."""
    config, spec = context.config, spec_of(_resolved_config(context), "train")
    inputs: Values = {"the model": context.model.weights_digest}
    for handler in handlers_of(context):
        handler.add_to_key(spec, inputs, is_evaluation=False)
    if config.train.is_steered_by_evaluation and config.eval.by_score:
        inputs["the scorer"] = context.scorer.identity if context.scorer else config.eval.score
        if context.scorer and context.scorer.imports:
            inputs["what the scorer imports"] = context.scorer.imports
    if origin := Continuation.of(config):
        inputs["the run that it continues"] = origin.digest
    return spec, inputs


def held_out_id(context: Context) -> str:
    """Return a content digest of the tokenized held-out rows. Unlike a cache key, it survives an ftpipe upgrade."""
    rows = recorded_tokens(context.data).get("evaluation", {})
    data = context.data.eval_fingerprints or context.data.fingerprints
    return digest_of([data, rows.get("fingerprint"), *rows.get("seen", [])])[:32]


def keep_current_figures(context: Context, state: TrainingState, scorer: str | None) -> None:
    """Drop a checkpoint's logged evaluation metrics that were measured on other rows or with another scorer."""
    rows = held_out_id(context)
    if state.evaluation_key not in (None, rows):
        images = image_fingerprints(recorded_tokens(context.data)).get("evaluation")
        is_size_given = "data.eval_rows" in context.given
        if _command_inputs(context).had_evaluation_key(state.evaluation_key, images, is_size_given=is_size_given):
            state.evaluation_key = rows
    state.for_evaluation(rows, scorer)


def _begun_runs(context: Context) -> Iterator[Run]:
    """Yield the existing runs that this command might be repeating, newest first."""
    output = user_path(context.config.output or "runs")
    folders = output.glob(f"{glob.escape(context.name)}-{'[0-9a-f]' * 8}") if context.has_keyed_folder else [output]
    runs = [run for run in map(Run, folders) if run.record.keys() & {"planned_steps", "training"}]
    for run in sorted(runs, key=lambda run: -run.path.stat().st_mtime):
        if run.record.get("format") == FORMAT and KEY.fullmatch(run.record["train_key"]):
            yield run


def _saved_settings(run: Run, context: Context, current: Values) -> tuple[Values, frozenset[str]]:
    """Return a run's saved training settings, and the keys of those that its user set explicitly."""
    saved = migrations.saved_settings(run.record, lambda: run.values, current, context.model)
    # If its config.yaml is lost or edited, only its inputs can tell.
    return saved or (migrations.assumed_settings(current, context.model), context.given)


def _changed_defaults(context: Context, current: Values, saved: Values, given: frozenset[str]) -> Values | None:
    """Return a stored run's values for defaults that have since changed, or None if anything else differs."""
    declared = settings_of(Config)
    later = {key: declared[key].earlier_value for key in current if declared[key].shapes_training}
    changed = {}
    for key, value in (later | saved).items():
        # Digests are compared since 1.0 (a fraction) must differ from 1 (a count).
        if key not in declared or digest_of(value) == digest_of(current.get(key, value_of(context.config, key))):
            continue
        if key in _MODEL_NAMES and key in given:
            continue
        # `_may_keep_its_device` judges the precision, since a typed `auto` leaves the choice to ftpipe too.
        is_given = key in given and key != "device.precision"
        # The folder may come from someone else, so it is trusted no more than a recipe.
        if is_given or not declared[key].rules.allows_in_recipes(value):
            return None
        changed[key] = value
    return changed


def _may_keep_its_device(context: Context, run: Run) -> bool:
    """Return whether a stored run can resume on the current device in its original precision."""
    device, record = context.device, run.record
    if record["precision"] == device.precision:
        return record["device"] == device.kind
    # Only a precision that `auto` picked is a default. One that either command typed is not.
    if context.config.device.precision != "auto" or run.shown_settings.get("device", {}).get("precision") != "auto":
        return False
    # `auto` picks bf16 wherever it is supported. And a run that has failed may have overflowed in fp16.
    has_failed = record["status"] == "failed" and "training" not in record
    return record["device"] == device.kind and record["precision"] != "bf16" and not has_failed


def _has_same_inputs(context: Context, run: Run) -> bool:
    record = run.record
    # These come first, so that no user code is loaded for a run that is plainly another.
    if record["data_fingerprint"] != context.data.fingerprints:
        return False
    if record["model"]["digest"] != context.model.weights_digest:
        return False
    return _command_inputs(context).are_those_of(record, run.shown_settings)


def _inputs(context: Context) -> Values:
    """Return the digests of the run's data, tokenizer, chat template, model and user code."""
    data = context.data
    inputs = {"the data": data.fingerprints, **tokenizer_inputs(data)}
    inputs["holds rows out"] = not data.eval_sources and context.config.data.eval_rows != 0
    if context.config.train.is_steered_by_evaluation:
        inputs["the evaluation data"] = data.eval_fingerprints
    return inputs | _key_parts(context)[1]


def _command_inputs(context: Context) -> migrations.CommandInputs:
    config, data = _resolved_config(context), context.data
    shards = data.data_store.root / "shards"
    return migrations.CommandInputs(config, _inputs(context), data.eval_fingerprints, context.model, shards)


def _trained_on(context: Context) -> tuple[str, ...]:
    """Return the splits that affect the weights: "train", plus "evaluation" if, say, early stopping uses it."""
    return ("train", "evaluation") if context.config.train.is_steered_by_evaluation else ("train",)


def _token_fingerprints(context: Context, tokenized: Values) -> dict[str, str]:
    return {name: tokenized[name]["fingerprint"] for name in _trained_on(context) if name in tokenized}


def _with_parents_values(context: Context) -> Context:
    """When continuing an earlier run, keep that run's values for training defaults that have since changed."""
    if not (origin := Continuation.of(context.config)):
        return context
    _, parents_given = _saved_settings(origin.run, context, _training_settings(context))
    declared, given = settings_of(Config), context.given | parents_given
    values = {
        key: value
        for key, value in origin.changed_settings(context.config).items()
        if key not in given and declared[key].rules.allows_in_recipes(value)
    }
    held_out = origin.run.value("data.eval_rows")
    if "data.eval_rows" not in given and held_out != context.config.data.eval_rows:
        values["data.eval_rows"] = held_out
    return replace(context, config=with_values(context.config, values)) if values else context
