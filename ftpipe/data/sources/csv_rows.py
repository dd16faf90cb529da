"""Rows of a CSV or TSV file. Every cell stays the text that was written."""

import csv
import io
import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

from ftpipe.data.formulas import PREDICTION, without_guard
from ftpipe.data.rows.records import MAX_COLUMNS, MAX_ROW_BYTES, TOO_LARGE, broken, normalise_name
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import count

_DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 30


@dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    cells: list[str]


def find_header(head: str, expected: Collection[str]) -> Header:
    lines = head.split("\n")[:HEADER_WITHIN_LINES]
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader(io.StringIO(line), delimiter=delimiter, skipinitialspace=True), [])
                candidates.append(Header(number, delimiter, cells))
    return fittest(candidates, expected)


def fittest(candidates: list[Header], expected: Collection[str]) -> Header:
    """Return the header with the most expected names, or else the most cells."""

    def fitness(header: Header) -> tuple[int, int, int]:
        names = {normalise_name(cell) for cell in header.cells} - {""}
        known = sum(name in expected for name in names)
        return known, len(names) if known else min(len(names), 2), -header.lines_above

    return max(candidates, key=fitness, default=Header(0, ",", []))


def column_names(header: Header, location: str, as_written: bool) -> list[str]:
    names, place = [normalise_name(cell) for cell in header.cells], f"{location}, line {header.lines_above + 1}"
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place}: the table has over {MAX_COLUMNS:,} columns. Save only those to train on.")
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise InputError(f"{place}: two columns are named {repeated[0]}. Rename one.")
    if not as_written:
        return names
    # An index has no name. This is the one that pandas gives it.
    return [cell or f"Unnamed: {at}" * any(names[at:]) for at, cell in enumerate(map(str.strip, header.cells))]


def _lines(file: IO[str], location: str) -> Iterator[str]:
    """Yield the lines, and never hold more of one than shows it to be over the limit."""
    for number, line in enumerate(iter(lambda: file.readline(2 * MAX_ROW_BYTES), ""), 1):
        if len(line) == 2 * MAX_ROW_BYTES:
            raise InputError(f"{location}, line {number}: {TOO_LARGE}. Shorten or remove it.")
        yield line


def csv_rows(file: IO[str], header: Header, location: str, as_written: bool) -> Iterator[tuple[int, bytes]]:
    names, lines = column_names(header, location, as_written), _lines(file, location)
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
            yield line, broken(cause)
            continue
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if any(cell.strip() for cell in cells) and cells != header.cells:
            yield line, row_of(names, list(map(without_guard, cells)) if is_predicted else cells, header.delimiter)


def row_of(names: list[str], cells: list[str], delimiter: str = "") -> bytes:
    last_named = max(position for position, name in enumerate(names) if name) + 1 if any(names) else 0
    if len(cells) < last_named or any(cell.strip() for cell in cells[last_named:]):
        fix = f"a cell that holds {delimiter!r} or a line break must be in quotes" if delimiter else "name each column"
        return broken(f"the row has {count(len(cells), 'cell')} and the header {last_named}; {fix}")
    record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return json.dumps(record, ensure_ascii=False).encode(errors="surrogateescape")
