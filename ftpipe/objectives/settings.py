"""The `objective` settings, and the table of the objectives that `objective=` can name."""

from dataclasses import dataclass, replace
from typing import Literal

from ftpipe.objectives.distill import Distill
from ftpipe.objectives.dpo import BETA, SIMPO_BETA, Dpo
from ftpipe.objectives.grpo import MAX_NEW_TOKENS, TEMPERATURE, Grpo
from ftpipe.objectives.kto import Kto
from ftpipe.objectives.sft import Sft
from ftpipe.pipeline.applicability import only_with, with_value
from ftpipe.pipeline.settings import CONTENT, Condition, build_from, setting, taking
from ftpipe.scorers.rewards import REWARD_NAMES, names_functions
from ftpipe.training.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "kto": Kto,
    "grpo": Grpo,
    "distill": Distill,
}


_RATES = "; ".join(
    f"`{name}` {each.learning_rates.adapter} and {each.learning_rates.full}" for name, each in OBJECTIVES.items()
)
SAMPLED_ANSWERS = Condition(
    "an objective that samples answers", "where the student writes nothing", "add objective.on_policy=true"
)
_OFF_POLICY = with_value("objective.on_policy", False, because=", which reads only the prompts", except_values=(0,))


def _needs(name: str, *more: Condition) -> list[Condition]:
    """Return a setting's conditions: an objective whose class has a field of this name, and any `more`."""
    return [only_with("objective.name", *taking(OBJECTIVES, name)), *more]


def _reward(name: str) -> Condition:
    return Condition("objective.rewards", f"without {name} in objective.rewards", "add that reward", allowed=(name,))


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
        "The rewards' scale; for `orpo`, the weight of the odds ratio, and for GRPO that of the KL term. "
        f"Unset: {BETA}, {SIMPO_BETA} for `simpo`, and 0 for GRPO.",
        "train",
        at_least=0,
        needs=_needs("beta"),
        describes="objective.loss",
    )
    gamma: float = setting(
        0.5,
        "The margin by which the chosen answer's reward should be higher.",
        "train",
        at_least=0,
        needs=_needs("gamma", only_with("objective.loss", "simpo")),
    )
    sft_weight: float | None = setting(
        None,
        "Adds so much of the mean token loss on the data's answer, or the chosen one. Unset: 0, or 1 for `orpo`.",
        "train",
        at_least=0,
        needs=_needs("sft_weight", _OFF_POLICY),
        describes="objective.loss",
    )
    desirable_weight: float | None = setting(
        None,
        "A good row's weight. With both weights unset, good and bad rows count equally in all; else, unset is 1.",
        "train",
        above=0,
        needs=_needs("desirable_weight"),
    )
    undesirable_weight: float | None = setting(
        None, "A bad row's weight.", "train", above=0, needs=_needs("undesirable_weight")
    )
    rewards: list[str] | None = setting(
        None,
        f"The [rewards](grpo.md#rewards): {', '.join(REWARD_NAMES)}, or FILE.py:NAME, which a recipe cannot name.",
        "train",
        needs=_needs("rewards"),
        runs_code=names_functions,
    )
    reward_weights: list[float] | None = setting(
        None, "A weight for each reward. Unset: 1.", "train", needs=_needs("reward_weights")
    )
    answer_regex: str | None = setting(
        None,
        "For the reward `regex`: the pattern whose first group is compared. Unset: GSM8K's `####`.",
        "train",
        needs=_needs("answer_regex", _reward("regex")),
    )
    format_regex: str | None = setting(
        None,
        "For the reward `format`: the pattern that a whole completion must match. Unset: reasoning, then an answer.",
        "train",
        needs=_needs("format_regex", _reward("format")),
    )
    target_tokens: int | None = setting(
        None,
        "For the reward `length`: how long a completion may be at no cost. Unset: 80% of `objective.max_new_tokens`.",
        "train",
        at_least=0,
        needs=_needs("target_tokens", _reward("length")),
    )
    samples: int = setting(8, "Completions for each prompt.", "train", at_least=2, needs=_needs("samples"))
    temperature: float | None = setting(
        None,
        f"The temperature of the samples and of the loss. Unset: {TEMPERATURE}.",
        "train",
        above=0,
        needs=_needs("temperature"),
    )
    max_new_tokens: int | None = setting(
        None,
        f"The longest completion. Unset: {MAX_NEW_TOKENS}.",
        "train",
        at_least=1,
        needs=_needs("max_new_tokens", SAMPLED_ANSWERS),
    )
    averaging: Literal["dapo", "grpo", "dr_grpo"] = setting(
        "dapo",
        "The loss is a mean over the step's tokens, within each completion first, or over the most that there can be.",
        "train",
        needs=_needs("averaging"),
    )
    mask_cut_off: bool = setting(
        False, "Learn nothing from a completion that reached the limit.", "train", needs=_needs("mask_cut_off")
    )
    teacher: str | None = setting(
        None, "The [teacher](distill.md): a Hub id, a model's folder or a run.", CONTENT, needs=_needs("teacher")
    )
    teacher_revision: str | None = setting(
        None, "Its Hub branch, tag or commit.", CONTENT, needs=_needs("teacher_revision"), describes="objective.teacher"
    )
    top_k: int = setting(
        32, "How many of the teacher's likeliest tokens are kept.", "train", at_least=1, needs=_needs("top_k")
    )
    on_policy: bool = setting(
        False, "The student writes the answers, and the teacher judges them.", "train", needs=_needs("on_policy")
    )

    def build(self) -> Objective:
        return build_from(OBJECTIVES[self.name], self)

    def resolved(self) -> "ObjectiveSettings":
        """Return the settings with the objective's own defaults filled in. Raise InputError if they contradict."""
        return replace(self, **vars(self.build().resolved()))
