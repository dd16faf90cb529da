"""Held-out loss and sample answers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.backend import Backend, EvalResult, OutOfMemory
from ftpipe.training.batching.plan import StepPlan
from ftpipe.training.objective import Example, ExampleSet, LossBatch, Metrics, Objective, SequenceLogProbs
from ftpipe.training.oom_retry import OomRetry

OnRows = Callable[[float], None]
_ROWS_AT_ONCE = 64
_PROMPTS_AT_ONCE = 16
_MAX_ANSWER_TOKENS = 512


def held_out_metrics(oom_retry: OomRetry, data: ExampleSet, on_rows: OnRows) -> Metrics:
    """Return the loss, and whatever else the objective measures. `on_rows` is told how many rows are done."""
    everything = range(len(data))
    if data.objective.is_sequence_level:
        return metrics_from(data, sequence_log_probs(oom_retry, data, everything, on_rows))
    blocks = [(result.loss_sum, plan.normalizer) for plan, result in _evaluated(oom_retry, data, everything, on_rows)]
    return {"loss": sum(loss for loss, _ in blocks) / sum(normalizer for _, normalizer in blocks)}


def sequence_log_probs(oom_retry: OomRetry, data: ExampleSet, which: range, on_rows: OnRows) -> list[list[float]]:
    """Return, for each of these rows, the log-probability of each of its sequences."""
    blocks = (result.log_probs for _, result in _evaluated(oom_retry, data, which, on_rows))
    return [block[position] for block in blocks for position in sorted(block)]


def metrics_from(data: ExampleSet, log_probs: Iterable[Sequence[float]]) -> Metrics:
    """Compute a sequence-level objective's loss and metrics from every row's log-probabilities."""
    objective, examples = data.objective, data.take(range(len(data)))
    batch = _batch(examples, log_probs)
    loss = float(objective.compute_loss(np, batch)) / objective.normalizer(examples)
    return {"loss": loss, **objective.metrics(batch)}


def step_metrics(objective: Objective, examples: list[Example], log_probs: SequenceLogProbs) -> dict[str, float | None]:
    """Return what a step logs beside its loss."""
    if not objective.step_metrics:
        return {}
    with np.errstate(all="ignore"):
        metrics = objective.metrics(_batch(examples, map(log_probs.__getitem__, range(len(examples)))))
    logged = {each.name: metrics[each.name] for each in objective.step_metrics}
    return {name: value if math.isfinite(value) else None for name, value in logged.items()}


def _batch(examples: list[Example], log_probs: Iterable[Sequence[float]]) -> LossBatch:
    rows = [row[: len(example.sequences)] for example, row in zip(examples, log_probs, strict=True)]
    return LossBatch.of(examples, np.concatenate(rows, dtype=np.float64))


def _evaluated(
    oom_retry: OomRetry, data: ExampleSet, which: range, on_rows: OnRows
) -> Iterator[tuple[StepPlan, EvalResult]]:
    at_once = _ROWS_AT_ONCE * oom_retry.backend.execution.ranks
    for first in range(0, len(which), at_once):
        block = which[first : first + at_once]

        def compute(plan: StepPlan, block: range = block) -> EvalResult:
            return oom_retry.backend.evaluate(plan, lambda share: on_rows(block.start + share * len(block)))

        plan, result = oom_retry.run(data.take(block), data.objective, compute)
        if not math.isfinite(result.loss_sum):
            raise FtpipeError(f"The held-out loss is {result.loss_sum}. Lower train.lr, or try device.precision=fp32.")
        yield plan, result


def sample_prompts(data: ExampleSet, how_many: int) -> tuple[list[list[int]], list[list[int]], int]:
    """Return the first rows' prompts, their answers, and a fair limit on the length of a new answer.

    A prompt is all that precedes the last answer. For raw text it is the opening.
    """
    prompts, references, longest = [], [], 0
    for row in map(data.rows.row, range(min(how_many, len(data)))):
        # Named sequences are rival answers, the best first. The model may well answer at another's length.
        rivals = row if data.objective.sequence_names else []
        sequence = row[0 if rivals else -1]
        end = int(np.flatnonzero(sequence.loss_mask)[-1]) + 1
        before = np.flatnonzero(~sequence.loss_mask[:end])
        start = int(before[-1]) + 1 if len(before) else max(min(len(sequence) // 2, 32), 1)
        prompts.append(sequence.ids[:start].tolist())
        references.append(sequence.ids[start:end].tolist())
        longest = max(longest, end - start, *(each.labelled_tokens for each in rivals))
    return prompts, references, min(longest * 3 // 2 + 8, _MAX_ANSWER_TOKENS)


def sample_answers(
    backend: Backend, prompts: list[list[int]], limit: int, on_done: Callable[[float], None]
) -> list[list[int]]:
    """Generate greedy answers, in batches of similar length, which shrink if memory runs out."""
    waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    answers: dict[int, list[int]] = {}
    at_once = _PROMPTS_AT_ONCE
    while batch := waiting[len(answers) :][:at_once]:
        try:
            answers.update(zip(batch, backend.generate([prompts[number] for number in batch], limit), strict=True))
        except OutOfMemory:
            if len(batch) == 1:
                raise FtpipeError(
                    f"Out of memory while answering a prompt of {len(prompts[batch[0]]):,} tokens."
                ) from None
            at_once = len(batch) // 2
        on_done(len(answers))
    return [answers[number] for number in range(len(prompts))]
