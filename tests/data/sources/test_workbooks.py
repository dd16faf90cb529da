"""A workbook's numbers and dates are read as their cells show them."""

from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from tests.data.reading import read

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
