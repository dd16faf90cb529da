"""bitsandbytes' optimizers under FSDP. They know nothing of sharded tensors, so each is given a plain stand-in."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ftpipe.backends.torch.engines.shards import Shard
from ftpipe.backends.torch.tensors import assign, local, whole

# bitsandbytes gives so many moments one scale, and leaves smaller tensors than the second figure in fp32.
_BLOCK, _SMALLEST_QUANTIZED = 256, 4096


class StandIns:
    """Where all ranks' rows are whole blocks, a stand-in is this rank's rows. Otherwise every rank updates the whole
    tensor. Either way the moments are rounded as in one process, so any engine can resume them.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], ranks: int) -> None:
        self._is_split = {each: _splits_into_blocks(each.shape, ranks) for each in parameters}
        self.of = {each: nn.Parameter(self._pick(each)(each.detach())) for each in self._is_split}

    @torch.no_grad()
    def step(self, optimizer_step: Callable[[], object]) -> None:
        for each, stand_in in self.of.items():
            stand_in.data, stand_in.grad = self._pick(each)(each.detach()), self._pick(each)(each.grad)
        optimizer_step()
        for each, stand_in in self.of.items():
            each.grad = stand_in.grad = None
            if not self._is_split[each]:
                assign(each, stand_in.data)

    def state_shard(self, parameter: nn.Parameter, kind: str, value: Tensor) -> Shard:
        if not self._is_split[parameter] or kind == "step":
            return Shard.of(value)
        start = Shard.of(parameter).start
        if kind.startswith("absmax"):
            return Shard(value, start // _BLOCK, torch.Size([-(-parameter.numel() // _BLOCK)]))
        return Shard(value, start, parameter.shape)

    def _pick(self, parameter: nn.Parameter) -> Callable[..., Tensor]:
        return local if self._is_split[parameter] else whole


def _splits_into_blocks(shape: torch.Size, ranks: int) -> bool:
    each = -(-shape[0] // ranks) * math.prod(shape[1:])
    return each % _BLOCK == 0 and shape.numel() - each * (ranks - 1) >= _SMALLEST_QUANTIZED
