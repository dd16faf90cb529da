"""Checks that span several settings, and the defaults that depend on other settings."""

import codecs
import sys
from dataclasses import replace
from datetime import date
from typing import Any

from ftpipe.backends.compatibility import check_supported
from ftpipe.config.schema import SETTINGS
from ftpipe.data.rows.records import RowFilter
from ftpipe.data.rows.row_types import LABELLED, PROMPT
from ftpipe.data.settings import COLUMN_ROLES, LINUX, SOURCE_KEYS, DataSettings, is_whole_row
from ftpipe.exporters.settings import default_format
from ftpipe.need_handlers import check_need_settings
from ftpipe.objectives.settings import SAMPLED_ANSWERS
from ftpipe.pipeline.cache_store import default_cache
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.setting_declarations import Condition, value_of
from ftpipe.pipeline.unused_settings import enforce_facts, refusal
from ftpipe.pipeline.user_patterns import UserPattern
from ftpipe.runs.settings import EXPECTED_RESULT, Config
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.settings import AUTO, SCORE_NAMES, EvalSettings
from ftpipe.training.default_rules import open_settings
from ftpipe.training.objective import sampling_limit
from ftpipe.training.settings import STEERING, WARMUP_RATIO, TrainSettings


def validated(config: Config) -> Config:
    """Fill in the defaults that depend on other settings, and refuse settings that contradict each other."""
    config = validated_for_inference(_with_training_defaults(config), needs_answers=True)
    _check_train(config.train)
    if config.data.streaming and config.train.max_steps is None:
        raise InputError("data.streaming needs train.max_steps, since a stream's length is unknown. Add it.")
    return config


def validated_for_inference(config: Config, *, needs_answers: bool) -> Config:
    """Fill in derived defaults and validate the config, skipping whatever only training needs."""
    # Without `needs_answers`, data.columns may name a prompt column and no answer column.
    config = _with_derived_defaults(config)
    if not config.model.name:
        raise InputError("model.name is empty. Give a Hub id or a folder.")
    check_supported(config.device.kind, config.device, config.engine, config.method, config.train)
    _check_shares(config)
    _check_eval(config.eval)
    _check_effects(config)
    check_need_settings(config)
    row_kind = config.objective.build().row_kind
    _check_data(config.data, row_kind, needs_answers and row_kind != PROMPT)
    return config


def _check_effects(config: Config) -> None:
    """Raise if a setting in the fully resolved config would have no effect."""
    expect = config.expect
    facts = {
        EXPECTED_RESULT: {expect.eval_loss, expect.train_loss, expect.eval_reward} != {None},
        SAMPLED_ANSWERS: sampling_limit(config.objective.build()) > 0,
        LINUX: sys.platform == "linux",
    }
    if config.train.has_length:
        facts |= {STEERING: config.train.is_steered_by_evaluation}
    # Conditions on the settings that a rule may still choose are checked once it has.
    known = SETTINGS.keys() - {f"train.{name}" for name in open_settings(config.train)}
    enforce_facts(config, {**{key: value_of(config, key) for key in known}, **facts})


def _with_training_defaults(config: Config) -> Config:
    """Fill in the training defaults that need neither the model nor the data. `default_rules.py` has the others."""
    train = config.train
    # A continued run inherits its batch size and its checkpoints, so the rules for a new run's length do not fit it.
    if not train.has_length and (train.continue_from or train.continue_recipe):
        train = replace(train, epochs=1.0)
    if train.warmup_steps is None and train.warmup_ratio is None:
        train = replace(train, warmup_ratio=0.0 if train.schedule == "constant" else WARMUP_RATIO)
    if train.result is None and (train.has_length or train.early_stopping):
        train = replace(train, result="best" if train.early_stopping else "last")
    return replace(config, train=train)


def _with_derived_defaults(config: Config) -> Config:
    formats = config.export.formats or [default_format(has_adapter=config.method.has_adapter)]
    cache = config.cache or default_cache()
    return replace(
        config,
        eval=replace(config.eval, score=config.eval.score or _implied_score(config.eval)),
        objective=config.objective.resolved(),
        export=replace(config.export, formats=sorted(set(formats))),
        cache=cache,
        data_cache=config.data_cache or cache,
    )


def _implied_score(settings: EvalSettings) -> str | None:
    needs_a_scorer = settings.by_score or settings.max_new_tokens
    implied = {"regex": settings.regex is not None, "choice": settings.labels, AUTO: needs_a_scorer}
    return next((name for name, is_implied in implied.items() if is_implied), None)


