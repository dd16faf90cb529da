"""Going on with a released run as it was trained."""

from dataclasses import replace

from ftpipe.models.experts import may_have_experts
from ftpipe.pipeline.files import user_path
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.runs.run import Run
from ftpipe.stages.precision import with_training_precision
from ftpipe.stages.train import train_task


def as_its_run_was_trained(context: Context) -> Context:
    return _with_its_experts(with_training_precision(context))


def _with_its_experts(context: Context) -> Context:
    """Set `method.legacy_experts` as the run has it that this one continues, or that `output` already holds."""
    config = context.config
    if not config.method.has_adapter or not may_have_experts(context.model.config):
        return context
    if origin := ContinuedRun.of(config):
        return _with_legacy(context, bool(origin.run.value("method.legacy_experts")))
    held = Run(user_path(config.output)).record.get("train_key") if config.output else None
    if held in (None, train_task(context).key) or held != train_task(legacy := _with_legacy(context, True)).key:
        return context
    context.reporter.warn(
        f"{config.output} holds this run as an earlier release trained it, so it stays that way "
        "(method.legacy_experts=true). To train the experts too, choose another output=DIR."
    )
    return legacy


def _with_legacy(context: Context, value: bool) -> Context:
    return replace(context, config=replace(context.config, method=replace(context.config.method, legacy_experts=value)))
