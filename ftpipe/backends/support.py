"""Which combinations of device, engine, method and precision run. docs/hardware.md and docs/scaling.md show them."""

import re
from functools import cache
from importlib import metadata

from ftpipe.backends.settings import EngineSettings
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.training.settings import TrainSettings


def check_supported(
    kind: str, device: DeviceSettings, engine: EngineSettings, method: MethodSettings, train: TrainSettings
) -> None:
    """Called at validation, and again once `auto` has become a device."""
    _check_engine(kind, device, engine, method, train)
    if kind == "hpu" and device.precision == "fp16":
        raise InputError("device.precision=fp16 is not supported on an HPU. Use bf16, which needs no loss scaling.")
    if kind == "mlx" and method.name == "osft":
        raise InputError("method=osft is not supported on MLX. Use device=cpu, or another method.")
    if kind == "mlx" and not method.double_quant:
        raise InputError("method.double_quant has no effect on MLX, which has a 4-bit format of its own. Remove it.")
    if kind == "mlx" and (device.compile or device.static_shapes):
        idle = "device.compile" if device.compile else "device.static_shapes"
        raise InputError(f"{idle} has no effect on MLX. Remove it, or use device=cpu.")
    if train.optimizer != "adamw" and kind in ("hpu", "mlx"):
        raise InputError(
            f"train.optimizer={train.optimizer} comes from bitsandbytes, which has none for {kind.upper()}. "
            "Use train.optimizer=adamw; device.master_weights=false also saves memory."
        )
    if train.optimizer.startswith("paged") and kind == "cpu":
        raise InputError(
            f"train.optimizer={train.optimizer} pages a CUDA card's memory, and has no effect on a CPU. "
            f"Use train.optimizer={train.optimizer.removeprefix('paged_')}."
        )


def check_torch(device: Device, engine: EngineSettings, method: MethodSettings) -> None:
    """Refuse what the installed torch is too old for. It is not imported, so a cached run stays quick."""
    if engine.name != "fsdp" or not (version := torch_version()):
        return
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if device.kind == "cpu" and release < (2, 7):
        raise InputError(
            f"engine=fsdp on a CPU needs torch 2.7 or later, and this is {version}. "
            "Use engine=ddp or zero3, or upgrade torch."
        )
    if method.has_adapter and device.precision != "fp32" and release < (2, 8):
        raise InputError(
            f"engine=fsdp needs torch 2.8 or later for method={method.name} in {device.precision}, and this is "
            f"{version}, which cannot shard {device.precision} weights together with fp32 adapters. "
            "Use engine=zero3 or ddp, or device.precision=fp32."
        )


@cache
def torch_version() -> str | None:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def _check_engine(
    kind: str, device: DeviceSettings, engine: EngineSettings, method: MethodSettings, train: TrainSettings
) -> None:
    if engine.name == "single":
        if len(device.card_list or []) > 1:
            raise InputError(
                "device.cards names several cards, but engine=single uses one. Add engine=ddp, or name one."
            )
        return
    obstacles = {
        "MLX": (kind == "mlx", "single"),
        "method=qlora": (method.name == "qlora" and engine.shards_weights, "ddp or zero2"),
        "method=osft": (method.name == "osft" and engine.uses_deepspeed, "ddp or fsdp"),
        f"train.optimizer={train.optimizer}": (train.optimizer != "adamw" and engine.needs_lockstep, "ddp"),
        "device.master_weights=false": (not device.master_weights and engine.needs_lockstep, "ddp"),
        "engine.offload=optimizer": (engine.offload == "optimizer" and engine.name == "fsdp", "zero2 or zero3"),
        "engine.offload=parameters": (engine.offload == "parameters" and engine.name == "zero2", "zero3 or fsdp"),
    }
    for what, (applies, others) in obstacles.items():
        if applies:
            raise InputError(f"engine={engine.name} does not work with {what}. Use engine={others}.")
    if engine.offload != "none" and kind == "cpu":
        raise InputError("engine.offload has no effect on a CPU, where everything is in main memory. Remove it.")
    if engine.nodes == 1 and (engine.node_rank or engine.rendezvous):
        raise InputError("engine.node_rank and engine.rendezvous have no effect on one node. Add engine.nodes.")
    if (engine.node_rank or 0) >= engine.nodes:
        raise InputError(f"engine.node_rank={engine.node_rank} must be below engine.nodes={engine.nodes}.")
    host, _, port = (engine.rendezvous or "host:1").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(
            f"engine.rendezvous={engine.rendezvous} must be node 0's host and a port, such as node0:29500."
        )
