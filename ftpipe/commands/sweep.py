"""`ftpipe -m`: launching a sweep's trials, stopping the losers early by successive halving, and ranking them."""

import logging
import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ftpipe.backends.model_cache import clear_model_cache
from ftpipe.commands.trial import Trial, TrialResult
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep_plan import UNEVEN_TOKENS, Sweep, plan_sweep
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.errors import FtpipeError, InputError, Interrupted, explain_write_failures
from ftpipe.pipeline.locks import PAUSED_TRIALS, Lease
from ftpipe.pipeline.progress import count
from ftpipe.reports.console import Display
from ftpipe.reports.html_report import write_report
from ftpipe.reports.ranking import Ranking
from ftpipe.reports.run_metrics import RunMetrics, shared_figures
from ftpipe.runs.folder_writer import record_sweep
from ftpipe.runs.git_ignore import ignore_runs
from ftpipe.runs.run import Run
from ftpipe.training.loop import OnStep


def run_sweep(
    overrides: Sequence[str], app: HydraApp, on_step: OnStep | None = None
) -> tuple[list[TrialResult], Ranking | None]:
    """Run every trial, even after one fails. Return all the results, and a ranking of the trials that finished."""
    sweep, display = plan_sweep(app, overrides), Display()
    for warning in filter(None, [sweep.warning, sweep.launcher.warning]):
        display.warn(warning)
    if logs := sweep.launcher.logs:
        display.info(f"Submitting {count(sweep.size, 'job')} and waiting. The logs are in {logs}")
    with _explain_lost_jobs(logs) if logs else _explain_lost_processes(), _quiet_plugins():
        if logs:
            logs.parent.mkdir(parents=True, exist_ok=True)
        # Jobs on other nodes can reach the logs' folder, but not this machine's temporary one.
        with tempfile.TemporaryDirectory(dir=logs and logs.parent) as scratch:
            trial = Trial(app, sweep, Path.cwd(), Path(scratch), on_step)
            try:
                results = _launch_all(trial, display)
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
        if ranking.caution and not (ranking.ranked_by or sweep.warning):
            display.warn(UNEVEN_TOKENS)
        _record_sweep(sweep, ranking, display)
    return results, ranking


def _launch_all(trial: Trial, display: Display) -> list[TrialResult]:
    if trial.sweep.halving:
        with _keeping_paused_trials(trial.sweep.caches, display):
            return _halve(trial, trial.sweep.halving, display)
    results = trial.app.sweep(trial.sweep.lines, trial)
    # A search's sweeper returns nothing, so its trials leave their results as files.
    return results + [TrialResult(**read_json(path) or {}) for path in sorted(trial.scratch.glob("*.json"))]


@contextmanager
def _keeping_paused_trials(caches: set[Path], display: Display) -> Iterator[None]:
    """Keep `cache gc` from the checkpoints of the trials that wait for their next round."""
    with explain_write_failures(*caches):
        leases = [Lease(Store(root, display).root) for root in caches]
        for lease in leases:
            lease.add(PAUSED_TRIALS)
    try:
        yield
    finally:
        for lease in leases:
            lease.end()


def rounds(trials: int, factor: int) -> list[int]:
    """Return the number of trials in each round of successive halving. The last round has one trial."""
    return [trials, *(rounds(math.ceil(trials / factor), factor) if trials > 1 else [])]


def _halve(trial: Trial, factor: int, display: Display) -> list[TrialResult]:
    """Run successive halving: each round trains a fraction of the steps, then keeps the best 1/`factor` of trials."""
    sizes, running = rounds(trial.sweep.size, factor), list(range(trial.sweep.size))
    results: dict[int, TrialResult] = {}

    def launch(share: float | None) -> None:
        # Hydra's launcher runs any choice of trials as a sweep over their numbers.
        lines = [f"++trial={','.join(map(str, running))}", *trial.sweep.launcher_lines]
        results.update(zip(running, trial.app.sweep(lines, replace(trial, share=share)), strict=True))

    for at, survivors in enumerate(sizes[1:], 1):
        parts = factor ** (len(sizes) - at)
        display.info(f"\nRound {at} of {len(sizes)}: {count(len(running), 'trial')} to 1/{parts} of the steps.")
        launch(1 / parts)
        alive = [number for number in running if not results[number].status]
        # A trial that an earlier command trained past this round has no figure to rank. It goes on as an extra.
        ranked = _best_first({number: results[number].run for number in alive if results[number].paused})
        best_folders = [*dict.fromkeys(results[number].path for number in ranked)][:survivors]
        losers = {number for number in ranked if results[number].path not in best_folders}
        results |= {number: _prune(results[number]) for number in losers}
        running = [number for number in alive if number not in losers]
        if not running:
            break
    else:
        display.info(f"\nRound {len(sizes)} of {len(sizes)}: {count(len(running), 'trial')} to the end.")
        launch(None)
    return [results[number] for number in range(trial.sweep.size)]


def _best_first(paused: dict[int, RunMetrics]) -> list[int]:
    """Return the numbers of the paused trials, ranked by held-out figures that mean the same in all of them."""
    if not (names := shared_figures(list(paused.values()))) and paused:
        raise InputError(UNEVEN_TOKENS)
    return sorted(paused, key=lambda number: [paused[number].cost(name) for name in names])


def _prune(result: TrialResult) -> TrialResult:
    run = Run(Path(result.path or ""))
    run.mark_pruned()
    write_report(run.path)
    return replace(result, record={**run.record, "path": result.path})


def _record_sweep(sweep: Sweep, ranking: Ranking, display: Display) -> None:
    """Write sweep.json, and create a symlink to the first trial's folder."""

    def names(runs: Sequence[RunMetrics]) -> list[str]:
        return list(dict.fromkeys(os.path.relpath(run.path, sweep.folder) for run in runs))

    record = {
        "params": sweep.params,
        "is_search": sweep.is_search,
        "n_trials": sweep.size,
        "halving": sweep.halving,
        # Best first.
        "trials": names(ranking.runs),
        "ranked_by": ranking.ranked_by,
        "tied": names(ranking.tied),
        "winner": names([ranking.winner])[0] if ranking.winner else None,
    }
    with explain_write_failures(sweep.folder):
        link = record_sweep(sweep.folder, record, ranking.best.path if ranking.best else None, display)
        ignore_runs(sweep.folder)
    if not link:
        return
    if ranking.winner:
        display.info(f"The best trial is linked as {link}.")
    elif not ranking.ranked_by:
        display.info(f"The trials cannot be ranked, so {link} only links the first in the table.")
    elif ranking.tied:
        display.info(f"No trial is clearly the best. {link} links the first of those that are tied.")
    else:
        display.info(f"The trial that was trained to the end is linked as {link}.")


@contextmanager
def _quiet_plugins() -> Iterator[None]:
    """Silence Optuna, which announces its study and warns of its own deprecations."""
    logger = logging.getLogger("optuna.storages._in_memory")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="optuna")
        # joblib takes a worker's growth from loading a model for a memory leak, and replaces the worker.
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
