"""Finding the header of a CSV file or a sheet: its line, its separator and the title lines above it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from statistics import median_high

from ftpipe.data.rows.records import MAX_COLUMNS, normalise_name
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import shortened

DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w\n"])"?[,;\t]*\n', re.IGNORECASE)
_HEADER_WITHIN_ROWS = 30
ROWS_COMPARED = 60
# The share of rows that must have as many cells as the header, for a separator to be believed.
_MOST_ROWS = 0.8
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
_SENTENCE = re.compile(r"\S+(\s+\S+){3,}|.*[.?!。？！]", re.DOTALL)


@dataclass(frozen=True)
class Header:
    cells: Sequence[str] = ()
    # The rows above it: title lines and blank ones, but not a `sep=` line.
    above: Sequence[Sequence[str]] = ()
    # The first and the last line that it takes up, from 1.
    line: int = 1
    last_line: int = 1
    # Empty for a sheet.
    delimiter: str = ""
    # Whether a space follows each separator, and whether Excel's `sep=` line names the separator.
    is_spaced: bool = False
    is_declared: bool = False

    @cached_property
    def width(self) -> int:
        """Count the cells up to the last one with a name."""
        return extent(self.cells)

    def is_repeated_by(self, cells: Sequence[str]) -> bool:
        """Return whether a row is this header again, as in files that were joined."""
        return cells == self.cells and len(cells) > 1


def extent(cells: Sequence[str]) -> int:
    """Count a row's cells without the empty ones at its end, with which a spreadsheet pads it."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def find_header(head: str, expected: Collection[str]) -> Header:
    """Find the separator and the header in `head`, the start of a CSV file. `expected` column names help."""
    if declared := _SEPARATOR_LINE.match(head):
        header, _ = _header_with(declared[1], head[declared.end() :], expected)
        return replace(header, line=header.line + 1, last_line=header.last_line + 1, is_declared=True)

    def fitness(found: tuple[Header, float]) -> tuple[int, bool, float, int, int]:
        header, share = found
        # The wrong separator can cut a known name out of any row.
        known = known_names(header.cells, expected) if share >= 0.5 or not any(map(extent, header.above)) else 0
        return known, header.width > 1 and share >= _MOST_ROWS, share, -header.line, header.width

    return max((_header_with(each, head, expected) for each in DELIMITERS), key=fitness)[0]


