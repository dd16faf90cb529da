"""The experts' fast forward: tokens are sorted by expert, and each adapter is applied as two narrow products.

peft instead adds the adapter to a copy of the whole stack, and computes a gradient of the stack's size.
"""

from typing import Any

import torch
from torch import Tensor

from ftpipe.backends.torch.experts.grouped import ALIGNMENT, Groups, KernelGroups, TiledGroups, has_grouped_kernel
from ftpipe.backends.torch.experts.stacks import Stack


def has_usual_interface(experts: Any, stacks: dict[str, Stack]) -> bool:
    """Return whether transformers lets any implementation compute these experts, from a few of their attributes."""
    return hasattr(experts, "has_gate") and stacks.keys() == {_first_name(experts), "down_proj"}


def routed_forward(
    experts: Any,
    stacks: dict[str, Stack],
    dtype: torch.dtype,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    first, last = stacks[_first_name(experts)], stacks["down_proj"]
    chosen, order = torch.sort(top_k_index.flatten(), stable=True)
    groups = _groups(chosen, first, last, dtype)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    routes = order // top_k_index.shape[-1], places.view_as(top_k_index)

    def project(inputs: Tensor, stack: Stack) -> Tensor:
        factors = stack.factors(dtype)
        outputs: Tensor = _Projection.apply(
            inputs.to(dtype), *(groups.padded(*factors) if factors else (None, None)), stack, groups
        )
        return outputs + getattr(experts, f"{stack.name}_bias")[chosen] if experts.has_bias else outputs

    with torch.autocast(hidden_states.device.type, enabled=False):
        inner = project(_Dispatch.apply(hidden_states.to(dtype), *routes), first)
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        weights = top_k_weights.flatten().index_select(0, order)[:, None].to(dtype)
        if getattr(experts, "has_post_expert_norm", False):
            outputs = experts._apply_post_expert_norm(project(inner, last), chosen) * weights
        elif experts.has_bias:
            outputs = project(inner, last) * weights
        else:
            # Weighing the narrow side gives the same, and the wide side need not be stored.
            outputs = project(inner * weights, last)
        combined: Tensor = _Combine.apply(outputs, *routes)
    return combined.to(hidden_states.dtype)


def _first_name(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _groups(chosen: Tensor, first: Stack, last: Stack, dtype: torch.dtype) -> Groups:
    counts = chosen.new_zeros(first.count).index_add_(0, chosen, torch.ones_like(chosen))
    # With few rows, as in generating, most experts are idle and should not be unpacked.
    if chosen.is_cpu or len(chosen) < first.count:
        return Groups(counts)
    is_aligned = not any(size % ALIGNMENT for size in (first.inputs, first.outputs, last.inputs, last.outputs))
    return KernelGroups(counts) if is_aligned and has_grouped_kernel(chosen.device, dtype) else TiledGroups(counts)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, down: Tensor | None, up: Tensor | None, stack: Stack, groups: Groups
    ) -> Tensor:
        ctx.constants, outputs = (stack, groups), None
        if down is not None and up is not None:
            narrow = groups.multiply(inputs, down.mT).mul_(stack.scale)
            outputs = groups.multiply(narrow, up.mT)
            ctx.save_for_backward(inputs, narrow, down, up)
        return groups.multiply_frozen(
            inputs, lambda run: stack.frozen(run, inputs.dtype).mT, outputs, stack.experts_at_once
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (stack, groups), grad = ctx.constants, grad.contiguous()
        grad_inputs = grad_down = grad_up = None
        if saved := ctx.saved_tensors:
            inputs, narrow, down, up = saved
            grad_narrow = groups.multiply(grad, up).mul_(stack.scale)
            grad_down, grad_up = groups.outer(grad_narrow, inputs), groups.outer(narrow, grad).mT
            grad_inputs = groups.multiply(grad_narrow, down) if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[0]:
            grad_inputs = groups.multiply_frozen(
                grad, lambda run: stack.frozen(run, grad.dtype), grad_inputs, stack.experts_at_once
            )
        return grad_inputs, grad_down, grad_up, None, None


def _gathered(rows: Tensor, places: Tensor) -> Tensor:
    """Add up each token's rows. Gathering them first keeps the order of the sum fixed on a GPU."""
    return rows.index_select(0, places.flatten()).view(*places.shape, -1).sum(1)


class _Dispatch(torch.autograd.Function):
    """Copies each token to the rows of its experts."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gathered(grad, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Adds up what each token's experts gave."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _gathered(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
