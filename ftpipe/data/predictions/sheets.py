"""Workbooks in and out. A copy is the input's own package, in which only one sheet's rows get further cells.

A library that loads and saves a workbook would drop the results of its formulas, and much of what is drawn in it.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, cached_property
from html import unescape
from io import BytesIO
from itertools import chain, pairwise
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import clear_frames
from typing import Any
from xml.sax.saxutils import escape
from zipfile import ZipFile

from ftpipe.data.predictions.table import Added, Converted, Entry, Formatted, InputTable, cell_of, plain, unique_names
from ftpipe.data.rows.records import Record
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.file_formats import open_raw
from ftpipe.data.sources.headers import Header, extent
from ftpipe.data.sources.readers import cell_text, sheet_header, table_row
from ftpipe.data.sources.workbooks import read_sheet, row_cells, sheet_rows, style_of
from ftpipe.pipeline.atomic_files import SCRATCH_SUFFIX
from ftpipe.pipeline.errors import InputError

_MOST_ROWS, _MOST_CHARACTERS, _MOST_DIGITS = 1_048_576, 32_767, 15
# More empty rows in a row than this are not part of the table.
_LONGEST_GAP = 1000
_DATE_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
# Earlier dates are counted differently by each program, or not at all.
_FIRST_DAY = date(1900, 3, 1)
# The characters that XML cannot hold, and text that looks like the escape for one.
_ESCAPED = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")
_ERROR, _FORMULA = re.compile(r"<(?:\w+:)?v>(#[^<]*)"), re.compile(r"<(?:\w+:)?f\b[^>]*>([^<]+)")
_ANY_FORMULA = re.compile(r"<(\w+:)?f\b")
_SPANS = re.compile(r"""\sspans\s*=\s*["'][^"']*["']""")
_DIMENSION = re.compile(r"""(<(?:\w+:)?dimension\s+ref\s*=\s*["'][A-Z]+\d+:)([A-Z]+)""")


class SheetTable(InputTable):
    header: Header

    def __init__(self, source: Source, number: int, expected: Collection[str]) -> None:
        super().__init__(source, number, expected)
        self.sheet = read_sheet(self.location, source.sheet, expected)
        self.header = sheet_header(self.sheet, expected, self.location)
        # A formula without a result, or with an error, takes up its row and its column too.
        width = max([self.sheet.width, *(column + 1 for _, column in self._without_values)])
        self._names = unique_names(self.header.cells, width)
        filled = {*self.sheet.values, *(row for row, _ in self._without_values)}
        pairs = pairwise([self.header.line - 1, *sorted(row for row in filled if row >= self.header.line)])
        gaps = (range(before + 1 if row - before <= _LONGEST_GAP else row, row + 1) for before, row in pairs)
        self._rows = list(chain.from_iterable(gaps))

    def entries(self) -> Iterator[Entry]:
        for row in self._rows:
            cells = self.sheet.texts.get(row, [])
            is_row = extent(cells) and not self.header.is_repeated_by(cells)
            yield Entry(row + 1, table_row(self._names, cells, self.header) if is_row else None)

    def values(self, entry: Entry) -> Record:
        row = entry.line - 1
        values = [self._value(row, column) for column in range(len(self._names))]
        size = max((at for at, value in enumerate(values, 1) if value is not None), default=0)
        return dict(zip(self._names[: max(self.header.width, size)], values, strict=False))

    @cached_property
    def _without_values(self) -> dict[tuple[int, int], str]:
        """Return the errors, such as #N/A, and the formulas that were never computed. Both are read as blank."""
        found: dict[tuple[int, int], str] = {}
        if not self.sheet.part:
            return found
        with open_raw(self.location) as file, ZipFile(file) as package:
            xml = package.read(self.sheet.part).decode()
        for number, row in sheet_rows(xml) if _ERROR.search(xml) or _FORMULA.search(xml) else ():
            for column, cell in row_cells(row):
                if error := _ERROR.search(cell[0]):
                    found[number, column] = error[1]
                elif (formula := _FORMULA.search(cell[0])) and 't="str"' not in cell["attributes"]:
                    found[number, column] = f"={unescape(formula[1])}"
        return found

    def _value(self, row: int, column: int) -> Any:
        if column >= len(self.sheet.values.get(row, ())):
            return self._without_values.get((row, column))
        value, text = self.sheet.values[row][column], self.sheet.texts[row][column]
        if isinstance(value, str):
            return cell_text(value) or self._without_values.get((row, column))
        if isinstance(value, float) and value.is_integer() and abs(value) < 10**_MOST_DIGITS:
            # A code such as 007 is stored as a number, of which only its format keeps the zeros.
            value = text if re.fullmatch(r"0\d+", text) else int(value)
        code = self.sheet.formats.get((row, column))
        return Formatted(value, code) if code and not isinstance(value, str) else value

    def can_copy(self, suffix: str, *, has_each_row_once: bool) -> bool:
        # Formulas and charts refer to rows by their numbers.
        return bool(self.sheet.part) and self.location.lower().endswith(suffix) and has_each_row_once

    def write_copy(self, path: Path, added: Added) -> None:
        with open_raw(self.location) as file, ZipFile(file) as original, ZipFile(path, "w") as copy:
            for part in original.infolist():
                content = original.read(part)
                copy.writestr(
                    part, self._widened(content.decode(), added) if part.filename == self.sheet.part else content
                )

    def _widened(self, xml: str, added: Added) -> str:
        answers = zip(self._rows, added.read(), strict=False)
        new = {self.header.line - 1: list(added.columns)} | {row: cells for row, (cells,) in answers}
        # A formula takes up its column even if its result is blank.
        formulas = (each for _, row in sheet_rows(xml) if _ANY_FORMULA.search(row[0]) for each in row_cells(row))
        first = max([len(self._names), *(column + 1 for column, cell in formulas if _ANY_FORMULA.search(cell[0]))])
        pieces, done = [], 0
        for number, row in sheet_rows(xml):
            if any(cell is not None for cell in new.get(number, ())):
                pieces += [
                    xml[done : row.start()],
                    _row_with(row, number, first, new[number], number < self.header.line),
                ]
                done = row.end()
        last = _letters(first + len(added.columns) - 1)
        whole = "".join(pieces) + xml[done:]
        return _DIMENSION.sub(
            lambda found: found[1] + max(found[2], last, key=lambda each: (len(each), each)), whole, 1
        )


def _row_with(row: re.Match[str], number: int, first: int, values: list[Any], is_header: bool) -> str:
    """Return a row's XML with `values` from the column `first` on, in place of any empty cells there."""
    prefix, own = row["prefix"], dict(row_cells(row))
    cells = {column: cell[0] for column, cell in own.items()}
    for column, value in enumerate(values, first):
        # A new name looks like the one before it.
        model = own[max(at for at in own if at < first)] if is_header else own.get(column)
        if value is not None:
            attributes = f'r="{_letters(column)}{number + 1}" s="{style_of(model) if model else 0}"'
            cells[column] = _cell_xml(prefix, attributes, value)
    content = "".join(cells[column] for column in sorted(cells))
    return f"<{prefix}row{_SPANS.sub('', row['attributes'])}>{content}</{prefix}row>"


def _cell_xml(prefix: str, attributes: str, value: str | float | bool) -> str:
    if not isinstance(value, str):
        kind, number = ("b", int(value)) if isinstance(value, bool) else ("n", value)
        return f'<{prefix}c {attributes} t="{kind}"><{prefix}v>{number!r}</{prefix}v></{prefix}c>'
    _check_length(value)
    text = escape(_ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value), {"\r": "&#13;"})
    inline = f'<{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is>'
    return f'<{prefix}c {attributes} t="inlineStr">{inline}</{prefix}c>'


