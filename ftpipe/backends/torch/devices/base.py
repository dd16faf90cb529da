"""All that differs between torch's devices. Gaudi's part is in hpu.py."""

import ctypes
import sys
from contextlib import suppress

import torch

from ftpipe.hardware.memory import free_main_memory, peak_main_memory
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.loading import OUT_OF_MEMORY
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.reporting import count

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


class Cpu:
    device = torch.device("cpu")
    compile_backend = "inductor"
    has_fused_adamw = True
    # A registered attention function for padded rows that beats SDPA, if there is one.
    fused_attention: str | None = None

    def name(self) -> str:
        return count(torch.get_num_threads(), "thread")

    def free_bytes(self) -> int:
        return free_main_memory()

    def peak_bytes(self) -> int:
        return peak_main_memory()

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def generator(self, seed: int) -> torch.Generator | None:
        """Return what to pass as `generator=` for random numbers on this device that follow from the seed."""
        return torch.Generator(self.device).manual_seed(seed)

    def may_have_flash_attention(self) -> bool:
        return False

    def prepare_for_4_bits(self) -> None:
        """Supply what bitsandbytes lacks on this device."""


class Cuda(Cpu):
    def __init__(self, settings: DeviceSettings, index: int) -> None:
        if not torch.cuda.is_available():
            raise InputError(
                f"There is a CUDA card, but torch {torch.__version__} cannot use it; its driver may be too old. "
                "Update the driver or install a matching torch. To train without the card, use device=cpu."
            )
        torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
        # A scheduler may show each rank its own card only.
        self.device = torch.device("cuda", index if torch.cuda.device_count() > 1 else 0)
        torch.cuda.set_device(self.device)
        try:
            torch.ones(1, device=self.device).add(1).item()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise InputError(
                    f"The {self.name()} is full. End what uses it, or name another in device.cards."
                ) from None
            raise InputError(
                f"torch {torch.__version__} cannot compute on the {self.name()}: {first_line(error)}. It was built for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build for this card from pytorch.org."
            ) from None

    def may_have_flash_attention(self) -> bool:
        """NVIDIA's kernel needs Ampere, and builds for Windows lack it."""
        return (
            torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(self.device)[0] >= 8
        )

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)(self.device)
        usable = min(free + torch.cuda.memory_reserved(self.device), allowed)
        return int(usable) - torch.cuda.memory_allocated(self.device)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)


def open_device(kind: str, settings: DeviceSettings, local_rank: int = 0, *, saves_memory: bool = False) -> Cpu:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if kind == "hpu":
        from ftpipe.backends.torch.devices.hpu import Hpu

        return Hpu(local_rank)
    if kind == "cuda":
        return Cuda(settings, local_rank)
    _tune_allocator(saves_memory=saves_memory)
    return Cpu()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in OUT_OF_MEMORY)


def _tune_allocator(*, saves_memory: bool) -> None:
    """Keeping freed blocks spares each pass its page faults, but would undo what a sharding engine saves."""
    keeping = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
    returning = {_M_MMAP_MAX: 1 << 16, _M_TRIM_THRESHOLD: 1 << 17, _M_MMAP_THRESHOLD: 1 << 17}
    if sys.platform == "linux":
        with suppress(AttributeError):
            for option, value in (returning if saves_memory else keeping).items():
                ctypes.CDLL(None).mallopt(option, value)
