"""Finds the held-out rows of a run's data, and the rows that earlier runs were trained on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from ftpipe.data.hold_out import (
    Candidate,
    Split,
    TrainedRows,
    candidates_among,
    choose_split,
    load_trained_rows,
    marked_split,
)
from ftpipe.data.row_order import Indices, held_out_rows, rows_for, size_by_position
from ftpipe.data.rows.records import RowError, RowFilter, parse_record
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import Feed, RawRow, dataset_items, read_batches
from ftpipe.data.sources.indexed_table import Table, split_table
from ftpipe.data.sources.streams import LEADING_ROWS, leading_rows, split_streams
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.pipeline.cache_store import Task, Work
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter, count
from ftpipe.reports.console import Display
from ftpipe.runs.context import DataRequest
from ftpipe.runs.run import SPLIT, Run
from ftpipe.stages.prepare import Prepared, prepare

# Increase this when the same data would be split differently.
VERSION = 2
# Up to this size every row is read. Beyond it only a sample is, so that a short run starts quickly.
_MOST_ROWS_READ, _MOST_BYTES_READ = 125_000, 500 << 20
_SAMPLE_ROWS, _STREAM_SAMPLE_ROWS, _SAMPLE_BYTES = 10_000, 2000, 32 << 20
_SAMPLE_PER_ASKED_ROW = 5
_ROWS_AT_ONCE = 256


def holds_rows_out(request: DataRequest) -> bool:
    return not request.eval_sources and request.data.eval_rows != 0


def run_with_split(request: DataRequest) -> Run | None:
    """Return the run whose stored held-out rows this request takes, or None if it chooses its own."""
    run = request.scored_run or request.resumed_run
    is_usable = run and holds_rows_out(request) and run.record.get("data_fingerprint") == request.fingerprints
    return run if run and is_usable and _has_split_file(run, request) and run.record["split"]["key"] else None


def split_key(request: DataRequest) -> str | None:
    """Return a cache key for the choice of held-out rows, or None if no rows are to be held out."""
    if run := run_with_split(request):
        return str(run.record["split"]["key"])
    if not holds_rows_out(request):
        return None
    data = request.data
    by_content = [data.filter, data.test_rows, earlier_key(request)] if data.hold_out_by == "content" else []
    return digest_of([VERSION, request.spec("prepare"), request.fingerprints, data.eval_rows, *by_content])[:32]


def split_of(request: DataRequest, prepared: Prepared) -> Split:
    """Return the held-out rows: those that the run has stored, or else those that today's rule picks."""
    if run := run_with_split(request):
        return Split.load(run.path / SPLIT)
    if not holds_rows_out(request):
        return Split()
    data, sizes = request.data, prepared.entry.result["sizes"]
    asked = None if data.eval_rows is None else rows_for(data.eval_rows, sum(sizes))
    # A stream's rows are counted only up to LEADING_ROWS, so it may have more.
    if asked and asked >= sum(sizes) and not (data.streaming and LEADING_ROWS in sizes):
        raise InputError(
            f"data.eval_rows={asked} leaves nothing to train on: the data has {count(sum(sizes), 'row')}. "
            "Lower it, or give the evaluation rows in a file of their own with data.eval_path."
        )
    if data.hold_out_by == "position":
        size = asked or size_by_position(sizes, is_stream=data.streaming)
        if data.streaming:
            return Split(sorted(range(size), key=lambda number: number % len(sizes)))
        return Split(held_out_rows(sum(sizes), size).tolist())

    def choose() -> dict[str, Any]:
        fewest = _SAMPLE_PER_ASKED_ROW * (asked or 0)
        if prepared.table is None:
            rows, is_sample = leading_rows(request.sources, _STREAM_SAMPLE_ROWS, _SAMPLE_BYTES, fewest), True
        else:
            rows, is_sample = _rows_to_choose_from(prepared.table, fewest)
        with request.reporter.progress("choosing the held-out rows"):
            candidates = candidates_among(rows, RowFilter(data.filter))
            marked = _marked_rows(request, prepared.table if is_sample else None, candidates)
        if not marked:
            return asdict(choose_split(candidates, asked, earlier_rows(request), is_sample=is_sample))
        others, lacking = [each for each in candidates if not each.mark], max((asked or 0) - len(marked), 0)
        if not others and prepared.table is not None:
            raise InputError(
                f"The column {marked[0].mark} marks every row of data.path as a test row. Name the training rows there "
                "or, to train on these all the same, add data.test_rows=train."
            )
        further = choose_split(others, lacking, earlier_rows(request), is_sample=is_sample) if lacking else Split()
        return asdict(marked_split(marked, further))

    return Split(**request.data_store.memoize(["split", split_key(request)], choose))


def _marked_rows(request: DataRequest, sampled: Table | None, candidates: list[Candidate]) -> list[Candidate]:
    """Return the rows that a column marks as test rows. `sampled` is the table, if `candidates` are only a sample."""
    if request.data.test_rows == "train":
        return []
    marked = [each for each in candidates if each.mark]
    # Only a table that is seen to have such rows is read whole. Training drops any others as it meets them.
    if sampled and (marked or any(map(_is_marked, sampled.read(np.array([0, len(sampled) - 1]))))):
        rows = (each for each in _numbered_rows(sampled, np.arange(len(sampled))) if _is_marked(each[1]))
        return candidates_among(islice(rows, _MOST_ROWS_READ), RowFilter(request.data.filter))
    return marked


