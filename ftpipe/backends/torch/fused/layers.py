"""Fused forwards for the modules of our own model. No class is changed."""

from collections.abc import Callable

from torch import Tensor, nn

from ftpipe.backends.torch.fused.linear import adapted_linear
from ftpipe.backends.torch.fused.mlp import gated_mlp
from ftpipe.backends.torch.fused.norm import gated_rms_norm, rms_norm
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.tensors import ComputeDtype


def fused_layers(model: nn.Module, dtype: ComputeDtype, kernels: Kernels) -> dict[nn.Module, Callable[..., Tensor]]:
    found = {
        module: adapted_linear(module, dtype)
        or gated_mlp(module, dtype, kernels)
        or rms_norm(module, kernels)
        or gated_rms_norm(module, kernels)
        for module in model.modules()
    }
    return {module: forward for module, forward in found.items() if forward}
