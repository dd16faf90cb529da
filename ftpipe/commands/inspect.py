"""Inspect: every row as the model would see it, in file order. It stores no tokens and loads no weights."""

import hashlib
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from ftpipe.data.rows.counts import Flag, count_flags
from ftpipe.data.sequences import Row
from ftpipe.data.sources.source import Feed
from ftpipe.data.sources.streams import PlacedRow, StreamFeed, source_rows
from ftpipe.data.sources.table import TableFeed
from ftpipe.data.tokens.row_reports import check_new_leftovers
from ftpipe.data.tokens.shard_writer import broken_row, encode_range, problem_at
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.reporting import Progress
from ftpipe.runs.context import DataRequest
from ftpipe.stages.bound import bound, order_key
from ftpipe.stages.prepare import prepare
from ftpipe.stages.tokenize import load_encoder
from ftpipe.training.objective import sequence_names

_SAMPLES, _EXAMPLES, _MOST_NEW_LEFTOVERS = 3, 5, 1000


class SourceRow(NamedTuple):
    # From 1, in file order.
    number: int
    flags: Flag
    # Empty for a dropped row.
    sequences: Row
    details: Mapping[str, Any]


@dataclass
class Survey:
    samples: list[SourceRow] = field(default_factory=list)
    # How many sequences have each length.
    lengths: Counter[int] = field(default_factory=Counter)
    labelled: int = 0
    # How many rows have images, are rated good or bad, or are prompts with a reference or without.
    kinds: Counter[str] = field(default_factory=Counter)
    counts: dict[str, Any] = field(default_factory=dict)
    # The first few row numbers, under the names of the counts.
    examples: dict[str, list[int]] = field(default_factory=dict)


class Inspection:
    def __init__(self, request: DataRequest) -> None:
        self._request, self.sequence_names = request, sequence_names(request.objective.build())
        self.prepared = prepare(request)
        self.bounded = bound(request, self.prepared)
        self.encoder, _ = load_encoder(request, self.prepared)
        table = self.prepared.table
        self.feed = self._head_of_streams() if table is None else TableFeed(table, len(table))

    def rows(self) -> Iterator[SourceRow]:
        return self._rows_of(self.feed)

    def survey(self, progress: Progress) -> Survey:
        survey = Survey()
        all_flags, digests = array("H"), array("Q")
        for row in self.rows():
            all_flags.append(row.flags)
            digests.append(_digest(row.sequences))
            if row.sequences and len(survey.samples) < _SAMPLES:
                survey.samples.append(row)
            survey.kinds.update(filter(None, [kind_of(row.details)]))
            survey.kinds.update(["with images"] * any(each.spans for each in row.sequences))
            for each in row.sequences:
                survey.lengths[len(each)] += 1
                survey.labelled += int(np.count_nonzero(each.loss_mask))
            if row.number % 64 == 0:
                progress.update(row.number)
        flags, identities = np.array(all_flags, np.uint16), np.array(digests, np.uint64)
        repeats = identities != 0
        repeats[np.unique(identities, return_index=True)[1]] = False
        evaluated = self._evaluated()
        shared = np.isin(identities, np.array(evaluated, np.uint64))
        survey.counts = {**count_flags(flags), "duplicates": int(repeats.sum()), "shared": int(shared.sum())}
        marked = {name.lower(): flags & flag.value for name, flag in Flag.__members__.items()} | {"duplicates": repeats}
        if self.bounded.held_out:
            # Each held-out row is among these rows, and matches itself.
            survey.counts["shared"] -= len(evaluated)
        else:
            marked["shared"] = shared
        survey.examples = {name: (np.flatnonzero(rows)[:_EXAMPLES] + 1).tolist() for name, rows in marked.items()}
        return survey

    def _evaluated(self) -> list[int]:
        rows = self._rows_of(self.bounded.evaluation) if self.bounded.evaluation else ()
        return [_digest(row.sequences) for row in rows if row.sequences]

    def _rows_of(self, feed: Feed) -> Iterator[SourceRow]:
        data, position = self._request.data, 0
        news: list[int] = []
        with closing(encode_range(self.encoder, feed, 0, feed.length or sys.maxsize, data.workers)) as shards:
            for shard in shards:
                bounds = shard.source_bounds.tolist()
                for flags, first, stop in zip(map(Flag, shard.flags.tolist()), bounds, bounds[1:], strict=False):
                    if Flag.BROKEN in flags and data.broken_rows == "stop":
                        raise broken_row(feed.place(position), problem_at(self.encoder, feed, position))
                    if Flag.NEW_LEFTOVER in flags:
                        news.append(position)
                    position += 1
                    found = [each for row in range(first, stop) for each in shard.sequences(row)]
                    details = found[0].details if found else {}
                    yield SourceRow(position, flags, found, details)
        if feed is self.feed:
            check_new_leftovers(news[:_MOST_NEW_LEFTOVERS], feed, data, self._request.reporter)

    def _head_of_streams(self) -> Feed:
        """Read each stream as far as training could reach, since it may have no end."""
        request, limit = self._request, (self.bounded.target or 0) + self.bounded.held_out

        def rows() -> Iterator[PlacedRow]:
            return chain.from_iterable(islice(source_rows(source), limit) for source in request.sources)

        key = digest_of(["inspect", order_key(request), limit])[:32]
        return StreamFeed(rows, request.data_store.root / "streams" / key, request.sources)


def kind_of(details: Mapping[str, Any]) -> str:
    if "is_good" in details:
        return "rated good" if details["is_good"] else "rated bad"
    return "" if not details else "with a reference" if details["reference"] else "without a reference"


def _digest(sequences: Row) -> int:
    """Hash a row's tokens and images. A dropped row gives 0."""
    content = b"".join(each.ids.tobytes() + "".join(own.digest for own in each.spans).encode() for each in sequences)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little") if content else 0
