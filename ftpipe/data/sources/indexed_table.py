"""Indexing data files, and reading their rows in any order as one table.

UTF-8 JSON Lines files and Arrow files are read in place. Other formats are first copied into one of these two.
"""

import codecs
from array import array
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.row_order import Indices, Order
from ftpipe.data.rows.column_detection import SAMPLE_ROWS, detect_shape, parse_sample
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import MAX_ROW_BYTES, TOO_LARGE, Payload, broken_row
from ftpipe.data.sources.data_paths import Feed, RawRow, Source
from ftpipe.data.sources.file_formats import BLOCK, DOCUMENT_FORMATS, TYPED_FORMATS, is_compressed
from ftpipe.data.sources.readers import head_of, is_json_lines

# The index of one file, or of consecutive documents, as the cache stores it: `file`, `format`, `rows`, `shape`,
# and whether the rows were `copied`.
FileIndex = dict[str, Any]

_LATER_ROWS = 100
_COUNTED_BYTES = 1 << 20


def index_source(source: Source, folder: Path) -> list[FileIndex]:
    """Build a random-access index in `folder` for each non-empty file of a dataset, and detect its columns."""
    indexes = []
    for file_format, numbers in groupby(range(len(source.files)), key=source.formats.__getitem__):
        for group in [list(numbers)] if file_format in DOCUMENT_FORMATS else [[number] for number in numbers]:
            stem = folder / str(group[0])
            index: FileIndex = {"file": group[0], "format": file_format}
            if file_format in TYPED_FORMATS:
                index |= _index_typed(source.files[group[0]], file_format, stem)
            else:
                index |= _index_text(source, group, stem)
            if index["rows"]:
                reader = IndexedFile(source, index, folder)
                sample = parse_sample(reader.read(range(min(index["rows"], SAMPLE_ROWS))), reader.place(0))
                # A sorted file shows its other labels, ratings or columns only further on.
                later = reader.read(range(SAMPLE_ROWS, index["rows"], max(index["rows"] // _LATER_ROWS, 1)))
                shape = detect_shape(sample, source.columns, source.row_kind, reader.file, later)
                indexes.append({**index, "shape": asdict(shape)})
    return indexes


def _index_typed(file: str, file_format: str, stem: Path) -> FileIndex:
    from ftpipe.data.sources import arrow

    copied = file_format == "parquet"
    if copied:
        arrow.unpack_parquet(file, stem.with_suffix(".rows"))
    table = arrow.map_table(stem.with_suffix(".rows") if copied else Path(file))
    return {"copied": copied, "rows": table.num_rows}


def _index_text(source: Source, group: list[int], stem: Path) -> FileIndex:
    file_format, first = source.formats[group[0]], source.files[group[0]]
    is_as_written = file_format == "json" and not (source.listing.card.options or source.listing.card.classes)
    copied = not (is_as_written and _is_plain_json_lines(first, source.encodings[group[0]].codec))
    if copied:
        origins = array("q")
        with stem.with_suffix(".rows").open("wb") as target:
            for number in group:
                for line, payload in source.rows(number):
                    assert isinstance(payload, bytes)
                    target.write(payload + b"\n")
                    origins.extend((number, line))
        np.save(stem.with_suffix(".origins.npy"), np.frombuffer(origins, np.int64).reshape(-1, 2))
    starts = np.concatenate([np.empty(0, np.int64), *_row_starts(stem.with_suffix(".rows") if copied else Path(first))])
    np.save(stem.with_suffix(".starts.npy"), starts)
    return {"copied": copied, "rows": len(starts)}


def _is_plain_json_lines(file: str, encoding: str) -> bool:
    if encoding != "utf-8" or is_compressed(file):
        return False
    with Path(file).open("rb") as content:
        head = content.read(1 << 20)
    return (b"\n" in head or b"\r" not in head) and is_json_lines(head_of(file, encoding))


def _row_starts(path: Path) -> Iterator[NDArray[np.int64]]:
    """Yield the byte offsets of the lines that are not blank, without parsing any."""
    with path.open("rb") as file, path.open("rb") as lookup:
        offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(offset)
        at_line_start = True
        while block := file.read(BLOCK):
            content = np.frombuffer(block, np.uint8)
            starts = np.flatnonzero(content[:-1] == ord("\n")) + 1
            if at_line_start:
                starts = np.concatenate([[0], starts])
            first_bytes = content[starts]
            keep = first_bytes != ord("\n")
            for position in np.flatnonzero(keep & (first_bytes <= ord(" "))):
                lookup.seek(offset + starts[position])
                line = lookup.readline(1 << 16)
                keep[position] = bool(line.strip()) or len(line) == 1 << 16
            yield starts[keep] + offset
            offset, at_line_start = offset + len(block), block.endswith(b"\n")


class IndexedFile:
    """Reads any row of one data file through its index."""

    def __init__(self, source: Source, index: FileIndex, index_folder: Path) -> None:
        self.index = index
        self.file = source.files[index["file"]]
        self.image_folder = source.image_folder(self.file)
        self._source = source
        self._stem = index_folder / str(index["file"])
        self.path = self._stem.with_suffix(".rows") if index["copied"] else Path(self.file)
        # The line on which each of the file's first blocks begins, so that many places cost one reading.
        self._first_lines = [1]

    def read(self, rows: Sequence[int]) -> list[Payload]:
        with self._source.watch.reading(self.path):
            if self.index["format"] in TYPED_FORMATS:
                from ftpipe.data.sources.arrow import records

                named = self._source.listing.card.with_class_names
                return [named(records(self._arrow.slice(row, 1))[0]) for row in rows]
            return self._read_lines(rows)

    def _read_lines(self, rows: Sequence[int]) -> list[Payload]:
        payloads: list[Payload] = []
        with self.path.open("rb", buffering=4096) as file:
            for start in self._array("starts")[list(rows)].tolist():
                file.seek(start)
                line = file.readline(MAX_ROW_BYTES + 1)
                payloads.append(line if len(line) <= MAX_ROW_BYTES else broken_row(TOO_LARGE))
        return payloads

    def place(self, row: int) -> str:
        if self.index["format"] in TYPED_FORMATS:
            return f"{self.file}, row {row + 1}"
        if self.index["copied"]:
            origins = self._array("origins")
            number, line = origins[row]
            shares_line = self.index["format"] == "json" and row > 0 and origins[row - 1][1] == line
            return self._source.place(number, line) + (f", item {row + 1}" if shares_line else "")
        block, offset = divmod(int(self._array("starts")[row]), _COUNTED_BYTES)
        with self.path.open("rb") as content:
            content.seek(min(block, len(self._first_lines) - 1) * _COUNTED_BYTES)
            while len(self._first_lines) <= block:
                self._first_lines.append(self._first_lines[-1] + content.read(_COUNTED_BYTES).count(b"\n"))
            line = self._first_lines[block] + content.read(offset).count(b"\n")
        return f"{self.file}, line {line}"

    @cached_property
    def shape(self) -> Shape:
        return Shape(**self.index["shape"])

    @cached_property
    def _arrow(self) -> Any:
        from ftpipe.data.sources.arrow import map_table

        return map_table(self.path)

    def _array(self, name: str) -> NDArray[np.int64]:
        # Not cached: each memory map holds a file open, and a source can have thousands of files.
        return np.load(self._stem.with_suffix(f".{name}.npy"), mmap_mode="r")


class Table:
    """Random access to the rows of several datasets, numbered as if they were one file."""

    def __init__(self, indexed: Sequence[tuple[Source, Sequence[IndexedFile]]]) -> None:
        self._readers: list[tuple[IndexedFile, int]] = []
        self._spellings: dict[str, str] = {}
        self.source_sizes: list[int] = []
        sizes = []
        for source, readers in indexed:
            ranges = source.ranges_in([reader.index["rows"] for reader in readers])
            self.source_sizes.append(sum(map(len, ranges)))
            self._readers += [(reader, rows.start) for reader, rows in zip(readers, ranges, strict=True) if rows]
            sizes += [len(rows) for rows in ranges if rows]
        self._starts = np.cumsum([0, *sizes])
        self.shapes = [reader.shape for reader, _ in self._readers]
        self.shapes_by_file = [(reader.file, reader.shape) for reader, _ in self._readers]

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def has_text_files(self) -> bool:
        return any(reader.index["format"] in DOCUMENT_FORMATS for reader, _ in self._readers)

    def with_spellings(self, spellings: dict[str, str]) -> "Table":
        """Return a view of the table whose rows are read with their labels in these spellings."""
        view = copy(self)
        view._spellings = spellings
        return view

    def bytes_per_row(self) -> float:
        rows = sum(reader.index["rows"] for reader, _ in self._readers)
        return sum(reader.path.stat().st_size for reader, _ in self._readers) / max(rows, 1)

    def read(self, rows: NDArray[np.int64]) -> list[RawRow]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        found: dict[int, RawRow] = {}
        for owner in np.unique(owners):
            reader, first = self._readers[owner]
            slots = np.flatnonzero(owners == owner)
            payloads = reader.read((rows[slots] - self._starts[owner] + first).tolist())
            shape, folder = replace(reader.shape, spellings=self._spellings), reader.image_folder
            found.update(zip(slots.tolist(), (RawRow(payload, shape, folder) for payload in payloads), strict=True))
        return [found[slot] for slot in range(len(rows))]

    def place(self, row: int) -> str:
        owner = int(np.searchsorted(self._starts, row, side="right")) - 1
        reader, first = self._readers[owner]
        return reader.place(row - int(self._starts[owner]) + first)


class TableFeed(Feed):
    """Reads rows of indexed files in training order. `rows(start, stop)` gives the row numbers at those positions."""

    def __init__(self, table: Table, length: int, rows: Callable[[int, int], Indices] = np.arange) -> None:
        self.length: int = length
        self.bytes_per_row = table.bytes_per_row()
        self._table, self._rows = table, rows

    def read(self, start: int, stop: int) -> list[RawRow]:
        return self._table.read(self._rows(min(start, self.length), min(stop, self.length)))

    def place(self, position: int) -> str:
        return self._table.place(int(self._rows(position, position + 1)[0]))


def split_table(table: Table, sources: Sequence[Source], held_out: list[int], seed: int | None) -> tuple[Feed, Feed]:
    """Return two row readers for a table: one for the training rows in order, and one for the held-out rows."""
    held = np.array(held_out, np.int64)
    weights = [source.weight or 1 for source in sources] if any(source.weight for source in sources) else None
    order = Order(table.source_sizes, weights, held, seed)
    return TableFeed(table, len(order), order.rows), TableFeed(table, len(held), lambda start, stop: held[start:stop])
