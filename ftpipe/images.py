"""Support for training on images: checks of the settings, cache keys, saved files and cost estimates.

It is safe to call these functions for a run without images.
"""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftpipe.backends.compatibility import FRAMEWORKS
from ftpipe.backends.model_job import Job, Setup
from ftpipe.backends.settings import EngineSettings
from ftpipe.backends.token_budget import ModelShape
from ftpipe.data.images import (
    NOT_ALLOWED,
    UNREADABLE,
    content_digest,
    file_content,
    folders_with,
    is_address,
    is_missing,
    path_of,
)
from ftpipe.data.messages import images_in
from ftpipe.data.probe_rows import PROBE_IMAGES, probe_of
from ftpipe.data.rows.column_roles import Shape, columns_named_in
from ftpipe.data.rows.field_checks import overrides_for
from ftpipe.data.rows.images import IN_ANY_ROW, USUAL_COLUMNS
from ftpipe.data.rows.records import RowError, parse_record
from ftpipe.data.rows.unused_fields import Kind
from ftpipe.data.settings import IMAGES, VISION_MODEL
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.tokens.shards import Shard, ShardRows, is_intact
from ftpipe.exporters.format import with_implied
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import TRAINING_IMAGES
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.pipeline.atomic_files import clone, read_json, user_path, write_json
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.digests import Watch, digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.training.objective import need_of
from ftpipe.training.objective_needs import Teacher
from ftpipe.training.schedule import TokenRows
from ftpipe.training.step_plan import ExecutionOptions

_ROWS_LOOKED_AT = 1000
_ROWS_FOR_FOLDER, _MOST_FOLDERS_NAMED = 16, 3
_RETIRED = "retired.json"


def check_image_settings(context: Context) -> None:
    """Refuse image settings for a text-only model, and a data.max_pixels that the processor cannot honour."""
    processor = context.data.processor
    if processor and processor.max_pixels:
        # Reading the processor's settings refuses a size that it cannot give.
        _ = processor.settings
    enforce_facts(context.config, {VISION_MODEL: bool(processor)}, model=context.config.model.name)


def check_model_takes_images(request: DataRequest, file: str, shape: Shape) -> None:
    if shape.has_images and not request.processor and request.data.broken_rows == "stop":
        raise InputError(
            f"{file} has images, and model.name={request.model_settings.name} reads text only. Name a vision model, "
            "such as HuggingFaceTB/SmolVLM-256M-Instruct or, if the text stands alone, name its columns with "
            "data.columns."
        )


def check_image_columns(request: DataRequest, file: str, shape: Shape) -> None:
    """Refuse to train a vision model without the images of a column, and warn of a column that may hold some."""
    # If a row's images are already read, a further column of paths or addresses only says where they came from.
    suspects = (*USUAL_COLUMNS, "img") if shape.has_images else IN_ANY_ROW
    as_text = {name for role, each in shape.columns.items() if role != "images" for name in columns_named_in(each)}
    unused = [name for name in suspects if name in {*shape.leftovers, *as_text} - {shape.columns.get("images")}]
    for name in unused if unused and request.processor else ():
        problem = f"{file}: the column {name} is not read as images."
        naming = overrides_for(shape.columns | shape.optional | {"images": name})
        if Kind.IMAGE in shape.leftovers.get(name, []) and not shape.has_images:
            raise InputError(
                f"{problem}\n  To show them to the model: {naming}\n  To train without them: data.check_fields=false"
            )
        request.reporter.warn(f"{problem} If it holds some, name it: {naming}")


def check_images_dir(request: DataRequest) -> None:
    if (named := request.data.images_dir) and not user_path(named).is_dir():
        raise InputError(f"data.images_dir={named}: no such folder (looked from {Path.cwd()}).")


