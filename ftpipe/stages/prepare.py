"""Prepare: fingerprint the sources, index their rows and detect their shape."""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from ftpipe.data.rows.detection import check_objective
from ftpipe.data.rows.shapes import Shape
from ftpipe.data.sources.indexing import index_source
from ftpipe.data.sources.locating import Source
from ftpipe.data.sources.opening import TYPED_FORMATS
from ftpipe.data.sources.streaming import leading_shapes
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
    def any_conversations(self) -> bool:
        """Return whether the training or the evaluation rows have any."""
        return not all(shape.is_text for shape in self.shapes + (self.eval_table.shapes if self.eval_table else []))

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
    config, sources = context.config, context.sources + context.eval_sources
    if config.data.encoding and all(name in TYPED_FORMATS for source in sources for name in source.formats):
        raise InputError("data.encoding has no effect on Parquet or Arrow files, which are always UTF-8. Remove it.")
    for warning in dict.fromkeys(warning for source in sources for warning in source.encoding_warnings()):
        context.reporter.warn(warning)

    @cache
    def tables() -> tuple[Table | None, Table | None]:
        table = None if config.data.streaming else _table(context, context.sources)
        return table, _table(context, context.eval_sources) if context.eval_sources else None

    def build(work: Work) -> dict[str, Any]:
        if table := tables()[0]:
            shapes, sizes = table.shapes, table.source_sizes
        else:
            heads = [leading_shapes(source) for source in context.sources]
            shapes, sizes = [shape for head in heads for shape in head], [len(head) for head in heads]
        return {"shapes": list({repr(shape): asdict(shape) for shape in shapes}.values()), "sizes": sizes}

    task = Task("prepare", VERSION, spec_of(config, "prepare"), data_inputs(context))
    prepared = Prepared(context.data_store.get_or_build(task, build), *tables())
    if config.data.streaming:
        for shape in prepared.shapes:
            _check_shape(context, shape, " or ".join(each.name for each in context.sources))
    return prepared


def _table(context: Context, sources: list[Source]) -> Table:
    table = Table([(source, _index(context, source)) for source in sources])
    for file, shape in table.shapes_by_file:
        _check_shape(context, shape, file)
    return table


def _check_shape(context: Context, shape: Shape, file: str) -> None:
    objective = context.config.objective
    check_objective(shape, objective.name, objective.build().row_kind, file)


def _index(context: Context, source: Source) -> list[PartReader]:
    """Index a source in a cache entry of its own, which other mixtures and ranges reuse."""

    def build(work: Work) -> dict[str, Any]:
        with context.reporter.progress(f"indexing {source.name}"):
            return {"parts": index_source(source, work.folder)}

    spec = {"data.encoding": context.config.data.encoding, "data.columns": source.columns}
    entry = context.data_store.get_or_build(Task("index", VERSION, spec, {"the data": source.digest}), build)
    return [PartReader(source, part, entry.folder) for part in entry.result["parts"]]
