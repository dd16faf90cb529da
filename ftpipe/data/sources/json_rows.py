"""Rows of a JSON file, whatever its name says: one per line, an array, or objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ftpipe.data.rows.records import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, broken
from ftpipe.pipeline.errors import InputError

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*\[')
HEAD_CHARACTERS = 1 << 20


def is_json_lines(head: str) -> bool:
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()]
    if not lines:
        return True
    if _WRAPPER.match(head) and not any(line.startswith("{") for line in lines[1:]):
        return False
    first = lines[0].strip()
    if first.startswith("["):
        # A whole array on each line is a conversation on each line.
        return len(lines) > 1 and first.endswith("]") and lines[1].startswith("[")
    # Rows that span lines are indented. Anything else is read by line, so that a broken line is just a broken row.
    spans_lines = first.startswith("{") and not first.endswith("}") and len(lines) > 1 and lines[1][0] in ' \t"'
    return not spans_lines and not first.endswith("},")


def line_rows(file: IO[str]) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
        if len(line) == MAX_ROW_BYTES and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_BYTES)
            yield number, broken(TOO_LARGE)
        elif line.strip():
            yield number, line.strip().encode(errors="surrogateescape")


def value_rows(file: IO[str], location: str) -> Iterator[tuple[int, bytes]]:
    """Yield the items of arrays, or top-level objects, reading piecewise so that memory stays flat.

    Python's own decoder parses each. ijson refuses the NaN that Python writes, and turns half a character into "?".
    """
    scanner = _Scanner(file, location)
    wrapper = _WRAPPER.match(scanner.text)
    if wrapper:
        scanner.advance(wrapper.end() - 1)
    while character := scanner.peek():
        if character == "[":
            scanner.advance(1)
            while (character := scanner.peek()) != "]":
                if not character:
                    raise scanner.error("the file ends before the array's closing ]")
                yield scanner.value()
            scanner.advance(1)
            if wrapper:
                return
        else:
            yield scanner.value()


class _Scanner:
    def __init__(self, file: IO[str], location: str) -> None:
        self._file, self._location = file, location
        self.text = file.read(HEAD_CHARACTERS)
        self._position, self._line = 0, 1

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while True:
            space: Any = _SPACE.match(self.text, self._position)
            self.advance(space.end() - self._position)
            if self._position < len(self.text) or not self._read_more():
                return self.text[self._position : self._position + 1]

    def advance(self, characters: int) -> None:
        self._line += self.text.count("\n", self._position, self._position + characters)
        self._position += characters

    def value(self) -> tuple[int, bytes]:
        while True:
            try:
                _, end = _DECODER.raw_decode(self.text, self._position)
                break
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_off and len(self.text) - self._position > MAX_ROW_BYTES:
                    raise self.error(TOO_LARGE) from None
                if not (cut_off and self._read_more()):
                    self.advance(error.pos - self._position)
                    raise self.error(f"this is not valid JSON ({error.msg})") from None
            except ValueError:
                raise self.error("this is not valid JSON (a number has thousands of digits)") from None
        # JSON has line breaks between its tokens only, so the row fits one line unchanged.
        row = self._line, self.text[self._position : end].replace("\n", " ").encode(errors="surrogateescape")
        self.advance(end - self._position)
        if self.peek() == ",":
            self.advance(1)
        return row

    def error(self, cause: str) -> InputError:
        return InputError(
            f"{self._location}, line {self._line}: {cause}. Fix it there: rows that span lines cannot be skipped."
        )

    def _read_more(self) -> bool:
        more = self._file.read(max(HEAD_CHARACTERS, len(self.text) - self._position))
        if more:
            self.text, self._position = self.text[self._position :] + more, 0
        return bool(more)
