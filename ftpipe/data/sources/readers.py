"""Reading the rows of a JSON, CSV, workbook or plain-text file in order. Every table cell stays text."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from ftpipe.data.rows.records import CONTINUES, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Payload, broken_row, normalise_name
from ftpipe.data.rows.split_marks import is_split_word
from ftpipe.data.sources.file_formats import TYPED_FORMATS, open_text
from ftpipe.data.sources.headers import (
    ROWS_COMPARED,
    Header,
    check_header,
    find_header,
    header_among,
    header_note,
    repeated_names,
    rows_in,
)
from ftpipe.data.sources.workbooks import Sheet, read_sheet
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count

# A text file is handed on in pieces, so that a large one is shuffled, bounded and tokenized in parallel like rows.
_PIECE_CHARACTERS = 1 << 18

_DECODER, _ENCODER = json.JSONDecoder(), json.JSONEncoder(ensure_ascii=False)
_SPACE = re.compile(r"\s*")
# An object that holds the rows. pandas' orient="table" puts a schema before them.
_WRAPPER = re.compile(
    r'\s*\{\s*(?:"schema"\s*:(?s:.{,100000}?)"pandas_version"[^}]*\}\s*,\s*)?'
    r'"(?:data|rows|records|examples|items|train)"\s*:\s*\['
)
_LIST_OF_OBJECTS = re.compile(r'"([^"\\]*)"\s*:\s*\[\s*(?=\{)')
_HEAD_CHARACTERS = 1 << 20

# A cell that a spreadsheet would run as a formula. Leading apostrophes match too, so that escaping can be undone. A
# signed number is no formula.
_FORMULA = re.compile(r"'*(?![-+]?\d*\.?\d+([eE][-+]?\d+)?\Z)([\t\r]|\s*[-+=@＝＋－＠])")
# A symbol between apostrophes, as in '+' or '--force', which is text and no escaped formula.
_QUOTED_SYMBOL = re.compile(r"'[^\s']+'(?!\w)")


def read_rows(
    location: str, file_format: str, encoding: str, sheet: str | None, expected: Collection[str]
) -> Iterator[tuple[int, Payload]]:
    """Yield each row of a data file with its line number, or its row number if the format has no lines.

    `expected` column names help to find a table's header.
    """
    if file_format == "workbook":
        yield from _sheet_rows(read_sheet(location, sheet, expected), expected, location)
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
            yield from _csv_rows(file, csv_header(location, encoding, expected), location)
        elif is_json_lines(head_of(location, encoding)):
            yield from _json_lines(file)
        else:
            # JSON has line breaks between its tokens only, so a row fits one line unchanged.
            rows = ((line, text.replace("\n", " ")) for line, _, text in json_values(file, location) if text)
            yield from ((line, text.encode(errors="surrogateescape")) for line, text in rows)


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
    first = lines[0].strip()
    if _WRAPPER.match(head) and (first.endswith("[") or not any(line.startswith("{") for line in lines[1:])):
        return False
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


def json_values(file: IO[str], location: str) -> Iterator[tuple[int, str, str]]:
    """Yield the items of a JSON array, or consecutive top-level objects, without loading the whole file.

    Each comes with its line and the text before it. What follows the last one comes before empty items.
    """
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
                break
        else:
            yield scanner.value()
    yield from scanner.rest()


def further_lists(location: str, encoding: str) -> list[str]:
    """Return the keys under which a JSON object holds more rows like those of its first list, which alone is read."""
    if not _WRAPPER.match(head := head_of(location, encoding)) or is_json_lines(head):
        return []
    last, rest = "", []
    with open_text(location, encoding) as file:
        for _, before, text in json_values(file, location):
            last = text or last
            rest += [] if text else [before]
    columns, text, keys = json.loads(last or "{}"), "".join(rest), []
    for found in _LIST_OF_OBJECTS.finditer(text) if isinstance(columns, dict) else ():
        with suppress(ValueError, RecursionError):
            if 2 * len(_DECODER.raw_decode(text, found.end())[0].keys() & columns.keys()) > len(columns):
                keys.append(found[1])
    return list(dict.fromkeys(keys))


class _JsonScanner:
    def __init__(self, file: IO[str], location: str) -> None:
        self._file, self._location = file, location
        self.text = file.read(_HEAD_CHARACTERS)
        self._position, self._line = 0, 1
        # The text since the last value.
        self._passed = ""

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            space: Any = _SPACE.match(self.text, self._position)
            self.advance(space.end() - self._position)
            if self._position < len(self.text) or not self._read_more():
                return self.text[self._position : self._position + 1]

    def advance(self, characters: int) -> None:
        passed = self.text[self._position : self._position + characters]
        self._line += passed.count("\n")
        self._passed += passed
        self._position += characters

    def rest(self) -> Iterator[tuple[int, str, str]]:
        yield self._line, self._passed + self.text[self._position :], ""
        while more := self._file.read(_HEAD_CHARACTERS):
            yield self._line, more, ""

    def value(self) -> tuple[int, str, str]:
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
        row = self._line, self._passed, self.text[self._position : end]
        self.advance(end - self._position)
        self._passed = ""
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


def csv_header(location: str, encoding: str, expected: Collection[str]) -> Header:
    header = find_header(head := head_of(location, encoding), expected)
    rows = (cells for line, cells in rows_in(head, header.delimiter) if line > header.last_line)
    check_header(header, rows, expected, f"{location}, line {header.line}")
    return header


def sheet_header(sheet: Sheet, expected: Collection[str], location: str) -> Header:
    header = header_among([sheet.texts.get(row, []) for row in range(ROWS_COMPARED)], expected)
    rows = (cells for _, cells in sheet.texts_below(header.line))
    check_header(header, rows, expected, f"{location}, row {header.line}")
    return header


def table_note(
    location: str, file_format: str, encoding: str, sheet: str | None, expected: Collection[str]
) -> str | None:
    """Return what the user must be told about the lines or sheets that are not read as rows, if anything."""
    if file_format == "csv":
        header = csv_header(location, encoding, expected)
        return header_note(header, expected, f"{location}, line {header.line}")
    if file_format == "workbook":
        header = sheet_header(read := read_sheet(location, sheet, expected), expected, location)
        note = header_note(header, expected, f"{location}, row {header.line}")
        if not read.unread:
            return note
        unread = f"Of {location}, the sheet {read.name} is read, and not {', '.join(read.unread)}."
        return f"{unread} data.subset names another. {note or ''}".strip()
    return None


def _column_names(header: Header, place: str) -> list[str]:
    if repeated := repeated_names(header.cells):
        raise InputError(f"{place} {header.line}: two columns are named {repeated[0]}. Rename one.")
    names = [normalise_name(cell_text(cell)) for cell in header.cells[: header.width]]
    # Before the first name stand a sheet's empty columns, or the row numbers of pandas or R.
    return [name or (f"unnamed:_{at}" if any(names[:at]) else "") for at, name in enumerate(names)]


def _csv_rows(file: IO[str], header: Header, location: str) -> Iterator[tuple[int, bytes]]:
    names = _column_names(header, f"{location}, line")
    for line, cells, problem in csv_records(
        islice(bounded_lines(file, location), header.last_line, None), header, location
    ):
        if problem:
            yield line, broken_row(problem)
        elif any(map(str.strip, cells)) and not header.is_repeated_by(cells):
            yield line, table_row(names, cells, header)


def csv_records(lines: Iterable[str], header: Header, location: str) -> Iterator[tuple[int, list[str], str | None]]:
    """Parse the lines below a header. Yield each row's line, and its cells or why they cannot be told apart."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        line = header.last_line + reader.line_num + 1
        # The limit belongs to the whole process, so it is raised only while a row is read.
        usual_limit = csv.field_size_limit(MAX_ROW_BYTES)
        try:
            cells, problem = next(reader, None), None
        except csv.Error as error:
            quoting = (
                f"the row's quotes do not pair up ({error}); a cell that holds quotes must be quoted, and they doubled"
            )
            cells, problem = [], TOO_LARGE if "field limit" in str(error) else quoting
            if header.last_line + reader.line_num > line:
                raise InputError(f"{location}, line {line}: {problem}. Later rows cannot be told apart.") from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        yield line, cells, problem


