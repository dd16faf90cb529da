"""Attention over a prefix tree with torch's variable-length flash kernel. It has run only on a simulated GPU.

The kernel takes sequences of queries, each with its own contiguous keys. A short shared prefix is therefore copied for
every row. A long one gets a separate call, in which all its rows' queries form one sequence, and the calls' outputs are
merged by their log-sum-exps. No copy is kept for the backward pass.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftpipe.backends.torch.packed_layout import AttentionOptions, PackedLayout
from ftpipe.backends.torch.tensor_ops import to_device

# One kernel call may gather at most this multiple of the micro-batch's keys.
_MOST_COPIES = 2


def suits_flash(dtype: torch.dtype, size: int) -> bool:
    return dtype != torch.float32 and 0 < size <= 256 and size % 8 == 0


def chunk_spans(start: int, length: int, chunk: int | None) -> Iterator[tuple[int, int, int]]:
    """Split a token range at attention chunk boundaries, yielding (first key, first query, end) positions."""
    cuts = range(start - start % chunk + chunk, start + length, chunk) if chunk else ()
    for first, end in pairwise([start, *cuts, start + length]):
        yield first - first % chunk if chunk else 0, first, end


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, options: AttentionOptions
) -> Tensor:
    """Run flash attention on packed tensors shaped (tokens, heads, head size).

    The keys and values begin with those of any shared prefixes that earlier micro-batches computed.
    """
    scale, window, chunk, _, sinks = options
    calls = layout.once(_calls, window if window and window < layout.longest else None, chunk)
    if len(calls) == 1 and calls[0].keys is None and sinks is None:
        return calls[0].forward(query, key, value, scale)[0]
    output: Tensor = _MergedCalls.apply(query, key, value, sinks, calls, scale)
    return output


class _Sequence(NamedTuple):
    """The packed query and key index ranges that the variable-length flash kernel treats as one sequence."""

    queries: list[range]
    keys: list[range]


class _Call:
    """One call of the flash kernel. The causal mask lines up each sequence's last query with its last key."""

    def __init__(self, layout: PackedLayout, sequences: list[_Sequence], *, is_causal: bool, window: int = 0) -> None:
        query_runs, key_runs = [each.queries for each in sequences], [each.keys for each in sequences]
        query_counts, key_counts = ([sum(map(len, runs)) for runs in each] for each in (query_runs, key_runs))
        ends = to_device(np.cumsum([[0, *query_counts], [0, *key_counts]], axis=1, dtype=np.int32), layout.device)
        # With a maximum query length of 1, the kernel would take its decoding path, which rearranges the heads.
        most_queries, most_keys = max(*query_counts, 2), max(key_counts)
        self._bounds, self._is_causal = (ends[0], ends[1], most_queries, most_keys), is_causal
        self._window = {"window_size_left": window - 1, "window_size_right": 0} if 0 < window < most_keys else {}
        # The indices of the packed queries and keys in this call. None means all of them, in order.
        self.queries = _index(query_runs, layout.offsets[-1], layout.device)
        self.keys = _index(key_runs, sum(layout.lengths), layout.device)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Run the flash kernel. Return the output, the log-sum-exp as (heads, queries), and the RNG state."""
        # The operator behind torch.nn.attention.varlen, whose own signature differs from release to release.
        output, log_sum, *random_state, _ = torch.ops.aten._flash_attention_forward(
            *self._inputs(query, key, value), *self._bounds, 0.0, self._is_causal, False, scale=scale, **self._window
        )
        return output, log_sum, random_state

    def backward(
        self, grad: Tensor, inputs: list[Tensor], output: Tensor, log_sum: Tensor, state: list[Tensor], scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the flash kernel's backward, and return the gradients of this call's queries, keys and values."""
        gradients: tuple[Tensor, Tensor, Tensor] = torch.ops.aten._flash_attention_backward(
            _taken(grad, self.queries),
            *self._inputs(*inputs),
            _taken(output, self.queries),
            _taken(log_sum, self.queries, dim=1),
            *self._bounds,
            0.0,
            self._is_causal,
            *state,
            scale=scale,
            **self._window,
        )
        return gradients

    def _inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _taken(query, self.queries), _taken(key, self.keys), _taken(value, self.keys)


def _calls(layout: PackedLayout, window: int | None, chunk: int | None) -> list[_Call]:
    """Plan the flash attention calls for a packed batch, choosing whether to copy shared prefixes per sequence."""
    sequences = list(_sequences(layout, window, chunk))
    copying = _in_batches(sequences, _MOST_COPIES * sum(layout.lengths))
    prefixes = _prefixes_by_depth(sequences)
    # Under a window, each row's queries see different parts of a prefix, so they cannot be one sequence.
    if window or len(copying) < 1 + len(prefixes):
        return [_Call(layout, batch, is_causal=True, window=window or 0) for batch in copying]
    own = [_Sequence(each.queries, each.keys[-1:]) for each in sequences]
    return [_Call(layout, own, is_causal=True), *(_Call(layout, each, is_causal=False) for each in prefixes)]


