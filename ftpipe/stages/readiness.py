"""What is checked once a run knows its machine and its model, before any weights download."""

from pathlib import Path

from ftpipe.backends.hardware import Device, choose_device, require_package, set_environment, set_hpu_environment
from ftpipe.backends.mlx.architectures import Architecture
from ftpipe.backends.support import check_supported
from ftpipe.models.quantized import check_base, quantization_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.saved_run import SavedRun
from ftpipe.stages.context import Context
from ftpipe.stages.settings import Config
from ftpipe.stages.teams import check_engine


def ready_device(config: Config, reporter: Reporter) -> Device:
    set_environment(config.device)
    device = choose_device(config.device, must_exist=config.trains)
    check_supported(device.kind, config.device, config.engine, config.method, config.train)
    if not config.trains:
        return device
    check_engine(config, device)
    if device.reason:
        reporter.info(f"device=auto picked {device.kind}: {device.reason}.")
    if device.kind == "hpu":
        set_hpu_environment(Path(config.cache or "").expanduser().absolute())
    if device.kind != "mlx":
        for package in ["torch", "peft"] + ["bitsandbytes"] * (config.method.name == "qlora"):
            require_package(package, f"method={config.method.name}")
    if config.train.optimizer != "adamw":
        require_package("bitsandbytes", f"train.optimizer={config.train.optimizer}")
    return device


def check_same_model(context: Context, run: SavedRun) -> None:
    name = context.config.model.name
    if run.chained_from and not any(Path(each).expanduser().exists() for each in (name, name.rsplit("@", 1)[0])):
        raise InputError(f"{run.path} started from the run {name}, which is gone. Add model.name= with its new place.")
    if context.model.weights_digest != run.record["model"]["digest"]:
        raise InputError(
            f"model.name={name} is no longer the model that {run.path} was trained from. "
            "Add model.name= with the original's place."
        )


def check_model(context: Context, device: Device) -> None:
    config = context.config
    check_base(context.model, device.kind, config.method.name, config.method.double_quant)
    if config.engine.shards_weights and quantization_of(context.model.config):
        raise InputError(f"engine={config.engine.name} cannot shard a 4-bit model. Use engine=ddp or zero2.")
    if device.kind == "mlx":
        Architecture.of(config.model.name, context.model.config)