def joined_lines(location: str, encoding: str, expected: Collection[str]) -> range | None:
    """Return the first lines of a tab-separated file that each look like a whole row, but that quotes join into one."""
    if (header := csv_header(location, encoding, expected)).delimiter != "\t" or header.width < 2:
        return None
    with open_text(location, encoding) as file:
        # Many programs write tabs without any quoting, so that a cell may well begin with a quote.
        for line, cells, _ in csv_records(
            islice(bounded_lines(file, location), header.last_line, None), header, location
        ):
            parts = [part.split("\t") for part in "\t".join(cells).split("\n")]
            if parts[1:] and all(len(part) == len(header.cells) and part[0].strip() for part in parts):
                return range(line, line + len(parts))
    return None


def bounded_lines(file: IO[str], location: str) -> Iterator[str]:
    """Yield a file's lines, and refuse a line over the size limit without reading all of it into memory."""
    for number, line in enumerate(iter(lambda: file.readline(2 * MAX_ROW_BYTES), ""), 1):
        if len(line) == 2 * MAX_ROW_BYTES:
            raise InputError(f"{location}, line {number}: {TOO_LARGE}. Shorten or remove it.")
        yield line


def _sheet_rows(sheet: Sheet, expected: Collection[str], location: str) -> Iterator[tuple[int, bytes]]:
    header = sheet_header(sheet, expected, location)
    names = _column_names(header, f"{location}, row")
    for number, cells in sheet.texts_below(header.line):
        if any(map(str.strip, cells)) and not header.is_repeated_by(cells):
            yield number, table_row(names, cells, header)


