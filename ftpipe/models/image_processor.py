"""Wraps a vision model's processor to get each image's tokens and pixel values, limited by `data.max_pixels`."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.atomic_files import clone, read_json, write_json
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError, first_line

_OWN_FILE, _JOINT_FILE = "preprocessor_config.json", "processor_config.json"
_CLASS = "processor_class"
_OF_THE_TEXT = ("input_ids", "attention_mask")
# Only the size decides an image's tokens, so they are found without the slow parts of processing.
_QUICKLY = {"do_rescale": False, "do_normalize": False, "resample": 0}
Settings = dict[str, Any]
# The sizes that Gemma 4 was trained on.
_SOFT_TOKENS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True)
class ProcessorFiles:
    name: str
    folder: Path
    config: dict[str, Any]
    max_pixels: int | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, model: ModelFiles, max_pixels: int | None, trust_remote_code: bool) -> "ProcessorFiles | None":
        """Return a model's processor files, or None for a text-only model."""
        folder, has_vision = model.other_processor or model.folder, model.config.get("vision_config")
        return cls(model.name, folder, model.config, max_pixels, trust_remote_code) if has_vision else None

    @classmethod
    def saved_in(cls, folder: Path, model: ModelFiles, max_pixels: int | None) -> "ProcessorFiles | None":
        """Return the processor that a run with this pixel limit saved in its tokenizer's folder, if it had images."""
        saved = cls(model.name, folder, model.config, max_pixels)
        return saved if saved._own else None

    @property
    def digest(self) -> str:
        """Identify how images are processed, for cache keys. A run's saved copy has its original's digest."""
        return digest_of([self._joint.get(_CLASS) or self._own.get(_CLASS), self._content])

    def is_like(self, saved: "ProcessorFiles") -> bool:
        """Return whether this processor, under a saved one's pixel limit, treats images as that one does."""
        return replace(self, max_pixels=saved.max_pixels)._content == saved._content

    @property
    def loads_alone(self) -> bool:
        """Return whether these files load without the model's config.json and its code."""
        return "image_processor_type" in self._own and "auto_map" not in self._own | self._joint

    @property
    def settings(self) -> dict[str, Any]:
        """Return the image processor's settings, with `data.max_pixels` applied."""
        if not (own := self._own):
            raise InputError(f"model.name={self.name} has no {_OWN_FILE}, which says how it takes images. Add it.")
        return limited(own, self.max_pixels, self.name) if self.max_pixels else dict(own)

    def save(self, folder: Path) -> None:
        """Write the processor's files, so that other programs size images as training did."""
        for path in self.folder.glob("*processor_config.json"):
            clone(path, folder / path.name)
        # Without a config.json beside it, as in an adapter, nothing else names the class.
        write_json(folder / _OWN_FILE, {_CLASS: self.class_name, **self.settings})
        if "image_processor" in self._joint:
            write_json(folder / _JOINT_FILE, {**self._joint, "image_processor": self.settings})

    @property
    def class_name(self) -> str | None:
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        named = self._joint.get(_CLASS) or self.settings.get(_CLASS)
        return named or PROCESSOR_MAPPING_NAMES.get(self.config["model_type"])

    @property
    def _joint(self) -> dict[str, Any]:
        return read_json(self.folder / _JOINT_FILE) or {}

    @property
    def _own(self) -> dict[str, Any]:
        return self._joint.get("image_processor") or read_json(self.folder / _OWN_FILE) or {}

    @property
    def _content(self) -> list[Settings]:
        """Return the settings of both files, without the class's name, which saving fills in."""
        files = self._joint, self.settings if self._own else {}
        return [{key: each[key] for key in each.keys() - {_CLASS, "image_processor"}} for each in files]


def with_saved_processor(model: ModelFiles, saved: ProcessorFiles | None, max_pixels: int | None) -> ModelFiles:
    """Return a run's base model, set to process images as the run did, but under the limit `max_pixels`."""
    if not saved:
        return model
    # The saved copy has the run's limit built in.
    if saved.loads_alone and (max_pixels or math.inf) <= (saved.max_pixels or math.inf):
        return replace(model, other_processor=saved.folder)
    check_processor_is_like(model, saved)
    return model


def check_processor_is_like(model: ModelFiles, saved: ProcessorFiles) -> None:
    """Refuse a model whose image processor has been edited since a run saved it."""
    if (own := ProcessorFiles.of(model, None, trust_remote_code=False)) and not own.is_like(saved):
        raise InputError(
            f"The image processor in {own.folder} is no longer the one that {saved.folder.parent} was trained with. "
            f"Restore its {_OWN_FILE} and {_JOINT_FILE}. The run's copies are in {saved.folder}."
        )


