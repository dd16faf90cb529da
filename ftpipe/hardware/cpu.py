"""The CPU."""

from pathlib import Path

from ftpipe.hardware.base import DeviceInfo, DeviceType

_CPUINFO = Path("/proc/cpuinfo")
_ZEN_5 = 26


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
        flags = _described("flags")
        # With these instructions bf16 is about three times as fast as fp32. Without them it is several times slower.
        return DeviceInfo(has_bf16="avx512_bf16" in flags or "amx_bf16" in flags)

    def runtime_facts(self) -> list[str | None]:
        # Torch picks its kernels by the processor's instructions.
        return [" ".join(sorted(flag for flag in _described("flags") if flag.startswith(("avx", "amx"))))]


def is_amd_with_full_avx512() -> bool:
    """Zen 4 has AVX-512 too, but computes it in two halves, no faster than AVX2."""
    is_recent = any(int(family) >= _ZEN_5 for family in _described("cpu family"))
    return is_recent and "AuthenticAMD" in _described("vendor_id") and "avx512f" in _described("flags")


def _described(field: str) -> set[str]:
    try:
        with _CPUINFO.open() as info:
            return next((set(line.partition(":")[2].split()) for line in info if line.startswith(field)), set())
    except OSError:
        return set()
