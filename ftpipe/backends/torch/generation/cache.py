"""What a model's layers remember of each answer, in slots that are written in place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.layout import LayerStates
from ftpipe.backends.torch.tensors import to_device

_SMALLEST_GROWTH = 64
# A layer, and which of the two tensors that it carries.
_Part = tuple[nn.Module, int]


class Prefilled(NamedTuple):
    length: int
    # One for each of the cache's stacks.
    stacks: list[Tensor]


class SlotCache:
    """Layers' tensors of one shape are stacked, so that filling a slot takes a copy or two, and not two for each layer.

    Keys and values are (layers, slots, heads, tokens, size), and a recurrent state is (layers, slots, ...).
    """

    def __init__(
        self, example: LayerStates, attention_layers: set[nn.Module], prefix: LayerStates, *, has_static_shapes: bool
    ) -> None:
        self._has_static_shapes = has_static_shapes
        groups: dict[tuple[bool, torch.Size, torch.dtype], list[_Part]] = {}
        for module, pair in example.items():
            for which, each in enumerate(pair):
                has_tokens = module in attention_layers
                groups.setdefault((has_tokens, each.shape[has_tokens:], each.dtype), []).append((module, which))
        self._groups = [(has_tokens, parts) for (has_tokens, _, _), parts in groups.items()]
        # Held once for all slots, as (heads, tokens, size).
        self.prefix = {
            module: [each.transpose(0, 1).contiguous() for each in pair]
            for module, pair in prefix.items()
            if module in attention_layers
        }
        self.lengths: list[int] = []
        self._stacks: list[Tensor] = []
        self._views: dict[_Part, Tensor] = {}
        self._capacity = self._longest = 0

    def __getitem__(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        return self._views[module, 0], self._views[module, 1]

    def cut(self, kept: LayerStates, tokens: Sequence[np.ndarray], lengths: Sequence[int]) -> list[Prefilled]:
        """Cut what a packed forward has kept into its prompts. `tokens` has each one's places there."""
        stacks = [torch.stack([kept[module][which] for module, which in parts]) for _, parts in self._groups]

        def own(places: Tensor) -> list[Tensor]:
            pairs = zip(self._groups, stacks, strict=True)
            return [each.index_select(1, places).transpose(1, 2) if has else each for (has, _), each in pairs]

        device = stacks[0].device
        return [Prefilled(length, own(to_device(each, device))) for each, length in zip(tokens, lengths, strict=True)]

    def bytes_per_slot(self, example: Prefilled, tokens: int) -> int:
        pairs = zip(self._groups, example.stacks, strict=True)
        return sum(each.nbytes // each.shape[2] * tokens if has else each.nbytes for (has, _), each in pairs)

    def open(self, count: int, example: Prefilled, longest: int) -> None:
        self.lengths, self._longest = [0] * count, longest
        for (has_tokens, _), each in zip(self._groups, example.stacks, strict=True):
            blank = each[:, :, :0] if has_tokens else each
            self._stacks.append(each.new_zeros(len(each), count, *blank.shape[1:]))

    def place(self, slot: int, prefilled: Prefilled) -> None:
        for at, ((has_tokens, _), own) in enumerate(zip(self._groups, prefilled.stacks, strict=True)):
            if has_tokens:
                self.make_room(own.shape[2])
            stack = self._stacks[at]
            if self._has_static_shapes:
                # A Gaudi compiles a graph for each size and offset of a view. So whole slots are copied, by index.
                padded = functional.pad(own, (0, 0, 0, self._capacity - own.shape[2])) if has_tokens else own
                stack.index_copy_(1, _as_index(slot, stack), padded[:, None])
            elif has_tokens:
                stack[:, slot, :, : own.shape[2]] = own
            else:
                stack[:, slot] = own
        self.lengths[slot] = prefilled.length

    def move(self, source: int, target: int) -> None:
        length, pairs = self.lengths[source], zip(self._groups, self._stacks, strict=True)
        if self._has_static_shapes:
            stacks = [each.index_select(1, _as_index(source, each))[:, 0] for each in self._stacks]
        else:
            stacks = [each[:, source, :, :length] if has else each[:, source] for (has, _), each in pairs]
        self.place(target, Prefilled(length, stacks))

    def make_room(self, tokens: int) -> None:
        """Double at a time, since most answers end long before their limit. Masked places must hold numbers."""
        if tokens <= self._capacity:
            return
        more = max(min(2 * tokens + _SMALLEST_GROWTH, self._longest), tokens) - self._capacity
        self._capacity += more
        self._views.clear()
        for at, (has_tokens, parts) in enumerate(self._groups):
            if has_tokens:
                self._stacks[at] = functional.pad(self._stacks[at], (0, 0, 0, more)).contiguous()
            self._views.update(zip(parts, self._stacks[at].unbind(), strict=True))


def _as_index(slot: int, stack: Tensor) -> Tensor:
    return to_device(np.array([slot]), stack.device)
