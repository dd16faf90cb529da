"""Reading the rows of a JSON, CSV, workbook or plain-text file in order. Every table cell stays text."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from itertools import islice
from typing import IO, Any

from ftpipe.data.rows.records import (
    CONTINUES,
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    PREDICTION,
    TOO_DEEP,
    TOO_LARGE,
    Payload,
    broken_row,
    normalise_name,
)
from ftpipe.data.sources.file_formats import TYPED_FORMATS, open_raw, open_text
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.progress import count

# A text file is handed on in pieces, so that a large one is shuffled, bounded and tokenized in parallel like rows.
_PIECE_CHARACTERS = 1 << 18

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*\[')
_HEAD_CHARACTERS = 1 << 20

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 30

# A cell that a spreadsheet would run as a formula. Leading apostrophes match too, so that escaping can be undone. A
# signed number is no formula.
_FORMULA = re.compile(r"'*(?![-+]?\d*\.?\d+([eE][-+]?\d+)?\Z)([\t\r]|\s*[-+=@＝＋－＠])")


def read_rows(
    location: str, file_format: str, encoding: str, sheet: str | None, expected: Collection[str], as_written: bool
) -> Iterator[tuple[int, Payload]]:
    """Yield each row of a data file with its line number, or its row number if the format has no lines.

    `expected` column names help to find a table's header. `as_written` keeps the column names from being normalised.
    """
    if file_format == "workbook":
        yield from _workbook_rows(location, sheet, expected, as_written)
        return
    if file_format in TYPED_FORMATS:
        from ftpipe.data.sources import arrow

        batches = arrow.batches(location, file_format)
        yield from enumerate((record for batch in batches for record in arrow.records(batch)), 1)
        return
    with open_text(location, encoding) as file:
        if file_format == "text":
            yield from _text_pieces(file)
        elif file_format == "csv":
            header = find_header(head_of(location, encoding), expected)
            yield from _csv_rows(file, header, location, as_written)
        elif is_json_lines(head_of(location, encoding)):
            yield from _json_lines(file)
        else:
            yield from _json_values(file, location)


def head_of(location: str, encoding: str) -> str:
    with open_text(location, encoding) as file:
        return file.read(_HEAD_CHARACTERS)


def _text_pieces(file: IO[str]) -> Iterator[tuple[int, bytes]]:
    line, piece = 1, file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS)
    while piece:
        following = file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS)
        row = {"text": piece, CONTINUES: True} if following else {"text": piece}
        yield line, json.dumps(row, ensure_ascii=False).encode(errors="surrogateescape")
        line, piece = line + piece.count("\n"), following


def is_json_lines(head: str) -> bool:
    """Tell from the start of a file whether it is JSON Lines, and not an array or objects that span lines."""
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()]
    if not lines:
        return True
    if _WRAPPER.match(head) and not any(line.startswith("{") for line in lines[1:]):
        return False
    first = lines[0].strip()
    if first.startswith("["):
        # A whole array on each line is a conversation on each line.
        return len(lines) > 1 and first.endswith("]") and lines[1].startswith("[")
    # Rows that span lines are indented. Anything else is read by line, so that a broken line is just a broken row.
    spans_lines = first.startswith("{") and not first.endswith("}") and len(lines) > 1 and lines[1][0] in ' \t"'
    return not spans_lines and not first.endswith("},")


def _json_lines(file: IO[str]) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
        if len(line) == MAX_ROW_BYTES and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_BYTES)
            yield number, broken_row(TOO_LARGE)
        elif line.strip():
            yield number, line.strip().encode(errors="surrogateescape")


def _json_values(file: IO[str], location: str) -> Iterator[tuple[int, bytes]]:
    """Yield the items of a JSON array, or consecutive top-level objects, without loading the whole file."""
    # ijson is not used: it refuses the NaN that Python writes, and turns a lone surrogate into "?".
    scanner = _JsonScanner(file, location)
    wrapper = _WRAPPER.match(scanner.text)
    if wrapper:
        scanner.advance(wrapper.end() - 1)
    while character := scanner.peek():
        if character == "[":
            scanner.advance(1)
            while (character := scanner.peek()) != "]":
                if not character:
                    raise scanner.error("the file ends before the array's closing ]")
                yield scanner.value()
            scanner.advance(1)
            if wrapper:
                return
        else:
            yield scanner.value()


class _JsonScanner:
    def __init__(self, file: IO[str], location: str) -> None:
        self._file, self._location = file, location
        self.text = file.read(_HEAD_CHARACTERS)
        self._position, self._line = 0, 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            space: Any = _SPACE.match(self.text, self._position)
            self.advance(space.end() - self._position)
            if self._position < len(self.text) or not self._read_more():
                return self.text[self._position : self._position + 1]

    def advance(self, characters: int) -> None:
        self._line += self.text.count("\n", self._position, self._position + characters)
        self._position += characters

    def value(self) -> tuple[int, bytes]:
        while True:
            try:
                _, end = _DECODER.raw_decode(self.text, self._position)
                break
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_off and len(self.text) - self._position > MAX_ROW_BYTES:
                    raise self.error(TOO_LARGE) from None
                if not (cut_off and self._read_more()):
                    self.advance(error.pos - self._position)
                    raise self.error(f"this is not valid JSON ({error.msg})") from None
            except ValueError:
                raise self.error("this is not valid JSON (a number has thousands of digits)") from None
        # JSON has line breaks between its tokens only, so the row fits one line unchanged.
        row = self._line, self.text[self._position : end].replace("\n", " ").encode(errors="surrogateescape")
        self.advance(end - self._position)
        if self.peek() == ",":
            self.advance(1)
        return row

    def error(self, cause: str) -> InputError:
        return InputError(
            f"{self._location}, line {self._line}: {cause}. Fix it there: rows that span lines cannot be skipped."
        )

    def _read_more(self) -> bool:
        more = self._file.read(max(_HEAD_CHARACTERS, len(self.text) - self._position))
        if more:
            self.text, self._position = self.text[self._position :] + more, 0
        return bool(more)


@dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    cells: list[str]


def find_header(head: str, expected: Collection[str]) -> Header:
    lines = head.split("\n")[:_HEADER_WITHIN_LINES]
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader(io.StringIO(line), delimiter=delimiter, skipinitialspace=True), [])
                candidates.append(Header(number, delimiter, cells))
    return _best_header(candidates, expected)


def _best_header(candidates: list[Header], expected: Collection[str]) -> Header:
    """Choose the row that looks most like a table's header, mainly by how many `expected` column names it has."""

    def fitness(header: Header) -> tuple[int, int, int]:
        names = {normalise_name(cell) for cell in header.cells} - {""}
        known = sum(name in expected for name in names)
        return known, len(names) if known else min(len(names), 2), -header.lines_above

    return max(candidates, key=fitness, default=Header(0, ",", []))


