"""Attention over a packed micro-batch, in which each segment sees itself and its ancestors and nothing else."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ftpipe.backends.torch.tensors import to_device

PACKED_ATTENTION = "ftpipe_packed"
# bf16 rounds to about 0.5%, and a misplaced mask is off by over 50%.
_FLASH_TOLERANCE = 0.05
KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]


@dataclass
class Layout:
    # Of the prefixes that earlier micro-batches left, then of this one's own segments.
    lengths: list[int]
    # For each of this micro-batch's segments, the numbers of those that it sees, its own last.
    paths: list[list[int]]
    device: torch.device
    inherited: list[KeysAndValues]
    # Filled with this micro-batch's own keys and values, where later ones need them.
    kept: KeysAndValues | None = None
    use_flash: bool = False
    layers_seen: set[nn.Module] = field(default_factory=set)
    _masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    @cached_property
    def for_flash(self) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
        """Return which keys to gather (None if they are in order), and where each segment's queries and keys end."""
        query_lengths = self.lengths[len(self.inherited) :]
        key_lengths = [sum(self.lengths[seen] for seen in path) for path in self.paths]
        gather = None
        if query_lengths != key_lengths:
            starts = np.cumsum([0, *self.lengths])
            ranges = [np.arange(starts[seen], starts[seen + 1]) for path in self.paths for seen in path]
            gather = to_device(np.concatenate(ranges), self.device)
        ends = to_device(np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1, dtype=np.int32), self.device)
        return gather, ends[0], ends[1], max(query_lengths), max(key_lengths)

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the additive mask for the last so many queries. It is made once for all layers."""
        if (shape := (queries, keys, window, dtype)) not in self._masks:
            hidden = torch.full((queries, keys), float("-inf"), dtype=dtype, device=self.device)
            future = hidden.triu(keys - queries + 1)
            self._masks[shape] = future + hidden.tril(keys - queries - window) if window else future
        return self._masks[shape]


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ftpipe_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layout = ftpipe_layout
    layout.layers_seen.add(module)
    # To (tokens, heads, size). Under autocast the rotary embedding can leave queries and keys wider than values.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if layout.kept is not None:
        # Gradient checkpointing calls this again, with tensors that are not part of the graph.
        layout.kept.setdefault(module, (key, value))
    keys, values = (
        [*(earlier[module][at] for earlier in layout.inherited), own] for at, own in enumerate((key, value))
    )
    size = query.shape[-1]
    scale = size**-0.5 if scaling is None else scaling
    if layout.use_flash and not softcap and size == value.shape[-1] and _suits_flash(query.dtype, size):
        return _flash(query, _joined(keys), _joined(values), layout, scale, sliding_window).unsqueeze(0), None
    # One call for each segment. One masked call for all of them would compute, and discard, all pairs of rows.
    own_lengths = layout.lengths[len(layout.inherited) :]
    keys[-1:], values[-1:] = key.split(own_lengths), value.split(own_lengths)
    outputs = []
    for queries, path in zip(query.split(own_lengths), layout.paths, strict=True):
        seen = _joined([keys[at] for at in path]), _joined([values[at] for at in path])
        outputs.append(_segment(queries, *seen, layout, scale, sliding_window, softcap))
    return _joined(outputs).unsqueeze(0), None


@cache
def flash_is_right(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Try the flash kernel against SDPA, forward and backward. Builds differ in head sizes, windows and masks."""
    if not _suits_flash(dtype, size):
        return False
    generator = torch.Generator().manual_seed(0)
    query, key, value, grad = (torch.randn(1, heads, 24, size, generator=generator) for heads in (4, 2, 2, 4))

    def results(use_flash: bool, window: int | None) -> list[Tensor]:
        q, k, v = inputs = [each.to(device, dtype).requires_grad_() for each in (query, key, value)]
        layout = Layout([9, 8, 7], [[0], [0, 1], [0, 2]], device, [], use_flash=use_flash)
        output, _ = packed_attention(nn.Module(), q, k, v, None, ftpipe_layout=layout, sliding_window=window)
        return [output, *torch.autograd.grad(output, inputs, grad.to(output).transpose(1, 2).contiguous())]

    try:
        with torch.enable_grad():
            pairs = [pair for at in (None, 5) for pair in zip(results(True, at), results(False, at), strict=True)]
    except RuntimeError:
        return False
    return all((ours - plain).float().norm() <= _FLASH_TOLERANCE * plain.float().norm() for ours, plain in pairs)


def _suits_flash(dtype: torch.dtype, size: int) -> bool:
    return dtype != torch.float32 and 0 < size <= 256 and size % 8 == 0


def _flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    """Call torch's variable-length kernel, whose causal mask lines up the last query with the last key."""
    gather, query_ends, key_ends, most_queries, most_keys = layout.for_flash
    if gather is not None:
        key, value = key.index_select(0, gather), value.index_select(0, gather)
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window and window < most_keys else {}
    # The operator behind torch.nn.attention.varlen, whose own signature differs from release to release.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, query_ends, key_ends, most_queries, most_keys, 0.0, True, False, scale=scale, **limits
    )[0]


def _segment(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    queries, prefix = len(query), len(key) - len(query)
    window = window if window and window < len(key) else None
    # A causal kernel skips what a mask only hides. Behind a short prefix, idle queries in its place cost less.
    is_causal = not window and not softcap and prefix * 8 <= max(queries - 512, 0)
    if is_causal and prefix:
        query = torch.cat([query.new_zeros(prefix, *query.shape[1:]), query])
    if query.is_cuda or softcap:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    mask = None if is_causal else layout.mask(queries, len(key), window, query.dtype)
    query, key, value = [each.unsqueeze(0).transpose(1, 2) for each in (query, key, value)]
    if softcap:
        # Recomputed in the backward pass, since every layer's scores would not fit.
        output = checkpoint(_soft_capped, query, key, value, mask, scale, softcap, use_reentrant=False)
    else:
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )
    output = output.transpose(1, 2).squeeze(0)
    return output if len(output) == queries else output[prefix:]


def _soft_capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    scores = torch.tanh((query @ key.mT).float() * (scale / softcap)) * softcap
    return torch.softmax(scores + mask, -1).to(value.dtype) @ value


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
