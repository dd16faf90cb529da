"""Attention for packed micro-batches, in which rows are stored as a tree of shared prefixes.

Each segment (a node of that tree) attends only to itself and its ancestors. The work goes to the flash kernel, to the
CPU's tree attention, or to SDPA for one segment at a time.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ftpipe.backends.torch.cpu_attention import TreeAttention
from ftpipe.backends.torch.flash_attention import chunk_spans, flash_attention, suits_flash
from ftpipe.backends.torch.packed_layout import AttentionOptions, DecodeLayout, PackedLayout, Runs
from ftpipe.backends.torch.tensor_ops import all_close, concatenated, to_device

PACKED_ATTENTION = "ftpipe_packed"
# bf16 rounds to about 0.5%, and a misplaced mask is off by over 50%.
_FLASH_TOLERANCE = 0.05
# Fused kernels want heads of a multiple of this.
_HEAD_ALIGNMENT = 8
_HEAD_SIZE_NAMES = "qk_head_dim", "head_dim", "head_size", "attention_head_size"
# Segment lengths, paths and a window, for each way in which flash_attention.py calls the kernel.
_NESTED = [11, 3, 2, 2, 2, 2, 2], [[0], [0, 1], [0, 1, 2], [0, 1, 3], [0, 4], [0, 5], [0, 6]]
_FLASH_TRIALS = (
    ([15, 9], [[0], [1]], 5),
    ([9, 8, 7], [[0], [0, 1], [0, 2]], None),
    (*_NESTED, None),
    (*_NESTED, 10),
)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ftpipe_layout: PackedLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention over packed sequences, as a custom attention function for transformers."""
    # `ftpipe_layout` takes the place of the attention mask.
    layout, sinks, chunk = ftpipe_layout, s_aux, _chunk_size(module)
    layout.layers_seen.add(module)
    # To (tokens, heads, size). Under autocast the rotary embedding can leave queries and keys wider than values.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = (query * layout.once(_temperature_correction, module.floor_scale, module.attn_scale)).to(value.dtype)
    size, value_size = query.shape[-1], value.shape[-1]
    scale = size**-0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window, chunk, softcap, sinks)
    if isinstance(layout, DecodeLayout):
        return layout.attend(module, query, key, value, options)[None], None
    if layout.kept is not None:
        # Gradient checkpointing calls this again, with tensors that are not part of the graph.
        layout.kept.setdefault(module, (key, value))
    keys = [*(prefix[module][0] for prefix in layout.inherited), key]
    values = [*(prefix[module][1] for prefix in layout.inherited), value]
    # Only a mask lets an image's tokens see each other.
    is_causal = not any(layout.two_way)
    has_flash = size in layout.flash_sizes and suits_flash(query.dtype, size)
    if has_flash and is_causal and not softcap and size >= value_size:
        # Latent attention has narrower values than keys, which the kernel does not take.
        value = concatenated(values)
        value = functional.pad(value, (0, size - value_size)) if size > value_size else value
        output = flash_attention(query, concatenated(keys), value, layout, options)
        return (output[..., :value_size] if size > value_size else output).unsqueeze(0), None
    is_plain = is_causal and not (softcap or chunk) and sinks is None and size == value_size
    slides = sliding_window and sliding_window < layout.longest
    if is_plain and not slides and layout.device.type == "cpu" and query.dtype != torch.float16:
        return TreeAttention.apply(query, concatenated(keys), concatenated(values), layout, scale)[None], None
    # One call for each segment. One masked call for all of them would compute, and discard, all pairs of rows.
    keys[-1:], values[-1:] = key.split(layout.own_lengths), value.split(layout.own_lengths)

    def attend(start: int, runs: Runs, queries: Tensor, *pieces: Tensor) -> Tensor:
        """Attend from a run of tokens to its prefixes and itself, whose keys and values alternate in `pieces`."""
        seen, outputs = (concatenated([*pieces[::2]]), concatenated([*pieces[1::2]])), []
        for first_key, first, end in chunk_spans(start, len(queries), chunk):
            own = _sliced(queries, first - start, end - start)
            key, value = (_sliced(each, first_key, end) for each in seen)
            outputs.append(_segment(own, key, value, layout, options, runs))
        return concatenated(outputs)

    # Each row copies its prefixes' keys and values. Where those outnumber the tokens, the backward pass copies again.
    recomputes = torch.is_grad_enabled() and sum(layout.starts) > sum(layout.lengths)
    outputs = []
    two_way = layout.two_way or [()] * len(layout.paths)
    by_segment = query.split(layout.own_lengths)
    for queries, path, start, runs in zip(by_segment, layout.paths, layout.starts, two_way, strict=True):
        pieces = [each[at] for at in path for each in (keys, values)]
        if recomputes:
            # A slice's gradient is a copy. Otherwise the row's would be a view that keeps its prefixes' alive.
            pieces[-2:] = [each.narrow(0, 0, len(each)) for each in pieces[-2:]]
            output = checkpoint(attend, start, runs, queries, *pieces, use_reentrant=False, preserve_rng_state=False)
        else:
            output = attend(start, runs, queries, *pieces)
        outputs.append(output)
    return concatenated(outputs).unsqueeze(0), None


def flash_head_sizes(layers: list[nn.Module], device: torch.device, dtype: torch.dtype) -> frozenset[int]:
    """Return the model's attention head sizes for which flash attention matches SDPA in a test."""
    # A model can have several. Gemma 4 has two.
    with_sinks = any(hasattr(layer, "sinks") for layer in layers)
    return frozenset(size for size in map(_head_size, layers) if flash_is_right(device, dtype, size, with_sinks))


