"""Successive halving: every trial trains a part of its steps, and only the best go on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ftpipe.commands.trial import Result
from ftpipe.pipeline.reporting import Reporter, count
from ftpipe.reports.page import write_report
from ftpipe.runs.run import Run

# Runs the trials with these numbers, up to a share of their steps or, for None, to their end.
Launch = Callable[[Sequence[int], float | None], list[Result]]


def rounds(trials: int, factor: int) -> list[int]:
    """Return how many trials take part in each round. The last has one, and runs it to its end."""
    return [trials, *(rounds(math.ceil(trials / factor), factor) if trials > 1 else [])]


def halve(trials: int, factor: int, launch: Launch, reporter: Reporter) -> list[Result]:
    sizes, running = rounds(trials, factor), list(range(trials))
    results: dict[int, Result] = {}
    for at, kept in enumerate(sizes[1:], 1):
        parts = factor ** (len(sizes) - at)
        reporter.info(f"\nRound {at} of {len(sizes)}: {count(len(running), 'trial')} to 1/{parts} of the steps.")
        results |= zip(running, launch(running, 1 / parts), strict=True)
        alive = [number for number in running if not results[number].status]
        # One that had trained past this round before has no figure here, and goes on without taking a place.
        ranked = sorted((number for number in alive if results[number].paused), key=lambda n: results[n].standing)
        going_on = [*dict.fromkeys(results[number].path for number in ranked)][:kept]
        losers = {number for number in ranked if results[number].path not in going_on}
        results |= {number: _pruned(results[number]) for number in losers}
        running = [number for number in alive if number not in losers]
        if not running:
            break
    else:
        reporter.info(f"\nRound {len(sizes)} of {len(sizes)}: {count(len(running), 'trial')} to the end.")
        results |= zip(running, launch(running, None), strict=True)
    return [results[number] for number in range(trials)]


def _pruned(result: Result) -> Result:
    run = Run(Path(result.path or ""))
    run.mark_pruned()
    write_report(run.path)
    return replace(result, record={**run.record, "path": result.path})