def _letters(column: int) -> str:
    from xlsxwriter.utility import xl_col_to_name

    return str(xl_col_to_name(column))


def check_fits_a_sheet(rows: Iterable[Record], total: int) -> None:
    """Refuse input that a new workbook cannot hold. `total` counts the rows of the output."""
    if total > _MOST_ROWS:
        raise InputError(f"A sheet holds {_MOST_ROWS:,} rows, and these are more. Use --out FILE.csv or FILE.jsonl.")
    for row in rows:
        for value in row.values():
            _check_length(cell_of(value))


def _check_length(text: str) -> None:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"A workbook holds {_MOST_CHARACTERS:,} characters in a cell, and {text[:40]!r}… is longer. "
            "Use --out FILE.csv or FILE.jsonl; what has been predicted is kept."
        )


class _AllDigits(float):
    """A number that xlsxwriter writes in full. It would cut a float's 17 digits to 16."""

    def __format__(self, _: str) -> str:
        return repr(float(self))


def write_workbook(sheet_name: str | None, path: Path, table: Converted, added: Added) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    names = [*table.columns, *added.columns]
    rows = chain(table.heading_with(added), ([row.get(name) for name in names] for row in table.read()))
    # xlsxwriter's own files go beside the output, so that only that disk can be full, and are named as scratch is.
    suffix, content = f".{os.getpid()}{SCRATCH_SUFFIX}", BytesIO()
    with TemporaryDirectory(suffix, path.name, path.parent, ignore_cleanup_errors=True) as folder:
        try:
            with Workbook(content, {"constant_memory": True, "tmpdir": folder}) as book:
                _write_sheet(book, sheet_name, rows)
        except FileCreateError as error:
            (cause,) = error.args
            # It has left its archive open, which must be closed before `content` is.
            clear_frames(cause.__traceback__)
            raise cause from None
    path.write_bytes(content.getbuffer())


