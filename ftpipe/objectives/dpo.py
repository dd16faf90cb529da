"""Preference optimization: DPO, ORPO and SimPO. Each example is a chosen and a rejected sequence, in that order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftpipe.data.rows.records import PAIR
from ftpipe.pipeline.errors import InputError
from ftpipe.training.objective import Array, LossBatch, Metric, Metrics, Objective

BETA, SIMPO_BETA = 0.1, 2.0
_CHOSEN, _REJECTED = slice(0, None, 2), slice(1, None, 2)
# A certain answer has infinite odds.
_HIGHEST_LOG_PROB = -1e-6


@dataclass(frozen=True)
class Dpo(Objective):
    loss: str
    beta: float
    gamma: float
    sft_weight: float

    row_kind = PAIR
    sequence_names = "chosen", "rejected"
    adapter_lr, full_lr = 2e-5, 1e-6
    is_sequence_level = True
    step_metrics = Metric("reward_accuracy", "accuracy", is_share=True), Metric("reward_margin", "margin")
    perplexity_metric, perplexity_note = "chosen_loss", "of the chosen answers"

    @property
    def needs_reference(self) -> bool:
        return self.loss == "sigmoid"

    def defaults(self) -> dict[str, Any]:
        return {"beta": SIMPO_BETA if self.loss == "simpo" else BETA, "sft_weight": float(self.loss == "orpo")}

    def check(self) -> None:
        if not self.beta:
            raise InputError("objective.beta=0 must be above 0: without it, preferences teach nothing.")

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        def minus_log_sigmoid(values: Array) -> Array:
            return xp.logaddexp(xp.zeros_like(values), -values)

        means = batch.sequence_log_probs / batch.lengths
        if self.loss == "orpo":
            capped = xp.minimum(means, xp.zeros_like(means) + _HIGHEST_LOG_PROB)
            log_odds = capped - xp.log(-xp.expm1(capped))
            losses = self.beta * minus_log_sigmoid(log_odds[_CHOSEN] - log_odds[_REJECTED])
        else:
            losses = minus_log_sigmoid(self._margins(batch) - (self.gamma if self.loss == "simpo" else 0.0))
        return (losses - self.sft_weight * means[_CHOSEN]).sum()

    def metrics(self, batch: LossBatch) -> Metrics:
        margins = self._margins(batch)
        return {
            # A tie, as before the first step, is half right.
            "reward_accuracy": float(np.mean(np.sign(margins) + 1) / 2),
            "reward_margin": float(margins.mean()),
            "chosen_loss": float(-batch.sequence_log_probs[_CHOSEN].sum() / batch.lengths[_CHOSEN].sum()),
        }

    def record(self, before: Metrics, after: Metrics) -> dict[str, Any]:
        rewards = {
            when: {"accuracy": metrics["reward_accuracy"], "margin": metrics["reward_margin"]}
            for when, metrics in (("before", before), ("after", after))
        }
        return {"eval_rewards": rewards}

    @staticmethod
    def recorded(record: Mapping[str, Any], when: str) -> Metrics:
        rewards = (record.get("eval_rewards") or {}).get(when) or {}
        return {f"reward_{name}": value for name, value in rewards.items()}

    def summary(self, record: Mapping[str, Any]) -> str:
        before, after = (record["eval_rewards"][when]["accuracy"] for when in ("before", "after"))
        return f" Reward accuracy {before:.0%} → {after:.0%}."

    def _margins(self, batch: LossBatch) -> Array:
        """Return by how much each chosen sequence's reward is higher than the rejected one's."""
        log_probs = batch.sequence_log_probs
        rewards = log_probs - batch.reference_log_probs if self.needs_reference else log_probs / batch.lengths
        return self.beta * rewards[_CHOSEN] - self.beta * rewards[_REJECTED]
