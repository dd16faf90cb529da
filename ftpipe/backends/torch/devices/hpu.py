"""Intel Gaudi as a torch device. Written from the source of its PyTorch bridge; it has run only in simulation."""

import os
from contextlib import suppress
from functools import cache
from typing import Any

import habana_frameworks.torch  # noqa: F401
import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.hardware.devices import Hpu
from ftpipe.hardware.settings import DeviceSettings

_FUSED_ATTENTION = "ftpipe_gaudi"


class HpuDevice(TorchDevice):
    compile_backend = "hpu_backend"
    has_fused_adamw = False
    fused_attention = _FUSED_ATTENTION

    def __init__(self, settings: DeviceSettings, local_rank: int, saves_memory: bool) -> None:
        self._api: Any = vars(torch)["hpu"]
        if visible := os.environ.get(Hpu.visible_variable):
            # Else a single process takes any free HPU, even one that is not named. A scheduler may show it just one.
            self._api.set_device(local_rank if "," in visible else 0)
        # Each process acquires one HPU, whose index does not follow from its rank.
        self.device = torch.device("hpu", self._api.current_device())

    @staticmethod
    def collective_backend() -> str:
        import habana_frameworks.torch.distributed.hccl  # noqa: F401

        return "hccl"

    def name(self) -> str:
        return str(self._api.get_device_name())

    def free_bytes(self) -> int:
        return int(self._api.mem_get_info()[0])

    def peak_bytes(self) -> int:
        return int(self._api.max_memory_allocated())

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._api.manual_seed_all(seed)

    def generator(self, seed: int) -> None:
        """Seed the HPU's default random generator and return None, since torch 2.6 cannot create another for an HPU."""
        self._api.manual_seed_all(seed)

    def prepare_for_4_bits(self) -> None:
        _register_scale_dequantization()


@cache
def _register_scale_dequantization() -> None:
    # bitsandbytes has no HPU kernel for double quantization's scales. Its default asks Inductor, which Gaudi lacks.
    import bitsandbytes  # noqa: F401

    def dequantize(codes: Tensor, absmax: Tensor, table: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
        values = table.index_select(0, codes.flatten().int())
        scales = absmax[:, None].expand(-1, blocksize).flatten()[: len(values)]
        return (values * scales).to(dtype).view(codes.shape)

    # A later release may bring one.
    with suppress(RuntimeError):
        torch.library.register_kernel("bitsandbytes::dequantize_blockwise", "hpu", dequantize)


def _fused_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Call Gaudi's FusedSDPA directly, since the option that makes torch's SDPA use it varies by release."""
    groups = query.shape[1] // key.shape[1]
    key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
    # Gaudi 1.21 is reported to confuse transposed views of equal size, so the kernel is never given one.
    query, key, value = (each.to(value.dtype).contiguous() for each in (query, key, value))
    # Only a sliding window comes with a mask.
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = (~attention_mask).to(value.dtype) * torch.finfo(value.dtype).min
    output = FusedSDPA.apply(query, key, value, attention_mask, 0.0, attention_mask is None, scaling)
    # Going through a flat shape makes the gradient contiguous too.
    return output.flatten().view(output.shape).transpose(1, 2), None


AttentionInterface.register(_FUSED_ATTENTION, _fused_attention)
AttentionMaskInterface.register(_FUSED_ATTENTION, sdpa_mask)
