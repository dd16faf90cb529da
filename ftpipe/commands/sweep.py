"""`ftpipe -m`: launching the trials, and collecting their results."""

import logging
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ftpipe.backends.model_cache import clear_model_cache
from ftpipe.commands.trial import Result, Trial
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep import Sweep, plan_sweep
from ftpipe.pipeline.errors import FtpipeError, Interrupted, explain_write_failures
from ftpipe.pipeline.files import read_json
from ftpipe.pipeline.reporting import Reporter, count
from ftpipe.reports.console import Display
from ftpipe.reports.page import write_report
from ftpipe.reports.ranking import Ranking
from ftpipe.runs.run import Run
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


# Runs the trials with these numbers, up to a share of their steps or, for None, to their end.
Launch = Callable[[Sequence[int], float | None], list[Result]]


def rounds(trials: int, factor: int) -> list[int]:
    """Return how many trials take part in each round. The last has one, and runs it to its end."""
    return [trials, *(rounds(math.ceil(trials / factor), factor) if trials > 1 else [])]


def halve(trials: int, factor: int, launch: Launch, reporter: Reporter) -> list[Result]:
    sizes, running = rounds(trials, factor), list(range(trials))
    results: dict[int, Result] = {}
    for at, kept in enumerate(sizes[1:], 1):
        parts = factor ** (len(sizes) - at)
        reporter.info(f"\nRound {at} of {len(sizes)}: {count(len(running), 'trial')} to 1/{parts} of the steps.")
        results |= zip(running, launch(running, 1 / parts), strict=True)
        alive = [number for number in running if not results[number].status]
        # One that had trained past this round before has no figure here, and goes on without taking a place.
        ranked = sorted((number for number in alive if results[number].paused), key=lambda n: results[n].standing)
        going_on = [*dict.fromkeys(results[number].path for number in ranked)][:kept]
        losers = {number for number in ranked if results[number].path not in going_on}
        results |= {number: _pruned(results[number]) for number in losers}
        running = [number for number in alive if number not in losers]
        if not running:
            break
    else:
        reporter.info(f"\nRound {len(sizes)} of {len(sizes)}: {count(len(running), 'trial')} to the end.")
        results |= zip(running, launch(running, None), strict=True)
    return [results[number] for number in range(trials)]


def _pruned(result: Result) -> Result:
    run = Run(Path(result.path or ""))
    run.mark_pruned()
    write_report(run.path)
    return replace(result, record={**run.record, "path": result.path})
