"""Checks a dataset's rows once, for duplicates and for faulty labels, and keeps the findings in the cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from ftpipe.data.row_checks import DataCheck, RowChecker
from ftpipe.data.rows.records import RowFilter
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.sources.indexed_table import Table, TableFeed
from ftpipe.data.sources.streams import PlacedRow, StreamFeed, source_rows
from ftpipe.pipeline.digests import digest_of
from ftpipe.runs.context import DataRequest

VERSION = 1
# A run checks no more than this. These rows decide the labels' usual spellings, and so are part of its tokens.
_MOST_ROWS, _MOST_BYTES = 20_000, 8 << 20
_MOST_STREAMED_ROWS = 500
# A sample is this many stretches of neighbouring rows, since duplicates lie together and sorted labels far apart.
_STRETCHES = 100


@dataclass(frozen=True)
class Checked:
    findings: DataCheck
    # Each label's usual spelling by its `label_key`. Empty where the answers are not labels.
    spellings: dict[str, str]


def check_sample(request: DataRequest, table: Table | None) -> Checked:
    """Check all of a small dataset, and a fixed sample of a large one. `table` is None for a stream."""
    if table is None:
        return check_feed(request, None, head_of_streams(request, _MOST_STREAMED_ROWS))
    most = min(_MOST_ROWS, math.ceil(_MOST_BYTES / max(table.bytes_per_row(), 1)))
    if len(table) <= most:
        return check_feed(request, table, TableFeed(table, len(table)))
    length = math.ceil(most / _STRETCHES)
    starts = np.linspace(0, len(table) - length, most // length).astype(np.int64)
    rows = np.unique(starts[:, None] + np.arange(length))
    return check_feed(request, table, TableFeed(table, len(rows), lambda start, stop: rows[start:stop]))


def check_feed(request: DataRequest, table: Table | None, feed: Feed) -> Checked:
    """Check every row of `feed`, unless that is cached."""

    def check() -> dict[str, Any]:
        with request.reporter.progress("checking the rows"):
            checker = RowChecker(feed, RowFilter(request.data.filter))
        return {"checked_rows": checker.checked_rows, **checker.findings(), "spellings by key": checker.spellings}

    # The findings name files, so moved files are checked again.
    files = digest_of([source.files for source in request.sources])
    rows = feed.key if isinstance(feed, StreamFeed) else feed.length
    question = ["data check", VERSION, request.fingerprints, files, request.spec("prepare"), request.data.filter, rows]
    found = dict(request.data_store.memoize(question, check))
    spellings = found.pop("spellings by key")
    found |= {"total_rows": len(table) if table else None, "is_merged": bool(table) and request.data.merge_labels}
    return Checked(cast(DataCheck, found), spellings)


def head_of_streams(request: DataRequest, limit: int) -> Feed:
    """Return the first `limit` rows of each streamed dataset, which may be endless."""

    def rows() -> Iterator[PlacedRow]:
        return chain.from_iterable(islice(source_rows(source), limit) for source in request.sources)

    key = digest_of(["head", request.fingerprints, request.spec("prepare"), limit])[:32]
    return StreamFeed(rows, request.data_store.root / "streams" / key, request.sources)
