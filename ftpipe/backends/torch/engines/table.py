import os
import sys
from pathlib import Path

from ftpipe.backends.job import Job
from ftpipe.backends.torch.devices.base import Cpu
from ftpipe.backends.torch.engines.process_group import ProcessGroup
from ftpipe.backends.torch.engines.single import Engine
from ftpipe.backends.torch.micro_batches import LossModel


def open_engine(root: LossModel, job: Job, hardware: Cpu, ranks: ProcessGroup | None) -> Engine:
    if ranks is None:
        return Engine(root, job, hardware)
    if job.engine.name == "ddp":
        from ftpipe.backends.torch.engines.ddp import Ddp

        return Ddp(root, job, hardware, ranks)
    if job.engine.name == "fsdp":
        from ftpipe.backends.torch.engines.fsdp import Fsdp

        return Fsdp(root, job, hardware, ranks)
    os.environ["DS_ACCELERATOR"] = job.device.kind
    # On a CPU, DeepSpeed builds an extension with ninja, which is beside python even if no environment is activated.
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    from ftpipe.backends.torch.engines.zero import Zero

    return Zero(root, job, hardware, ranks)
