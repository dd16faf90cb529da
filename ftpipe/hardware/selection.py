"""Choosing the device and precision without importing torch, so that a cached run need not."""

import importlib.util
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from ftpipe.hardware.discovery import DeviceInfo, find_cuda, find_hpus, has_gaudi_software, show_only
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import count

CARD_NAMES = {"cuda": "CUDA card", "hpu": "HPU"}
_NEEDED = {"cuda": "a CUDA card", "hpu": "an HPU", "mlx": "MLX"}
_GRAPH_CACHE_MB = 8192


@dataclass(frozen=True)
class Device:
    kind: str
    precision: str
    # How many are visible; 0 where the device is not a card.
    cards: int = 0
    # Why `auto` picked it.
    reason: str = ""


def set_environment(settings: DeviceSettings) -> None:
    """Torch and the drivers read these once, when they are first loaded."""
    if settings.threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(settings.threads)
    if settings.card_list:
        show_only(_kind_of_cards(settings), settings.card_list)
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Packed passes differ in size, which fragments fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def choose_eager_hpu() -> None:
    if "habana_frameworks.torch" in sys.modules and os.environ.get("PT_HPU_LAZY_MODE") != "0":
        raise InputError("The HPU bridge was loaded before ftpipe could choose eager mode. Set PT_HPU_LAZY_MODE=0.")
    # transformers reads "unset" as lazy mode, and without autoload it misses the card and remembers that.
    os.environ.update(PT_HPU_LAZY_MODE="0", PT_HPU_AUTOLOAD="1")


def set_hpu_environment(cache: Path) -> None:
    choose_eager_hpu()
    if "," not in str(cache):
        os.environ.setdefault("PT_HPU_RECIPE_CACHE_CONFIG", f"{cache / 'hpu-graphs'},false,{_GRAPH_CACHE_MB}")


def choose_device(settings: DeviceSettings, *, must_exist: bool) -> Device:
    """Where the device need not exist, since nothing will run on it, its usual precision is assumed."""
    kind: str = settings.kind
    asked, reason = f"device={kind}", ""
    if kind == "auto" and (settings.tf32 or settings.card_list):
        kind, asked = _kind_of_cards(settings), "device.tf32" if settings.tf32 else "device.cards"
    if kind == "auto":
        kind, found, reason = _best()
    else:
        found = find(kind)
    if found.obstacle and must_exist:
        raise InputError(
            f"{asked} needs {_NEEDED[kind]}, but {found.obstacle}. To train here, use device=cpu; "
            "until=tokenize prepares the data on any machine."
        )
    if must_exist and found.count < len(settings.card_list or []):
        raise InputError(f"device.cards names {settings.card_list}, but only {found.count} of those cards exist.")
    precision = _fastest_precision(found, settings) if settings.precision == "auto" else settings.precision
    if kind == "cuda" and not found.has_bf16 and (precision == "bf16" or not settings.master_weights):
        fix = "Use device.precision=fp16 or fp32" if settings.master_weights else "Remove device.master_weights=false"
        raise InputError(f"This card has no bf16 arithmetic, which came with Ampere, MI100 and RDNA 3. {fix}.")
    if settings.tf32 and precision != "fp32":
        raise InputError(f"device.tf32 has no effect in {precision}. Add device.precision=fp32, or remove it.")
    if not settings.master_weights and precision != "bf16":
        raise InputError("device.master_weights=false needs bf16, which is slow here. Add device.precision=bf16.")
    return Device(kind, precision, found.count, reason)


def find(kind: str) -> DeviceInfo:
    if kind == "cpu":
        return DeviceInfo(has_bf16=_cpu_has_bf16())
    if kind == "mlx":
        missing = [name for name in ("mlx", "mlx_lm") if importlib.util.find_spec(name) is None]
        obstacle = f"the package {missing[0]} is missing (run: pip install '.[mlx]' in a clone)" if missing else ""
        return DeviceInfo(obstacle=obstacle, has_bf16=_is_apple_silicon())
    return find_cuda() if kind == "cuda" else find_hpus()


def require_package(module: str, needed_for: str, install: str | None = None) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{needed_for} needs the package {module}, which is missing. Run: pip install {install or module}"
        )


def _fastest_precision(found: DeviceInfo, settings: DeviceSettings) -> str:
    if found.has_bf16:
        return "bf16"
    # TF32 is a kind of fp32, so whoever sets it has chosen that.
    return "fp16" if found.has_fp16 and not settings.tf32 else "fp32"


def _best() -> tuple[str, DeviceInfo, str]:
    obstacles = []
    for kind in ("cuda", "hpu"):
        found = find(kind)
        if not found.obstacle:
            return kind, found, f"found {count(found.count, CARD_NAMES[kind])}"
        obstacles.append(found.obstacle)
    if _is_apple_silicon():
        found = find("mlx")
        return ("cpu", find("cpu"), found.obstacle) if found.obstacle else ("mlx", found, "this is Apple silicon")
    return "cpu", find("cpu"), obstacles[1] if has_gaudi_software() else obstacles[0]


def _kind_of_cards(settings: DeviceSettings) -> str:
    if settings.kind != "auto":
        return settings.kind
    return "hpu" if has_gaudi_software() and not settings.tf32 else "cuda"


def _is_apple_silicon() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def _cpu_has_bf16() -> bool:
    """With these instructions bf16 is about three times as fast as fp32. Without them it is several times slower."""
    try:
        with Path("/proc/cpuinfo").open() as info:
            flags = next((line.split() for line in info if line.startswith("flags")), [])
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags
