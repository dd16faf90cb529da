"""A gated MLP that stores its two wide inputs only, and recomputes what is made from them."""

from collections.abc import Callable
from copy import copy
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.fused.linear import Adapted, adapted_linear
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
    found = [adapted_linear(children[name], dtype) for name in names]
    layers = [layer for layer in found if layer and not layer.dropout]
    if len(layers) == 3:
        return lambda inputs: AdaptedMlp.apply(
            inputs.to(dtype()),
            layers,
            activation,
            kernels,
            *(matrix for layer in layers for matrix in (layer.down, layer.up)),
        )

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


class AdaptedMlp(torch.autograd.Function):
    """All three layers with their adapters, so that the last one's input need not be stored either."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, layers: list[Adapted], activation: str, kernels: Kernels, *_: Tensor
    ) -> Tensor:
        gates, gate_small = layers[0].project(inputs, inputs)
        values, value_small = layers[1].project(inputs, inputs)
        gated = kernels.gate(gates, values, activation)
        outputs, last_small = layers[2].project(gated, gated)
        ctx.save_for_backward(inputs, gates, values, *gate_small, *value_small, *last_small)
        ctx.constants = layers, activation, kernels
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gates, values, *small = ctx.saved_tensors
        layers, activation, kernels = ctx.constants
        last, (narrow, down, up) = layers[2], small[6:]
        grad = grad.reshape(-1, len(up))
        grad_narrow = last.narrow_gradient(grad, up)
        grad_gated = last.input_gradient(grad, grad_narrow @ down).view_as(gates)
        *wide_gradients, gated = kernels.gate_backward(grad_gated, gates, values, activation, True)
        last_gradients = last.adapter_gradients(grad, grad_narrow, gated, narrow)
        grad_inputs, gradients = None, []
        for layer, wide, (narrow, down, up) in zip(layers, wide_gradients, (small[:3], small[3:6]), strict=False):
            wide = wide.flatten(0, -2)
            grad_narrow = layer.narrow_gradient(wide, up)
            gradients += layer.adapter_gradients(wide, grad_narrow, inputs, narrow)
            if ctx.needs_input_grad[0]:
                grad_inputs = grad_narrow @ down if grad_inputs is None else grad_inputs.addmm_(grad_narrow, down)
                layer.input_gradient(wide, grad_inputs)
        return (
            None if grad_inputs is None else grad_inputs.view_as(inputs),
            None,
            None,
            None,
            *gradients,
            *last_gradients,
        )
