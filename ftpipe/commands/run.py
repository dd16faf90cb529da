"""The default command: training one run, after first running any earlier recipes that its recipe builds on."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftpipe.config.compose import Composed, compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.distributed.external_launch import dismiss, follow, is_follower, join
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.open_model import with_extra_models_merged, with_parent_merged
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.reports.console import Display
from ftpipe.reports.summary import summary
from ftpipe.runs.context import Context, command_scope
from ftpipe.runs.run import Run
from ftpipe.runs.settings import SWEEP
from ftpipe.stages.chosen_settings import settled_if_complete, with_batch_of_tokens
from ftpipe.stages.export import with_default_formats
from ftpipe.stages.preflight import check_machine, preflight
from ftpipe.stages.prepare import prepare, without_idle_settings
from ftpipe.stages.run_identity import as_same_run, folder_for, open_keys, train_task
from ftpipe.stages.runner import RunOptions, run_stages
from ftpipe.stages.tokenize import refresh_keys
from ftpipe.stages.train import Pause
from ftpipe.training.loop import OnStep


def run_once(overrides: Sequence[str], app: HydraApp | None = None, on_step: OnStep | None = None) -> dict[str, Any]:
    """Train one run from `key=value` overrides, and return its record (run.json plus the folder's path)."""
    return on_first_rank(lambda: run_composed(compose(app or HydraApp(), overrides), RunOptions(on_step=on_step)))


def on_first_rank(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `run` on rank 0, while any other ranks started by torchrun or srun serve as its workers."""
    join()
    if is_follower():
        return {"status": "failed" if follow() else "done", "path": None}
    status = 1
    try:
        record = run()
        status = 0
        return record
    finally:
        dismiss(ExitStatus(status))


def make_display(composed: Composed, label: str = "") -> Display:
    """Create the console logger for a run, and print any notes from composing the config."""
    display = Display(composed.config.log_level, label=label)
    for note in composed.notes:
        display.info(note)
    return display


def run_composed(composed: Composed, options: RunOptions | None = None) -> dict[str, Any]:
    """Train a config, after any recipes that must be trained before it. Return the final run's record."""
    options = options or RunOptions()
    enforce_facts(composed.config, {SWEEP: options.is_trial}, warn=Display(composed.config.log_level).warn)
    last = _run_earlier_recipes(composed, options.label) if composed.earlier else composed
    return _run(replace(last, name=composed.name, is_under_output=options.is_trial), options)


def _run_earlier_recipes(last: Composed, label: str) -> Composed:
    """Train the recipes that must precede `last`, and return `last` updated to start from the resulting run."""
    chain, display = _chain_of(last), Display(last.config.log_level, label=label)
    with command_scope(last.config, Path(last.config.output or "runs")):
        _check_chain(chain)
    current = chain[0]
    links = [each.earlier for each in chain if each.earlier]
    for number, link in enumerate(links, 1):
        display.info(f"\nRun {number} of {len(chain)} in the chain: {link.composed.name}")
        options = RunOptions(label=label, pause=Pause(step=link.step) if link.step else None)
        current = link.then(_run(_placed_beside(current, last), options)["path"])
    display.info(f"\nRun {len(chain)} of {len(chain)} in the chain: {last.name}")
    return current


def _run(composed: Composed, options: RunOptions) -> dict[str, Any]:
    started = time.perf_counter()
    display = make_display(composed, options.label)
    with command_scope(composed.config, Path(composed.config.output or "runs")):
        context = checked_context(composed, display)
        if composed.config.trains:
            context = with_extra_models_merged(with_parent_merged(context))
        record = run_stages(context, options)
    if not options.pause:
        is_earlier = composed.is_under_output and not options.is_trial
        display.info(summary(record, composed.config, time.perf_counter() - started, is_brief=is_earlier))
    return record


def checked_context(composed: Composed, reporter: Reporter, *, is_dry_run: bool = False) -> Context:
    """Set up a run's shared state (config, device, model files), and run the checks that need no data."""
    context = _context_of(composed, reporter, is_dry_run)
    check_machine(context)
    context = _with_data_settings(context, composed)
    preflight(context)
    return settled_if_complete(with_default_formats(context))


def _with_data_settings(context: Context, composed: Composed) -> Context:
    """Return the context with the settings that follow from the data, and from the stored run that it repeats."""
    return as_same_run(with_batch_of_tokens(without_idle_settings(context, composed.inherited)))


def _context_of(composed: Composed, reporter: Reporter, is_dry_run: bool) -> Context:
    context = Context(
        composed.config, reporter, is_dry_run, composed.name, composed.command, composed.is_under_output, composed.given
    )
    context = replace(context, is_length_swept=composed.is_length_swept)
    # Setting train.lr to null, say, leaves it to the rule.
    return replace(context, given=context.given - open_keys(context), unresolved_train=composed.config.train)


def _chain_of(composed: Composed) -> list[Composed]:
    """Return the configs of the recipes that must be trained first, in order, followed by `composed` itself."""
    # Each config after the first has a placeholder as model.name, since its parent's folder is not known yet.
    return [*(_chain_of(composed.earlier.composed) if composed.earlier else []), composed]


def _placed_beside(earlier: Composed, last: Composed) -> Composed:
    """Return the `earlier` config, changed so that its run folder is next to the folder of the `last` run."""
    output = last.config.output and str(user_path(last.config.output).parent)
    return replace(earlier, config=replace(earlier.config, output=output), command=last.command, is_under_output=True)


def _check_chain(chain: list[Composed]) -> None:
    """Check the files and data of each later run in a sequence of recipes, before the first run starts training."""
    for composed in chain:
        if composed.config.engine.node_rank is not None:
            raise InputError("A chain cannot be started node by node. Use srun or torchrun, or run each recipe alone.")
    for composed in chain[1:]:
        prepare(checked_context(composed, Display("error")).data)


def resolve_chain(composed: Composed) -> Iterator[tuple[Composed, bool]]:
    """Yield each config in a sequence of recipes, with whether the model that it starts from exists yet."""
    result: Path | None = None
    for at, each in enumerate(_chain_of(composed)):
        is_real = not at or result is not None
        own = each.earlier.then(str(result)) if each.earlier and result else each
        own = own if each is composed else _placed_beside(own, composed)
        yield own, is_real
        result = _trained_folder(own) if is_real and each is not composed else None


def _trained_folder(composed: Composed) -> Path | None:
    """Return the run's folder if it is trained, without running anything."""
    context = _context_of(composed, Display("error"), is_dry_run=True)
    context = settled_if_complete(_with_data_settings(context, composed))
    refresh_keys(context.data)
    key, folder = train_task(context).key, folder_for(context)
    record = Run(folder).record
    return folder if record.get("train_key") == key and "training" in record else None
