"""What a sweep's launcher needs: nothing for Hydra's own, and a few checks before jobs wait in a queue."""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.overrides import quoted
from ftpipe.hardware.devices import ACCELERATORS
from ftpipe.hardware.selection import choose_device, usable_cores
from ftpipe.hardware.settings import ONE_TRIAL_AT_A_TIME
from ftpipe.pipeline.applicability import (
    enforce_facts,
)
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import count
from ftpipe.runs.settings import Config

# Each holds a model of its own in the same memory.
_ON_A_CPU = 2
_NO_ACCOUNTING = (
    "This cluster's sacct knows no jobs, as submitit will say now and then. Jobs run as usual, but one that is "
    "cancelled or killed goes unnoticed: if squeue lists none and this command still waits, stop it and run it again."
)


@dataclass(frozen=True)
class Launcher:
    # Overrides that go after the user's own.
    lines: list[str]
    # Where submitit keeps each job's logs. None under any other launcher.
    logs: Path | None = None
    warning: str = ""
    # How many trials share this machine at a time.
    at_once: int = 1
    # What they share out: the cores, and how many accelerators there are of each kind.
    cores: list[int] = field(default_factory=usable_cores)
    accelerators: dict[str, int] = field(default_factory=dict)


def plan_launcher(app: HydraApp, lines: Sequence[str], trials: Sequence[Config]) -> Launcher:
    # The nodes read their work from this folder, so it goes beside the results, which they must reach anyway.
    folder = user_path(trials[0].output or "runs").absolute() / "jobs"
    lasting = [f"hydra.sweep.dir={quoted(str(folder))}", "hydra.sweep.subdir=."]
    settings, _ = app.plugin_settings([*lasting, *lines])
    if "joblib" in settings["_target_"]:
        return _in_parallel(settings["n_jobs"], trials)
    if "submitit_folder" not in settings:
        return Launcher([])
    tasks = settings["nodes"] * settings["tasks_per_node"]
    if tasks > 1 and not all(config.engine.is_distributed for config in trials):
        raise InputError(
            f"hydra.launcher.nodes and tasks_per_node ask for {tasks} tasks, but engine=single uses one. "
            "Add engine=ddp, or ask for one task."
        )
    if settings.get("signal_delay_s", 0) >= settings["timeout_min"] * 60:
        raise InputError(
            f"hydra.launcher.timeout_min={settings['timeout_min']} leaves no time to train, since a job stops "
            f"signal_delay_s={settings['signal_delay_s']} seconds early. Raise the first or lower the second."
        )
    if settings["_target_"].endswith("SlurmLauncher") and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError(
            "Slurm's sbatch and srun are not on the PATH. Run this on the cluster's login node, "
            "or try it here with hydra/launcher=submitit_local."
        )
    unset = [line for line in lasting if not any(own.startswith(line.partition("=")[0]) for own in lines)]
    is_blind = settings["_target_"].endswith("SlurmLauncher") and _lacks_accounting()
    return Launcher(unset, Path(settings["submitit_folder"].replace("%j", "JOB_ID")), _NO_ACCOUNTING * is_blind)


def _lacks_accounting() -> bool:
    if not shutil.which("sacct"):
        return True
    return b"storage is disabled" in subprocess.run(["sacct", "--jobs=1"], capture_output=True).stderr


def _in_parallel(asked: int, trials: Sequence[Config]) -> Launcher:
    for config in trials:
        enforce_facts(config, {ONE_TRIAL_AT_A_TIME: False})
    if any(config.engine.nodes > 1 for config in trials):
        raise InputError("Parallel trials share one machine. For several nodes, use hydra/launcher=slurm.")
    devices = [choose_device(settings, must_exist=False) for settings in {config.device for config in trials}]
    found = {device.kind: device.count for device in devices if device.count}
    shared = ((ACCELERATORS[kind].noun, number) for kind, number in found.items())
    unit, units = next(shared, ("core", len(usable_cores())))
    most = max(units // max(config.engine.processes_per_node or 1 for config in trials), 1)
    if asked == 0 or asked > most:
        raise InputError(
            f"hydra.launcher.n_jobs={asked} must be from 1 to {most}, since trials share no {unit} and this machine "
            f"has {count(units, unit)}."
        )
    at_once = asked if asked > 0 else most if found else min(most, _ON_A_CPU)
    # After some cached trials, joblib would hand one process several at a time.
    lines = [f"hydra.launcher.n_jobs={at_once}", "hydra.launcher.batch_size=1"]
    return Launcher(lines, at_once=at_once, accelerators=found)