def rows_in(head: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows at the start of a CSV file, each with the line on which it ends."""
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        yield from ((reader.line_num, cells) for cells in reader)


def _header_with(delimiter: str, head: str, expected: Collection[str]) -> tuple[Header, float]:
    """Return the header under one separator, and the share of the rows below it that have as many cells."""
    numbered = list(islice(rows_in(head, delimiter), ROWS_COMPARED)) or [(1, [])]
    rows = [cells for _, cells in numbered]
    header = header_among(rows, expected)
    at = len(header.above)
    before, last = numbered[at - 1][0] if at else 0, numbered[at][0]
    text = "\n".join(head.split("\n", last)[before:last])
    is_spaced = len(header.cells) > 1 and text.count(f"{delimiter} ") == len(header.cells) - 1
    fits = [header.width <= len(row) <= len(header.cells) for row in rows[at + 1 :] if extent(row)] or [True]
    header = replace(header, line=before + 1, last_line=last, delimiter=delimiter, is_spaced=is_spaced)
    return header, sum(fits) / len(fits)


def header_among(rows: Sequence[Sequence[str]], expected: Collection[str]) -> Header:
    """Choose the header among a table's first rows. Only rows that are narrower than the table can be titles."""
    filled = [at for at, cells in enumerate(rows[:ROWS_COMPARED]) if extent(cells)]
    if not filled:
        return Header(rows[0] if rows else ())
    width = median_high([extent(rows[at]) for at in filled[1:]] or [0])
    filled = [at for at in filled if at < _HEADER_WITHIN_ROWS] or filled[:1]
    first_full = next((at for at in filled if _is_full(rows[at], width)), filled[0])

    def fitness(at: int) -> tuple[int, bool, bool, int]:
        names = [cell.strip() for cell in rows[at] if cell.strip()]
        is_named = at == first_full and not any(map(_NUMBER.fullmatch, names))
        return known_names(names, expected), is_named, len(names) > 1, -at

    chosen = max((at for at in filled if at <= first_full), key=fitness)
    named = next((at for at in filled if known_names(rows[at], expected)), chosen)
    if named > chosen and _is_set_apart(rows, named, expected):
        chosen = named
    if _groups_columns(rows[chosen : chosen + 2], expected):
        chosen += 1
    return Header(rows[chosen], rows[:chosen], chosen + 1, chosen + 1)


def _is_full(cells: Sequence[str], width: int) -> bool:
    """Return whether a row spans the table. An index column has no name, and a title may have a date at its right."""
    return extent(cells) >= width and (not cells[0].strip() or 2 * _filled(cells) > width)


def _groups_columns(rows: Sequence[Sequence[str]], expected: Collection[str]) -> bool:
    """Return whether the first of two rows only heads groups of columns, which the second names one by one."""
    if len(rows) < 2 or known_names(rows[1], expected) < 2:
        return False
    return _filled(rows[0]) < _filled(rows[1]) == extent(rows[1]) and bool(rows[0][0].strip())


def _is_set_apart(rows: Sequence[Sequence[str]], at: int, expected: Collection[str]) -> bool:
    """Return whether the first row with known names begins a table, although what is above it is as wide."""
    above = [row for row in rows[:at] if extent(row)]
    follows_a_gap = not extent(rows[at - 1]) and any(map(extent, rows[at + 1 : at + 2]))
    if len(above) > 1:
        return follows_a_gap and known_names(rows[at], expected) > 1
    is_wider = _filled(above[0]) == 1 < _filled(rows[at]) and extent(above[0]) < extent(rows[at])
    return is_wider or (follows_a_gap and 2 * known_names(rows[at], expected) > _filled(rows[at]))


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def known_names(cells: Sequence[str], expected: Collection[str]) -> int:
    return sum(name in expected for name in set(map(normalise_name, cells)))


def check_header(header: Header, rows: Iterable[Sequence[str]], expected: Collection[str], place: str) -> None:
    """Refuse a table with too many columns, or one whose first row reads like the `rows` below it and would be lost."""
    if len(header.cells) > MAX_COLUMNS:
        raise InputError(f"{place}: the table has over {MAX_COLUMNS:,} columns. Save only those to train on.")
    names = {at: cell.strip() for at, cell in enumerate(header.cells) if cell.strip()}
    if not names or known_names(header.cells, expected):
        return
    later = (row for row in rows if not header.is_repeated_by(row))
    recurs = any(names.get(at) == cell.strip() for row in later for at, cell in enumerate(row))
    if recurs or all(_NUMBER.fullmatch(name) or _SENTENCE.fullmatch(name) for name in names.values()):
        raise InputError(
            f"{place} reads like a row, and not like the columns' names: {_quoted(header.cells)}. Put a line of names "
            "above it, such as prompt for the column of prompts and answer for that of answers. If these are the "
            "names, say which is which with data.columns.prompt=NAME and, to train, data.columns.answer=NAME."
        )


def header_note(header: Header, expected: Collection[str], place: str) -> str | None:
    """Say which title lines are skipped, or which line is taken for the header although no name in it is known."""
    if titles := [_quoted(row) for row in header.above if extent(row)]:
        return f"{place} holds the columns' names. Above it, and not read as rows: {'; '.join(titles)}."
    if header.width and not known_names(header.cells, expected):
        return f"{place} is taken for the columns' names: {_quoted(header.cells)}."
    return None


def _quoted(cells: Sequence[str]) -> str:
    return repr(shortened(", ".join(cell.strip() for cell in cells if cell.strip()), 80))


def repeated_names(cells: Sequence[str]) -> list[str]:
    return [name for name, times in Counter(map(normalise_name, cells)).items() if name and times > 1]
