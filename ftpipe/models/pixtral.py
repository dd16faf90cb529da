"""Mistral's processor with Pillow alone. transformers has the pixels that way, but its tokens need torchvision."""

from pathlib import Path
from typing import Any


class PixtralWithPillow:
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
