"""Streaming: reading datasets sequentially, only as far as training needs, with mixing and a shuffle buffer."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.data.row_order import Mixture
from ftpipe.data.rows.column_detection import SAMPLE_ROWS, detect_shape, parse_sample
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import Payload, RowError, broken_row, parse_record, stringify
from ftpipe.data.sources.data_paths import Feed, RawRow, Source
from ftpipe.data.sources.file_formats import is_remote
from ftpipe.models.hub import explain_hub_failures
from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.seeded_shuffle import permuted, seed_from

PlacedRow = tuple[str, RawRow]
# How many of a stream's first rows are read to detect its columns, and counted.
LEADING_ROWS = 640
_STORED_TOGETHER = 256


def source_rows(source: Source, *, seed: int | None = None) -> Iterator[PlacedRow]:
    """Yield a dataset's rows with their file and line. `seed` shuffles the files, unless a row range is selected."""
    if any(end and not end.isdigit() for end in source.row_range):
        raise InputError(f"A stream's length is unknown, so the range of {source.name} must count rows from the start.")
    first, last = (int(end) if end else None for end in source.row_range)
    numbers = np.arange(len(source.files))
    if seed is not None and first is None and last is None:
        numbers = permuted(numbers, len(numbers), seed_from("files", seed))
    return islice(chain.from_iterable(_file_rows(source, number) for number in numbers.tolist()), first, last)


def _file_rows(source: Source, number: int) -> Iterator[PlacedRow]:
    file = source.files[number]
    with explain_hub_failures("data.path", source.name) if is_remote(file) else nullcontext():
        rows = _placed_payloads(source, number)
        if head := list(islice(rows, SAMPLE_ROWS)):
            sample = parse_sample([payload for _, payload in head], head[0][0])
            shape, folder = detect_shape(sample, source.columns, source.row_kind, file), source.image_folder(file)
            yield from ((place, RawRow(payload, shape, folder)) for place, payload in chain(head, rows))


def _placed_payloads(source: Source, number: int) -> Iterator[tuple[str, Payload]]:
    """Yield the unparsed rows of a dataset's file `number`, each with a unique location that identifies it."""
    # Held-out rows are recognized by location, so rows that share a line need different ones.
    previous = None
    for item, (line, payload) in enumerate(source.rows(number), 1):
        place = source.place(number, line)
        yield f"{place}, item {item}" if line == previous else place, payload
        previous = line


def leading_shapes(source: Source) -> list[Shape]:
    """Read a stream's first rows, and return each row's column mapping."""
    with source.watch.reading():
        shapes = [row.shape for _, row in islice(source_rows(source), LEADING_ROWS)]
    if not shapes:
        raise source.no_rows()
    return shapes


def leading_rows(sources: Sequence[Source], rows: int, size: int, fewest: int) -> Iterator[tuple[int, RawRow]]:
    """Yield each stream's first `rows` rows or `size` bytes, but at least `fewest` rows, with their numbers."""
    # Rows are numbered as if the streams took turns, since their lengths are unknown.
    for turn, source in enumerate(sources):
        read = 0
        with source.watch.reading():
            for at, (_, row) in enumerate(source_rows(source)):
                if at >= fewest and (at >= rows or read >= size):
                    break
                read += len(row.payload if isinstance(row.payload, bytes) else str(row.payload))
                yield at * len(sources) + turn, row


def split_streams(
    sources: Sequence[Source], held_out: list[int], seed: int | None, buffer: int, train_folder: Path, eval_folder: Path
) -> tuple[Feed, Feed]:
    """Return two row readers for streamed datasets: one for the training rows, and one for the held-out rows."""
    return (
        StreamFeed(partial(_training_rows, sources, held_out, seed, buffer), train_folder, sources),
        StreamFeed(partial(_held_out_rows, sources, held_out), eval_folder, sources),
    )


def _held_out_of(sources: Sequence[Source], turn: int, held_out: list[int]) -> dict[int, PlacedRow]:
    """Read the held-out rows of the stream `sources[turn]`, by their numbers from `leading_rows`."""
    own = {number for number in held_out if number % len(sources) == turn}
    numbered = zip(range(turn, max(own, default=-1) + 1, len(sources)), source_rows(sources[turn]), strict=False)
    return {number: row for number, row in numbered if number in own}


def _held_out_rows(sources: Sequence[Source], held_out: list[int]) -> Iterator[PlacedRow]:
    rows = {
        number: row for turn in range(len(sources)) for number, row in _held_out_of(sources, turn, held_out).items()
    }
    return (rows[number] for number in held_out if number in rows)