def check_first_images(feed: Feed) -> None:
    """Refuse rows whose first images are all missing but lie in a folder nearby, and name that folder."""
    # A single missing image is not looked for: a namesake elsewhere is more likely another picture.
    found = []
    for position, row in enumerate(feed.read(0, _ROWS_FOR_FOLDER)):
        with suppress(RowError):
            messages = getattr(row.shape.read(parse_record(row.payload)), "messages", [])
            found += [(position, each.source, row.folder) for each in images_in(messages)]
    if not (found and all(is_missing(name, folder) for _, name, folder in found)):
        return
    position, name, folder = found[0]
    # One of these images may be lost for good.
    names = [each for _, each, _ in found]
    if others := folders_with(names, folder) or folders_with(names[:2], folder):
        overrides = " or ".join(shlex.quote(f"data.images_dir={each}") for each in others[:_MOST_FOLDERS_NAMED])
        raise InputError(
            f"{feed.place(position)}: the image {path_of(name, folder)} is missing, but is found if you add {overrides}"
        )


def check_sampled_images(context: Context, shapes: Sequence[Shape]) -> None:
    """If the files' first rows have images, refuse text-only settings early, before tokenizing."""
    if any(shape.has_images for shape in shapes):
        _check_use_of_images(context, ["train"])


def check_tokenized_images(context: Context, tokenized: Mapping[str, Any], *, is_sample: bool) -> None:
    """Refuse image settings if the tokenized data has no images, and text-only settings if it has some."""
    # A sample without images says nothing about the later rows.
    if "train" in (splits := image_fingerprints(tokenized)) or not is_sample:
        _check_use_of_images(context, splits)


def _check_use_of_images(context: Context, splits: Collection[str]) -> None:
    config = context.config
    if not (config.trains and context.data.processor):
        return
    enforce_facts(config, {IMAGES: bool(splits), TRAINING_IMAGES: "train" in splits}, warn=context.reporter.warn)
    check_device_takes(context.device, config.device, config.engine, has_images=bool(splits))
    if splits and need_of(config.objective.build(), Teacher):
        raise InputError(
            f"objective={config.objective.name} takes no images, since a teacher may need other tokens "
            "for them. Let it write the answers with ftpipe predict, and train on those."
        )
    if config.until == "export":
        check_formats_take(context, has_images=bool(splits))


def check_device_takes(device: Device, settings: DeviceSettings, engine: EngineSettings, *, has_images: bool) -> None:
    """Refuse to train on images with a device or a distributed engine that supports only text."""
    if not has_images:
        return
    if not FRAMEWORKS[device.type.framework].takes_images or device.type.needs_static_shapes:
        raise InputError(f"device={device.kind} takes no images. Use device=cuda or device=cpu.")
    if settings.static_shapes:
        raise InputError("Images need shapes that change from row to row. Add device.static_shapes=false.")
    if engine.uses_deepspeed and engine.shards_weights:
        raise InputError(
            f"engine={engine.name} takes no images: a rank with fewer would leave the others waiting. Use engine=fsdp."
        )


def check_formats_take(context: Context, *, has_images: bool) -> None:
    for name, each in with_implied(context.config.export.formats).items():
        if has_images and not each.takes_images:
            raise InputError(
                f"The {name} export has no vision tower, and this run's rows have images. Use "
                "export.formats=[merged], which llama.cpp's own converter takes, or [adapter]."
            )


