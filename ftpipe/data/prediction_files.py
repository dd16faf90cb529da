"""Input and output files of `ftpipe predict`: reading prompts in order, and writing rows with their predictions."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ftpipe.data.rows.column_detection import SAMPLE_ROWS, detect_prompt, expected_names, parse_sample, prompt_columns
from ftpipe.data.rows.column_roles import Columns, Shape
from ftpipe.data.rows.records import Payload, Record, stringify
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.file_formats import open_text
from ftpipe.data.sources.readers import escape_formula
from ftpipe.pipeline.errors import InputError

_BATCH_ROWS = 1024
_EXCEL_ROWS, _EXCEL_CHARACTERS = 1_048_575, 32_767


@dataclass(frozen=True)
class PromptFile:
    """One input file of predict, with its detected prompt columns."""

    source: Source
    number: int
    shape: Shape
    # Which of the file's rows lie in the split's range, or None for all.
    wanted: range | None = None

    @property
    def name(self) -> str:
        return self.source.files[self.number]

    @property
    def format(self) -> str:
        return self.source.formats[self.number]

    def rows(self) -> Iterator[tuple[str, Payload]]:
        """Yield each row, with the file's original column names, and its location for error messages."""
        rows = _rows(self.source, self.number)
        with self.source.watch.reading():
            for line, payload in rows if self.wanted is None else islice(rows, self.wanted.start, self.wanted.stop):
                yield self.source.place(self.number, line), payload


def prompt_files(sources: Sequence[Source], trained_on: Columns | None) -> list[PromptFile]:
    """Detect which columns hold the prompt in each input file. `trained_on` gives the columns used in training."""
    files = []
    for given in sources:
        # A table's header row is found by these names.
        typed = given.columns
        names = expected_names(prompt_columns(typed)) if typed else expected_names(None) | expected_names(trained_on)
        source = replace(given, columns={name: name for name in names})
        found = [_prompt_file(source, number, typed, trained_on) for number in range(len(source.files))]
        filled = [file for file in found if file]
        if not filled:
            raise source.no_rows()
        if any(source.row_range):
            ranges = source.ranges_in([sum(1 for _ in file.rows()) for file in filled])
            filled = [replace(file, wanted=rows) for file, rows in zip(filled, ranges, strict=True) if rows]
        files += filled
    return files


def _prompt_file(source: Source, number: int, typed: Columns | None, trained_on: Columns | None) -> PromptFile | None:
    if not (head := list(islice(_rows(source, number), SAMPLE_ROWS))):
        return None
    name = source.files[number]
    sample = parse_sample([payload for _, payload in head], f"{name}, line {head[0][0]}")
    return PromptFile(source, number, detect_prompt(sample, typed, trained_on, name))


def _rows(source: Source, number: int) -> Iterator[tuple[int, Payload]]:
    if source.formats[number] != "text":
        yield from source.rows(number, as_written=True)
        return
    # Training takes a text file as one document. Here each line is a prompt.
    with open_text(source.files[number], source.encodings[number].codec) as file:
        yield from ((at, {"text": line.rstrip("\n")}) for at, line in enumerate(file, 1) if line.strip())


@dataclass(frozen=True)
class OutputTable:
    """What must be known about predict's output file before writing it, such as its columns and row count."""

    input_columns: list[str]
    # The prediction's column, which holds text, and then any that hold numbers.
    new_columns: list[str]
    rows: int
    # Reads the input's rows, without the prediction.
    read_input: Callable[[], Iterator[Record]]
    # Whether the input was CSV. Its cells are then copied unchanged, without escaping formulas.
    is_from_csv: bool

    @property
    def columns(self) -> list[str]:
        return self.input_columns + self.new_columns


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--out {path} must end in one of: {', '.join(_WRITERS)}. That decides its format.")


def write_rows(path: Path, suffix: str, output: OutputTable, rows: Iterator[Record]) -> None:
    """Write the rows with their predictions to `path`, in the file format that `suffix` names."""
    # Each writer refuses input that does not fit its format before it reads `rows`.
    _WRITERS[suffix.lower()](path, output, rows)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=stringify)


def _cell(value: Any) -> str:
    return "" if value is None else _json(value) if isinstance(value, dict | list | bool) else stringify(value)


def _write_json_lines(path: Path, _: OutputTable, rows: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(_json(row) + "\n" for row in rows)


def _write_json_array(path: Path, _: OutputTable, rows: Iterator[Record]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(chain("[", (f"{',' if at else ''}\n  {_json(row)}" for at, row in enumerate(rows)), "\n]\n"))


def _write_delimited(delimiter: str, path: Path, output: OutputTable, rows: Iterator[Record]) -> None:
    unchanged = len(output.input_columns) if output.is_from_csv else 0

    def escaped(cells: Iterable[str]) -> list[str]:
        return [each if at < unchanged else escape_formula(each) for at, each in enumerate(cells)]

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(escaped(output.columns))
        writer.writerows(escaped(_cell(row.get(name)) for name in output.columns) for row in rows)


def _write_workbook(path: Path, output: OutputTable, rows: Iterator[Record]) -> None:
    from xlsxwriter import Workbook

    def cells_of(row: Record) -> list[Any]:
        values = [row.get(name, "") for name in output.columns]
        # A spreadsheet keeps 15 digits.
        cells = [each if isinstance(each, int | float) and abs(each) < 1e15 else _cell(each) for each in values]
        if output.rows > _EXCEL_ROWS or any(len(str(each)) > _EXCEL_CHARACTERS for each in cells):
            raise InputError(
                f"A workbook holds {_EXCEL_ROWS:,} rows and {_EXCEL_CHARACTERS:,} characters in a cell, and this is "
                "more. Use --out FILE.csv or FILE.jsonl; what has been predicted is kept."
            )
        return cells

    for row in output.read_input():
        cells_of(row)
    with Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for at, cells in enumerate(chain([output.columns], map(cells_of, rows))):
            for column, each in enumerate(cells):
                # `write` would take some texts for formulas or links.
                (sheet.write_string if isinstance(each, str) else sheet.write)(at, column, each)


def _write_parquet(path: Path, output: OutputTable, rows: Iterator[Record]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types, as_text = dict.fromkeys(output.columns, pa.null()), {output.new_columns[0]}
    types |= dict.fromkeys(output.new_columns[1:], pa.float64())
    for batch in _batches(output.read_input()):
        for name in types.keys() - as_text:
            try:
                in_batch = pa.array([row.get(name) for row in batch]).type
                both = [pa.schema([(name, types[name])]), pa.schema([(name, in_batch)])]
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


_WRITERS: dict[str, Callable[[Path, OutputTable, Iterator[Record]], None]] = {
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json_array,
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