def _training_rows(
    sources: Sequence[Source], held_out: list[int], seed: int | None, buffer: int
) -> Iterator[PlacedRow]:
    def stream(turn: int) -> Iterator[PlacedRow]:
        excluded = {place for place, _ in _held_out_of(sources, turn, held_out).values()}
        return (row for row in source_rows(sources[turn], seed=seed) if row[0] not in excluded)

    rows: Iterator[PlacedRow]
    if any(source.weight for source in sources):
        rows = _mixed(stream, [source.weight or 1 for source in sources])
    else:
        # The streams take turns, and one that has ended gives None.
        rows = filter(None, chain.from_iterable(zip_longest(*map(stream, range(len(sources))))))
    return rows if seed is None else _shuffled(rows, buffer, seed)


def _mixed(open_stream: Callable[[int], Iterator[PlacedRow]], weights: list[float]) -> Iterator[PlacedRow]:
    """Interleave streams by weight, repeating the shorter ones until every stream has been read through."""
    mixture = Mixture(weights)
    streams = [open_stream(number) for number in range(len(weights))]
    unfinished = set(range(len(weights)))
    for start in count(step=1024):
        for number in mixture.at(np.arange(start, start + 1024))[0].tolist():
            row = next(streams[number], None)
            if row is None:
                unfinished.discard(number)
                if not unfinished:
                    return
                streams[number] = open_stream(number)
                row = next(streams[number], None)
            if row:
                yield row


def _shuffled(rows: Iterator[PlacedRow], size: int, seed: int) -> Iterator[PlacedRow]:
    buffer = list(islice(rows, size))
    for draw in count():
        if not buffer:
            return
        slot = seed_from("buffer", seed, draw) % len(buffer)
        yield buffer[slot]
        if row := next(rows, None):
            buffer[slot] = row
        else:
            buffer[slot] = buffer[-1]
            buffer.pop()


class StreamFeed(Feed):
    """Reads streamed rows by position, caching them on disk so that tokenizing again needs no second download."""

    length = None
    bytes_per_row = 4096.0

    def __init__(self, open_stream: Callable[[], Iterator[PlacedRow]], folder: Path, sources: Sequence[Source]) -> None:
        self._open_stream, self._folder, self._sources = open_stream, folder, sources
        self.key = folder.name
        self._stream: Iterator[PlacedRow] | None = None
        self._position = 0
        # Rows are stored with their folder's number, so that they find their images after a move.
        self._file_folders = [source.image_folder(file) for source in sources for file in source.files]

    def read(self, start: int, stop: int) -> list[RawRow]:
        blocks = range(start // _STORED_TOGETHER, (stop - 1) // _STORED_TOGETHER + 1)
        rows = [row for block in blocks for row in self._block(block)][start % _STORED_TOGETHER :][: stop - start]
        return list(map(self._restored, rows))

    def place(self, position: int) -> str:
        return str(self._block(position // _STORED_TOGETHER)[position % _STORED_TOGETHER]["place"])

    def _restored(self, stored: dict[str, Any]) -> RawRow:
        payload = stored["json"].encode(errors="surrogateescape")
        return RawRow(payload, Shape(**stored["shape"]), self._file_folders[stored.get("folder", 0)])

    def _block(self, number: int) -> list[dict[str, Any]]:
        path = self._folder / f"{number:08}.json"
        stored = read_json(path) or {}
        if "rows" in stored and stored.get("digest") == digest_of(stored["rows"]):
            return list(stored["rows"])
        start = number * _STORED_TOGETHER
        if self._stream is None or self._position > start:
            self._stream, self._position = self._open_stream(), 0
        skipped = start - self._position
        numbers = {folder: at for at, folder in enumerate(self._file_folders)}
        placed = islice(self._stream, skipped, skipped + _STORED_TOGETHER)
        rows = [{**_storable(place, row), "folder": numbers[row.folder]} for place, row in placed]
        self._position = start + _STORED_TOGETHER
        for source in self._sources:
            source.watch.check()
        write_json(path, {"rows": rows, "digest": digest_of(rows)})
        return rows


def _storable(place: str, row: RawRow) -> dict[str, Any]:
    payload = row.payload
    if isinstance(payload, dict):
        try:
            # JSON has no binary values, so bytes in a text column must be refused before the row is stored.
            row.shape.read(parse_record(payload))
            payload = json.dumps(payload, default=stringify).encode()
        except RowError as error:
            payload = broken_row(str(error))
    return {"place": place, "json": payload.decode(errors="surrogateescape"), "shape": asdict(row.shape)}
