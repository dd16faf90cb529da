"""One projection of all of a layer's experts: its frozen weights, and the adapter that peft holds for them."""

from typing import Any

import torch
from torch import Tensor

from ftpipe.models.experts import is_stored_transposed, stack_shapes

# bitsandbytes' kernels count in 32 bits.
_MOST_WEIGHTS_AT_ONCE = 1 << 30


class Stack:
    """Tensors are looked up at each use, since FSDP puts others there while the block runs."""

    def __init__(self, experts: Any, name: str, wrapper: Any | None) -> None:
        self._experts, self.name, self._wrapper = experts, name, wrapper
        self.count, *shape = stack_shapes(experts)[name]
        self._is_transposed = is_stored_transposed(experts)
        self.outputs, self.inputs = shape[::-1] if self._is_transposed else shape
        self.scale: float = wrapper.scaling["default"] if wrapper else 0.0
        self.experts_at_once = max(_MOST_WEIGHTS_AT_ONCE // (self.outputs * self.inputs), 1)

    def frozen(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """Return these experts' weights as (experts, outputs, inputs). 4-bit ones are unpacked, and never kept."""
        stored = getattr(self._experts, self.name)
        weights: Tensor = stored.four_bit.unpack(experts, dtype) if hasattr(stored, "four_bit") else stored[experts]
        return (weights.mT if self._is_transposed else weights).to(dtype)

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Return the adapter as (experts, rank, inputs) and (experts, outputs, rank), from peft's two matrices."""
        if self._wrapper is None:
            return None
        down, up = self._wrapper.lora_A["default"].weight, self._wrapper.lora_B["default"].weight
        return down.to(dtype).unflatten(0, (self.count, -1)), up.to(dtype).unflatten(1, (-1, self.count)).permute(
            2, 0, 1
        )

    def merged(self, dtype: torch.dtype) -> Tensor:
        """Return the weights with the adapter added, laid out as the model stores them."""
        parts = [self.frozen(run, dtype) for run in runs(self.count, self.experts_at_once)]
        weights = parts[0] if len(parts) == 1 else torch.cat(parts)
        if factors := self.factors(dtype):
            weights = torch.baddbmm(weights, factors[1], factors[0], alpha=self.scale)
        return weights.mT if self._is_transposed else weights


def runs(count: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, count)) for first in range(0, count, length)]
