"""`TorchDevice`, the interface through which the torch backend gets a device's memory, seeds and kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name

import torch
from torch import Tensor
from torch.nn import functional

from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.tensor_ops import DTYPES
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.loading import OUT_OF_MEMORY

# Applies one linear layer to a batch of input rows.
Product = Callable[[Tensor], Tensor]


class TorchDevice(ABC):
    device: torch.device
    compile_backend = "inductor"
    has_fused_adamw = True
    # A registered attention function for padded rows that beats SDPA, if there is one.
    fused_attention: str | None = None
    # Set by `kernels`: the reason for each device-specific kernel that was rejected.
    refused_kernels: dict[str, str] | None = None

    @abstractmethod
    def __init__(self, settings: DeviceSettings, local_rank: int, saves_memory: bool) -> None: ...

    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def peak_bytes(self) -> int: ...

    @staticmethod
    def collective_backend() -> str | None:
        """Return this device's torch.distributed backend, such as "nccl", or None if there is none."""
        return None

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def generator(self, seed: int) -> torch.Generator | None:
        """Return a seeded random generator, or None if the device can only seed its global one."""
        return torch.Generator(self.device).manual_seed(seed)

    def prefers_own_layout(self, dtype: torch.dtype) -> bool:
        """Return whether small-batch matmuls are faster on this device with a prepacked copy of the weight."""
        return False

    def product(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, may_copy: bool) -> Product:
        """Return a function that applies this linear layer's weight and bias, optimized for small-batch inference."""
        return lambda rows: functional.linear(rows, weight, bias)

    def kernels(self, dtype: torch.dtype) -> Kernels:
        """Return this device's fastest kernels for the fused layers and the loss, without using torch.compile."""
        return Kernels()

    def may_have_flash_attention(self) -> bool:
        return False

    def prepare_for_4_bits(self) -> None:  # noqa: B027
        """Register any 4-bit kernels that bitsandbytes lacks on this device."""


def open_device(device: Device, settings: DeviceSettings, rank: int = 0, saves_memory: bool = False) -> TorchDevice:
    """Set up and return the torch device for the process with this local `rank`."""
    if settings.threads:
        torch.set_num_threads(settings.threads)
    opened: TorchDevice = resolve_name(device.type.torch_device)(settings, rank, saves_memory)
    return opened


def matmul(size: int, device: Device, settings: DeviceSettings) -> Callable[[], object]:
    matrix = torch.rand(size, size).to(open_device(device, settings).device, DTYPES[device.precision])
    return lambda: (matrix @ matrix)[0, 0].item()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in OUT_OF_MEMORY)
