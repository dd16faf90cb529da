"""Finds a model's token mixers, the layers that mix positions, and keeps packed sequences separate in them.

Gated DeltaNet has a packed implementation. Any other causal mixer runs its original forward on unpacked rows.
"""

import inspect
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import GradientCheckpointingLayer, PreTrainedModel

from ftpipe.backends.self_check import NO_SHARED_STATE
from ftpipe.backends.torch.forward_overrides import Forward, blocks_of
from ftpipe.backends.torch.mixers.delta_net import delta_net, is_delta_net, kernel_for
from ftpipe.backends.torch.packed_layout import CannotPack, PackedLayout
from ftpipe.backends.torch.tensor_ops import to_device
from ftpipe.models.layers import decoder_of

# A layer that mixes tokens needs a cache for generation, so its forward takes one of these arguments.
_MEMORIES = {"cache", "cache_params", "past_key_values", "past_key_value", "layer_past", "state"}
# A padded batch may have this share of padding, or this many padding tokens, before it is split in two.
_PADDING_SHARE, _FREE_PADDING = 0.125, 64


class PackedMixers:
    """Replacement forwards for a model's token-mixing layers, used while sequences are packed."""

    def __init__(self, mixers: list[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        # Not every block passes its arguments on, so this is set before a micro-batch's forward and its backward.
        self.layout: PackedLayout | None = None
        self.forwards: dict[nn.Module, Forward] = {}
        self.can_share_prefixes, self.uses_fla = True, False
        kinds: dict[type, bool] = {}
        for module in mixers:
            if type(module) not in kinds:
                kinds[type(module)] = is_delta_net(module)
            if kinds[type(module)]:
                kernel = kernel_for(module, device, dtype)
                packed = partial(delta_net, module, kernel)
                self.uses_fla |= kernel is not None
            else:
                packed = partial(row_by_row if uses_attention_interface(module) else restacked, module)
                self.can_share_prefixes = False
            self.forwards[module] = partial(self._forward, module, packed)

    def _forward(self, module: nn.Module, packed: Forward, /, *args: Any, **kwargs: Any) -> Any:
        assert self.layout is not None
        if any(self.layout.starts) and not self.can_share_prefixes:
            raise CannotPack(NO_SHARED_STATE)
        self.layout.layers_seen.add(module)
        kwargs.pop("ftpipe_layout", None)
        return packed(self.layout, *args, **kwargs)


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def replaceable_attention(model: Any) -> list[nn.Module]:
    """Return the attention layers to use packed attention in, or none if any is sparse or has a position bias."""
    layers = [module for module in decoder_of(model).modules() if uses_attention_interface(module)]
    return [] if any(map(_works_on_pairs, layers)) else layers


def token_mixers(model: Any) -> list[nn.Module]:
    """Return the layers that mix token positions but cannot use packed attention, such as Mamba layers."""
    blocks, ours, found = set(blocks_of(model)), set(replaceable_attention(model)), []

    def search(module: nn.Module) -> None:
        is_block = module in blocks or isinstance(module, GradientCheckpointingLayer | PreTrainedModel)
        if not is_block and _has_memory(module) and ours.isdisjoint(module.modules()):
            found.append(module)
        else:
            for child in module.children():
                search(child)

    search(decoder_of(model))
    return list(dict.fromkeys(found))


def _works_on_pairs(layer: nn.Module) -> bool:
    makes_bias = "position_bias" in inspect.unwrap(type(layer).forward).__code__.co_varnames
    indexers = (part for part in layer.children() if _has_memory(part))
    return makes_bias or any("attention_mask" in inspect.signature(part.forward).parameters for part in indexers)


def _has_memory(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    takes_one = not _MEMORIES.isdisjoint(inspect.signature(type(module).forward).parameters)
    return takes_one or any(isinstance(child, nn.Conv1d) for child in module.children())


class _Stacks:
    """The packed rows regrouped into right-padded batches of similar lengths."""

    def __init__(self, layout: PackedLayout) -> None:
        lengths, offsets = np.array(layout.own_lengths), np.array(layout.offsets)
        groups: list[list[int]] = [[]]
        for row in np.argsort(-lengths, kind="stable").tolist():
            together = lengths[[*groups[-1], row]]
            if (together[0] - together).sum() > max(_PADDING_SHARE * together.sum(), _FREE_PADDING):
                groups.append([])
            groups[-1].append(row)
        # For each padded batch, the packed token at each (row, column). Padding repeats a row's last token.
        self.tokens: list[Tensor] = []
        first_places, size = np.empty_like(lengths), 0
        for rows in groups:
            width = lengths[rows[0]]
            index = offsets[rows, None] + np.minimum(np.arange(width), lengths[rows, None] - 1)
            self.tokens.append(to_device(index, layout.device))
            first_places[rows] = size + width * np.arange(len(rows))
            size += index.size
        # Each packed token's index in the flattened and concatenated batches.
        places = np.repeat(first_places - offsets[:-1], lengths) + np.arange(offsets[-1])
        self.places = to_device(places, layout.device)


def restacked(module: nn.Module, layout: PackedLayout, *args: Any, **kwargs: Any) -> Any:
    """Run a mixer's original forward on the packed rows regrouped into right-padded batches, and repack the output."""
    tokens, forward = layout.offsets[-1], partial(type(module).forward, module)
    if any(isinstance(each, Tensor) and each.shape[2:] == (tokens, tokens) for each in tree_leaves((args, kwargs))):
        raise CannotPack("its attention does not go through transformers' attention interface")
    if len(layout.paths) == 1:
        return forward(*args, **kwargs)
    stacks, results = layout.once(_Stacks), []
    for index in stacks.tokens:
        own_args, own_kwargs = tree_map_only(Tensor, partial(_stacked, index, tokens), (args, kwargs))
        results.append(forward(*own_args, **own_kwargs))
    if isinstance(results[0], tuple):
        return tuple(_packed(parts, stacks) for parts in zip(*results, strict=True))
    return _packed(results, stacks)


def row_by_row(module: nn.Module, layout: PackedLayout, *args: Any, **kwargs: Any) -> Any:
    """Run an attention layer's original forward on each packed row separately, with that row's part of the mask."""
    results = []
    for start, stop in pairwise(layout.offsets):
        own = partial(_of_row, slice(start, stop), layout.offsets[-1])
        own_args, own_kwargs = tree_map_only(Tensor, own, (args, kwargs))
        results.append(type(module).forward(module, *own_args, **own_kwargs))
    outputs, *others = zip(*results, strict=True)
    return torch.cat(outputs, 1), *map(_picked_keys, others)


def _picked_keys(parts: Any) -> Tensor | None:
    """Concatenate each sequence's sparse-attention key indices, padded with -1, for later layers to reuse."""
    if not all(isinstance(part, Tensor) and part.dim() == 3 and not part.is_floating_point() for part in parts):
        return None
    most = max(part.shape[2] for part in parts)
    return torch.cat([functional.pad(part, (0, most - part.shape[2]), value=-1) for part in parts], 1)


def _of_row(row: slice, tokens: int, argument: Tensor) -> Tensor:
    if argument.shape[2:] == (tokens, tokens):
        return argument[..., row, row]
    if argument.shape == (1, tokens + 1):
        # Sparse attention's mask is a cumulative token count, from zero.
        return argument[:, : row.stop - row.start + 1]
    return argument[:, row] if argument.shape[:2] == (1, tokens) else argument


def _stacked(index: Tensor, tokens: int, argument: Tensor) -> Tensor:
    if argument.shape[:2] != (1, tokens):
        return argument
    return argument.squeeze(0).index_select(0, index.flatten()).unflatten(0, index.shape)


def _packed(parts: Any, stacks: _Stacks) -> Tensor | None:
    """Convert the outputs of padded batches back to packed order, or return None if they are not per token."""
    pairs = zip(parts, stacks.tokens, strict=True)
    if not all(isinstance(part, Tensor) and part.shape[:2] == index.shape for part, index in pairs):
        return None
    return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, stacks.places).unsqueeze(0)
