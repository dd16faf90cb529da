"""The GPUs that torch calls `cuda`: NVIDIA's, or AMD's where torch was built for ROCm."""

import ctypes
import importlib.machinery
import json
import os
import re
import sys
from pathlib import Path

from ftpipe.hardware.base import Accelerator, DeviceInfo, ask_torch
from ftpipe.pipeline.versions import version_of

_COMPUTE_CAPABILITY = 75, 76
_VOLTA, _TURING, _AMPERE = (7, 0), (7, 5), (8, 0)
_DESCRIBE_AMD_GPUS = """
import json, torch
count = torch.cuda.device_count()
first = count and torch.cuda.get_device_properties(0)
print(json.dumps([count, first and first.total_memory, first and first.gcnArchName]))
"""
# Vega, and RDNA before its third generation.
_AMD_WITHOUT_BF16 = ("gfx900", "gfx906", "gfx10")


class Cuda(Accelerator):
    label, noun, visible_variable = "a CUDA GPU", "CUDA GPU", "CUDA_VISIBLE_DEVICES"
    torch_device = "ftpipe.backends.torch.devices.cuda:CudaDevice"
    settings = (
        *("device.static_shapes", "device.compile", "device.cards", "device.tf32"),
        *("device.offload_activations", "engine.offload"),
    )
    optimizers = ("adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit")
    pins_memory = True
    logits_at_once, runtime_bytes = 1 << 27, 800e6

    def find(self) -> DeviceInfo:
        return _find_amd_gpus() if _torch_build("hip") else _find_nvidia_gpus()

    def is_expected(self) -> bool:
        return True

    def runtime_facts(self) -> list[str | None]:
        return [version_of("triton"), version_of("fla-core")]

    def show_only(self, indices: list[int], variable: str | None = None) -> None:
        # ROCm reads CUDA's variable only where its own is unset.
        is_overruled = "HIP_VISIBLE_DEVICES" in os.environ and _torch_build("hip")
        super().show_only(indices, "HIP_VISIBLE_DEVICES" if is_overruled else variable)


def _find_nvidia_gpus() -> DeviceInfo:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        if Path("/dev/kfd").exists():
            return DeviceInfo(obstacle="the GPU here is AMD's, and the installed torch was built without ROCm")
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
            obstacle=f"the installed torch was built for CUDA {toolkit}, which has no kernels for this GPU's compute "
            f"capability {major.value}.{minor.value} (see pytorch.org for a build for CUDA 12.6)"
        )
    driver.cuDeviceGetCount(ctypes.byref(count))
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    return DeviceInfo(count.value, "", capability >= _AMPERE, memory.value or None, has_fp16=capability >= _VOLTA)


def _find_amd_gpus() -> DeviceInfo:
    """Ask torch, since its wheels bring their own ROCm runtime, and loading another one first breaks them."""
    visible = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR"))
    started, answer = ask_torch(_DESCRIBE_AMD_GPUS, *visible)
    if not started:
        return DeviceInfo(obstacle=f"torch's ROCm build does not start ({answer})")
    count, memory, architecture = json.loads(answer)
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
