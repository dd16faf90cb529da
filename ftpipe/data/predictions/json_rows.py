"""JSON files in and out, and text files of prompts. A copy has the input's own text, with new keys in each row."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from ftpipe.data.predictions.table import Added, Converted, Entry, InputTable, json_text, line_end, readable
from ftpipe.data.rows.records import MAX_ROW_BYTES, TOO_LARGE, Record, RowError, broken_row, parse_row
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.readers import head_of, is_json_lines, json_values

LINE_SUFFIXES = ".jsonl", ".ndjson"
_INDENT = re.compile(r"\{([\r\n]\s*)")


class TextLines(InputTable):
    """A text file with a prompt on each line. Training takes the same file as one document."""

    def entries(self) -> Iterator[Entry]:
        with self.open_as_written() as file:
            for number, line in enumerate(file, 1):
                text = line.rstrip("\r\n")
                payload = json.dumps({"text": text}, ensure_ascii=False).encode(errors="surrogateescape")
                yield Entry(number, payload if text.strip() else None, text)

    def values(self, entry: Entry) -> Record:
        return {"text": readable(entry.written)}


class JsonTable(InputTable):
    def __init__(self, source: Source, number: int, expected: Collection[str]) -> None:
        super().__init__(source, number, expected)
        self._is_lines = is_json_lines(head_of(self.location, self.codec))

    def entries(self) -> Iterator[Entry]:
        for line, _, text in self._pieces():
            if text:
                payload = text.encode(errors="surrogateescape")
                yield Entry(line, payload if len(payload) <= MAX_ROW_BYTES else broken_row(TOO_LARGE), text)

    def _pieces(self) -> Iterator[tuple[int, str, str]]:
        """Yield each row's line, the text before it and its own. What follows the last comes before empty rows."""
        with self.open_as_written() as file:
            if not self._is_lines:
                yield from json_values(file, self.location)
                return
            before = ""
            for number, line in enumerate(file, 1):
                if text := line.strip():
                    indent, _, after = line.partition(text)
                    yield number, before + indent, text
                    before = after
                else:
                    before += line
            yield 0, before, ""

    def can_copy(self, suffix: str, *, has_each_row_once: bool) -> bool:
        if suffix == ".json":
            return not self._is_lines or suffix in PurePath(self.location.lower()).suffixes
        return self._is_lines and suffix in (*LINE_SUFFIXES, ".txt")

    def write_copy(self, path: Path, added: Added) -> None:
        answers, escapes = added.read(), not self.can_encode(added.characters)
        # What stands between two rows, for a row that comes several times.
        gaps = [before for (_, before, text), _ in zip(self._pieces(), range(2), strict=False)]
        between = (
            (line_end(gaps[-1]) or "\n") if self._is_lines else "," * ("[" in gaps[0]) + gaps[0].rpartition("[")[2]
        )
        with self.create_alike(path) as file:
            file.write(gaps[0])
            is_first = True
            for _, before, text in self._pieces():
                if not text:
                    file.write(before)
                    continue
                for sample, cells in enumerate(next(answers)):
                    file.write("" if is_first else (between or "\n") if sample else before)
                    file.write(_with_keys(text, dict(zip(added.columns, cells, strict=True)), escapes=escapes))
                    is_first = False


def _with_keys(text: str, new: dict[str, Any], *, escapes: bool) -> str:
    """Add keys at the end of a row's text, indented like its own. A line that is no row stays as it is."""
    try:
        row = parse_row(text.encode(errors="surrogateescape"))
    except RowError:
        return text
    if text.endswith("]"):
        text = f'{{"messages": {text}}}'
    space = found[1] if (found := _INDENT.match(text)) else " "
    keys = json.dumps(new, ensure_ascii=escapes, separators=(f",{space}", ": "))[1:-1]
    end = len(text[:-1].rstrip())
    return text[:end] + (f",{space}" if row else "") + keys + text[end:]


def write_json_lines(path: Path, table: Converted, _: Added) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json_text(row) + "\n" for row in table.read())


def write_json_array(path: Path, table: Converted, _: Added) -> None:
    rows = (f"{',' if at else ''}\n  {json_text(row)}" for at, row in enumerate(table.read()))
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(chain("[", rows, "\n]\n"))
