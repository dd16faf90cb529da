"""The default command: one run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftpipe.commands.chain import chain_of, check_chain, checked_context, options_for, placed_beside
from ftpipe.commands.reopen import guarded, with_parent_merged, with_teacher_merged
from ftpipe.config.compose import Composed, compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.distributed.external import dismiss, follow, is_follower, join
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.pipeline.applicability import enforce_facts
from ftpipe.reports.console import Display
from ftpipe.reports.summary import summary
from ftpipe.runs.settings import SWEEP
from ftpipe.stages.runner import RunOptions, run_stages
from ftpipe.stages.train import Pause
from ftpipe.training.loop import OnStep


def run_once(overrides: Sequence[str], app: HydraApp | None = None, on_step: OnStep | None = None) -> dict[str, Any]:
    return on_first_rank(lambda: run_composed(compose(app or HydraApp(), overrides), RunOptions(on_step=on_step)))


def on_first_rank(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `run` on the first of the processes that torchrun or srun started. The others serve it meanwhile."""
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


def announced(composed: Composed, label: str = "") -> Display:
    display = Display(composed.config.log_level, label=label)
    for note in composed.notes:
        display.info(note)
    return display


def run_composed(composed: Composed, options: RunOptions | None = None) -> dict[str, Any]:
    """Run the recipes that it depends on, and then itself. What is cached is skipped."""
    options = options or RunOptions()
    enforce_facts(composed.config, {SWEEP: options.is_trial}, warn=Display(composed.config.log_level).warn)
    chain, display = chain_of(composed), Display(composed.config.log_level, label=options.label)
    if chain[1:]:
        with guarded(composed.config, Path(composed.config.output or "runs")):
            check_chain(chain)
    folder = ""
    for number, each in enumerate(chain, 1):
        own = each.earlier.then(folder) if each.earlier else each
        if chain[1:]:
            display.info(f"\nRun {number} of {len(chain)} in the chain: {each.name}")
        if each is composed:
            return _run(replace(own, name=composed.name, is_under_output=options.is_trial), options)
        link = chain[number].earlier
        as_base = RunOptions(label=options.label, pause=Pause(step=link.step) if link and link.step else None)
        folder = _run(placed_beside(own, composed), as_base)["path"]
    raise AssertionError("A chain ends with its own run.")


def _run(composed: Composed, options: RunOptions) -> dict[str, Any]:
    started = time.perf_counter()
    display = announced(composed, options.label)
    with guarded(composed.config, Path(composed.config.output or "runs")):
        context = checked_context(composed, display)
        if composed.config.trains:
            context = with_teacher_merged(with_parent_merged(context))
        record = run_stages(context, options_for(composed, options))
    if not options.pause:
        is_earlier = composed.is_under_output and not options.is_trial
        display.info(summary(record, composed.config, time.perf_counter() - started, is_brief=is_earlier))
    return record