def _write_sheet(book: Any, name: str | None, rows: Iterable[Sequence[Any]]) -> None:
    sheet, style = book.add_worksheet(name), cache(lambda code: code and book.add_format({"num_format": code}))
    for at, values in enumerate(rows):
        for column, given in enumerate(values):
            if (value := _sheet_value(plain(given))) is None:
                continue
            if not isinstance(value, str):
                code = given.code if isinstance(given, Formatted) else _DATE_FORMATS.get(type(value))
                sheet.write(at, column, value, style(code))
                continue
            _check_length(value)
            if value.startswith("<r>") and value.endswith("</r>"):
                # xlsxwriter would take this text for its own markup.
                sheet.write_rich_string(at, column, value[0], value[1], value[2:])
            else:
                # `write` would take some texts for formulas or links.
                sheet.write_string(at, column, value)


def _sheet_value(value: Any) -> Any:
    """Return a value as a number, a date or a truth value if a sheet can hold it exactly, and otherwise as text."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, float) and isfinite(value) and Decimal(cell_of(value)) == Decimal(repr(float(value))):
        return _AllDigits(value)
    if isinstance(value, int | Decimal) and len(Decimal(value).as_tuple().digits) <= _MOST_DIGITS:
        return _AllDigits(value) if isinstance(value, Decimal) else value
    if isinstance(value, date | time | timedelta) and _is_sheet_time(value):
        return value.to_pydatetime() if hasattr(value, "to_pydatetime") else value
    return cell_of(value)


def _is_sheet_time(value: Any) -> bool:
    """Return whether a date or time has no zone, nothing below a millisecond, and is not too early."""
    is_finer = getattr(value, "nanosecond", 0) or getattr(value, "microsecond", 0) % 1000
    if isinstance(value, timedelta):
        return type(value) is timedelta and value >= timedelta() and not value.microseconds % 1000
    is_early = isinstance(value, date) and value.toordinal() < _FIRST_DAY.toordinal()
    return not (is_finer or is_early or getattr(value, "tzinfo", None))
