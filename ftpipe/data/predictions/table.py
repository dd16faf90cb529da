"""What predict needs of a file in any format: its rows, their values, and a copy with further columns."""

import codecs
import io
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, time
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from ftpipe.data.rows.records import Payload, Record, RowError, as_text, normalise_name, parse_row, stringify
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.file_formats import byte_order_mark, open_bytes, open_text
from ftpipe.data.sources.headers import Header, extent
from ftpipe.data.sources.readers import cell_text

# The column that takes a line which is not a row, in a file of another format.
_UNREADABLE = "unreadable_row"
_BYTE_ORDERS = {
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
}


class Entry(NamedTuple):
    """One row of an input file."""

    line: int
    # What the prompt is read from. None for a blank row.
    payload: Payload | None
    # The row as its file has it, in a form that only its table knows.
    written: Any = None


class Formatted(NamedTuple):
    """A workbook's number or date, with its cell's format."""

    value: Any
    code: str


@dataclass(frozen=True)
class Added:
    """The columns that predict adds to a file."""

    # Each one's type: str, float or bool.
    columns: dict[str, type]
    # Reads, for each entry of the input, the new cells of each row that it becomes. One that is left out has none.
    read: Callable[[], Iterator[list[list[Any]]]]
    # All the characters in those cells and in the columns' names.
    characters: str


@dataclass(frozen=True)
class Converted:
    """The input's rows as values, for a file of another format."""

    columns: list[str]
    # Where the columns are those of one table: its title lines, and then its header as it was written.
    heading: list[Sequence[str]]
    # Reads the rows, without the added columns and with them.
    read_input: Callable[[], Iterator[Record]]
    read: Callable[[], Iterator[Record]]

    def heading_with(self, added: Added) -> list[Sequence[str]]:
        *titles, names = self.heading or [self.columns]
        unnamed = [""] * (len(self.columns) - len(names))
        return [*titles, [*names, *unnamed, *added.columns]]


class InputTable:
    """One input file. A subclass for each format keeps what training's reader leaves out, and can copy the file."""

    header: Header | None = None

    def __init__(self, source: Source, number: int, expected: Collection[str]) -> None:
        """`expected` column names help to find a table's header."""
        self.source, self.number = source, number
        self.location, self.codec = source.files[number], source.encodings[number].codec

    def entries(self) -> Iterator[Entry]:
        return (Entry(line, payload) for line, payload in self.source.rows(self.number))

    def values(self, entry: Entry) -> Record:
        """Return all that a row holds, by column name, even if it is broken."""
        try:
            return parse_row(entry.payload or {})
        except RowError:
            return {_UNREADABLE: entry.written and readable(entry.written)}

    def can_copy(self, suffix: str, *, has_each_row_once: bool) -> bool:
        """Return whether a file with this suffix can be this very file, with further columns."""
        return False

    def write_copy(self, path: Path, added: Added) -> str | None:
        """Write the file with the `added` columns. Return its encoding if that had to change."""
        raise NotImplementedError

    @contextmanager
    def open_as_written(self) -> Iterator[IO[str]]:
        """Open the file as text with its own line ends."""
        with open_text(self.location, self.codec) as file:
            cast(io.TextIOWrapper, file).reconfigure(newline="")
            yield file

    @contextmanager
    def create_alike(self, path: Path) -> Iterator[IO[str]]:
        """Create a text file with this file's encoding and byte-order mark."""
        path.write_bytes(mark := self.mark())
        codec = _BYTE_ORDERS.get(mark, self.codec) if self.codec in ("utf-16", "utf-32") else self.codec
        with path.open("a", encoding=codec, errors="surrogateescape", newline="") as file:
            yield file

    def mark(self) -> bytes:
        with open_bytes(self.location) as file:
            return byte_order_mark(file)

    def can_encode(self, text: str) -> bool:
        return text.encode(self.codec, "replace").decode(self.codec) == text

    def heading(self) -> list[Sequence[str]]:
        if not self.header:
            return []
        rows = [*self.header.above, self.header.cells]
        return [[cell_text(cell) for cell in row[: extent(row)]] for row in rows]


def unique_names(cells: Sequence[str], size: int = 0) -> list[str]:
    """Give each of a table's columns, and at least `size`, a name of its own, as pandas does."""
    names: dict[str, str] = {}
    given = [cell_text(cell).strip() for cell in cells] + [""] * (size - len(cells))
    taken = set(map(normalise_name, given))
    for at, cell in enumerate(given):
        name = stem = cell or f"Unnamed: {at}"
        times = 0
        while normalise_name(name) in names or (name != cell and normalise_name(name) in taken):
            times += 1
            name = f"{stem}.{times}"
        names[normalise_name(name)] = name
    return list(names.values())


def line_end(text: str) -> str:
    return "\r\n" if text.endswith("\r\n") else text[-1:] if text.endswith(("\r", "\n")) else ""


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Formatted) else value


def json_text(value: Any) -> str:
    """Write a value as JSON. A number keeps the spelling that it was read in, and bytes become a data URL."""
    value = plain(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(cell_of(key))}: {json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(json_text, value)) + "]"
    if isinstance(value, int | float):
        return as_text(value)
    return "null" if value is None else json.dumps(cell_of(value), ensure_ascii=False)


def cell_of(value: Any) -> str:
    """Write a value as the text of a cell."""
    value = plain(value)
    if isinstance(value, dict | list | int | float):
        return json_text(value)
    if isinstance(value, date | time):
        return value.isoformat()
    return "" if value is None else stringify(value)


def readable(text: str) -> str:
    """Spell out the bytes of a broken row that are no characters, which only a copy of its file can hold."""
    return text if text.isascii() else text.encode(errors="surrogateescape").decode(errors="backslashreplace")
