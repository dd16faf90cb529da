"""Runs the five stages (prepare, bound, tokenize, train, export) in order, or previews them for `ftpipe plan`.

The first three, the data stages, write only to the cache. After them, training's cache key is known, and so is the name
of the run folder.
"""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ftpipe.distributed.driver import serve_as_node, worker_group
from ftpipe.distributed.rpc import ExitStatus, WorkerGroup
from ftpipe.pipeline.cache_store import CacheState, Entry
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.progress import Reporter, duration
from ftpipe.reports.data_findings import announce_findings
from ftpipe.reports.live_metrics import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.record import Status
from ftpipe.stages.bound import Bounded, bound
from ftpipe.stages.chosen_settings import with_chosen_settings
from ftpipe.stages.evaluation import held_out_scoring
from ftpipe.stages.export import export, peek_exports
from ftpipe.stages.preflight import (
    check_bounded,
    check_output,
    check_prepared,
    check_tokenized,
    check_upload,
    refuse_occupied,
)
from ftpipe.stages.prepare import Prepared, prepare
from ftpipe.stages.run_identity import folder_for, train_task
from ftpipe.stages.run_records import claim_folder, record_rows, record_stages, record_task
from ftpipe.stages.tokenize import Tokenized, peek_tokens, tokenize, tokenize_sample
from ftpipe.stages.train import Pause, Paused, peek_training
from ftpipe.stages.train_and_evaluate import Trained, recorded_round, train_and_evaluate
from ftpipe.training.loop import OnStep

# Whether a stage's result is in the cache and, if not, why.
Preview = tuple[CacheState, str]


@dataclass(frozen=True)
class RunOptions:
    """Options for a run that come from the calling command, such as a sweep, and not from the config."""

    is_trial: bool = False
    # A prefix for each printed line, where several trials write to one terminal.
    label: str = ""
    on_step: OnStep | None = None
    pause: Pause | None = None

    @property
    def halving_share(self) -> float | None:
        """Return the fraction of all steps at which this trial pauses for successive halving, or None."""
        return self.pause.share if self.pause else None


@dataclass
class RunState:
    """The mutable state of a run in progress: its context, options and each stage's result.

    The stages themselves are given only its immutable members.
    """

    context: Context
    options: RunOptions = field(default_factory=RunOptions)
    workers: WorkerGroup | None = None
    # The cache entry of each stage that has finished.
    entries: dict[str, Entry] = field(default_factory=dict)
    # Holds the run folder, once that is claimed.
    monitor: Monitor = field(init=False)
    # Where `plan` puts the tokens of its sample.
    scratch: Path = field(init=False)
    prepared: Prepared = field(init=False)
    bounded: Bounded = field(init=False)
    tokenized: Tokenized = field(init=False)
    trained: Trained = field(init=False)

    @property
    def usable_rows(self) -> int:
        """Return the number of training rows. It is an estimate if only a sample of them was tokenized."""
        rows, read = len(self.tokenized.train), self.tokenized.sampled_rows
        if not read:
            return rows
        available, target = self.bounded.train.length, self.bounded.target
        usable = round(rows * available / read) if available else target or 0
        return min(target or usable, usable)

    def choose_settings(self) -> None:
        """Fill in the settings that were waiting for the rows to be counted."""
        held_out = len(self.tokenized.evaluation or ())
        if held_out and self.tokenized.sampled_rows:
            held_out = self.bounded.entry.result["eval_rows"]
        self.context = with_chosen_settings(self.context, self.tokenized, self.usable_rows, held_out)

    def finish(self, stage: str, entry: Entry, summary: str) -> None:
        """Store a finished stage's cache entry, and print the stage's summary line."""
        self.entries[stage] = entry
        if not self.context.is_dry_run:
            how = "" if entry.status == "cached" else f" in {duration(entry.seconds)} ({entry.reason})"
            self.context.reporter.info(f"{stage:<9} {entry.status}{how}: {summary}")


def _prepare(state: RunState) -> None:
    state.prepared = prepare(state.context.data)
    state.finish("prepare", state.prepared.entry, state.prepared.summary)
    announce_findings(state.prepared.data_check, state.context.reporter)
    check_prepared(state.context, state.prepared)


def _bound(state: RunState) -> None:
    state.bounded = bound(state.context.data, state.prepared)
    state.finish("bound", state.bounded.entry, state.bounded.summary)
    check_bounded(state.context, state.bounded)


def _tokenize(state: RunState) -> None:
    state.tokenized = tokenize(state.context.data, state.prepared, state.bounded)
    state.finish("tokenize", state.tokenized.entry, state.tokenized.summary)
    check_tokenized(state.context, state.tokenized, state.options.halving_share)
    state.choose_settings()
    check_upload(state.context, state.tokenized.prompt_format)


def _train(state: RunState) -> None:
    context, options, workers = state.context, state.options, state.workers
    scoring = held_out_scoring(context, state.prepared, state.bounded, state.tokenized)
    record_task(context, state.monitor.folder, state.prepared, state.bounded, scoring)
    state.trained = train_and_evaluate(
        context,
        state.bounded,
        state.tokenized,
        scoring,
        state.monitor,
        workers,
        options.pause,
        is_trial=options.is_trial,
    )
    if workers:
        # Free the workers' memory for the export.
        workers.close(ExitStatus())
    state.finish("train", state.trained.entry, state.trained.summary)


def _export(state: RunState) -> None:
    entry, summary = export(state.context, state.trained.prompt_format, state.trained.probed, state.monitor.folder)
    state.finish("export", entry, summary)


