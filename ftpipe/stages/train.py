"""Train: find the checkpoint to resume from, run the loop, and leave the checkpoints in the cache."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ftpipe.backends.job import may_offload_activations
from ftpipe.objective_runtime import ObjectiveRuntime
from ftpipe.pipeline.files import read_json
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.store import CacheState, Entry, Task, Work
from ftpipe.pipeline.versions import changes_since, package_versions
from ftpipe.reports.monitor import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.lineage import Continuation
from ftpipe.runs.run import BEST, CHECKPOINT, Run
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.evaluation import HeldOut
from ftpipe.stages.identity import confirmed_run, keep_current_figures, training_key_parts
from ftpipe.stages.tokenize import Tokenized, evaluation_key, rows_key
from ftpipe.training.checkpoints import Checkpoints, TrainingState, read_state
from ftpipe.training.loop import Loop
from ftpipe.training.metrics import best_step
from ftpipe.training.objective import ExampleSet
from ftpipe.training.schedule import Batches, LossScale, TokenRows
from ftpipe.training.step_plan import ExecutionOptions

VERSION = 1


@dataclass(frozen=True)
class Pause:
    """Where training stops with a checkpoint, to go on later: at a share of its steps, or at one step."""

    share: float | None = None
    step: int | None = None

    def step_of(self, steps: int) -> int:
        # The margin keeps a third of 27 steps at 9.
        return min(self.step or math.ceil((self.share or 1) * steps - 1e-9), steps)


class Paused(Exception):
    """Training has reached its pause. `checkpoint` is None if an earlier command had already trained past it."""

    def __init__(self, checkpoint: Path | None) -> None:
        step = checkpoint and read_state(checkpoint).step
        super().__init__(f"paused after step {step:,}" if step else "is past this round already, in the cache")
        self.checkpoint, self.step = checkpoint, step


def train_task(context: Context) -> Task:
    """Return training's cache task. A run that an earlier version began keeps the key that it had."""
    config, (spec, inputs) = context.config, training_key_parts(context)
    inputs = {"the training rows": rows_key(context.data), **inputs}
    if config.train.is_steered_by_evaluation:
        spec["train.eval_every"], inputs["the evaluation rows"] = config.train.eval_every, evaluation_key(context.data)
        if config.eval.by_score:
            spec |= {f"eval.{name}": value for name, value in asdict(config.eval).items() if value and name != "score"}
    run = confirmed_run(context)
    return Task("train", VERSION, spec, inputs, pinned_key=run.record["train_key"] if run else None)


def batches_of(context: Context, rows: TokenRows) -> Batches:
    """Return the run's batches. A continued run picks up at the row where its parent stopped."""
    config, origin = context.config, Continuation.of(context.config)
    return Batches(rows, config.train, config.seed, origin.unfilled_rows(config.train) if origin else 0)


def with_checkpoints_tokens(context: Context, tokenized: Tokenized, folder: RunWriter) -> Tokenized:
    """Keep the chat tokens that training began with, since they decide which embedding rows a checkpoint holds."""
    prompt_format = tokenized.prompt_format
    if origin := Continuation.of(context.config):
        context.reporter.info(f"  {origin.describe_schedule(context, tokenized.train)}")
        prompt_format = origin.with_its_token_rows(prompt_format, context.reporter)
    if "planned_steps" in folder.record:
        prompt_format = replace(prompt_format, chat_token_ids=folder.record["tokens"]["chat_token_ids"])
    return replace(tokenized, prompt_format=prompt_format)


