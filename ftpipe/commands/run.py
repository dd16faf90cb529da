"""The default command: one run."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ftpipe.config.compose import Composed, compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.distributed.external import dismiss, follow, is_follower
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.reports.console import Display
from ftpipe.reports.summary import summary
from ftpipe.stages.run import run_stages


def run_once(overrides: Sequence[str]) -> dict[str, Any]:
    return on_first_rank(lambda: run_composed(compose(HydraApp(), overrides)))


def on_first_rank(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Where torchrun or srun started several processes, the others serve the first until it is done."""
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


def run_composed(composed: Composed, *, in_sweep: bool = False, label: str = "") -> dict[str, Any]:
    started = time.perf_counter()
    display = announced(composed, label)
    record = run_stages(composed.config, composed.name, composed.command, display, in_sweep=in_sweep)
    display.info(summary(record, composed.config, time.perf_counter() - started))
    return record
