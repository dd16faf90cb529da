"""The `objective` settings."""

from dataclasses import dataclass
from typing import Literal

from ftpipe.objectives.dpo import BETA, SIMPO_BETA
from ftpipe.objectives.table import OBJECTIVES
from ftpipe.pipeline.settings import build_from, setting, taking
from ftpipe.training.objective import Objective

_RATES = "; ".join(f"`{name}` {each.adapter_lr} and {each.full_lr}" for name, each in OBJECTIVES.items())


def _needs(name: str) -> dict[str, tuple[str, ...]]:
    return {"objective.name": taking(OBJECTIVES, name)}


@dataclass(frozen=True)
class ObjectiveSettings:
    name: str = setting(
        "sft",
        f"Chosen with `objective=`. It sets the default `train.lr`, with an adapter and without: {_RATES}.",
        "train",
        choices=tuple(OBJECTIVES),
    )
    loss: Literal["sigmoid", "orpo", "simpo"] = setting(
        "sigmoid", "DPO's own loss, or one of the two that need no reference.", "train", needs=_needs("loss")
    )
    beta: float | None = setting(
        None,
        f"The rewards' scale; for `orpo`, the weight of the odds ratio. Unset: {BETA}, or {SIMPO_BETA} for `simpo`.",
        "train",
        above=0,
        needs=_needs("beta"),
        describes="objective.loss",
    )
    gamma: float = setting(
        0.5,
        "The margin by which the chosen answer's reward should be higher.",
        "train",
        at_least=0,
        needs={**_needs("gamma"), "objective.loss": ("simpo",)},
    )
    sft_weight: float | None = setting(
        None,
        "Adds so much of the chosen answer's mean token loss. Unset: 0, or 1 for `orpo`.",
        "train",
        at_least=0,
        needs=_needs("sft_weight"),
        describes="objective.loss",
    )

    def build(self) -> Objective:
        return build_from(OBJECTIVES[self.name], self)
