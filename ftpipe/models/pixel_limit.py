"""`data.max_pixels` in the terms of each kind of image processor. Its own settings then carry the limit to exports."""

import math
from typing import Any

from ftpipe.pipeline.errors import InputError

Settings = dict[str, Any]
# The sizes that Gemma 4 was trained on.
_SOFT_TOKENS = (70, 140, 280, 560, 1120)


class TooFewPixels(InputError):
    def __init__(self, name: str, pixels: int, least: int) -> None:
        super().__init__(
            f"data.max_pixels={pixels} is less than model.name={name} needs for any image. "
            f"Set data.max_pixels={least} or more."
        )
        self.least = least


def limited(settings: Settings, pixels: int, name: str) -> Settings:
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
        least, changes = (
            step**2,
            {"size": {"longest_edge": min(size["longest_edge"], math.isqrt(pixels) // step * step)}},
        )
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
    """SmolVLM scales every image to so many tiles along its longer side, and adds one tile of the whole."""
    edge = min(settings["size"]["longest_edge"], tiles * tile)
    return {"size": {"longest_edge": edge}, **({"do_image_splitting": False} if tiles == 1 else {})}


def _by_area(settings: Settings, size: Settings, pixels: int) -> Settings:
    """Qwen's `size` counts pixels, whatever its keys say."""
    most = min(settings.get("max_pixels") or size.get("longest_edge", pixels), pixels)
    fewest = min(settings.get("min_pixels") or size.get("shortest_edge", 1), most)
    return {"size": {"shortest_edge": fewest, "longest_edge": most}, "min_pixels": fewest, "max_pixels": most}
