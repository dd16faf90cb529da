"""Finding NVIDIA's and AMD's cards and HPUs, and narrowing them to those asked for, without importing torch."""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ftpipe.pipeline.errors import InputError

VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "hpu": "HABANA_VISIBLE_MODULES"}
_COMPUTE_CAPABILITY = 75, 76
_VOLTA, _TURING, _AMPERE = (7, 0), (7, 5), (8, 0)
# Gaudi 2's. Asking a card would acquire it.
_SMALLEST_HPU_BYTES = 96 << 30
_HABANA_VENDOR = "0x1da3"
_COUNT_HPUS = "import torch, habana_frameworks.torch; print(torch.hpu.device_count() * torch.hpu.is_available())"
_DESCRIBE_AMD_CARDS = """
import json, torch
count = torch.cuda.device_count()
first = count and torch.cuda.get_device_properties(0)
print(json.dumps([count, first and first.total_memory, first and first.gcnArchName]))
"""
# Vega, and RDNA before its third generation.
_AMD_WITHOUT_BF16 = ("gfx900", "gfx906", "gfx10")


@dataclass(frozen=True)
class DeviceInfo:
    count: int = 0
    # Where there are none: completes "needs a card, but ...".
    obstacle: str = ""
    has_bf16: bool = True
    # Of the first card, in bytes, where the driver tells.
    memory: int | None = None
    # Whether fp16 is much faster than fp32, as it is with tensor cores.
    has_fp16: bool = False


def show_only(kind: str, cards: list[int]) -> None:
    variable = VISIBLE[kind]
    if kind == "cuda" and "HIP_VISIBLE_DEVICES" in os.environ and _torch_build("hip"):
        # ROCm reads CUDA's variable only where its own is unset.
        variable = "HIP_VISIBLE_DEVICES"
    # A scheduler may have narrowed the cards already. Indices count within those, also in a sweep's later trials.
    allowed = os.environ.setdefault(f"FTPIPE_{variable}", os.environ.get(variable, "all"))
    names = None if allowed == "all" else [name for name in allowed.split(",") if name]
    if names is not None and max(cards) >= len(names):
        raise InputError(f"device.cards names card {max(cards)}, but {variable} allows only {len(names)}.")
    wanted = ",".join(str(card) if names is None else names[card] for card in cards)
    if _uses_a_card() and not f"{os.environ.get(variable, '0')},".startswith(f"{wanted},"):
        raise InputError("device.cards cannot change once a process has used a card. Start a new command for it.")
    os.environ[variable] = wanted


def find_cuda() -> DeviceInfo:
    """Find the cards that torch calls `cuda`: NVIDIA's, or AMD's where torch was built for ROCm."""
    if _torch_build("hip"):
        return _find_amd_cards()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        if Path("/dev/kfd").exists():
            return DeviceInfo(obstacle="the card here is AMD's, and the installed torch was built without ROCm")
        return DeviceInfo(obstacle="this machine has no NVIDIA driver")
    major, minor, count, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or any(
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, 0)
        for part, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True)
    ):
        return DeviceInfo(obstacle="the driver shows none (see nvidia-smi, device.cards and CUDA_VISIBLE_DEVICES)")
    capability, toolkit = (major.value, minor.value), _torch_build("cuda")
    if toolkit is None:
        return DeviceInfo(obstacle="the installed torch was built without CUDA (see pytorch.org for a build with it)")
    if capability < _TURING and int(toolkit.partition(".")[0]) >= 13:
        return DeviceInfo(
            obstacle=f"the installed torch was built for CUDA {toolkit}, which has no kernels for this card's compute "
            f"capability {major.value}.{minor.value} (see pytorch.org for a build for CUDA 12.6)"
        )
    driver.cuDeviceGetCount(ctypes.byref(count))
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    return DeviceInfo(count.value, "", capability >= _AMPERE, memory.value or None, has_fp16=capability >= _VOLTA)


def _find_amd_cards() -> DeviceInfo:
    """Torch is asked, since its wheels bring their own ROCm runtime, and loading another one first breaks them."""
    asked = _ask(_DESCRIBE_AMD_CARDS, *(os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR")))
    if asked.returncode:
        return DeviceInfo(obstacle=f"torch's ROCm build does not start ({_last_line(asked.stderr)})")
    count, memory, architecture = json.loads(_last_line(asked.stdout))
    if not count:
        return DeviceInfo(obstacle="ROCm shows none (see amd-smi, device.cards and HIP_VISIBLE_DEVICES)")
    return DeviceInfo(count, "", not architecture.startswith(_AMD_WITHOUT_BF16), memory, has_fp16=True)


def _torch_build(platform: str) -> str | None:
    """Return the version of `cuda` or `hip` that the installed torch was built for, if any."""
    torch = importlib.machinery.PathFinder.find_spec("torch")
    file = Path(torch.origin).with_name("version.py") if torch and torch.origin else None
    text = file.read_text(encoding="utf-8") if file and file.is_file() else ""
    found = re.search(rf"^{platform}\b.*= ['\"]([\d.]+)", text, re.MULTILINE)
    return found[1] if found else None


def find_hpus() -> DeviceInfo:
    if not has_gaudi_software():
        return DeviceInfo(obstacle="Intel's Gaudi software (the package habana_frameworks) is not installed")
    count = sum(map(_is_habana, Path("/dev/accel").glob("accel[0-9]*")))
    if not count:
        asked = _ask(_COUNT_HPUS, os.environ.get(VISIBLE["hpu"]))
        if asked.returncode:
            return DeviceInfo(obstacle=f"Intel's Gaudi software does not start ({_last_line(asked.stderr)})")
        count = int(_last_line(asked.stdout))
    if visible := os.environ.get(VISIBLE["hpu"]):
        count = min(count, len(visible.split(",")))
    return (
        DeviceInfo(count, memory=_SMALLEST_HPU_BYTES)
        if count
        else DeviceInfo(obstacle="the Gaudi driver shows none (see hl-smi, device.cards and HABANA_VISIBLE_MODULES)")
    )


@cache
def _ask(script: str, *visible: str | None) -> subprocess.CompletedProcess[str]:
    """Run a script that imports torch, in a process of its own, since a device's runtime cannot be unloaded.

    That takes seconds, so it runs once for each choice of `visible` cards.
    """
    environment = {**os.environ, "PT_HPU_LAZY_MODE": "0"}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def _last_line(output: str) -> str:
    return (output.strip().splitlines() or ["no message"])[-1]


def has_gaudi_software() -> bool:
    return importlib.util.find_spec("habana_frameworks") is not None


def _is_habana(device: Path) -> bool:
    vendor = Path("/sys/class/accel", device.name, "device", "vendor")
    return vendor.is_file() and vendor.read_text().strip() == _HABANA_VENDOR


def _uses_a_card() -> bool:
    descriptors = Path("/proc/self/fd").glob("*")
    drivers = "/dev/nvidia", "/dev/kfd", "/dev/accel"
    return any(path.exists() and str(path.resolve()).startswith(drivers) for path in descriptors)