def table_row(names: Sequence[str], cells: Sequence[str], header: Header) -> bytes:
    """Return a table's row as JSON, or a broken row if it has too few cells or some beyond the `names`."""
    if len(cells) < header.width or any(map(str.strip, cells[len(names) :])):
        quoting = f"a cell that holds {header.delimiter!r} or a line break must be in quotes"
        fix = quoting if header.delimiter else "name each column"
        if len(cells) < header.width:
            fix = f"an empty cell needs its separator too, and {fix}"
        return broken_row(f"the row has {count(len(cells), 'cell')} and the header {header.width}; {fix}")
    record = {name: cell_text(cell) for name, cell in zip(names, cells, strict=False) if name}
    if not all(names):
        # pandas' index has no name, and after pd.concat({"train": ..., "test": ...}) it says which rows are which.
        unnamed = (at for at, name in enumerate(names) if not name)
        record |= {f"unnamed:_{at}": cells[at] for at in unnamed if is_split_word(cells[at])}
    return _ENCODER.encode(record).encode(errors="surrogateescape")


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula. `cell_text` takes it off."""
    if not _FORMULA.match(cell) or _QUOTED_SYMBOL.match(cell):
        return cell
    return f"''{cell}" if _QUOTED_SYMBOL.match(f"'{cell}") else f"'{cell}"


def cell_text(cell: str) -> str:
    """Return a table's cell without the apostrophe that keeps a spreadsheet from running it as a formula."""
    if cell[:1] != "'" or not _FORMULA.match(cell) or _QUOTED_SYMBOL.match(cell):
        return cell
    return cell[2:] if _QUOTED_SYMBOL.match(cell, 1) else cell[1:]
