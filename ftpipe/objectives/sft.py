"""Supervised fine-tuning: the mean cross-entropy of a step's labelled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ftpipe.training.objective import Array, Example, LossBatch, Objective


@dataclass(frozen=True)
class Sft(Objective):
    is_cross_entropy, perplexity_metric = True, "loss"

    def normalizer(self, examples: Sequence[Example]) -> int:
        return sum(sequence.labelled_tokens for example in examples for sequence in example.sequences)

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        return -batch.sequence_log_probs.sum()
