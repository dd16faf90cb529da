"""Parsing a row into a record (a dict by column name), converting its values, and applying data.filter."""

import ast
import json
import operator
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_ROW_BYTES = 16 << 20
MAX_NESTING = 100
MAX_COLUMNS = 10_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MB"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"
# JSON has no binary values, so bytes are written as a data URL with this prefix.
BINARY_URL_PREFIX = "data:application/octet-stream;base64,"
NO_OTHER_MEDIA = "ftpipe trains on text and images only"
# Keys that the file readers add to a row: why it is unreadable, and that its text goes on in the next row.
_BROKEN = "\0broken"
CONTINUES = "\0continues"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")

# The column that predict adds to a file.
PREDICTION = "prediction"

# A row before parsing: JSON text, or a dict from a Parquet or Arrow file.
Payload = bytes | dict[str, Any]
# A parsed row: its values by column name.
Record = dict[str, Any]

_ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARISONS = {**_ORDERINGS, "!=": operator.ne, **dict.fromkeys(("==", "=", ""), operator.eq)}
_CONDITION = re.compile(f"({'|'.join(_COMPARISONS)})(.*)", re.DOTALL)
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class RowError(Exception):
    """Raised when one row cannot be used. The caller adds the row's file and line to the message."""


class _JsonDecimal(float):
    """A JSON number with a fraction or an exponent, which keeps its spelling for use as text: 3.10 is not 3.1."""

    __slots__ = ("spelling",)
    spelling: str


def _decimal(spelling: str) -> float:
    number = _JsonDecimal(spelling)
    number.spelling = spelling
    return number


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_float=_decimal, parse_constant=lambda name: None if name == "NaN" else float(name))


def parse_record(payload: Payload) -> dict[str, Any]:
    """Parse a row into a dict with normalised column names."""
    return _parsed(payload)[1]


def parse_row(payload: Payload) -> dict[str, Any]:
    """Parse a row into a dict with the column names as the file writes them."""
    return _parsed(payload)[0]


def _parsed(payload: Payload) -> tuple[Record, Record]:
    value = payload if isinstance(payload, dict) else parse_json(_decoded(payload), "the row")
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise RowError('the row is not a JSON object such as {"prompt": ..., "answer": ...}')
    if _BROKEN in value:
        raise RowError(value[_BROKEN])
    if len(value) > MAX_COLUMNS:
        raise RowError(f"the row has over {MAX_COLUMNS:,} columns")
    record = normalise_keys(value)
    if len(record) < len(value):
        raise RowError(f"two columns differ only in letter case or spaces: {', '.join(value)}")
    return value, record


def _decoded(payload: bytes) -> str:
    try:
        # Concatenating files leaves byte-order marks inside the result.
        return payload.decode().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise RowError(
            f"byte {error.start + 1} is not UTF-8, unlike the rest of the file; if the whole file has another "
            "encoding, name it with data.encoding"
        ) from None


def broken_row(reason: str) -> bytes:
    """Return a stand-in for an unreadable row, which raises RowError(reason) only when it is parsed."""
    return json.dumps({_BROKEN: reason}).encode()


def parse_json(text: str, what: str) -> Any:
    """Parse JSON or raise RowError. `what` names the text in the message, as in "the row"."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise RowError(f"{what} is not valid JSON ({cause})") from None
    if isinstance(value, dict | list) and text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    if _SURROGATE_ESCAPE.search(text) and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise RowError(f"{what} holds half of a character (a lone \\ud800 to \\udfff), as left by cutting an emoji")
    return value


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise RowError(TOO_DEEP)


def parse_structure(text: str, what: str) -> Any:
    """Parse JSON, or the Python literal that pandas writes into a CSV cell."""
    try:
        return parse_json(text, what)
    except RowError:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints no commas between an array's items. A literal's own line breaks are escaped.
            literal = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            return parse_json(json.dumps(literal), what)
        raise


def normalise_name(name: str) -> str:
    return "_".join(name.lower().split())


def normalise_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {normalise_name(name): value for name, value in mapping.items()}


def strings_in(value: Any) -> Iterator[str]:
    """Yield the strings in a value, at any depth. A mapping's keys are left out."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def pop_first(mapping: dict[str, Any], *names: str) -> Any:
    """Remove the first of these keys whose value is not empty, and return that value, or None."""
    for name in names:
        if name in mapping and not is_empty(mapping[name]):
            return mapping.pop(name)
    return None


def as_list(value: Any, what: str) -> list[Any]:
    """Return a value as a list, parsing it first if it is a string, and wrapping it if it is a dict."""
    # A CSV cell can hold a list only as a string.
    if isinstance(value, str):
        value = parse_structure(value, what)
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise RowError(f"{what} must be a list, not {type(value).__name__ if value is not None else 'null'}")
    return value


def as_text(value: Any) -> str:
    """Convert a value to text. Numbers, lists and dicts become JSON, and bytes raise RowError."""
    if isinstance(value, dict | list | int | float):
        return _as_json(value)
    return "" if value is None else _as_string(value)


def _as_json(value: Any) -> str:
    # json.dumps has no hook for the spelling of a float.
    if isinstance(value, _JsonDecimal):
        return value.spelling
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(as_text(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return _ENCODER.encode(value)


def _as_string(value: Any) -> str:
    if isinstance(value, bytes):
        raise RowError(f"the row holds binary data, such as an image or audio, in place of text; {NO_OTHER_MEDIA}")
    return str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_string)


def stringify(value: Any) -> str:
    """Convert a value that is not JSON-serializable to a string. Bytes become a data URL."""
    # An image's bytes must survive JSON, and this URL is read back as an image.
    return BINARY_URL_PREFIX + b64encode(value).decode() if isinstance(value, bytes) else str(value)


def printable_columns(record: Record) -> Record:
    """Return a row's columns for display, without internal marker keys and with None for binary values."""
    return {name: _without_bytes(value) for name, value in record.items() if name.isprintable()}


def _without_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    is_data_url = isinstance(value, str) and value.startswith(("data:image/", BINARY_URL_PREFIX))
    return None if is_data_url or isinstance(value, bytes) else value


def comparable(value: Any) -> float | str:
    """Normalise a value to a float or lower-case text, so that a CSV's TRUE, JSON's true and 1 compare equal."""
    text = as_text(value).strip().lower()
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return "" if text == "null" else text


class RowFilter:
    """Selects rows by the conditions on column values that data.filter sets."""

    def __init__(self, conditions: dict[str, Any] | None) -> None:
        self.conditions = {}
        for name, condition in (conditions or {}).items():
            match: Any = _CONDITION.fullmatch(as_text(condition).strip())
            sign, wanted = match[1], comparable(match[2])
            if isinstance(condition, dict | list) or (sign in _ORDERINGS and isinstance(wanted, str)):
                raise ValueError(f"data.filter.{name}={as_text(condition)}")
            self.conditions[normalise_name(name)] = sign, wanted

    def keeps(self, record: Record) -> bool:
        """Return whether a row meets every condition. Conditions on columns that the row lacks are ignored."""
        for name in self.conditions.keys() & record.keys():
            (sign, wanted), value = self.conditions[name], comparable(record[name])
            if not (_COMPARISONS[sign](value, wanted) if type(value) is type(wanted) else sign == "!="):
                return False
        return True
