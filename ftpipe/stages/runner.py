"""One run: the five stages in order, recorded in its folder."""

import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ftpipe.distributed.driver import serve_as_node, worker_group
from ftpipe.distributed.rpc import ExitStatus, WorkerGroup
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.files import remove, user_path
from ftpipe.pipeline.reporting import duration
from ftpipe.pipeline.settings import nested, values_in_effect
from ftpipe.pipeline.store import Entry
from ftpipe.pipeline.versions import package_versions
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.expectations import check_inputs, check_result, check_tokens
from ftpipe.runs.lineage import lineage_of
from ftpipe.runs.record import StageRecord
from ftpipe.runs.settings import Config
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.as_released import as_its_run_was_trained
from ftpipe.stages.bound import Bounded, bound
from ftpipe.stages.export import export
from ftpipe.stages.images import check_use_of_images
from ftpipe.stages.pausing import known_round
from ftpipe.stages.preflight import check_exports, check_template, refuse_idle_evaluation_settings
from ftpipe.stages.prepare import Prepared, prepare
from ftpipe.stages.scoring import held_out_scoring
from ftpipe.stages.tokenize import Tokenized, rows_key, tokenize
from ftpipe.stages.train import train, train_task
from ftpipe.training.loop import OnStep, Pause, Paused


class StageResult(Protocol):
    @property
    def entry(self) -> Entry: ...

    @property
    def summary(self) -> str: ...


@dataclass(frozen=True)
class RunOptions:
    """What a run is told by whatever starts it, beside its settings."""

    is_trial: bool = False
    # It begins each line, where several trials write to one terminal.
    label: str = ""
    on_step: OnStep | None = None
    pause: Pause | None = None


ALONE = RunOptions()


class _DataStages:
    """The first three stages. Each runs once, when it is first asked for."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def prepared(self) -> Prepared:
        return prepare(self._context.data)

    @cached_property
    def bounded(self) -> Bounded:
        return bound(self._context.data, self.prepared)

    @cached_property
    def tokenized(self) -> Tokenized:
        return tokenize(self._context.data, self.prepared, self.bounded)

    def run_for_images(self) -> None:
        """The images that training reaches are in its key, and so in its folder's name. Only tokenizing finds them."""
        context, config = self._context, self._context.config
        if not context.processor or config.until in ("prepare", "bound"):
            return
        if config.trains and self.prepared.shows_images:
            check_use_of_images(context, has_images=True)
        contents = self.tokenized.contents
        if config.trains:
            check_use_of_images(context, has_images=bool(contents), trains_on_them="train" in contents)


def folder_for(config: Config, name: str, train_key: str, *, is_under_output: bool = False) -> Path:
    path = user_path(config.output or "runs")
    return path / f"{name}-{train_key[:8]}" if is_under_output or not config.output else path


def run_stages(
    context: Context, name: str, command: str, options: RunOptions = ALONE, *, is_under_output: bool = False
) -> dict[str, Any]:
    """Return run.json's record, with the folder as `path`. After a pause, `paused` has its held-out figures."""
    data = _DataStages(context)
    data.run_for_images()
    context = as_its_run_was_trained(context)
    config, training = context.config, train_task(context)
    if config.engine.node_rank and config.trains:
        return serve_as_node(context, training)
    path = folder_for(config, name, training.key, is_under_output=is_under_output)
    share = options.pause.share if options.pause else None
    folder = RunWriter(path, context.store.digests, context.reporter)
    folder.refuse_others(training.key)
    if config.until == "export":
        check_exports(context, folder.path)
    if options.is_trial:
        # Alone, a run's `output` is its own folder.
        words = [word for word in shlex.split(command) if not word.startswith(("output=", "sweep.halving="))]
        command = shlex.join([*words, f"output={path}"]) if config.output else shlex.join(words)
    if not (share and "rounds" in folder.record and known_round(context, training.key, share)):
        is_disposable = not (config.output or options.is_trial or path.exists())
        with _dropped_if_refused(folder, is_disposable), worker_group(context, training) as workers, folder.working():
            folder.claim(training.key, nested(values_in_effect(config)))
            # A trained run keeps the lineage that it was trained with.
            lineage = folder.record.get("lineage") if "training" in folder.record else None
            folder.update(command=command, lineage=lineage or lineage_of(context))
            with closing(Monitor(context, folder, options.on_step)) as monitor:
                _record(context, folder, _stages(context, data, folder, workers, monitor, options))
    paused = {"paused": (known_round(context, training.key, share) or {}).get("figures")} if share else {}
    return {**folder.record, "path": str(folder.path.absolute()), **paused}


