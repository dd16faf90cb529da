"""The prepare stage: hashes the data files, indexes their rows and detects the dataset's format."""

import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from ftpipe.data.row_checks import DataCheck
from ftpipe.data.rows.column_detection import SAMPLE_ROWS, MissingColumn, check_objective
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.field_checks import check_leftovers, check_whole_floats, known_columns, unused_names
from ftpipe.data.rows.records import RowFilter
from ftpipe.data.rows.row_types import PAIR, PROMPT
from ftpipe.data.rows.split_marks import is_metadata
from ftpipe.data.settings import ANSWERS, FILTERED_COLUMNS, MAPPED_COLUMNS, TEXT_FILES, WHOLE_CONVERSATIONS
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.file_formats import BINARY_FORMATS
from ftpipe.data.sources.indexed_table import IndexedFile, Table, TableFeed, index_source
from ftpipe.data.sources.source_notes import check_files
from ftpipe.data.sources.streams import leading_shapes
from ftpipe.images import check_first_images, check_image_columns, check_images_dir, check_model_takes_images
from ftpipe.models.settings import CONVERSATIONS
from ftpipe.need_handlers import reads_extra_columns
from ftpipe.pipeline.cache_store import Entry, Task, Work
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.setting_declarations import settings_of
from ftpipe.pipeline.unused_settings import changed_settings, enforce, enforce_facts
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.settings import Config
from ftpipe.stages.data_check import check_sample, head_of_streams

VERSION = 1
# Increase this when the detection of row formats changes, since an index stores each file's format.
_DETECTION_VERSION = 7


@dataclass(frozen=True)
class Prepared:
    entry: Entry
    # None for a stream.
    table: Table | None
    # None where there is no separate evaluation data.
    eval_table: Table | None
    shapes: list[Shape]
    # The names of the fields that training does not use, joined for printing.
    unused: str
    # Whether the user's reward functions receive the unused fields.
    passes_fields_on: bool
    data_check: DataCheck

    @property
    def trains_on_chat(self) -> bool:
        return not all(shape.is_text for shape in self.shapes)

    @property
    def needs_template(self) -> bool:
        """Return whether the training or the evaluation rows hold conversations."""
        return not all(shape.is_text for shape in self.shapes + (self.eval_table.shapes if self.eval_table else []))

    @property
    def summary(self) -> str:
        rows = "a stream" if self.table is None else count(len(self.table), "row")
        parts = list(dict.fromkeys(shape.describe() for shape in self.shapes))
        if self.unused:
            parts.append(f"{'also for reward functions' if self.passes_fields_on else 'not used'}: {self.unused}")
        return f"{rows}, {'; '.join(parts)}"


def data_inputs(request: DataRequest) -> dict[str, Any]:
    """Return the fingerprints of the training and evaluation data, as inputs for a cache key."""
    return {"the data": request.fingerprints, "the evaluation data": request.eval_fingerprints}


def prepare(request: DataRequest) -> Prepared:
    data, sources = request.data, request.sources + request.eval_sources
    enforce_facts(data, {TEXT_FILES: lambda: any(set(each.formats) - set(BINARY_FORMATS) for each in sources)}, "data")
    check_images_dir(request)
    check_files(
        request.sources,
        request.eval_sources,
        data,
        request.store,
        request.reporter,
        trains=request.is_for_training,
        accepted=_accepted_data(request),
    )

    started = time.perf_counter()
    table = None if data.streaming else _table(request, request.sources)
    eval_table = _table(request, request.eval_sources) if request.eval_sources else None
    if table:
        by_file, sizes = table.shapes_by_file, table.source_sizes
    else:
        by_file, sizes = [], []
        for source in request.sources:
            leading, size = _leading_rows(request, source)
            by_file += [(source.name, shape) for shape in leading]
            sizes.append(size)
    _check_shapes(request, by_file + (eval_table.shapes_by_file if eval_table else []))
    shapes = [shape for _, shape in by_file]
    # This comes before the held-out rows are chosen and cached, since their images' bytes decide them.
    if any(shape.has_images for shape in shapes) and request.processor:
        check_first_images(TableFeed(table, len(table)) if table else head_of_streams(request, SAMPLE_ROWS))
    task = Task("prepare", VERSION, request.spec("prepare"), data_inputs(request))
    entry = request.data_store.get_or_build(task, lambda work: {"sizes": sizes})
    marks = [name for shape in shapes for name in shape.marks if data.test_rows == "hold_out" and not is_metadata(name)]
    unused = unused_names(shapes, [*RowFilter(data.filter).conditions, *marks])
    checked = check_sample(request, table)
    if table and data.merge_labels:
        table = table.with_spellings(checked.spellings)
    entry = replace(entry, seconds=time.perf_counter() - started)
    passes_fields_on = reads_extra_columns(request.objective.build())
    return Prepared(entry, table, eval_table, shapes, unused, passes_fields_on, checked.findings)


def _accepted_data(request: DataRequest) -> list[str]:
    """Return the fingerprints of the data that the run was made with, which it keeps whatever is refused today."""
    run = request.scored_run or request.resumed_run
    # A named encoding is in no fingerprint, and skipped rows may be damaged UTF-8, which a guess would now garble.
    if not run or run.shown_settings.get("data", {}).get("encoding"):
        return []
    if run.record.get("data", {}).get("dropped", {}).get("broken"):
        return []
    return [*run.record.get("data_fingerprint", []), *run.record.get("eval_data_fingerprint", [])]


