"""Torch on a CPU."""

import ctypes
import sys
from contextlib import suppress

import torch

from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.hardware.memory import free_main_memory, peak_main_memory
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.reporting import count

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP_FREED_BLOCKS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_RETURN_FREED_BLOCKS = {_M_MMAP_MAX: 1 << 16, _M_TRIM_THRESHOLD: 1 << 17, _M_MMAP_THRESHOLD: 1 << 17}


class CpuDevice(TorchDevice):
    def __init__(self, settings: DeviceSettings, local_rank: int, saves_memory: bool) -> None:
        self.device = torch.device("cpu")
        # Keeping freed blocks spares each micro-batch its page faults, but would undo what a sharding engine saves.
        if sys.platform == "linux":
            with suppress(AttributeError):
                for option, value in (_RETURN_FREED_BLOCKS if saves_memory else _KEEP_FREED_BLOCKS).items():
                    ctypes.CDLL(None).mallopt(option, value)

    def name(self) -> str:
        return count(torch.get_num_threads(), "thread")

    def free_bytes(self) -> int:
        return free_main_memory()

    def peak_bytes(self) -> int:
        return peak_main_memory()
