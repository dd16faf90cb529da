"""The device types (CPU, CUDA, Gaudi and MLX): what each supports, and how to detect it without importing torch."""

import ctypes
import importlib.machinery
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ftpipe.models.quantization import FourBitFormat
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.setting_declarations import Condition
from ftpipe.pipeline.unused_settings import only_with


@dataclass(frozen=True)
class DeviceInfo:
    # How many accelerators are visible.
    count: int = 0
    # Why the device cannot be used. It completes "needs a CUDA GPU, but ...".
    obstacle: str = ""
    has_bf16: bool = True
    # The first accelerator's memory in bytes, if the driver tells.
    memory: int | None = None
    # Whether fp16 is much faster than fp32, as it is with tensor cores.
    has_fp16: bool = False


class DeviceType(ABC):
    # How messages name it: "a CPU".
    label: str
    framework = "torch"
    # The `module:Class` of its `TorchDevice`, if its framework is torch.
    torch_device = ""
    # The device-specific settings that apply to it.
    settings: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    optimizers: tuple[str, ...] = ("adamw",)
    four_bit_format: FourBitFormat = "bitsandbytes"
    reads_fp4 = True
    # Whether it compiles a graph for each shape, so that rows must be padded to a few fixed lengths.
    needs_static_shapes = False
    pins_memory = False
    # Whether training lacks fused attention, so that each block keeps its score matrix for the backward pass.
    keeps_attention_scores = False
    # The folder in ftpipe's cache where its runtime stores compiled graphs.
    cache_folder: str | None = None
    # Each micro-batch reads all the weights, so larger ones are faster. Past this size the gain is too small.
    enough_tokens: int
    # The same for generation: the largest useful batch of sequences, if their KV cache fits.
    answers_at_once = 64
    # The memory that the chunked loss works in, and how many logits it computes at once.
    logits_bytes, logits_at_once = 1 << 27, 1 << 23
    # The memory that is taken before any model is loaded.
    runtime_bytes = 550e6
    # The share of its peak matmul speed that training reaches, as measured by the benchmarks.
    efficiency = 0.35

    @abstractmethod
    def find(self) -> DeviceInfo:
        """Detect whether this device is present and usable, without importing torch."""

    def largest_budget(self, precision: str) -> int:
        return self.enough_tokens

    def is_expected(self) -> bool:
        """Return whether this machine is set up for the device, so that `device=auto` looks for it."""
        return False

    def why_picked(self, found: DeviceInfo) -> str:
        return f"found {self.label}"

    def runtime_facts(self) -> list[str | None]:
        """Return the library versions and hardware features that can change this device's results, for cache keys."""
        return []

    def set_environment(self, cache: Path | None) -> None:  # noqa: B027
        """Set the environment variables that the device's runtime reads when it is first imported."""


class Accelerator(DeviceType):
    """A device type with dedicated memory, such as a GPU, of which a machine can have several."""

    noun: str
    # The environment variable that lists the visible ones.
    visible_variable: str
    enough_tokens, logits_bytes, answers_at_once = 16384, 2 << 30, 256

    def why_picked(self, found: DeviceInfo) -> str:
        return f"found {count(found.count, self.noun)}"

    def show_only(self, indices: list[int], variable: str | None = None) -> None:
        """Make only the devices at `indices` visible to this process and its children."""
        variable = variable or self.visible_variable
        # A scheduler may have hidden some already. Indices count within the rest, also in a sweep's later trials.
        allowed = os.environ.setdefault(f"FTPIPE_{variable}", os.environ.get(variable, "all"))
        names = None if allowed == "all" else [name for name in allowed.split(",") if name]
        if names is not None and max(indices) >= len(names):
            raise InputError(f"device.cards names device {max(indices)}, but {variable} allows only {len(names)}.")
        wanted = ",".join(str(index) if names is None else names[index] for index in indices)
        if _has_opened_a_driver() and not f"{os.environ.get(variable, '0')},".startswith(f"{wanted},"):
            raise InputError(f"device.cards cannot change once a process has used {self.label}. Start a new command.")
        os.environ[variable] = wanted


