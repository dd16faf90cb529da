"""What the engines with several ranks share."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from ftpipe.backends.job import Job
from ftpipe.backends.torch.compiling import blocks_of
from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.engines.storage import SharedStorage
from ftpipe.backends.torch.loading import settle
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.micro_batches import LossModel
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.pipeline.errors import InputError


class DistributedEngine(Engine):
    def __init__(
        self, root: LossModel, method: TorchMethod, job: Job, hardware: TorchDevice, ranks: ProcessGroup
    ) -> None:
        self._ranks = ranks
        super().__init__(root, method, job, hardware)
        self.storage = SharedStorage(ranks, is_sharded=job.engine.needs_lockstep)

    def _settled_parts(self) -> Iterator[nn.Module]:
        """Move each block and then the rest to the device, and yield it, so that it is sharded before the next."""
        blocks = blocks_of(self._root.model)
        if not blocks:
            raise InputError(f"engine={self._job.engine.name} finds no blocks to shard in this model. Use engine=ddp.")
        done: set[nn.Module] = set()
        for part in [*blocks, self._root]:
            own = [module for module in part.modules() if module not in done]
            settle(self._root.model, own, self._job, self._hardware.device)
            self._method.prepare(part, self._on_first_rank)
            done |= {*part.modules()}
            yield part

    def _on_first_rank(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        own = () if self._ranks.rank else compute()
        length = self._ranks.broadcast(len(own))
        return tuple(map(self._ranks.broadcast_tensor, own or [None] * length))
