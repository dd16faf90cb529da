"""A workbook's numbers and dates are read as their cells show them."""

from datetime import date, datetime, time, timedelta
from zipfile import ZipFile

import openpyxl
import pytest

from tests.data.reading import read, refusal
from tests.support import Recorder

MOMENT = datetime(2026, 1, 5, 14, 3, 9)
# The texts are those that LibreOffice shows.
SHOWN = [
    (7, "000", "007"),
    (1234, "00000", "01234"),
    (5551234, "000-0000", "555-1234"),
    (0.15, "0%", "15%"),
    (0.12345, "0.0%", "12.3%"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (0.5, "#.0#", ".5"),
    (3, "0.0", "3.0"),
    (1200.5, '"$"#,##0.00', "$1,200.50"),
    (-1200.5, '"$"#,##0.00', "-$1,200.50"),
    (-1234567, "#,##0;[Red](#,##0)", "(1,234,567)"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (0, '0.0;-0.0;"none"', "none"),
    (12, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$12.00"),
    (1234567, '0.0,,"M"', "1.2M"),
    (4.25, 'General" kg"', "4.25 kg"),
    (0.1 + 0.2, "General", "0.3"),
    (date(2026, 1, 5), "dd.mm.yyyy", "05.01.2026"),
    (date(2026, 1, 5), "d-mmm-yy", "5-Jan-26"),
    (date(2026, 1, 5), "[$-409]dddd, mmmm d, yyyy;@", "Monday, January 5, 2026"),
    (MOMENT, "yyyy-mm-dd hh:mm", "2026-01-05 14:03"),
    (MOMENT, "m/d/yyyy h:mm:ss AM/PM", "1/5/2026 2:03:09 PM"),
    (time(9, 5), "h:mm", "9:05"),
    (timedelta(hours=26, minutes=3), "[h]:mm:ss", "26:03:00"),
]
# These look different from one country to the next, or are too rare to follow.
AS_VALUES = [
    (date(2026, 1, 5), "mm-dd-yy", "2026-01-05"),
    (date(2026, 1, 5), "[$-407]d. mmmm yyyy", "2026-01-05"),
    (12345.678, "0.00E+00", "12345.678"),
    (1.5, "# ?/?", "1.5"),
    (7, "[<10]00;0", "7"),
]


def save_cells(path, cells):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for row, (value, code, _) in enumerate(cells, 2):
        book.active.append([f"Row {row}", value])
        book.active.cell(row, 2).number_format = code
    book.save(path)
    return path


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("cells", [SHOWN, AS_VALUES], ids=["as shown", "as values"])
def test_a_cell_is_read_in_its_format(cells):
    assert [answer for _, answer in read(save_cells("a.xlsx", cells))] == [text for *_, text in cells]


@pytest.mark.usefixtures("workspace")
def test_an_ods_cell_is_read_as_the_text_that_is_stored_with_it():
    def cell(text, kind="string", more=""):
        return f'<table:table-cell office:value-type="{kind}" {more}><text:p>{text}</text:p></table:table-cell>'

    code = cell("007", "float", 'office:value="7" table:number-columns-repeated="2"')
    rows = [
        (1, cell("question") + cell("answer")),
        (2, code),
        (1, cell("Share?") + cell("15%", "percentage", 'office:value="0.15"')),
    ]
    table = "".join(f'<table:table-row table:number-rows-repeated="{n}">{row}</table:table-row>' for n, row in rows)
    spaces = " ".join(
        f'xmlns:{each}="urn:oasis:names:tc:opendocument:xmlns:{each}:1.0"' for each in ("office", "table", "text")
    )
    with ZipFile("a.ods", "w") as package:
        package.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        package.writestr("META-INF/manifest.xml", "<manifest/>")
        content = f'<table:table table:name="A">{table}</table:table>'
        package.writestr("content.xml", f"<office:document-content {spaces}>{content}</office:document-content>")
    assert read("a.ods") == [("007", "007"), ("007", "007"), ("Share?", "15%")]


@pytest.mark.usefixtures("workspace")
def test_the_one_sheet_with_known_columns_is_read_and_the_others_are_named():
    book = openpyxl.load_workbook(save_cells("a.xlsx", SHOWN[:1]))
    book.create_sheet("Read me", 0).append(["Made by Ada"])
    book.save("a.xlsx")
    assert read("a.xlsx", reporter=(told := Recorder())) == [("Row 2", "007")]
    assert "Of a.xlsx, the sheet Sheet is read, and not Read me. data.subset names another." in told.lines


@pytest.mark.usefixtures("workspace")
def test_a_sheet_with_far_cells_keeps_its_formats_merged_cells_and_row_numbers():
    book = openpyxl.load_workbook(save_cells("a.xlsx", SHOWN))
    sheet, last = book.active, len(SHOWN) + 1
    sheet[f"A{last + 1}"], sheet["A500000"], sheet["B500000"], sheet["Z600000"] = "Merged", "Far", "away", "stray"
    sheet.merge_cells(f"B{last}:B{last + 1}")
    sheet["XFD1048576"] = " "
    book.create_sheet("Notes")["XFD1048576"] = "stray"
    book.save("a.xlsx")
    *rows, merged, far, stray = read("a.xlsx", "data.broken_rows=skip")
    assert rows == [(f"Row {row}", text) for row, (*_, text) in enumerate(SHOWN, 2)]
    assert (merged, far) == (("Merged", SHOWN[-1][2]), ("Far", "away")) and "600000: the row has 26 cells" in stray


@pytest.mark.usefixtures("workspace")
def test_a_workbook_past_a_limit_is_refused(monkeypatch):
    book = openpyxl.load_workbook(save_cells("a.xlsx", SHOWN[:1] * 3100))
    book.active["XFD7"] = "stray"
    book.save("a.xlsx")
    assert "16,384 cells, as in row 7, which is over the limit of 50 million cells" in refusal("a.xlsx")
    monkeypatch.setattr("ftpipe.data.sources.workbooks._MOST_UNPACKED_BYTES", 100_000)
    assert "a.xlsx unpacks to over the limit" in refusal("a.xlsx")
