"""Packing for any causal mixer: its own forward runs on the rows stacked again, with padding on the right."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ftpipe.backends.torch.layout import CannotPack, Layout
from ftpipe.backends.torch.tensors import to_device

# A stack's padding may be this share of its tokens, or so few tokens that another call would cost more.
_PADDING_SHARE, _FREE_PADDING = 0.125, 64


@dataclass(frozen=True)
class _Stacks:
    # For each stack, the packed token in each of its (rows, width) places. Padding repeats a row's last token.
    tokens: list[Tensor]
    # Each packed token's place in the stacks, laid end to end.
    places: Tensor


def restacked(module: nn.Module, layout: Layout, *args: Any, **kwargs: Any) -> Any:
    tokens, forward = layout.offsets[-1], partial(type(module).forward, module)
    if any(isinstance(each, Tensor) and each.shape[2:] == (tokens, tokens) for each in tree_leaves((args, kwargs))):
        raise CannotPack("its attention does not go through transformers' attention interface")
    if len(layout.paths) == 1:
        return forward(*args, **kwargs)
    stacks, results = layout.once(_stacks), []
    for index in stacks.tokens:
        own_args, own_kwargs = tree_map_only(Tensor, partial(_stacked, index, tokens), (args, kwargs))
        results.append(forward(*own_args, **own_kwargs))
    if isinstance(results[0], tuple):
        return tuple(_packed(parts, stacks) for parts in zip(*results, strict=True))
    return _packed(results, stacks)


def row_by_row(module: nn.Module, layout: Layout, *args: Any, **kwargs: Any) -> Any:
    """Run the model's own attention on each row, with that row's square of the mask."""
    results = []
    for start, stop in pairwise(layout.offsets):
        own = partial(_of_row, slice(start, stop), layout.offsets[-1])
        own_args, own_kwargs = tree_map_only(Tensor, own, (args, kwargs))
        results.append(type(module).forward(module, *own_args, **own_kwargs))
    outputs, *others = zip(*results, strict=True)
    return torch.cat(outputs, 1), *map(_picked_keys, others)


def _picked_keys(parts: Any) -> Tensor | None:
    """Pack the keys that sparse attention picked, which later layers reuse. A short row has fewer, and -1 is none."""
    if not all(isinstance(part, Tensor) and part.dim() == 3 and not part.is_floating_point() for part in parts):
        return None
    most = max(part.shape[2] for part in parts)
    return torch.cat([functional.pad(part, (0, most - part.shape[2]), value=-1) for part in parts], 1)


def _of_row(row: slice, tokens: int, argument: Tensor) -> Tensor:
    if argument.shape[2:] == (tokens, tokens):
        return argument[..., row, row]
    if argument.shape == (1, tokens + 1):
        # Sparse attention's mask counts the tokens so far, from zero.
        return argument[:, : row.stop - row.start + 1]
    return argument[:, row] if argument.shape[:2] == (1, tokens) else argument


def _stacked(index: Tensor, tokens: int, argument: Tensor) -> Tensor:
    if argument.shape[:2] != (1, tokens):
        return argument
    return argument.squeeze(0).index_select(0, index.flatten()).unflatten(0, index.shape)


def _packed(parts: Any, stacks: _Stacks) -> Tensor | None:
    """Pack the stacks' outputs again. What is not one for each token, such as a final state, is for generation."""
    pairs = zip(parts, stacks.tokens, strict=True)
    if not all(isinstance(part, Tensor) and part.shape[:2] == index.shape for part, index in pairs):
        return None
    return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, stacks.places).unsqueeze(0)


def _stacks(layout: Layout) -> _Stacks:
    lengths, offsets = np.array(layout.own_lengths), np.array(layout.offsets)
    groups: list[list[int]] = [[]]
    for row in np.argsort(-lengths, kind="stable").tolist():
        together = lengths[[*groups[-1], row]]
        if (together[0] - together).sum() > max(_PADDING_SHARE * together.sum(), _FREE_PADDING):
            groups.append([])
        groups[-1].append(row)
    tokens, first_places, size = [], np.empty_like(lengths), 0
    for rows in groups:
        width = lengths[rows[0]]
        index = offsets[rows, None] + np.minimum(np.arange(width), lengths[rows, None] - 1)
        tokens.append(to_device(index, layout.device))
        first_places[rows] = size + width * np.arange(len(rows))
        size += index.size
    places = np.repeat(first_places - offsets[:-1], lengths) + np.arange(offsets[-1])
    return _Stacks(tokens, to_device(places, layout.device))
