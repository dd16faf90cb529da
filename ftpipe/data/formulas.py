"""Keeping a CSV cell as text where a spreadsheet would take it for a formula, and reading it back as it was."""

import re

# What predict adds to a file. Only in a file with this column is the apostrophe taken off again.
PREDICTION = "prediction"
# Earlier apostrophes get one more, so that reading gives them back. A signed number is no formula.
_FORMULA = re.compile(r"'*(?![-+]?\d*\.?\d+([eE][-+]?\d+)?\Z)([\t\r]|\s*[-+=@＝＋－＠])")


def as_text_cell(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def without_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
