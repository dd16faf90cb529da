"""RMS norms that store one tensor, which the next layer stores anyway where it can be their output."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ftpipe.backends.torch.fused.mlp import Gate
from ftpipe.backends.torch.kernels import Kernels, widened

_SMALLEST_DIVISOR = 1e-12


def rms_norm(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    # A norm without weights may hold a buffer of that name, of any size.
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if not type(module).__name__.endswith("RMSNorm") or epsilon is None or weight is None or weight.dim() != 1:
        return None
    # Gemma stores its norms' weights less one. Trying the module tells which kind it is.
    with torch.no_grad():
        sample = torch.linspace(-1, 2, len(weight), device=weight.device)[None, None]
        expected, normalised = module(sample).float(), functional.rms_norm(sample, weight.shape, eps=epsilon)
        offsets = [one for one in (0, 1) if torch.allclose(normalised * (weight.float() + one), expected, 0.02, 1e-3)]
    return _fused_norm(module, epsilon, offsets[0], kernels) if len(offsets) == 1 else None


def gated_rms_norm(module: Any, kernels: Kernels) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Fuse a norm whose output is multiplied by an activated gate. Mamba's kind, which gates first, is left alone."""
    epsilon, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNormGated") or epsilon is None or weight is None or weight.dim() != 1:
        return None
    if [each.default for each in signature(module.forward).parameters.values()] != [Parameter.empty] * 2:
        return None
    with torch.no_grad():
        sample = torch.linspace(-1, 2, len(weight), device=weight.device)[None]
        ours = functional.rms_norm(sample, weight.shape, eps=epsilon) * weight * functional.silu(sample.flip(1))
        if not torch.allclose(ours, module(sample, sample.flip(1)).float(), 0.02, 1e-3):
            return None
    norm = _fused_norm(module, epsilon, 0, kernels)
    return lambda inputs, gate: Gate.apply(gate, norm(inputs), "silu", kernels)


def _fused_norm(module: Any, epsilon: float, offset: int, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    weight = module.weight
    is_invertible = not weight.requires_grad and bool((weight.float() + offset).abs().min() > _SMALLEST_DIVISOR)

    def forward(inputs: Tensor) -> Tensor:
        factors = module.weight.float() + offset if offset else module.weight
        if inputs.is_cuda and factors.dtype == inputs.dtype:
            # One kernel each way. Autocast would widen it to fp32.
            with torch.autocast("cuda", enabled=False):
                return functional.rms_norm(inputs, factors.shape, factors, epsilon)
        if not torch.is_grad_enabled():
            return kernels.norm(inputs, factors, epsilon)[0]
        return Norm.apply(inputs, factors, epsilon, is_invertible, kernels)

    return forward


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, is_invertible: bool, kernels: Kernels
    ) -> Tensor:
        outputs, scale = kernels.norm(inputs, weight, epsilon)
        ctx.save_for_backward(outputs if is_invertible else inputs, weight, scale)
        ctx.constants = is_invertible, kernels
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stored, weight, scale = ctx.saved_tensors
        is_invertible, kernels = ctx.constants
        unit = widened(stored).div_(weight.float()) if is_invertible else widened(stored).mul_(scale)
        grad_weight = (unit * grad).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return kernels.norm_backward(grad, unit, weight, scale), grad_weight, None, None, None
