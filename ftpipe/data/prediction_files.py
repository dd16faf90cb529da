"""Reading sources row by row, with their columns as they are written, for a command that writes each row out again."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ftpipe.data.rows.detection import (
    SAMPLE_ROWS,
    PromptShape,
    detect_prompt,
    expected_names,
    parse_sample,
    prompt_columns,
)
from ftpipe.data.rows.records import Payload, Record, spelled
from ftpipe.data.sources.files import BINARY_FORMATS, open_text
from ftpipe.data.sources.readers import as_text_cell
from ftpipe.data.sources.source import Source
from ftpipe.pipeline.errors import InputError


@dataclass(frozen=True)
class PromptFile:
    source: Source
    number: int
    shape: PromptShape
    # The columns that are no part of the prompt.
    unread: list[str]
    # The optional columns that detection takes, such as a system prompt.
    optional: dict[str, str]
    # Which of its rows lie in the split's range, or None for all.
    wanted: range | None = None

    @property
    def name(self) -> str:
        return self.source.files[self.number]

    @property
    def format(self) -> str:
        return self.source.formats[self.number]

    def rows(self) -> Iterator[tuple[str, Payload]]:
        """Yield each row with its place."""
        unit, rows = "row" if self.format in BINARY_FORMATS else "line", _rows(self.source, self.number)
        with self.source.watch.reading():
            for line, payload in rows if self.wanted is None else islice(rows, self.wanted.start, self.wanted.stop):
                yield f"{self.name}, {unit} {line}", payload


def prompt_files(sources: Sequence[Source], trained_on: dict[str, str] | None) -> list[PromptFile]:
    """Detect each file's prompt. `trained_on` are the columns that a run was trained on."""
    files = []
    for given in sources:
        # A table's header is found by these names.
        source = replace(given, columns=_header_names(given.columns, trained_on))
        own = [
            each
            for number in range(len(source.files))
            if (each := _prompt_file(source, number, given.columns, trained_on))
        ]
        if any(source.row_range):
            own = _in_range(own, source)
        if not own:
            raise source.no_rows()
        files += own
    return files


def _header_names(typed: dict[str, str] | None, trained_on: dict[str, str] | None) -> dict[str, str] | None:
    names = expected_names(prompt_columns(typed)) if typed else expected_names(None) | expected_names(trained_on)
    return {name: name for name in names}


def _prompt_file(
    source: Source, number: int, typed: dict[str, str] | None, run: dict[str, str] | None
) -> PromptFile | None:
    if not (head := list(islice(_rows(source, number), SAMPLE_ROWS))):
        return None
    name = source.files[number]
    sample = parse_sample([payload for _, payload in head], lambda at: f"{name}, line {head[at][0]}")
    shape = detect_prompt(sample, typed, run, name)
    return PromptFile(source, number, shape, shape.unread(sample), shape.optional(sample))


def _in_range(files: list[PromptFile], source: Source) -> list[PromptFile]:
    sizes = [sum(1 for _ in each.rows()) for each in files]
    wanted, kept = source.rows_in_range(sum(sizes)), []
    for at, each in enumerate(files):
        before = sum(sizes[:at])
        if own := range(max(wanted.start - before, 0), min(wanted.stop - before, sizes[at])):
            kept.append(replace(each, wanted=own))
    return kept


def _rows(source: Source, number: int) -> Iterator[tuple[int, Payload]]:
    if source.formats[number] != "text":
        yield from source.rows(number, as_written=True)
        return
    # Training takes a text file as one document. Here each line is a prompt.
    with open_text(source.files[number], source.encodings[number].codec) as file:
        yield from ((at, {"text": line.rstrip("\n")}) for at, line in enumerate(file, 1) if line.strip())


_BATCH_ROWS = 1024
_EXCEL_ROWS, _EXCEL_CHARACTERS = 1_048_575, 32_767


