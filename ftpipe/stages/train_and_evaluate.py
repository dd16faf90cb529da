"""The train stage from start to end: load the model, evaluate the base, train, and evaluate the result.

Evaluations are cached separately from training, so changing the evaluation data does not cause retraining.
"""

import time
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.estimate import warn_of_shortages
from ftpipe.inference.evaluation import Scoring
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec, Training
from ftpipe.objective_runtime import ObjectiveRuntime
from ftpipe.pipeline.cache_store import Entry
from ftpipe.pipeline.digests import digest_of
from ftpipe.reports.live_metrics import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.lineage import Continuation
from ftpipe.runs.record import RunRecord
from ftpipe.runs.reproduction_check import check_result
from ftpipe.stages.banner import print_banner
from ftpipe.stages.bound import Bounded
from ftpipe.stages.doubted_labels import DoubtedLabels, objective_for_steps
from ftpipe.stages.evaluation import HeldOut, paired_answers
from ftpipe.stages.export import ProbedCheckpoint, base_logits, probe_checkpoint
from ftpipe.stages.known_answers import known_answers
from ftpipe.stages.ratings import objective_on
from ftpipe.stages.run_identity import held_out_id, train_task
from ftpipe.stages.run_records import record_tokenizer, record_training, record_verdict
from ftpipe.stages.tokenize import Tokenized
from ftpipe.stages.train import Pause, Paused, Trainer, batches_of
from ftpipe.training.checkpoints import read_state, with_joined_weights

# In the figures of a trial that stopped early within a round: the step at which it would have paused.
_ROUND_STEP = "round_step"


@dataclass(frozen=True)
class Trained:
    entry: Entry
    summary: str
    probed: ProbedCheckpoint
    prompt_format: PromptFormat


def train_and_evaluate(
    context: Context,
    bounded: Bounded,
    tokenized: Tokenized,
    scoring: Scoring | None,
    monitor: Monitor,
    workers: WorkerGroup | None,
    pause: Pause | None,
    *,
    is_trial: bool,
) -> Trained:
    """Train, evaluate and record the results, reusing whatever is cached. Raise `Paused` if told to pause."""
    started, config, folder = time.perf_counter(), context.config, monitor.folder
    batches = batches_of(context, tokenized.train)
    if origin := Continuation.of(config):
        context.reporter.info(f"  {origin.describe_schedule(config.train, tokenized.train, batches)}")
    prompt_format = _with_checkpoints_chat_tokens(context, tokenized.prompt_format, folder)
    record_tokenizer(folder, prompt_format)
    will_train = context.store.peek(train_task(context))[0] != "cached"
    estimate = warn_of_shortages(context, tokenized.train, batches.steps, folder.path) if will_train else None

    banner = partial(print_banner, context.chosen)
    objective = objective_for_steps(context, folder)
    training = Training(config.train, objective, config.seed, keeps_base=is_trial, on_load=banner)
    model = LoadedModel(ModelSpec.of_run(context, prompt_format, training), workers)
    with closing(model), closing(ObjectiveRuntime(context, model)) as runtime:
        runtime.set_up(tokenized.train, objective_on(context, bounded), folder, will_train=will_train)
        held_out = HeldOut(runtime, tokenized, scoring)
        runtime.free_memory()

        # Cached now, before other weights take the place of the base's.
        base_logits(model)
        start = model.at(with_joined_weights(origin.result, context.store)) if origin else model
        before = held_out.evaluate(start)
        answers_before = held_out.sample_answers(start, before)
        folder.update(before_step=read_state(origin.result).step if origin else 0)
        held_out.record(folder, before)

        try:
            entry = Trainer(runtime, tokenized, batches, held_out, monitor, pause).get_or_train()
        except Paused as paused:
            if pause and pause.share:
                _record_round(context, folder, pause.share, _figures_at(paused, model, held_out))
            raise

        tuned = model.at(entry.folder / entry.result["chosen"])
        after = held_out.evaluate(tuned)
        folder.update(answers=paired_answers(answers_before, held_out.sample_answers(tuned, after)))
        folder.update(known_answers=known_answers(tuned, tokenized, scoring if after.scores else None))
        DoubtedLabels(context, tuned, bounded, tokenized, batches).record(folder, entry, after)
        probed = probe_checkpoint(tuned)

    if estimate and not prompt_format.has_images:
        estimate.note_speed(read_state(entry.folder / entry.result["checkpoint"]), entry.result["facts"]["hardware"])
    held_out.record(folder, before, after)
    summary = record_training(context, folder, entry, held_out, after)
    rows = {"before": held_out.row_figures(before), "after": held_out.row_figures(after)}
    record_verdict(context, folder, rows, is_trial=is_trial)
    check_result(context, folder)
    return Trained(replace(entry, seconds=time.perf_counter() - started), summary, probed, prompt_format)


