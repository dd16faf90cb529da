"""Reading one sheet of a workbook: its cells' values, and their texts as the sheet shows them."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile, is_zipfile

from ftpipe.data.sources.file_formats import open_raw
from ftpipe.data.sources.headers import ROWS_COMPARED, header_among, known_names
from ftpipe.data.sources.number_formats import BUILT_IN, shown
from ftpipe.pipeline.errors import InputError, first_line

# An .xlsx sheet is searched as text: predict must give back its very bytes, and a parser is ten times slower.
_ROW, _CELL = (
    re.compile(rf"<(?P<prefix>(?:\w+:)?){tag}(?P<attributes>\s[^>]*?|)(?:/>|>(?P<content>.*?)</\1{tag}\s*>)", re.DOTALL)
    for tag in ("row", "c")
)
_REFERENCE = re.compile(r"""\sr\s*=\s*["']([A-Z]*)(\d+)""")
_ODS_TABLE, _ODS_OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office"))
_STYLE = re.compile(r"""\ss\s*=\s*["'](\d+)""")
_SEVERAL_SHEETS = (
    " To read more than one, list them: 'data.path=[{path:FILE,subset:SHEET},{path:FILE,subset:OTHER}]'. To evaluate "
    "on one, add 'data.eval_path=[{path:FILE,subset:SHEET}]'."
)


@dataclass(frozen=True)
class Sheet:
    name: str
    # From the cell A1 on, in rows of one length. An empty cell is "".
    values: list[list[Any]]
    # The workbook's other sheets with cells, if the user has named none.
    unread: Sequence[str] = ()
    # Of an .xlsx file: where it keeps the sheet, and the number format of each cell that has one, by row and column.
    part: str | None = None
    formats: dict[tuple[int, int], str] = field(default_factory=dict)
    # An .ods file stores the text of each number and date.
    stored_texts: dict[tuple[int, int], str] = field(default_factory=dict)
    # The first and the last cell of each merged range. An .ods file's are not known.
    merged: Sequence[tuple[tuple[int, int], tuple[int, int]]] = ()

    @cached_property
    def texts(self) -> list[list[str]]:
        def text(place: tuple[int, int], value: Any) -> str:
            return self.stored_texts.get(place) or shown(value, self.formats.get(place))

        texts = [[text((row, at), value) for at, value in enumerate(values)] for row, values in enumerate(self.values)]
        # A cell that is merged over several rows belongs to each of them that has other cells.
        for (first, column), (last, _) in self.merged:
            for cells in texts[first + 1 : last + 1]:
                if any(cells) and column < len(cells):
                    cells[column] = texts[first][column]
        return texts


def read_sheet(location: str, wanted: str | None, expected: Collection[str]) -> Sheet:
    """Read the sheet that is `wanted`, or else the only one with cells, or with `expected` column names."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open_raw(location) as file:
            book = CalamineWorkbook.from_filelike(file)
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names if wanted in (None, name)}
            filled = [name for name, each in sheets.items() if each.height]
            tables = [name for name in filled if _has_known_header(sheets[name], expected)] or filled
            if len(tables) > 1 or not sheets:
                problem = f"has no sheet {wanted}" if wanted else "has several sheets"
                names = ", ".join(filled or book.sheet_names)
                advice = "" if wanted else _SEVERAL_SHEETS
                raise InputError(f"{location} {problem}. Name one with data.subset: {names}.{advice}")
            if not filled:
                return Sheet("", [])
            values, unread = sheets[tables[0]].to_python(skip_empty_area=False), sorted({*filled} - {*tables})
            merged = sheets[tables[0]].merged_cell_ranges or ()
            return _with_formats(Sheet(tables[0], values, unread, merged=merged), file)
    except (CalamineError, BadZipFile, ElementTree.ParseError, KeyError, ValueError) as error:
        raise InputError(
            f"{location} is not a whole workbook ({first_line(error)}). Save it again, without a password."
        ) from None


def _has_known_header(sheet: Any, expected: Collection[str]) -> bool:
    rows = [list(map(shown, row)) for row in sheet.to_python(nrows=ROWS_COMPARED)]
    return known_names(header_among(rows, expected).cells, expected) > 0


def _with_formats(sheet: Sheet, file: IO[bytes]) -> Sheet:
    """Add what calamine does not read: how the sheet shows its numbers and dates."""
    if not is_zipfile(file):
        return sheet
    with ZipFile(file) as package:
        if "content.xml" in package.namelist():
            return replace(sheet, stored_texts=dict(_stored_texts(package, sheet.name)))
        part, codes = _part_of(package, sheet.name), _codes_by_style(package)
        rows = sheet_rows(package.read(part).decode()) if codes else ()
        cells = ((row, column, cell) for row, found in rows for column, cell in row_cells(found))
        formats = {(row, column): code for row, column, cell in cells if (code := codes.get(style_of(cell)))}
        return replace(sheet, part=part, formats=formats)


def _stored_texts(package: ZipFile, name: str) -> Iterator[tuple[tuple[int, int], str]]:
    def numbered(elements: Iterable[ElementTree.Element], axis: str) -> Iterator[tuple[range, ElementTree.Element]]:
        start = 0
        for each in elements:
            stop = start + int(each.get(f"{_ODS_TABLE}number-{axis}-repeated", 1))
            yield range(start, stop), each
            start = stop

    tables = ElementTree.fromstring(package.read("content.xml")).iter(f"{_ODS_TABLE}table")
    table = {each.get(f"{_ODS_TABLE}name"): each for each in tables}[name]
    for rows, row in numbered(table.iter(f"{_ODS_TABLE}table-row"), "rows"):
        for columns, cell in numbered(row, "columns"):
            if cell.get(f"{_ODS_OFFICE}value-type") not in (None, "string", "boolean"):
                text = "".join(piece for line in cell.iterfind("{*}p") for piece in line.itertext()).strip()
                yield from ((place, text) for place in product(rows, columns))


def _part_of(package: ZipFile, name: str) -> str:
    book, links = (
        ElementTree.fromstring(package.read(f"xl/{each}")) for each in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    sheet = {each.get("name"): each for each in book.iterfind(".//{*}sheet")}[name]
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _codes_by_style(package: ZipFile) -> dict[int, str]:
    if "xl/styles.xml" not in package.namelist():
        return {}
    styles = ElementTree.fromstring(package.read("xl/styles.xml"))
    own = {int(each.attrib["numFmtId"]): each.get("formatCode") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    numbers = [int(each.get("numFmtId", 0)) for each in styles.iterfind("{*}cellXfs/{*}xf")]
    codes = [own.get(number) or BUILT_IN.get(number) for number in numbers]
    return {style: code for style, code in enumerate(codes) if code and code.lower() not in ("general", "@")}


def sheet_rows(xml: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield each row element of an .xlsx sheet with its number, from 0."""
    number = -1
    for row in _ROW.finditer(xml):
        reference = _REFERENCE.search(row["attributes"])
        number = int(reference[2]) - 1 if reference else number + 1
        yield number, row


def row_cells(row: re.Match[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield each cell element of a row with its column, from 0."""
    column = -1
    for cell in _CELL.finditer(row["content"] or ""):
        reference = _REFERENCE.search(cell["attributes"])
        column = _column_number(reference[1]) if reference else column + 1
        yield column, cell


def style_of(cell: re.Match[str]) -> int:
    style = _STYLE.search(cell["attributes"])
    return int(style[1]) if style else 0


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
