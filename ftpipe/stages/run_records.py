"""Writing what the stages did into the run folder: run.json's fields, the tokenizer, metrics and checkpoints."""

from pathlib import Path

from ftpipe.data.probe_rows import PROBE_IMAGES
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.images import record_images
from ftpipe.inference.evaluation import Evaluation, Scoring
from ftpipe.pipeline.atomic_files import from_cwd, write_json
from ftpipe.pipeline.cache_store import Entry
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.package_versions import package_versions
from ftpipe.pipeline.setting_declarations import nested, values_in_effect
from ftpipe.reports.live_metrics import Monitor
from ftpipe.reports.run_metrics import RunMetrics
from ftpipe.reports.verdict import verdict_of
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.lineage import lineage_of
from ftpipe.runs.record import RowFigures, SplitRecord, StageRecord
from ftpipe.runs.reproduction_check import check_inputs, check_tokens
from ftpipe.runs.run import BEST, CHECKPOINT, ROW_FIGURES, SPLIT, TOKENIZER
from ftpipe.stages.bound import Bounded, eval_limit
from ftpipe.stages.evaluation import HeldOut, training_labels
from ftpipe.stages.prepare import Prepared
from ftpipe.stages.run_identity import identity_of, keep_current_figures, train_task
from ftpipe.stages.split import split_key
from ftpipe.stages.tokenize import Tokenized, recorded_tokens, rows_key
from ftpipe.training.checkpoints import read_state
from ftpipe.training.loop import summarize, totals_of
from ftpipe.training.objective_metrics import best_step


def claim_folder(context: Context, folder: RunWriter, command: str) -> None:
    """Mark the output folder as belonging to this run, and record the run's settings and inputs."""
    model = context.model
    folder.claim(train_task(context).key, nested(values_in_effect(context.config)))
    # A trained run keeps the lineage that it was trained with.
    lineage = folder.record.get("lineage") if "training" in folder.record else None
    folder.update(
        command=command,
        identity=identity_of(context),
        # Finishing a sweep's stopped trial gives every setting, but does not change who chose it.
        chosen={**folder.record.get("chosen", {}), **context.chosen},
        lineage=lineage or lineage_of(context),
        device=context.device.kind,
        precision=context.device.precision,
        model={"name": model.name, "revision": model.commit, "digest": model.weights_digest},
        versions=folder.record["versions"] if "planned_steps" in folder.record else package_versions(),
        started_in=str(Path.cwd()),
        data_fingerprint=context.data.fingerprints,
    )
    check_inputs(context, folder)


def record_stages(folder: RunWriter, entries: dict[str, Entry]) -> None:
    stages = {
        name: StageRecord(status=each.status, key=each.key, seconds=round(each.seconds, 3), reason=each.reason or None)
        for name, each in entries.items()
    }
    folder.update(stages=stages)


def record_rows(context: Context, monitor: Monitor, bounded: Bounded, tokenized: Tokenized) -> None:
    """Record the counts of rows and tokens, and a sample row for the report."""
    folder = monitor.folder
    sample = monitor.data_sample(tokenized.train, tokenized.prompt_format, rows_key(context.data))
    folder.update(data={**tokenized.counts, "available": bounded.train.length}, sample=sample)
    split = SplitRecord(
        key=split_key(context.data),
        held_out=bounded.held_out,
        eval_limit=eval_limit(context.data),
        overlap=tokenized.overlap,
        unknown=tokenized.entry.result["unknown_runs"],
    )
    folder.publish(tokenized.entry.folder / SPLIT, SPLIT)
    folder.update(split=split)
    record_images(folder, tokenized.entry.result)
    fingerprint = digest_of([rows["fingerprint"] for rows in recorded_tokens(context.data).values()])
    folder.update(tokens_fingerprint=fingerprint, tokens_key=tokenized.entry.key)
    check_tokens(context, folder, fingerprint)


def record_task(
    context: Context, folder: RunWriter, prepared: Prepared, bounded: Bounded, scoring: Scoring | None
) -> None:
    """Record what `predict` needs to know of the task: a classifier's labels, and any columns that were assumed."""
    known = training_labels(context.data, bounded)
    labels = known.names if known.are_classes else []
    if scoring and scoring.sampling.choices:
        labels = scoring.labels
    with folder.changing() as record:
        record.pop("labels", None)
        record.pop("commonest_label", None)
        if labels:
            record["labels"], record["commonest_label"] = labels, known.commonest
        if prepared.shapes[0].is_assumed:
            record["assumed_columns"] = prepared.shapes[0].columns
    if known.are_classes and not context.config.eval.is_on:
        context.reporter.info(f"  the answers are {len(labels):,} labels, and ftpipe predict will choose among them")


def record_tokenizer(folder: RunWriter, prompt_format: PromptFormat) -> None:
    """Copy the tokenizer into the run folder before training, so that an unfinished run can be loaded too."""
    folder.publish(prompt_format.tokenizer_folder, TOKENIZER)
    for path in (prompt_format.tokenizer_folder.parent / PROBE_IMAGES).glob("*"):
        folder.publish(path, f"{PROBE_IMAGES}/{path.name}")
    folder.update(tokens=prompt_format.to_json())


def record_training(context: Context, folder: RunWriter, entry: Entry, held_out: HeldOut, after: Evaluation) -> str:
    """Write metrics.jsonl, the checkpoints and the totals. Return the train stage's summary line."""
    settings, is_cached = context.config.train, entry.status == "cached"
    final, chosen = (entry.folder / entry.result[name] for name in ("checkpoint", "chosen"))
    state = read_state(final)
    is_scored = held_out.scores_on_the_way and not settings.eval_subset
    keep_current_figures(context, state, held_out.scorer_identity)
    if after.metrics and is_cached and settings.eval_every and not best_step(state.history[:-1], by_score=is_scored):
        what, how = ("no curve of the score", "scored") if best_step(state.history[:-1]) else ("no curve", "evaluated")
        context.reporter.warn(
            f"train.eval_every gives {what}, since this training is cached and was not {how} on the way. "
            "To train it again, choose another cache= and output=."
        )
    exported_step = state.step if chosen == final else read_state(chosen).step
    line = state.history[exported_step - 1]
    # A curve that was measured on a subset of the rows keeps its own figures, so that its points can be compared.
    line |= (held_out.metrics(after) | line) if settings.eval_subset else held_out.metrics(after)
    folder.write_metrics(state.history)
    if settings.keep_final_checkpoint:
        folder.publish(final, CHECKPOINT)
        if chosen != final:
            folder.publish(chosen, BEST)
    totals = {**entry.result["facts"], **totals_of(state), "exported_step": exported_step}
    folder.update(training=totals, versions=entry.result.get("versions", folder.record["versions"]))
    summary = summarize(totals, settings, context.reporter)
    return f"{summary}; evaluated again" if is_cached and after.is_new else summary


def record_verdict(context: Context, folder: RunWriter, rows: RowFigures, *, is_trial: bool) -> None:
    """Write the held-out rows' figures, and judge the trained run by them."""
    if rows["after"]:
        write_json(folder.path / ROW_FIGURES, rows, indent=None)
    history, name = RunMetrics(folder.path, folder.record).metrics, str(from_cwd(folder.path.absolute()))
    is_own = is_trial or not context.is_under_output
    folder.update(verdict=verdict_of(folder.record, rows, history, context.config, name, has_own_command=is_own))
