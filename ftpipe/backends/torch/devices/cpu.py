"""The CPU as a torch device: malloc tuning, cache-friendly kernels, and matrix products through oneDNN."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ftpipe.backends.torch.devices.base import Product, TorchDevice
from ftpipe.backends.torch.kernels import Kernels, cross_entropy, matmul, widened
from ftpipe.hardware.devices import is_amd_with_full_avx512
from ftpipe.hardware.memory import free_main_memory, peak_main_memory
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.progress import count

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP_FREED_BLOCKS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_RETURN_FREED_BLOCKS = {_M_MMAP_MAX: 1 << 16, _M_TRIM_THRESHOLD: 1 << 17, _M_MMAP_THRESHOLD: 1 << 17}
_USUAL_ROWS = 32
_LOGITS_IN_CACHE = 1 << 19
# In multiplications. For a smaller product, calling oneDNN costs more than it saves.
SMALLEST_ONEDNN_PRODUCT = 1 << 22


class CpuDevice(TorchDevice):
    def __init__(self, settings: DeviceSettings, local_rank: int, saves_memory: bool) -> None:
        self.device = torch.device("cpu")
        # Keeping freed blocks spares each micro-batch its page faults, but would undo what a sharding engine saves.
        if sys.platform == "linux":
            with suppress(AttributeError):
                for option, value in (_RETURN_FREED_BLOCKS if saves_memory else _KEEP_FREED_BLOCKS).items():
                    ctypes.CDLL(None).mallopt(option, value)

    def prefers_own_layout(self, dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def product(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, may_copy: bool) -> Product:
        """Return a function that applies a linear layer in inference, using oneDNN where that is faster."""
        # At 32 rows, MKL would spend a third of its time repacking the weight.
        if not self.prefers_own_layout(dtype) or (weight.dtype != dtype and not may_copy):
            return super().product(weight, bias, dtype, may_copy=may_copy)
        held = (
            torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), _USUAL_ROWS) if may_copy else weight
        )
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda rows: multiply(rows.to(dtype), held, bias, "none", [], "")

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return Kernels(
            matmul=onednn_matmul if onednn_beats_mkl(dtype) else matmul,
            norm_backward=_norm_backward,
            cross_entropy=_cross_entropy_in_cache,
        )

    def name(self) -> str:
        return count(torch.get_num_threads(), "thread")

    def free_bytes(self) -> int:
        return free_main_memory()

    def peak_bytes(self) -> int:
        return peak_main_memory()


def _cross_entropy_in_cache(logits: Tensor, targets: Tensor, *options: Any) -> Tensor:
    """Compute the cross-entropy a few rows at a time, so that the fp32 logits stay in the CPU's cache."""
    rows = max(_LOGITS_IN_CACHE // logits.shape[1], torch.get_num_threads())
    pairs = zip(logits.split(rows), targets.split(rows), strict=True)
    return torch.cat([cross_entropy(own, wanted, *options) for own, wanted in pairs])


def _norm_backward(grad: Tensor, unit: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Return RMSNorm's input gradient in one pass, with torch's weight-norm kernel, which has the same formula."""
    rows, length = (-1, grad.shape[-1]), grad.shape[-1] ** 0.5
    weighted, scale = widened(grad).mul_(weight.float()).reshape(rows).contiguous(), scale.reshape(-1, 1)
    found: Tensor = torch.ops.aten._weight_norm_interface_backward(
        weighted, unit.reshape(rows).contiguous(), scale * length, torch.full_like(scale, length), 0
    )[0]
    return found.view(grad.shape).to(grad.dtype)


@cache
def onednn_beats_mkl(dtype: torch.dtype) -> bool:
    """Return whether fp32 matmuls should use oneDNN. Torch's default, MKL, leaves AMD Zen 5's AVX-512 unused.

    The choice is made by processor type and not by timing, so that a resumed run has the same rounding. Torch already
    uses oneDNN for bf16.
    """
    return dtype == torch.float32 and is_amd_with_full_avx512() and bool(torch.backends.mkldnn.is_available())


def onednn_matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    if len(left) * right.numel() < SMALLEST_ONEDNN_PRODUCT:
        return matmul(left, right, total)
    # oneDNN's fast kernels take a weight by rows or by columns, but not one with gaps.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")
    return product if total is None else total.add_(product)
