"""Prepare: fingerprint the sources, index their rows and detect their shape."""

from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from ftpipe.data.order import ROWS_FOR_FULL_HOLD_OUT
from ftpipe.data.rows.detection import SAMPLE_ROWS, check_objective, detect_shape, expected_names, parse_sample
from ftpipe.data.rows.shapes import Shape
from ftpipe.data.sources.indexing import index_source
from ftpipe.data.sources.locating import Source
from ftpipe.data.sources.reading import TYPED_FORMATS
from ftpipe.data.sources.streaming import source_rows
from ftpipe.data.sources.table import PartReader, Table
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.settings import spec_of
from ftpipe.pipeline.store import Entry, Work
from ftpipe.runs.context import Context

VERSION = 1


@dataclass(frozen=True)
class Prepared:
    entry: Entry
    # None for a stream.
    table: Table | None
    # None where there is no separate evaluation data.
    eval_table: Table | None

    @property
    def shapes(self) -> list[Shape]:
        return [Shape(**shape) for shape in self.entry.result["shapes"]]

    @property
    def has_conversations(self) -> bool:
        return not all(shape.is_text for shape in self.shapes)

    @property
    def summary(self) -> str:
        rows = "a stream" if self.table is None else count(len(self.table), "row")
        return f"{rows}, {'; '.join(dict.fromkeys(shape.describe() for shape in self.shapes))}"


def data_inputs(context: Context) -> dict[str, Any]:
    return {
        "the data": [source.fingerprint for source in context.sources],
        "the evaluation data": [source.fingerprint for source in context.eval_sources],
    }


def prepare(context: Context) -> Prepared:
    formats = {name for source in context.sources + context.eval_sources for name in source.formats}
    if context.config.data.encoding and formats <= set(TYPED_FORMATS):
        raise InputError("data.encoding has no effect on Parquet or Arrow files, which are always UTF-8. Remove it.")
    tables: dict[str, Table | None] = {}

    def open_tables() -> None:
        tables["train"] = None if context.config.data.streaming else _table(context, context.sources)
        tables["eval"] = _table(context, context.eval_sources) if context.eval_sources else None

    def build(work: Work) -> dict[str, Any]:
        open_tables()
        table = tables["train"]
        if table is None:
            return _look_at_streams(context)
        return {"shapes": _distinct(table.shapes), "sizes": table.source_sizes}

    task = Task("prepare", VERSION, spec_of(context.config, "prepare"), data_inputs(context))
    entry = context.data_store.get_or_build(task, build)
    if not tables:
        open_tables()
    prepared = Prepared(entry, tables["train"], tables["eval"])
    for shape in prepared.shapes if prepared.table is None else ():
        check_objective(shape, context.config.objective.has_pairs, " or ".join(each.name for each in context.sources))
    return prepared


def _table(context: Context, sources: list[Source]) -> Table:
    table = Table([(source, _readers(context, source)) for source in sources])
    for source, size in zip(sources, table.source_sizes, strict=True):
        if not size:
            raise _no_rows(source)
    return table


def _readers(context: Context, source: Source) -> list[PartReader]:
    encoding = context.config.data.encoding

    def build(work: Work) -> dict[str, Any]:
        with context.reporter.progress(f"indexing {source.name}"):
            parts = index_source(source, encoding, expected_names(source.columns), work.folder)
        parts = [part for part in parts if part["rows"]]
        for part in parts:
            reader = PartReader(source, part, work.folder)
            sample = parse_sample(reader.read(range(min(part["rows"], SAMPLE_ROWS))), reader.place)
            part["shape"] = asdict(detect_shape(sample, source.columns, source.files[part["file"]]))
        return {"parts": parts}

    spec = {"data.encoding": encoding, "data.columns": source.columns}
    entry = context.data_store.get_or_build(Task("index", VERSION, spec, {"the data": source.digest}), build)
    for part in entry.result["parts"]:
        check_objective(Shape(**part["shape"]), context.config.objective.has_pairs, source.files[part["file"]])
    if guessed := [part for part in entry.result["parts"] if part.get("guessed_cp1252")]:
        name = source.name if guessed[0]["format"] == "text" else source.files[guessed[0]["file"]]
        context.reporter.warn(
            f"{name} is not UTF-8, so it is read as Windows-1252. If ftpipe inspect shows wrong letters, "
            "name the encoding with data.encoding."
        )
    return [PartReader(source, part, entry.folder) for part in entry.result["parts"]]


def _look_at_streams(context: Context) -> dict[str, Any]:
    """Read just far enough to know the shapes, and whether a stream is too short for a full hold-out."""
    shapes, sizes = [], []
    for source in context.sources:
        rows = source_rows(source, context.config.data.encoding)
        head = [row.shape for _, row in islice(rows, ROWS_FOR_FULL_HOLD_OUT)]
        if not head:
            raise _no_rows(source)
        shapes += head
        sizes.append(len(head))
    return {"shapes": _distinct(shapes), "sizes": sizes}


def _distinct(shapes: list[Shape]) -> list[dict[str, Any]]:
    return [asdict(shape) for shape in {repr(shape): shape for shape in shapes}.values()]


def _no_rows(source: Source) -> InputError:
    if any(source.row_range):
        first, last = (end or "" for end in source.row_range)
        return InputError(f"{source.name} has no rows in the range [{first}:{last}]. Widen the split's range.")
    return InputError(f"{source.name} holds no rows. Check that it is the right file and was saved in full.")
