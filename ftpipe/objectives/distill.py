"""Distillation: the student learns a teacher's next-token distribution, and not just the correct token.

Both models' distributions are reduced to the teacher's top-k tokens, plus one bucket for all other tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from statistics import fmean
from typing import Any

import numpy as np

from ftpipe.data.rows.row_types import COMPLETION, PROMPT
from ftpipe.data.sequences import TokenSequence
from ftpipe.objectives.grpo import MAX_NEW_TOKENS, TEMPERATURE
from ftpipe.pipeline.errors import InputError
from ftpipe.training.default_rules import DISTILLATION
from ftpipe.training.generation_options import Sampling
from ftpipe.training.objective import (
    CANDIDATES,
    Array,
    Example,
    LossBatch,
    Notes,
    Objective,
    StepExamples,
    labelled_tokens,
    with_defaults,
)
from ftpipe.training.objective_metrics import Metric, Metrics, MetricSet
from ftpipe.training.objective_needs import Need, OnlineTeacher, Policy, Predictions, Sampler, Teacher
from ftpipe.training.schedule import TokenRows

# In fp32, a probability mass outside the top k that is smaller than this is only rounding.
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

    default_rules = DISTILLATION
    metrics = MetricSet(
        (
            Metric("token_loss", "token loss"),
            Metric("completion_length", "length"),
            Metric("top_k_mass", "teacher's mass in its top k", is_share=True, is_printed=False),
        ),
        secondary="token_loss",
        perplexity="token_loss",
        record_field="eval_distillation",
    )

    @property
    def row_kind(self) -> str:
        return PROMPT if self.on_policy else COMPLETION

    @property
    def needs(self) -> list[Need]:
        if self.on_policy:
            teacher = OnlineTeacher(self.teacher, self.teacher_revision, self.top_k, self.temperature)
            return [teacher, Sampler(self._sampling)]
        return [Teacher(self.teacher, self.teacher_revision, self.top_k, self.temperature)]

    def resolved(self) -> Objective:
        if self.sft_weight and self.temperature not in (None, 1):
            raise InputError(
                "objective.sft_weight would learn the data's tokens at objective.temperature too. Keep one of them."
            )
        return with_defaults(self, sft_weight=0.0, temperature=TEMPERATURE)

    def notes(self, tokenized: TokenRows) -> Notes:
        limit, teacher = self._sampling.max_new_tokens, PurePath(self.teacher or "").name
        text = f"completions of up to {limit:,} tokens" if self.on_policy else "the data's answers"
        return Notes(f"{teacher} gives its {self.top_k:,} likeliest tokens at each token of {text}.")

    def examples(self, rows: list[Example], policy: Policy) -> StepExamples:
        metrics: Metrics = {}
        if self.on_policy:
            prompts = [row.sequences[0] for row in rows]
            written = [each.tokens for each in policy.sample(prompts, self._sampling)]
            answered = [prompt.answered(tokens) for prompt, tokens in zip(prompts, written, strict=True)]
            sequences = policy.with_teacher_predictions(answered)
            metrics["completion_length"] = fmean(map(len, written))
        else:
            sequences = [each for row in rows for each in row.sequences]
        rests = np.concatenate([each.values["teacher_rest"] for each in sequences])
        metrics["top_k_mass"] = float(1 - np.exp(rests).mean())
        # The loss is a sum over tokens, so a row's sequences need not stay together.
        return StepExamples([Example([each]) for each in sequences], metrics)

    def normalizer(self, examples: Sequence[Example]) -> int:
        return labelled_tokens(examples)

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        values, student = batch.token_values, batch.candidate_log_probs
        teacher, teacher_rest, is_known = values["teacher"], values["teacher_rest"], values["is_known"]
        left = 1 - (xp.exp(student) * is_known).sum(1)
        student_rest = xp.log(xp.maximum(left, xp.zeros_like(left) + _SMALLEST_REST))

        def kl(p: Array, p_rest: Array, q: Array, q_rest: Array) -> Array:
            return (xp.exp(p) * (p - q) * is_known).sum(1) + xp.exp(p_rest) * (p_rest - q_rest)

        # On its own text the student minimizes the reverse KL divergence, and on the data's the forward one.
        if self.on_policy:
            divergences = kl(student, student_rest, teacher, teacher_rest)
        else:
            divergences = kl(teacher, teacher_rest, student, student_rest)
        return (batch.sum_by_sequence(divergences) - self.sft_weight * batch.sequence_log_probs).sum()

    def compute_metrics(self, batch: LossBatch) -> Metrics:
        """Return the cross-entropy on the data's tokens, as SFT would report it."""
        is_plain = not self.on_policy and self.temperature == 1
        return {"token_loss": float(-batch.sequence_log_probs.sum() / batch.lengths.sum())} if is_plain else {}

    @property
    def _sampling(self) -> Sampling:
        return Sampling(self.max_new_tokens or MAX_NEW_TOKENS, self.temperature)


def with_teacher(sequence: TokenSequence, found: Predictions, vocabulary: int) -> TokenSequence:
    """Attach a teacher's top-k predictions to a sequence. `vocabulary` is the size of the student's output layer."""
    # The teacher's output layer may have more padding rows. Such tokens count towards the remainder's bucket.
    is_known = (found.top_ids < vocabulary) & np.isfinite(found.top_log_probs)
    left = 1 - np.exp(found.top_log_probs, dtype=np.float64).sum(1, where=is_known)
    values = {
        CANDIDATES: np.where(is_known, found.top_ids, 0),
        "is_known": is_known.astype(np.float32),
        "teacher": np.where(is_known, found.top_log_probs, np.float32(0)),
        "teacher_rest": np.log(np.maximum(left, _SMALLEST_REST)).astype(np.float32),
    }
    return replace(sequence, values=values)
