"""Counting the training data's good and bad rows, in a way that does not depend on how many of them a run reaches."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ftpipe.data.eval_questions import rows_of
from ftpipe.data.rows.records import RowError, RowFilter, parse_record
from ftpipe.data.rows.row_types import Rated
from ftpipe.data.sources.data_paths import Feed, RawRow
from ftpipe.runs.context import Context
from ftpipe.stages.bound import Bounded, order_key
from ftpipe.training.objective import Objective

_MOST_COUNTED, _IN_A_BLOCK = 10_000, 20


def objective_on(context: Context, bounded: Bounded) -> Objective:
    """Return the run's objective, with what it needs to know of the whole training data."""
    request = context.data

    def count() -> dict[str, int]:
        found, keep = Counter[bool](), RowFilter(request.data.filter)
        for row in _sample_of(bounded.train):
            with suppress(RowError):
                record = parse_record(row.payload)
                if keep.keeps(record) and isinstance(read := row.shape.read(record), Rated):
                    found[read.is_good] += 1
        return {"good": found[True], "bad": found[False]}

    def ratings() -> tuple[int, int]:
        counted = request.data_store.memoize(["ratings", order_key(request), request.data.filter], count)
        return counted["good"], counted["bad"]

    return context.config.objective.build().for_training_on(ratings)


def _sample_of(feed: Feed) -> Iterator[RawRow]:
    """Yield all the rows, or blocks that are spread evenly over them, since they may be sorted by rating."""
    if feed.length is None or feed.length <= _MOST_COUNTED:
        yield from rows_of(feed, _MOST_COUNTED)
        return
    for first in range(0, _MOST_COUNTED, _IN_A_BLOCK):
        start = first * feed.length // _MOST_COUNTED
        yield from feed.read(start, start + _IN_A_BLOCK)