def train(
    runtime: ObjectiveRuntime,
    tokenized: Tokenized,
    held_out: HeldOut,
    monitor: Monitor,
    pause: Pause | None,
) -> Entry:
    """Train, or reuse the cached training. The entry names the last and the chosen checkpoint. May raise Paused."""
    context, config, model = runtime.context, runtime.context.config, runtime.base
    origin = Continuation.of(config)

    def evaluate_live(check: Callable[[], None]) -> tuple[dict[str, Any], str]:
        evaluation = held_out.evaluate(model.live(check))
        return held_out.metrics(evaluation), evaluation.score_as_text

    def build(work: Work) -> dict[str, Any]:
        backend, batches = model.backend, batches_of(context, tokenized.train)
        checkpoints = _checkpoints_to_resume(context, work.folder, monitor.folder.path)
        newest = checkpoints.newest()
        state = read_state(newest) if newest else TrainingState(0, 0, backend.execution, None, [])
        keep_current_figures(context, state, held_out.scorer_identity)
        is_scaled = context.device.precision == "fp16"
        state.loss_scale = (state.loss_scale or LossScale.start(config.train)) if is_scaled else None
        first_step, last_step = state.step, pause.step_of(batches.steps) if pause else batches.steps

        facts: dict[str, Any] = {"engine": config.engine.name, "planned_steps": batches.steps}
        data = ExampleSet(tokenized.train, runtime.objective)
        if first_step < batches.steps:
            data = runtime.example_set(tokenized.train)
            for handler in runtime.handlers:
                facts |= handler.facts
        if first_step > (origin.state.step if origin else 0):
            work.resumed = f"from step {first_step}"
            context.reporter.info(f"  resuming from step {first_step}")
            if first_step < batches.steps and (changes := changes_since(monitor.folder.record["versions"])):
                context.reporter.warn(f"The steps so far were taken with other versions: {changes}.")
        _warn_of_long_warmup(context, batches.steps)

        if newest:
            backend.execution = _resumed_execution(context, backend.execution, state.execution)

        def run_loop() -> Path:
            with monitor.training(state.history, batches.steps) as on_step:
                Loop(
                    train=config.train,
                    seed=config.seed,
                    batches=batches,
                    data=data,
                    oom_retry=model.loader.oom_retry(),
                    checkpoints=checkpoints,
                    state=state,
                    reporter=context.reporter,
                    on_step=on_step,
                    epoch_rows=tokenized.epoch_rows,
                    evaluate=evaluate_live if held_out.rows else None,
                    by_score=config.eval.by_score,
                    users_callback=monitor.users_callback,
                    policy_at=lambda step, check: runtime.policy(model.live(check), step),
                ).run(last_step)
            return checkpoints.whole(state.step)

        model.loader.train(newest, run_loop)
        if last_step < batches.steps and state.step >= last_step:
            raise Paused(checkpoints.path(last_step) if state.step == last_step else None)
        best = best_step(state.history, by_score=config.eval.by_score) if config.train.result == "best" else None
        return {
            "checkpoint": checkpoints.path(state.step).name,
            "chosen": checkpoints.whole(best or state.step).name,
            "versions": package_versions() if state.step > first_step else monitor.folder.record["versions"],
            "facts": {**model.loader.info(), **asdict(backend.execution), **facts},
        }

    entry = context.store.get_or_build(train_task(context), build, resumable=True)
    if origin and entry.status == "ran":
        # The cache's own reason would compare it with whichever training is most alike.
        return replace(entry, reason=f"it continues {origin.run.path.name}")
    return entry


def peek_training(context: Context, folder: Path) -> tuple[CacheState, str]:
    """Return whether training is cached, would resume or would start anew, and why."""
    state, reason = context.store.peek(train_task(context))
    if state == "cached":
        return state, reason
    step = saved_step(context, folder)
    return ("partial", f"from step {step:,}") if step else ("new", reason)


def saved_step(context: Context, folder: Path) -> int:
    """Return the last step of this training that has a checkpoint in the cache or the run folder, or 0."""
    task = train_task(context)
    saved = list((context.store.root / task.kind).glob(f"{task.key}*/step-*"))
    if Run(folder).record.get("train_key") == task.key:
        saved.append(folder / CHECKPOINT)
    return max((state["step"] for each in saved if (state := read_json(each / "state.json"))), default=0)


def _checkpoints_to_resume(context: Context, cache_folder: Path, run_folder: Path) -> Checkpoints:
    """Open the cache's checkpoints. If it has none, copy in the run folder's, or else the continued run's."""
    config = context.config
    checkpoints = Checkpoints(cache_folder, config.train.keep_checkpoints, context.store.digests, context.reporter)
    if checkpoints.newest() is None:
        for name in (BEST, CHECKPOINT):
            checkpoints.adopt(run_folder / name)
    if checkpoints.newest() is None and (origin := Continuation.of(config)):
        origin.copy_checkpoints(config, checkpoints)
    return checkpoints


def _resumed_execution(context: Context, execution: ExecutionOptions, earlier: ExecutionOptions) -> ExecutionOptions:
    """Reuse the earlier token budget and recomputation where they were automatic, so that rounding stays the same."""
    settings = context.config.device
    if execution != replace(earlier, max_tokens=execution.max_tokens).recomputing(*execution.recomputation):
        return execution
    if settings.max_tokens is None:
        execution = replace(execution, max_tokens=earlier.max_tokens)
    if settings.gradient_checkpointing == "auto" and settings.offload_activations is not True:
        share, offloads = earlier.recomputation
        execution = execution.recomputing(share, offloads and may_offload_activations(settings, context.device))
    return execution


def _warn_of_long_warmup(context: Context, steps: int) -> None:
    if (warmup := context.config.train.warmup_steps or 0) > steps:
        context.reporter.warn(
            f"train.warmup_steps={warmup} is more than the run's {count(steps, 'step')}, "
            "so the learning rate never reaches train.lr."
        )
