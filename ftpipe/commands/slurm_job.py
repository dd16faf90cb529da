"""A trial as a submitit job: its tasks are the ranks, and it saves before it is requeued."""

import signal
import subprocess
from collections.abc import Callable
from typing import Any

from submitit import JobEnvironment
from submitit.core.utils import UncompletedJobError

from ftpipe.commands.run import on_first_rank
from ftpipe.distributed.external import external_ranks, is_follower
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.pipeline.errors import FtpipeError, InputError, first_line
from ftpipe.reports.console import Display
from ftpipe.training.signals import scheduler_signals

# Slurm follows SIGTERM with the warning signal or with SIGKILL, so only a stray SIGTERM waits this long.
_GRACE_SECONDS = 600.0


def run_as_job(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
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
