"""One more token in each slot: attention over the cache, and a recurrent layer's states."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.generation.cache import SlotCache
from ftpipe.backends.torch.layout import DecodeLayout
from ftpipe.backends.torch.tensors import to_device


class SlotStep(DecodeLayout):
    def __init__(self, cache: SlotCache, lengths: list[int], width: int, known: int, device: torch.device) -> None:
        """`lengths` are the slots' own tokens so far, after the `known` prefix. Attention looks at `width` of them."""
        super().__init__([1] * len(lengths), [[slot] for slot in range(len(lengths))], device, [])
        self.starts = [known + length for length in lengths]
        self._cache, self._width, self._known = cache, width, known
        self._places = np.array(lengths)

    def states(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        first, second = self._cache[module]
        return first[: len(self.starts)], second[: len(self.starts)]

    def attend(
        self,
        module: nn.Module,
        tensors: tuple[Tensor, Tensor, Tensor],
        scale: float,
        reach: tuple[int | None, int | None],
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        (query, key, value), (keys, values), slots = tensors, self._cache[module], len(self.starts)
        for cached, new in ((keys, key), (values, value)):
            # A Gaudi writes in place only so. Assigning by index, or to a strided view, copies the layer's whole cache.
            _, heads, capacity, size = cached.shape
            cached.view(-1, size).index_copy_(0, self.once(SlotStep._new_rows, heads, capacity), new.reshape(-1, size))
        keys, values = keys[:slots, :, : self._width], values[:slots, :, : self._width]
        # The heads that share a key head stand in place of tokens, so no key is repeated.
        query = query.reshape(slots, keys.shape[1], -1, query.shape[-1])
        mask = self.once(SlotStep._mask, *reach, query.dtype)
        if not (self._known or softcap or sinks is not None):
            output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return output.reshape(slots, -1, output.shape[-1])
        query = query * scale
        # In this order the product is a third quicker on a CPU.
        scores = (keys @ query.mT).mT
        if self._known:
            # All slots meet the prefix in one product.
            prefix_keys, prefix_values = self._cache.prefix[module]
            scores = torch.cat([_by_slot(_by_head(query) @ prefix_keys.mT, slots), scores], -1)
        scores = (torch.tanh(scores.float() / softcap) * softcap if softcap else scores.float()).add_(mask)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, *query.shape[1:3], 1).expand(slots, -1, -1, -1)], -1)
        weights = scores.softmax(-1).to(values.dtype)
        output = weights[..., self._known : self._known + self._width] @ values
        if self._known:
            output += _by_slot(_by_head(weights[..., : self._known]) @ prefix_values, slots)
        return output.reshape(slots, -1, output.shape[-1])

    def _new_rows(self, heads: int, capacity: int) -> Tensor:
        """Return the new tokens' rows in a layer's cache, viewed as (slots * heads * capacity, size)."""
        firsts = np.arange(len(self._places) * heads) * capacity
        return to_device(firsts + self._places.repeat(heads), self.device)

    def _mask(self, window: int | None, chunk: int | None, dtype: torch.dtype) -> Tensor:
        own, seen = np.array(self.starts)[:, None], np.arange(self._known + self._width)
        first = np.maximum(own - window + 1 if window else 0, own - own % chunk if chunk else 0)
        mask = np.where((first <= seen) & (seen <= own), 0, -np.inf).astype(np.float32)
        return to_device(mask[:, None, None], self.device).to(dtype)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _by_slot(tensor: Tensor, slots: int) -> Tensor:
    return tensor.unflatten(1, (slots, -1)).transpose(0, 1)
