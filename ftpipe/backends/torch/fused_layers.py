"""Fused forwards for norms, attention, MLPs and LoRA, which store fewer activations and make fewer copies.

Each replaces the forward of one module instance, and only if a test shows that both give the same result.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.forward_overrides import Forward, blocks_of, with_globals
from ftpipe.backends.torch.fused_lora import Gate, LoraGroup, adapted_linear, adapted_together, gated_mlp
from ftpipe.backends.torch.kernels import Kernels, rotate, widened
from ftpipe.backends.torch.mixers.packing import replaceable_attention
from ftpipe.backends.torch.tensor_ops import ComputeDtype
from ftpipe.models.layers import text_modules

# Returns the positions whose outputs the loss reads, or None for all.
Positions = Callable[[], Tensor | None]
_SMALLEST_DIVISOR = 1e-12
_ROTARY = "apply_rotary_pos_emb"


def fused_layers(
    model: nn.Module, dtype: ComputeDtype, kernels: Kernels, tile: Callable[[], int], predicting: Positions
) -> dict[nn.Module, Forward]:
    """Return a fused replacement forward for each of the model's modules that supports one."""
    modules, attentions = list(text_modules(model).values()), replaceable_attention(model)
    # `tile()` is the most tokens that an MLP processes at once.
    mlps = {each: partial(in_tiles, own, tile) for each in modules if (own := gated_mlp(each, dtype, kernels))}
    found: dict[nn.Module, Forward] = {
        each: forward
        for each in modules
        if (forward := adapted_linear(each, dtype, kernels) or rms_norm(each, kernels) or gated_rms_norm(each, kernels))
    }
    found |= mlps
    for layer in attentions:
        found |= self_attention(layer, dtype, kernels)
    for block in blocks_of(model)[-1:]:
        children = list(block.children())
        # A router's loss depends on every token, and so does the mask that dropout draws.
        has_experts = any("expert" in name for name, _ in block.named_modules())
        has_dropout = any(isinstance(each, nn.Dropout) and each.p for each in block.modules())
        if mlps.keys().isdisjoint(children) or has_experts or has_dropout:
            continue
        outputs = [getattr(each, "o_proj", None) for each in children if each in attentions]
        for layer in [*(mlps.keys() & children), *filter(None, outputs)]:
            found[layer] = partial(where_needed, found.get(layer) or partial(type(layer).forward, layer), predicting)
    return found


def in_tiles(forward: Forward, size: Callable[[], int], inputs: Tensor) -> Tensor:
    """Run a position-wise `forward` on at most `size()` tokens at a time, to lower the backward's peak memory."""
    tiles = -(-inputs.shape[-2] // size())
    return forward(inputs) if tiles <= 1 else torch.cat([forward(each) for each in inputs.chunk(tiles, -2)], -2)


def where_needed(forward: Forward, needed: Positions, inputs: Tensor) -> Tensor:
    """Run a position-wise `forward` only at the `needed` positions, and return zeros at the others."""
    if (places := needed()) is None:
        return forward(inputs)
    outputs = forward(inputs.index_select(-2, places))
    return outputs.new_zeros(*inputs.shape[:-1], outputs.shape[-1]).index_copy(-2, places, outputs)


def rms_norm(module: Any, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """Return a memory-saving fused forward if the module is an RMSNorm, or else None."""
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
    """Return a fused forward for RMSNorm times a SiLU gate, or None for other modules, such as Mamba's gated norm."""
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


def self_attention(module: nn.Module, dtype: ComputeDtype, kernels: Kernels) -> dict[nn.Module, Forward]:
    """Return replacement forwards that fuse an attention layer's RoPE and its Q, K and V LoRA projections."""
    forward = partial(_with_our_rotary(type(module).forward, kernels), module)
    layers: list[Any] = [getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj")]
    if not (together := adapted_together(layers, dtype, kernels)):
        return {module: forward}
    shared = _SharedInput(together)
    own = {layer: partial(shared.project, at, LoraGroup([layer], dtype, kernels)) for at, layer in enumerate(layers)}
    return {module: partial(shared.around, forward), **own}


class _SharedInput:
    """Fuses the Q, K and V projections: the first one called computes all three, and the others reuse the result."""

    def __init__(self, together: LoraGroup) -> None:
        self._together, self._is_inside = together, False
        self._found: tuple[Tensor, tuple[Tensor, ...]] | None = None

    def around(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._is_inside = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside, self._found = False, None

    def project(self, number: int, alone: LoraGroup, inputs: Tensor) -> Tensor:
        if self._is_inside and self._found is None:
            self._found = inputs, self._together.all_outputs(inputs)
        return self._found[1][number] if self._found and self._found[0] is inputs else alone(inputs)


@cache
def _with_our_rotary(forward: Forward, kernels: Kernels) -> Forward:
    """Make an attention forward use the fused RoPE kernel, unless the model applies RoPE differently."""
    plain = inspect.unwrap(forward)
    if _ROTARY not in plain.__code__.co_names or not _rotates_halves(theirs := plain.__globals__.get(_ROTARY)):
        return forward
    return with_globals(plain, {_ROTARY: partial(_rotary, theirs, kernels)})


def _rotates_halves(theirs: Any) -> bool:
    """Test whether a model's `apply_rotary_pos_emb` is the usual rotate-half one. Some rotate adjacent pairs."""
    sample, angles = torch.arange(48.0).view(1, 2, 3, 8).sin(), torch.arange(24.0).view(1, 3, 8)
    try:
        found = theirs(sample, sample, angles.cos(), angles.sin())
        ours = rotate(sample, angles.cos(), angles.sin(), False)
        return all(torch.allclose(each, ours, atol=1e-5) for each in found)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return False


def _rotary(theirs: Forward, kernels: Kernels, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or args[2].requires_grad or {each.shape[-2:] for each in args} != {args[2].shape[1:]}:
        return theirs(*args, **kwargs)
    return tuple(_Rotation.apply(each, *args[2:], kernels) for each in args[:2])


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels) -> Tensor:
        ctx.constants = cos, sin, kernels
        return kernels.rotate(inputs, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, kernels = ctx.constants
        return kernels.rotate(grad, cos, sin, True), None, None, None
