"""KTO: learning from answers that are rated good or bad, one at a time (Ethayarajh et al., 2024)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ftpipe.data.rows.row_types import LABELLED
from ftpipe.data.sequences import Row
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count
from ftpipe.training.default_rules import PREFERENCE
from ftpipe.training.objective import (
    Array,
    Example,
    LossBatch,
    Notes,
    Objective,
    StepExamples,
    with_defaults,
)
from ftpipe.training.objective_metrics import Metric, Metrics, MetricSet
from ftpipe.training.objective_needs import Need, Policy, ReferenceLogProbs
from ftpipe.training.schedule import MappedRows, TokenRows

BETA = 0.1
_METRICS = (
    Metric("good_reward", "good"),
    Metric("bad_reward", "bad"),
    Metric("reward_margin", "margin", is_printed=False),
    Metric("kl", "KL", is_printed=False),
)


@dataclass(frozen=True)
class Kto(Objective):
    beta: float
    desirable_weight: float | None
    undesirable_weight: float | None
    legacy_weights: bool = False

    row_kind = LABELLED
    default_rules = PREFERENCE
    metrics = MetricSet(
        _METRICS,
        secondary="reward_margin",
        perplexity="good_loss",
        perplexity_note="of the good answers",
        record_field="eval_rewards",
        record_names={each.name: each.name for each in _METRICS},
        accuracy="reward_accuracy",
    )

    @property
    def needs(self) -> list[Need]:
        return [ReferenceLogProbs()]

    def resolved(self) -> Objective:
        if self.beta == 0:
            raise InputError("objective.beta=0 must be above 0: without it, ratings teach nothing.")
        return with_defaults(self, beta=BETA)

    def for_training_on(self, count_ratings: Callable[[], tuple[int, int]]) -> Objective:
        if self.legacy_weights or self._has_own_weights:
            return self
        return _KtoOnKnownData(self.beta, None, None, ratings=count_ratings())

    def rows(self, tokenized: TokenRows, max_length: int) -> TokenRows:
        """Add a mismatched sequence to each row: the row's prompt with the previous row's answer.

        The pairing is the same in every epoch, so its reference log-probabilities can be cached.
        """
        # Counting the ratings reads every row, so it waits until a row is asked for.
        weights = cache(lambda: self._class_weights(*self._ratings(tokenized)))

        def with_mismatched(index: int) -> Row:
            (own,), (other,) = tokenized.row(index), tokenized.row(index - 1 if index else min(1, len(tokenized) - 1))
            mismatched = own.answered(other.ids[other.loss_mask][: max_length - own.prompt_length])
            return [replace(own, details={**own.details, "weight": weights()[own.details["is_good"]]}), mismatched]

        return MappedRows(tokenized, with_mismatched, longest=min(2 * tokenized.longest, max_length))

    def notes(self, tokenized: TokenRows) -> Notes:
        good, bad = _count_ratings(tokenized)
        counted = f"{good:,} good and {count(bad, 'bad row')}"
        if not (good and bad):
            rating = "good" if good else "bad"
            warning = f"All rows to train on are rated {rating}, and KTO needs both. Check the ratings."
            return Notes(f"{counted}.", warning)
        weights = self._class_weights(*self._ratings(tokenized))
        how = "as you have set" if self._has_own_weights else "so that both kinds count equally"
        how += " in the data" if self._ratings(tokenized) != (good, bad) else ""
        return Notes(f"{counted}. A good one weighs {weights[True]:.3g} and a bad one {weights[False]:.3g}, {how}.")

    def examples(self, rows: list[Example], policy: Policy) -> StepExamples:
        """Estimate the step's KL baseline on mismatched prompt-answer pairs, and attach it to every example."""
        references = np.array([each.reference_log_probs for each in rows])
        found = policy.predictions([each.sequences[1] for each in rows])
        ratios = np.array([each.log_probs.sum(dtype=np.float64) for each in found]) - references[:, 1]
        baseline = max(float(ratios.mean()), 0.0)
        examples = []
        for row, reference in zip(rows, references, strict=True):
            details = row.sequences[0].details
            values = {"sign": 1.0 if details["is_good"] else -1.0, "weight": details["weight"], "baseline": baseline}
            examples.append(Example(row.sequences[:1], values, reference[:1]))
        return StepExamples(examples, {"kl": baseline})

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        values, ratios = batch.values, batch.sequence_log_probs - batch.reference_log_probs
        return (values["weight"] * xp.sigmoid(-self.beta * values["sign"] * (ratios - values["baseline"]))).sum()

    def compute_metrics(self, batch: LossBatch) -> Metrics:
        rewards, is_good = self.beta * (batch.sequence_log_probs - batch.reference_log_probs), batch.values["sign"] > 0
        leads = batch.values["sign"] * (batch.sequence_log_probs - batch.reference_log_probs - batch.values["baseline"])
        # A tie, as before the first step, is half right.
        metrics = {"reward_accuracy": float(np.mean(np.sign(leads) + 1) / 2)}
        if is_good.any():
            metrics["good_reward"] = float(rewards[is_good].mean())
            metrics["good_loss"] = float(-batch.sequence_log_probs[is_good].sum() / batch.lengths[is_good].sum())
        if not is_good.all():
            metrics["bad_reward"] = float(rewards[~is_good].mean())
        if is_good.any() and not is_good.all():
            metrics["reward_margin"] = metrics["good_reward"] - metrics["bad_reward"]
        return metrics

    @property
    def _has_own_weights(self) -> bool:
        return (self.desirable_weight, self.undesirable_weight) != (None, None)

    def _ratings(self, rows: TokenRows) -> tuple[int, int]:
        """Return the numbers of good and of bad rows that the weights balance."""
        return _count_ratings(rows)

    def _class_weights(self, good: int, bad: int) -> dict[bool, float]:
        """Return the loss weights of good rows (True) and bad rows (False), given the count of each."""
        if self._has_own_weights or not (good and bad):
            return {True: self.desirable_weight or 1.0, False: self.undesirable_weight or 1.0}
        return {True: (good + bad) / (2 * good), False: (good + bad) / (2 * bad)}


@dataclass(frozen=True, kw_only=True)
class _KtoOnKnownData(Kto):
    """KTO that balances the ratings of the whole data, so that a row weighs the same however long the run is."""

    ratings: tuple[int, int]

    def _ratings(self, rows: TokenRows) -> tuple[int, int]:
        return self.ratings


def _count_ratings(rows: TokenRows) -> tuple[int, int]:
    good = sum(rows.row(at)[0].details["is_good"] for at in range(len(rows)))
    return good, len(rows) - good
