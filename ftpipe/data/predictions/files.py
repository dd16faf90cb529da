"""The input files of `ftpipe predict`, with their prompt columns, and the choice of how its output is written."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from ftpipe.data.predictions.delimited import CsvTable, write_delimited
from ftpipe.data.predictions.json_rows import LINE_SUFFIXES, JsonTable, TextLines, write_json_array, write_json_lines
from ftpipe.data.predictions.sheets import SheetTable, check_fits_a_sheet, write_workbook
from ftpipe.data.predictions.table import Added, Converted, Entry, InputTable
from ftpipe.data.rows.column_detection import SAMPLE_ROWS, detect_prompt, expected_names, parse_sample, prompt_columns
from ftpipe.data.rows.column_roles import Columns, Shape, required_columns
from ftpipe.data.rows.field_checks import overrides_for
from ftpipe.data.rows.records import Record
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.file_formats import TYPED_FORMATS
from ftpipe.data.sources.headers import repeated_names
from ftpipe.pipeline.errors import InputError

_TABLES: dict[str, type[InputTable]] = {"csv": CsvTable, "json": JsonTable, "text": TextLines, "workbook": SheetTable}
_WRITERS: dict[str, Callable[[Path, Converted, Added], None]] = {
    **dict.fromkeys(LINE_SUFFIXES, write_json_lines),
    ".json": write_json_array,
    ".csv": partial(write_delimited, ","),
    ".tsv": partial(write_delimited, "\t"),
}
_TYPED_SUFFIXES = ".parquet", ".arrow"
SUFFIXES = *_WRITERS, ".xlsx", *_TYPED_SUFFIXES
# Only a copy of such a file can have these.
_SUFFIXES_OF_COPIES = ".txt", ".xlsm"


@dataclass(frozen=True)
class PromptFile:
    """One input file, with its detected prompt columns."""

    table: InputTable
    shape: Shape
    # Which of the file's rows lie in the split's range, or None for all.
    wanted: range | None = None

    def entries(self) -> Iterator[tuple[Entry, bool]]:
        """Yield each row, and whether it lies in the range. As in training, the range does not count blank rows."""
        number = 0
        with self.table.source.watch.reading():
            for entry in self.table.entries():
                yield entry, self.wanted is None or number in self.wanted
                number += entry.payload is not None

    def place(self, entry: Entry) -> str:
        return self.table.source.place(self.table.number, entry.line)


def header_names(source: Source, trained_on: Columns | None) -> list[str]:
    """Return the column names by which the header of a table of prompts is recognized."""
    typed = source.columns
    return sorted(expected_names(prompt_columns(typed)) if typed else expected_names(None) | expected_names(trained_on))


def prompt_files(sources: Sequence[Source], trained_on: Columns | None) -> list[PromptFile]:
    """Detect which columns hold the prompt in each input file. `trained_on` gives the columns used in training."""
    files = []
    for source in sources:
        names = header_names(source, trained_on)
        found = [_prompt_file(source, number, names, trained_on) for number in range(len(source.files))]
        filled = [file for file in found if file]
        if not filled:
            raise source.no_rows()
        if any(source.row_range):
            ranges = source.ranges_in(
                [sum(entry.payload is not None for entry, _ in file.entries()) for file in filled]
            )
            filled = [replace(file, wanted=rows) for file, rows in zip(filled, ranges, strict=True) if rows]
        files += filled
    return files


def _prompt_file(source: Source, number: int, names: Collection[str], trained_on: Columns | None) -> PromptFile | None:
    table = _table_class(source, number)(source, number, names)
    rows = ((entry.line, entry.payload) for entry in table.entries() if entry.payload is not None)
    if not (head := list(islice(rows, SAMPLE_ROWS))):
        return None
    sample = parse_sample([payload for _, payload in head], source.place(number, head[0][0]))
    shape = prompt_shape(sample, source.columns, trained_on, table.location)
    read = _names_in(shape.columns | shape.optional)
    if table.header and (twice := read.intersection(repeated_names(table.header.cells))):
        place = source.place(number, table.header.line)
        raise InputError(f"{place}: two columns are named {min(twice)}, so the prompt is not clear. Rename one.")
    return PromptFile(table, shape)


def _table_class(source: Source, number: int) -> type[InputTable]:
    file_format = source.formats[number]
    if file_format == "pdf":
        raise InputError(f"{source.files[number]} is a document, and has no rows. Put the prompts into a table.")
    if file_format in TYPED_FORMATS:
        from ftpipe.data.predictions.typed import TypedTable

        return TypedTable
    # A dataset's card may say how its files are read, which only the source knows.
    return InputTable if source.listing.card.options else _TABLES.get(file_format, InputTable)


def prompt_shape(sample: list[Record], typed: Columns | None, trained_on: Columns | None, file: str) -> Shape:
    """Choose the prompt's columns. Refuse rows that lack one of those from which the run built its prompts."""
    built_from = prompt_columns(trained_on) if trained_on and not typed else {}
    names = list(dict.fromkeys(name for record in sample for name in record))
    # A run that took its prompt from one column takes it from any, and conversations are whole prompts.
    is_built = any("{" in source for source in built_from.values()) or bool(built_from.keys() - {"prompt", "messages"})
    if is_built and "messages" not in names and (missing := sorted(_names_in(built_from).difference(names))):
        raise InputError(
            f"{file} has no column {', '.join(missing)}, and the run built its prompts as {overrides_for(built_from)}. "
            f"Its columns are: {', '.join(names)}. Rename them, or give those settings with these names. If one "
            "column holds whole prompts, add data.columns.prompt=COLUMN (in Python, pass the texts)."
        )
    return detect_prompt(sample, typed, trained_on, file)


