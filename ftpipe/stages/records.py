"""Writing what the stages did into the run folder: run.json's fields, the tokenizer, metrics and checkpoints."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ftpipe.data.probe import PROBE_IMAGES
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.images import record_images
from ftpipe.inference.evaluation import Evaluation
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.settings import nested, values_in_effect
from ftpipe.pipeline.store import Entry
from ftpipe.pipeline.versions import package_versions
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.expectations import check_inputs, check_tokens
from ftpipe.runs.lineage import lineage_of
from ftpipe.runs.run import BEST, CHECKPOINT, TOKENIZER, StageRecord, Status
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.bound import Bounded
from ftpipe.stages.evaluation import HeldOut
from ftpipe.stages.identity import held_out_id, identity_of, keep_current_figures
from ftpipe.stages.tokenize import Tokenized, recorded_tokens, rows_key
from ftpipe.stages.train import Pause, Paused, train_task
from ftpipe.training.checkpoints import read_state
from ftpipe.training.loop import summarize, totals_of
from ftpipe.training.metrics import best_step


def claim_folder(context: Context, folder: RunWriter, command: str) -> None:
    """Take the folder for this run, and record its settings and inputs."""
    model = context.model
    folder.claim(train_task(context).key, nested(values_in_effect(context.config)))
    # A trained run keeps the lineage that it was trained with.
    lineage = folder.record.get("lineage") if "training" in folder.record else None
    folder.update(
        command=command,
        identity=identity_of(context),
        lineage=lineage or lineage_of(context),
        device=context.device.kind,
        precision=context.device.precision,
        model={"name": model.name, "revision": model.commit, "digest": model.weights_digest},
        versions=folder.record["versions"] if "planned_steps" in folder.record else package_versions(),
        started_in=str(Path.cwd()),
        data_fingerprint=[source.fingerprint for source in context.data.sources],
    )
    check_inputs(context, folder)


@contextmanager
def recording_status(folder: RunWriter, reporter: Reporter, started: float) -> Iterator[None]:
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


def record_stage(folder: RunWriter, name: str, entry: Entry) -> None:
    seconds, reason = round(entry.seconds, 3), entry.reason or None
    record = StageRecord(status=entry.status, key=entry.key, seconds=seconds, reason=reason)
    folder.update(stages={**folder.record["stages"], name: record})


def record_rows(context: Context, monitor: Monitor, bounded: Bounded, tokenized: Tokenized) -> None:
    """Record the counts of rows and tokens, and a sample row for the report."""
    folder = monitor.folder
    sample = monitor.data_sample(tokenized.train, tokenized.prompt_format, rows_key(context.data))
    folder.update(data={**tokenized.counts, "available": bounded.train.length}, sample=sample)
    record_images(folder, tokenized.image_fingerprints)
    fingerprint = digest_of([rows["fingerprint"] for rows in recorded_tokens(context.data).values()])
    folder.update(tokens_fingerprint=fingerprint, tokens_key=tokenized.entry.key)
    check_tokens(context, folder, fingerprint)


def record_tokenizer(folder: RunWriter, prompt_format: PromptFormat) -> None:
    """Copy the tokenizer into the folder before training, so that an unfinished run can be opened too."""
    folder.publish(prompt_format.tokenizer_folder, TOKENIZER)
    for path in (prompt_format.tokenizer_folder.parent / PROBE_IMAGES).glob("*"):
        folder.publish(path, f"{PROBE_IMAGES}/{path.name}")
    folder.update(tokens=prompt_format.to_json())


def record_training(context: Context, folder: RunWriter, entry: Entry, held_out: HeldOut, after: Evaluation) -> str:
    """Write metrics.jsonl, the checkpoints and the totals. Return the train stage's summary line."""
    settings, is_cached = context.config.train, entry.status == "cached"
    final, chosen = (entry.folder / entry.result[name] for name in ("checkpoint", "chosen"))
    state, is_scored = read_state(final), bool(held_out.scorer_identity)
    keep_current_figures(context, state, held_out.scorer_identity)
    if after.metrics and is_cached and settings.eval_every and not best_step(state.history[:-1], by_score=is_scored):
        what, how = ("no curve of the score", "scored") if best_step(state.history[:-1]) else ("no curve", "evaluated")
        context.reporter.warn(
            f"train.eval_every gives {what}, since this training is cached and was not {how} on the way. "
            "To train it again, choose another cache= and output=."
        )
    exported_step = state.step if chosen == final else read_state(chosen).step
    state.history[exported_step - 1] |= held_out.metrics(after)
    folder.write_metrics(state.history)
    if settings.keep_final_checkpoint:
        folder.publish(final, CHECKPOINT)
        if chosen != final:
            folder.publish(chosen, BEST)
    totals = {**entry.result["facts"], **totals_of(state), "exported_step": exported_step}
    folder.update(training=totals, versions=entry.result.get("versions", folder.record["versions"]))
    summary = summarize(totals, settings, context.reporter)
    return f"{summary}; evaluated again" if is_cached and after.is_new else summary


def record_round(context: Context, folder: RunWriter, share: float, figures: dict[str, Any] | None) -> None:
    """Record a trial's step and held-out figures in a round of halving. Without new figures, keep the earlier ones."""
    record, measured_with = folder.record, digest_of(_round_key(context, None))
    rounds = record.get("rounds", []) if record.get("rounds_measured_with", measured_with) == measured_with else []
    figures = figures or (recorded_round(context, share) or {}).get("figures")
    if rounds and not figures:
        # The cache has been deleted or upgraded since this trial passed the round.
        step = Pause(share).step_of(record["planned_steps"])
        figures = next((each for each in rounds if each["step"] == step), None)
    context.store.put(_round_key(context, share), {"figures": figures})
    if figures:
        rounds = [*(each for each in rounds if each["step"] != figures["step"]), figures]
        folder.update(rounds=sorted(rounds, key=lambda each: each["step"]), rounds_measured_with=measured_with)


def recorded_round(context: Context, share: float) -> dict[str, Any] | None:
    """Return a round's figures from the cache. Its checkpoint may be gone, and a repeated sweep must rank alike."""
    return context.store.get(_round_key(context, share))


def _round_key(context: Context, share: float | None) -> list[Any]:
    scorer = {**asdict(context.config.eval), "select_by": None, "source": context.scorer and context.scorer.identity}
    return ["round", train_task(context).key, share, held_out_id(context), scorer]
