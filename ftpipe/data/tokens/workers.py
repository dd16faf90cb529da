"""Encoding runs of rows on every core, in order, with memory that does not grow with the data."""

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

from ftpipe.data.feeds import Feed
from ftpipe.data.sources.table import RawRow
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.data.tokens.shards import Shard
from ftpipe.pipeline.errors import FtpipeError

# A shard is about a second's work: what a kill can lose, for each process.
_SHARD_ROWS, _SHARD_BYTES, _SHARD_ROWS_WITH_IMAGES = 2048, 1 << 20, 64

Shards = Generator[Shard, None, None]

_encoder: Encoder


def encode_range(encoder: Encoder, feed: Feed, start: int, stop: int, workers: int | None) -> Shards:
    """Yield shards that cover these positions, or as many of them as the feed has."""
    size = max(min(_SHARD_ROWS, int(_SHARD_BYTES / max(feed.bytes_per_row, 1))), 1)
    if encoder.images.setup.processor and any(row.shape.has_images for row in feed.read(start, start + 1)):
        size = min(size, _SHARD_ROWS_WITH_IMAGES)
    batches = _batches(feed, start, stop, size)
    processes = min(workers or _cores(), (stop - start) // size)
    # Only a fork hands a worker the loaded tokenizer, and only on Linux is it safe.
    if processes > 1 and sys.platform == "linux":
        yield from _in_parallel(encoder, batches, processes)
    else:
        yield from (_encode(encoder, rows) for rows in batches)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(feed: Feed, start: int, stop: int, size: int) -> Iterator[list[RawRow]]:
    while start < stop and (rows := feed.read(start, min(start + size, stop))):
        yield rows
        start += len(rows)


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
    """End this worker when its parent dies, since it would hold the parent's file locks for ever."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _work(rows: list[RawRow]) -> Shard:
    return _encode(_encoder, rows)
