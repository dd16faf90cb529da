"""Train: take the steps, and evaluate. Evaluations are cached apart, so new evaluation data retrains nothing."""

import time
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from ftpipe.data.probe import PROBE_IMAGES
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.estimate.resources import warn_of_shortages
from ftpipe.inference.log_probs import example_set
from ftpipe.inference.policy import SessionPolicy
from ftpipe.inference.probe_logits import ProbedCheckpoint, base_logits, probe_checkpoint
from ftpipe.inference.scoring import Scoring
from ftpipe.inference.session import UNTRAINED, Session, objective_inputs, train_spec
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.store import Entry, Work
from ftpipe.pipeline.versions import changes_since, package_versions
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.runs.run import BEST, CHECKPOINT, TOKENIZER
from ftpipe.stages.held_out import HeldOut
from ftpipe.stages.objective_setup import set_up_objective
from ftpipe.stages.pausing import note_round
from ftpipe.stages.tokenize import Tokenized, evaluation_key, rows_key
from ftpipe.training.backend import OomRetry
from ftpipe.training.batches import Batches
from ftpipe.training.checkpoints import TrainingState, read_state
from ftpipe.training.kept_checkpoints import Checkpoints
from ftpipe.training.loop import Loop, Pause, Paused, summarize, totals_of
from ftpipe.training.metrics import best_step
from ftpipe.training.needs import ReferenceLogProbs, Sampler
from ftpipe.training.objective import ExampleSet, need_of
from ftpipe.training.schedules import LossScale

VERSION = 1


@dataclass(frozen=True)
class TrainResult:
    entry: Entry
    summary: str
    probed: ProbedCheckpoint
    tokens: PromptFormat


def train_task(context: Context) -> Task:
    spec, train = train_spec(context), context.config.train
    inputs = {"the training rows": rows_key(context.data), "the model": context.model.weights_digest}
    inputs |= objective_inputs(context)
    if train.is_steered_by_evaluation:
        spec["train.eval_every"], inputs["the evaluation rows"] = train.eval_every, evaluation_key(context.data)
        if (settings := context.config.eval).by_score:
            # A function is known by its source, so moving its file retrains nothing.
            named = context.scorer.identity if context.scorer else settings.score
            spec |= {f"eval.{name}": value for name, value in (asdict(settings) | {"score": named}).items() if value}
    if origin := ContinuedRun.of(context.config):
        inputs["the run that it continues"] = origin.digest
    return Task("train", VERSION, spec, inputs)


def train(
    context: Context,
    tokenized: Tokenized,
    scoring: Scoring | None,
    workers: WorkerGroup | None,
    monitor: Monitor,
    pause: Pause | None,
    *,
    keeps_base: bool,
) -> TrainResult:
    """Raise Paused at a `pause`. A sweep's trial `keeps_base` for the next one."""
    started, settings, folder = time.perf_counter(), context.config.train, monitor.folder
    origin = ContinuedRun.of(context.config)
    if origin:
        context.reporter.info(f"  {origin.describe_schedule(context, tokenized.train)}")
        tokenized = replace(tokenized, tokens=origin.with_its_token_rows(tokenized.tokens, context.reporter))
    if "planned_steps" in folder.record:
        # These decide which embedding rows its checkpoints hold, and an earlier release may have chosen others.
        own = replace(tokenized.tokens, chat_token_ids=folder.record["tokens"]["chat_token_ids"])
        tokenized = replace(tokenized, tokens=own)
    folder.publish(tokenized.tokens.tokenizer_folder, TOKENIZER)
    if (images := tokenized.tokens.tokenizer_folder.parent / PROBE_IMAGES).is_dir():
        folder.publish(images, PROBE_IMAGES)
    folder.update(tokens=tokenized.tokens.to_json())
    task, estimate = train_task(context), None
    if is_new := context.store.peek(task)[0] != "cached":
        steps = Batches(tokenized.train, settings, context.config.seed).steps
        estimate = warn_of_shortages(context, tokenized.train, steps, folder.path)
    with closing(Session(context, tokenized.tokens, workers, keeps_base=keeps_base)) as session:
        taught = set_up_objective(session, tokenized, folder, will_train=is_new)
        held_out = HeldOut(session, tokenized, scoring)
        if context.teacher and not need_of(context.config.objective.build(), Sampler):
            # All that it has to say is cached now, and the student needs the memory.
            session.teacher.unload()
        before = held_out.of(UNTRAINED)
        base = base_logits(session)
        held_out.record(folder, before)
        build = partial(_train, session, tokenized, taught, held_out, monitor, origin, pause)
        entry = context.store.get_or_build(task, build, resumable=True)
        if origin and entry.status == "ran":
            # The cache would compare it with whichever training is most alike.
            entry = replace(entry, reason=f"it continues {origin.run.path.name}")
        final, chosen = (entry.folder / entry.result[name] for name in ("checkpoint", "chosen"))
        if pause and pause.share:
            _pause(session, held_out, monitor, pause, None if entry.status == "cached" else final, chosen)
        after = held_out.of(chosen)
        probed = probe_checkpoint(session, chosen, base)

    state = read_state(final)
    if estimate and not tokenized.tokens.has_images:
        estimate.note_speed(state, entry.result["facts"]["hardware"])
    state.for_evaluation(tokenized.evaluation_key, held_out.scorer_identity)
    has_curve = best_step(state.history[:-1], by_score=bool(scoring))
    if after.loss and entry.status == "cached" and settings.eval_every and not has_curve:
        what, how = ("no curve of the score", "scored") if best_step(state.history[:-1]) else ("no curve", "evaluated")
        context.reporter.warn(
            f"train.eval_every gives {what}, since this training is cached and was not {how} on the way. "
            "To train it again, choose another cache= and output=."
        )
    state.history[probed.step - 1] |= held_out.metrics(after)
    folder.write_metrics(state.history)
    if settings.keep_final_checkpoint:
        folder.publish(final, CHECKPOINT)
        if chosen != final:
            folder.publish(chosen, BEST)
    totals = {**entry.result["facts"], **totals_of(state), "exported_step": probed.step}
    summary = summarize(totals, settings, context.reporter)
    if after.loss and entry.status == "cached" and after.loss.status != "cached":
        summary += "; evaluated again"
    held_out.record(folder, before, after)
    folder.update(training=totals, versions=entry.result.get("versions", folder.record["versions"]))
    return TrainResult(replace(entry, seconds=time.perf_counter() - started), summary, probed, tokenized.tokens)


