"""Refuses combinations of device, engine, method, precision and base model that cannot run.

docs/hardware.md and docs/scaling.md list the supported ones.
"""

import re
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from ftpipe.backends.settings import ENGINES, EngineSettings
from ftpipe.hardware.devices import DEVICES, DeviceType
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import NOT_DOUBLE_QUANTIZED, MethodSettings
from ftpipe.models.files import ModelFiles
from ftpipe.models.quantization import format_name, four_bit_format, quantization_of, scaled_format
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import require_package, version_of
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.training.settings import TrainSettings
from ftpipe.training.step_plan import CHUNKED_LOSS, FAST_PATHS

_USE_THE_ORIGINAL = "Name the unquantized model; method=qlora quantizes it while loading."


@dataclass(frozen=True)
class Framework:
    """The features that torch or MLX supports, and the import paths (`module:name`) of its backend code."""

    backend: str
    # Builds a function that multiplies two matrices on the device, for measuring its speed.
    matmul: str
    fast_paths: tuple[str, ...]
    packages: tuple[str, ...] = ()
    four_bit_packages: tuple[str, ...] = ()
    has_engines: bool = False
    takes_images: bool = False
    # Takes a model's name and config.json, and raises if the backend cannot train that model.
    model_check: str | None = None


FRAMEWORKS = {
    "torch": Framework(
        "ftpipe.backends.torch.backend:TorchBackend",
        "ftpipe.backends.torch.devices.base:matmul",
        FAST_PATHS,
        packages=("torch", "peft"),
        four_bit_packages=("bitsandbytes",),
        has_engines=True,
        takes_images=True,
    ),
    "mlx": Framework(
        "ftpipe.backends.mlx.backend:MlxBackend",
        "ftpipe.backends.mlx.device:matmul",
        (CHUNKED_LOSS,),
        model_check="ftpipe.backends.mlx.architectures:Architecture",
    ),
}


def check_supported(
    kind: str, device: DeviceSettings, engine: EngineSettings, method: MethodSettings, train: TrainSettings
) -> None:
    """Raise an error if the device, engine, method and training settings cannot be used together."""
    # Called when the config is validated, and again once device=auto is resolved.
    chosen = DEVICES.get(kind)
    _check_engine(chosen, device, engine, method, train)
    if chosen is None:
        return
    if device.precision not in ("auto", *chosen.precisions):
        raise InputError(
            f"device.precision={device.precision} is not supported on {chosen.label}. "
            f"Use {' or '.join(reversed(chosen.precisions))}."
        )
    if chosen.framework not in method.build().implementations:
        raise InputError(f"method={method.name} is not supported on {chosen.label}. Use device=cpu, or another method.")
    for section, settings in {"device": device, "engine": engine, "method": method}.items():
        enforce_facts(settings, {"device.kind": kind}, section)
    if train.optimizer not in chosen.optimizers:
        unpaged = train.optimizer.removeprefix("paged_")
        raise InputError(
            f"train.optimizer={train.optimizer} pages a CUDA GPU's memory, and has no effect on {chosen.label}. "
            f"Use train.optimizer={unpaged}."
            if unpaged in chosen.optimizers
            else f"train.optimizer={train.optimizer} comes from bitsandbytes, which has none for {kind.upper()}. "
            "Use train.optimizer=adamw; device.master_weights=false also saves memory."
        )


def check_packages(device: Device, method: MethodSettings, train: TrainSettings) -> None:
    framework = FRAMEWORKS[device.type.framework]
    for package in framework.packages + (framework.four_bit_packages if method.build().quantizes_base else ()):
        require_package(package, f"method={method.name}")
    if train.optimizer != "adamw":
        require_package("bitsandbytes", f"train.optimizer={train.optimizer}")


def check_base(model: ModelFiles, device: DeviceType, method: MethodSettings, engine: EngineSettings) -> None:
    """Refuse a base model that this device, method or engine cannot train. Reads only the model's config."""
    if stored := scaled_format(model.config):
        if device.framework != "torch":
            raise InputError(
                f"model.name={model.name} is already quantized, as {format_name(model.config)}, and {device.label} "
                f"cannot read {stored}. Use device=cpu, which dequantizes it, or name the unquantized model."
            )
    elif settings := quantization_of(model.config):
        _check_quantized(model, settings, device, method)
        if engine.shards_weights and engine.uses_deepspeed:
            raise InputError(f"engine={engine.name} cannot shard a 4-bit model. Use engine=fsdp, ddp or zero2.")
        if engine.shards_weights and method.build().has_magnitudes:
            raise InputError(f"engine={engine.name} cannot run DoRA on a 4-bit model. Use method=lora, or engine=ddp.")
    if check := FRAMEWORKS[device.framework].model_check:
        resolve_name(check)(model.name, model.config)


def _check_quantized(model: ModelFiles, settings: dict[str, Any], device: DeviceType, method: MethodSettings) -> None:
    subject, stored = f"model.name={model.name}", four_bit_format(model.config)
    if stored is None:
        raise InputError(
            f"{subject} is already quantized, as {format_name(model.config)}. Of quantized models, ftpipe trains only "
            f"those in FP8 or MXFP4, and 4-bit ones from bitsandbytes and MLX. {_USE_THE_ORIGINAL}"
        )
    if not method.freezes_base:
        raise InputError(
            f"{subject} has 4-bit weights, which method={method.name} cannot change. "
            "Use method=lora or method=dora, or name the unquantized model."
        )
    if stored != device.four_bit_format:
        readers = " or ".join(name for name, each in DEVICES.items() if each.four_bit_format == stored)
        raise InputError(
            f"{subject} is in the 4-bit format of {stored}, which {device.label} cannot read: it needs "
            f"device={readers}. {_USE_THE_ORIGINAL}"
        )
    if not device.reads_fp4 and settings.get("bnb_4bit_quant_type", "fp4") != "nf4":
        raise InputError(f"{subject} is quantized as FP4, and {device.label} reads only NF4. {_USE_THE_ORIGINAL}")
    is_double = settings.get("bnb_4bit_use_double_quant")
    enforce_facts(method, {NOT_DOUBLE_QUANTIZED: not is_double}, "method", model=subject)


def check_torch(device: Device, engine: EngineSettings, method: MethodSettings) -> None:
    """Refuse FSDP setups that the installed torch is too old for, without importing torch."""
    if engine.name != "fsdp" or not (version := version_of("torch")):
        return
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if device.uses_main_memory and release < (2, 7):
        raise InputError(
            f"engine=fsdp on a CPU needs torch 2.7 or later, and this is {version}. "
            "Use engine=ddp or zero3, or upgrade torch."
        )
    if method.freezes_base and device.precision != "fp32" and release < (2, 8):
        raise InputError(
            f"engine=fsdp needs torch 2.8 or later for method={method.name} in {device.precision}, and this is "
            f"{version}, which cannot shard {device.precision} weights together with fp32 adapters. "
            "Use engine=zero3 or ddp, or device.precision=fp32."
        )


def _check_engine(
    chosen: DeviceType | None,
    device: DeviceSettings,
    engine: EngineSettings,
    method: MethodSettings,
    train: TrainSettings,
) -> None:
    if not engine.is_distributed:
        if len(device.card_list or []) > 1:
            raise InputError(
                "device.cards names several devices, but engine=single uses one. Add engine=ddp, or name one."
            )
        return
    traits, offloading = method.build(), [name for name, each in ENGINES.items() if engine.offload in each.offloads]
    is_zero_3 = engine.uses_deepspeed and engine.shards_weights
    obstacles = [
        (chosen and not FRAMEWORKS[chosen.framework].has_engines, chosen and chosen.label, "single"),
        (traits.quantizes_base and is_zero_3, f"method={method.name}", "fsdp, ddp or zero2"),
        (not traits.works_with_deepspeed and engine.uses_deepspeed, f"method={method.name}", "ddp or fsdp"),
        (train.optimizer != "adamw" and engine.uses_deepspeed, f"train.optimizer={train.optimizer}", "ddp or fsdp"),
        (not device.master_weights and engine.needs_lockstep, "device.master_weights=false", "ddp"),
        (offloading and engine.name not in offloading, f"engine.offload={engine.offload}", " or ".join(offloading)),
    ]
    for applies, what, others in obstacles:
        if applies:
            raise InputError(f"engine={engine.name} does not work with {what}. Use engine={others}.")
    if engine.offload != "none" and train.optimizer != "adamw":
        raise InputError(f"engine.offload does not work with train.optimizer={train.optimizer}. Remove either.")
    if (engine.node_rank or 0) >= engine.nodes:
        raise InputError(f"engine.node_rank={engine.node_rank} must be below engine.nodes={engine.nodes}.")
    host, _, port = (engine.rendezvous or "host:1").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(
            f"engine.rendezvous={engine.rendezvous} must be node 0's host and a port, such as node0:29500."
        )
