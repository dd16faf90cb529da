"""The config under which one run has an earlier run merged."""

from dataclasses import replace
from typing import Any, get_type_hints

from ftpipe.backends.settings import EngineSettings
from ftpipe.exporters.settings import ExportSettings
from ftpipe.hardware.selection import Device, find
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import nested, settings_of
from ftpipe.runs.saved import SavedRun
from ftpipe.runs.settings import Config


def merge_config_of(run: SavedRun, later: Config, device: Device) -> Config:
    """`later` and `device` are those of the run that starts from `run`."""
    saved = _saved_config(run)
    model = replace(saved.model, name=run.model_name, revision=run.record["model"]["revision"])
    on_device = DeviceSettings(
        fast_paths=False, threads=later.device.threads, master_weights=saved.device.master_weights
    )
    chosen: dict[str, Any] = {"kind": _device_kind(run, device), "precision": run.record["precision"]}
    return replace(
        saved,
        model=replace(model, trust_remote_code=later.model.trust_remote_code),
        device=replace(on_device, **chosen),
        engine=EngineSettings(),
        train=replace(saved.train, optimizer="adamw"),
        export=ExportSettings(formats=["merged"]),
        cache=later.cache,
        data_cache=later.data_cache,
        log_level=later.log_level,
        until="export",
    )


def _saved_config(run: SavedRun) -> Config:
    """As far as a recipe could say it, since the folder may come from someone else."""
    tree = nested(
        {
            key: value
            for key, declared in settings_of(Config).items()
            if declared.rules.in_recipes and (value := run.value(key)) is not None
        }
    )
    sections = {name: kind for name, kind in get_type_hints(Config).items() if name not in settings_of(Config)}
    return Config(**{name: kind(**tree.pop(name, {})) for name, kind in sections.items()}, **tree)


def _device_kind(run: SavedRun, available: Device) -> str:
    """The one that trained it, whose logits the cache may still hold. Else any that computes the same model."""
    kind, method = str(run.record["device"]), run.value("method.name")
    obstacle = find(kind).obstacle
    if not obstacle:
        return kind
    if kind == "mlx" and method == "qlora":
        raise InputError(f"it was trained on a base in MLX's 4-bit format, and {obstacle}.")
    return "cpu" if available.kind == "mlx" or run.record["precision"] == "fp16" else available.kind
