"""Thumbs up and thumbs down, however a file spells them."""

from typing import Any

from ftpipe.data.rows.filters import comparable
from ftpipe.data.rows.records import RowError, as_text

_GOOD = {1.0, "good", "up", "thumbs_up", "thumbs up", "👍", "desirable", "positive"}
_BAD = {0.0, -1.0, "bad", "down", "thumbs_down", "thumbs down", "👎", "undesirable", "negative"}


def is_rating(value: Any) -> bool:
    return not isinstance(value, dict | list | bytes) and comparable(value) in _GOOD | _BAD


def is_good(value: Any, column: str) -> bool:
    if not is_rating(value):
        found = repr(as_text(value)[:40]) if as_text(value).strip() else "empty"
        raise RowError(f"{column} is {found}, and must be true or false (or 1 and 0, yes and no, good and bad)")
    return comparable(value) in _GOOD