def _is_marked(row: RawRow) -> bool:
    with suppress(RowError):
        return bool(row.shape.test_mark(parse_record(row.payload)))
    return False


def _rows_to_choose_from(table: Table, fewest: int) -> tuple[Iterator[tuple[int, RawRow]], bool]:
    """Return a table's rows with their numbers, and whether they are only a sample, of at least `fewest` rows."""
    size, row_bytes = len(table), table.bytes_per_row()
    if size > _MOST_ROWS_READ or size * row_bytes > _MOST_BYTES_READ:
        size = min(max(min(_SAMPLE_ROWS, int(_SAMPLE_BYTES / row_bytes)), fewest), size)
    # The pieces of a text file are known as such only when they are read in a row.
    is_in_order = size == len(table) or table.has_text_files
    numbers = np.arange(size) if is_in_order else np.sort(held_out_rows(len(table), size))
    return _numbered_rows(table, numbers), size < len(table)


def _numbered_rows(table: Table, numbers: Indices) -> Iterator[tuple[int, RawRow]]:
    batches = (numbers[start : start + _ROWS_AT_ONCE] for start in range(0, len(numbers), _ROWS_AT_ONCE))
    return chain.from_iterable(zip(each.tolist(), table.read(each), strict=True) for each in batches)


def feeds_of(request: DataRequest, prepared: Prepared, split: Split, keys: tuple[str, str]) -> tuple[Feed, Feed]:
    """Return readers of the training rows and of the held-out rows. A stream's rows are cached under `keys`."""
    if prepared.table is not None:
        return split_table(prepared.table, request.sources, split.held_out, request.seed)
    train, evaluation = (request.data_store.root / "streams" / key for key in keys)
    return split_streams(request.sources, split.held_out, request.seed, request.data.shuffle_buffer, train, evaluation)


def earlier_key(request: DataRequest) -> list[Any]:
    """Return what a cache key needs to know of the rows that earlier runs trained on."""
    if not (run := request.earlier_run):
        return []
    is_stored = _has_split_file(run, request)
    return [run.record["train_key"], run.record["split"]["unknown"] if is_stored else earlier_rows(request).unknown]


def earlier_rows(request: DataRequest) -> TrainedRows:
    """Return what the run that is built on, or scored, was trained on, together with the runs before it."""
    return _rows_trained_by(request.earlier_run, request) if request.earlier_run else TrainedRows()


def warn_of_unknown_rows(unknown: Sequence[str], reporter: Reporter) -> None:
    if unknown:
        reporter.warn(
            f"It is not known which rows {', '.join(unknown)} trained on: no record of them was kept, and the data or "
            "the run has changed or is gone. The evaluation rows may include some, so the figures may be too good. "
            "Restore it, or evaluate on rows that are certainly new."
        )


def _has_split_file(run: Run, request: DataRequest) -> bool:
    path, written = run.path / SPLIT, run.record.get("written", {}).get(SPLIT)
    return "split" in run.record and path.is_file() and request.store.digests.of(path) == written


def _rows_trained_by(run: Run, request: DataRequest) -> TrainedRows:
    if _has_split_file(run, request):
        return load_trained_rows(run.path / SPLIT, run.record["split"]["unknown"])

    def build(work: Work) -> dict[str, Any]:
        Split().save(work.folder / SPLIT, _read_training_rows(run, request))
        return {}

    task = Task("trained_rows", VERSION, {}, {"the run": run.record["train_key"]})
    try:
        own = load_trained_rows(request.store.get_or_build(task, build).folder / SPLIT, [])
    except InputError:
        own = TrainedRows(unknown=(run.folder_name,))
    if parent := run.parent:
        return own | _rows_trained_by(parent, request)
    return own | TrainedRows(unknown=(run.chained_from["run"],)) if run.chained_from else own


def _read_training_rows(run: Run, later: DataRequest) -> TrainedRows:
    """Digest the rows of a run that stored no digests. Raise if its data is no longer as it was."""
    settings = run.settings
    data = DataSettings(**settings["data"] | {"eval_path": None, "eval_split": None, "eval_shuffle": False})
    paths: list[Any] = [{**item, "path": run.relocated(item["path"])} for item in dataset_items(data.path, {})]
    eval_rows = 0 if run.record.get("eval_data_fingerprint") else data.eval_rows
    request = replace(
        later,
        data=replace(data, path=paths, eval_rows=eval_rows, check_fields=False),
        objective=ObjectiveSettings(name=run.value("objective.name")),
        seed=run.value("seed") if run.value("train.shuffle") is not False else None,
        model_settings=replace(later.model_settings, name=run.model_name),
        reporter=Display("error"),
        scored_run=None,
        resumed_run=run,
    )
    if "data" not in run.record or request.fingerprints != run.record["data_fingerprint"]:
        raise InputError(f"The data of {run.path} has changed.")
    prepared, key = prepare(request), digest_of(["trained rows", run.record["train_key"]])[:32]
    feed, _ = feeds_of(request, prepared, split_of(request, prepared), (key, key))
    rows = chain.from_iterable(read_batches(feed, 0, run.record["data"]["read"], _ROWS_AT_ONCE))
    return TrainedRows.of([each.digests for each in candidates_among(enumerate(rows), RowFilter(data.filter))])
