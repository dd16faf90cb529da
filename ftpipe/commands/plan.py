"""Plan: what a run would do and need. It loads no weights, and leaves no stage finished that was not."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.backends.support import check_supported, check_torch
from ftpipe.commands.chain import as_far_as_finished
from ftpipe.config.compose import Composed
from ftpipe.data.rows.counts import Flag, count_flags, describe_drops
from ftpipe.data.sequences import Row
from ftpipe.data.tokens.shard_writer import broken_row, encode_range, problem_at
from ftpipe.estimate.resources import ResourceEstimate, throughput_key
from ftpipe.estimate.speed import expected_rate
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import read_json
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import Reporter, count
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.runs.run import CHECKPOINT, Run
from ftpipe.stages.as_released import as_its_run_was_trained
from ftpipe.stages.bound import Bounded, bound
from ftpipe.stages.export import formats_to_write
from ftpipe.stages.images import check_use_of_images
from ftpipe.stages.inherited import without_idle_settings
from ftpipe.stages.preflight import check_model, check_objective
from ftpipe.stages.prepare import Prepared, prepare
from ftpipe.stages.runner import folder_for
from ftpipe.stages.tokenize import (
    Tokenized,
    has_its_shards,
    load_encoder,
    retire_edited_images,
    tokenize,
    tokenize_task,
)
from ftpipe.stages.train import train_task
from ftpipe.training.batches import Batches, TokenRows
from ftpipe.training.needs import ReferenceLogProbs, Sampler, Teacher
from ftpipe.training.objective import need_of

_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_WITH_IMAGES = 1000, 2 << 20, 64
# An id and a label.
_BYTES_PER_TOKEN = 5
Stage = dict[str, str | None]


@dataclass(frozen=True)
class _Sample:
    """Stands for all the usable rows, by repeating the first ones."""

    rows: list[Row]
    total: int
    longest: int

    def __len__(self) -> int:
        return self.total

    def row(self, index: int) -> Row:
        return self.rows[index % len(self.rows)]

    def lengths(self) -> NDArray[np.int64]:
        return np.resize([sum(map(len, row)) for row in self.rows], self.total)


def plan_chain(composed: Composed, reporter: Reporter, memory: int | None) -> list[dict[str, Any]]:
    """Plan each run of a chain, oldest first. One whose base is yet to be trained is judged by that base's base."""
    plans: list[dict[str, Any]] = []
    for own, is_real in as_far_as_finished(composed):
        plan = {"name": own.name, **_plan_run(own, reporter, memory, is_real)}
        if not is_real:
            waiting = _stage("new", f"{plans[-1]['name']} runs first")
            plan["stages"] |= {name: waiting for name in plan["stages"] if name not in ("prepare", "bound")}
            has_key = own.is_under_output or not own.config.output
            plan |= {
                "model": f"the result of {plans[-1]['name']}",
                "path": plan["path"][:-8] + "…" if has_key else plan["path"],
            }
        plans.append(plan)
    return plans