def _names_in(columns: Columns) -> set[str]:
    return {name for source in columns.values() for name in required_columns(source)}


def check_suffix(path: Path, *, is_copy: bool = True) -> None:
    if path.suffix.lower() not in (*SUFFIXES, *(_SUFFIXES_OF_COPIES if is_copy else ())):
        raise InputError(f"--out {path} must end in one of: {', '.join(SUFFIXES)}. That decides its format.")


@dataclass(frozen=True)
class Output:
    """The file to write: a copy of the input with further columns where that can be, or else its values anew."""

    path: Path
    tables: list[InputTable]
    # The input's columns, and for each entry whether it is kept.
    columns: list[str]
    is_kept: Sequence[int]
    samples: int

    @property
    def rows(self) -> int:
        return sum(self.is_kept) * self.samples

    @property
    def is_copy(self) -> bool:
        first, *others = self.tables
        return not others and first.can_copy(self._suffix, has_each_row_once=self.samples == 1 and all(self.is_kept))

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower()

    def check(self) -> None:
        """Refuse input that the format cannot hold, before anything is generated."""
        check_suffix(self.path, is_copy=self.is_copy)
        if self._suffix == ".xlsx" and not self.is_copy:
            check_fits_a_sheet(self._input_rows(), self.rows + max(len(self._heading()), 1))

    def write(self, scratch: Path, added: Added) -> str | None:
        """Write the file at `scratch`. Return its encoding, if it is a copy that could not keep the input's."""
        first = self.tables[0]
        if self.is_copy:
            return first.write_copy(scratch, added)
        table = Converted(self.columns, self._heading(), self._input_rows, partial(self._rows_with, added))
        if self._suffix in _TYPED_SUFFIXES:
            from ftpipe.data.predictions.typed import write_typed

            write_typed(self._suffix, scratch, self.tables, table, added)
        elif self._suffix == ".xlsx":
            write_workbook(first.sheet.name if isinstance(first, SheetTable) else None, scratch, table, added)
        else:
            _WRITERS[self._suffix](scratch, table, added)
        return None

    def _heading(self) -> list[Sequence[str]]:
        return [] if self.tables[1:] else self.tables[0].heading()

    def _values(self) -> Iterator[Record]:
        return (table.values(entry) for table in self.tables for entry in table.entries())

    def _input_rows(self) -> Iterator[Record]:
        return (row for row, is_kept in zip(self._values(), self.is_kept, strict=False) if is_kept)

    def _rows_with(self, added: Added) -> Iterator[Record]:
        for row, answers in zip(self._values(), added.read(), strict=False):
            yield from (row | dict(zip(added.columns, cells, strict=True)) for cells in answers)