def _preview_tokenize(state: RunState) -> Preview:
    """Read the tokens if they are cached, and else tokenize only a sample of the rows."""
    context = state.context
    preview = peek_tokens(context.data, state.bounded)
    if preview[0] == "cached":
        _tokenize(state)
    else:
        state.tokenized = tokenize_sample(context.data, state.prepared, state.bounded, state.scratch)
        check_tokenized(context, state.tokenized, halving_share=None)
        state.choose_settings()
        check_upload(state.context, state.tokenized.prompt_format)
    return preview


class Stage(NamedTuple):
    name: str
    run: Callable[[RunState], None]
    # What `ftpipe plan` does in place of running the stage. None for a stage that is cheap enough to run.
    preview: Callable[[RunState], Preview] | None = None
    needs_folder: bool = False


STAGES = (
    Stage("prepare", _prepare),
    Stage("bound", _bound),
    Stage("tokenize", _tokenize, _preview_tokenize),
    Stage("train", _train, lambda state: peek_training(state.context), needs_folder=True),
    Stage("export", _export, lambda state: peek_exports(state.context, state.tokenized), needs_folder=True),
)


def stages_until(last: str) -> tuple[Stage, ...]:
    return STAGES[: [stage.name for stage in STAGES].index(last) + 1]


def run_stages(context: Context, options: RunOptions) -> dict[str, Any]:
    """Run the stages up to the `until` setting. Return run.json's content, plus the run folder as `path`."""
    started, config, share = time.perf_counter(), context.config, options.halving_share
    # Only the first node counts the rows and has the run folder, so the nodes compare what the command itself says.
    commanded = context.with_train_settings(context.unresolved_train, {}) if context.unresolved_train else context
    if config.engine.node_rank and config.trains:
        return serve_as_node(commanded, train_task(commanded))
    check_output(context)
    # Other nodes join now, so that they do not time out while this one tokenizes, and hear of its errors.
    with worker_group(commanded, train_task(commanded)) as workers:
        state = RunState(context, options, workers)
        for stage in stages_until(config.until):
            if not stage.needs_folder:
                stage.run(state)

        context = state.context
        folder = RunWriter(folder_for(context), context.store.digests, context.reporter)
        # Taking the folder's lock already writes there.
        refuse_occupied(context, folder)
        has_run_this_round = share and "rounds" in folder.record and recorded_round(context, folder.record, share)
        if not has_run_this_round:
            with folder.working():
                _run_in_folder(state, folder, started)
    # Successive halving ranks a sweep's trials by these held-out metrics.
    paused = {"paused": (recorded_round(context, folder.record, share) or {}).get("figures")} if share else {}
    return {**folder.record, "path": str(folder.path.absolute()), **paused}


def _run_in_folder(state: RunState, folder: RunWriter, started: float) -> None:
    """Run the stages that write to the run folder, after recording the data stages' results there."""
    context = state.context
    status = _status_on_success(context, folder)
    claim_folder(context, folder, _trials_command(context, folder.path) if state.options.is_trial else context.command)
    monitor = state.monitor = Monitor(context, folder, state.options.on_step)
    with closing(monitor), _recording_status(folder, context.reporter, started, status):
        folder.update(data_check=state.prepared.data_check)
        if "tokenize" in state.entries:
            record_rows(context, monitor, state.bounded, state.tokenized)
        record_stages(folder, state.entries)
        for stage in stages_until(context.config.until):
            if stage.needs_folder:
                stage.run(state)
                record_stages(folder, state.entries)


def _status_on_success(context: Context, folder: RunWriter) -> Status:
    """Return "done", unless `until` ends the command before a training that the folder holds unfinished."""
    record = folder.record
    if context.config.trains or "planned_steps" not in record or "training" in record:
        return "done"
    # A killed run had no chance to record its end.
    return "interrupted" if record["status"] == "running" else record["status"]


@contextmanager
def _recording_status(folder: RunWriter, reporter: Reporter, started: float, on_success: Status) -> Iterator[None]:
    """Set run.json's status according to how the `with` block ends. Pausing a sweep's trial is no error."""
    try:
        yield
    except Paused as paused:
        reporter.info(f"{'train':<9} {paused}")
        # A run that was finished before stays so.
        folder.update(status="done" if "training" in folder.record else "paused")
    except BaseException as error:
        # The disk may be what failed.
        with suppress(OSError):
            status: Status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            folder.update(status=status, error=first_line(error))
        raise
    else:
        folder.update(status=on_success, seconds=round(time.perf_counter() - started, 3))


def _trials_command(context: Context, folder: Path) -> str:
    """Return the command line that reruns one trial of a sweep, into the same folder."""
    words = [word for word in shlex.split(context.command) if not word.startswith(("output=", "sweep.halving="))]
    return shlex.join([*words, f"output={folder}"] if context.config.output else words)


def preview_stages(context: Context, scratch: Path) -> tuple[RunState, dict[str, Preview]]:
    """Dry-run the stages for `ftpipe plan`. Return the data stages' results, and which stages are cached."""
    state, previews = RunState(context), dict[str, Preview]()
    state.scratch = scratch
    for stage in STAGES:
        if stage.preview:
            previews[stage.name] = stage.preview(state)
        else:
            stage.run(state)
            entry = state.entries[stage.name]
            previews[stage.name] = "cached" if entry.status == "cached" else "new", entry.reason
    return state, previews
