"""What the engines with several ranks share. Only the first rank touches files, so nodes need no shared disk."""

from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor, nn

from ftpipe.backends.job import Job
from ftpipe.backends.torch.compiling import blocks_of
from ftpipe.backends.torch.devices.base import Cpu
from ftpipe.backends.torch.engines.process_group import ProcessGroup
from ftpipe.backends.torch.engines.single import Engine
from ftpipe.backends.torch.loading import settle
from ftpipe.backends.torch.methods.osft import Factors, decompose
from ftpipe.backends.torch.micro_batches import LossModel
from ftpipe.models.tensor_files import write_tensors
from ftpipe.pipeline.errors import InputError


class DistributedEngine(Engine):
    def __init__(self, root: LossModel, job: Job, hardware: Cpu, ranks: ProcessGroup) -> None:
        self._ranks = ranks
        super().__init__(root, job, hardware)

    def _settled_parts(self) -> Iterator[nn.Module]:
        """Each block and then the rest, brought from the mapped file to the device, to be sharded before the next."""
        blocks = blocks_of(self._root.model)
        if not blocks:
            raise InputError(f"engine={self._job.engine.name} finds no blocks to shard in this model. Use engine=ddp.")
        done: set[nn.Module] = set()
        for part in [*blocks, self._root]:
            settle([module for module in part.modules() if module not in done], self._job, self._hardware.device)
            if self._subspaces:
                self._subspaces.split(part, self._shared_factors)
            done |= {*part.modules()}
            yield part

    def _shared_factors(self, weight: Tensor) -> Factors:
        u, s, v = map(self._ranks.broadcast_tensor, [None] * 3 if self._ranks.rank else decompose(weight))
        return u, s, v

    def _stored(self, path: Path, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        own = ((name, None) for name in sorted(names)) if self._ranks.rank else super()._stored(path, names)
        return ((name, self._ranks.broadcast_tensor(value)) for name, value in own)

    def _save_gathered(self, path: Path, blanks: dict[str, Tensor], gather: Callable[[str], Tensor]) -> None:
        """Every rank gathers each tensor, and holds one at a time."""
        write_tensors(None if self._ranks.rank else path, blanks, gather)
