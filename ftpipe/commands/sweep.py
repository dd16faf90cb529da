"""`ftpipe -m`: launching the trials, and collecting their results."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ftpipe.backends.model_cache import clear_model_cache
from ftpipe.commands.halving import halve
from ftpipe.commands.trial import Result, Trial
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep import Sweep, plan_sweep
from ftpipe.pipeline.errors import FtpipeError, Interrupted, explain_write_failures
from ftpipe.pipeline.files import read_json
from ftpipe.pipeline.reporting import count
from ftpipe.reports.console import Display
from ftpipe.reports.ranking import Ranking
from ftpipe.runs.writer import record_sweep
from ftpipe.training.loop import OnStep


def run_sweep(
    overrides: Sequence[str], app: HydraApp, on_step: OnStep | None = None
) -> tuple[list[Result], Ranking | None]:
    """Run every trial, even after one fails, and return their results and the ranking of those that finished."""
    sweep, display = plan_sweep(app, overrides), Display()
    if sweep.uneven:
        display.warn(
            f"The trials differ in {', '.join(sweep.uneven)}, which changes the scale of the held-out loss or reward "
            "that they are ranked by. To rank them fairly, add eval.select_by=score."
        )
    if sweep.launcher.warning:
        display.warn(sweep.launcher.warning)
    if logs := sweep.launcher.logs:
        display.info(f"Submitting {count(sweep.size, 'job')} and waiting. The logs are in {logs}")
    with _explain_lost_jobs(logs) if logs else _explain_lost_processes(), _quiet_plugins():
        if logs:
            logs.parent.mkdir(parents=True, exist_ok=True)
        # Other nodes reach the logs' folder.
        with tempfile.TemporaryDirectory(dir=logs and logs.parent) as scratch:
            trial = Trial(app, sweep, Path.cwd(), Path(scratch), on_step)
            try:
                results = _launched(trial, display)
            finally:
                clear_model_cache()
    runs = [result.run for result in results if result.path]
    display.info("")
    for result in results:
        if result.status:
            display.error(f"{result.title} {result.error}")
        elif logs:
            display.info(f"{result.title} {result.record['status']} in {result.path}.")
    ranking = Ranking(runs, sweep.folder) if runs else None
    if ranking:
        _leave_record(sweep, ranking, display)
    return results, ranking


def _launched(trial: Trial, display: Display) -> list[Result]:
    app, sweep = trial.app, trial.sweep

    def launch(numbers: Sequence[int], share: float | None) -> list[Result]:
        # Hydra's launcher runs any choice of trials as a sweep over their numbers.
        return app.sweep([f"++trial={','.join(map(str, numbers))}", *sweep.launcher_lines], replace(trial, share=share))

    if sweep.halving:
        return halve(sweep.size, sweep.halving, launch, display)
    results = app.sweep(sweep.lines, trial)
    return results + [Result(**read_json(path) or {}) for path in sorted(trial.scratch.glob("*.json"))]


def _leave_record(sweep: Sweep, ranking: Ranking, display: Display) -> None:
    record = {
        "params": sweep.params,
        "is_search": sweep.is_search,
        "n_trials": sweep.size,
        "halving": sweep.halving,
        # Best first.
        "trials": list(dict.fromkeys(os.path.relpath(run.path, sweep.folder) for run in ranking.runs)),
    }
    with explain_write_failures(sweep.folder):
        if link := record_sweep(sweep.folder, record, ranking.best.path if ranking.best else None, display):
            display.info(f"The best trial is linked as {link}.")


@contextmanager
def _quiet_plugins() -> Iterator[None]:
    """Silence Optuna, which announces its study and warns of its own deprecations."""
    logger = logging.getLogger("optuna.storages._in_memory")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="optuna")
        # joblib replaces a worker that has grown, as one does by loading a model, and calls that a leak.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        usual, logger.disabled = logger.disabled, True
        try:
            yield
        finally:
            logger.disabled = usual


@contextmanager
def _explain_lost_processes() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise FtpipeError(
            "A trial's process was killed, most likely for lack of memory, and joblib has stopped the others. "
            "Run the same command with a lower hydra.launcher.n_jobs: finished trials are kept, and the rest resume."
        ) from None


@contextmanager
def _explain_lost_jobs(logs: Path) -> Iterator[None]:
    from submitit.core.utils import UncompletedJobError

    try:
        with explain_write_failures(logs.parent):
            yield
    except UncompletedJobError as error:
        raise FtpipeError(
            f"A job was refused, cancelled or killed; any others go on. The logs are in {logs}. "
            f"Run the same command to continue. submitit says:\n{str(error).strip()}"
        ) from None
    except KeyboardInterrupt:
        raise Interrupted("Stopped waiting. Jobs that Slurm has accepted go on; scancel ends them.") from None