class Processor:
    def __init__(self, files: ProcessorFiles) -> None:
        self._files, settings = files, files.settings
        try:
            self._own = _load(files)
            if files.max_pixels:
                self._own.image_processor = type(self._own.image_processor).from_dict(settings)
            # What a chat template prints for an image.
            self.placeholder = str(self._own.image_token)
            # The token whose embedding the image's features replace.
            ids = (files.config.get(name) for name in ("image_token_id", "image_token_index"))
            self.token_id: int = next((each for each in ids if each is not None), None) or self._own.image_token_id
        except Exception as error:  # A processor is a program, and can fail in any way.
            if "torchvision" in str(error).lower():
                raise InputError(
                    f"The image processor of model.name={files.name} needs torchvision. Install the version that "
                    "belongs to your torch."
                ) from error
            raise self._unusable(f"{first_line(error).rstrip('.')}.") from error
        self._expansions: dict[tuple[int, int], str] = {}

    @property
    def implementation(self) -> str:
        """Return the image processor's class name, since the Pillow and torchvision versions give different pixels."""
        return type(self._own.image_processor).__name__

    def under(self, files: ProcessorFiles) -> "Processor":
        """Return a copy of this processor with another pixel limit, without loading its tokenizer again."""
        other = copy(self)
        other._own, other._expansions = copy(self._own), {}
        other._own.image_processor = type(self._own.image_processor).from_dict(files.settings)
        return other

    def expansion(self, size: tuple[int, int]) -> str:
        """Return the image tokens, as text, that stand for an image of this (width, height) in a prompt."""
        if size not in self._expansions:
            ids = self.ids(size, self.placeholder)
            text = self._own.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            if not self._expansions:
                whole = self._own.tokenizer.encode(f"a\n{text} b", add_special_tokens=False)
                if self.token_id not in ids or whole != self.ids(size, f"a\n{self.placeholder} b"):
                    raise self._unusable("its processor does more to a text than expand each image's placeholder.")
            self._expansions[size] = text
        return self._expansions[size]

    def ids(self, size: tuple[int, int], text: str) -> list[int]:
        from PIL import Image

        found = self._own(text=[text], images=[[Image.new("RGB", size)]], add_special_tokens=False, **_QUICKLY)
        return [int(each) for each in found["input_ids"][0]]

    def pixels(self, images: Sequence[Any]) -> dict[str, Any]:
        """Return the model's input tensors for these images, such as `pixel_values`."""
        found = self._called(images)
        return {key: found[key] for key in found if key not in _OF_THE_TEXT and not key.endswith("token_type_ids")}

    def inputs(self, forward: Any, images: list[Any], ids: np.ndarray, rows: Sequence[Any]) -> dict[str, Any]:
        """Return the image-related keyword arguments of the model's forward pass for a batch."""
        token_types = self.batch_image_tokens(ids, rows).astype(np.int64)
        return taken_by(forward, {**self.pixels(images), **dict.fromkeys(self.type_keys, token_types)})

    def batch_image_tokens(self, ids: np.ndarray, rows: Sequence[Any]) -> np.ndarray:
        """Return a boolean mask of the image tokens in `ids`, the padded batch made from `rows`."""
        return np.stack([self.image_tokens(each, row.spans) for each, row in zip(ids, rows, strict=True)])

    def image_tokens(self, ids: np.ndarray, spans: Iterable[Any]) -> np.ndarray:
        """Return a boolean mask of the image tokens in `ids`, counting only those inside the ranges `spans`."""
        # Outside an image's range, the same token id is ordinary text.
        is_inside = np.zeros(len(ids), np.bool_)
        for span in spans:
            is_inside[span.start : span.stop] = True
        return np.asarray(is_inside & (ids == self.token_id))

    @cached_property
    def type_keys(self) -> list[str]:
        """Return the names of the model's `token_type_ids` inputs, which mark image tokens."""
        from PIL import Image

        found = self._called([Image.new("RGB", (64, 64))], **_QUICKLY)
        return [key for key in found if key.endswith("token_type_ids") and found[key].any()]

    def _called(self, images: Sequence[Any], **options: Any) -> Any:
        return self._own(text=[self.placeholder * len(images)], images=[list(images)], return_tensors="pt", **options)

    def _unusable(self, cause: str) -> InputError:
        return InputError(
            f"model.name={self._files.name} cannot be given images: {cause} Upgrade transformers, or use another model."
        )


def taken_by(function: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _load(files: ProcessorFiles) -> Any:
    from transformers import AutoProcessor, AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name, trusted, settings = files.class_name, files.trust_remote_code, read_json(files.folder / _JOINT_FILE) or {}
    if name == "PixtralProcessor" and not find_spec("torchvision"):
        return PixtralWithPillow(files.folder, settings)
    families = (family for family, each in PROCESSOR_MAPPING_NAMES.items() if each == name)
    installed = (each for each in families if each.isidentifier() and find_spec(f"transformers.models.{each}"))
    modules = (f"transformers.models.{each}.processing_{each}" for each in installed)
    found = (getattr(import_module(each), str(name), None) for each in modules if find_spec(each))
    if (kind := next(filter(None, found), None)) is None:
        return AutoProcessor.from_pretrained(files.folder, trust_remote_code=trusted)
    # Its parts for video and audio are left out. They need torchvision or more, which would tie torch to one version.
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": AutoImageProcessor.from_pretrained(files.folder, trust_remote_code=trusted),
        "tokenizer": AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trusted, mistral_format=False),
    }
    for_images = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return for_images(**{**taken_by(kind.__init__, settings), **parts})


