"""The `objective` settings."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.pipeline.settings import setting
from ftpipe.training.settings import BETA, SIMPO_BETA

_ON_PAIRS = {"objective.name": ("dpo",)}


@dataclass(frozen=True)
class ObjectiveSettings:
    name: Literal["sft", "dpo"] = setting("sft", "Chosen with `objective=`.", "train")
    loss: Literal["sigmoid", "orpo", "simpo"] = setting(
        "sigmoid", "DPO's own loss, or one of the two that need no reference.", "train", needs=_ON_PAIRS
    )
    beta: float | None = setting(
        None,
        f"The rewards' scale; for `orpo`, the weight of the odds ratio. Unset: {BETA}, or {SIMPO_BETA} for `simpo`.",
        "train",
        above=0,
        needs=_ON_PAIRS,
        describes="objective.loss",
    )
    gamma: float = setting(
        0.5,
        "The margin by which the chosen answer's reward should be higher.",
        "train",
        at_least=0,
        needs={**_ON_PAIRS, "objective.loss": ("simpo",)},
    )
    sft_weight: float | None = setting(
        None,
        "Adds so much of the chosen answer's mean token loss. Unset: 0, or 1 for `orpo`.",
        "train",
        at_least=0,
        needs=_ON_PAIRS,
        describes="objective.loss",
    )

    @property
    def has_pairs(self) -> bool:
        return self.name == "dpo"

    @property
    def needs_reference(self) -> bool:
        return self.has_pairs and self.loss == "sigmoid"
