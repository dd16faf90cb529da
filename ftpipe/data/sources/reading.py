"""Reading any file's rows from first to last."""

import json
from collections.abc import Iterator
from typing import IO

from ftpipe.data.rows.detection import expected_names
from ftpipe.data.rows.records import CONTINUES, Payload
from ftpipe.data.sources import csv_rows, json_rows
from ftpipe.data.sources.locating import Source
from ftpipe.data.sources.opening import TYPED_FORMATS, open_text

# A text file is handed on in pieces, so that a large one is shuffled, bounded and tokenized in parallel like rows.
_PIECE_CHARACTERS = 1 << 18


def head_of(location: str, encoding: str) -> str:
    with open_text(location, encoding) as file:
        return file.read(json_rows.HEAD_CHARACTERS)


def read_rows(source: Source, number: int, *, as_written: bool = False) -> Iterator[tuple[int, Payload]]:
    """Yield each row of a source's file with the line that it starts on, or its number in a format without lines.

    A table's columns get normalised names, unless they are wanted `as_written`.
    """
    location, file_format, encoding = source.files[number], source.formats[number], source.encodings[number].codec
    if file_format == "workbook":
        from ftpipe.data.sources.workbook_rows import workbook_rows

        yield from workbook_rows(location, source.sheet, expected_names(source.columns), as_written)
        return
    if file_format in TYPED_FORMATS:
        from ftpipe.data.sources import arrow_rows

        batches = arrow_rows.batches(location, file_format)
        yield from enumerate((record for batch in batches for record in arrow_rows.records(batch)), 1)
        return
    with open_text(location, encoding) as file:
        if file_format == "text":
            yield from _pieces(file)
        elif file_format == "csv":
            header = csv_rows.find_header(head_of(location, encoding), expected_names(source.columns))
            yield from csv_rows.csv_rows(file, header, location, as_written)
        elif json_rows.is_json_lines(head_of(location, encoding)):
            yield from json_rows.line_rows(file)
        else:
            yield from json_rows.value_rows(file, location)


def _pieces(file: IO[str]) -> Iterator[tuple[int, bytes]]:
    line, piece = 1, file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS)
    while piece:
        following = file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS)
        row = {"text": piece, CONTINUES: True} if following else {"text": piece}
        yield line, json.dumps(row, ensure_ascii=False).encode(errors="surrogateescape")
        line, piece = line + piece.count("\n"), following
