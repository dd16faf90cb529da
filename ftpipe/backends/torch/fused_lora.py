"""LoRA linear layers and gated MLPs with hand-written backward passes, which store fewer activations than peft's.

The frozen weight's matmul accumulates directly into the adapter's output, which saves a separate addition.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.tensor_ops import ComputeDtype, concatenated, dense_weight

# The layers that make the gates and the values, or both at once, and the one that follows them.
_LAYERS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)


class LoraGroup:
    """LoRA layers that share one input. Their A matrices are concatenated, so that one matmul serves them all."""

    def __init__(self, modules: Sequence[Any], dtype: ComputeDtype, kernels: Kernels) -> None:
        self._downs, self._ups = ([getattr(each, half)["default"] for each in modules] for half in ("lora_A", "lora_B"))
        self._bases, self._dtype = [each.get_base_layer() for each in modules], dtype
        self._matmul = kernels.matmul
        dropout = modules[0].lora_dropout["default"]
        self.dropout = dropout if isinstance(dropout, nn.Dropout) else None
        self._rank, self._scale = modules[0].r["default"], modules[0].scaling["default"]
        self._widths = [each.out_features for each in self._ups]

    @property
    def matrices(self) -> list[Tensor]:
        # Looked up at each use, since FSDP puts other tensors there while the block runs.
        return [each.weight for each in (*self._downs, *self._ups)]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.all_outputs(inputs)[0]

    def all_outputs(self, inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = inputs.to(self._dtype())
        dropped = self.dropout(inputs) if self.dropout and self.dropout.training else None
        outputs: tuple[Tensor, ...] = AdaptedLinear.apply(inputs, dropped, self, *self.matrices)
        return outputs

    def through_adapters(self, inputs: Tensor) -> tuple[list[Tensor], tuple[Tensor, ...]]:
        """Return each layer's `scale * B(A(x)) + bias`, and the tensors to save for the backward pass."""
        down, up = (concatenated([each.weight for each in half]).to(self._dtype()) for half in (self._downs, self._ups))
        narrow = functional.linear(inputs, down).mul_(self._scale)
        parts = zip(narrow.split(self._rank, -1), up.split(self._widths), self._bases, strict=True)
        return [functional.linear(own, matrix, base.bias) for own, matrix, base in parts], (narrow, down, up)

    def add_frozen(self, inputs: Tensor, outputs: Sequence[Tensor]) -> None:
        """Add each frozen weight's output to `outputs` in place. The addition is free inside the matmul."""
        for output, base in zip(outputs, self._bases, strict=True):
            self._matmul(inputs.flatten(0, -2), self._weight(base).T, output.view(-1, output.shape[-1]))

    def narrow_gradient(self, grads: Sequence[Tensor], up: Tensor) -> Tensor:
        """Return the gradient of the low-rank activations, the output of LoRA's A matrices."""
        pairs = zip(grads, up.split(self._widths), strict=True)
        return concatenated([grad @ matrix for grad, matrix in pairs], 1).mul_(self._scale)

    def gradients(self, grads: Sequence[Tensor], grad_narrow: Tensor, inputs: Tensor, narrow: Tensor) -> list[Tensor]:
        """Return the gradients of all the LoRA A matrices, followed by those of the B matrices."""
        # The order must match that of `matrices`.
        pairs = zip(grads, narrow.flatten(0, -2).split(self._rank, 1), strict=True)
        # On a CPU, it is quicker to read the wide factor as it lies in memory.
        ups = concatenated([(own.T @ grad).T if grad.is_cpu else grad.T @ own for grad, own in pairs])
        downs, dtype = grad_narrow.T @ inputs.flatten(0, -2), self._downs[0].weight.dtype
        return [*downs.to(dtype).split(self._rank), *ups.to(dtype).split(self._widths)]

    def input_gradient(self, grads: Sequence[Tensor], total: Tensor | None) -> Tensor:
        """Return the input's gradient through the frozen weights only, added in place to `total` if given."""
        for grad, base in zip(grads, self._bases, strict=True):
            total = self._matmul(grad, self._weight(base), total)
        assert total is not None
        return total

    def _weight(self, base: nn.Module) -> Tensor:
        """Return a frozen weight as (outputs, inputs) in the compute dtype, dequantizing a 4-bit one on each call."""
        return dense_weight(base).to(self._dtype())


