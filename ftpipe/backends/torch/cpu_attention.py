"""Causal attention in bf16 on a CPU, where plain matrix products give the gradients sooner than torch's kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Few enough that a block's scores stay in the processor's cache, and that most of the hidden ones are not computed.
_QUERIES_AT_ONCE = 128


class PlainBackward(torch.autograd.Function):
    """Tensors are (tokens, heads, size). The queries are the last of the keys' tokens."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, attend: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        return attend(query, key, value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        heads, prefix, dtype = key.shape[1], len(key) - len(query), query.dtype
        sharing = query.shape[1] // heads
        # The heads that share a key head stand in place of tokens, so no key is repeated.
        queries, grads = (each.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2) for each in (query, grad))
        keys, values = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        wide_keys, parts = keys.float().mul_(ctx.scale), []
        size = -(-len(query) // -(-len(query) // _QUERIES_AT_ONCE))
        hidden = torch.full((size, size), -torch.inf, device=query.device).triu_(1).repeat_interleave(sharing, 0)
        grad_keys, grad_values = torch.zeros_like(wide_keys), torch.zeros_like(values, dtype=torch.float32)
        for first in range(0, len(query), size):
            count = min(size, len(query) - first)
            own, seen = slice(first * sharing, (first + count) * sharing), prefix + first + count
            # The scores are in fp32, as in the forward. Some models' reach the thousands, where bf16 has no decimals.
            scores = queries[:, own].float() @ wide_keys[:, :seen].mT
            scores[:, :, -count:] += hidden[: count * sharing, :count]
            weights = scores.softmax(-1).to(dtype)
            grad_weights = grads[:, own] @ values[:, :seen].mT
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, dtype)
            grad_values[:, :seen] += weights.mT @ grads[:, own]
            grad_keys[:, :seen] += grad_scores.mT @ queries[:, own]
            parts.append((grad_scores @ keys[:, :seen]).unflatten(1, (count, sharing)).transpose(0, 1))
        grad_query = torch.cat(parts).flatten(1, 2).mul_(ctx.scale)
        grad_key, grad_value = (each.transpose(0, 1).to(dtype) for each in (grad_keys.mul_(ctx.scale), grad_values))
        return grad_query, grad_key, grad_value, None, None
