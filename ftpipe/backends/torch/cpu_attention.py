"""Attention on the CPU for packed sequences with shared prefixes.

One matmul covers a shared prefix's keys and all the queries that attend to it. The backward uses plain matmuls, which
take under half the time of torch's kernel.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftpipe.backends.torch.devices import cpu
from ftpipe.backends.torch.packed_layout import PackedLayout

# Few enough that a block's scores stay in the processor's cache, and that most masked scores are not computed.
# bf16 products are so fast that the overhead of each call weighs more.
_QUERIES_AT_ONCE = {torch.float32: 128, torch.bfloat16: 384}
# A block against a prefix gets as many scores as a causal block with this many keys.
_USUAL_KEYS = 768


class _Block(NamedTuple):
    queries: slice
    keys: slice
    # If causal, the queries are the last of the keys' tokens. Otherwise every query sees all the keys.
    is_causal: bool


class TreeAttention(torch.autograd.Function):
    """Causal attention for packed sequences with shared prefixes, on (tokens, heads, head size) tensors.

    The keys and values begin with those of any shared prefixes that earlier micro-batches computed.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float) -> Tensor:
        queries, keys, values = _by_key_head(query, key.shape[1]), key.transpose(0, 1), value.transpose(0, 1)
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        outputs, log_sums = _by_key_head(output, len(keys)), queries.new_empty(queries.shape[:3], dtype=torch.float32)
        for own, seen, is_causal in layout.once(_blocks):
            shared = (each[:, None, seen].expand(-1, queries.shape[2], -1, -1) for each in (keys, values))
            found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                queries[:, own].transpose(1, 2), *shared, is_causal=is_causal, scale=scale
            )
            part, log_sum = (each.transpose(1, 2) for each in found)
            if is_causal:
                outputs[:, own], log_sums[:, own] = part, log_sum
            else:
                outputs[:, own].lerp_(part, (log_sum - log_sums[:, own]).sigmoid_()[..., None].to(part.dtype))
                log_sums[:, own] = torch.logaddexp(log_sums[:, own], log_sum)
        ctx.save_for_backward(query, key, value, output, log_sums)
        most = _QUERIES_AT_ONCE[query.dtype]
        future = layout.once(_future, most, queries.shape[2], query.dtype)
        # Not the layout itself: it holds tensors of this graph, and such a cycle would never be freed.
        ctx.constants = layout.once(_small_blocks, most), future, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        (blocks, future, scale), (heads, size), dtype = ctx.constants, key.shape[1:], query.dtype
        means = _by_key_head((grad * output).sum(-1, dtype=torch.float32), heads)
        # Query heads that share a key head are stacked like tokens, so that no key is repeated.
        queries = _with_offsets(_by_key_head(query, heads), log_sums / -scale).flatten(1, 2)
        grads = _with_offsets(_by_key_head(grad, heads), -means).flatten(1, 2)
        ones = key.new_ones(heads, len(key), queries.shape[-1] - size)
        keys, values = (torch.cat([each.transpose(0, 1), ones], -1) for each in (key, value))
        sharing = query.shape[1] // heads
        grad_queries = query.new_zeros(*queries.shape[:2], size)
        grad_keys, grad_values = key.new_zeros(2, heads, len(key), size, dtype=torch.float32)
        for own, seen, is_causal in blocks:
            count, rows = own.stop - own.start, slice(own.start * sharing, own.stop * sharing)
            hidden = future[: count * sharing, :count] if is_causal else None
            given = queries[:, rows], grads[:, rows], keys[:, seen], values[:, seen]
            totals = grad_queries[:, rows], grad_keys[:, seen], grad_values[:, seen]
            multiplications = given[0][0].numel() * (seen.stop - seen.start)
            if cpu.onednn_beats_mkl(dtype) and multiplications >= cpu.SMALLEST_ONEDNN_PRODUCT:
                for head in zip(*given, *totals, strict=True):
                    _add_gradients_of_a_head(head, hidden, scale)
            else:
                _add_gradients((*given, *totals), hidden, scale)
        grad_query = grad_queries.unflatten(1, (-1, sharing)).transpose(0, 1).flatten(1, 2)
        return grad_query, grad_keys.transpose(0, 1).to(dtype), grad_values.transpose(0, 1).to(dtype), None, None


def _add_gradients(block: Sequence[Tensor], hidden: Tensor | None, scale: float) -> None:
    """Accumulate the query, key and value gradients for one tile of the attention matrix, for all heads."""
    queries, grads, keys, values, grad_queries, grad_keys, grad_values = block
    size = grad_keys.shape[-1]
    scores = torch.baddbmm(queries.new_zeros(()), queries, keys.mT, beta=0, alpha=scale / math.log(2))
    # `hidden` is the additive causal mask.
    if hidden is not None:
        scores[:, :, -hidden.shape[1] :] += hidden
    weights = scores.exp2_()
    grad_scores = torch.bmm(grads, values.mT).mul_(weights)
    grad_values.add_(torch.bmm(weights.mT, grads[:, :, :size]))
    grad_keys.add_(torch.bmm(grad_scores.mT, queries[:, :, :size]), alpha=scale)
    grad_queries.add_(torch.bmm(grad_scores, keys[:, :, :size]), alpha=scale)


def _add_gradients_of_a_head(block: Sequence[Tensor], hidden: Tensor | None, scale: float) -> None:
    """Accumulate one head's query, key and value gradients for one tile of the attention matrix, using oneDNN."""
    # One head at a time, since oneDNN has no batched matmul.
    queries, grads, keys, values, grad_queries, grad_keys, grad_values = block
    size = grad_keys.shape[-1]
    scores = cpu.onednn_matmul(queries, (keys * (scale / math.log(2))).T)
    if hidden is not None:
        scores[:, -hidden.shape[1] :] += hidden
    weights = scores.exp2_()
    grad_scores = cpu.onednn_matmul(grads, values.T).mul_(weights)
    grad_values.add_(cpu.onednn_matmul(grads[:, :size].T, weights).T)
    grad_keys.add_(cpu.onednn_matmul(queries[:, :size].T, grad_scores).T, alpha=scale)
    grad_queries.add_(cpu.onednn_matmul(grad_scores, keys[:, :size]), alpha=scale)


def _by_key_head(tensor: Tensor, heads: int) -> Tensor:
    """View (tokens, query heads, ...) as (key heads, tokens, query heads per key head, ...)."""
    return tensor.unflatten(1, (heads, -1)).transpose(0, 1)


def _with_offsets(rows: Tensor, offsets: Tensor) -> Tensor:
    """Append `offsets` to `rows` as extra columns, so that a matmul can add them before rounding to bf16.

    Attention scores can reach the thousands, where bf16 has no decimals. After their log-sum-exp is subtracted, the
    scores that matter are small.
    """
    parts = [offsets.to(rows.dtype)]
    # bf16 holds a third of fp32's digits, and its products take columns in pairs.
    for _ in range(0 if rows.dtype == torch.float32 else 3):
        offsets = offsets - parts[-1]
        parts.append(offsets.to(rows.dtype))
    return torch.cat([rows, torch.stack(parts, -1)], -1)


def _blocks(layout: PackedLayout) -> list[_Block]:
    """List the rectangles of the attention matrix to compute: the causal ones, then those of shared prefixes."""
    ends = [sum(layout.lengths[:at]) for at in range(len(layout.lengths) + 1)]
    causal: list[_Block] = []
    readers: dict[int, list[slice]] = {}
    for (*prefixes, own), first, end in zip(layout.paths, layout.offsets, layout.offsets[1:], strict=False):
        causal.append(_Block(slice(first, end), slice(ends[own], ends[own + 1]), True))
        for runs in (readers.setdefault(prefix, []) for prefix in prefixes):
            runs.append(slice(runs.pop().start if runs and runs[-1].stop == first else first, end))
    return causal + [_Block(run, slice(ends[at], ends[at + 1]), False) for at, runs in readers.items() for run in runs]


def _small_blocks(layout: PackedLayout, queries: int) -> list[_Block]:
    def cut(own: slice, seen: slice, is_causal: bool) -> Iterator[_Block]:
        size = queries if is_causal else max(queries * _USUAL_KEYS // (seen.stop - seen.start), queries)
        for first in range(own.start, own.stop, size):
            end = min(first + size, own.stop)
            last_key = seen.stop - (own.stop - end) if is_causal else seen.stop
            yield _Block(slice(first, end), slice(seen.start, last_key), is_causal)

    return [small for block in layout.once(_blocks) for small in cut(*block)]


def _future(layout: PackedLayout, queries: int, sharing: int, dtype: torch.dtype) -> Tensor:
    hidden = torch.full((queries, queries), -torch.inf, dtype=dtype)
    return hidden.triu_(1).repeat_interleave(sharing, 0)
