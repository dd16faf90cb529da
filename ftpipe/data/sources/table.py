"""Random access to the rows of indexed sources, as if they were one file."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.records import MAX_ROW_BYTES, TOO_LARGE, Payload, broken
from ftpipe.data.rows.shapes import Shape
from ftpipe.data.sources.locating import Source, folder_of
from ftpipe.data.sources.opening import BINARY_FORMATS, BLOCK, TYPED_FORMATS

# The index of one file, or of a run of text files. It is plain JSON, as stored in the cache.
Part = dict[str, Any]


class RawRow(NamedTuple):
    payload: Payload
    shape: Shape
    # What the paths of its images start from.
    folder: str = ""


class PartReader:
    def __init__(self, source: Source, part: Part, index_folder: Path) -> None:
        self.part = part
        self.file = source.files[part["file"]]
        self._source = source
        self._stem = index_folder / str(part["file"])
        self._path = self._stem.with_suffix(".rows") if part["copied"] else Path(self.file)

    def read(self, rows: Sequence[int]) -> list[Payload]:
        with self._source.watch.reading(self._path):
            return self._read(rows)

    def _read(self, rows: Sequence[int]) -> list[Payload]:
        if self.part["format"] in TYPED_FORMATS:
            from ftpipe.data.sources.arrow_rows import records

            return [records(self._arrow.slice(row, 1))[0] for row in rows]
        payloads: list[Payload] = []
        with self._path.open("rb", buffering=4096) as file:
            for start in self._array("starts")[list(rows)].tolist():
                file.seek(start)
                line = file.readline(MAX_ROW_BYTES + 1)
                payloads.append(line if len(line) <= MAX_ROW_BYTES else broken(TOO_LARGE))
        return payloads

    def place(self, row: int) -> str:
        if self.part["format"] in TYPED_FORMATS:
            return f"{self.file}, row {row + 1}"
        if self.part["copied"]:
            origins = self._array("origins")
            number, line = origins[row]
            shares_line = self.part["format"] == "json" and row > 0 and origins[row - 1][1] == line
            unit = "row" if self.part["format"] in BINARY_FORMATS else "line"
            return f"{self._source.files[number]}, {unit} {line}" + (f", item {row + 1}" if shares_line else "")
        line, remaining = 1, int(self._array("starts")[row])
        with self._path.open("rb") as content:
            while remaining and (block := content.read(min(BLOCK, remaining))):
                line, remaining = line + block.count(b"\n"), remaining - len(block)
        return f"{self.file}, line {line}"

    @property
    def size_in_bytes(self) -> int:
        return self._path.stat().st_size

    @cached_property
    def _arrow(self) -> Any:
        from ftpipe.data.sources.arrow_rows import map_table

        return map_table(self._path)

    def _array(self, name: str) -> NDArray[np.int64]:
        # Not kept: each map holds a file open, and a source can have thousands of files.
        return np.load(self._stem.with_suffix(f".{name}.npy"), mmap_mode="r")


class Table:
    def __init__(self, indexed: Sequence[tuple[Source, Sequence[PartReader]]]) -> None:
        self._readers: list[tuple[PartReader, int]] = []
        self.source_sizes: list[int] = []
        sizes = []
        for source, readers in indexed:
            wanted = source.rows_in_range(sum(reader.part["rows"] for reader in readers))
            if not wanted:
                raise source.no_rows()
            self.source_sizes.append(len(wanted))
            offset = 0
            for reader in readers:
                first, last = max(wanted.start - offset, 0), min(wanted.stop - offset, reader.part["rows"])
                if first < last:
                    self._readers.append((reader, first))
                    sizes.append(last - first)
                offset += reader.part["rows"]
        self._starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def shapes(self) -> list[Shape]:
        return [shape for _, shape in self.shapes_by_file]

    @property
    def shapes_by_file(self) -> list[tuple[str, Shape]]:
        return [(reader.file, Shape(**reader.part["shape"])) for reader, _ in self._readers]

    @property
    def bytes_per_row(self) -> float:
        rows = sum(reader.part["rows"] for reader, _ in self._readers)
        return sum(reader.size_in_bytes for reader, _ in self._readers) / max(rows, 1)

    def read(self, rows: NDArray[np.int64]) -> list[RawRow]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        found: dict[int, RawRow] = {}
        for owner in np.unique(owners):
            reader, first = self._readers[owner]
            shape = Shape(**reader.part["shape"])
            slots = np.flatnonzero(owners == owner)
            payloads = reader.read((rows[slots] - self._starts[owner] + first).tolist())
            folder = folder_of(reader.file)
            found.update(zip(slots.tolist(), (RawRow(payload, shape, folder) for payload in payloads), strict=True))
        return [found[slot] for slot in range(len(rows))]

    def place(self, row: int) -> str:
        owner = int(np.searchsorted(self._starts, row, side="right")) - 1
        reader, first = self._readers[owner]
        return reader.place(row - int(self._starts[owner]) + first)