@cache
def flash_is_right(device: torch.device, dtype: torch.dtype, size: int, with_sinks: bool) -> bool:
    """Test the flash kernel against SDPA, forward and backward, since torch builds differ in what it supports."""
    if not suits_flash(dtype, size):
        return False
    generator = torch.Generator().manual_seed(0)
    *given, grad = (torch.randn(1, heads, 24, size, generator=generator) for heads in (4, 2, 2, 4))
    if with_sinks:
        given.append(torch.linspace(0, 3, 4))

    def results(flash_sizes: frozenset[int]) -> Iterator[Tensor]:
        for lengths, paths, window in _FLASH_TRIALS:
            inputs = [each.to(device, dtype).requires_grad_() for each in given]
            (q, k, v), sinks = inputs[:3], inputs[3] if with_sinks else None
            layout = PackedLayout(lengths, paths, device, [], flash_sizes=flash_sizes)
            output, _ = packed_attention(
                nn.Module(), q, k, v, None, ftpipe_layout=layout, sliding_window=window, s_aux=sinks
            )
            yield output
            yield from torch.autograd.grad(output, inputs, grad.to(output).transpose(1, 2).contiguous())

    try:
        with torch.enable_grad():
            return all_close(results(frozenset([size])), results(frozenset()), _FLASH_TOLERANCE)
    except (RuntimeError, IndexError):
        return False


def _head_size(layer: nn.Module) -> int:
    """Return an attention layer's query and key head size, or 0 if it has no such attribute."""
    return next((getattr(layer, name) for name in _HEAD_SIZE_NAMES if hasattr(layer, name)), 0)


def _chunk_size(module: Any) -> int | None:
    """Return the chunk size of a chunked-attention layer (Llama 4), or None for any other layer."""
    config = getattr(module, "config", None)
    size: int | None = getattr(config, "attention_chunk_size", None)
    return size if size and module.config.layer_types[module.layer_idx] == "chunked_attention" else None


def _temperature_correction(layout: PackedLayout, floor: float, slope: float) -> Tensor:
    """Return query multipliers that correct Llama 4's position-dependent attention temperature for packing."""
    positions = layout.positions
    wanted, applied = (np.log1p((each + 1) // floor) * slope + 1 for each in (positions, np.arange(len(positions))))
    return to_device((wanted / applied).astype(np.float32), layout.device)[:, None, None]


def _segment(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, options: AttentionOptions, two_way: Runs
) -> Tensor:
    """Compute SDPA attention for a run of tokens, given the keys and values of that run and its prefixes."""
    scale, window, _, softcap, sinks = options
    window, value_size = window if window and window < len(key) else None, value.shape[-1]
    if sinks is not None:
        query, key, value = _with_sink(query, key, value, sinks / scale)
    queries, prefix = len(query), len(key) - len(query)
    # The causal kernel is faster than a mask, so a short prefix is padded with dummy queries in order to use it.
    is_causal = not (window or softcap or two_way) and prefix * 8 <= max(queries - 512, 0)
    if is_causal and prefix:
        query = torch.cat([query.new_zeros(prefix, *query.shape[1:]), query])
    if query.is_cuda or softcap:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    mask = None if is_causal else layout.once(_mask, queries, len(key), window, sinks is not None, query.dtype, two_way)
    query, key, value = [each.unsqueeze(0).transpose(1, 2) for each in (query, key, value)]
    if softcap:
        # Recomputed in the backward pass, since every layer's scores would not fit.
        output = checkpoint(_soft_capped, query, key, value, mask, scale, softcap, use_reentrant=False)
    else:
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )
    output = output.transpose(1, 2).squeeze(0)
    output = output if sinks is None else output[..., :value_size]
    return output if len(output) == queries else output[prefix:]


def _with_sink(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Extend the queries, keys and values so that plain SDPA computes attention with a sink."""
    # The sink is an extra first key with a zero value, scored through extra query dimensions.
    extra = functional.pad(scores.to(query.dtype)[:, None], (0, _HEAD_ALIGNMENT - 1))
    key, value = (functional.pad(each, (0, _HEAD_ALIGNMENT, 0, 0, 1, 0)) for each in (key, value))
    key[0, :, -_HEAD_ALIGNMENT].fill_(1)
    return torch.cat([query, extra.expand(len(query), -1, -1)], -1), key, value


def _mask(
    layout: PackedLayout, queries: int, keys: int, window: int | None, has_sink: bool, dtype: torch.dtype, two_way: Runs
) -> Tensor:
    """Return the additive causal attention mask, shaped (queries, keys), where the queries are the last tokens."""
    hidden = torch.full((queries, keys), float("-inf"), dtype=dtype, device=layout.device)
    future = hidden.triu(keys - queries + 1)
    for first, end in two_way:
        future[first:end, : keys - queries + end] = 0
    mask = future + hidden.tril(keys - queries - window) if window else future
    if has_sink:
        mask[:, 0].zero_()
    return mask


def _soft_capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    scores = torch.tanh((query @ key.mT).float() * (scale / softcap)) * softcap
    return torch.softmax(scores + mask, -1).to(value.dtype) @ value


def _sliced(tensor: Tensor, start: int, stop: int) -> Tensor:
    # Even a slice of everything would cost a copy in the backward pass.
    return tensor if stop - start == len(tensor) else tensor[start:stop]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