def _leading_rows(request: DataRequest, source: Source) -> tuple[list[Shape], int]:
    """Detect the row formats from a dataset's first rows. Return the formats and the number of rows read."""

    def read() -> dict[str, Any]:
        shapes = leading_shapes(source)
        distinct = {id(each): each for each in shapes}.values()
        return {"shapes": [asdict(shape) for shape in distinct], "rows": len(shapes)}

    question = ["leading rows", _DETECTION_VERSION, source.fingerprint, request.data.encoding]
    found = request.data_store.memoize(question, read)
    return [Shape(**shape) for shape in found["shapes"]], found["rows"]


def _check_shapes(request: DataRequest, by_file: list[tuple[str, Shape]]) -> None:
    """Raise if the dataset's format does not suit the objective, or if a setting or column would be ignored."""
    data, objective = request.data, request.objective
    filtered = RowFilter(data.filter).conditions
    columns = known_columns([shape for _, shape in by_file])
    enforce_facts(replace(data, filter=filtered), {FILTERED_COLUMNS: columns}, "data")
    # Check each distinct shape once, and name the first file that has it.
    for file, shape in {repr(shape): (file, shape) for file, shape in reversed(by_file)}.values():
        check_objective(shape, objective.name, objective.build().row_kind, file)
        check_model_takes_images(request, file, shape)
        facts = {WHOLE_CONVERSATIONS: not (shape.is_pair or shape.kind), ANSWERS: shape.kind != PROMPT}
        rows = "on pairs, of which only the answers count" if shape.is_pair else f"with objective={objective.name}"
        enforce_facts(data, facts, "data", rows=rows)
        if data.check_fields:
            # A run that has begun on these rows stays usable, whatever is refused today.
            with suppress(InputError) if _has_begun(request) else nullcontext():
                _check_fields(request, file, shape)


def _has_begun(request: DataRequest) -> bool:
    run = request.scored_run or request.resumed_run
    return run is not None and run.record.get("data_fingerprint") == request.fingerprints


def _check_fields(request: DataRequest, file: str, shape: Shape) -> None:
    check_image_columns(request, file, shape)
    if not reads_extra_columns(request.objective.build()):
        for warning in check_leftovers(shape, file, RowFilter(request.data.filter).conditions):
            request.reporter.warn(warning)
    check_whole_floats(shape, file)


def _table(request: DataRequest, sources: list[Source]) -> Table:
    return Table([(source, _index(request, source)) for source in sources])


def _index(request: DataRequest, source: Source) -> list[IndexedFile]:
    """Index the rows of one dataset. The index is cached per dataset, so different mixtures can share it."""

    def build(work: Work) -> dict[str, Any]:
        with request.reporter.progress(f"indexing {source.name}"), source.watch.reading():
            return {"parts": index_source(source, work.folder)}

    spec = {"data.encoding": request.data.encoding, "data.columns": source.columns}
    spec |= {"the kind of row": source.row_kind} if source.row_kind else {}
    entry = request.data_store.get_or_build(Task("index", _DETECTION_VERSION, spec, {"the data": source.digest}), build)
    return [IndexedFile(source, part, entry.folder) for part in entry.result["parts"]]


def without_idle_settings(context: Context, inherited: dict[str, str]) -> Context:
    """Reset settings that were meant for another dataset, such as a config file's column mapping."""
    # This must run before any cache key is made, since the keys hold these settings.
    # `inherited` maps each setting that was set before the dataset was chosen to where it was set.
    request = request_without_idle_settings(context.data, inherited)
    if request is context.data:
        return context
    return replace(context, config=replace(context.config, data=request.data, model=request.model_settings))


def request_without_idle_settings(request: DataRequest, inherited: dict[str, str]) -> DataRequest:
    """Reset the data settings that were meant for another dataset, and return the updated request."""
    finders = {MAPPED_COLUMNS: _columns_fit, FILTERED_COLUMNS: _filtered, CONVERSATIONS: _has_chat}
    # The order matters: each finder reads the data with the settings that the earlier finders left.
    for condition, find in finders.items():
        settings = [
            replace(given, origin=inherited[given.key], yields_to=lambda subject: True)
            for given in changed_settings(request.model_settings, "model") + changed_settings(request.data, "data")
            if given.key in inherited
        ]
        for key, note in enforce(settings, {condition: partial(find, request)}).items():
            request.reporter.info(note)
            request = _with_default(request, key)
    return request


def _shapes(request: DataRequest, sources: list[Source]) -> list[Shape]:
    return [shape for source in sources for shape in _leading_rows(request, source)[0]]


def _columns_fit(request: DataRequest) -> bool:
    wants_pairs = request.objective.build().row_kind == PAIR
    try:
        return all(shape.is_pair == wants_pairs for shape in _shapes(request, request.sources))
    except MissingColumn:
        return False


def _filtered(request: DataRequest) -> list[str]:
    """Return data.filter's keys, or [] if none of them is a column of the dataset."""
    entries = request.data.filter or {}
    fits = RowFilter(entries).conditions.keys() & known_columns(_shapes(request, request.sources))
    # A filter that matches only some columns is kept, so that `prepare` reports the error later.
    return list(entries) if fits else []


def _has_chat(request: DataRequest) -> bool:
    return not all(shape.is_text for shape in _shapes(request, request.sources + request.eval_sources))


def _with_default(request: DataRequest, key: str) -> DataRequest:
    section, _, name = key.partition(".")
    default: dict[str, Any] = {name: settings_of(Config)[key].default}
    if section == "model":
        return replace(request, model_settings=replace(request.model_settings, **default))
    return replace(request, data=replace(request.data, **default))
