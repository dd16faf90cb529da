"""What the engines with several ranks share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from ftpipe.backends.job import Job
from ftpipe.backends.token_budget import SHARE_FOR_GATHERED_WEIGHTS
from ftpipe.backends.torch.compiling import blocks_of
from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.engines.storage import SharedStorage
from ftpipe.backends.torch.loading import settle
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.micro_batches import LossModel
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensors import full_shape
from ftpipe.pipeline.errors import InputError


class DistributedEngine(Engine):
    def __init__(
        self, root: LossModel, method: TorchMethod, job: Job, hardware: TorchDevice, ranks: ProcessGroup
    ) -> None:
        self._ranks = ranks
        super().__init__(root, method, job, hardware)
        self.storage = SharedStorage(ranks, is_sharded=job.engine.needs_lockstep)

    def keeping_weights_gathered(self, free_bytes: Callable[[], int]) -> AbstractContextManager[None]:
        if not self._job.engine.shards_weights:
            return nullcontext()
        fits = self._gathered_bytes() <= free_bytes() * SHARE_FOR_GATHERED_WEIGHTS
        # A rank that gathered again would wait for ever for one that did not.
        return self._without_resharding() if all(self._ranks.all_gather(fits)) else nullcontext()

    def _gathered_bytes(self) -> int:
        return sum(full_shape(each).numel() * each.element_size() for each in self._root.parameters())

    def _without_resharding(self) -> AbstractContextManager[None]:
        """Keep each block gathered once it has run, and release them all at the end."""
        return nullcontext()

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