def _plan_run(composed: Composed, reporter: Reporter, memory: int | None, has_its_model: bool) -> dict[str, Any]:
    context = without_idle_settings(Context(composed.config, reporter, is_dry_run=True), composed.inherited)
    config = context.config
    check_supported(context.hardware.kind, config.device, config.engine, config.method, config.train)
    if config.trains:
        check_torch(context.hardware, config.engine, config.method)
    # As in a run, a missing file is reported first, and a model that cannot train before the data is read.
    _ = context.data.sources, context.data.eval_sources
    check_objective(context)
    check_model(context)
    context = as_its_run_was_trained(context)
    prepared = prepare(context.data)
    bounded = bound(context.data, prepared)
    retire_edited_images(context.data, bounded)
    if origin := ContinuedRun.of(config):
        origin.check(context)
    stages = {
        stage: _stage("cached" if entry.status == "cached" else "new", entry.reason)
        for stage, entry in (("prepare", prepared.entry), ("bound", bounded.entry))
    }
    state, reason = context.data.data_store.peek(
        tokenize_task(context.data), still_valid=lambda r: has_its_shards(context.data, r)
    )
    stages["tokenize"] = _stage(state, reason)
    tokenized = tokenize(context.data, prepared, bounded) if state == "cached" else None
    rows, sampled = (tokenized.train, None) if tokenized else _sample(context, prepared, bounded)

    batches = Batches(rows, config.train, config.seed, origin.unfilled_rows(config.train) if origin else 0)
    epochs, rest = divmod(batches.total_rows, len(rows))
    lengths = rows.lengths()
    tokens = int(epochs * lengths.sum() + lengths[:rest].sum())
    task = train_task(context)
    folder = folder_for(config, composed.name, task.key, is_under_output=composed.is_under_output)
    stages["train"], done = _training(context, task, folder, batches.steps) if has_its_model else (_stage("new", ""), 0)
    done = max(done, origin.state.step if origin else 0)
    stages["export"] = _export(context, task, tokenized)
    estimate = ResourceEstimate(context, rows, memory, len(rows.rows) if isinstance(rows, _Sample) else None)
    if (images := estimate.images) or not sampled:
        check_use_of_images(context, has_images=bool(images))
    if images and not tokenized and not (config.output and not composed.is_under_output):
        # The key takes all the images, and only some were read.
        folder = folder.with_name(f"{composed.name}-*")
    objective = estimate.setup.objective
    sampler, teacher = need_of(objective, Sampler), need_of(objective, Teacher)
    if sampler:
        tokens = int(batches.total_rows * estimate.tokens_per_row)
    disk = {**estimate.disk(batches.steps), "tokens": 0 if tokenized else int(lengths.sum()) * _BYTES_PER_TOKEN}
    disk["features"] = images.stored_bytes if images and stages["train"]["status"] != "cached" else 0
    if stages["train"]["status"] == "cached":
        disk |= {"checkpoints": 0, "exports": 0 if stages["export"]["status"] == "cached" else disk["exports"]}
    elif teacher and not teacher.is_online:
        first = [each for at in range(min(len(rows), _SAMPLE_ROWS)) for each in rows.row(at)]
        labelled = lengths.sum() * sum(each.labelled_tokens for each in first) / sum(map(len, first))
        # An id and a log-probability for each.
        disk["teacher"] = int(labelled * teacher.top_k * 8)
    execution, change = estimate.memory.execution, estimate.smallest_change() if estimate.fits is False else None
    return {
        "path": str(folder),
        "stages": dict(list(stages.items())[: list(stages).index(config.until) + 1]),
        "model": context.model.name,
        "parameters": estimate.stats.parameters,
        "trainable_parameters": estimate.parameter_counts[0],
        "device": context.device.kind,
        "precision": context.device.precision,
        "device_is_here": not context.device.type.find().obstacle,
        "ranks": estimate.ranks,
        "rows": len(rows),
        "available_rows": bounded.train.length,
        "eval_rows": bounded.entry.result["eval_rows"],
        "steps": batches.steps,
        "tokens": tokens,
        "images": images.count if images else 0,
        "engine": config.engine.name,
        "longest": estimate.setup.longest if sampler else rows.longest,
        "objective": config.objective.name,
        "objective_note": objective.notes(
            _Sample(rows.rows, len(rows.rows), 0) if isinstance(rows, _Sample) else rows
        ).about,
        "samples_completions": bool(sampler),
        "sampled_rows": sampled,
        "max_tokens": execution.max_tokens,
        "gradient_checkpointing": execution.gradient_checkpointing,
        "checkpointed_share": execution.recomputation[0],
        "offloads_activations": execution.offloads_activations,
        "memory": {
            "peak": estimate.memory.peak,
            "parts": estimate.memory.parts,
            "available": estimate.free_bytes,
            "fits": estimate.fits,
            "change": change and change[0],
        },
        "disk": {"total": sum(disk.values()), "parts": {part: amount for part, amount in disk.items() if amount}},
        "time": _time(context, estimate, tokens, 1 - done / batches.steps, batches.total_rows / len(rows)),
        "warnings": list(filter(None, [estimate.shortage(), estimate.disk_shortage(batches.steps, folder)])),
    }


def _stage(state: str, reason: str) -> Stage:
    return {"status": {"new": "will run", "partial": "will resume"}.get(state, state), "reason": reason or None}


