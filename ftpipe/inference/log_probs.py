"""Sequence log-probabilities, cached in blocks. The base's are the reference, so no second model is ever loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.inference.session import Session
from ftpipe.inference.teacher import with_cached_teacher
from ftpipe.pipeline.store import Entry, Task, Work
from ftpipe.training.batches import TokenRows
from ftpipe.training.evaluation import sequence_log_probs
from ftpipe.training.needs import ReferenceLogProbs, Teacher
from ftpipe.training.objective import (
    Example,
    ExampleSet,
    need_of,
)

# A line for each row, with a column for each of its sequences.
Table = NDArray[np.float32]
_FILE = "scores.npy"
# An interruption loses one block. They grow, so that a large data set makes few entries.
_FEWEST_ROWS, _GROWTH = 256, 0.25


def example_set(session: Session, rows: TokenRows, rows_key: str) -> ExampleSet:
    """Pair the rows with the run's objective, and with what it needs of a reference or a teacher."""
    context, objective = session.context, session.context.config.objective.build()
    own = objective.rows(rows, min(context.max_length, context.model.context_length or context.max_length))
    # What an objective adds to a row may come from the next one, so a row that is alone is no start of a longer run.
    rows, rows_key = own, f"{rows_key} alone" if own is not rows and len(rows) == 1 else rows_key
    if (teacher := need_of(objective, Teacher)) and not teacher.is_online:
        rows = with_cached_teacher(session, rows)
    reference = cached_log_probs(session, None, rows, rows_key)[1] if need_of(objective, ReferenceLogProbs) else None
    return ExampleSet(rows, objective, reference)


def cached_log_probs(session: Session, checkpoint: Path | None, rows: TokenRows, rows_key: str) -> tuple[Entry, Table]:
    """Return the last block's entry, and all log-probabilities. A longer run computes only the further rows'."""
    lines: list[Table] = []
    while len(lines) < len(rows):
        entry = _block(session, checkpoint, rows, rows_key, len(lines))
        lines.extend(np.load(entry.folder / _FILE))
    return entry, _table(lines[: len(rows)])


def _block(session: Session, checkpoint: Path | None, rows: TokenRows, rows_key: str, start: int) -> Entry:
    context, store = session.context, session.context.store

    def task(stop: int) -> Task:
        # The names are part of released keys.
        return session.task("score", checkpoint, {}, {"rows": rows_key, "pairs": [start, stop]})

    def build(work: Work) -> dict[str, Any]:
        session.backend_at(checkpoint)
        examples = [Example(rows.row(at)) for at in range(start, stop)]
        with context.reporter.progress("scoring row", len(rows), start) as bar:
            lines = sequence_log_probs(session.oom_retry, examples, lambda done: bar.update(start + done))
        np.save(work.folder / _FILE, _table(lines))
        return {}

    # The first run to get here decides where the block ends, and later ones follow.
    stop = store.memoize(
        ["the end of a block of scores", task(start).key],
        lambda: {"stop": min(start + max(_FEWEST_ROWS, int(start * _GROWTH)), len(rows))},
        lambda known: known["stop"] <= len(rows) or store.peek(task(known["stop"]))[0] == "cached",
    )["stop"]
    return store.get_or_build(task(stop), build)


def _table(lines: Sequence[Any]) -> Table:
    table = np.zeros((len(lines), max(map(len, lines))), np.float32)
    for row, line in zip(table, lines, strict=True):
        row[: len(line)] = line
    return table