def _column_names(header: Header, location: str, as_written: bool) -> list[str]:
    names, place = [normalise_name(cell) for cell in header.cells], f"{location}, line {header.lines_above + 1}"
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place}: the table has over {MAX_COLUMNS:,} columns. Save only those to train on.")
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(f"{place}: two columns are named {repeated[0]}. Rename one.")
    if not as_written:
        return names
    # An index column has no name, so it gets the one that pandas gives it. Empty cells after the last name stay empty.
    cells = [cell.strip() for cell in header.cells]
    return [f"Unnamed: {at}" if not cell and any(names[at:]) else cell for at, cell in enumerate(cells)]


def _csv_rows(file: IO[str], header: Header, location: str, as_written: bool) -> Iterator[tuple[int, bytes]]:
    names, lines = _column_names(header, location, as_written), _bounded_lines(file, location)
    # Only predict's own output has formulas escaped by `escape_formula`.
    is_predicted = PREDICTION in names and not as_written
    header_line = "".join(islice(lines, header.lines_above, header.lines_above + 1))
    spaced = len(names) > 1 and header_line.count(f"{header.delimiter} ") == len(names) - 1
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = header.lines_above + reader.line_num + 2
        # The limit belongs to the whole process, so it is raised only while a row is read.
        usual_limit = csv.field_size_limit(MAX_ROW_BYTES)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            quoting = (
                f"the row's quotes do not pair up ({error}); a cell that holds quotes must be quoted, and they doubled"
            )
            cause = TOO_LARGE if "field limit" in str(error) else quoting
            if header.lines_above + reader.line_num + 1 > line:
                raise InputError(f"{location}, line {line}: {cause}. Later rows cannot be told apart.") from None
            yield line, broken_row(cause)
            continue
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if any(cell.strip() for cell in cells) and cells != header.cells:
            yield line, _row_of(names, list(map(unescape_formula, cells)) if is_predicted else cells, header.delimiter)


def _bounded_lines(file: IO[str], location: str) -> Iterator[str]:
    """Yield a file's lines, and refuse a line over the size limit without reading all of it into memory."""
    for number, line in enumerate(iter(lambda: file.readline(2 * MAX_ROW_BYTES), ""), 1):
        if len(line) == 2 * MAX_ROW_BYTES:
            raise InputError(f"{location}, line {number}: {TOO_LARGE}. Shorten or remove it.")
        yield line


def _row_of(names: list[str], cells: list[str], delimiter: str = "") -> bytes:
    last_named = max((position for position, name in enumerate(names, 1) if name), default=0)
    if len(cells) < last_named or any(cell.strip() for cell in cells[last_named:]):
        fix = f"a cell that holds {delimiter!r} or a line break must be in quotes" if delimiter else "name each column"
        return broken_row(f"the row has {count(len(cells), 'cell')} and the header {last_named}; {fix}")
    record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return json.dumps(record, ensure_ascii=False).encode(errors="surrogateescape")


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _workbook_rows(
    location: str, sheet: str | None, expected: Collection[str], as_written: bool
) -> Iterator[tuple[int, bytes]]:
    rows = [list(map(_cell_text, row)) for row in _sheet_cells(location, sheet)]
    header = _best_header([Header(at, "", cells) for at, cells in enumerate(rows[:_HEADER_WITHIN_LINES])], expected)
    names = _column_names(header, location, as_written)
    for number, cells in enumerate(rows[header.lines_above + 1 :], header.lines_above + 2):
        if any(cell.strip() for cell in cells) and cells != header.cells:
            yield number, _row_of(names, cells)


def _sheet_cells(location: str, sheet: str | None) -> list[list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open_raw(location) as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names if sheet in (None, name)}
    except CalamineError as error:
        raise InputError(
            f"{location} is not a whole workbook ({first_line(error)}). Save it again, without a password."
        ) from None
    filled = [name for name, each in sheets.items() if each.height]
    if len(filled) > 1 or not sheets:
        problem = f"has no sheet {sheet}" if sheet else "has several sheets"
        raise InputError(f"{location} {problem}. Name one with data.subset: {', '.join(filled or book.sheet_names)}.")
    return sheets[filled[0]].to_python(skip_empty_area=False) if filled else []


def _cell_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # A spreadsheet keeps 15 digits, and stores 5 as 5.0.
        return f"{cell:.15g}"
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