def _with_checkpoints_chat_tokens(context: Context, prompt_format: PromptFormat, folder: RunWriter) -> PromptFormat:
    """On resuming, restore the checkpoint's list of special tokens whose embeddings may be trained."""
    # That list decides which embedding rows a checkpoint holds, so it cannot change.
    if origin := Continuation.of(context.config):
        prompt_format = origin.with_its_token_rows(prompt_format, context.reporter)
    if "planned_steps" in folder.record:
        return replace(prompt_format, chat_token_ids=folder.record["tokens"]["chat_token_ids"])
    return prompt_format


def _figures_at(paused: Paused, model: LoadedModel, held_out: HeldOut) -> dict[str, Any] | None:
    """Return the held-out metrics of a paused trial's checkpoint, by which successive halving ranks the trials."""
    if not paused.step:
        return None
    return {"step": paused.step, **held_out.metrics(held_out.evaluate(model.at(paused.checkpoint), is_on_the_way=True))}


def _record_round(context: Context, folder: RunWriter, share: float, figures: dict[str, Any] | None) -> None:
    """Record a sweep trial's held-out metrics for one round of successive halving."""
    figures = figures or (recorded_round(context, folder.record, share) or {}).get("figures")
    context.store.put(_round_key(context, share), {"figures": figures})
    if figures:
        step = Pause(share).step_of(folder.record.get("planned_steps", figures["step"]))
        rounds = [each for each in _rounds_in(folder.record, context) if each["step"] != figures["step"]]
        rounds.append(figures | ({_ROUND_STEP: step} if step != figures["step"] else {}))
        measured_with = digest_of(_round_key(context, None))
        folder.update(rounds=sorted(rounds, key=lambda each: each["step"]), rounds_measured_with=measured_with)


def recorded_round(context: Context, record: RunRecord, share: float) -> dict[str, Any] | None:
    """Return a sweep trial's metrics for one round of successive halving, from its run.json or the cache, or None."""
    # The round's checkpoint may have been deleted, yet a repeated sweep must rank the trials the same way.
    for each in _rounds_in(record, context) if "planned_steps" in record else []:
        if each.get(_ROUND_STEP, each["step"]) == Pause(share).step_of(record["planned_steps"]):
            return {"figures": {name: value for name, value in each.items() if name != _ROUND_STEP}}
    return context.store.get(_round_key(context, share))


def _rounds_in(record: RunRecord, context: Context) -> list[dict[str, Any]]:
    """Return the rounds that a run has recorded, if they were measured on these rows and with this scorer."""
    measured_with = digest_of(_round_key(context, None))
    return record.get("rounds", []) if record.get("rounds_measured_with", measured_with) == measured_with else []


def _round_key(context: Context, share: float | None) -> list[Any]:
    scorer = {**asdict(context.config.eval), "select_by": None, "source": context.scorer and context.scorer.identity}
    return ["round", train_task(context).key, share, held_out_id(context), scorer]
