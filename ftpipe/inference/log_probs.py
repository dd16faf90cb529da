"""Pairs' scores, cached in blocks. The starting policy's are DPO's reference, so no second model is ever loaded."""

from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.inference.session import Session
from ftpipe.objectives.dpo import PairRows, Scores
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.store import Entry, Work
from ftpipe.training.batches import TokenRows
from ftpipe.training.evaluation import scores_of

_SCORES = "scores.npy"
# An interruption loses one block. They grow, so that a large data set makes few entries.
_FEWEST_PAIRS, _GROWTH = 256, 0.25


def with_objective(session: Session, rows: TokenRows, rows_key: str) -> TokenRows:
    """The rows as the objective takes them. Call this before the session's model has been trained or restored."""
    objective = session.context.config.objective
    if not objective.has_pairs:
        return rows
    return PairRows(
        rows, objective, cached_log_probs(session, None, rows, rows_key)[1] if objective.needs_reference else None
    )


def cached_log_probs(session: Session, checkpoint: Path | None, rows: TokenRows, rows_key: str) -> tuple[Entry, Scores]:
    """With the last block's entry. `rows_key` need not tell their number: a longer run scores only further pairs."""
    blocks: list[Scores] = []
    while (done := sum(map(len, blocks))) < len(rows):
        entry = _block(session, checkpoint, rows, rows_key, done)
        blocks.append(np.load(entry.folder / _SCORES))
    return entry, np.concatenate(blocks)[: len(rows)]


def _block(session: Session, checkpoint: Path | None, rows: TokenRows, rows_key: str, start: int) -> Entry:
    context, store = session.context, session.context.store

    def task(stop: int) -> Task:
        return session.task("score", checkpoint, {}, {"rows": rows_key, "pairs": [start, stop]})

    def build(work: Work) -> dict[str, Any]:
        session.backend_at(checkpoint)
        pairs = PairRows(rows, context.config.objective)
        with context.reporter.progress("scoring pair", len(rows), start) as bar:
            np.save(work.folder / _SCORES, scores_of(session.oom_retry, pairs, range(start, stop), bar.update))
        return {}

    # The first run to get here decides where the block ends, and later ones follow.
    stop = store.memoize(
        ["the end of a block of scores", task(start).key],
        lambda: {"stop": min(start + max(_FEWEST_PAIRS, int(start * _GROWTH)), len(rows))},
        lambda known: known["stop"] <= len(rows) or store.peek(task(known["stop"]))[0] == "cached",
    )["stop"]
    return store.get_or_build(task(stop), build)
