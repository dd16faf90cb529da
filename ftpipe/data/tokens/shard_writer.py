"""Tokenizing rows in parallel into shard files, reusing the shards that earlier runs wrote."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.dropped_rows import Flag, Refusals, count_flags, describe_drops, first_rows_of, length_advice
from ftpipe.data.images import rows_at_once
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import Feed, RawRow, read_batches
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.data.tokens.shards import Shard, is_intact
from ftpipe.pipeline.atomic_files import remove, remove_scratch
from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.progress import Reporter

# A stream can be endless, so one that has given nothing by now is given up.
_HOPELESS_STREAM_ROWS = 10_000
_MOST_AT_ONCE = 1 << 30
_MOST_NEW_LEFTOVERS, _WORRYING_ROWS = 200, 200
# A shard is about a second's work: what a kill can lose, for each process.
_SHARD_ROWS, _SHARD_BYTES = 2048, 1 << 20

# In a worker process, the encoder that it inherited.
_encoder: Encoder


def broken_row(place: str, problem: str | None) -> InputError:
    return InputError(f"{place}: {problem}. Fix the row, or leave such rows out with data.broken_rows=skip.")


def problem_at(encoder: Encoder, feed: Feed, position: int) -> str:
    return encoder.encode(feed.read(position, position + 1)[0]).problem or "an image could not be read a moment ago"


@dataclass
class ShardWriter:
    """Tokenizes a dataset into shard files until they hold `target` usable rows, and keeps row and token counts."""

    feed: Feed
    target: int | None
    folder: Path
    encoder: Encoder
    settings: DataSettings
    refusals: Refusals
    shards: list[tuple[str, int]] = field(default_factory=list)
    flags: list[NDArray[np.uint32]] = field(default_factory=list)
    first_broken: dict[str, Any] | None = None
    # The position of the first row with each flag.
    first_rows: dict[str, int] = field(default_factory=dict)
    # The positions of the first rows with unused fields that column detection had not seen.
    new_leftovers: list[int] = field(default_factory=list)
    read: int = 0
    usable: int = 0
    sequences: int = 0
    tokens: int = 0
    labelled: int = 0
    longest: int = 0
    # The digests of the usable rows' images. Their number, and that of all rows that had any, is in `image_counts`.
    images: set[str] = field(default_factory=set)
    image_counts: dict[str, int] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        if self.feed.length is None and not self.usable and self.read >= _HOPELESS_STREAM_ROWS:
            return True
        return self.usable == self.target or self.read == self.feed.length

    def reuse(self, digests: Digests, reporter: Reporter) -> None:
        """Reuse the valid shard files that an earlier run left in the folder, and delete damaged ones."""
        remove_scratch(self.folder)
        for path in sorted(self.folder.glob("*.safetensors")):
            if self.is_complete:
                break
            if not path.name.startswith(f"{self.read:010}-"):
                remove(path)
            elif is_intact(path, digests):
                self._add(path.name, Shard.open(path))
            else:
                reporter.warn(f"The shard {path} is damaged; tokenizing again from there.")
                remove(path)

    def extend(self, label: str, reporter: Reporter) -> None:
        if self.is_complete:
            return
        by_target = self.target is not None and self.target < (self.feed.length or math.inf)
        total = self.target if by_target else self.feed.length
        with reporter.progress(label, total, self.usable if by_target else self.read) as progress:
            while not self.is_complete:
                stop = self.read + self._rows_to_read()
                with closing(encode_range(self.encoder, self.feed, self.read, stop, self.settings.workers)) as shards:
                    for shard in shards:
                        self._add(shard.save(self.folder, self.read), shard)
                        progress.update(self.usable if by_target else self.read)
                        if self.is_complete:
                            return
                        if not self.usable and self.read - len(shard.flags) < _WORRYING_ROWS <= self.read:
                            self._warn_that_none_is_usable(reporter)
                if self.read < stop:
                    return

    def result(self) -> dict[str, Any]:
        counts = count_flags(np.concatenate([np.empty(0, np.uint32), *self.flags]))
        sizes = {name: getattr(self, name) for name in ("usable", "sequences", "tokens", "labelled", "longest")}
        notable_rows: dict[str, Any] = {"first_broken": self.first_broken, "new_leftovers": self.new_leftovers}
        notable_rows["first_rows"] = self.first_rows
        return {"shards": self.shards, **notable_rows, "counts": counts | sizes | self.image_counts}

    def _warn_that_none_is_usable(self, reporter: Reporter) -> None:
        counts = self.result()["counts"]
        advice = length_advice(self.encoder.max_length, counts) if "too_long" in counts["dropped"] else ""
        reporter.warn(f"None of the first {self.read:,} rows is usable: {describe_drops(counts)}. Reading on. {advice}")

    def _rows_to_read(self) -> int:
        """Estimate how many more data rows must be read to get `target` usable rows."""
        left = _MOST_AT_ONCE if self.feed.length is None else self.feed.length - self.read
        if self.target is None:
            return left
        if self.usable:
            usable_per_row = self.usable / self.read
        elif self.read:
            return min(max(self.read, self.target), left)
        else:
            # A long document gives many rows, at about four bytes a token.
            usable_per_row = max(self.feed.bytes_per_row / (4 * self.encoder.chunk_length), 1)
        return min(math.ceil((self.target - self.usable) / usable_per_row), left)

    def _add(self, name: str, shard: Shard) -> None:
        shard = shard.head(None if self.target is None else self.target - self.usable)
        broken = np.flatnonzero(shard.flags & Flag.BROKEN.value)
        if len(broken) and self.first_broken is None:
            position = self.read + int(broken[0])
            self.first_broken = {"position": position, "problem": problem_at(self.encoder, self.feed, position)}
            if self.settings.broken_rows == "stop":
                raise broken_row(self.feed.place(position), self.first_broken["problem"])
        self.first_rows = first_rows_of(shard.flags, self.read) | self.first_rows
        self.refusals.check(self.first_rows, self.feed)
        self.new_leftovers += (self.read + np.flatnonzero(shard.flags & Flag.NEW_LEFTOVER.value)).tolist()
        del self.new_leftovers[_MOST_NEW_LEFTOVERS:]
        for note in filter(any, shard.image_notes()):
            self.images.update(digest for own in note.spans for *_, digest in own)
            rows = self.image_counts.get("rows_with_images", 0) + 1
            self.image_counts = {"images": len(self.images), "rows_with_images": rows}
        self.shards.append((name, len(shard)))
        self.flags.append(shard.flags.copy())
        self.read += len(shard.flags)
        self.usable += len(shard)
        self.sequences += len(shard.sequence_bounds) - 1
        self.tokens += len(shard.ids)
        self.labelled += int(np.count_nonzero(shard.labelled))
        self.longest = max(self.longest, int(np.diff(shard.sequence_bounds).max(initial=0)))


def encode_range(
    encoder: Encoder, feed: Feed, start: int, stop: int, workers: int | None
) -> Generator[Shard, None, None]:
    """Tokenize the rows `start:stop` into shards, in order and in constant memory."""
    size = max(min(_SHARD_ROWS, int(_SHARD_BYTES / max(feed.bytes_per_row, 1))), 1)
    size = rows_at_once(size, [row.shape for row in feed.read(start, start + 1)])
    batches = read_batches(feed, start, stop, size)
    processes = min(workers or _cores(), (stop - start) // size)
    # Only a fork hands a worker the loaded tokenizer, and only on Linux is it safe.
    if processes > 1 and sys.platform == "linux":
        yield from _in_parallel(encoder, batches, processes)
    else:
        yield from (_encode(encoder, rows) for rows in batches)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _encode(encoder: Encoder, rows: list[RawRow]) -> Shard:
    return Shard.of([encoder.encode(row) for row in rows])


def _in_parallel(encoder: Encoder, batches: Iterator[list[RawRow]], processes: int) -> Iterator[Shard]:
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (encoder, os.getpid()))
    pending: deque[Future[Shard]] = deque()
    try:
        for rows in batches:
            with warnings.catch_warnings():
                # The progress display has a thread, but workers use nothing that it locks.
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                pending.append(pool.submit(_work, rows))
            if len(pending) > processes + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise FtpipeError(
            "A tokenizing process was killed, most likely for lack of memory. Finished shards are kept: "
            "run the same command again, with a lower data.workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        # An image processor may use it, and would wait for ever for threads that the fork left behind.
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """End this worker process when its parent dies, so that the inherited file locks are released."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _work(rows: list[RawRow]) -> Shard:
    return _encode(_encoder, rows)
