"""The config under which one run has an earlier run merged."""

from dataclasses import replace
from typing import Any, get_type_hints

from ftpipe.backends.settings import EngineSettings
from ftpipe.exporters.settings import ExportSettings
from ftpipe.hardware.devices import DEVICES, FALLBACK
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import nested, settings_of
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config


def merge_config_of(run: Run, later: Config, device: Device) -> Config:
    """Return the config that exports `run` as a merged model, for a `later` run on `device` that starts from it."""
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


def _saved_config(run: Run) -> Config:
    """Rebuild a run's config from the settings that a recipe could set, since its folder may be someone else's."""
    tree = nested(
        {
            key: value
            for key, declared in settings_of(Config).items()
            if declared.rules.in_recipes and (value := run.value(key)) is not None
        }
    )
    sections = {name: kind for name, kind in get_type_hints(Config).items() if name not in settings_of(Config)}
    return Config(**{name: kind(**tree.pop(name, {})) for name, kind in sections.items()}, **tree)


def _device_kind(run: Run, available: Device) -> str:
    """Return the device that trained the run, whose logits may be cached. If it is missing, return an equivalent."""
    kind = run.record["device"]
    if not (obstacle := DEVICES[kind].find().obstacle):
        return kind
    if run.four_bit_format not in (None, DEVICES[FALLBACK].four_bit_format):
        raise InputError(f"it was trained on a base in {DEVICES[kind].label}'s 4-bit format, and {obstacle}.")
    is_able = not available.uses_main_memory and run.record["precision"] != "fp16"
    return available.kind if is_able else FALLBACK
