"""The chunked gated delta rule for packed sequences, forward and backward, in plain torch.

Each token decays a head's state S, writes u = beta (v - k S) into S under the key k, and reads q S. Queries and keys
are normalized first. Within a chunk, the writes solve one triangular system (Yang et al. 2024, "Gated Delta Networks"),
so only the states between chunks are computed sequentially.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ftpipe.backends.torch.packed_layout import PackedLayout
from ftpipe.backends.torch.tensor_ops import to_device

_EPSILON = 1e-6
# Stronger decays count as complete. Products of them would be denormal numbers, which are slow on a CPU.
_LOG_FLOOR, _FLOOR = -31.0, 1e-13
# A GPU pays for each step, and a CPU for the arithmetic within a chunk and for its padding.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 32, 64


@dataclass(frozen=True)
class ScanStep:
    """The chunks of tokens that one step of the delta rule's recurrence processes in parallel."""

    entries: slice
    # How many entries, counted from the first, pass their state on.
    continued: int
    # Which of those states each entry of the next step takes. None if that is one each, in order.
    handed_to: Tensor | None


class Chunks:
    """Splits packed sequences into chunks of `size` tokens, and orders them for the delta rule's recurrence."""

    def __init__(self, layout: PackedLayout, heads: int, size: int) -> None:
        self.size = size
        self.steps: list[ScanStep] = []
        firsts, ends, before = [], [], []
        depths: list[int] = []
        last_of: list[int] = []
        for offset, length, parent in zip(layout.offsets, layout.own_lengths, layout.parents, strict=False):
            previous = -1 if parent is None else last_of[parent]
            for first in range(offset, offset + length, size):
                firsts.append(first)
                ends.append(offset + length)
                before.append(previous)
                depths.append(0 if previous < 0 else depths[previous] + 1)
                previous = len(firsts) - 1
            last_of.append(previous)
        is_continued = np.isin(np.arange(len(firsts)), before if layout.kept is None else [*before, last_of[-1]])
        order = np.lexsort((~is_continued, np.array(depths)))
        levels, done = np.split(order, np.cumsum(np.bincount(depths))[:-1]), 0
        rank, head = np.argsort(order), np.arange(heads)
        for level, following in zip(levels, [*levels[1:], order[:0]], strict=True):
            givers = rank[np.array(before)[following]] - done
            is_in_order = np.array_equal(givers, np.arange(len(givers)))
            handed_to = None if is_in_order else to_device((givers[:, None] * heads + head).ravel(), layout.device)
            entries = slice(done * heads, (done + len(level)) * heads)
            self.steps.append(ScanStep(entries, int(is_continued[level].sum()) * heads, handed_to))
            done += len(level)
        tokens, end = np.array(firsts)[order, None, None] + np.arange(size), np.array(ends)[order, None, None]
        # For each place of (chunks, heads, size), its row in (tokens, heads). Padding repeats a segment's last token.
        rows = (np.minimum(tokens, end - 1) * heads + head[:, None]).ravel()
        is_real = np.broadcast_to(tokens < end, (len(order), heads, size)).ravel()
        # The inverse: for each row of (tokens, heads), its place in (chunks, heads, size).
        places = np.empty(layout.offsets[-1] * heads, np.int64)
        places[rows[is_real]] = np.flatnonzero(is_real)
        self.rows, self.places = to_device(rows, layout.device), to_device(places, layout.device)
        self.padding = to_device(np.flatnonzero(~is_real), layout.device)

    def cut(self, packed: Tensor) -> Tensor:
        """Gather packed (tokens, heads, width) into fp32 chunks, shaped (chunks * heads, chunk size, width)."""
        return packed.flatten(0, 1).index_select(0, self.rows).float().unflatten(0, (-1, self.size))

    def cut_with_padding(self, packed: Tensor, fill: float) -> Tensor:
        return self.cut(packed).flatten(0, 1).index_fill_(0, self.padding, fill).unflatten(0, (-1, self.size))

    def joined(self, chunked: Tensor, like: Tensor) -> Tensor:
        return chunked.flatten(0, 1).index_select(0, self.places).view(like.shape).to(like.dtype)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    log_beta: Tensor,
    state: Tensor | None,
    layout: PackedLayout,
) -> tuple[Tensor, Tensor | None]:
    """Apply the gated delta rule to packed (tokens, heads, ...). Return the outputs, and the final state if needed."""
    chunks = layout.once(Chunks, value.shape[1], _CHUNK_ON_CPU if value.is_cpu else _CHUNK_ON_GPU)
    with torch.autocast(value.device.type, enabled=False):
        outputs, last = _DeltaRule.apply(query, key, value, log_decay[..., None], log_beta[..., None], state, chunks)
    return outputs, last


def delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, log_beta: Tensor, states: Tensor
) -> Tensor:
    """Apply the gated delta rule to one new token per sequence, updating each sequence's state in place."""
    with torch.autocast(value.device.type, enabled=False):
        query = _normalised(query[:, :, None].to(torch.float32, copy=True), query.shape[-1] ** -0.5)[0]
        key = _normalised(key[:, :, None].to(torch.float32, copy=True), 1.0)[0]
        states.mul_(log_decay.exp()[..., None, None])
        states.addcmul_(key.mT, (value[:, :, None] - key @ states) * log_beta.exp()[..., None, None])
        return (query @ states).squeeze(2).to(value.dtype)


class _Chunked:
    """The delta rule's inputs cut into chunks, with the decays and scores that do not depend on the recurrent state."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, log_beta: Tensor, chunks: Chunks
    ) -> None:
        self.steps, self.query_scale = chunks.steps, query.shape[-1] ** -0.5
        self.query, self.query_factor = _normalised(chunks.cut(query), self.query_scale)
        self.key, self.key_factor = _normalised(chunks.cut(key), 1.0)
        self.value = chunks.cut(value)
        self.beta = chunks.cut_with_padding(log_beta, -torch.inf).exp_()
        total = chunks.cut_with_padding(log_decay, 0.0).cumsum_(1)
        # The decays since the chunk's start, until its end, and between any token and a later one.
        self.since, self.until = _decay(total.clone()), _decay(total[:, -1:] - total)
        self.between = _decay(total - total.mT).tril_()
        self.scores = (self.query @ self.key.mT).mul_(self.between)

    def inverse(self) -> Tensor:
        """Invert each chunk's triangular system, which accounts for how earlier tokens change later state updates."""
        overlaps = (self.key @ self.key.mT).mul_(self.between).mul_(self.beta)
        identity = torch.eye(overlaps.shape[-1], device=overlaps.device).expand_as(overlaps)
        inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
        return functional.hardshrink(inverse, _FLOOR)

    def scan(self, inverse: Tensor, state: Tensor | None, writes: Tensor) -> Iterator[Tensor | None]:
        """Run the recurrence over chunks, yielding the state before each step and then the final state."""
        # None stands for a zero state. Each token's update to the state is stored in `writes`.
        weights = inverse * self.beta.mT
        if state is not None:
            state = state.float().repeat(self.steps[0].entries.stop // len(state), 1, 1)
        for step in self.steps:
            yield state
            at, count = step.entries, step.continued
            key, missing = self.key[at], self.value[at]
            if state is not None:
                missing = torch.addcmul(missing, key @ state, self.since[at], value=-1)
            written = torch.bmm(weights[at], missing, out=writes[at])
            after = (key[:count] * self.until[at][:count]).mT @ written[:count]
            if state is not None:
                after.addcmul_(state[:count], self.since[at][:count, -1:])
            state = after if step.handed_to is None else after.index_select(0, step.handed_to)
        yield state if self.steps[-1].continued else None


class _DeltaRule(torch.autograd.Function):
    """The delta rule's autograd function. Its backward recomputes the states, which are much larger than the inputs."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor | None]:
        query, key, value, log_decay, log_beta, inherited, chunks = given
        each = _Chunked(query, key, value, log_decay, log_beta, chunks)
        inverse, writes, outputs = each.inverse(), torch.empty_like(each.value), torch.empty_like(each.value)
        states = each.scan(inverse, inherited, writes)
        for step, state in zip(chunks.steps, states, strict=False):
            if state is None:
                outputs[step.entries].zero_()
            else:
                torch.bmm(each.query[step.entries], state, out=outputs[step.entries]).mul_(each.since[step.entries])
        last = next(states)
        ctx.save_for_backward(query, key, value, log_decay, log_beta, inherited, inverse)
        ctx.chunks = chunks
        return chunks.joined(outputs.baddbmm_(each.scores, writes), value), last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_after: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value, log_decay, log_beta, inherited, inverse = ctx.saved_tensors
        chunks: Chunks = ctx.chunks
        each = _Chunked(query, key, value, log_decay, log_beta, chunks)
        writes = torch.empty_like(each.value)
        states = [*each.scan(inverse, inherited, writes)][:-1]
        grad = chunks.cut_with_padding(grad, 0.0)
        grad_scores = (grad @ writes.mT).mul_(each.between)
        grad_query, grad_key = grad_scores @ each.key, grad_scores.mT @ each.query
        grad_writes, grad_value = each.scores.mT @ grad, torch.empty_like(writes)
        # The gradient of each chunk's first decay, which acts on nothing but the state before it.
        grad_first = torch.zeros_like(each.since[:, :1])
        grad_log_beta = torch.empty_like(each.beta)
        for step in reversed(chunks.steps):
            at, state, since = step.entries, states.pop(), each.since[step.entries]
            on = slice(at.start, at.start + step.continued)
            if grad_after is not None:
                if step.handed_to is not None:
                    gathered = grad_after.new_zeros(step.continued, *grad_after.shape[1:])
                    grad_after = gathered.index_add_(0, step.handed_to, grad_after)
                grad_writes[on].addcmul_(each.key[on] @ grad_after, each.until[on])
                grad_key[on].addcmul_(writes[on] @ grad_after.mT, each.until[on])
            through = torch.bmm(inverse[at].mT, grad_writes[at], out=grad_value[at])
            grad_log_beta[at] = _dot(through, writes[at])
            through.mul_(each.beta[at])
            if state is not None:
                read, corrected = grad[at] * since, grad_value[at] * -since
                grad_query[at].baddbmm_(read, state.mT)
                grad_key[at].baddbmm_(corrected, state.mT)
                grad_state = (each.query[at].mT @ read).baddbmm_(each.key[at].mT, corrected)
                if grad_after is not None:
                    grad_state[: step.continued].addcmul_(grad_after, each.since[on, -1:])
                grad_first[at] = _dot(grad_state.flatten(1), state.flatten(1))[:, None]
                grad_after = grad_state
        grad_overlaps = (grad_value @ writes.mT).mul_(each.between).tril_(-1)
        grad_key.baddbmm_(grad_overlaps + grad_overlaps.mT, each.key, alpha=-1)
        along_query, along_key = _dot(grad_query, each.query), _dot(grad_key, each.key)
        along_value = _dot(grad_value, each.value)
        # Decaying up to a token is the same as shrinking its query and enlarging its value.
        grad_total = along_query - along_value
        grad_log_decay = grad_first - (grad_total.cumsum(1) - grad_total)
        grad_query.addcmul_(each.query, along_query, value=-(each.query_scale**-2)).mul_(each.query_factor)
        grad_key.addcmul_(each.key, along_key, value=-1).mul_(each.key_factor)
        gradients = grad_query, grad_key, grad_value, grad_log_decay, grad_log_beta
        grad_inherited = None
        if inherited is not None and grad_after is not None:
            grad_inherited = grad_after.unflatten(0, (-1, len(inherited))).sum(0)
        return *map(chunks.joined, gradients, (query, key, value, log_decay, log_beta)), grad_inherited, None


def _normalised(vectors: Tensor, length: float) -> tuple[Tensor, Tensor]:
    factor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square_().add_(_EPSILON).rsqrt_().mul_(length)
    return vectors.mul_(factor), factor


def _decay(logarithm: Tensor) -> Tensor:
    return functional.threshold(logarithm.clamp_(_LOG_FLOOR, 0).exp_(), _FLOOR, 0.0, inplace=True)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)