def adapted_linear(module: Any, dtype: ComputeDtype, kernels: Kernels) -> LoraGroup | None:
    """Return a fused forward for a plain LoRA layer, or None for other modules and variants such as DoRA."""
    is_linear = isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper)
    is_plain_lora = is_linear and "default" in module.lora_A and not module.lora_variant
    return LoraGroup([module], dtype, kernels) if is_plain_lora else None


def adapted_together(modules: Sequence[Any], dtype: ComputeDtype, kernels: Kernels) -> LoraGroup | None:
    """Fuse LoRA layers that share an input, or return None if they have dropout or differ in rank or scale."""
    if not all((own := adapted_linear(each, dtype, kernels)) and not own.dropout for each in modules):
        return None
    kinds = {(each.r["default"], each.scaling["default"], each.in_features) for each in modules}
    return LoraGroup(modules, dtype, kernels) if len(kinds) == 1 else None


class AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, dropped: Tensor | None, layers: LoraGroup, *_: Tensor) -> tuple[Tensor, ...]:
        adapter_inputs = inputs if dropped is None else dropped
        outputs, small = layers.through_adapters(adapter_inputs)
        layers.add_frozen(inputs, outputs)
        ctx.save_for_backward(adapter_inputs, *small)
        ctx.layers, ctx.has_dropout = layers, dropped is not None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        adapter_inputs, narrow, down, up = ctx.saved_tensors
        grads = [each.flatten(0, -2) for each in given]
        grad_narrow = ctx.layers.narrow_gradient(grads, up)
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0]:
            through_adapter = grad_narrow @ down
            grad_dropped = through_adapter.view_as(adapter_inputs) if ctx.has_dropout else None
            grad_inputs = ctx.layers.input_gradient(grads, None if ctx.has_dropout else through_adapter)
            grad_inputs = grad_inputs.view_as(adapter_inputs)
        return grad_inputs, grad_dropped, None, *ctx.layers.gradients(grads, grad_narrow, adapter_inputs, narrow)


def gated_mlp(module: Any, dtype: ComputeDtype, kernels: Kernels) -> Callable[[Tensor], Tensor] | None:
    """Return a gated MLP's fused forward, which recomputes the activation in the backward. None for other modules."""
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
        both = [layer(inputs) for layer in first] if len(first) > 1 else first[0](inputs).chunk(2, -1)
        outputs: Tensor = last(Gate.apply(*both, activation, kernels))
        return outputs

    return forward


def _activation_of(module: Any, names: tuple[str, ...]) -> str | None:
    """Return "silu" or "gelu" if the module is a standard gated MLP with that activation, or else None."""
    others = [child for name, child in module.named_children() if name not in names]
    has_weights = any(list(each.parameters()) for each in others) or list(module.parameters(recurse=False))
    if has_weights or len(others) > 1 or any(isinstance(each, nn.Dropout) for each in others):
        return None
    if len(signature(type(module).forward).parameters) != 2:
        return None
    # The module's forward runs on a shallow copy, in which the linear layers return fixed values.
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
    first: LoraGroup, last: LoraGroup, activation: str, kernels: Kernels, dtype: ComputeDtype, inputs: Tensor
) -> Tensor:
    matrices = [*first.matrices, *last.matrices]
    outputs, gated = AdaptedMlp.apply(inputs.to(dtype()), first, last, activation, kernels, *matrices)
    # Gradient checkpointing stops recomputing a block once its last tensor is saved, and so spares this product.
    last.add_frozen(gated, [outputs.data])
    return cast(Tensor, outputs)


class AdaptedMlp(torch.autograd.Function):
    """A gated MLP's three LoRA layers as one autograd function, so that the down projection's input is not stored.

    The forward omits the down projection's frozen weight, whose output the caller must add. The backward does include
    the gradient through that weight.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, first: LoraGroup, last: LoraGroup, activation: str, kernels: Kernels, *_: Tensor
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
