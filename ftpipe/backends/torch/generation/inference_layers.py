"""Faster forwards of linear and embedding layers for generation, where batches are small and there is no backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftpipe.backends.torch.devices.base import Product, TorchDevice
from ftpipe.backends.torch.forward_backward import LossModel
from ftpipe.backends.torch.forward_overrides import Forward
from ftpipe.backends.torch.loading import is_quantized
from ftpipe.backends.torch.tensor_ops import dense_weight
from ftpipe.models.layers import text_modules

_SHARE_FOR_A_COPY = 0.25


class InferenceLayers:
    """Replacement forwards that hold a snapshot of the model's weights. They are stale once the weights change."""

    def __init__(self, root: LossModel, hardware: TorchDevice, free: int) -> None:
        self._dtype, self._hardware = root.dtype, hardware
        head, modules = root.model.get_output_embeddings(), text_modules(root.model).values()
        inner = {each for module in modules if _is_adapted(module) or module is head for each in module.modules()}
        layers = [each for each in modules if _is_adapted(each) or (_is_linear(each) and each not in inner)]
        table = _base_of(getattr(head, "token_adapter", head))
        sizes = (each.weight.numel() * (2 if is_quantized(each) else 1) for each in (table, *map(_base_of, layers)))
        has_room = sum(sizes) * root.dtype.itemsize <= free * _SHARE_FOR_A_COPY
        self._copies = hardware.prefers_own_layout(root.dtype) and has_room
        # The bytes left for 16-bit copies of fp32 weights.
        self._room = 0.0 if self._copies else free * _SHARE_FOR_A_COPY
        self.head = self._product(table.weight)
        self.forwards: dict[nn.Module, Forward | None] = {each: self._layer(each) for each in layers}
        # A fused MLP would go past its layers' forwards.
        fused = root.fused_modules - {*layers}
        self.forwards |= {each: None for each in fused if not self.forwards.keys().isdisjoint(each.children())}
        for each in modules:
            if isinstance(each, TrainableTokensLayer) and isinstance(each.base_layer, nn.Embedding):
                self.forwards[each] = _with_trained_rows(each)

    def _product(self, weight: Tensor, bias: Tensor | None = None) -> Product:
        bias = None if bias is None else bias.detach().to(self._dtype)
        weight, size = weight.detach(), weight.numel() * self._dtype.itemsize
        if size < weight.nbytes and size <= self._room:
            # Autocast keeps no cast of a detached weight, and would round it again for each token.
            weight, self._room = weight.to(self._dtype), self._room - size
        return self._hardware.product(weight, bias, self._dtype, may_copy=self._copies)

    def _layer(self, module: Any) -> Callable[[Tensor], Tensor]:
        base, dtype = _base_of(module), self._dtype
        down, up, ratio = _adapter_of(module)
        if self._copies and dtype == torch.float32 and down is not None:
            # The weight is copied anyway. In 16 bits, merging would round most of the adapter away.
            merged = torch.addmm(dense_weight(base).float(), up, down)
            return self._product(merged if ratio is None else merged.mul_(ratio[:, None]), base.bias)
        if self._copies and down is not None and ratio is None:
            # The adapter's outputs join the inputs, so one product does the work of two and sums in fp32.
            joined = self._product(torch.cat([dense_weight(base).to(dtype), up.to(dtype)], 1), base.bias)
            return partial(_with_narrow, joined, self._product(down))
        stays_packed = is_quantized(base) and not self._copies
        product = partial(type(base).forward, base) if stays_packed else self._product(dense_weight(base), base.bias)
        if down is None:
            return product
        return partial(_adapted, product, down.T.to(dtype), up.T.to(dtype), ratio, base.bias)


def _adapted(
    product: Product, down: Tensor, up: Tensor, ratio: Tensor | None, bias: Tensor | None, x: Tensor
) -> Tensor:
    y = product(x).to(up.dtype)
    y.view(-1, y.shape[-1]).addmm_(x.reshape(-1, len(down)).to(up.dtype) @ down, up)
    if ratio is None:
        return y
    return (y * ratio if bias is None else (y - bias) * ratio + bias).to(y.dtype)


def _with_narrow(joined: Product, narrow: Product, x: Tensor) -> Tensor:
    own = narrow(x)
    return joined(torch.cat([x.to(own.dtype), own], -1))


def _adapter_of(module: Any) -> tuple[Any, Any, Tensor | None]:
    """Return a layer's (LoRA A, scaled LoRA B, DoRA output scale), with None for any that has no effect."""
    if not _is_adapted(module):
        return None, None, None
    down = module.lora_A["default"].weight.float()
    up = module.lora_B["default"].weight.float() * module.scaling["default"]
    if not module.use_dora["default"]:
        return (down, up, None) if up.any() else (None, None, None)
    lengths = torch.addmm(dense_weight(_base_of(module)).float(), up, down).norm(dim=1)
    return down, up, module.lora_magnitude_vector["default"].weight / lengths


def _with_trained_rows(layer: Any) -> Callable[[Tensor], Tensor]:
    """Return an embedding lookup that uses the trained token rows. peft's own would copy the whole table each time."""
    rows, base = layer.trainable_tokens_delta["default"].to(layer.base_layer.weight), layer.base_layer
    rows = rows * getattr(base, "embed_scale", 1)
    tokens = torch.tensor(layer.token_indices["default"], device=rows.device)

    def look_up(ids: Tensor) -> Tensor:
        matches, found = ids[..., None] == tokens, base(ids)
        return torch.where(matches.any(-1, keepdim=True), rows[matches.int().argmax(-1)].to(found.dtype), found)

    return look_up


def _is_linear(module: Any) -> bool:
    """Return whether a module is a plain linear layer. A subclass, such as an MoE router, may do more."""
    return type(module) in (nn.Linear, Conv1D) or (isinstance(module, nn.Linear) and is_quantized(module))


def _is_adapted(module: Any) -> bool:
    is_lora = isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper) and "default" in module.lora_A
    return is_lora and _is_linear(module.get_base_layer())


def _base_of(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module
