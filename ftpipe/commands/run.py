"""The default command: one run."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ftpipe.commands.reopen import guarded, with_parent_merged
from ftpipe.config.compose import Composed, compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.distributed.external import dismiss, follow, is_follower
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.reports.console import Display
from ftpipe.reports.summary import summary
from ftpipe.runs.context import Context
from ftpipe.stages.inherited import without_idle_settings
from ftpipe.stages.preflight import check_machine, preflight
from ftpipe.stages.run import run_stages
from ftpipe.training.loop import OnStep


def run_once(overrides: Sequence[str], app: HydraApp | None = None, on_step: OnStep | None = None) -> dict[str, Any]:
    return on_first_rank(lambda: run_composed(compose(app or HydraApp(), overrides), on_step=on_step))


def on_first_rank(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Call `run` on the first of the processes that torchrun or srun started. The others serve it meanwhile."""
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


def run_composed(
    composed: Composed, *, in_sweep: bool = False, label: str = "", on_step: OnStep | None = None
) -> dict[str, Any]:
    started = time.perf_counter()
    display = announced(composed, label)
    with guarded(composed.config, Path(composed.config.output or "runs")):
        context = Context(composed.config, display)
        check_machine(context)
        context = without_idle_settings(context, composed.inherited)
        preflight(context)
        if composed.config.trains:
            context = with_parent_merged(context)
        record = run_stages(context, composed.name, composed.command, in_sweep=in_sweep, on_step=on_step)
    display.info(summary(record, composed.config, time.perf_counter() - started))
    return record
