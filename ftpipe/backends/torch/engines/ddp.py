"""DistributedDataParallel: every rank holds the whole model."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ftpipe.backends.torch.engines.distributed import DistributedEngine


class _Touch(nn.Module):
    """A loss of nothing that reaches every parameter."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.touched = nn.ParameterList(parameters)

    def forward(self) -> Tensor:
        return torch.stack([each.sum() for each in self.touched]).sum() * 0


class Ddp(DistributedEngine):
    """Ranks run their micro-batches alone, however many, and may retry them. DDP then reduces the gradients once."""

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        self._reducer().backward()
        # DDP averages, and each rank's loss was already divided by the whole step's tokens.
        own, norm = super().unscale_gradients(loss, loss_scale / self._ranks.size)
        return self._ranks.all_reduce(own)[0], self._ranks.broadcast(norm)

    def zero_grad(self) -> None:
        # They are views of DDP's buckets, and so take no memory of their own.
        self._adamw.zero_grad(set_to_none=False)

    def save(self, folder: Path) -> None:
        if self._ranks.rank == 0:
            super().save(folder)

    def _place(self) -> None:
        self._method.prepare(self._root, self._on_first_rank)
        trainable = [each for each in self._root.parameters() if each.requires_grad]
        self._reducer = DistributedDataParallel(_Touch(trainable), gradient_as_bucket_view=True)