def _check_eval(settings: EvalSettings) -> None:
    if settings.score not in (None, *SCORE_NAMES) and not names_a_function(settings.score):
        raise InputError(
            f"There is no scorer {settings.score}.{did_you_mean(str(settings.score), SCORE_NAMES)} eval.score takes "
            f"{', '.join(SCORE_NAMES)}, or your own function as FILE.py:NAME."
        )
    if settings.regex is not None and settings.labels:
        raise InputError("eval.regex and eval.labels belong to different scorers. Keep one of them.")
    UserPattern(settings.regex or "", f"eval.regex={settings.regex}")


def _check_shares(config: Config) -> None:
    """Check the settings that take either a count or a fraction below 1."""
    for key in ("data.eval_rows", "train.eval_every", "train.save_every"):
        value = value_of(config, key)
        if isinstance(value, float) and value > 1:
            raise InputError(f"{key}={value} must be a whole number, or a share below 1.")
        if isinstance(value, float) and config.data.streaming:
            raise InputError(f"{key}={value} is a share, and a stream's length is unknown. Give a whole number.")


def _check_train(train: TrainSettings) -> None:
    train.check_rates()
    if not train.loss_scale_min <= train.loss_scale_start <= train.loss_scale_max:
        raise InputError(
            f"train.loss_scale_start={train.loss_scale_start:g} must lie between train.loss_scale_min="
            f"{train.loss_scale_min:g} and train.loss_scale_max={train.loss_scale_max:g}."
        )


def _check_data(data: DataSettings, row_kind: str, needs_answers: bool) -> None:
    try:
        date.fromisoformat(data.template_date)
    except ValueError:
        raise InputError(f"data.template_date={data.template_date} must be a date such as 2026-01-31.") from None
    try:
        "".encode(codecs.lookup(data.encoding or "utf-8").name)
    except LookupError:
        raise InputError(f"data.encoding={data.encoding} is unknown. Try utf-8, cp1251 or shift_jis.") from None
    try:
        RowFilter(data.filter)
    except ValueError as error:
        raise InputError(f"{error} must be one value, or a comparison with a number such as '>=4'.") from None
    _check_columns(data.columns, "data.columns", row_kind, needs_answers)
    _check_sources(data.path, "data.path", row_kind, needs_answers)
    _check_sources(data.eval_path, "data.eval_path", row_kind, needs_answers)


def _check_sources(sources: Any, key: str, row_kind: str, needs_answers: bool) -> None:
    for source in sources if isinstance(sources, list) else []:
        if isinstance(source, str):
            continue
        for name, value in source.items():
            if name not in SOURCE_KEYS:
                raise InputError(
                    f"An item of {key} has the key {name}.{did_you_mean(name, SOURCE_KEYS)} "
                    f"It can hold: {', '.join(SOURCE_KEYS)}."
                )
            if name not in ("weight", "columns") and not isinstance(value, str):
                raise InputError(f"{name}: {value} in {key} must be text. Put quotes around it.")
        if "path" not in source:
            raise InputError(f"An item of {key} has no path: {source}.")
        weight = source.get("weight", 1)
        if type(weight) not in (int, float) or not 0 < weight < float("inf"):
            raise InputError(f"weight: {weight} in {key} must be a number above 0.")
        if "weight" in source and key != "data.path":
            raise refusal("weight", Condition("training data", f"in {key}, where each row counts once"))
        if "weight" in source and len(sources) == 1:
            raise refusal("weight", Condition("several sources", f"on the only source in {key}", "add another source"))
        _check_columns(source.get("columns"), f"columns in {key}", row_kind, needs_answers)


def _check_columns(columns: Any, key: str, row_kind: str, needs_answers: bool) -> None:
    if columns is None:
        return
    if not isinstance(columns, dict) or not all(isinstance(value, str) for value in columns.values()):
        raise InputError(f"{key} must map roles to column names, such as {{prompt: title, answer: body}}.")
    usual = {"completion": "answer", "response": "answer", "output": "answer", "question": "prompt"}
    for role in columns:
        if role not in COLUMN_ROLES:
            hint = did_you_mean(usual.get(role) or role, COLUMN_ROLES)
            raise InputError(f"{key} has no role {role}.{hint} The roles are: {', '.join(COLUMN_ROLES)}.")
    if "label" in columns and row_kind != LABELLED:
        raise InputError(f"{key} names a label, which only objective=kto reads. Add that, or remove the label.")
    # A prompt needs no answer, and the columns beside a label can be detected.
    roles = set(columns) - {"label"}
    readings = [roles] if needs_answers else [roles, roles | {"answer"}, roles - {"answer"}]
    if not any(map(is_whole_row, readings)) and set(columns) != {"label"}:
        raise InputError(
            f"{key} maps {', '.join(columns) or 'nothing'}, which is not a whole row. Map prompt and answer "
            "(with system, history, reasoning or tools if you have them), or messages (with system or tools), or text; "
            "for objective=dpo, prompt, chosen and rejected."
        )
