"""Parquet and Arrow files in and out. A copy has the input's own arrays and schema, with further ones."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ftpipe.data.predictions.table import Added, Converted, Entry, InputTable, cell_of, plain
from ftpipe.data.rows.records import Record
from ftpipe.data.sources import arrow
from ftpipe.data.sources.file_formats import open_raw

_BATCH_ROWS = 1024
_TYPES = {str: pa.string(), float: pa.float64(), bool: pa.bool_()}


class TypedTable(InputTable):
    def batches(self) -> Iterator[Any]:
        return arrow.batches(self.location, self.source.formats[self.number])

    def entries(self) -> Iterator[Entry]:
        rows = (row for batch in self.batches() for row in arrow.records(_with_times_as_text(batch)))
        return (Entry(number, row) for number, row in enumerate(rows, 1))

    def values(self, entry: Entry) -> Record:
        assert isinstance(entry.payload, dict)
        return entry.payload


def _with_times_as_text(batch: Any) -> Any:
    """Python's time of day has no nanoseconds."""
    for at, field in enumerate(batch.schema):
        if field.type == pa.time64("ns"):
            batch = batch.set_column(at, field.name, batch.column(at).cast(pa.string()))
    return batch


def write_typed(suffix: str, path: Path, tables: Sequence[InputTable], converted: Converted, added: Added) -> None:
    """Write a Parquet or Arrow file: a copy if the input is such files of one schema, or else its values anew."""
    typed = [table for table in tables if isinstance(table, TypedTable)]
    schemas = [next(table.batches()).schema for table in typed]
    if len(typed) == len(tables) and all(map(schemas[0].equals, schemas)):
        _write_copy(suffix, path, typed, added)
    else:
        _write_values(suffix, path, converted, added)


def _write_copy(suffix: str, path: Path, tables: Sequence[TypedTable], added: Added) -> None:
    answers, schema = added.read(), next(tables[0].batches()).schema
    for name, kind in added.columns.items():
        schema = schema.append(pa.field(name, _TYPES[kind]))
    with open_raw(tables[0].location) as file:
        # `datasets` writes Arrow as a stream, and reads only that.
        is_stream = not file.read(6).startswith((b"ARROW1", b"PAR1"))
    with _writer(suffix, path, schema, is_stream=is_stream) as writer:
        for batch in (batch for table in tables for batch in table.batches()):
            own = list(islice(answers, batch.num_rows))
            if not (cells := [each for rows in own for each in rows]):
                continue
            kept = _rows_at(batch, [at for at, rows in enumerate(own) for _ in rows])
            new = [
                pa.array(each, _TYPES[kind])
                for each, kind in zip(zip(*cells, strict=True), added.columns.values(), strict=True)
            ]
            writer.write_table(pa.Table.from_arrays([*kept.columns, *new], schema=schema))


def _rows_at(batch: Any, numbers: list[int]) -> Any:
    """Take rows by slicing, which unlike `take` works on every type."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return pa.Table.from_batches([batch.slice(run[0], len(run)) for run in runs])


def _writer(suffix: str, path: Path, schema: Any, *, is_stream: bool = False) -> Any:
    if suffix == ".parquet":
        return pq.ParquetWriter(path, schema)
    return (pa.ipc.new_stream if is_stream else pa.ipc.new_file)(str(path), schema)


def _write_values(suffix: str, path: Path, table: Converted, added: Added) -> None:
    """A column has one type, so one that no type holds exactly becomes text."""
    types = _exact_types(table)
    fields = [(name, types.get(name, pa.string())) for name in table.columns]
    schema = pa.schema([*fields, *((name, _TYPES[kind]) for name, kind in added.columns.items())])
    as_text = [name for name in table.columns if name not in types]
    with _writer(suffix, path, schema) as writer:
        for batch in _batches(table.read()):
            texts = [{name: cell_of(row[name]) for name in as_text if row.get(name) is not None} for row in batch]
            writer.write_table(pa.Table.from_pylist([a | b for a, b in zip(batch, texts, strict=True)], schema))


def _exact_types(table: Converted) -> dict[str, Any]:
    """Return the type of each column whose values all come back from it as they are."""
    types = dict.fromkeys(table.columns, pa.null())

    def widened(kind: Any, values: list[Any]) -> Any:
        both = [pa.schema([("", kind)]), pa.schema([("", pa.array(values).type)])]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type

    def checked(kind: Any, values: list[Any]) -> Any:
        # Parquet has no type for an empty object.
        is_exact = "struct<>" not in str(kind) and _is_same(values, pa.array(values, kind).to_pylist())
        return kind if is_exact else None

    for step in (widened, checked):
        for batch in _batches(table.read_input()):
            for name, kind in list(types.items()):
                try:
                    types[name] = step(kind, [row.get(name) for row in batch])
                except (pa.ArrowException, OverflowError, TypeError, ValueError):
                    types[name] = None
            types = {name: kind for name, kind in types.items() if kind is not None}
    return types


def _is_same(given: Any, stored: Any) -> bool:
    if isinstance(given, dict):
        return all(_is_same(given.get(key), value) for key, value in stored.items())
    if isinstance(given, list):
        return all(map(_is_same, given, stored))
    if isinstance(stored, float):
        return not isinstance(given, bool) and Decimal(cell_of(given)) == Decimal(repr(stored))
    return bool(given == stored)


def _batches(rows: Iterator[Record]) -> Iterator[list[Record]]:
    values = ({name: plain(value) for name, value in row.items()} for row in rows)
    return iter(lambda: list(islice(values, _BATCH_ROWS)), [])
