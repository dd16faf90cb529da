"""Runs examples through a backend without training: held-out metrics, log-probabilities and predictions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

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
    LossForm,
    Objective,
    SequenceLogProbs,
    need_of,
    sampling_limit,
)
from ftpipe.training.objective_metrics import ByRow, Metrics, reward_metrics
from ftpipe.training.objective_needs import Policy, Predictions, Rewards
from ftpipe.training.step_plan import OnProgress, StepPlan

Result = TypeVar("Result")
OnRows = Callable[[float], None]
_ROWS_AT_ONCE = 64
_LOSS_GROUPS = 16
_MAX_SHOWN_TOKENS = 512


class Measured(NamedTuple):
    """An objective's metrics on some rows, and row by row those by which two models are compared."""

    metrics: Metrics
    by_row: ByRow


def held_out_metrics(oom_retry: OomRetry, data: ExampleSet, policy: Policy, on_rows: OnRows) -> Measured:
    """Return the objective's loss and metrics on held-out rows. `on_rows` is called with the count of finished rows."""
    objective, rows = data.objective, data.take(range(len(data)))
    if need_of(objective, Rewards):
        return _greedy_rewards(rows, policy, sampling_limit(objective))
    step = objective.examples(rows, policy)
    if objective.loss_form == LossForm.ROW_SUMS:
        log_probs = sequence_log_probs(oom_retry, step.examples, on_rows)
        losses = _row_losses(objective, step.examples, log_probs)
    elif objective.loss_form == LossForm.CROSS_ENTROPY:
        log_probs = _log_probs_apart(oom_retry, step.examples, on_rows)
        losses = [-sum(row) for row in log_probs]
    else:
        losses, log_probs = _group_losses(oom_retry, step.examples, objective, on_rows)
    metrics, by_row = _measured(objective, step.examples, log_probs, losses)
    return Measured(metrics | step.metrics, by_row)


def _log_probs_apart(oom_retry: OomRetry, examples: list[Example], on_rows: OnRows) -> list[list[float]]:
    """Like `sequence_log_probs`, but a row's sequences need not fit into one micro-batch."""
    apart = [Example([each]) for example in examples for each in example.sequences if each.labelled_tokens]
    found = iter(sequence_log_probs(oom_retry, apart, lambda done: on_rows(done * len(examples) / len(apart))))
    return [[next(found)[0] if each.labelled_tokens else 0.0 for each in example.sequences] for example in examples]


def _group_losses(
    oom_retry: OomRetry, examples: list[Example], objective: Objective, on_rows: OnRows
) -> tuple[list[float], list[list[float]]]:
    """Return the summed losses of a few groups of examples, and each example's log-probabilities."""
    # A backend returns one sum for a loss that reads single tokens, and a pass for each row would be slow.
    groups = min(len(examples), _LOSS_GROUPS)
    losses, log_probs = [], []
    for start, stop in pairwise(len(examples) * at // groups for at in range(groups + 1)):
        report = partial(lambda start, done: on_rows(start + done), start)
        results = list(_evaluated(oom_retry, examples[start:stop], objective, report))
        losses.append(sum(result.loss_sum for result in results))
        log_probs += _in_order(results)
    return losses, log_probs


def _row_losses(objective: Objective, examples: list[Example], log_probs: Sequence[Sequence[float]]) -> list[float]:
    rows = zip(examples, log_probs, strict=True)
    return [float(objective.compute_loss(np, _batch([example], [row]))) for example, row in rows]


def _measured(
    objective: Objective, examples: list[Example], log_probs: Sequence[Sequence[float]], losses: list[float]
) -> Measured:
    """Compute the metrics from the summed losses of the rows, or of groups of them."""
    normalizer = objective.normalizer(examples)
    metrics = {"loss": sum(losses) / normalizer}
    by_row: ByRow = {"loss": [each * len(losses) / normalizer for each in losses]}
    if objective.metrics.logged or objective.loss_form == LossForm.ROW_SUMS:
        metrics |= objective.compute_metrics(_batch(examples, log_probs))
    if name := objective.metrics.accuracy:
        rows = zip(examples, log_probs, strict=True)
        by_row[name] = [objective.compute_metrics(_batch([example], [row]))[name] for example, row in rows]
    return Measured(metrics, by_row)


def _greedy_rewards(rows: list[Example], policy: Policy, max_new_tokens: int) -> Measured:
    """Return the rewards of greedy answers to the rows' prompts."""
    prompts = [row.sequences[0] for row in rows]
    graded = policy.grade(prompts, policy.sample(prompts, Sampling(max_new_tokens)))
    metrics = reward_metrics(graded)
    if metrics["reward"] is None:
        raise InputError(
            "No reward applies to any held-out row: each returned None, or found nothing in the rows' answers to "
            "compare with. Check objective.rewards against the data."
        )
    known = {name: value for name, value in metrics.items() if value is not None}
    return Measured(known, {"reward": [each.total for each in graded]})


def sequence_log_probs(oom_retry: OomRetry, rows: list[Example], on_rows: OnRows) -> list[list[float]]:
    """Return the summed log-probability of each sequence's target tokens, as a list for each row."""
    return _in_order(_evaluated(oom_retry, rows, LogLikelihood(), on_rows))


def metrics_from(data: ExampleSet, log_probs: Iterable[Sequence[float]]) -> Measured:
    """Compute the loss and metrics from per-sequence log-probabilities alone, without running the model."""
    # This is right only for an objective whose loss form is `ROW_SUMS`.
    objective, examples, rows = data.objective, data.take(range(len(data))), list(log_probs)
    return _measured(objective, examples, rows, _row_losses(objective, examples, rows))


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
