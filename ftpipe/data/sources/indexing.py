"""Making a source's rows readable in any order.

A JSON Lines file in UTF-8 and an Arrow file are read where they lie. Anything else is copied once into one of those.
"""

import codecs
from array import array
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.detection import SAMPLE_ROWS, parse_sample
from ftpipe.data.rows.kinds import detect_shape
from ftpipe.data.sources.json_rows import is_json_lines
from ftpipe.data.sources.locating import Source
from ftpipe.data.sources.opening import BLOCK, TYPED_FORMATS, is_compressed
from ftpipe.data.sources.reading import head_of, read_rows
from ftpipe.data.sources.table import Part, PartReader

_LATER_ROWS = 100


def index_source(source: Source, folder: Path) -> list[Part]:
    """Index a source's files into `folder` and detect their shapes. Files without rows are left out."""
    parts = []
    for file_format, numbers in groupby(range(len(source.files)), key=source.formats.__getitem__):
        for group in [list(numbers)] if file_format == "text" else [[number] for number in numbers]:
            stem = folder / str(group[0])
            part: Part = {"file": group[0], "format": file_format}
            if file_format in TYPED_FORMATS:
                part |= _index_typed(source.files[group[0]], file_format, stem)
            else:
                part |= _index_text(source, group, stem)
            if part["rows"]:
                reader = PartReader(source, part, folder)
                sample = parse_sample(reader.read(range(min(part["rows"], SAMPLE_ROWS))), reader.place)
                # A sorted file shows its other labels, ratings or columns only further on.
                later = reader.read(range(SAMPLE_ROWS, part["rows"], max(part["rows"] // _LATER_ROWS, 1)))
                shape = detect_shape(sample, source.columns, source.row_kind, reader.file, later)
                parts.append({**part, "shape": asdict(shape)})
    return parts


def _index_typed(file: str, file_format: str, stem: Path) -> Part:
    from ftpipe.data.sources import arrow_rows

    copied = file_format == "parquet"
    if copied:
        arrow_rows.unpack_parquet(file, stem.with_suffix(".rows"))
    return {
        "copied": copied,
        "rows": arrow_rows.map_table(stem.with_suffix(".rows") if copied else Path(file)).num_rows,
    }


def _index_text(source: Source, group: list[int], stem: Path) -> Part:
    file_format, first = source.formats[group[0]], source.files[group[0]]
    copied = file_format != "json" or not _is_plain_json_lines(first, source.encodings[group[0]].codec)
    if copied:
        origins = array("q")
        with stem.with_suffix(".rows").open("wb") as copy:
            for number in group:
                for line, payload in read_rows(source, number):
                    assert isinstance(payload, bytes)
                    copy.write(payload + b"\n")
                    origins.extend((number, line))
        np.save(stem.with_suffix(".origins.npy"), np.frombuffer(origins, np.int64).reshape(-1, 2))
    starts = np.concatenate([np.empty(0, np.int64), *_row_starts(stem.with_suffix(".rows") if copied else Path(first))])
    np.save(stem.with_suffix(".starts.npy"), starts)
    return {"copied": copied, "rows": len(starts)}


def _is_plain_json_lines(file: str, encoding: str) -> bool:
    if encoding != "utf-8" or is_compressed(file):
        return False
    with Path(file).open("rb") as content:
        head = content.read(1 << 20)
    return (b"\n" in head or b"\r" not in head) and is_json_lines(head_of(file, encoding))


def _row_starts(path: Path) -> Iterator[NDArray[np.int64]]:
    """Yield the byte offsets of the lines that are not blank, without parsing any."""
    with path.open("rb") as file, path.open("rb") as lookup:
        offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(offset)
        at_line_start = True
        while block := file.read(BLOCK):
            content = np.frombuffer(block, np.uint8)
            starts = np.flatnonzero(content[:-1] == ord("\n")) + 1
            if at_line_start:
                starts = np.concatenate([[0], starts])
            first_bytes = content[starts]
            keep = first_bytes != ord("\n")
            for position in np.flatnonzero(keep & (first_bytes <= ord(" "))):
                lookup.seek(offset + starts[position])
                line = lookup.readline(1 << 16)
                keep[position] = bool(line.strip()) or len(line) == 1 << 16
            yield starts[keep] + offset
            offset, at_line_start = offset + len(block), block.endswith(b"\n")
