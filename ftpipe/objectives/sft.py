"""Supervised fine-tuning: the mean cross-entropy over a step's target tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ftpipe.training.objective import Array, Example, LossBatch, LossForm, Objective, labelled_tokens
from ftpipe.training.objective_metrics import MetricSet


@dataclass(frozen=True)
class Sft(Objective):
    loss_form = LossForm.CROSS_ENTROPY
    metrics = MetricSet(perplexity="loss")

    def normalizer(self, examples: Sequence[Example]) -> int:
        return labelled_tokens(examples)

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        return -batch.sequence_log_probs.sum()


@dataclass(frozen=True)
class SftByRow(Sft):
    """The same loss and gradient, computed so that each step also returns the loss of each of its rows."""

    loss_form = LossForm.ROW_SUMS
