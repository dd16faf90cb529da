"""Preference optimization: DPO, ORPO and SimPO. Each example is a chosen and a rejected sequence, in that order."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ftpipe.data.rows.row_types import PAIR
from ftpipe.pipeline.errors import InputError
from ftpipe.training.default_rules import PREFERENCE
from ftpipe.training.objective import Array, LossBatch, LossForm, Objective, with_defaults
from ftpipe.training.objective_metrics import Metric, Metrics, MetricSet
from ftpipe.training.objective_needs import Need, ReferenceLogProbs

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
    loss_form = LossForm.ROW_SUMS
    default_rules = PREFERENCE
    metrics = MetricSet(
        (Metric("reward_accuracy", "accuracy", is_share=True), Metric("reward_margin", "margin")),
        secondary="reward_accuracy",
        perplexity="chosen_loss",
        perplexity_note="of the chosen answers",
        record_field="eval_rewards",
        record_names={"reward_accuracy": "accuracy", "reward_margin": "margin"},
        accuracy="reward_accuracy",
        accuracy_depends_on=("loss",),
    )

    @property
    def needs(self) -> list[Need]:
        return [ReferenceLogProbs()] if self.loss == "sigmoid" else []

    def resolved(self) -> Objective:
        if self.beta == 0:
            raise InputError("objective.beta=0 must be above 0: without it, preferences teach nothing.")
        beta = SIMPO_BETA if self.loss == "simpo" else BETA
        return with_defaults(self, beta=beta, sft_weight=1.0 if self.loss == "orpo" else 0.0)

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

    def compute_metrics(self, batch: LossBatch) -> Metrics:
        margins = self._margins(batch)
        return {
            # A tie, as before the first step, is half right.
            "reward_accuracy": float(np.mean(np.sign(margins) + 1) / 2),
            "reward_margin": float(margins.mean()),
            "chosen_loss": float(-batch.sequence_log_probs[_CHOSEN].sum() / batch.lengths[_CHOSEN].sum()),
        }

    def _margins(self, batch: LossBatch) -> Array:
        """Return by how much each chosen sequence's reward is higher than the rejected one's."""
        log_probs = batch.sequence_log_probs
        rewards = log_probs - batch.reference_log_probs if self.loss == "sigmoid" else log_probs / batch.lengths
        return self.beta * rewards[_CHOSEN] - self.beta * rewards[_REJECTED]
