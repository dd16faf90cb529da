"""Runs examples through a backend without training: held-out metrics, log-probabilities and predictions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ftpipe.data.rows.row_types import PAIR, PROMPT
from ftpipe.data.sequences import Prompt, Row, TokenSequence
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.training.backend import EvalResult, OomRetry
from ftpipe.training.generation_options import Sampling
from ftpipe.training.objective import (
    Example,
    ExampleSet,
    LogLikelihood,
    LossBatch,
    Objective,
    SequenceLogProbs,
    need_of,
    sampling_limit,
)
from ftpipe.training.objective_metrics import Metrics, reward_metrics
from ftpipe.training.objective_needs import Policy, Predictions, Rewards
from ftpipe.training.step_plan import OnProgress, StepPlan

Result = TypeVar("Result")
OnRows = Callable[[float], None]
_ROWS_AT_ONCE = 64
_MAX_SHOWN_TOKENS = 512


def held_out_metrics(oom_retry: OomRetry, data: ExampleSet, policy: Policy, on_rows: OnRows) -> Metrics:
    """Return the objective's loss and metrics on held-out rows. `on_rows` is called with the count of finished rows."""
    objective, rows = data.objective, data.take(range(len(data)))
    if need_of(objective, Rewards):
        return _greedy_rewards(rows, policy, sampling_limit(objective))
    step = objective.examples(rows, policy)
    results = list(_evaluated(oom_retry, step.examples, objective, on_rows))
    loss = sum(result.loss_sum for result in results) / objective.normalizer(step.examples)
    measured = objective.compute_metrics(_batch(step.examples, _in_order(results))) if objective.metrics.logged else {}
    return {"loss": loss, **step.metrics, **measured}


def _greedy_rewards(rows: list[Example], policy: Policy, max_new_tokens: int) -> Metrics:
    """Return the mean rewards of greedy answers to the rows' prompts."""
    prompts = [row.sequences[0] for row in rows]
    metrics = reward_metrics(policy.grade(prompts, policy.sample(prompts, Sampling(max_new_tokens))))
    if metrics["reward"] is None:
        raise InputError(
            "No reward applies to any held-out row: each returned None, or found nothing in the rows' answers to "
            "compare with. Check objective.rewards against the data."
        )
    return {name: value for name, value in metrics.items() if value is not None}


def sequence_log_probs(oom_retry: OomRetry, rows: list[Example], on_rows: OnRows) -> list[list[float]]:
    """Return the summed log-probability of each sequence's target tokens, as a list for each row."""
    return _in_order(_evaluated(oom_retry, rows, LogLikelihood(), on_rows))


def metrics_from(data: ExampleSet, log_probs: Iterable[Sequence[float]]) -> Metrics:
    """Compute the loss and metrics from per-sequence log-probabilities alone, without running the model."""
    # This is right only for an objective whose loss form is `ROW_SUMS`.
    objective, examples = data.objective, data.take(range(len(data)))
    batch = _batch(examples, log_probs)
    loss = float(objective.compute_loss(np, batch)) / objective.normalizer(examples)
    return {"loss": loss, **objective.compute_metrics(batch)}


def step_metrics(objective: Objective, examples: list[Example], log_probs: SequenceLogProbs) -> dict[str, float | None]:
    """Return the objective's metrics for a step's line in metrics.jsonl. Non-finite values become None."""
    if not (objective.metrics.logged and examples):
        return {}
    with np.errstate(all="ignore"):
        metrics = objective.compute_metrics(_batch(examples, [log_probs[at] for at in range(len(examples))]))
    logged = {each.name: metrics[each.name] for each in objective.metrics.logged if each.name in metrics}
    return {name: value if math.isfinite(value) else None for name, value in logged.items()}


def _batch(examples: list[Example], log_probs: Iterable[Sequence[float]]) -> LossBatch:
    rows = [row[: len(example.sequences)] for example, row in zip(examples, log_probs, strict=True)]
    return LossBatch.of(examples, np.concatenate(rows, dtype=np.float64))


def _in_order(results: Iterable[EvalResult]) -> list[list[float]]:
    return [result.log_probs[position] for result in results for position in sorted(result.log_probs)]


def _evaluated(
    oom_retry: OomRetry, examples: list[Example], objective: Objective, on_rows: OnRows
) -> Iterator[EvalResult]:
    for result in _in_blocks(oom_retry, examples, objective, oom_retry.backend.evaluate, on_rows):
        if not math.isfinite(result.loss_sum):
            raise FtpipeError(f"The held-out loss is {result.loss_sum}. Lower train.lr, or try device.precision=fp32.")
        yield result


def token_predictions(
    oom_retry: OomRetry,
    sequences: Sequence[TokenSequence],
    temperature: float,
    on_rows: OnRows,
    *,
    top_k: int = 0,
    of_reference: bool = False,
) -> list[Predictions]:
    """Return the log-probability of each target token, and the `top_k` likeliest tokens at its position."""

    def compute(plan: StepPlan, on_progress: OnProgress) -> dict[int, Predictions]:
        return oom_retry.backend.predictions(plan, top_k, of_reference, on_progress)

    examples = [Example([replace(each, values={}, details={})]) for each in sequences]
    blocks = _in_blocks(oom_retry, examples, LogLikelihood(temperature), compute, on_rows)
    found = [block[position] for block in blocks for position in sorted(block)]
    if any(np.isnan(each.log_probs).any() for each in found):
        raise FtpipeError("The model's log-probabilities are not finite. Try device.precision=fp32.")
    return found


def _in_blocks(
    oom_retry: OomRetry,
    examples: list[Example],
    objective: Objective,
    compute: Callable[[StepPlan, OnProgress], Result],
    on_rows: OnRows,
) -> Iterator[Result]:
    at_once = _ROWS_AT_ONCE * oom_retry.backend.execution.ranks
    for first in range(0, len(examples), at_once):
        block = examples[first : first + at_once]

        def run(plan: StepPlan, first: int = first, size: int = len(block)) -> Result:
            return compute(plan, lambda share: on_rows(first + share * size))

        yield oom_retry.run(block, objective, run)[1]


def sample_prompts(rows: list[Row], objective: Objective) -> tuple[list[Prompt], int]:
    """Return each row's prompt, and a `max_new_tokens` based on the length of the rows' reference answers."""
    if objective.row_kind == PROMPT:
        return [row[0].as_prompt() for row in rows], sampling_limit(objective)
    prompts, longest = [], 0
    for row in rows:
        # A pair's first answer is the chosen one. The model may well answer at the other's length.
        pair = row if objective.row_kind == PAIR else []
        prompt, answer = row[0 if pair else -1].split_last_answer()
        prompts.append(prompt)
        longest = max(longest, len(answer), *(each.labelled_tokens for each in pair))
    return prompts, min(fair_limit(longest), _MAX_SHOWN_TOKENS)


def fair_limit(longest: int) -> int:
    """Return a token limit for generated answers, with some room above the data's `longest` answer."""
    return max(min(longest * 3 // 2 + 8, _MAX_SHOWN_TOKENS), longest * 9 // 8)
