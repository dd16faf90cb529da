"""The CPU."""

from pathlib import Path

from ftpipe.hardware.base import DeviceInfo, DeviceType


class Cpu(DeviceType):
    label = "a CPU"
    torch_device = "ftpipe.backends.torch.devices.cpu:CpuDevice"
    settings = ("device.static_shapes", "device.compile")
    optimizers = ("adamw", "adamw_8bit")
    enough_tokens, efficiency = 1536, 0.6

    def largest_budget(self, precision: str) -> int:
        # In 16 bits more tokens take the same memory, and a micro-batch's fixed costs weigh more.
        return self.enough_tokens if precision == "fp32" else 2560

    def find(self) -> DeviceInfo:
        flags = _flags()
        # With these instructions bf16 is about three times as fast as fp32. Without them it is several times slower.
        return DeviceInfo(has_bf16="avx512_bf16" in flags or "amx_bf16" in flags)


def is_amd_with_avx512() -> bool:
    # No processor of Intel's has SSE4a.
    return {"sse4a", "avx512f"} <= _flags()


def _flags() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as info:
            return next((set(line.split()) for line in info if line.startswith("flags")), set())
    except OSError:
        return set()
