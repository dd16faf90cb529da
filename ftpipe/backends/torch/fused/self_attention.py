"""An attention layer's own forward, with its three projections as one and a leaner rotary embedding."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ftpipe.backends.torch.fused.linear import Adapted, adapted_together
from ftpipe.backends.torch.kernels import Kernels, rotate
from ftpipe.backends.torch.tensors import ComputeDtype

_PROJECTIONS, _ROTARY = ("q_proj", "k_proj", "v_proj"), "apply_rotary_pos_emb"
Forward = Callable[..., Any]


def self_attention(module: nn.Module, dtype: ComputeDtype, kernels: Kernels) -> dict[nn.Module, Forward]:
    """Return forwards for the layer and for its projections."""
    forward = partial(_with_our_rotary(type(module).forward, kernels), module)
    layers = [getattr(module, name, None) for name in _PROJECTIONS]
    if not (together := adapted_together(layers, dtype, kernels)):
        return {module: forward}
    shared = _SharedInput(together)
    own = {
        layer: partial(shared.project, at, Adapted([layer], dtype, kernels)) for at, layer in enumerate(layers) if layer
    }
    return {module: partial(shared.around, forward), **own}


class _SharedInput:
    """The first projection that is called computes all three, and the others find theirs."""

    def __init__(self, together: Adapted) -> None:
        self._together, self._is_inside = together, False
        self._found: tuple[Tensor, tuple[Tensor, ...]] | None = None

    def around(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._is_inside = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside, self._found = False, None

    def project(self, number: int, alone: Adapted, inputs: Tensor) -> Tensor:
        if self._is_inside and self._found is None:
            self._found = inputs, self._together.all_outputs(inputs)
        return self._found[1][number] if self._found and self._found[0] is inputs else alone(inputs)


@cache
def _with_our_rotary(forward: Forward, kernels: Kernels) -> Forward:
    """Return a copy of the function that calls our rotary embedding. The model's own module is not changed."""
    plain = inspect.unwrap(forward)
    if _ROTARY not in plain.__code__.co_names or not _rotates_halves(theirs := plain.__globals__.get(_ROTARY)):
        return forward
    names = {**plain.__globals__, _ROTARY: partial(_rotary, theirs, kernels)}
    ours = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    ours.__kwdefaults__ = plain.__kwdefaults__
    return ours


def _rotates_halves(theirs: Any) -> bool:
    """Try the model's function. Some rotate neighbouring pairs instead, or take other arguments."""
    sample, angles = torch.arange(48.0).view(1, 2, 3, 8).sin(), torch.arange(24.0).view(1, 3, 8)
    try:
        found, ours = (
            theirs(sample, sample, angles.cos(), angles.sin()),
            rotate(sample, angles.cos(), angles.sin(), False),
        )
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
