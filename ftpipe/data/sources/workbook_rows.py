"""Rows of a spreadsheet. Each cell becomes text, as it would in a CSV file."""

from collections.abc import Collection, Iterator
from datetime import date, time
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from ftpipe.data.sources.csv_rows import HEADER_WITHIN_LINES, Header, column_names, fittest, row_of
from ftpipe.data.sources.opening import open_raw
from ftpipe.pipeline.errors import InputError, first_line


def workbook_rows(
    location: str, sheet: str | None, expected: Collection[str], as_written: bool
) -> Iterator[tuple[int, bytes]]:
    rows = [list(map(_text, row)) for row in _cells(location, sheet)]
    header = fittest([Header(at, "", cells) for at, cells in enumerate(rows[:HEADER_WITHIN_LINES])], expected)
    names = column_names(header, location, as_written)
    for number, cells in enumerate(rows[header.lines_above + 1 :], header.lines_above + 2):
        if any(cell.strip() for cell in cells) and cells != header.cells:
            yield number, row_of(names, cells)


def _cells(location: str, sheet: str | None) -> list[list[Any]]:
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


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # A spreadsheet keeps 15 digits, and stores 5 as 5.0.
        return f"{cell:.15g}"
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
