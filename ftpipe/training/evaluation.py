"""Held-out loss and sample answers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ftpipe.data.questions import last_answer_in
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.backend import EvalResult
from ftpipe.training.batching.plan import StepPlan
from ftpipe.training.objective import Example, ExampleSet, LossBatch, Metrics, Objective, SequenceLogProbs
from ftpipe.training.oom_retry import OomRetry

OnRows = Callable[[float], None]
_ROWS_AT_ONCE = 64
_MAX_SHOWN_TOKENS = 512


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
        prompt, answer = last_answer_in(sequence.ids, sequence.loss_mask)
        prompts.append(prompt)
        references.append(answer)
        longest = max(longest, len(answer), *(each.labelled_tokens for each in rivals))
    return prompts, references, min(fair_limit(longest), _MAX_SHOWN_TOKENS)


def fair_limit(longest: int) -> int:
    """Return how long an answer may be, given the data's longest. No answer of the data's length is cut off."""
    return max(min(longest * 3 // 2 + 8, _MAX_SHOWN_TOKENS), longest * 9 // 8)
