"""Using a finished run as a new run's base model. Its adapter is merged only once the weights are needed."""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

from ftpipe.backends.settings import EngineSettings
from ftpipe.exporters.format import ExportRecord
from ftpipe.exporters.merged import MergedFormat, merged_source, stored_precision
from ftpipe.exporters.settings import ExportSettings
from ftpipe.hardware.devices import DEVICES, FALLBACK
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.files import ModelFiles, RunResult, find_model, tokenizer_fingerprint, watch_model, weight_files
from ftpipe.models.image_processor import with_saved_processor
from ftpipe.models.quantization import unquantized
from ftpipe.models.settings import HUB_MODEL, ModelSettings
from ftpipe.pipeline.atomic_files import files_under, read_json
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import nested, settings_of
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.runs.run import TOKENIZER, Run
from ftpipe.runs.settings import Config
from ftpipe.training.checkpoints import WEIGHTS, digest_of_parts, recorded_digests

# The subfolder for the merged model that later runs start from, if the run's merged/ is in another precision.
FOR_CHAINING = "for-chaining"


def model_of(settings: ModelSettings, store: Store) -> ModelFiles:
    """Return the base model's files. model.name may be a Hub id, a model folder or an earlier run."""
    run = Run.as_model(settings.name)
    if run is None:
        return find_model(settings, store)
    enforce_facts(
        settings, {HUB_MODEL: False}, "model", model=f"the run {run.path}, of which RUN@STEP picks a checkpoint"
    )
    digest = digest_of([run.record["train_key"], _source_of(run)])
    merged = _merged_folder(run)
    # Its tokenizer is checked against run.json after the watch has begun.
    watch = watch_model([*files_under(run.path.resolve() / TOKENIZER), merged / "config.json", *weight_files(merged)])
    tokenizer, folder, config = run.tokenizer_folder, merged, read_json(merged / "config.json")
    if config is None:
        try:
            base = model_of(replace(settings, name=run.model_name, revision=run.record["model"]["revision"]), store)
        except InputError as error:
            raise cannot_merge(run, error) from None
        folder, config = base.folder, unquantized(base.config)
    result = RunResult(digest, tokenizer, merged)
    files = ModelFiles(run.name, None, folder, config, tokenizer_fingerprint(tokenizer, store), store, result, watch)
    return with_saved_processor(files, run.saved_processor(files), run.value("data.max_pixels"))


def chaining_folder(run: Run) -> Path:
    """Return the folder where this run's merged model is kept for use as a later run's base model."""
    # A separate subfolder is used if the run's own merged/ export is not in the training precision.
    own, apart = run.export_folder, run.export_folder / FOR_CHAINING
    # Once it is there, later runs' adapters name it as their base.
    if stored_precision(apart / MergedFormat.path):
        return apart
    stored_as = stored_precision(own / MergedFormat.path) or run.value("export.precision")
    is_taken = stored_as not in (None, run.record.get("precision"))
    return apart if is_taken and run.result_step in run.checkpoints() else own


def is_merged(run: Run, store: Store) -> bool:
    """Return whether the run's merged model is on disk. Raise if its files have been modified."""
    export, folder = _merged_export(run), _merged_folder(run)
    if export.get("source") != _source_of(run) or not all((folder / name).is_file() for name in export["files"]):
        return False
    if change := store.digests.mismatch(folder, export["files"]):
        raise InputError(
            f"{folder} is no longer the result of {run.path} ({change}). Delete it to have it merged again, "
            f"or train on it as it is, with model.name={folder}."
        )
    return True


def cannot_merge(run: Run, cause: InputError) -> InputError:
    precision = run.record["precision"]
    replacing = "" if chaining_folder(run) == run.export_folder else f" export.precision={precision}"
    return InputError(
        f"The run {run.name} has no merged model to start from, and it cannot be made here: {cause} "
        f"To make it yourself, with such settings or on another machine: ftpipe export {run.name} "
        f"export.formats=[merged] device.precision={precision}{replacing}"
    )


def _source_of(run: Run) -> str:
    """Return a digest that identifies the run's merged model, even before that model has been written."""
    # A merged model is enough where the checkpoint is gone.
    if run.result_step not in run.checkpoints() and "source" in (export := _merged_export(run)):
        return str(export["source"])
    weights = digest_of_parts(run.checkpoint()) or recorded_digests(run.checkpoint())[WEIGHTS]
    precision = run.record["precision"]
    return merged_source(weights, run.four_bit_format, precision, precision)


def _merged_folder(run: Run) -> Path:
    return chaining_folder(run).resolve() / MergedFormat.path


def _merged_export(run: Run) -> ExportRecord:
    return Run(chaining_folder(run)).record.get("exports", {}).get("merged", {})


def merge_config_of(run: Run, later: Config, device: Device) -> Config:
    """Return the config for exporting `run` as a merged model, which the `later` run needs as its base."""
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
    """Rebuild a run's config, leaving out settings that are unsafe to take from an untrusted folder."""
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
    """Choose the device type to merge on, preferring the type that the run was trained on."""
    # The reference logits for verifying the merge may already be cached for this device.
    kind = run.record["device"]
    if not (obstacle := DEVICES[kind].find().obstacle):
        return kind
    if run.four_bit_format not in (None, DEVICES[FALLBACK].four_bit_format):
        raise InputError(f"it was trained on a base in {DEVICES[kind].label}'s 4-bit format, and {obstacle}.")
    is_able = not available.uses_main_memory and run.record["precision"] != "fp16"
    return available.kind if is_able else FALLBACK
