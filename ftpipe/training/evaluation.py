"""Held-out loss and sample answers."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ftpipe.objectives.dpo import REWARD_FIGURES, Pair, PairRows, Scores, figures_of, in_order
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.backend import Backend, OnPass, OutOfMemory
from ftpipe.training.batches import Row, TokenRows
from ftpipe.training.batching.plan import StepPlan
from ftpipe.training.oom_retry import OomRetry

_ROWS_AT_ONCE = 64
_PROMPTS_AT_ONCE = 16
_MAX_ANSWER_TOKENS = 512


def held_out_figures(oom_retry: OomRetry, rows: TokenRows, on_rows: Callable[[float], None]) -> dict[str, float]:
    """The loss, and whatever else the objective measures. `on_rows` is told how many rows are done."""
    everything = range(len(rows))
    if isinstance(rows, PairRows):
        return figures_of(list(map(rows.row, everything)), scores_of(oom_retry, rows, everything, on_rows))
    losses, terms = zip(
        *((loss, plan.terms) for _, plan, loss in _evaluated(oom_retry, rows, everything, on_rows)), strict=True
    )
    return {"loss": sum(losses) / sum(terms)}


def scores_of(oom_retry: OomRetry, rows: PairRows, which: range, on_rows: Callable[[float], None]) -> Scores:
    blocks = _evaluated(oom_retry, rows, which, on_rows)
    return np.concatenate([in_order(block, oom_retry.backend.pair_scores()) for block, _, _ in blocks])


def step_figures(backend: Backend, rows: list[Row]) -> dict[str, float | None]:
    """What the objective measures beside the loss, on the rows whose gradients were just computed."""
    pairs = [row for row in rows if isinstance(row, Pair)]
    if not pairs:
        return {}
    with np.errstate(all="ignore"):
        figures = figures_of(pairs, in_order([pair.number for pair in pairs], backend.pair_scores()))
    return {name: figures[name] if math.isfinite(figures[name]) else None for name in REWARD_FIGURES}


def _evaluated(
    oom_retry: OomRetry, rows: TokenRows, which: range, on_rows: Callable[[float], None]
) -> Iterator[tuple[range, StepPlan, float]]:
    """Each block of rows with its summed loss."""
    at_once = _ROWS_AT_ONCE * oom_retry.backend.execution.ranks
    for first in range(0, len(which), at_once):
        block = which[first : first + at_once]

        def compute(plan: StepPlan, block: range = block) -> float:
            on_pass = reporting_share(plan.computed_tokens, lambda share: on_rows(block.start + share * len(block)))
            return oom_retry.backend.evaluate(plan, on_pass)

        plan, loss = oom_retry.run([rows.row(index) for index in block], compute)
        if not math.isfinite(loss):
            raise FtpipeError(f"The held-out loss is {loss}. Lower train.lr, or try device.precision=fp32.")
        yield block, plan, loss


def reporting_share(total_tokens: int, report: Callable[[float], None]) -> OnPass:
    done = 0

    def on_pass(tokens: int) -> None:
        nonlocal done
        done += tokens
        report(done / total_tokens)

    return on_pass


def sample_prompts(rows: TokenRows, how_many: int) -> tuple[list[list[int]], list[list[int]], int]:
    """The first rows up to their last answer (raw text: its opening), those answers, and a fair limit for new ones."""
    prompts, references, longest = [], [], 0
    for index in range(min(how_many, len(rows))):
        row = rows.row(index)
        ids, labelled = row[0 if isinstance(row, Pair) else -1]
        end = int(np.flatnonzero(labelled)[-1]) + 1
        before = np.flatnonzero(~labelled[:end])
        start = int(before[-1]) + 1 if len(before) else max(min(len(ids) // 2, 32), 1)
        prompts.append(ids[:start].tolist())
        references.append(ids[start:end].tolist())
        # A model may well answer as the rejected side does.
        longest = max(longest, end - start, *(row.lengths if isinstance(row, Pair) else ()))
    return prompts, references, min(longest * 3 // 2 + 8, _MAX_ANSWER_TOKENS)


def sample_answers(
    backend: Backend, prompts: list[list[int]], limit: int, on_done: Callable[[float], None]
) -> list[list[int]]:
    """Greedy, in batches of similar length, which shrink if memory runs out."""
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