@contextmanager
def _dropped_if_refused(folder: RunWriter, is_disposable: bool) -> Iterator[None]:
    """Leave no folder of a command whose data was refused. It holds no work, and would be listed as a failed run."""
    try:
        yield
    except InputError:
        if is_disposable and "tokenize" not in folder.record.get("stages", {}):
            remove(folder.path)
        raise


def _stages(
    context: Context,
    data: _DataStages,
    folder: RunWriter,
    workers: WorkerGroup | None,
    monitor: Monitor,
    options: RunOptions,
) -> Iterator[tuple[str, StageResult]]:
    check_inputs(context, folder)
    prepared = data.prepared
    yield "prepare", prepared

    bounded = data.bounded
    if not bounded.evaluation:
        refuse_idle_evaluation_settings(context)
    yield "bound", bounded

    tokenized = data.tokenized
    if not tokenized.evaluation:
        refuse_idle_evaluation_settings(context)
    sample = monitor.data_sample(tokenized.train, tokenized.tokens, rows_key(context.data))
    folder.update(data={**tokenized.counts, "available": bounded.train.length}, sample=sample)
    if tokenized.contents:
        folder.update(rows_with_images=tokenized.contents)
    check_tokens(
        context, folder, [rows for rows in (tokenized.train, tokenized.evaluation) if rows], tokenized.entry.key
    )
    yield "tokenize", tokenized

    if context.config.until == "export":
        check_template(context, tokenized.tokens)
    if options.pause and options.pause.share and not tokenized.evaluation:
        raise InputError("sweep.halving needs held-out rows, and this data has too few. Set data.eval_rows.")
    scoring = held_out_scoring(context, prepared, bounded, tokenized)
    trained = train(context, tokenized, scoring, workers, monitor, options.pause, keeps_base=options.is_trial)
    check_result(context, folder)
    if workers:
        # The export needs their memory more than it needs them.
        workers.close(ExitStatus())
    yield "train", trained

    yield "export", export(context, trained.tokens, trained.probed, folder)


def _record(context: Context, folder: RunWriter, stages: Iterator[tuple[str, StageResult]]) -> None:
    """Run the stages as far as `until`, and write how each went into run.json."""
    started, model = time.perf_counter(), context.model
    folder.update(
        device=context.device.kind,
        precision=context.device.precision,
        model={"name": model.name, "revision": model.commit, "digest": model.weights_digest},
        versions=folder.record["versions"] if "planned_steps" in folder.record else package_versions(),
        started_in=str(Path.cwd()),
        data_fingerprint=[source.fingerprint for source in context.data.sources],
    )
    try:
        for stage, result in stages:
            entry = result.entry
            seconds, reason = round(entry.seconds, 3), entry.reason or None
            record = StageRecord(status=entry.status, key=entry.key, seconds=seconds, reason=reason)
            folder.update(stages={**folder.record["stages"], stage: record})
            how = "" if entry.status == "cached" else f" in {duration(entry.seconds)} ({entry.reason})"
            context.reporter.info(f"{stage:<9} {entry.status}{how}: {result.summary}")
            if stage == context.config.until:
                break
    except Paused as paused:
        context.reporter.info(f"{'train':<9} {paused}")
        # A run that was finished before stays so.
        folder.update(status="done" if "training" in folder.record else "paused")
        return
    except BaseException as error:
        # The disk may be what failed.
        with suppress(OSError):
            stopped = isinstance(error, KeyboardInterrupt)
            folder.update(status="interrupted" if stopped else "failed", error=first_line(error))
        raise
    folder.update(status="done", seconds=round(time.perf_counter() - started, 3))