def _sample(context: Context, prepared: Prepared, bounded: Bounded) -> tuple[TokenRows, int | None]:
    """Tokenize a sample. Return it with the number of source rows read, or None if the run reads no more."""
    (encoder, _), feed = load_encoder(context.data, prepared), bounded.train
    limit = min(_SAMPLE_ROWS, max(int(_SAMPLE_BYTES / max(feed.bytes_per_row, 1)), 8), feed.length or _SAMPLE_ROWS)
    if prepared.shows_images:
        # Only the images that training reaches may be read.
        limit = min(limit, _SAMPLE_WITH_IMAGES, bounded.target or limit)
    with closing(encode_range(encoder, feed, 0, limit, workers=1)) as encoded:
        shards = list(encoded)
    flags = np.concatenate([shard.flags for shard in shards])
    rows = [shard.sequences(at) for shard in shards for at in range(len(shard))]
    rows = rows[: bounded.target]
    if context.config.data.broken_rows == "stop":
        usable = np.cumsum(np.concatenate([np.diff(shard.source_bounds) for shard in shards]))
        for position in np.flatnonzero((flags & Flag.BROKEN.value > 0) & (usable < (bounded.target or np.inf)))[:1]:
            raise broken_row(feed.place(int(position)), problem_at(encoder, feed, int(position)))
    if not rows:
        raise InputError(
            f"None of the first {count(len(flags), 'row')} can be trained on: {describe_drops(count_flags(flags))}. "
            "ftpipe inspect shows them."
        )
    is_whole = len(rows) == bounded.target or len(flags) == feed.length or len(flags) < limit
    everything = round(len(rows) * feed.length / len(flags)) if feed.length else bounded.target or 0
    total = len(rows) if is_whole else min(bounded.target or everything, everything)
    return _Sample(rows, total, max(len(each) for row in rows for each in row)), None if is_whole else len(flags)


def _training(context: Context, task: Task, folder: Path, steps: int) -> tuple[Stage, int]:
    """Return the train stage's status, and the steps that need not be taken again."""
    state, reason = context.store.peek(task)
    if state == "cached":
        return _stage(state, reason), steps
    saved = list((context.store.root / task.kind).glob(f"{task.key}*/step-*"))
    if Run(folder).record.get("train_key") == task.key:
        saved.append(folder / CHECKPOINT)
    done = max((kept["step"] for each in saved if (kept := read_json(each / "state.json"))), default=0)
    return _stage("partial", f"from step {done:,}") if done else _stage("new", reason), done


def _export(context: Context, training: Task, tokenized: Tokenized | None) -> Stage:
    if context.store.peek(training)[0] != "cached" or tokenized is None:
        return _stage("new", "an earlier stage runs first")
    folder, result = context.store.result_of(training)
    missing = formats_to_write(context, tokenized.tokens, folder / result["chosen"])
    return _stage("new", f"{' and '.join(missing)} not in the cache") if missing else _stage("cached", "")


def _time(
    context: Context, estimate: ResourceEstimate, tokens: float, left: float, epochs: float
) -> dict[str, Any] | None:
    """Estimate the time of the steps that are left, and of what they need of a reference or a teacher."""
    device, config = estimate.setup.device, context.config
    known = context.store.get(throughput_key(context))
    objective = estimate.setup.objective
    if not known and (device.type.find().obstacle or need_of(objective, Sampler)):
        return None
    rate = known["rate"] if known else expected_rate(device, config.device)
    # Ranks on a CPU share the cores that were just timed.
    rate *= estimate.ranks if known or device.count else 1
    # A forward pass is about a third of a step. The reference's and the teacher's are made once.
    teacher = estimate.teacher_stats if not need_of(objective, Sampler) else None
    passes = teacher.parameters / estimate.stats.parameters if teacher else int(ReferenceLogProbs() in objective.needs)
    tokens += tokens * passes / 3 / max(config.train.epochs or 1, 1)
    basis = f"as measured on {known['hardware']}" if known else "judging by a matrix product on this device"
    flops = tokens * estimate.flops_per_token(estimate.memory.execution)
    flops += estimate.images.flops(epochs) if estimate.images else 0
    return {"seconds": round(flops * left / rate, 1), "basis": basis}