class PixtralWithPillow:
    """A stand-in for transformers' Pixtral processor that expands image tokens without needing torchvision."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        from transformers import AutoTokenizer
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.tokenizer = AutoTokenizer.from_pretrained(folder, mistral_format=False)
        self.image_processor = AutoImageProcessor.from_pretrained(folder)
        self.image_token = settings.get("image_token", "[IMG]")
        self._line_break = settings.get("image_break_token", "[IMG_BREAK]")
        self._end = settings.get("image_end_token", "[IMG_END]")
        # The side of the square that one token stands for.
        self._side = settings.get("patch_size", 16) * settings.get("spatial_merge_size", 1)

    def __call__(self, text: list[str], images: list[list[Any]], **options: Any) -> dict[str, Any]:
        adds_tokens = options.pop("add_special_tokens", True)
        pixels = self.image_processor(images, **{**options, "patch_size": self._side, "return_tensors": "pt"})
        expanded, *rest = text[0].split(self.image_token)
        for (height, width), following in zip(pixels["image_sizes"], rest, strict=True):
            lines = [self.image_token * (int(width) // self._side)] * (int(height) // self._side)
            expanded += self._line_break.join(lines) + self._end + following
        return {**pixels, "input_ids": [self.tokenizer.encode(expanded, add_special_tokens=adds_tokens)]}


class TooFewPixels(InputError):
    def __init__(self, name: str, pixels: int, least: int) -> None:
        super().__init__(
            f"data.max_pixels={pixels} is less than model.name={name} needs for any image. "
            f"Set data.max_pixels={least} or more."
        )
        self.least = least


def limited(settings: Settings, pixels: int, name: str) -> Settings:
    """Return an image processor's settings, changed so that images are scaled down to at most `pixels` pixels."""
    # The limit goes into the processor's own settings, so that exports carry it too.
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    if tile := (settings.get("max_image_size") or {}).get("longest_edge"):
        least, changes = tile**2, _in_tiles(settings, math.isqrt(pixels) // tile, tile)
    elif "merge_size" in settings and ("max_pixels" in settings or "longest_edge" in size):
        least, changes = 4 * (settings["patch_size"] * settings["merge_size"]) ** 2, _by_area(settings, size, pixels)
    elif "max_soft_tokens" in settings:
        each = (settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)) ** 2
        most = min(settings["max_soft_tokens"], pixels // each)
        least = _SOFT_TOKENS[0] * each
        changes = {"max_soft_tokens": max((tokens for tokens in _SOFT_TOKENS if tokens <= most), default=0)}
    elif size.keys() == {"longest_edge"}:
        # It rounds each side up to whole tokens, of up to two patches each way.
        patch = settings.get("patch_size", 16)
        step = 2 * (patch["height"] if isinstance(patch, dict) else patch)
        least = step**2
        changes = {"size": {"longest_edge": min(size["longest_edge"], math.isqrt(pixels) // step * step)}}
    elif size.keys() == {"height", "width"} and settings.get("crop_to_patches"):
        least = size["height"] * size["width"]
        changes = {"max_patches": min(settings.get("max_patches", 12), pixels // least)}
    elif size.keys() == {"height", "width"} and not settings.get("do_pan_and_scan"):
        least, changes = size["height"] * size["width"], {}
    else:
        raise InputError(
            f"data.max_pixels cannot be applied to the image processor of model.name={name}. Remove it, and set the "
            "limit in a copy of the model's preprocessor_config.json."
        )
    if pixels < least:
        raise TooFewPixels(name, pixels, least)
    return settings | changes


def _in_tiles(settings: Settings, tiles: int, tile: int) -> Settings:
    """Return the SmolVLM processor settings that allow at most `tiles` tiles along an image's longer side."""
    # SmolVLM adds one more tile, which shows the whole image.
    edge = min(settings["size"]["longest_edge"], tiles * tile)
    return {"size": {"longest_edge": edge}, **({"do_image_splitting": False} if tiles == 1 else {})}


def _by_area(settings: Settings, size: Settings, pixels: int) -> Settings:
    """Return the Qwen processor settings that cap an image's area. Its `*_edge` settings are really pixel counts."""
    most = min(settings.get("max_pixels") or size.get("longest_edge", pixels), pixels)
    fewest = min(settings.get("min_pixels") or size.get("shortest_edge", 1), most)
    return {"size": {"shortest_edge": fewest, "longest_edge": most}, "min_pixels": fewest, "max_pixels": most}
