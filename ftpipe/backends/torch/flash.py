"""Torch's variable-length flash kernel, over a packed micro-batch."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ftpipe.backends.torch.layout import Layout
from ftpipe.backends.torch.tensors import to_device


def suits_flash(dtype: torch.dtype, size: int) -> bool:
    return dtype != torch.float32 and 0 < size <= 256 and size % 8 == 0


def spans(start: int, length: int, chunk: int | None) -> Iterator[tuple[int, int, int]]:
    """Cut a segment where attention chunks end. Yield the positions of each span's first key, first query and end."""
    cuts = range(start - start % chunk + chunk, start + length, chunk) if chunk else ()
    for first, end in pairwise([start, *cuts, start + length]):
        yield first - first % chunk if chunk else 0, first, end


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    chunk: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Call the kernel, whose causal mask lines up the last query with the last key."""
    gather, query_ends, key_ends, most_queries, most_keys = layout.once(_bounds, chunk)
    bounds = [query_ends, key_ends, most_queries, most_keys]
    if gather is not None:
        key, value = key.index_select(0, gather), value.index_select(0, gather)
    options: dict[str, Any] = {"scale": scale}
    if window and window < most_keys:
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    if sinks is not None:
        return _WithSinks.apply(query, key, value, sinks, bounds, options)
    # The operator behind torch.nn.attention.varlen, whose own signature differs from release to release.
    return torch.ops.aten._flash_attention_forward(query, key, value, *bounds, 0.0, True, False, **options)[0]


def _bounds(layout: Layout, chunk: int | None) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
    """Return which keys to gather (None if they are in order), and where each span's queries and keys end."""
    offsets, query_lengths, keys = np.cumsum([0, *layout.lengths]), [], []
    for path, start, length in zip(layout.paths, layout.starts, layout.own_lengths, strict=True):
        seen = np.concatenate([np.arange(offsets[at], offsets[at + 1]) for at in path])
        for first_key, first_query, end in spans(start, length, chunk):
            query_lengths.append(end - first_query)
            keys.append(seen[first_key:end])
    key_lengths = [len(each) for each in keys]
    is_in_order = query_lengths == key_lengths and not layout.inherited
    gather = None if is_in_order else to_device(np.concatenate(keys), layout.device)
    ends = to_device(np.cumsum([[0, *query_lengths], [0, *key_lengths]], axis=1, dtype=np.int32), layout.device)
    return gather, ends[0], ends[1], max(query_lengths), max(key_lengths)


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. Given that denominator, the kernel's own backward is exact."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, bounds: list[Any], options: dict[str, Any]
    ) -> Tensor:
        output, log_sum, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *bounds, 0.0, True, False, **options
        )
        # As (heads, tokens).
        log_total = torch.logaddexp(log_sum, sinks.float()[:, None])
        output = (output * (log_sum - log_total).exp().T[..., None]).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.constants = bounds, random_state, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_total, sinks = ctx.saved_tensors
        bounds, random_state, options = ctx.constants
        gradients = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), query, key, value, output, log_total, *bounds, 0.0, True, *random_state, **options
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_total).exp()
            grad_sinks = -(shares * (grad.float() * output).sum(-1).T).sum(1)
        return *gradients, grad_sinks, None, None
