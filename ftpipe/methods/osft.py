"""Orthogonal subspace fine-tuning: each weight's top singular directions are frozen, and the rest train."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ftpipe.methods.base import Method
from ftpipe.methods.targets import select
from ftpipe.models.experts import Experts
from ftpipe.models.parameter_counts import ModelStats


@dataclass(frozen=True)
class Osft(Method):
    targets: list[str] | None
    legacy_targets: bool
    unfreeze_rank_ratio: float

    implementations: ClassVar = {"torch": "ftpipe.backends.torch.methods.osft:TorchOsft"}
    # A fresh SVD may choose another basis.
    checkpoints_frozen_weights = True
    cached_kind = "decomposition"
    works_with_deepspeed = False

    def split(self, linear: Sequence[str], experts: Experts) -> list[str]:
        """Return the linear layers to decompose by SVD. Stacked experts and custom routers train in full instead."""
        routers = Experts(custom_routers=experts.custom_routers)
        return select(linear, self.targets, routers, is_legacy=self.legacy_targets).layers

    def cached_bytes(self, model: ModelStats) -> int:
        shapes = [model.linear[name] for name in self.split(list(model.linear), model.experts)]
        return 4 * sum(min(a, b) * (a + b + 1) for a, b in shapes)

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        shapes = [model.linear[name] for name in self.split(list(model.linear), model.experts)]
        dense, factors = sum(a * b for a, b in shapes), sum(min(a, b) * (a + b + 1) for a, b in shapes)
        frozen = sum(frozen_rank(min(a, b), self.unfreeze_rank_ratio) * (a + b + 1) for a, b in shapes)
        return model.of_text - dense + factors - frozen, model.parameters - model.of_text + frozen


def frozen_rank(rank: int, unfreeze_ratio: float) -> int:
    """Return how many of a weight's singular directions are frozen."""
    # Rounded first, since 10 * (1 - 0.9) falls just short of 1.
    return min(math.floor(round(rank * (1 - unfreeze_ratio), 6)), rank - 1)