def image_fingerprints(tokenized: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of the tokens and images of each split (train, evaluation) that has images."""
    splits = {name: tokenized[name] for name in ("train", "evaluation") if name in tokenized}
    return {name: split["fingerprint"] for name, split in splits.items() if split["counts"].get("images")}


def edited_splits(record: Mapping[str, Any], tokenized: Mapping[str, Any]) -> set[str]:
    """Return which splits with images have changed since a run was trained. `record` is the run's run.json."""
    earlier, now = record.get("rows_with_images", {}), image_fingerprints(tokenized)
    return {split for split in earlier if earlier[split] != now.get(split)}


def check_held_out_unchanged(record: Mapping[str, Any], tokenized: Mapping[str, Any]) -> None:
    if "evaluation" in edited_splits(record, tokenized):
        raise InputError(
            "A held-out image has changed since the run. Restore it, or name rows to evaluate on with data.path=."
        )


def successor(root: Path, key: str) -> str:
    """Return the current cache key of tokenized rows first cached under `key`. Editing an image changes the key."""
    while later := (read_json(root / key / _RETIRED) or {}).get("replaced_by"):
        key = later
    return key


def retire_edited_shards(request: DataRequest, original: Path, feed: Feed, target: int | None) -> None:
    """Invalidate the cached tokenized rows if an image in the first `target` rows has been edited."""
    # Editing an image does not change its data file's fingerprint, so the cache key alone would miss the edit.
    root, store, copies = original.parent, request.data_store, request.images.folder
    # After `cache gc`, the folder that takes a retired one's place can be one from an earlier edit.
    while copies:
        folder = root / successor(root, original.name)
        if all(shard.images is None for _, shard in _used_shards(folder, None, store)):
            return
        with store.lock(folder.name, "the same rows"), request.reporter.progress("looking for edited images"):
            if not _has_other_images(request, folder, feed, target, copies):
                return
            write_json(folder / _RETIRED, {"replaced_by": digest_of([folder.name, "images"])[:32]})


def _has_other_images(request: DataRequest, folder: Path, feed: Feed, target: int | None, copies: Path) -> bool:
    settings, store = request.data, request.data_store
    for start, shard in _used_shards(folder, target, store):
        notes = shard.image_notes()
        if not all((copies / digest).is_file() for note in notes for own in note.spans for *_, digest in own):
            return True
        outside = [(at, *each) for at, note in enumerate(notes) for each in note.outside.items()]
        # Skipped rows stay skipped, so that a dead link cannot change a run that is under way.
        retried = (NOT_ALLOWED, UNREADABLE) if settings.broken_rows == "stop" else (NOT_ALLOWED,)
        if settings.fetch_images and any(is_address(name) and digest in retried for _, name, digest in outside):
            return True
        files = [each for each in outside if not is_address(each[1])]
        rows = feed.read(start, start + len(notes)) if files else []
        if not _are_unchanged([(path_of(name, rows[at].folder), digest) for at, name, digest in files], store):
            return True
    return False


def _used_shards(folder: Path, target: int | None, store: Store) -> Iterator[tuple[int, Shard]]:
    read = usable = 0
    for path in sorted(folder.glob("*.safetensors")):
        if usable == target or not path.name.startswith(f"{read:010}-") or not is_intact(path, store.digests):
            return
        shard = Shard.open(path).head(None if target is None else target - usable)
        yield read, shard
        read, usable = read + len(shard.flags), usable + len(shard)


def _are_unchanged(files: list[tuple[Path, str]], store: Store) -> bool:
    """Return whether image files still match their digests, rehashing only if a size or timestamp has changed."""
    if not files:
        return True
    # Unlike Path's, this is false for a name that is too long.
    watch = Watch([path for path, _ in files if os.path.isfile(path)])  # noqa: PTH113
    question = ["images unchanged", watch.digest, digest_of([[str(path), digest] for path, digest in files])]
    if store.get(question):
        return True
    if is_same := all(_digest(path) == digest for path, digest in dict.fromkeys(files)):
        store.put(question, {"is_same": True})
    return is_same


def _digest(path: Path) -> str:
    try:
        return content_digest(file_content(path))
    except RowError:
        return UNREADABLE


def save_image_files(request: DataRequest, result: dict[str, Any], rows: ShardRows, tokenizer_folder: Path) -> None:
    """Save the image processor beside the tokenizer, and copy the images needed to verify exports' logits."""
    splits = image_fingerprints(result)
    if request.processor and splits:
        request.processor.save(tokenizer_folder)
    if "train" in splits:
        result["first_with_images"] = next(at for at in range(len(rows)) if any(each.spans for each in rows.row(at)))
        for span in (span for row in probe_of(rows, result["first_with_images"]) for span in row.spans):
            assert isinstance(span.source, Path)
            clone(span.source, tokenizer_folder.parent / PROBE_IMAGES / span.digest)


def record_images(folder: RunWriter, tokenized: Mapping[str, Any]) -> None:
    if fingerprints := image_fingerprints(tokenized):
        folder.update(rows_with_images=fingerprints)


def features_folder(job: Job, base: list[Any], store: Store) -> Path | None:
    """Return the cache folder for the frozen vision tower's image features, shared by runs on the same base model."""
    # An image in a prompt alone is seldom seen again.
    if not (job.processor and job.has_images):
        return None
    arithmetic = [job.device.kind, job.device.precision, job.settings.tf32, version_of("transformers")]
    return store.open_folder("features", [base, job.processor.digest, job.method.vision, arithmetic])


class ImageCost:
    """Estimates the memory, disk space and FLOPs that one epoch's images take, from a sample of the rows."""

    def __init__(self, rows: TokenRows, looked_at: int | None, stats: ModelStats, setup: Setup) -> None:
        self.stats, self.setup, self._config = stats, setup, stats.config.get("vision_config") or {}
        first = range(min(len(rows), looked_at or _ROWS_LOOKED_AT, _ROWS_LOOKED_AT) if stats.vision.tower else 0)
        sizes = {own.digest: own.stop - own.start for at in first for each in rows.row(at) for own in each.spans}
        scale = len(rows) / max(len(first), 1)
        self.count = round(len(sizes) * scale)
        # The tokens of all the images, and of the largest one.
        self.tokens, self.largest = round(sum(sizes.values()) * scale), max(sizes.values(), default=0)

    def memory_bytes(self, execution: ExecutionOptions) -> dict[str, int]:
        """Estimate the peak memory of the vision tower's activations, in bytes."""
        # A frozen tower holds one layer of one image at a time. A trained one holds a whole micro-batch.
        if not self.count:
            return {}
        setup, tower, patches = self.setup, self._tower, self._patches_per_token
        block = 2.5 * (8 * tower.hidden + 3 * tower.inner) * setup.compute_width * patches
        if setup.method.vision != "tower":
            return {"vision": int(self.largest * block)}
        tokens = min(max(execution.max_tokens, setup.longest), self.largest * setup.train.batch_size)
        layers = tower.layers or self._config.get("depth", 1)
        each = layers * tower.hidden * 4 * patches if execution.gradient_checkpointing else layers * block
        return {"vision": int(tokens * each + self.largest * block)}

    def disk_bytes(self) -> dict[str, int]:
        """Return the size of the cached image features, which is 0 if the vision tower is trained."""
        if not self.count:
            return {}
        of_text, of_tower = ModelShape.of(self.stats.config).hidden, self._tower.hidden * self._patches_per_token
        each = {"frozen": of_text, "projector": of_tower, "tower": 0}[self.setup.method.vision]
        layers = 1 + len(self._config.get("deepstack_visual_indexes") or [])
        return {"features": int(self.tokens * each * layers * self.setup.compute_width)}

    def flops(self, epochs: float) -> float:
        """Estimate the vision tower's FLOPs. A frozen tower runs once per image, however many epochs there are."""
        if not self.count:
            return 0
        # Attention adds about a third at the usual sizes.
        forward = 2 * 4 / 3 * self.stats.vision.tower * self.tokens * self._patches_per_token
        return forward * (3 * epochs if self.setup.method.vision == "tower" else 1)

    @property
    def _tower(self) -> ModelShape:
        return ModelShape.of({"hidden_size": 768, **self._config})

    @property
    def _patches_per_token(self) -> float:
        config = {**self._config, **self.stats.config}
        if tokens := config.get("mm_tokens_per_image"):
            return float((config["image_size"] // config["patch_size"]) ** 2 / tokens)
        return float((config.get("scale_factor") or config.get("spatial_merge_size") or 1) ** 2)
