"""Chooses a run's device and precision without importing torch, and splits the hardware among parallel trials."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ftpipe.hardware.devices import ACCELERATORS, DEVICES, FALLBACK, DeviceInfo, DeviceType
from ftpipe.hardware.settings import FP32, DeviceSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.unused_settings import enforce_facts

# By `model_type`, the families whose activations pass fp16's largest number. vLLM refuses fp16 for Gemma 2 and 3, GLM-4
# and PLaMo 2, and Unsloth for Gemma 3n and 4.
_OVERFLOW_FP16 = {
    "gemma2": "Gemma 2",
    "gemma3": "Gemma 3",
    "gemma3n": "Gemma 3n",
    "gemma4": "Gemma 4",
    "gemma4_unified": "Gemma 4",
    "glm4": "GLM-4",
    "plamo2": "PLaMo 2",
}
# Slot locks are held until the process ends, since it cannot release a GPU that it has used.
_held: list[FileLock] = []


@dataclass(frozen=True)
class Device:
    """The device type and precision that a run uses, with `auto` resolved."""

    kind: str
    precision: str
    # How many are visible; 0 if it is no accelerator.
    count: int = 0
    # Why `auto` picked it.
    reason: str = ""

    @property
    def type(self) -> DeviceType:
        return DEVICES[self.kind]

    @property
    def is_the_reference(self) -> bool:
        """Return whether this is the CPU in fp32, which other devices and precisions are checked against."""
        return (self.kind, self.precision) == (FALLBACK, "fp32")

    @property
    def uses_main_memory(self) -> bool:
        return self.kind not in ACCELERATORS


def set_environment(settings: DeviceSettings) -> None:
    """Set the thread, visible-device and allocator variables that torch and the drivers read when first loaded."""
    if settings.threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(settings.threads)
    if settings.card_list:
        ACCELERATORS[_implied_kind(settings)[0]].show_only(settings.card_list)
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Packed micro-batches differ in size, which fragments fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def choose_device(settings: DeviceSettings, *, must_exist: bool) -> Device:
    """Resolve `auto` in the device and precision settings. With `must_exist`, refuse a device that is absent."""
    kind, asked = _implied_kind(settings)
    kind, found, reason = _best() if kind == "auto" else (kind, DEVICES[kind].find(), "")
    if found.obstacle and must_exist:
        raise InputError(
            f"{asked} needs {DEVICES[kind].label}, but {found.obstacle}. To train here, use device=cpu; "
            "until=tokenize prepares the data on any machine."
        )
    if must_exist and found.count < len(settings.card_list or []):
        raise InputError(f"device.cards names {settings.card_list}, but only {found.count} of those devices exist.")
    precision = fastest_precision(found, settings) if settings.precision == "auto" else settings.precision
    if kind in ACCELERATORS and not found.has_bf16 and (precision == "bf16" or not settings.master_weights):
        fix = "Use device.precision=fp16 or fp32" if settings.master_weights else "Remove device.master_weights=false"
        raise InputError(f"This GPU has no bf16 arithmetic, which came with Ampere, MI100 and RDNA 3. {fix}.")
    enforce_facts(settings, {FP32: precision == "fp32"}, "device", precision=precision)
    if not settings.master_weights and precision != "bf16":
        raise InputError("device.master_weights=false needs bf16, which is slow here. Add device.precision=bf16.")
    return Device(kind, precision, found.count, reason)


def family_that_overflows_fp16(config: dict[str, Any]) -> str | None:
    """Return the model family's name if its activations are known to overflow in fp16, or else None."""
    # A vision model, such as PaliGemma 2, overflows where its language model does.
    types = (str(each.get("model_type")) for each in (config, config.get("text_config") or {}))
    return next(filter(None, (_OVERFLOW_FP16.get(each.removesuffix("_text")) for each in types)), None)


def fastest_precision(found: DeviceInfo, settings: DeviceSettings) -> str:
    if found.has_bf16:
        return "bf16"
    # TF32 is a kind of fp32, so whoever sets it has chosen that.
    return "fp16" if found.has_fp16 and not settings.tf32 else "fp32"


def _best() -> tuple[str, DeviceInfo, str]:
    """Pick the first usable accelerator, or else the CPU. Return its kind, its details and why it was picked."""
    obstacle = ""
    for kind, each in DEVICES.items():
        if each.is_expected():
            found = each.find()
            if not (obstacle := found.obstacle):
                return kind, found, each.why_picked(found)
    return FALLBACK, DEVICES[FALLBACK].find(), obstacle


def _implied_kind(settings: DeviceSettings) -> tuple[str, str]:
    """Return the device kind that the settings require (`auto` if none), and the setting that requires it."""
    key = "device.tf32" if settings.tf32 else "device.cards" if settings.card_list else None
    if settings.kind != "auto" or key is None:
        return settings.kind, f"device={settings.kind}"
    return [kind for kind, each in DEVICES.items() if key in each.settings and each.is_expected()][-1], key


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def take_slot(folder: Path, slots: int, cores: list[int], accelerators: dict[str, int]) -> str:
    """Pin this process to its share of the cores and GPUs in a parallel sweep. Return text such as "cores 0 to 3"."""
    slot = _free_slot(folder, slots)
    own = _share(cores, slot, slots)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(own))
    unit = "core"
    for kind, number in accelerators.items():
        unit, own = ACCELERATORS[kind].noun, _share(list(range(number)), slot, slots)
        ACCELERATORS[kind].show_only(own)
    return f"{unit} {own[0]}" if len(own) == 1 else f"{unit}s {own[0]} to {own[-1]}"


@cache
def _free_slot(folder: Path, slots: int) -> int:
    # A process that joblib is replacing may still hold its slot for a moment.
    while True:
        for slot in range(slots):
            with suppress(Timeout):
                lock = FileLock(folder / f"slot-{slot}.lock", thread_local=False)
                lock.acquire(timeout=0)
                _held.append(lock)
                return slot
        time.sleep(0.1)


def _share(units: list[int], slot: int, slots: int) -> list[int]:
    """Return the cores or devices of parallel trial number `slot`. Equal shares keep trials' times comparable."""
    each = len(units) // slots
    return units[slot * each : (slot + 1) * each] if each else [units[slot % len(units)]]