def _sequences(layout: PackedLayout, window: int | None, chunk: int | None) -> Iterator[_Sequence]:
    """Yield each packed run of queries together with the ranges of keys that it attends to."""
    key_offsets = np.cumsum([0, *layout.lengths]).tolist()
    for path, start, offset in zip(layout.paths, layout.starts, layout.offsets, strict=False):
        for first_key, first_query, end in chunk_spans(start, layout.lengths[path[-1]], chunk):
            first_seen = max(first_key, first_query - window + 1) if window else first_key
            keys, position = [], 0
            for segment in path:
                whole = range(key_offsets[segment], key_offsets[segment + 1])
                keys.append(whole[max(first_seen - position, 0) : end - position])
                position += len(whole)
            yield _Sequence([range(offset + first_query - start, offset + end - start)], keys)


def _in_batches(sequences: list[_Sequence], most_keys: int) -> list[list[_Sequence]]:
    batches: list[list[_Sequence]] = [[]]
    room = most_keys
    for sequence in sequences:
        if (keys := sum(map(len, sequence.keys))) > room:
            batches.append([])
            room = most_keys
        batches[-1].append(sequence)
        room -= keys
    return batches


def _prefixes_by_depth(sequences: list[_Sequence]) -> list[list[_Sequence]]:
    """Pair each shared prefix's keys with all the queries that attend to it, grouped by nesting depth."""
    depths: dict[int, dict[range, list[range]]] = defaultdict(lambda: defaultdict(list))
    for sequence in sequences:
        for depth, keys in enumerate(sequence.keys[:-1]):
            if keys:
                depths[depth][keys] += sequence.queries
    return [[_Sequence(queries, [keys]) for keys, queries in prefixes.items()] for prefixes in depths.values()]


def _index(runs: list[list[range]], tokens: int, device: torch.device) -> Tensor | None:
    index = np.concatenate([np.arange(run.start, run.stop) for run in chain(*runs)])
    return None if np.array_equal(index, np.arange(tokens)) else to_device(index, device)


class _MergedCalls(torch.autograd.Function):
    """Attention computed by several flash kernel calls over parts of the keys, and merged by log-sum-exp.

    Given the merged output and log-sum-exp, the kernel's backward gives each call's exact share of the gradients. An
    attention sink is merged in the same way: it adds to the softmax's denominator, and has no value.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: list[_Call], scale: float
    ) -> Tensor:
        if len(calls) == 1 and sinks is None:
            output, log_total, state = calls[0].forward(query, key, value, scale)
            states = [state]
        else:
            output, log_total, states = _merged(query, key, value, sinks, calls, scale)
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.constants = calls, states, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log_total, sinks = ctx.saved_tensors
        calls, states, scale = ctx.constants
        grad = grad.contiguous()
        totals: list[Any] = [None, None, None]
        for call, state in zip(calls, states, strict=True):
            parts = call.backward(grad, inputs, output, log_total, state, scale)
            for at, index in enumerate((call.queries, call.keys, call.keys)):
                totals[at] = _added(totals[at], parts[at], index, inputs[at].shape)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_total).exp()
            grad_sinks = -(shares * (grad.float() * output).sum(-1).T).sum(1)
        return *(each.to(grad.dtype) for each in totals), grad_sinks, None, None


def _merged(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: list[_Call], scale: float
) -> tuple[Tensor, Tensor, list[list[Tensor]]]:
    """Run all flash kernel calls. Return their merged output, the merged log-sum-exp, and each call's RNG state."""
    tokens, heads, _ = query.shape
    output = query.new_zeros(query.shape, dtype=torch.float32)
    log_total = (
        output.new_full((heads, tokens), -torch.inf) if sinks is None else sinks.float()[:, None].repeat(1, tokens)
    )
    states = []
    for call in calls:
        part, log_sum, state = call.forward(query, key, value, scale)
        earlier = _taken(log_total, call.queries, dim=1)
        share = torch.sigmoid(log_sum - earlier).T[..., None]
        output = _replaced(output, _taken(output, call.queries).lerp_(part.float(), share), call.queries)
        log_total = _replaced(log_total, torch.logaddexp(earlier, log_sum), call.queries, dim=1)
        states.append(state)
    return output.to(query.dtype), log_total.contiguous(), states


def _taken(tensor: Tensor, index: Tensor | None, dim: int = 0) -> Tensor:
    return tensor if index is None else tensor.index_select(dim, index)


def _replaced(tensor: Tensor, part: Tensor, index: Tensor | None, dim: int = 0) -> Tensor:
    return part if index is None else tensor.index_copy_(dim, index, part)


def _added(total: Tensor | None, part: Tensor, index: Tensor | None, shape: torch.Size) -> Tensor:
    """Add the partial gradient `part` to `total` at `index`."""
    if total is None and index is None:
        return part
    # In fp32, since a shared prefix accumulates gradients from many rows.
    total = part.new_zeros(shape, dtype=torch.float32) if total is None else total.float()
    return total.add_(part) if index is None else total.index_add_(0, index, part.float())
