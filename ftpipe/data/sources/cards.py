"""Reading a dataset's files as its card tells the `datasets` library to: its builder's options and its class names."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import groupby, islice
from typing import Any

from ftpipe.data.rows.records import Payload, RowError, as_text, broken_row, normalise_name, parse_json, parse_row
from ftpipe.data.sources.file_formats import open_text
from ftpipe.data.sources.headers import Header
from ftpipe.data.sources.readers import bounded_lines, csv_records, table_row
from ftpipe.pipeline.errors import InputError

# These change the speed, or how cells become numbers and nulls. Here a cell stays text.
_WITHOUT_EFFECT = {
    *("name", "version", "data_dir", "data_files", "description", "features", "chunksize", "block_size", "batch_size"),
    *("use_threads", "engine", "memory_map", "verbose", "decode_num_threads", "on_mixed_types", "float_precision"),
    *("keep_default_na", "na_filter", "thousands", "decimal", "date_format"),
}
# The options that are followed, each with a test of its value.
_FOLLOWED = {
    "encoding": lambda value: isinstance(value, str),
    "sample_by": lambda value: value in ("paragraph", "document"),
    "keep_linebreaks": lambda value: value is True,
    "field": lambda value: isinstance(value, str),
    "sep": lambda value: isinstance(value, str) and len(value) == 1,
    "names": lambda value: isinstance(value, list),
    "header": lambda value: value in (0, None),
    "skiprows": lambda value: isinstance(value, int),
    "skipinitialspace": lambda value: value is True,
    "quoting": lambda value: value == csv.QUOTE_NONE,
}
# `datasets` copies these to `sep` and `names`.
_ALIASES = ("delimiter", "column_names")


@dataclass(frozen=True)
class Card:
    """What a dataset's card says about reading its files. The empty card says nothing."""

    # The builder's options that differ from their defaults, by their names in `datasets`.
    options: dict[str, Any] = field(default_factory=dict)
    # The names of each column's classes, in the order of their numbers.
    classes: dict[str, list[str]] = field(default_factory=dict)
    encoding: str | None = None

    def rows(self, location: str, file_format: str, encoding: str) -> Iterator[tuple[int, bytes]]:
        """Yield the rows of a text, CSV or JSON file as the card's options have it read, each with its line."""
        if file_format == "json":
            yield from _field_rows(location, encoding, self.options["field"])
            return
        with open_text(location, encoding) as file:
            lines = bounded_lines(file, location)
            yield from (
                _table_rows(lines, self.options, location) if file_format == "csv" else _texts(lines, self.options)
            )

    def with_class_names(self, payload: Payload) -> Payload:
        """Return a row with the name of each class in place of its number."""
        if not self.classes:
            return payload
        try:
            row = dict(parse_row(payload))
            for column in row:
                if names := self.classes.get(normalise_name(column)):
                    row[column] = _class_name(row[column], names, column)
        except RowError as error:
            return broken_row(str(error))
        return row if isinstance(payload, dict) else as_text(row).encode()


def card_of(builder: Any, name: str) -> Card:
    """Return the card of a `datasets` builder, or refuse one with an option that ftpipe cannot follow."""
    config, features = builder.config, builder.info.features or {}
    values = {each.name: getattr(config, each.name) for each in fields(config)}
    usual = {each.name: each.default for each in fields(config)}
    ignored = {*_WITHOUT_EFFECT, *_ALIASES}
    options = {key: value for key, value in values.items() if value != usual[key] and key not in ignored}
    for key, value in options.items():
        if key not in _FOLLOWED or not _FOLLOWED[key](value):
            raise InputError(
                f"The dataset card of {name} has its files read with {key}={value!r}, which ftpipe cannot follow. "
                "Load it with datasets.load_dataset, write it with to_parquet, and name that file."
            )
    if builder.name == "text" and options.setdefault("sample_by", "line") == "document":
        options = {key: options[key] for key in options.keys() & {"encoding"}}
    elif builder.name == "text":
        options["column"] = next(iter(features), "text")
    classes = {
        normalise_name(column): [str(each) for each in kind.names]
        for column, kind in features.items()
        if type(kind).__name__ == "ClassLabel"
    }
    encoding = options.pop("encoding", None)
    return Card(options, classes, encoding)


def _class_name(value: Any, names: list[str], column: str) -> str | None:
    if value in (None, "") or value in names:
        return value or None
    with suppress(ValueError, TypeError, OverflowError):
        number = int(float(value))
        # -1 marks a row without a label, as in a test split.
        if number == float(value) and -1 <= number < len(names):
            return None if number == -1 else names[number]
    raise RowError(f"its {column} is {value!r}, which is none of the {len(names)} classes in the dataset card")


def _texts(lines: Iterable[str], options: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
    numbered: Iterable[tuple[int, str]] = enumerate(lines, 1)
    if options["sample_by"] == "paragraph":
        groups = (list(group) for is_gap, group in groupby(numbered, lambda each: each[1] == "\n") if not is_gap)
        numbered = ((group[0][0], "".join(text for _, text in group)) for group in groups)
    for line, text in numbered:
        row = {options["column"]: text if options.get("keep_linebreaks") else text.rstrip("\n")}
        yield line, json.dumps(row, ensure_ascii=False).encode(errors="surrogateescape")


def _table_rows(lines: Iterable[str], options: dict[str, Any], location: str) -> Iterator[tuple[int, bytes]]:
    skipped, delimiter = options.get("skiprows", 0), options.get("sep", ",")
    layout = Header(last_line=skipped, delimiter=delimiter, is_spaced=options.get("skipinitialspace", False))
    lines = islice(lines, skipped, None)
    records = csv_records(lines, layout, location)
    if options.get("quoting") == csv.QUOTE_NONE:
        records = ((at, line.rstrip("\n").split(delimiter), None) for at, line in enumerate(lines, skipped + 1))
    records = (record for record in records if record[2] or any(map(str.strip, record[1])))
    cells = options.get("names")
    # pandas takes the first row for the header unless it is given names, or is told otherwise.
    if options.get("header", None if cells else 0) == 0:
        _, written, _ = next(records, (0, [], None))
        cells = cells or written
    header = Header([normalise_name(str(cell)) for cell in cells or ()], delimiter=delimiter)
    for line, row, problem in records:
        if not header.cells:
            header = Header([str(at) for at in range(len(row))], delimiter=delimiter)
        yield line, broken_row(problem) if problem else table_row(header.cells, row, header)


def _field_rows(location: str, encoding: str, key: str) -> Iterator[tuple[int, bytes]]:
    whole = whole_json(location, encoding)
    items = whole.get(key) if isinstance(whole, dict) else None
    if not isinstance(items, list):
        raise InputError(f"{location} has no list under {key!r}, where its dataset card says that the rows are.")
    for item in items:
        yield 1, as_text({"text": item} if isinstance(item, str) else item).encode(errors="surrogateescape")


def whole_json(location: str, encoding: str) -> Any:
    """Parse a file that is a single JSON value."""
    with open_text(location, encoding) as file:
        text = file.read()
    try:
        return parse_json(text, "the file")
    except RowError as error:
        raise InputError(f"{location}: {error}. Fix it there: rows that span lines cannot be skipped.") from None
