"""The five stages in order: a run of them, and the preview that `ftpipe plan` prints.

The data stages write only to the cache. Once they have run, training's key is known, and with it the run folder.
"""

import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftpipe.distributed.driver import serve_as_node, worker_group
from ftpipe.distributed.rpc import ExitStatus, WorkerGroup
from ftpipe.pipeline.cache_store import CacheState, Entry
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.progress import Reporter, duration
from ftpipe.reports.live_metrics import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.run import Status
from ftpipe.stages.bound import Bounded, bound
from ftpipe.stages.evaluation import held_out_scoring
from ftpipe.stages.export import export, peek_exports
from ftpipe.stages.preflight import check_bounded, check_output, check_prepared, check_tokenized
from ftpipe.stages.prepare import Prepared, prepare
from ftpipe.stages.run_identity import folder_for, train_task
from ftpipe.stages.run_records import claim_folder, record_rows, record_stages
from ftpipe.stages.tokenize import Tokenized, peek_tokens, tokenize, tokenize_sample
from ftpipe.stages.train import Pause, Paused, Trained, peek_training, recorded_round, train
from ftpipe.training.loop import OnStep


@dataclass(frozen=True)
class RunOptions:
    """Options that the calling command gives a run, apart from its config."""

    is_trial: bool = False
    # A prefix for each printed line, where several trials write to one terminal.
    label: str = ""
    on_step: OnStep | None = None
    pause: Pause | None = None

    @property
    def halving_share(self) -> float | None:
        """Return the share of its steps that a trial trains in this round of halving."""
        return self.pause.share if self.pause else None


@dataclass
class RunState:
    """A run's context and options, and the results of its stages. Each stage sets one result for the next to read."""

    context: Context
    options: RunOptions = field(default_factory=RunOptions)
    workers: WorkerGroup | None = None
    # The cache entry of each stage that has finished.
    entries: dict[str, Entry] = field(default_factory=dict)
    prepared: Prepared = field(init=False)
    bounded: Bounded = field(init=False)
    tokenized: Tokenized = field(init=False)
    trained: Trained = field(init=False)

    def finish(self, stage: str, entry: Entry, summary: str) -> None:
        """Keep a stage's cache entry, and print its line."""
        self.entries[stage] = entry
        if not self.context.is_dry_run:
            how = "" if entry.status == "cached" else f" in {duration(entry.seconds)} ({entry.reason})"
            self.context.reporter.info(f"{stage:<9} {entry.status}{how}: {summary}")


def _prepare(state: RunState) -> None:
    state.prepared = prepare(state.context.data)
    state.finish("prepare", state.prepared.entry, state.prepared.summary)
    check_prepared(state.context, state.prepared)


def _bound(state: RunState) -> None:
    state.bounded = bound(state.context.data, state.prepared)
    state.finish("bound", state.bounded.entry, state.bounded.summary)
    check_bounded(state.context, state.bounded)


def _tokenize(state: RunState) -> None:
    state.tokenized = tokenize(state.context.data, state.prepared, state.bounded)
    state.finish("tokenize", state.tokenized.entry, state.tokenized.summary)
    check_tokenized(state.context, state.tokenized, state.options.halving_share)


def _train(state: RunState, monitor: Monitor) -> None:
    context, options, workers = state.context, state.options, state.workers
    scoring = held_out_scoring(context, state.prepared, state.bounded, state.tokenized)
    state.trained = train(
        context, state.tokenized, scoring, monitor, workers, options.pause, keeps_base=options.is_trial
    )
    if workers:
        # Free the workers' memory for the export.
        workers.close(ExitStatus())
    state.finish("train", state.trained.entry, state.trained.summary)


def _export(state: RunState, monitor: Monitor) -> None:
    entry, summary = export(state.context, state.trained.prompt_format, state.trained.probed, monitor.folder)
    state.finish("export", entry, summary)


DATA_STAGES = {"prepare": _prepare, "bound": _bound, "tokenize": _tokenize}
# These write to the run folder, which the monitor holds.
MODEL_STAGES = {"train": _train, "export": _export}
STAGES = (*DATA_STAGES, *MODEL_STAGES)


def stages_until(last: str) -> tuple[str, ...]:
    return STAGES[: STAGES.index(last) + 1]


def run_stages(context: Context, options: RunOptions) -> dict[str, Any]:
    """Run the stages up to `until`, and return run.json's record.

    The record also has the folder as `path` and, in a round of halving, the trial's held-out figures as `paused`.
    """
    started, config, share = time.perf_counter(), context.config, options.halving_share
    if config.engine.node_rank and config.trains:
        return serve_as_node(context, train_task(context))
    check_output(context)
    # Other nodes join now, so that they do not time out while this one tokenizes, and hear of its errors.
    with worker_group(context, train_task(context)) as workers:
        state = RunState(context, options, workers)
        for name, run_stage in DATA_STAGES.items():
            if name in stages_until(config.until):
                run_stage(state)

        folder = RunWriter(folder_for(context), context.store.digests, context.reporter)
        # Taking the folder's lock already writes there.
        folder.refuse_others(train_task(context).key)
        has_run_this_round = share and "rounds" in folder.record and recorded_round(context, share)
        if not has_run_this_round:
            with folder.working():
                _run_in_folder(state, folder, started)
    paused = {"paused": (recorded_round(context, share) or {}).get("figures")} if share else {}
    return {**folder.record, "path": str(folder.path.absolute()), **paused}


def _run_in_folder(state: RunState, folder: RunWriter, started: float) -> None:
    """Claim the run folder, record what the data stages did, then run and record the model stages."""
    context = state.context
    claim_folder(context, folder, _trials_command(context, folder.path) if state.options.is_trial else context.command)
    monitor = Monitor(context, folder, state.options.on_step)
    with closing(monitor), _recording_status(folder, context.reporter, started):
        if "tokenize" in state.entries:
            record_rows(context, monitor, state.bounded, state.tokenized)
        record_stages(folder, state.entries)
        for name, run_stage in MODEL_STAGES.items():
            if name in stages_until(context.config.until):
                run_stage(state, monitor)
                record_stages(folder, state.entries)


@contextmanager
def _recording_status(folder: RunWriter, reporter: Reporter, started: float) -> Iterator[None]:
    """Set run.json's status by how the block ends. A pause ends it without an error."""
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
        folder.update(status="done", seconds=round(time.perf_counter() - started, 3))


def _trials_command(context: Context, folder: Path) -> str:
    """Return the command that would run a sweep's trial alone, into the same folder."""
    words = [word for word in shlex.split(context.command) if not word.startswith(("output=", "sweep.halving="))]
    return shlex.join([*words, f"output={folder}"] if context.config.output else words)


def preview_stages(context: Context, scratch: Path) -> tuple[RunState, dict[str, tuple[CacheState, str]]]:
    """Return the data stages' results in a dry run, and whether each of the five stages is cached, or else why not.

    Unless the tokens are cached, only a sample of the rows is tokenized, into the folder `scratch`.
    """
    state = RunState(context)
    _prepare(state)
    _bound(state)
    found: dict[str, tuple[CacheState, str]] = {
        name: ("cached" if entry.status == "cached" else "new", entry.reason) for name, entry in state.entries.items()
    }
    found["tokenize"] = peek_tokens(context.data, state.bounded)
    if found["tokenize"][0] == "cached":
        _tokenize(state)
    else:
        state.tokenized = tokenize_sample(context.data, state.prepared, state.bounded, scratch)
        check_tokenized(context, state.tokenized, halving_share=None)
    found["train"] = peek_training(context)
    found["export"] = peek_exports(context, state.tokenized)
    return state, found
