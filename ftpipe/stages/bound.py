"""The bound stage: splits off the evaluation rows, orders the training rows and limits how many are used."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ftpipe.data.row_order import Order, hold_out_size, rows_for
from ftpipe.data.settings import SEPARATE_EVAL_DATA
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.sources.indexed_table import TableFeed, split_table
from ftpipe.data.sources.streams import split_streams
from ftpipe.pipeline.cache_store import Entry, Task, Work
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.runs.context import DataRequest
from ftpipe.stages import prepare
from ftpipe.stages.prepare import Prepared, data_inputs

VERSION = 1
# Samples evaluation rows. It is fixed, so that runs with different seeds are evaluated on the same rows.
SAMPLE_SEED = 0


@dataclass(frozen=True)
class Bounded:
    entry: Entry
    train: Feed
    # How many usable rows training needs, or None for all.
    target: int | None
    evaluation: Feed | None
    # The most rows to evaluate on, or None for all.
    eval_target: int | None
    # The number of rows in the separate evaluation data, if only its first rows are used.
    first_of: int | None = None

    @property
    def held_out(self) -> int:
        return int(self.entry.result["held_out"])

    @property
    def summary(self) -> str:
        available = self.train.length
        if available is None:
            rows = f"{count(self.target or 0, 'row')} of the stream"
        elif self.target is not None and self.target < available:
            rows = f"{self.target:,} of {count(available, 'row')}"
        else:
            rows = f"all {count(available, 'row')}"
        evaluated = self.entry.result["eval_rows"]
        if not evaluated:
            return f"{rows}, none for evaluation (see data.eval_rows)"
        if self.first_of:
            return f"{rows}, the first {evaluated:,} of {self.first_of:,} for evaluation"
        return f"{rows}, {evaluated:,} {'held out' if self.held_out else 'for evaluation'}"


def order_key(request: DataRequest) -> str:
    """Return a cache key for the order of the training rows, independent of how many rows are used."""
    hold_out = 0 if request.eval_sources else request.data.eval_rows
    return _key(request, data_inputs(request)["the data"], _order_spec(request), hold_out)


def _order_spec(request: DataRequest) -> dict[str, Any]:
    if request.seed is None:
        return {"train.shuffle": False}
    return {**request.spec("bound"), "train.shuffle": True, "seed": request.seed}


def evaluation_order_key(request: DataRequest) -> str:
    """Return a cache key for the choice and order of the evaluation rows."""
    origin = "the evaluation data" if request.eval_sources else "the data"
    shuffled = ["shuffled"] if request.data.eval_shuffle else []
    return _key(request, origin, data_inputs(request)[origin], request.data.eval_rows, *shuffled)


def _key(request: DataRequest, *parts: Any) -> str:
    return digest_of([prepare.VERSION, VERSION, request.spec("prepare"), *parts])[:32]


def bound_spec(request: DataRequest) -> dict[str, Any]:
    """Return the settings that decide which rows a run uses and in what order, for the cache key."""
    length = request.length_settings or {"the number of rows": request.max_rows}
    spec = {**request.spec("prepare"), **_order_spec(request), **length, "data.eval_rows": request.data.eval_rows}
    return spec | ({"data.eval_shuffle": True} if request.data.eval_shuffle else {})


def bound(request: DataRequest, prepared: Prepared) -> Bounded:
    data, seed = request.data, request.seed

    def build(work: Work) -> dict[str, Any]:
        if prepared.eval_table is None:
            held_out = hold_out_size(data.eval_rows, prepared.entry.result["sizes"], is_stream=data.streaming)
            return {"held_out": held_out, "eval_rows": held_out}
        rows = len(prepared.eval_table)
        return {"held_out": 0, "eval_rows": min(rows_for(data.eval_rows or rows, rows), rows)}

    inputs = {**data_inputs(request), "ftpipe's way of reading rows": prepare.VERSION}
    entry = request.data_store.get_or_build(Task("bound", VERSION, bound_spec(request), inputs), build)
    held_out, eval_rows = entry.result["held_out"], entry.result["eval_rows"]
    _warn_of_misleading_evaluation(request, prepared, held_out)
    if prepared.table is None:
        root = request.data_store.root / "streams"
        folder, eval_folder = root / order_key(request), root / evaluation_order_key(request)
        train, evaluation = split_streams(request.sources, held_out, seed, data.shuffle_buffer, folder, eval_folder)
    else:
        train, evaluation = split_table(prepared.table, request.sources, held_out, seed)
    size = 0 if prepared.eval_table is None else len(prepared.eval_table)
    if prepared.eval_table is not None:
        sample_seed = SAMPLE_SEED if data.eval_shuffle else None
        evaluation = TableFeed(prepared.eval_table, eval_rows, Order([size], None, np.arange(0), sample_seed).rows)
    enforce_facts(data, {SEPARATE_EVAL_DATA: prepared.eval_table is not None}, "data")
    eval_target = eval_rows if held_out or data.eval_rows else None
    first_of = size if size > eval_rows and not data.eval_shuffle else None
    return Bounded(entry, train, request.max_rows, evaluation if eval_rows else None, eval_target, first_of)


def _warn_of_misleading_evaluation(request: DataRequest, prepared: Prepared, held_out: int) -> None:
    data, warn = request.data, request.reporter.warn
    if data.eval_rows == 0 and (data.eval_path or data.eval_split):
        warn("data.eval_rows=0 switches evaluation off, so the evaluation data is not read.")
    if prepared.table is not None and held_out * 2 > len(prepared.table):
        warn(f"data.eval_rows={data.eval_rows} holds out most of the {len(prepared.table):,} rows. Consider fewer.")
    for training, evaluation in product(request.sources, request.eval_sources):
        for file in evaluation.files_shared_with(training)[:1]:
            warn(
                f"{file} is both trained on and evaluated on, so the held-out loss is not held out. "
                "Leave it out of data.path."
            )