@cache
def ask_torch(script: str, *visible: str | None) -> tuple[bool, str]:
    """Run a Python script in a subprocess, and return whether it succeeded and its last line of output."""
    # A device's runtime cannot be unloaded, hence the subprocess. Importing it takes seconds, hence the cache.
    # `visible` (the visible devices) only serves as part of the cache key.
    environment = {**os.environ, "PT_HPU_LAZY_MODE": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else "no message"


def _has_opened_a_driver() -> bool:
    descriptors = Path("/proc/self/fd").glob("*")
    drivers = "/dev/nvidia", "/dev/kfd", "/dev/accel"
    return any(path.exists() and str(path.resolve()).startswith(drivers) for path in descriptors)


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
        flags = _cpuinfo("flags")
        # With these instructions bf16 is about three times as fast as fp32. Without them it is several times slower.
        return DeviceInfo(has_bf16="avx512_bf16" in flags or "amx_bf16" in flags)

    def runtime_facts(self) -> list[str | None]:
        # Torch picks its kernels by the processor's instructions.
        return [" ".join(sorted(flag for flag in _cpuinfo("flags") if flag.startswith(("avx", "amx"))))]


def is_amd_with_full_avx512() -> bool:
    """Return whether the CPU is an AMD Zen 5 or later. Zen 4 has AVX-512 too, but it is no faster there than AVX2."""
    is_recent = any(int(family) >= _ZEN_5 for family in _cpuinfo("cpu family"))
    return is_recent and "AuthenticAMD" in _cpuinfo("vendor_id") and "avx512f" in _cpuinfo("flags")


def _cpuinfo(field: str) -> set[str]:
    try:
        with _CPUINFO.open() as info:
            return next((set(line.partition(":")[2].split()) for line in info if line.startswith(field)), set())
    except OSError:
        return set()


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
    """The GPUs that torch calls `cuda`: NVIDIA's, or AMD's if torch was built for ROCm."""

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
    """Detect AMD GPUs through torch in a subprocess, since loading another ROCm runtime would break torch's own."""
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


# Gaudi 2's memory. Querying an HPU for its real size would acquire the device.
_SMALLEST_MEMORY = 96 << 30
_HABANA_VENDOR = "0x1da3"
_COUNT_HPUS = """
import torch, habana_frameworks.torch
print(torch.hpu.device_count() if torch.hpu.is_available() else 0)
"""
_GRAPH_CACHE_MB = 8192
# Gaudi's default autocast lists round every product, mean and softmax to bf16, even where a model asks for fp32.
# These lower matrix products only, as CUDA's do.
_AUTOCAST_LISTS = {
    "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": Path(__file__).with_name("hpu_autocast") / "bf16.txt",
    "PT_HPU_AUTOCAST_FP32_OPS_LIST": Path(__file__).with_name("hpu_autocast") / "fp32.txt",
}


class Hpu(Accelerator):
    label, noun, visible_variable = "an HPU", "HPU", "HABANA_VISIBLE_MODULES"
    torch_device = "ftpipe.backends.torch.devices.hpu:HpuDevice"
    settings = ("device.compile", "device.cards", "engine.offload")
    precisions = ("fp32", "bf16")
    reads_fp4, needs_static_shapes = False, True
    cache_folder = "hpu-graphs"
    logits_at_once, runtime_bytes = 1 << 25, 2e9

    def find(self) -> DeviceInfo:
        if not self.is_expected():
            return DeviceInfo(obstacle="Intel's Gaudi software (the package habana_frameworks) is not installed")
        visible = os.environ.get(self.visible_variable)
        count = sum(map(_is_habana, Path("/dev/accel").glob("accel[0-9]*")))
        if not count:
            started, answer = ask_torch(_COUNT_HPUS, visible)
            if not started:
                return DeviceInfo(obstacle=f"Intel's Gaudi software does not start ({answer})")
            count = int(answer)
        if not count:
            return DeviceInfo(
                obstacle="the Gaudi driver shows none (see hl-smi, device.cards and HABANA_VISIBLE_MODULES)"
            )
        return DeviceInfo(min(count, len(visible.split(","))) if visible else count, memory=_SMALLEST_MEMORY)

    def is_expected(self) -> bool:
        return importlib.util.find_spec("habana_frameworks") is not None

    def runtime_facts(self) -> list[str | None]:
        return [version_of("habana-torch-plugin"), *map(os.environ.get, _AUTOCAST_LISTS)]

    def set_environment(self, cache: Path | None) -> None:
        is_loaded = "habana_frameworks.torch" in sys.modules
        if is_loaded and os.environ.get("PT_HPU_LAZY_MODE") != "0":
            raise InputError("The HPU bridge was loaded before ftpipe could choose eager mode. Set PT_HPU_LAZY_MODE=0.")
        # transformers reads "unset" as lazy mode, and without autoload it misses the device and remembers that.
        os.environ.update(PT_HPU_LAZY_MODE="0", PT_HPU_AUTOLOAD="1")
        # The bridge reads its lists once, as it is loaded.
        for variable, file in {} if is_loaded else _AUTOCAST_LISTS.items():
            os.environ.setdefault(variable, str(file))
        if cache and "," not in str(cache):
            os.environ.setdefault("PT_HPU_RECIPE_CACHE_CONFIG", f"{cache / self.cache_folder},false,{_GRAPH_CACHE_MB}")


def _is_habana(device: Path) -> bool:
    vendor = Path("/sys/class/accel", device.name, "device", "vendor")
    return vendor.is_file() and vendor.read_text().strip() == _HABANA_VENDOR


class Mlx(DeviceType):
    label, framework, four_bit_format = "MLX", "mlx", "mlx"
    enough_tokens = 4096
    # On Metal as on a CPU, MLX differentiates attention through its unfused form.
    keeps_attention_scores = True

    def find(self) -> DeviceInfo:
        missing = [name for name in ("mlx", "mlx_lm") if importlib.util.find_spec(name) is None]
        obstacle = f"the package {missing[0]} is missing (run: pip install '.[mlx]' in a clone)" if missing else ""
        return DeviceInfo(obstacle=obstacle, has_bf16=self.is_expected())

    def is_expected(self) -> bool:
        return platform.system() == "Darwin" and platform.machine() == "arm64"

    def why_picked(self, found: DeviceInfo) -> str:
        return "this is Apple silicon"


# By the name that `device=` takes, in the order in which `auto` tries them.
DEVICES: dict[str, DeviceType] = {"cpu": Cpu(), "cuda": Cuda(), "hpu": Hpu(), "mlx": Mlx()}
# The device that every machine has.
FALLBACK = "cpu"
ACCELERATORS = {name: each for name, each in DEVICES.items() if isinstance(each, Accelerator)}
BITSANDBYTES_DEVICES = tuple(name for name, each in DEVICES.items() if each.four_bit_format == "bitsandbytes")


def devices_taking(key: str, **details: Any) -> Condition:
    """Return a validation rule that allows the setting `key` only on the devices that support it."""
    kinds = [name for name, each in DEVICES.items() if key in each.settings]
    return only_with("device.kind", "auto", *kinds, fix=f"use device={' or '.join(kinds)}", **details)
