"""Support for runs started by the user's own torchrun or srun, where each ftpipe process is one rank."""

import os
import re
from functools import cache
from typing import TYPE_CHECKING

from ftpipe.distributed.rpc import Call, CallResult, ExitStatus, Prefetch, Relay
from ftpipe.hardware.devices import DEVICES
from ftpipe.hardware.selection import set_environment
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.library_setup import quiet_libraries
from ftpipe.pipeline.errors import FtpipeError

if TYPE_CHECKING:
    from ftpipe.distributed.worker import Worker

_FIRST_PORT, _PORTS = 20_000, 10_000


def external_ranks() -> int:
    """Return the world size set by the user's torchrun or srun, or 1 if neither started this process."""
    if "LOCAL_RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        _translate_slurm()
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


def is_follower() -> bool:
    return external_ranks() > 1 and os.environ["RANK"] != "0"


def join() -> None:
    """Join the process group early, before downloads and tokenizing make the other ranks' rendezvous time out."""
    if external_ranks() > 1:
        with quiet_libraries(verbose=False):
            _worker()


def follow() -> int:
    """On ranks other than 0, execute rank 0's backend calls until it finishes, and return its exit status."""
    with quiet_libraries(verbose=False):
        return _worker().follow().status


def dismiss(outcome: ExitStatus) -> None:
    """On rank 0, tell the other ranks to exit with `outcome`."""
    # They wait for this message even if nothing was trained.
    if external_ranks() > 1 and not is_follower():
        _worker().dismiss(outcome)


class ExternalWorkers:
    """The ranks started by the user's own torchrun or srun. This process is rank 0 and runs the training loop."""

    def call(self, call: Call, callback: Relay | None = None, prefetch: Prefetch | None = None) -> CallResult:
        if not _worker().is_ready:
            raise FtpipeError("The ranks have failed, or were interrupted in a call. Start the command again.")
        return _worker().lead(call, callback, prefetch)

    def close(self, outcome: ExitStatus) -> None:
        """Unload the model on every rank. The processes keep running, for a sweep's next trial."""
        if _worker.cache_info().currsize and _worker().is_ready:
            self.call(Call("close"))


@cache
def _worker() -> "Worker":
    # Only rank 0 reads the config, so set the variables that every run would set.
    set_environment(DeviceSettings())
    for each in DEVICES.values():
        if each.is_expected():
            each.set_environment(None)
    from ftpipe.distributed.worker import Worker

    return Worker(None)


def _translate_slurm() -> None:
    """Set torchrun's environment variables from srun's."""
    slurm = os.environ
    # The first host of a list such as gpu[03-06,09],cpu1.
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", slurm.get("SLURM_STEP_NODELIST", "localhost"))
    assert first is not None
    slurm.setdefault("MASTER_ADDR", re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0]))
    step = int(slurm.get("SLURM_JOB_ID", "0")) * 16 + int(slurm.get("SLURM_STEP_ID", "0"))
    slurm.setdefault("MASTER_PORT", str(_FIRST_PORT + step % _PORTS))
    ranks, nodes = int(slurm["SLURM_STEP_NUM_TASKS"]), int(slurm.get("SLURM_STEP_NUM_NODES", "1"))
    slurm.update(RANK=slurm["SLURM_PROCID"], LOCAL_RANK=slurm["SLURM_LOCALID"], WORLD_SIZE=str(ranks))
    slurm.update(LOCAL_WORLD_SIZE=str(-(-ranks // nodes)))
