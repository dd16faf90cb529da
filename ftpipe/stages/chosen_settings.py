"""Fills in the training settings that the user left to the rules in `training/default_rules.py`.

The rules need the answers' tokens and the number of usable rows, which is known only after tokenizing: a filter drops
rows, and a document becomes several. Until then training's cache key is provisional, unless the command repeats a
stored run.
"""

from collections.abc import Mapping
from dataclasses import replace

from ftpipe.backends.token_budget import ModelShape
from ftpipe.pipeline.setting_declarations import shown, value_of, with_values
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.reports.console import Display
from ftpipe.runs.context import Context
from ftpipe.runs.lineage import Continuation
from ftpipe.runs.record import ChosenSetting
from ftpipe.stages.bound import SAMPLE_SEED, bound
from ftpipe.stages.prepare import prepare
from ftpipe.stages.run_identity import warn_of_kept_defaults
from ftpipe.stages.tokenize import Tokenized, tokenize
from ftpipe.training.default_rules import (
    SAMPLED_ROWS,
    Choice,
    Choices,
    RunFacts,
    choose,
    kind_of_answers,
    open_settings,
)
from ftpipe.training.settings import STEERING

_ROWS_SAMPLED_FOR_LENGTH = 1000


def with_batch_of_tokens(context: Context) -> Context:
    """Return the context with train.batch_tokens turned into a batch size, as if the user had typed that."""
    if not (tokens := context.config.train.batch_tokens):
        return context
    # The sample does not follow the seed, so that a sweep over seeds has one batch size.
    sample = replace(context.data, max_rows=_ROWS_SAMPLED_FOR_LENGTH, length_settings=None, seed=SAMPLE_SEED)
    sample = replace(sample, reporter=Display("error"))
    prepared = prepare(sample)
    counts = tokenize(sample, prepared, bound(sample, prepared)).counts
    per_row = counts["tokens"] / counts["usable"]
    rows = max(round(tokens / per_row), 1)
    context.reporter.info(
        f"train.batch_tokens={tokens} gives train.batch_size={rows}: a row has {per_row:,.0f} tokens."
    )
    config = with_values(context.config, {"train.batch_size": rows, "train.batch_tokens": None})
    return replace(context, config=config, given=context.given | {"train.batch_size"}, unresolved_train=config.train)


def settled_if_complete(context: Context) -> Context:
    """Return the context with its training settings marked as final, if the user has left none to the rules."""
    if context.unresolved_train is None or open_settings(context.unresolved_train):
        return context
    return _with_choices(context, {})


def with_chosen_settings(context: Context, tokenized: Tokenized, rows: int, held_out_rows: int) -> Context:
    """Return the context with a value for each open setting. `tokenized` may be a sample of the `rows`."""
    if context.unresolved_train is None:
        return context
    config, method = context.config, context.config.method.build()
    sample = (tokenized.train.row(at) for at in range(min(len(tokenized.train), SAMPLED_ROWS)))
    answers = [each.ids[each.loss_mask].tolist() for row in sample for each in row]
    facts = RunFacts(
        objective=config.objective.build().default_rules,
        hidden_size=ModelShape.of(context.model.config).hidden,
        adapter_alpha=method.effective_alpha,
        trains_whole_layers=method.trains_whole_layers,
        rows=rows,
        held_out_rows=held_out_rows,
        answers=kind_of_answers(answers, is_chat=tokenized.prompt_format.is_chat),
    )
    # A stored run's values are in the config already, so its open settings are those of the command.
    choices = choose(context.unresolved_train if context.same_run else config.train, context.given, facts)
    if "lr" in choices and (origin := Continuation.of(config)):
        choices["lr"] = Choice(origin.run.value("train.lr"), "as in the run that it continues")
    return _with_choices(context, _as_begun(context, choices) if context.same_run else choices)


def _with_choices(context: Context, choices: Choices) -> Context:
    train = with_values(context.config.train, {name: choice.value for name, choice in choices.items()})
    train.check_rates()
    chosen = {f"train.{name}": ChosenSetting(value=value, reason=reason) for name, (value, reason) in choices.items()}
    context = context.with_train_settings(train, chosen)
    known = {key: value_of(context.config, key) for key in ("train.early_stopping", "train.eval_every")}
    enforce_facts(context.config, {**known, STEERING: train.is_steered_by_evaluation})
    return context


def _as_begun(context: Context, choices: Choices) -> Choices:
    """Return the stored run's values in place of today's choices, with a warning if they differ."""
    assert context.same_run
    own = {name: getattr(context.config.train, name) for name in choices}
    changed = [name for name in choices if own[name] != choices[name].value]
    kept = {f"train.{name}": (own[name], choices[name].value) for name in changed}
    warn_of_kept_defaults(context.reporter, context.same_run, kept)
    return {
        name: Choice(own[name], "as when the run was begun") if name in changed else choice
        for name, choice in choices.items()
        if own[name] is not None
    }


def describe_chosen(chosen: Mapping[str, ChosenSetting], indent: int) -> str:
    """List the chosen settings and their reasons in two columns. Lines after the first are indented."""
    reasons = {f"{key}={shown(each['value'])}".removesuffix(".0"): each["reason"] for key, each in chosen.items()}
    width = max(map(len, reasons), default=0)
    return ("\n" + " " * indent).join(f"{setting:<{width}}  {reason}" for setting, reason in reasons.items())
