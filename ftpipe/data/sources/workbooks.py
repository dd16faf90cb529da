"""Reading one sheet of a workbook: its cells' values, and their texts as the sheet shows them."""

import posixpath
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from itertools import product, repeat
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
_ROW_NUMBER, _COLUMN_NAME = re.compile(r""" r=["'](\d+)["']"""), re.compile(r""" r=["']([A-Z]+)\d+["']""")
_PLACED = re.compile(r"""(<(?:\w+:)?(?:row|c)(?=\s)[^>]*?)\sr\s*=\s*["']\w+["']""")
_ODS_TABLE, _ODS_OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office"))
_STYLE = re.compile(r"""\ss\s*=\s*["'](\d+)""")
_MOST_CELLS, _MOST_UNPACKED_BYTES = 50_000_000, 4 << 30
_SEVERAL_SHEETS = (
    " To read more than one, list them: 'data.path=[{path:FILE,subset:SHEET},{path:FILE,subset:OTHER}]'. To evaluate "
    "on one, add 'data.eval_path=[{path:FILE,subset:SHEET}]'."
)
# A cell's row and column, from 0.
Place = tuple[int, int]


@dataclass(frozen=True)
class Sheet:
    name: str
    # The rows that have cells, by their numbers from 0, all from column A on and of one length. An empty cell is "".
    values: dict[int, list[Any]]
    # The workbook's other sheets with cells, if the user has named none.
    unread: Sequence[str] = ()
    # Of an .xlsx file: where it keeps the sheet, and the number format of each cell that has one, by row and column.
    part: str | None = None
    formats: dict[Place, str] = field(default_factory=dict)
    # An .ods file stores the text of each number and date.
    stored_texts: dict[Place, str] = field(default_factory=dict)
    # The first and the last cell of each merged range. An .ods file's are not known.
    merged: Sequence[tuple[Place, Place]] = ()

    @property
    def width(self) -> int:
        return len(next(iter(self.values.values()), ()))

    @cached_property
    def texts(self) -> dict[int, list[str]]:
        def text(place: Place, value: Any) -> str:
            return self.stored_texts.get(place) or shown(value, self.formats.get(place))

        texts = {row: [text((row, at), value) for at, value in enumerate(own)] for row, own in self.values.items()}
        # A cell that is merged over several rows belongs to each of them that has other cells.
        for (first, column), (last, _) in self.merged:
            for cells in filter(None, map(texts.get, range(first + 1, last + 1))):
                if any(cells) and column < len(cells):
                    cells[column] = texts[first][column] if first in texts else ""
        return texts

    def texts_below(self, line: int) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that have cells below this line, each with its own line. Lines count from 1."""
        return ((row + 1, cells) for row, cells in self.texts.items() if row >= line)


def read_sheet(location: str, wanted: str | None, expected: Collection[str]) -> Sheet:
    """Read the sheet that is `wanted`, or else the only one with cells, or with `expected` column names."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open_raw(location) as file:
            _check_unpacked_size(file, location)
            content, sparse = _without_gaps(file, wanted)
            book = CalamineWorkbook.from_filelike(content)
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names if wanted in (None, name)}
            filled = [name for name, each in sheets.items() if each.height]
            tables = [name for name in filled if _has_known_header(sheets[name], expected)] or filled
            if len(tables) > 1 or not sheets:
                problem = f"has no sheet {wanted}" if wanted else "has several sheets"
                names = ", ".join(filled or book.sheet_names)
                advice = "" if wanted else _SEVERAL_SHEETS
                raise InputError(f"{location} {problem}. Name one with data.subset: {names}.{advice}")
            if not filled:
                return Sheet("", {})
            (name,) = tables
            rows = sheets[name].to_python(skip_empty_area=False)
            values = _trimmed(_in_their_places(rows, sparse[name]) if name in sparse else _by_column(rows), location)
            merged = sheets[name].merged_cell_ranges or ()
            return _with_formats(Sheet(name, values, sorted({*filled} - {name}), merged=merged), file)
    except (CalamineError, BadZipFile, ElementTree.ParseError, KeyError, ValueError, zlib.error) as error:
        raise InputError(
            f"{location} is not a whole workbook ({first_line(error)}). Save it again as .xlsx, without a password."
        ) from None


