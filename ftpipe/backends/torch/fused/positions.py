"""Layers that treat each position by itself can run on some positions at a time, or on some only."""

from collections.abc import Callable

import torch
from torch import Tensor

Forward = Callable[[Tensor], Tensor]


def in_tiles(forward: Forward, size: Callable[[], int], inputs: Tensor) -> Tensor:
    """Run a row that exceeds the token budget in tiles, so that the backward's wide tensors are one tile's."""
    tiles = -(-inputs.shape[-2] // size())
    return forward(inputs) if tiles <= 1 else torch.cat([forward(each) for each in inputs.chunk(tiles, -2)], -2)


def where_needed(forward: Forward, needed: Callable[[], Tensor | None], inputs: Tensor) -> Tensor:
    """Compute the positions that are needed, and leave zeros at the others."""
    if (places := needed()) is None:
        return forward(inputs)
    outputs = forward(inputs.index_select(-2, places))
    return outputs.new_zeros(*inputs.shape[:-1], outputs.shape[-1]).index_copy(-2, places, outputs)
