"""A gated MLP that stores its two wide inputs only, and recomputes what is made from them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.fused.linear import Adapted, adapted_linear
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.tensors import ComputeDtype


def gated_mlp(module: Any, dtype: ComputeDtype, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    children = {name for name, _ in module.named_children()}
    is_split = children == {"gate_proj", "up_proj", "down_proj", "act_fn"}
    if not is_split and children != {"gate_up_proj", "down_proj", "activation_fn"}:
        return None
    activation = _name_of(module.act_fn if is_split else module.activation_fn, next(module.parameters()).device)
    if activation is None:
        return None
    if is_split:
        found = [adapted_linear(each, dtype) for each in (module.gate_proj, module.up_proj, module.down_proj)]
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
        both = (
            (module.gate_proj(inputs), module.up_proj(inputs)) if is_split else module.gate_up_proj(inputs).chunk(2, -1)
        )
        outputs: Tensor = module.down_proj(Gate.apply(*both, activation, kernels))
        return outputs

    return forward


def _name_of(activation: nn.Module, device: torch.device) -> str | None:
    if any(True for _ in activation.parameters()):
        return None
    sample = torch.linspace(-4, 4, 64, device=device)
    known = {"silu": functional.silu(sample), "gelu": functional.gelu(sample, approximate="tanh")}
    return next((name for name, values in known.items() if torch.allclose(activation(sample), values, atol=1e-6)), None)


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
