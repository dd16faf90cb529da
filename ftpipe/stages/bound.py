"""The bound stage: splits off the evaluation rows, orders the training rows and limits how many are used."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ftpipe.data.hold_out import Split, evaluated_rows
from ftpipe.data.row_order import Order, rows_for
from ftpipe.data.settings import SEPARATE_EVAL_DATA
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.sources.indexed_table import TableFeed
from ftpipe.pipeline.cache_store import Entry, Task
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.runs.context import DataRequest
from ftpipe.stages import prepare
from ftpipe.stages.prepare import Prepared, data_inputs
from ftpipe.stages.split import earlier_key, feeds_of, holds_rows_out, run_with_split, split_key, split_of

VERSION = 2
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
    split: Split
    # The number of rows in the separate evaluation data, if only its first rows are used.
    first_of: int | None = None

    @property
    def held_out(self) -> int:
        return len(self.split.held_out)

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
        if not self.held_out:
            return f"{rows}, {evaluated:,} for evaluation"
        part = f" and {evaluated:,} of those evaluated" if evaluated < self.held_out else ""
        shared = "; most rows begin alike, so they are told apart by what follows" if self.split.common else ""
        marked = f"; the column {self.split.mark} marks test rows" if self.split.mark else ""
        return f"{rows}, {self.held_out:,} held out{part}{marked}{shared}"


def order_key(request: DataRequest) -> str:
    """Return a cache key for the order of the training rows, independent of how many rows are used."""
    return _key(request, data_inputs(request)["the data"], _order_spec(request), split_key(request))


def _order_spec(request: DataRequest) -> dict[str, Any]:
    if request.seed is None:
        return {"train.shuffle": False}
    spec = {key: value for key, value in request.spec("bound").items() if key != "data.hold_out_by"}
    return {**spec, "train.shuffle": True, "seed": request.seed}


def evaluation_order_key(request: DataRequest) -> str:
    """Return a cache key for the choice and order of the evaluation rows."""
    if not request.eval_sources:
        return _key(request, "the data", split_key(request))
    shuffled = ["shuffled"] if request.data.eval_shuffle else []
    return _key(request, "the evaluation data", request.eval_fingerprints, request.data.eval_rows, *shuffled)


def _key(request: DataRequest, *parts: Any) -> str:
    return digest_of([prepare.VERSION, VERSION, request.spec("prepare"), *parts])[:32]


def _bound_spec(request: DataRequest) -> dict[str, Any]:
    """Return the settings that decide which rows a run uses and in what order, for the cache key."""
    length = request.length_settings or {"the number of rows": request.max_rows}
    spec = {**request.spec("prepare"), **_order_spec(request), **length, "data.eval_rows": request.data.eval_rows}
    return spec | ({"data.eval_shuffle": True} if request.data.eval_shuffle else {})


def bound_task(kind: str, version: int, spec: dict[str, Any], inputs: dict[str, Any], request: DataRequest) -> Task:
    """Return a task whose key also covers the choice of held-out rows, and what earlier runs trained on."""
    # These follow from settings and data that the task names already, so they would only clutter a rerun's reason.
    derived = [split_key(request), eval_limit(request), earlier_key(request)]
    task = Task(kind, version, {**_bound_spec(request), **spec}, {**data_inputs(request), **inputs})
    return replace(task, pinned_key=digest_of([task.key, derived])[:32])


def eval_limit(request: DataRequest) -> int | None:
    """Return the most held-out rows to evaluate, or None if just the number that is asked for or held out."""
    data = request.data
    if not holds_rows_out(request) or data.eval_rows is not None or data.hold_out_by == "position":
        return None
    if request.evaluates_all:
        return evaluated_rows(None)
    # A continued run keeps the number, so that its figures can be compared with the earlier ones.
    run = run_with_split(request)
    return run.record["split"]["eval_limit"] if run else evaluated_rows(request.max_rows)


def bound(request: DataRequest, prepared: Prepared) -> Bounded:
    data, started = request.data, time.perf_counter()
    split = split_of(request, prepared)
    held_out, size = len(split.held_out), 0 if prepared.eval_table is None else len(prepared.eval_table)
    if prepared.eval_table is None:
        asked = rows_for(data.eval_rows or held_out, sum(prepared.entry.result["sizes"]))
        # This counts tokenized rows, of which a held-out document gives many.
        eval_target: int | None = eval_limit(request) or asked
        eval_rows = min(held_out, eval_target or 0)
    else:
        eval_rows = min(rows_for(data.eval_rows or size, size), size)
        eval_target = eval_rows if data.eval_rows else None

    task = bound_task("bound", VERSION, {}, {"ftpipe's way of reading rows": prepare.VERSION}, request)
    entry = request.data_store.get_or_build(task, lambda work: {"held_out": held_out, "eval_rows": eval_rows})
    _warn_of_misleading_evaluation(request, prepared, split)
    train, evaluation = feeds_of(request, prepared, split, (order_key(request), evaluation_order_key(request)))
    if prepared.eval_table is not None:
        sample_seed = SAMPLE_SEED if data.eval_shuffle else None
        evaluation = TableFeed(prepared.eval_table, eval_rows, Order([size], None, np.arange(0), sample_seed).rows)
    enforce_facts(data, {SEPARATE_EVAL_DATA: prepared.eval_table is not None}, "data")
    first_of = size if size > eval_rows and not data.eval_shuffle else None
    entry = replace(entry, seconds=time.perf_counter() - started)
    return Bounded(entry, train, request.max_rows, evaluation if eval_rows else None, eval_target, split, first_of)


def _warn_of_misleading_evaluation(request: DataRequest, prepared: Prepared, split: Split) -> None:
    data, warn, held_out = request.data, request.reporter.warn, len(split.held_out)
    if data.eval_rows == 0 and (data.eval_path or data.eval_split):
        warn("data.eval_rows=0 switches evaluation off, so the evaluation data is not read.")
    if prepared.table is not None and held_out * 2 > len(prepared.table) and not split.mark:
        warn(f"data.eval_rows={data.eval_rows} holds out most of the {len(prepared.table):,} rows. Consider fewer.")
    if not holds_rows_out(request):
        return
    earlier = request.earlier_run
    if data.eval_rows and held_out < rows_for(data.eval_rows, sum(prepared.entry.result["sizes"])):
        seen = f", or {earlier.path} was trained on them" if earlier else ""
        warn(
            f"data.eval_rows={data.eval_rows} holds out only {count(held_out, 'row')}: the others are twins of "
            f"training rows, or cannot be used{seen}."
        )
    elif earlier and not held_out and not request.scored_run:
        warn(f"No rows are held out: too few are new to {earlier.path}. Give unseen ones with data.eval_path.")
