"""KTO: learning from answers that are rated good or bad, one at a time (Ethayarajh et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.records import LABELLED
from ftpipe.data.sequences import Row
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import count
from ftpipe.training.batches import TokenRows
from ftpipe.training.objective import Array, Example, LossBatch, Metric, Metrics, Objective, Step
from ftpipe.training.policy import Policy

BETA = 0.1


@dataclass(frozen=True)
class Kto(Objective):
    beta: float
    desirable_weight: float | None
    undesirable_weight: float | None

    row_kind = LABELLED
    needs_reference = True
    adapter_lr, full_lr = 2e-5, 1e-6
    step_metrics = (
        Metric("good_reward", "good"),
        Metric("bad_reward", "bad"),
        Metric("reward_margin", "margin", is_printed=False),
        Metric("kl", "KL", is_printed=False),
    )
    perplexity_metric, perplexity_note = "good_loss", "of the good answers"

    def defaults(self) -> dict[str, Any]:
        return {"beta": BETA}

    def check(self) -> None:
        if not self.beta:
            raise InputError("objective.beta=0 must be above 0: without it, ratings teach nothing.")

    def rows(self, tokenized: TokenRows, max_length: int) -> TokenRows:
        return _WithMismatched(tokenized, self._weights(*_classes(tokenized)), max_length)

    def longest(self, tokenized: int, max_length: int) -> int:
        return min(2 * tokenized, max_length)

    def about(self, rows: TokenRows) -> str:
        good, bad = _classes(rows)
        weights, counted = self._weights(good, bad), f"{good:,} good and {count(bad, 'bad row')}"
        if not (good and bad):
            return f"{counted}."
        how = "as you have set" if self._has_own_weights else "so that both kinds count equally"
        return f"{counted}. A good one weighs {weights[True]:.3g} and a bad one {weights[False]:.3g}, {how}."

    def doubt(self, rows: TokenRows) -> str:
        good, bad = _classes(rows)
        if good and bad:
            return ""
        return f"All rows to train on are rated {'good' if good else 'bad'}, and KTO needs both. Check the ratings."

    def step(self, rows: list[Example], policy: Policy) -> Step:
        """Estimate how far the model has moved from the reference, on mismatched answers of the whole step."""
        references = np.array([each.reference_log_probs for each in rows])
        found = policy.predictions([each.sequences[1] for each in rows])
        ratios = np.array([each.log_probs.sum(dtype=np.float64) for each in found]) - references[:, 1]
        baseline = max(float(ratios.mean()), 0.0)
        examples = []
        for row, reference in zip(rows, references, strict=True):
            details = row.sequences[0].details
            values = {"sign": 1.0 if details["is_good"] else -1.0, "weight": details["weight"], "baseline": baseline}
            examples.append(Example(row.sequences[:1], values, reference[:1]))
        return Step(examples, {"kl": baseline})

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        values, ratios = batch.values, batch.sequence_log_probs - batch.reference_log_probs
        return (values["weight"] * xp.sigmoid(-self.beta * values["sign"] * (ratios - values["baseline"]))).sum()

    def metrics(self, batch: LossBatch) -> Metrics:
        rewards, is_good = self.beta * (batch.sequence_log_probs - batch.reference_log_probs), batch.values["sign"] > 0
        metrics = {}
        if is_good.any():
            metrics["good_reward"] = float(rewards[is_good].mean())
            metrics["good_loss"] = float(-batch.sequence_log_probs[is_good].sum() / batch.lengths[is_good].sum())
        if not is_good.all():
            metrics["bad_reward"] = float(rewards[~is_good].mean())
        if is_good.any() and not is_good.all():
            metrics["reward_margin"] = metrics["good_reward"] - metrics["bad_reward"]
        return metrics

    def record(self, before: Metrics, after: Metrics) -> dict[str, Any]:
        return {"eval_rewards": {"before": self._logged(before), "after": self._logged(after)}}

    @staticmethod
    def recorded(record: Mapping[str, Any], when: str) -> Metrics:
        return dict((record.get("eval_rewards") or {}).get(when) or {})

    def summary(self, record: Mapping[str, Any]) -> str:
        margin = self.recorded(record, "after").get("reward_margin")
        return "" if margin is None else f" Good answers' reward is {margin:.2f} above bad ones'."

    def _logged(self, metrics: Metrics) -> Metrics:
        return {each.name: metrics[each.name] for each in self.step_metrics if each.name in metrics}

    @property
    def _has_own_weights(self) -> bool:
        return (self.desirable_weight, self.undesirable_weight) != (None, None)

    def _weights(self, good: int, bad: int) -> dict[bool, float]:
        if self._has_own_weights or not (good and bad):
            return {True: self.desirable_weight or 1.0, False: self.undesirable_weight or 1.0}
        return {True: (good + bad) / (2 * good), False: (good + bad) / (2 * bad)}


def _classes(rows: TokenRows) -> tuple[int, int]:
    good = sum(rows.row(at)[0].details["is_good"] for at in range(len(rows)))
    return good, len(rows) - good


@dataclass(frozen=True)
class _WithMismatched:
    """Each row, and then its prompt with the answer of the row before. That is fixed, so its reference is cached."""

    rows: TokenRows
    weights: dict[bool, float]
    longest: int

    def __len__(self) -> int:
        return len(self.rows)

    def row(self, index: int) -> Row:
        (own,), (other,) = self.rows.row(index), self.rows.row(index - 1 if index else min(1, len(self) - 1))
        mismatched = own.answered(other.ids[other.loss_mask][: self.longest - own.prompt_length])
        return [replace(own, details={**own.details, "weight": self.weights[own.details["is_good"]]}), mismatched]

    def lengths(self) -> NDArray[np.int64]:
        return self.rows.lengths()
