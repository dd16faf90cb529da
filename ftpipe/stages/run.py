"""One run: the five stages in order, recorded in its folder."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ftpipe.commands.reopen import merge_parent_run
from ftpipe.distributed.rpc import ExitStatus
from ftpipe.distributed.setup import serve_as_node, worker_group
from ftpipe.hardware.selection import Device
from ftpipe.models.quiet import fewer_collections, quiet_libraries
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import explain_write_failures, first_line
from ftpipe.pipeline.reporting import Reporter, duration
from ftpipe.pipeline.settings import nested, values_in_effect
from ftpipe.pipeline.store import Entry
from ftpipe.pipeline.versions import package_versions
from ftpipe.reports.callbacks import check_trackers, data_sample, finish_reports
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.runs.expectations import check_inputs, check_result, check_tokens
from ftpipe.runs.folder import RunFolder
from ftpipe.runs.lineage import lineage_of
from ftpipe.runs.settings import Config
from ftpipe.stages.bound import bound
from ftpipe.stages.export import export
from ftpipe.stages.preflight import check_exports_possible, check_model, check_prompts_possible, ready_device
from ftpipe.stages.prepare import prepare
from ftpipe.stages.tokenize import tokenize
from ftpipe.stages.train import train, train_task


class StageResult(Protocol):
    @property
    def entry(self) -> Entry: ...

    @property
    def summary(self) -> str: ...


def folder_for(config: Config, name: str, train_key: str, *, in_sweep: bool = False) -> Path:
    path = Path(config.output or "runs").expanduser()
    return path / f"{name}-{train_key[:8]}" if in_sweep or not config.output else path


def run_stages(
    config: Config, name: str, command: str, reporter: Reporter, *, in_sweep: bool = False
) -> dict[str, Any]:
    """Returns run.json's record, with the folder as `path`. A sweep's trials get folders under `output`."""
    device = ready_device(config, reporter)
    check_trackers(config)
    places = Path(config.cache or ""), Path(config.output or "runs")
    with quiet_libraries(verbose=config.log_level == "debug"), explain_write_failures(*places), fewer_collections():
        context = Context(config, reporter)
        # A missing file is reported before anything is downloaded.
        _ = context.sources, context.eval_sources
        if config.trains:
            check_model(context, device)
        if origin := ContinuedRun.of(config):
            origin.check(context, device)
        training = train_task(context, device)
        if config.trains:
            merge_parent_run(context, device)
        if config.engine.node_rank and config.trains:
            return serve_as_node(context, device, training)
        key = training.key
        path = folder_for(config, name, key, in_sweep=in_sweep)
        folder = RunFolder(path, context.store.digests)
        if config.until == "export":
            check_exports_possible(context, device, path)
        lock = context.store.lock(digest_of(str(path.resolve()))[:32], str(path))
        with worker_group(context, device, training) as context.workers, lock:
            folder.claim(key, nested(values_in_effect(config)))
            folder.update(command=command, lineage=lineage_of(context))
            try:
                _record_stages(context, device, folder)
            finally:
                finish_reports(context, folder)
    return {**folder.record, "path": str(path.absolute())}


def _record_stages(context: Context, device: Device, folder: RunFolder) -> None:
    started = time.perf_counter()
    model = {"name": context.model.name, "revision": context.model.commit, "digest": context.model.weights_digest}
    folder.update(device=device.kind, precision=device.precision, model=model, versions=package_versions())
    folder.update(started_in=str(Path.cwd()), data_fingerprint=[source.fingerprint for source in context.sources])
    try:
        for stage, outcome in _stages(context, device, folder):
            entry = outcome.entry
            record = {"status": entry.status, "key": entry.key, "seconds": round(entry.seconds, 3)}
            folder.update(stages={**folder.record["stages"], stage: {**record, "reason": entry.reason or None}})
            how = "" if entry.status == "cached" else f" in {duration(entry.seconds)} ({entry.reason})"
            context.reporter.info(f"{stage:<9} {entry.status}{how}: {outcome.summary}")
            if stage == context.config.until:
                break
    except BaseException as error:
        # The disk may be what failed.
        with suppress(OSError):
            stopped = isinstance(error, KeyboardInterrupt)
            folder.update(status="interrupted" if stopped else "failed", error=first_line(error))
        raise
    folder.update(status="done", seconds=round(time.perf_counter() - started, 3))


def _stages(context: Context, device: Device, folder: RunFolder) -> Iterator[tuple[str, StageResult]]:
    check_inputs(context, folder)
    prepared = prepare(context)
    yield "prepare", prepared
    bounded = bound(context, prepared)
    yield "bound", bounded
    tokenized = tokenize(context, prepared, bounded)
    folder.update(data={**tokenized.counts, "available": bounded.train.length}, sample=data_sample(context, tokenized))
    check_tokens(context, tokenized, folder)
    yield "tokenize", tokenized
    if context.config.until == "export":
        check_prompts_possible(context, tokenized.tokens)
    trained = train(context, device, tokenized, folder)
    folder.update(**trained.facts)
    check_result(context, folder)
    if context.workers:
        # The export needs their memory more than it needs them.
        context.workers.close(ExitStatus())
    yield "train", trained
    yield "export", export(context, device, tokenized.tokens, trained.probed, folder)
