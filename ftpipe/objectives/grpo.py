"""GRPO: the model answers each prompt several times, and learns from the answers that beat their group's mean.

Each batch of samples gives one update. So the probability ratio is exactly 1, and PPO's clipping would never act.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ftpipe.data.rows.row_types import PROMPT
from ftpipe.pipeline.progress import shortened
from ftpipe.pipeline.setting_declarations import build_from
from ftpipe.scorers.rewards import without_folders
from ftpipe.training.default_rules import REINFORCEMENT
from ftpipe.training.generation_options import Sampling
from ftpipe.training.objective import (
    Array,
    Example,
    LossBatch,
    Notes,
    Objective,
    StepExamples,
    with_defaults,
)
from ftpipe.training.objective_metrics import REWARD, Metric, MetricSet, mean_of, reward_metrics
from ftpipe.training.objective_needs import Graded, Need, Policy, ReferenceWeights, Rewards, Sampler
from ftpipe.training.schedule import TokenRows

MAX_NEW_TOKENS, TEMPERATURE = 256, 1.0
# Added to a group's standard deviation before dividing by it.
_EPSILON = 1e-4
_NEARLY_ALL, _FEWEST_STEPS_JUDGED, _MOST_STEPS_JUDGED = 0.9, 5, 20


@dataclass(frozen=True)
class Grpo(Objective):
    rewards: list[str] | None
    reward_weights: list[float] | None
    answer_regex: str | None
    format_regex: str | None
    target_tokens: int | None
    samples: int
    temperature: float
    max_new_tokens: int
    beta: float
    averaging: str
    mask_cut_off: bool

    row_kind = PROMPT
    default_rules = REINFORCEMENT
    metrics = MetricSet(
        (
            REWARD,
            Metric("completion_length", "length"),
            Metric("cut_off", "cut off", is_share=True),
            Metric("equal_groups", "equal groups", is_share=True),
            Metric("entropy", "entropy", is_printed=False),
            Metric("kl", "KL"),
        ),
        primary=REWARD,
        record_field="eval_rewards",
        independent_of=("samples", "temperature", "beta", "averaging", "mask_cut_off"),
    )

    @property
    def needs(self) -> list[Need]:
        sampler = Sampler(Sampling(self.max_new_tokens, self.temperature), self.samples)
        rewards = build_from(Rewards, self)
        return [sampler, rewards, ReferenceWeights()] if self.beta else [sampler, rewards]

    def resolved(self) -> Objective:
        return with_defaults(self, beta=0.0, temperature=TEMPERATURE, max_new_tokens=MAX_NEW_TOKENS)

    def notes(self, tokenized: TokenRows) -> Notes:
        rewards = ", ".join(without_folders(self.rewards or []))
        return Notes(
            f"Each prompt gets {self.samples} completions of up to {self.max_new_tokens:,} tokens. Rewards: {rewards}."
        )

    def examples(self, rows: list[Example], policy: Policy) -> StepExamples:
        prompts = [row.sequences[0] for row in rows for _ in range(self.samples)]
        completions = policy.sample(prompts, Sampling(self.max_new_tokens, self.temperature))
        graded = policy.grade(prompts, completions)
        groups = [graded[first : first + self.samples] for first in range(0, len(graded), self.samples)]
        advantages = np.array([_advantages([each.total for each in group]) for group in groups])
        lengths = np.array([len(each.tokens) for each in completions])
        counted = np.where([self.mask_cut_off and each.is_cut_off for each in graded], 0, lengths)
        weights = self._weights(counted)
        # Without the KL term, a completion that has no advantage has no gradient either.
        kept = [at for at, each in enumerate(advantages.flat) if counted[at] and (each or self.beta)]
        sequences = [prompts[at].answered(completions[at].tokens) for at in kept]
        metrics: dict[str, Any] = {
            **reward_metrics(graded),
            "equal_groups": float(np.mean(~advantages.any(1))),
            # The tokens were drawn from the model, so their mean surprise estimates its entropy at no cost.
            "entropy": -fmean(each for completion in completions for each in completion.log_probs),
        }
        if self.beta and kept:
            found = policy.predictions(sequences, self.temperature, of_reference=True)
            sequences = [replace(a, values={"reference": b.log_probs}) for a, b in zip(sequences, found, strict=True)]
            gaps = [each.log_probs - completions[at].log_probs for at, each in zip(kept, found, strict=True)]
            metrics["kl"] = float(_kl(np, np.concatenate(gaps)).mean())
        examples = [
            Example([each], {"advantage": advantages.flat[at], "weight": weights[at]}, group=at // self.samples)
            for at, each in zip(kept, sequences, strict=True)
        ]
        shown = _shown(groups[int(advantages.any(1).argmax())])
        return StepExamples(examples, metrics, int(lengths.sum()) + sum(map(len, prompts)), shown)

    def normalizer(self, examples: Sequence[Example]) -> int:
        # The examples' weights include the normalizer, since it also counts completions that were skipped.
        return 1

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        # These are all 1, with the gradient of the log-probabilities.
        ratios = xp.exp(batch.log_probs - batch.fixed_log_probs)
        losses = -batch.values["advantage"] * batch.sum_by_sequence(ratios)
        if self.beta:
            # Times the ratio, the estimate's gradient is that of the KL divergence itself.
            divergences = ratios * _kl(xp, batch.token_values["reference"] - batch.log_probs)
            losses = losses + self.beta * batch.sum_by_sequence(divergences)
        return (batch.values["weight"] * losses).sum()

    def warnings(self, history: Sequence[Mapping[str, Any]], *, is_last: bool) -> dict[str, str]:
        if len(recent := history[-_MOST_STEPS_JUDGED:]) < _FEWEST_STEPS_JUDGED and not is_last:
            return {}
        share = {name: fmean(line[name] for line in recent) for name in ("equal_groups", "cut_off", "unrewarded")}
        found = {}
        if share["equal_groups"] >= _NEARLY_ALL:
            reward = mean_of(line["reward"] for line in recent)
            found["equal"] = (
                f"In {share['equal_groups']:.0%} of the latest groups all completions got the same reward (the mean is "
                f"{math.nan if reward is None else reward:.2f}), so they teach nothing. If the task is too hard, "
                "run SFT first, raise objective.samples, or add a reward for partial success. If it is solved, stop."
            )
        if share["cut_off"] >= _NEARLY_ALL:
            fate = ", and objective.mask_cut_off leaves them out" if self.mask_cut_off else ""
            found["cut off"] = (
                f"{share['cut_off']:.0%} of the latest completions were cut off{fate}. "
                f"Raise objective.max_new_tokens (now {self.max_new_tokens:,})."
            )
        if share["unrewarded"]:
            found["unrewarded"] = (
                f"No reward applied to {share['unrewarded']:.1%} of the latest completions. They are left out of "
                "their group's mean and get no advantage; metrics.jsonl counts them as unrewarded."
            )
        return found

    def _weights(self, tokens: Array) -> Array:
        """Return the loss weight of each completion's tokens, given how many of them count in the loss."""
        if self.averaging == "grpo":
            return 1 / (len(tokens) * np.maximum(tokens, 1))
        total = max(tokens.sum(), 1) if self.averaging == "dapo" else len(tokens) * self.max_new_tokens
        return np.full(len(tokens), 1 / total)


def _advantages(rewards: list[float | None]) -> list[float]:
    """Standardize a group's rewards. A missing reward is left out of the mean, and gets an advantage of 0."""
    known = [each for each in rewards if each is not None]
    # Sums of weighted rewards can differ in their last digits.
    if not known or math.isclose(min(known), max(known), abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = fmean(known), stdev(known)
    return [0.0 if each is None else (each - mean) / (deviation + _EPSILON) for each in rewards]


def _kl(xp: Any, gaps: Array) -> Array:
    """Estimate the KL divergence at each token (the k3 estimator). `gaps` is log p(reference) - log p(model)."""
    return xp.expm1(gaps) - gaps


def _shown(group: list[Graded]) -> dict[str, Any]:
    completions = [{"text": shortened(each.text), "reward": each.total, "rewards": each.rewards} for each in group]
    return {"prompt": shortened(group[0].prompt), "completions": completions}
