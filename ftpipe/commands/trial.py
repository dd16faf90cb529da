"""Running one trial of a sweep: in this process, in a launcher's worker process, or as a Slurm job."""

import os
import signal
import subprocess
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from ftpipe.commands.run import on_first_rank, run_composed
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.overrides import parse_overrides
from ftpipe.config.sweep_plan import UNEVEN_TOKENS, Sweep
from ftpipe.distributed.external_launch import external_ranks, is_follower
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.hardware.memory import release_memory
from ftpipe.hardware.selection import take_slot
from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line
from ftpipe.pipeline.setting_declarations import value_of
from ftpipe.reports.console import Display
from ftpipe.reports.run_metrics import RunMetrics
from ftpipe.runs.context import LENGTH_SETTINGS
from ftpipe.runs.record import RunRecord
from ftpipe.runs.run import Run
from ftpipe.stages.runner import RunOptions
from ftpipe.stages.train import Pause
from ftpipe.training.loop import OnStep
from ftpipe.training.signals import scheduler_signals

_EXPORT_VARIANTS = ("export.quantization", "export.precision")
# Slurm follows SIGTERM with the warning signal or with SIGKILL, so only a stray SIGTERM waits this long.
_GRACE_SECONDS = 600.0


@dataclass(frozen=True)
class TrialResult:
    """A trial's outcome, as plain data that can be sent back from another process."""

    title: str
    # The exit status.
    status: int = 0
    error: str = ""
    # A finished trial's folder, run.json and config.yaml. Trials with the same training key share a folder.
    path: str | None = None
    record: dict[str, Any] = field(default_factory=dict)
    config_text: str = ""
    # This trial's values of the swept settings.
    swept: dict[str, Any] = field(default_factory=dict)
    # The name of the held-out figure that a search optimizes.
    figure: str = ""

    def __float__(self) -> float:
        """Return the value that Optuna minimizes."""
        return self.run.cost(self.figure)

    @property
    def paused(self) -> dict[str, Any] | None:
        """Return the step and held-out metrics at which successive halving paused the trial, or None."""
        return self.record.get("paused")

    @property
    def run(self) -> RunMetrics:
        """Return the run's results as of this trial's end, even if a later trial reused the same folder."""
        run = RunMetrics(Path(self.path or ""), cast(RunRecord, {**self.record, "swept": self.swept}))
        run.config_text = self.config_text
        if self.paused:
            run.result = self.paused
        return run


@dataclass(frozen=True)
class Trial:
    """The function that Hydra's launcher calls with each trial's number and overrides."""

    app: HydraApp
    sweep: Sweep
    # The user's working directory, which relative paths refer to.
    folder: Path
    # A shared folder, in which parallel trials claim cores and cards, and a search's trials leave their results.
    scratch: Path
    on_step: OnStep | None = None
    # In a round of halving, the share of the steps after which the trial pauses.
    share: float | None = None

    def __call__(self, number: int, lines: list[str]) -> TrialResult:
        if self.sweep.halving:
            number = int(lines[0].partition("=")[2])
            lines = self.sweep.trials[number]
        typed = parse_overrides(lines, self.app.parser, sweep=False)
        swept = {each.key: each.value for each in typed if each.key in self.sweep.params}
        result = replace(self._run(number, lines), swept=swept, figure=self.sweep.figure)
        if self.sweep.is_search:
            write_json(self.scratch / f"{number:08}.json", asdict(result))
            self._check_comparable()
        return result

    def _check_comparable(self) -> None:
        """End a search whose trials turn out to be measured on different tokens, since it would follow their scale."""
        results = (TrialResult(**read_json(path) or {}) for path in self.scratch.glob("*.json"))
        if len({each.run.meaning_of(each.figure) for each in results if each.path}) > 1:
            raise InputError(UNEVEN_TOKENS)

    def _run(self, number: int, lines: list[str]) -> TrialResult:
        swept = [line.lstrip("+") for line in lines if line.lstrip("+").partition("=")[0] in self.sweep.params]
        title = " ".join([f"Trial {number + 1} of {self.sweep.size}:", *swept])
        launcher = self.sweep.launcher
        is_job, label = launcher.logs is not None, f"[{number + 1}] " if launcher.at_once > 1 else ""

        def run() -> dict[str, Any]:
            slot = label and take_slot(self.scratch, launcher.at_once, launcher.cores, launcher.accelerators)
            Display(label=label).info(f"\n{title} (on {slot})" if label else f"\n{title}")
            os.chdir(self.folder)
            composed = compose(self.app, lines, self.sweep.excused, of_recipe=self.sweep.of_recipe)
            # Trials that differ only in these settings would share a folder, and overwrite each other's export.
            variants = [str(value_of(composed.config, key)) for key in _EXPORT_VARIANTS if key in self.sweep.params]
            pause = Pause(self.share) if self.share else None
            options = RunOptions(is_trial=True, label=label, on_step=self.on_step, pause=pause)
            composed = replace(composed, is_length_swept=any(key in self.sweep.params for key in LENGTH_SETTINGS))
            return run_composed(replace(composed, name="-".join([composed.name, *variants])), options)

        try:
            record = run_as_job(run) if is_job else run()
        except (KeyboardInterrupt, Exception) as error:
            if isinstance(error, KeyboardInterrupt) and not is_job:
                raise
            if not isinstance(error, FtpipeError | KeyboardInterrupt):
                traceback.print_exc()
            outcome = ExitStatus.of(error)
            Display(label=label).error(outcome.message)
            return TrialResult(title, outcome.status, outcome.message)
        finally:
            release_memory()
        config_text = Run(Path(record["path"])).config_text if record["path"] else ""
        return TrialResult(title, path=record["path"], record=record, config_text=config_text)


def run_as_job(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Run a trial as a submitit job, with one rank per Slurm task. A checkpoint is saved before a requeue."""
    from submitit import JobEnvironment
    from submitit.core.utils import UncompletedJobError

    if JobEnvironment().num_tasks > 1 and external_ranks() == 1:
        raise InputError(
            "Only Slurm's tasks can train together. With this launcher, keep hydra.launcher.tasks_per_node=1 "
            "and set engine.processes_per_node."
        )
    if is_follower():
        return on_first_rank(run)
    warning = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    # submitit's handler requeues and exits at once, so it is held back until the checkpoint is written.
    requeue = signal.getsignal(warning)
    assert callable(requeue)
    with scheduler_signals(signal.SIGTERM, warning) as signals:
        try:
            return on_first_rank(run)
        except (KeyboardInterrupt, Exception) as error:
            # Slurm signals child processes too, whose death may be noticed first.
            if not (sent := [number for number in signals.received if number in signals.numbers]):
                raise
            Display().info(f"The job got {signal.Signals(sent[0]).name}. {ExitStatus.of(error).message}")
            # scancel sends SIGTERM alone, and a cancelled job must not come back.
            if not signals.wait_for(warning, _GRACE_SECONDS):
                raise
        try:
            requeue(warning, None)
        except (UncompletedJobError, subprocess.SubprocessError) as error:
            raise FtpipeError(
                f"{first_line(error)} Run the same command to continue, "
                "with a higher hydra.launcher.timeout_min or max_num_timeout if the job ran out of time."
            ) from None
    raise AssertionError("submitit's handler exits")
