"""Control over precision: exempting modules from autocast, and running a 16-bit model in fp32 for the self-check."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.torch.blocks import Forward

_HALVES = (torch.bfloat16, torch.float16)


def forwards_outside_autocast(model: Any, device: torch.device) -> dict[nn.Module, Forward]:
    """Return forwards that run the model's rotary embeddings and embedding tables with autocast disabled.

    Gaudi's default autocast rounds the inputs of a product to bf16, which holds whole numbers only up to 256, so later
    positions would be wrong. It also copies an embedding table to fp32 for each lookup.
    """
    exempt = [each for each in model.modules() if isinstance(each, nn.Embedding) or "Rotary" in type(each).__name__]
    # peft's wrapper for trained token rows does the lookup itself.
    exempt.append(model.get_input_embeddings())
    return {module: partial(_outside_autocast, module.forward, device.type) for module in exempt}


def _outside_autocast(forward: Forward, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)


class InFloat32(TorchDispatchMode):
    """Runs a 16-bit model in fp32 without copying it, by upcasting each operation's 16-bit inputs on the fly.

    The embeddings' output is upcast first, and from there every 16-bit tensor that meets an fp32 one. This works below
    autograd, which therefore saves the 16-bit weights for the backward pass, and not their fp32 copies.
    """

    def __init__(self, *, has_backward: bool = True) -> None:
        super().__init__()
        self._has_backward = has_backward

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.dim()}
        if func is torch.ops.aten.embedding.default:
            return func(*args, **kwargs).float()
        if func.namespace == "bitsandbytes":
            # Its operators take the dtype to unpack 4-bit weights to.
            args = [torch.float32 if isinstance(each, torch.dtype) and each in _HALVES else each for each in args]
        if torch.float32 in dtypes and not func._schema.is_mutable:
            args = [_widened(each) for each in args]
            kwargs = {name: _widened(each) for name, each in kwargs.items()}
            # Layers round their input to their weight's dtype. In the backward pass, a gradient must take that dtype.
            is_forward = torch.is_grad_enabled() or not self._has_backward
            if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") in _HALVES and is_forward:
                kwargs["dtype"] = torch.float32
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value