def _check_unpacked_size(file: IO[bytes], location: str) -> None:
    if is_zipfile(file) and sum(part.file_size for part in ZipFile(file).infolist()) > _MOST_UNPACKED_BYTES:
        raise InputError(f"{location} unpacks to over the limit of {_MOST_UNPACKED_BYTES >> 30} GB. Save it as CSV.")


def _without_gaps(file: IO[bytes], wanted: str | None) -> tuple[IO[bytes], dict[str, str]]:
    """Return a workbook in whose sparse sheets the cells stand side by side, and those sheets' own XML by name.

    calamine takes memory for the whole rectangle around a sheet's cells, which one stray cell can make 500 GB.
    """
    sparse: dict[str, str] = {}
    if is_zipfile(file) and "xl/workbook.xml" in (package := ZipFile(file)).namelist():
        parts = {name: part for name, part in _parts_of(package).items() if wanted in (None, name)}
        sheets = ((name, package.read(part).decode(errors="replace")) for name, part in parts.items())
        if sparse := {name: xml for name, xml in sheets if _rectangle(xml) > len(xml)}:
            # A row or a cell without a reference follows the one before it.
            packed = {parts[name]: _PLACED.sub(r"\1", xml) for name, xml in sparse.items()}
            with ZipFile(file := BytesIO(), "w") as copy:
                for part in package.namelist():
                    copy.writestr(part, packed.get(part) or package.read(part))
    file.seek(0)
    return file, sparse


def _rectangle(xml: str) -> int:
    """Count the cells from A1 to a sheet's last row and last column."""
    last_row = max(map(int, _ROW_NUMBER.findall(xml)), default=0)
    return last_row * (1 + max(map(_column_number, set(_COLUMN_NAME.findall(xml))), default=0))


def _in_their_places(packed: list[list[Any]], xml: str) -> Iterator[tuple[int, dict[int, Any]]]:
    """Give the values that were read side by side their rows and columns again."""
    for (number, row), values in zip(sheet_rows(xml), packed, strict=False):
        yield number, {column: value for (column, _), value in zip(row_cells(row), values, strict=False) if value != ""}


def _by_column(rows: list[list[Any]]) -> Iterator[tuple[int, dict[int, Any]]]:
    for number, row in enumerate(rows):
        if row.count("") < len(row):
            yield number, {column: value for column, value in enumerate(row) if value != ""}


def _trimmed(cells: Iterable[tuple[int, dict[int, Any]]], location: str) -> dict[int, list[Any]]:
    """Turn each row's cells into a list, leaving out what is only white space below the table or to its right."""
    rows, width, widest, last = {}, 0, 0, -1
    for number, own in cells:
        if end := next((column + 1 for column in reversed(own) if str(own[column]).strip()), 0):
            last, (width, widest) = number, max((width, widest), (end, number))
        if own:
            rows[number] = own
    if len(rows) * width > _MOST_CELLS:
        raise InputError(
            f"{location} has {len(rows):,} rows of up to {width:,} cells, as in row {widest + 1}, which is over the "
            f"limit of {_MOST_CELLS // 10**6} million cells. Delete any stray cells to the right of the table, or "
            "save it as CSV."
        )
    kept = [number for number in rows if number <= last]
    return {number: list(map(rows.pop(number).get, range(width), repeat(""))) for number in kept}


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
        part, codes = _parts_of(package)[sheet.name], _codes_by_style(package)
        rows = sheet_rows(package.read(part).decode()) if codes else ()
        cells = ((row, column, cell) for row, found in rows for column, cell in row_cells(found))
        formats = {(row, column): code for row, column, cell in cells if (code := codes.get(style_of(cell)))}
        return replace(sheet, part=part, formats=formats)


def _stored_texts(package: ZipFile, name: str) -> Iterator[tuple[Place, str]]:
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


def _parts_of(package: ZipFile) -> dict[str, str]:
    """Return where an .xlsx file keeps each sheet, by the sheet's name."""
    book, links = (
        ElementTree.fromstring(package.read(f"xl/{each}")) for each in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    targets = {each.get("Id"): posixpath.join("/xl", each.attrib["Target"]) for each in links}
    return {
        sheet.attrib["name"]: posixpath.normpath(targets[link]).lstrip("/")
        for sheet in book.iterfind(".//{*}sheet")
        for key, link in sheet.items()
        if key.endswith("}id") and link
    }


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
