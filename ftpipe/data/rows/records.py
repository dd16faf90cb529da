"""A row on its way from a file to the tokenizer."""

import json
import re
from dataclasses import dataclass
from typing import Any

MAX_ROW_BYTES = 16 << 20
MAX_NESTING = 100
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MB"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"
# Readers' own keys. No file's column can be named with a NUL.
_BROKEN = "\0broken"
CONTINUES = "\0continues"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")

# JSON text from a text format, or a record from a typed one.
Payload = bytes | dict[str, Any]
Message = dict[str, Any]


class RowError(Exception):
    """One row cannot be used. The caller knows its place and adds it."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    # Whether each message is one to learn from.
    trained: list[bool]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation

    @property
    def messages(self) -> list[Message]:
        return self.chosen.messages


@dataclass(frozen=True)
class Document:
    text: str
    # A long text file comes in pieces, and only the last one ends the document.
    ends: bool = True


def broken(reason: str) -> bytes:
    """Return a marker for an unreadable row, so that it can be skipped or reported when its turn comes."""
    return json.dumps({_BROKEN: reason}).encode()


def parse_record(payload: Payload) -> dict[str, Any]:
    """Return a row's values by normalised column name."""
    value = payload if isinstance(payload, dict) else parse_json(_decoded(payload), "the row")
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise RowError('the row is not a JSON object such as {"prompt": ..., "answer": ...}')
    if _BROKEN in value:
        raise RowError(value[_BROKEN])
    record = normalise_keys(value)
    if len(record) < len(value):
        raise RowError(f"two columns differ only in letter case or spaces: {', '.join(value)}")
    return record


def parse_json(text: str, what: str) -> Any:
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


def normalise_name(name: str) -> str:
    return "_".join(name.lower().split())


def normalise_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {normalise_name(name): value for name, value in mapping.items()}


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def _decoded(payload: bytes) -> str:
    try:
        # A mark inside a file is left by joining files that each began with one.
        return payload.decode().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise RowError(
            f"byte {error.start + 1} is not UTF-8, unlike the rest of the file; if the whole file has another "
            "encoding, name it with data.encoding"
        ) from None


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return
    raise RowError(TOO_DEEP)
