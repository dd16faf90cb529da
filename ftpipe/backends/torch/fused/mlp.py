"""A gated MLP that stores its two wide inputs only, and recomputes what is made from them."""

from collections.abc import Callable
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.fused.linear import Adapted, adapted_together
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.tensors import ComputeDtype

# The layers that make the gates and the values, or both at once, and the one that follows them.
_LAYERS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)


def gated_mlp(module: Any, dtype: ComputeDtype, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    children = dict(module.named_children())
    names = next((names for names in _LAYERS if children.keys() >= set(names)), None)
    if names is None or (activation := _activation_of(module, names)) is None:
        return None
    layers = [children[name] for name in names]
    adapted = adapted_together(layers[:-1], dtype, kernels), adapted_together(layers[-1:], dtype, kernels)
    if len(names) == 3 and adapted[0] and adapted[1]:
        return partial(_adapted_mlp, adapted[0], adapted[1], activation, kernels, dtype)

    def forward(inputs: Tensor) -> Tensor:
        # Looked up at each use, since a method may still replace them.
        *first, last = (getattr(module, name) for name in names)
        both = [layer(inputs) for layer in first] if first[1:] else first[0](inputs).chunk(2, -1)
        outputs: Tensor = last(Gate.apply(*both, activation, kernels))
        return outputs

    return forward


def _activation_of(module: Any, names: tuple[str, ...]) -> str | None:
    """Name the activation, if the module does nothing else between its layers. Some also scale or clamp there."""
    others = [child for name, child in module.named_children() if name not in names]
    has_weights = any(True for each in others for _ in each.parameters()) or [*module.parameters(recurse=False)]
    if has_weights or others[1:] or any(isinstance(each, nn.Dropout) for each in others):
        return None
    if len(signature(type(module).forward).parameters) != 2:
        return None
    # Its own forward runs on a copy, in which the layers give fixed answers.
    gates = torch.linspace(-6, 6, 64, device=next(module.parameters()).device).sinh()[None, None]
    values, trial = gates.roll(20), copy(module)
    answers = [gates, values] if len(names) == 3 else [torch.cat([gates, values], -1)]
    stand_ins = [*(partial(torch.mul, answer) for answer in answers), torch.neg]
    vars(trial).update(zip(names, stand_ins, strict=True))
    try:
        outputs = type(module).forward(trial, gates.new_ones(1, 1, 1))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
    if not isinstance(outputs, Tensor) or outputs.shape != gates.shape:
        return None
    known = {"silu": functional.silu(gates), "gelu": functional.gelu(gates, approximate="tanh")}
    return next((name for name, each in known.items() if torch.allclose(-outputs / values, each, atol=1e-6)), None)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.constants = activation, kernels
        return kernels.gate(gates, values, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        activation, kernels = ctx.constants
        grad_gates, grad_values, _ = kernels.gate_backward(grad, *ctx.saved_tensors, activation, False)
        return grad_gates, grad_values, None, None


def _adapted_mlp(
    first: Adapted, last: Adapted, activation: str, kernels: Kernels, dtype: ComputeDtype, inputs: Tensor
) -> Tensor:
    parts = inputs.to(dtype()), first, last, activation, kernels
    outputs, gated = AdaptedMlp.apply(*parts, *first.matrices, *last.matrices)
    # Gradient checkpointing stops recomputing a block once its last tensor is saved, and so spares this product.
    last.add_frozen(gated, [outputs.data])
    return cast(Tensor, outputs)


class AdaptedMlp(torch.autograd.Function):
    """All three layers with their adapters, so that the last one's input need not be stored either.

    The forward leaves the last frozen weight to its caller. The backward includes it.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, first: Adapted, last: Adapted, activation: str, kernels: Kernels, *_: Tensor
    ) -> tuple[Tensor, Tensor]:
        wide, first_small = first.through_adapters(inputs)
        first.add_frozen(inputs, wide)
        gated = kernels.gate(*wide, activation)
        (outputs,), last_small = last.through_adapters(gated)
        ctx.save_for_backward(inputs, *wide, *first_small, *last_small)
        ctx.constants = first, last, activation, kernels
        ctx.mark_non_differentiable(gated)
        ctx.set_materialize_grads(False)
        return outputs, gated

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        inputs, gates, values, narrow, down, up, last_narrow, last_down, last_up = ctx.saved_tensors
        first, last, activation, kernels = ctx.constants
        grads = [grad.flatten(0, -2)]
        grad_narrow = last.narrow_gradient(grads, last_up)
        grad_gated = last.input_gradient(grads, grad_narrow @ last_down).view_as(gates)
        *wide, gated = kernels.gate_backward(grad_gated, gates, values, activation, True)
        last_gradients = last.gradients(grads, grad_narrow, gated, last_narrow)
        grads, grad_inputs = [each.flatten(0, -2) for each in wide], None
        grad_narrow = first.narrow_gradient(grads, up)
        if ctx.needs_input_grad[0]:
            grad_inputs = first.input_gradient(grads, grad_narrow @ down).view_as(inputs)
        return grad_inputs, *[None] * 4, *first.gradients(grads, grad_narrow, inputs, narrow), *last_gradients
