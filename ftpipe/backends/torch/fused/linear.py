"""A frozen linear layer and its LoRA adapter as one operation, whose sums happen inside the matrix products."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.tensors import ComputeDtype, dense_weight


class Adapted:
    def __init__(self, module: Any, dtype: ComputeDtype) -> None:
        self._down, self._up = module.lora_A["default"], module.lora_B["default"]
        self._dtype = dtype
        dropout = module.lora_dropout["default"]
        self.dropout = dropout if isinstance(dropout, nn.Dropout) else None
        self._base, self._scale = module.get_base_layer(), module.scaling["default"]

    # Looked up at each use, since FSDP puts other tensors there while the block runs.
    @property
    def down(self) -> Tensor:
        down: Tensor = self._down.weight
        return down

    @property
    def up(self) -> Tensor:
        up: Tensor = self._up.weight
        return up

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype())
        dropped = self.dropout(inputs) if self.dropout and self.dropout.training else None
        return AdaptedLinear.apply(inputs, dropped, self.down, self.up, self)

    def project(self, inputs: Tensor, adapter_inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the outputs, and the small tensors that the gradients need."""
        down, up = self.down.to(self._dtype()), self.up.to(self._dtype())
        narrow = functional.linear(adapter_inputs.flatten(0, -2), down).mul_(self._scale)
        # The narrow product comes first: the wide one is bound by arithmetic, and adds to it for free.
        outputs = functional.linear(narrow.unflatten(0, inputs.shape[:-1]), up, self._base.bias)
        outputs.view(-1, len(up)).addmm_(inputs.flatten(0, -2), self._weight().T)
        return outputs, (narrow, down, up)

    def narrow_gradient(self, grad: Tensor, up: Tensor) -> Tensor:
        """Return the gradient of the down matrix's output."""
        return (grad @ up).mul_(self._scale)

    def adapter_gradients(self, grad: Tensor, grad_narrow: Tensor, inputs: Tensor, narrow: Tensor) -> list[Tensor]:
        """Return the gradients of the down and the up matrix."""
        return [grad_narrow.T @ inputs.flatten(0, -2), grad.T @ narrow]

    def input_gradient(self, grad: Tensor, total: Tensor | None) -> Tensor:
        """Return the input's gradient through the frozen weight alone, added to `total` if there is one."""
        return grad @ self._weight() if total is None else total.addmm_(grad, self._weight())

    def _weight(self) -> Tensor:
        """Return the weight as (outputs, inputs). A quantized one is unpacked for each product, and never kept."""
        return dense_weight(self._base).to(self._dtype())


def adapted_linear(module: Any, dtype: ComputeDtype) -> Adapted | None:
    """Wrap a linear layer, or return None for a variant such as DoRA, which keeps peft's own forward."""
    is_linear = isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper)
    is_plain_lora = is_linear and "default" in module.lora_A and not module.lora_variant
    return Adapted(module, dtype) if is_plain_lora else None


class AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, dropped: Tensor | None, _down: Tensor, _up: Tensor, layer: Adapted) -> Tensor:
        adapter_inputs = inputs if dropped is None else dropped
        outputs, small = layer.project(inputs, adapter_inputs)
        ctx.save_for_backward(adapter_inputs, *small)
        ctx.layer, ctx.has_dropout = layer, dropped is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adapter_inputs, narrow, down, up = ctx.saved_tensors
        grad = grad.reshape(-1, len(up))
        grad_narrow = ctx.layer.narrow_gradient(grad, up)
        grad_down, grad_up = ctx.layer.adapter_gradients(grad, grad_narrow, adapter_inputs, narrow)
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0]:
            through_adapter = grad_narrow @ down
            grad_dropped = through_adapter.view_as(adapter_inputs) if ctx.has_dropout else None
            grad_inputs = ctx.layer.input_gradient(grad, None if ctx.has_dropout else through_adapter)
            grad_inputs = grad_inputs.view_as(adapter_inputs)
        return grad_inputs, grad_dropped, grad_down, grad_up, None