@dataclass(frozen=True)
class Layout:
    """What is known before the first row is written."""

    # The last one is the new one, and holds text.
    columns: list[str]
    rows: int
    # Reads the rows without the new column.
    read_input: Callable[[], Iterator[Record]]
    # The input's cells were a CSV file's already, and stay as they were.
    is_from_csv: bool


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--out {path} must end in one of: {', '.join(_WRITERS)}. That decides its format.")


def write_rows(path: Path, suffix: str, layout: Layout, rows: Iterator[Record]) -> None:
    """Write the rows. Whatever a format cannot hold of the input is refused before the first one is asked for."""
    _WRITERS[suffix.lower()](path, layout, rows)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=spelled)


def _cell(value: Any) -> str:
    return "" if value is None else _json(value) if isinstance(value, dict | list | bool) else spelled(value)


def _json_lines(path: Path, _: Layout, rows: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(_json(row) + "\n" for row in rows)


def _json_array(path: Path, _: Layout, rows: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(chain("[", (f"{',' * bool(at)}\n  {_json(row)}" for at, row in enumerate(rows)), "\n]\n"))


def _delimited(delimiter: str) -> Callable[[Path, Layout, Iterator[Record]], None]:
    def write(path: Path, layout: Layout, rows: Iterator[Record]) -> None:
        def safe(cells: Iterable[str]) -> list[str]:
            *given, new = cells
            return [*(given if layout.is_from_csv else map(as_text_cell, given)), as_text_cell(new)]

        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerow(safe(layout.columns))
            writer.writerows(safe(_cell(row.get(name)) for name in layout.columns) for row in rows)

    return write


def _workbook(path: Path, layout: Layout, rows: Iterator[Record]) -> None:
    from xlsxwriter import Workbook

    def fitting(row: Record) -> list[Any]:
        values = [row.get(name, "") for name in layout.columns]
        # A spreadsheet keeps 15 digits.
        cells = [each if isinstance(each, int | float) and abs(each) < 1e15 else _cell(each) for each in values]
        if layout.rows > _EXCEL_ROWS or any(len(str(each)) > _EXCEL_CHARACTERS for each in cells):
            raise InputError(
                f"A workbook holds {_EXCEL_ROWS:,} rows and {_EXCEL_CHARACTERS:,} characters in a cell, and this is "
                "more. Use --out FILE.csv or FILE.jsonl; what has been predicted is kept."
            )
        return cells

    for row in layout.read_input():
        fitting(row)
    with Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for at, cells in enumerate(chain([layout.columns], map(fitting, rows))):
            for column, each in enumerate(cells):
                # `write` would take some texts for formulas or links.
                (sheet.write_string if isinstance(each, str) else sheet.write)(at, column, each)


def _parquet(path: Path, layout: Layout, rows: Iterator[Record]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types, as_text = dict.fromkeys(layout.columns, pa.null()), {layout.columns[-1]}
    for batch in _batches(layout.read_input()):
        for name in types.keys() - as_text:
            try:
                both = [
                    pa.schema([(name, each)]) for each in (types[name], pa.array([row.get(name) for row in batch]).type)
                ]
                types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except (pa.ArrowException, OverflowError):
                as_text.add(name)
    # A column has one type, and Parquet has none for an empty object. Such columns are written as JSON text.
    as_text |= {name for name, kind in types.items() if "struct<>" in str(kind)}
    schema = pa.schema([(name, pa.string() if name in as_text else kind) for name, kind in types.items()])
    with pq.ParquetWriter(path, schema) as writer:
        for batch in _batches(rows):
            texts = [{name: _cell(row[name]) for name in as_text if row.get(name) is not None} for row in batch]
            writer.write_table(pa.Table.from_pylist([a | b for a, b in zip(batch, texts, strict=True)], schema))


def _batches(rows: Iterator[Record]) -> Iterator[list[Record]]:
    return iter(lambda: list(islice(rows, _BATCH_ROWS)), [])


_WRITERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_array,
    ".csv": _delimited(","),
    ".tsv": _delimited("\t"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
}
