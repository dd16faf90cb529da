"""The runs that a recipe depends on: finding those that are finished, and knowing the others' faults early."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ftpipe.config.compose import Composed
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import Reporter
from ftpipe.reports.console import Display
from ftpipe.runs.context import Context
from ftpipe.runs.run import Run
from ftpipe.stages.bound import bound
from ftpipe.stages.inherited import without_idle_settings
from ftpipe.stages.preflight import check_machine, preflight
from ftpipe.stages.prepare import prepare
from ftpipe.stages.runner import RunOptions, folder_for
from ftpipe.stages.tokenize import retire_edited_images
from ftpipe.stages.train import train_task


def checked_context(composed: Composed, reporter: Reporter, *, is_dry_run: bool = False) -> Context:
    """Return a run's context, once it has passed the checks that need no rows."""
    context = Context(composed.config, reporter, is_dry_run)
    check_machine(context)
    context = without_idle_settings(context, composed.inherited)
    preflight(context)
    return context


def options_for(composed: Composed, options: RunOptions | None = None) -> RunOptions:
    """Return the options with the run's name, command line and place filled in."""
    return replace(
        options or RunOptions(), name=composed.name, command=composed.command, is_under_output=composed.is_under_output
    )


def chain_of(composed: Composed) -> list[Composed]:
    """Return the chain's runs, oldest first. Those after the first have a stand-in for their model."""
    return [*(chain_of(composed.earlier.composed) if composed.earlier else []), composed]


def placed_beside(earlier: Composed, last: Composed) -> Composed:
    """Return an earlier run with its folder under the one that holds the last run's, or the sweep's."""
    output = last.config.output and str(user_path(last.config.output).parent)
    return replace(earlier, config=replace(earlier.config, output=output), command=last.command, is_under_output=True)


def check_chain(chain: list[Composed]) -> None:
    """Refuse a later run's missing file or bad rows now, and not after the earlier ones have trained."""
    for composed in chain:
        if composed.config.engine.node_rank is not None:
            raise InputError("A chain cannot be started node by node. Use srun or torchrun, or run each recipe alone.")
    for composed in chain[1:]:
        prepare(checked_context(composed, Display("error")).data)


def as_far_as_finished(composed: Composed) -> Iterator[tuple[Composed, bool]]:
    """Yield each run of the chain, and whether it has its real model. That takes all before it to be finished."""
    result: Path | None = None
    for at, each in enumerate(chain_of(composed)):
        is_real = not at or result is not None
        own = each.earlier.then(str(result)) if each.earlier and result else each
        own = own if each is composed else placed_beside(own, composed)
        yield own, is_real
        result = _finished(own) if is_real and each is not composed else None


def _finished(composed: Composed) -> Path | None:
    context = without_idle_settings(Context(composed.config, Display("error"), is_dry_run=True), composed.inherited)
    if context.processor:
        retire_edited_images(context.data, bound(context.data, prepare(context.data)))
    key, folder = train_task(context).key, folder_for(context, options_for(composed))
    record = Run(folder).record
    return folder if record.get("train_key") == key and "training" in record else None
