"""Reading the rows of Parquet and Arrow files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ftpipe.data.sources.file_formats import open_raw
from ftpipe.pipeline.errors import InputError, first_line

_BATCH_ROWS = 1024


def batches(location: str, file_format: str) -> Iterator[Any]:
    with _explained(location, file_format), open_raw(location) as file:
        if file_format == "parquet":
            yield from pq.ParquetFile(file).iter_batches(_BATCH_ROWS)
        else:
            yield from _ipc_batches(file)


def unpack_parquet(location: str, target: Path) -> None:
    """Copy a Parquet file to an Arrow file, in which any row can be read without decoding its whole row group."""
    with _explained(location, "parquet"):
        schema = pq.read_schema(location)
    with pa.ipc.new_stream(str(target), schema) as writer:
        for batch in batches(location, "parquet"):
            writer.write_batch(batch)


def map_table(path: Path) -> Any:
    with _explained(str(path), "arrow"):
        found = list(_ipc_batches(pa.memory_map(str(path))))
        return pa.Table.from_batches(found) if found else pa.table({})


def records(rows: Any) -> list[dict[str, Any]]:
    """Convert Arrow rows to dicts, with the name of each class label in place of its number."""
    fields = list(rows.schema)
    found = [{field.name: _plain(row[field.name], field.type) for field in fields} for row in rows.to_pylist()]
    for column, names in _class_names((rows.schema.metadata or {}).get(b"huggingface")).items():
        for row in found:
            if isinstance(number := row.get(column), int):
                # -1 marks a row without a label, as in a test split.
                row[column] = names[number] if 0 <= number < len(names) else None
    return found


@lru_cache(16)
def _class_names(metadata: bytes | None) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column. `datasets` stores numbers, and keeps the names in the schema."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(metadata or b"")["info"]["features"]
        labels = {name: each for name, each in features.items() if isinstance(each, dict)}
        return {name: each["names"] for name, each in labels.items() if each.get("_type") == "ClassLabel"}
    return {}


def _ipc_batches(file: Any) -> Iterator[Any]:
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_footer:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _plain(value: Any, kind: Any) -> Any:
    if value is None or value != value:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        # Widened, a 0.1 would be trained as 0.10000000149011612.
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    if pa.types.is_struct(kind):
        # A struct has every key of every row. The nulls that fill the gaps cannot be told from real ones.
        return {field.name: _plain(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pa.types.is_map(kind):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    return value


@contextmanager
def _explained(location: str, file_format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as a bare OSError too. System and network errors have a number or a subclass.
        if not isinstance(error, pa.ArrowException) and (error.errno or type(error) is not OSError):
            raise
        raise InputError(f"{location} is not a whole {file_format} file ({first_line(error)}).") from None
