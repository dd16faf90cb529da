"""What a run's images add to its memory, disk and time."""

from dataclasses import dataclass
from typing import Any

from ftpipe.backends.job import Setup
from ftpipe.backends.token_budget import ModelShape
from ftpipe.models.stats import ModelStats
from ftpipe.training.batches import TokenRows

_ROWS_LOOKED_AT = 1000


@dataclass(frozen=True)
class ImageLoad:
    """The distinct images of one epoch, judging by the first rows."""

    count: int
    tokens: int
    largest: int
    stats: ModelStats
    setup: Setup

    @classmethod
    def of(cls, rows: TokenRows, looked_at: int | None, stats: ModelStats, setup: Setup) -> "ImageLoad | None":
        first = range(min(len(rows), looked_at or _ROWS_LOOKED_AT, _ROWS_LOOKED_AT) if stats.vision.tower else 0)
        sizes = {own.digest: own.stop - own.start for at in first for each in rows.row(at) for own in each.spans}
        if not sizes:
            return None
        scale = len(rows) / len(first)
        return cls(round(len(sizes) * scale), round(sum(sizes.values()) * scale), max(sizes.values()), stats, setup)

    def memory(self, micro_batch_tokens: int, recomputes: bool) -> int:
        """A frozen tower holds one block of one image. One that trains holds all of a micro-batch's."""
        block = 2.5 * (8 * self._tower.hidden + 3 * self._tower.inner) * self._width * self._patches_per_token
        if self.setup.method.vision != "tower":
            return int(self.largest * block)
        layers = self._tower.layers or self._config.get("depth", 1)
        each = layers * self._tower.hidden * 4 * self._patches_per_token if recomputes else layers * block
        return int(micro_batch_tokens * each + self.largest * block)

    @property
    def stored_bytes(self) -> int:
        if (vision := self.setup.method.vision) == "tower":
            return 0
        of_text = ModelShape.of(self.stats.config).hidden
        each = of_text if vision == "frozen" else self._tower.hidden * self._patches_per_token
        return int(self.tokens * each * (1 + len(self._config.get("deepstack_visual_indexes") or [])) * self._width)

    def flops(self, epochs: float) -> float:
        # Attention adds about a third at the usual sizes.
        forward = 2 * 4 / 3 * self.stats.vision.tower * self.tokens * self._patches_per_token
        return forward * (3 * epochs if self.setup.method.vision == "tower" else 1)

    @property
    def _config(self) -> dict[str, Any]:
        return dict(self.stats.config["vision_config"])

    @property
    def _tower(self) -> ModelShape:
        return ModelShape.of({"hidden_size": 768, **self._config})

    @property
    def _width(self) -> int:
        return 4 if self.setup.device.precision == "fp32" else 2

    @property
    def _patches_per_token(self) -> float:
        config = {**self._config, **self.stats.config}
        if tokens := config.get("mm_tokens_per_image"):
            return float((config["image_size"] // config["patch_size"]) ** 2 / tokens)
        return float((config.get("scale_factor") or config.get("spatial_merge_size") or 1) ** 2)
