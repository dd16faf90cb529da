"""The `objective` settings, and the table of the objectives that `objective=` can name."""

from dataclasses import dataclass, replace
from typing import Literal

from ftpipe.objectives.distill import Distill
from ftpipe.objectives.dpo import BETA, SIMPO_BETA, Dpo
from ftpipe.objectives.grpo import MAX_NEW_TOKENS, TEMPERATURE, Grpo
from ftpipe.objectives.kto import Kto
from ftpipe.objectives.sft import Sft
from ftpipe.pipeline.setting_declarations import CONTENT, Condition, build_from, setting, taking
from ftpipe.pipeline.unused_settings import only_with, with_value
from ftpipe.scorers.rewards import REWARD_NAMES, names_functions
from ftpipe.training.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "kto": Kto,
    "grpo": Grpo,
    "distill": Distill,
}


SAMPLED_ANSWERS = Condition(
    "an objective that samples answers", "where the student writes nothing", "add objective.on_policy=true"
)
_RATING_WEIGHTS = "desirable_weight", "undesirable_weight"
_OFF_POLICY = with_value("objective.on_policy", False, because=", which reads only the prompts", except_values=(0,))


def _needs(name: str, *more: Condition) -> list[Condition]:
    """Return the conditions under which `objective.<name>` may be set, such as a suitable objective being chosen."""
    return [only_with("objective.name", *taking(OBJECTIVES, name)), *more]


def _reward(name: str) -> Condition:
    return Condition("objective.rewards", f"without {name} in objective.rewards", "add that reward", allowed=(name,))


@dataclass(frozen=True)
class ObjectiveSettings:
    name: str = setting(
        "sft",
        "Chosen with `objective=`. The [default rate and length](training.md#chosen-settings) depend on it.",
        "train",
        choices=tuple(OBJECTIVES),
    )
    loss: Literal["sigmoid", "orpo", "simpo"] = setting(
        "sigmoid",
        "The preference loss. `sigmoid` is standard DPO. `orpo` and `simpo` need no reference model.",
        "train",
        needs=_needs("loss"),
    )
    beta: float | None = setting(
        None,
        "For DPO, SimPO and KTO, the scale of the implicit reward. For ORPO, the weight of the odds-ratio term. For "
        f"GRPO, the weight of the KL term. Unset: {SIMPO_BETA} for SimPO, 0 for GRPO, and otherwise {BETA}.",
        "train",
        at_least=0,
        needs=_needs("beta"),
        describes="objective.loss",
    )
    gamma: float = setting(
        0.5,
        "SimPO's margin: how much higher the chosen answer's reward should be than the rejected one's.",
        "train",
        at_least=0,
        needs=_needs("gamma", only_with("objective.loss", "simpo")),
    )
    sft_weight: float | None = setting(
        None,
        "The weight of an added SFT loss on the data's answer, or on a pair's chosen answer. Unset: 1 for `orpo`, and "
        "otherwise 0.",
        "train",
        at_least=0,
        needs=_needs("sft_weight", _OFF_POLICY),
        describes="objective.loss",
    )
    desirable_weight: float | None = setting(
        None,
        "The loss weight of a row rated good. If both weights are unset, they balance the good rows against the bad "
        "ones. If only one is unset, it is 1.",
        "train",
        above=0,
        needs=_needs("desirable_weight"),
    )
    undesirable_weight: float | None = setting(
        None, "The loss weight of a row rated bad.", "train", above=0, needs=_needs("undesirable_weight")
    )
    legacy_weights: bool = setting(
        False,
        "Balance KTO's good and bad rows among those that the run reaches, as the stored runs of 0.1.0 do, and not "
        "in the whole data.",
        "train",
        needs=_needs("legacy_weights", *(only_with(f"objective.{name}", None) for name in _RATING_WEIGHTS)),
        neutral=True,
    )
    rewards: list[str] | None = setting(
        None,
        f"The [rewards](grpo.md#rewards): {', '.join(REWARD_NAMES)}, or your own function as FILE.py:NAME. A recipe "
        "cannot name a function.",
        "train",
        needs=_needs("rewards"),
        runs_code=names_functions,
    )
    reward_weights: list[float] | None = setting(
        None, "A weight for each reward. Unset: 1.", "train", needs=_needs("reward_weights")
    )
    answer_regex: str | None = setting(
        None,
        "For the `regex` reward: a pattern whose first group must be the same in the completion and in the row's "
        "answer. Unset: the pattern of GSM8K's `####`.",
        "train",
        needs=_needs("answer_regex", _reward("regex")),
    )
    format_regex: str | None = setting(
        None,
        "The pattern that a whole completion must match for the `format` reward. Unset: reasoning, then an answer.",
        "train",
        needs=_needs("format_regex", _reward("format")),
    )
    target_tokens: int | None = setting(
        None,
        "The longest completion that the `length` reward does not penalize. Unset: 80% of `objective.max_new_tokens`.",
        "train",
        at_least=0,
        needs=_needs("target_tokens", _reward("length")),
    )
    samples: int = setting(
        8,
        "The number of completions sampled for each prompt.",
        "train",
        at_least=2,
        at_most=1024,
        needs=_needs("samples"),
    )
    temperature: float | None = setting(
        None,
        f"The temperature for sampling, which also scales the logits in the loss. Unset: {TEMPERATURE}.",
        "train",
        above=0,
        needs=_needs("temperature"),
    )
    max_new_tokens: int | None = setting(
        None,
        f"The most tokens in a completion. Unset: {MAX_NEW_TOKENS}.",
        "train",
        at_least=1,
        at_most=131_072,
        needs=_needs("max_new_tokens", SAMPLED_ANSWERS),
    )
    averaging: Literal["dapo", "grpo", "dr_grpo"] = setting(
        "dapo",
        "How the token losses are averaged. `dapo` divides by the step's completion tokens. `grpo` averages within "
        "each completion first. `dr_grpo` divides by completions × `objective.max_new_tokens`.",
        "train",
        needs=_needs("averaging"),
    )
    mask_cut_off: bool = setting(
        False,
        "Leave completions that reached `objective.max_new_tokens` out of the loss.",
        "train",
        needs=_needs("mask_cut_off"),
    )
    teacher: str | None = setting(
        None, "The [teacher](distill.md): a Hub id, a model's folder or a run.", CONTENT, needs=_needs("teacher")
    )
    teacher_revision: str | None = setting(
        None,
        "The teacher's Hub branch, tag or commit.",
        CONTENT,
        needs=_needs("teacher_revision"),
        describes="objective.teacher",
    )
    top_k: int = setting(
        32,
        "How many of the teacher's likeliest tokens are kept at each position.",
        "train",
        at_least=1,
        needs=_needs("top_k"),
    )
    on_policy: bool = setting(
        False,
        "Train on answers that the student samples and the teacher scores, instead of on the data's answers.",
        "train",
        needs=_needs("on_policy"),
    )

    def build(self) -> Objective:
        return build_from(OBJECTIVES[self.name], self)

    def resolved(self) -> "ObjectiveSettings":
        """Return the settings with the objective's own defaults filled in. Raise InputError if they contradict."""
        return replace(self, **vars(self.build().resolved()))
