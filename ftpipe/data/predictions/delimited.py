"""CSV files in and out. A copy has the input's own text, with new cells at the end of each row."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path, PurePath
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any

from ftpipe.data.predictions.table import (
    Added,
    Converted,
    Entry,
    InputTable,
    cell_of,
    line_end,
    plain,
    readable,
    unique_names,
)
from ftpipe.data.rows.records import Payload, Record, broken_row
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.headers import DELIMITERS, Header, extent, rows_in
from ftpipe.data.sources.readers import (
    bounded_lines,
    cell_text,
    csv_header,
    csv_records,
    escape_formula,
    head_of,
    table_row,
)

# Any usual separator is quoted: a spreadsheet splits at that of its own country, and could find a formula after it.
_NEEDS_QUOTES = re.compile(rf'[{DELIMITERS}"\r\n]|^ ')
_LINE_BREAK = re.compile(r"\r\n?")
_DECIMAL = re.compile(r"[-+]?\d[\d., ]*?([.,])\d+\s?[%€]?")
_DATE = re.compile(r"\d+\.\d+\.\d+")


class CsvTable(InputTable):
    header: Header

    def __init__(self, source: Source, number: int, expected: Collection[str]) -> None:
        super().__init__(source, number, expected)
        self.header = csv_header(self.location, self.codec, expected)
        self._names = unique_names(self.header.cells)

    def entries(self) -> Iterator[Entry]:
        return (entry for entry in self._records() if self._is_row(entry))

    def _records(self) -> Iterator[Entry]:
        """Yield all that follows the header. Each entry has its text and its cells as `written`."""
        taken: list[str] = []

        def noted(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        with self.open_as_written() as file:
            lines = noted(islice(bounded_lines(file, self.location), self.header.last_line, None))
            for line, cells, problem in csv_records(lines, self.header, self.location):
                text = "".join(taken)
                taken.clear()
                if problem:
                    # Without strict quoting, the cells come out as a spreadsheet shows them.
                    _, cells = next(rows_in(text.rstrip("\r\n"), self.header.delimiter), (0, [text]))
                yield Entry(line, broken_row(problem) if problem else self._payload(cells), (text, cells))

    def _payload(self, cells: list[str]) -> Payload | None:
        if not extent(cells) or self.header.is_repeated_by(cells):
            return None
        # A cell under an empty name belongs there, unless a stray separator has moved it.
        names = self._names if len(cells) <= len(self._names) else self._names[: self.header.width]
        return table_row(names, [_LINE_BREAK.sub("\n", cell) for cell in cells], self.header)

    def _is_row(self, entry: Entry) -> bool:
        # An empty line is the only way to write a blank cell in a file of one column.
        return bool(entry.written[1]) or len(self._names) == 1

    def values(self, entry: Entry) -> Record:
        _, cells = entry.written
        size = max(self.header.width, extent(cells))
        names = self._names if size <= len(self._names) else unique_names(self.header.cells, size)
        return dict(zip(names[:size], [*(readable(cell_text(cell)) for cell in cells), *[""] * size], strict=False))

    def can_copy(self, suffix: str, *, has_each_row_once: bool) -> bool:
        has_tabs = self.header.delimiter == "\t"
        if suffix == ".csv" and len(self._names) == 1:
            return self._separator != "\t"
        return suffix in PurePath(self.location.lower()).suffixes[-2:] or suffix == (".tsv" if has_tabs else ".csv")

    def write_copy(self, path: Path, added: Added) -> str | None:
        with self.open_as_written() as file:
            top = list(islice(file, self.header.last_line))
        ending = line_end(top[-1])
        lines = chain(
            top[:-1], [top[-1].removesuffix(ending), self._joined(added.columns), ending], self._rows(added, ending)
        )
        encoding = self._other_encoding(added.characters, ending)
        with (
            path.open("w", encoding=encoding, errors="backslashreplace", newline="")
            if encoding
            else self.create_alike(path) as file
        ):
            file.writelines(lines)
        return encoding

    def _rows(self, added: Added, usual_ending: str) -> Iterator[str]:
        answers, width = added.read(), len(self._names)
        for entry in self._records():
            text, cells = entry.written
            if not self._is_row(entry):
                yield text
                continue
            rows, ending = next(answers), line_end(text)
            for left, new in enumerate(rows, 1 - len(rows)):
                if len(cells) > width:
                    # Surplus cells move behind the new ones, where they cannot be taken for a prediction.
                    own, surplus = (self._separator.join(map(_quoted, each)) for each in (cells[:width], cells[width:]))
                    yield own + self._joined(new) + self._separator + surplus
                else:
                    padding = self._separator * (width - max(len(cells), 1))
                    yield (
                        text.removesuffix(ending)
                        + padding
                        + self._joined(added.columns if self.header.is_repeated_by(cells) else new)
                    )
                yield ending or (usual_ending if left else "")

    def _joined(self, values: Iterable[Any]) -> str:
        """Return new cells as they follow a row's own."""
        return "".join(self._separator + self._cell(value) for value in values)

    def _cell(self, value: Any) -> str:
        if isinstance(value, float):
            return cell_of(value).replace(".", self._decimal_mark)
        return _quoted(_guarded(value), self.header.delimiter)

    @cached_property
    def _separator(self) -> str:
        # A file of one column shows none.
        if len(self._names) == 1 and {".tsv", ".txt"}.intersection(PurePath(self.location.lower()).suffixes[-2:]):
            return "\t"
        return self.header.delimiter + " " * self.header.is_spaced

    @cached_property
    def _decimal_mark(self) -> str:
        """Follow the file's own numbers. Semicolons are how a spreadsheet saves where the comma is taken."""
        if self._separator.startswith(","):
            return "."
        cells = (cell for _, row in rows_in(head_of(self.location, self.codec), self.header.delimiter) for cell in row)
        marks = [found[1] for cell in cells if (found := _DECIMAL.fullmatch(cell)) and not _DATE.fullmatch(cell)]
        return max(",." if self._separator.startswith(";") else ".,", key=marks.count)

    def _other_encoding(self, characters: str, ending: str) -> str | None:
        """Return the encoding in which a spreadsheet would open the file with these characters, if not in its own."""
        if self.can_encode(characters) and (characters.isascii() or not self._is_ascii_of_a_spreadsheet(ending)):
            return None
        # Below a sep= line, Excel ignores the mark of UTF-8.
        return "utf-16" if self.header.is_declared else "utf-8-sig"

    def _is_ascii_of_a_spreadsheet(self, ending: str) -> bool:
        """Return whether Excel may have saved the file, and nothing in it shows that UTF-8 would be read rightly."""
        if self.codec != "utf-8" or self.mark() or (ending == "\n" and self.header.delimiter != ";"):
            return False
        with self.open_as_written() as file:
            return all(map(str.isascii, file))


def _guarded(value: Any) -> str:
    return cell_of(value) if isinstance(plain(value), int | float) else escape_formula(cell_of(value))


def _quoted(cell: str, delimiter: str = ",") -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) or delimiter in cell else cell


def write_delimited(delimiter: str, path: Path, table: Converted, added: Added) -> None:
    """Write a new CSV file in UTF-8. Excel needs the byte-order mark for any character beyond ASCII."""
    names = [*table.columns, *added.columns]
    rows: Iterable[Sequence[Any]] = ([row.get(name) for name in names] for row in table.read())
    with TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as text:
        lines = (
            delimiter.join(_quoted(_guarded(cell)) for cell in row) for row in chain(table.heading_with(added), rows)
        )
        text.writelines(line + "\r\n" for line in lines)
        text.seek(0)
        encoding = "utf-8" if all(map(str.isascii, text)) else "utf-8-sig"
        text.seek(0)
        with path.open("w", encoding=encoding, newline="") as file:
            copyfileobj(text, file)
