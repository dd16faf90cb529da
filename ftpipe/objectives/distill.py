"""Distillation: the student learns a teacher's distribution over the next token, and not only the token itself.

Both distributions are cut down to the teacher's likeliest tokens, with one more bucket for all the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from statistics import fmean
from typing import Any

import numpy as np

from ftpipe.data.rows.records import COMPLETION, PROMPT
from ftpipe.data.sequences import TokenSequence
from ftpipe.objectives.grpo import MAX_NEW_TOKENS, TEMPERATURE
from ftpipe.pipeline.errors import InputError
from ftpipe.training.batches import TokenRows
from ftpipe.training.objective import CANDIDATES, Array, Example, LossBatch, Metric, Metrics, Objective, Step
from ftpipe.training.policy import Policy, Predictions
from ftpipe.training.sampling import Sampling

# Below this, fp32 cannot tell what the likeliest tokens leave from rounding.
_SMALLEST_REST = 1e-7


@dataclass(frozen=True)
class Distill(Objective):
    teacher: str | None
    teacher_revision: str | None
    top_k: int
    on_policy: bool
    sft_weight: float
    temperature: float
    max_new_tokens: int | None

    step_metrics = (
        Metric("token_loss", "token loss"),
        Metric("completion_length", "length"),
        Metric("top_k_mass", "teacher's mass in its top k", is_share=True, is_printed=False),
    )
    perplexity_metric = "token_loss"

    @property
    def row_kind(self) -> str:
        return PROMPT if self.on_policy else COMPLETION

    @property
    def teacher_top_k(self) -> int:
        return self.top_k

    @property
    def sampling(self) -> Sampling | None:
        return Sampling(self.max_new_tokens or MAX_NEW_TOKENS, self.temperature) if self.on_policy else None

    @property
    def logit_temperature(self) -> float:
        return self.temperature

    def defaults(self) -> dict[str, Any]:
        return {"sft_weight": 0.0, "temperature": TEMPERATURE}

    def check(self) -> None:
        if self.max_new_tokens and not self.on_policy:
            raise InputError(
                "objective.max_new_tokens has no effect, since the student writes nothing. "
                "Add objective.on_policy=true, or remove it."
            )
        if self.sft_weight and self.on_policy:
            raise InputError(
                "objective.sft_weight has no effect with objective.on_policy, which reads only the prompts. Remove it."
            )
        if self.sft_weight and self.temperature != 1:
            raise InputError(
                "objective.sft_weight would learn the data's tokens at objective.temperature too. Keep one of them."
            )

    def about(self, rows: TokenRows) -> str:
        text = (
            f"completions of up to {self.sampling.max_new_tokens:,} tokens" if self.sampling else "the data's answers"
        )
        return f"{PurePath(self.teacher or '').name} gives its {self.top_k:,} likeliest tokens at each token of {text}."

    def step(self, rows: list[Example], policy: Policy) -> Step:
        metrics: Metrics = {}
        if self.sampling:
            prompts = [row.sequences[0] for row in rows]
            written = [each.tokens for each in policy.sample(prompts, self.sampling)]
            sequences = [prompt.answered(tokens) for prompt, tokens in zip(prompts, written, strict=True)]
            metrics["completion_length"] = fmean(map(len, written))
        else:
            sequences = [each for row in rows for each in row.sequences]
        taught = policy.taught(sequences)
        rests = np.concatenate([each.values["teacher_rest"] for each in taught])
        metrics["top_k_mass"] = float(1 - np.exp(rests).mean())
        # The loss is a sum over tokens, so a row's sequences need not stay together.
        return Step([Example([each]) for each in taught], metrics)

    def largest_step(self, rows: list[Example]) -> list[Example]:
        if not self.sampling:
            return rows
        return [Example([row.sequences[0].answered([0] * self.sampling.max_new_tokens)]) for row in rows]

    def normalizer(self, examples: Sequence[Example]) -> int:
        return sum(sequence.labelled_tokens for example in examples for sequence in example.sequences)

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        values, student = batch.token_values, batch.candidate_log_probs
        teacher, is_known = values["teacher"], values["is_known"]
        left = 1 - (xp.exp(student) * is_known).sum(1)
        rests = xp.log(xp.maximum(left, xp.zeros_like(left) + _SMALLEST_REST)), values["teacher_rest"]
        # On its own text the student minimizes the reverse KL divergence, and on the data's the forward one.
        (own, own_rest), (other, other_rest) = [(student, rests[0]), (teacher, rests[1])][
            :: 1 if self.on_policy else -1
        ]
        divergences = (xp.exp(own) * (own - other) * is_known).sum(1) + xp.exp(own_rest) * (own_rest - other_rest)
        return (batch.sum_by_sequence(divergences) - self.sft_weight * batch.sequence_log_probs).sum()

    def metrics(self, batch: LossBatch) -> Metrics:
        """Return the loss that SFT would have on the data's tokens."""
        is_plain = not self.on_policy and self.temperature == 1
        return {"token_loss": float(-batch.sequence_log_probs.sum() / batch.lengths.sum())} if is_plain else {}

    def record(self, before: Metrics, after: Metrics) -> dict[str, Any]:
        return {"eval_distillation": {"before": before, "after": after}}

    @staticmethod
    def recorded(record: Any, when: str) -> Metrics:
        return dict((record.get("eval_distillation") or {}).get(when) or {})

    def summary(self, record: Any) -> str:
        before, after = (self.recorded(record, when).get("token_loss") for when in ("before", "after"))
        return "" if after is None else f" On the data's own tokens {before:.4f} → {after:.4f}."


def with_teacher(sequence: TokenSequence, found: Predictions, vocabulary: int) -> TokenSequence:
    """Give a sequence the values that the loss reads. `vocabulary` is the size of the student's output layer."""
    # The teacher's may be padded further beyond the tokenizer. Such tokens count as the rest.
    is_known = (found.top_ids < vocabulary) & np.isfinite(found.top_log_probs)
    left = 1 - np.exp(found.top_log_probs, dtype=np.float64).sum(1, where=is_known)
    values = {
        CANDIDATES: np.where(is_known, found.top_ids, 0),
        "is_known": is_known.astype(np.float32),
        "teacher": np.where(is_known, found.top_log_probs, np.float32(0)),
        "teacher_rest": np.log(np.maximum(left, _SMALLEST_REST)).astype(np.float32),
    }
    return replace(sequence, values=values)
