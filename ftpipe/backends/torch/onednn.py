"""Matrix products in fp32 through oneDNN. Torch's go to MKL, which leaves the AVX-512 of AMD's Zen 5 unused."""

from functools import cache

import torch
from torch import Tensor

from ftpipe.backends.torch import kernels
from ftpipe.hardware.cpu import is_amd_with_full_avx512

# In multiplications. For a smaller product, calling oneDNN costs more than it saves.
SMALLEST_PRODUCT = 1 << 22


@cache
def beats_mkl(dtype: torch.dtype) -> bool:
    """Decide by the processor and not by timing, so that a resumed run rounds alike. bf16 goes to oneDNN anyway."""
    return dtype == torch.float32 and is_amd_with_full_avx512() and bool(torch.backends.mkldnn.is_available())


def matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    if len(left) * right.numel() < SMALLEST_PRODUCT:
        return kernels.matmul(left, right, total)
    # oneDNN's fast kernels take a weight by rows or by columns, but not one with gaps.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, weight, None, "none", [], "")
    return product if total is None else total.add_(product)