def _train(
    session: Session,
    tokenized: Tokenized,
    taught: ExampleSet | None,
    held_out: HeldOut,
    monitor: Monitor,
    origin: ContinuedRun | None,
    pause: Pause | None,
    work: Work,
) -> dict[str, Any]:
    context, config, backend = session.context, session.context.config, session.backend_at(UNTRAINED)
    checkpoints = Checkpoints(work.folder, config.train.keep_checkpoints, context.store.digests, context.reporter)
    if checkpoints.newest() is None:
        for name in (BEST, CHECKPOINT):
            checkpoints.adopt(monitor.folder.path / name)
    if origin and checkpoints.newest() is None:
        origin.copy_checkpoints(config, checkpoints)
    newest = checkpoints.newest()
    state = read_state(newest) if newest else TrainingState(0, 0, backend.execution, None, [])
    state.for_evaluation(tokenized.evaluation_key, held_out.scorer_identity)
    first_step = state.step
    is_scaled = context.device.precision == "fp16"
    state.loss_scale = (state.loss_scale or LossScale.start(config.train)) if is_scaled else None

    unfilled_rows = origin.unfilled_rows(config.train) if origin else 0
    batches = Batches(tokenized.train, config.train, config.seed, unfilled_rows)
    observed: dict[str, Any] = {"engine": config.engine.name, "planned_steps": batches.steps}
    data = taught or ExampleSet(tokenized.train, config.objective.build())
    if state.step < batches.steps and need_of(data.objective, ReferenceLogProbs):
        started = time.perf_counter()
        data = example_set(session, tokenized.train, rows_key(context.data))
        observed["reference_seconds"] = round(time.perf_counter() - started, 3)
    if state.step > (origin.state.step if origin else 0):
        work.resumed = f"from step {state.step}"
        context.reporter.info(f"  resuming from step {state.step}")
        if state.step < batches.steps and (changes := changes_since(monitor.folder.record["versions"])):
            context.reporter.warn(f"The steps so far were taken with other versions: {changes}.")
    if (config.train.warmup_steps or 0) > batches.steps:
        context.reporter.warn(
            f"train.warmup_steps={config.train.warmup_steps} is more than the run's {count(batches.steps, 'step')}, "
            "so the learning rate never reaches train.lr."
        )

    last_step = pause.step_of(batches.steps) if pause else batches.steps

    def run(oom_retry: OomRetry) -> Path:
        with monitor.training(state.history, batches.steps) as on_step:
            parts = batches, data, held_out.examples, oom_retry, checkpoints, state, context.reporter, on_step
            steering = held_out.score_now, config.eval.by_score, monitor.users_callback
            Loop(
                config.train, config.seed, *parts, tokenized.epoch_rows, *steering, partial(SessionPolicy, session)
            ).run(last_step)
        return checkpoints.whole(state.step)

    session.train(newest, run)
    if pause and last_step < batches.steps and state.step >= last_step:
        _pause(session, held_out, monitor, pause, checkpoints.path(last_step) if state.step == last_step else None)
    chosen = best_step(state.history, by_score=config.eval.by_score) if config.train.result == "best" else None
    return {
        "checkpoint": checkpoints.path(state.step).name,
        "chosen": checkpoints.whole(chosen or state.step).name,
        "versions": package_versions() if state.step > first_step else monitor.folder.record["versions"],
        "facts": {**session.info(), **asdict(backend.execution), **observed},
    }


def _pause(
    session: Session, held_out: HeldOut, monitor: Monitor, pause: Pause, reached: Path | None, best: Path | None = None
) -> NoReturn:
    """Evaluate a trial where it has `reached`, which is None if it had gone further before."""
    step = reached and read_state(reached).step
    if pause.share:
        figures = reached and {"step": step, **held_out.metrics(held_out.of(best or reached, shows_answers=False))}
        note_round(session.context, monitor.folder, pause.share, figures or None)
    raise Paused(f"paused after step {step:,}" if step else "is past this round already, in the cache")
