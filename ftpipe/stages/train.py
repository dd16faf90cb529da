"""Train: find the checkpoint to resume from, run the training loop, and leave the checkpoints in the cache."""

import math
from array import array
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.backends.model_job import may_offload_activations
from ftpipe.objective_runtime import ObjectiveRuntime
from ftpipe.objectives.sft import SftByRow
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.cache_store import CacheState, Entry, Work
from ftpipe.pipeline.package_versions import changes_since, package_versions
from ftpipe.pipeline.progress import count
from ftpipe.reports.live_metrics import Monitor
from ftpipe.runs.context import Context
from ftpipe.runs.lineage import Continuation
from ftpipe.runs.run import BEST, CHECKPOINT, Run
from ftpipe.stages.evaluation import HeldOut
from ftpipe.stages.run_identity import folder_for, keep_current_figures, train_task
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.checkpoints import Checkpoints, TrainingState, read_state
from ftpipe.training.loop import Loop
from ftpipe.training.objective import ExampleSet
from ftpipe.training.objective_metrics import step_to_export
from ftpipe.training.schedule import Batches, LossScale, TokenRows
from ftpipe.training.step_plan import ExecutionOptions


@dataclass(frozen=True)
class Pause:
    """The step, or fraction of all steps, at which training saves a checkpoint and stops until it is resumed."""

    share: float | None = None
    step: int | None = None

    def step_of(self, steps: int) -> int:
        # The margin keeps a third of 27 steps at 9.
        return min(self.step or math.ceil((self.share or 1) * steps - 1e-9), steps)


class Paused(Exception):
    """Raised when training stops at a planned pause, as between the rounds of a sweep.

    `step` is None if an earlier command had already trained past the pause.
    """

    def __init__(self, step: int | None, checkpoint: Path) -> None:
        super().__init__(f"paused after step {step:,}" if step else "is past this round already, in the cache")
        self.step, self.checkpoint = step, checkpoint


def batches_of(context: Context, rows: TokenRows) -> Batches:
    """Return the run's batches. A run that continues another starts at the row where that run stopped."""
    config, origin = context.config, Continuation.of(context.config)
    return Batches(rows, config.train, config.seed, origin.unfilled_rows(config.train) if origin else 0)


class Trainer:
    """Runs or resumes the training loop, and stores the checkpoints in the cache."""

    def __init__(
        self,
        runtime: ObjectiveRuntime,
        tokenized: Tokenized,
        batches: Batches,
        held_out: HeldOut,
        monitor: Monitor,
        pause: Pause | None,
    ) -> None:
        self.runtime, self.context, self.model = runtime, runtime.context, runtime.base
        self.tokenized, self.batches, self.held_out = tokenized, batches, held_out
        self.monitor, self.pause = monitor, pause
        self.origin = Continuation.of(self.context.config)
        self.keeps_row_losses = bool(self.model.spec.training and self.model.spec.training.objective == SftByRow())
        self.last_step = pause.step_of(batches.steps) if pause else batches.steps

    def get_or_train(self) -> Entry:
        """Return the cached training result, or else train. Raise `Paused` on reaching a planned pause."""
        entry = self.context.store.get_or_build(train_task(self.context), self._build, resumable=True)
        if self.pause and self.pause.share:
            # Training ended within this round of halving, by stopping early or in an earlier command.
            final, chosen = (entry.folder / entry.result[name] for name in ("checkpoint", "chosen"))
            raise Paused(None if entry.status == "cached" else read_state(final).step, chosen)
        if self.origin and entry.status == "ran":
            # The cache's own reason would compare it with whichever training is most alike.
            return replace(entry, reason=f"it continues {self.origin.run.path.name}")
        return entry

    def _build(self, work: Work) -> dict[str, Any]:
        config, loader, backend = self.context.config, self.model.loader, self.model.backend
        checkpoints = self._checkpoints_to_resume(work.folder)
        newest = checkpoints.newest()
        state = self._starting_state(newest, backend.execution)
        first_step = state.step

        facts: dict[str, Any] = {"engine": config.engine.name, "planned_steps": self.batches.steps}
        data = ExampleSet(self.tokenized.train, self.runtime.objective)
        if first_step < self.batches.steps:
            data = self.runtime.example_set(self.tokenized.train)
            for handler in self.runtime.handlers:
                facts |= handler.facts
        if self.keeps_row_losses:
            data = replace(data, objective=SftByRow())
        self._announce_start(first_step, work)

        if newest:
            backend.execution = _resumed_execution(self.context, backend.execution, state.execution)
        loader.start_training(newest)
        self._take_steps(data, checkpoints, state)
        loader.finish_training(checkpoints.whole(state.step))

        if self.last_step < self.batches.steps and state.step >= self.last_step:
            raise Paused(state.step if state.step == self.last_step else None, checkpoints.path(state.step))
        best = step_to_export(state.history, config.train, by_score=config.eval.by_score)
        return {
            "checkpoint": checkpoints.path(state.step).name,
            "chosen": checkpoints.whole(best or state.step).name,
            "versions": package_versions() if state.step > first_step else self.monitor.folder.record["versions"],
            "facts": {**loader.info(), **asdict(backend.execution), **facts},
        }

    def _checkpoints_to_resume(self, folder: Path) -> Checkpoints:
        """Return the checkpoints to resume from, copying them into the cache from a run folder if needed."""
        context = self.context
        checkpoints = Checkpoints(
            folder, context.config.train.keep_checkpoints, context.store.digests, context.reporter
        )
        if checkpoints.newest() is None:
            for name in (BEST, CHECKPOINT):
                if not self.monitor.folder.has_foreign_checkpoint(name):
                    checkpoints.adopt(self.monitor.folder.path / name)
        if checkpoints.newest() is None and self.origin:
            self.origin.copy_checkpoints(context.config, checkpoints)
        return checkpoints

    def _starting_state(self, checkpoint: Path | None, execution: ExecutionOptions) -> TrainingState:
        state = read_state(checkpoint) if checkpoint else TrainingState(0, 0, execution, None, [])
        keep_current_figures(self.context, state, self.held_out.scorer_identity)
        is_scaled = self.context.device.precision == "fp16"
        state.loss_scale = (state.loss_scale or LossScale.start(self.context.config.train)) if is_scaled else None
        if self.keeps_row_losses:
            # A checkpoint from before the answers counted as labels has none.
            known = state.row_losses or array("f")
            state.row_losses = known + array("f", [math.nan]) * (state.rows_read - len(known))
        else:
            state.row_losses = None
        return state

    def _announce_start(self, step: int, work: Work) -> None:
        """Say if training resumes after `step`. Warn of changed package versions, or a warm-up longer than the run."""
        reporter, steps = self.context.reporter, self.batches.steps
        if step > (self.origin.state.step if self.origin else 0):
            work.resumed = f"from step {step}"
            reporter.info(f"  resuming from step {step}")
            if step < steps and (changes := changes_since(self.monitor.folder.record["versions"])):
                reporter.warn(f"The steps so far were taken with other versions: {changes}.")
        if (warmup := self.context.config.train.warmup_steps or 0) > steps:
            reporter.warn(
                f"train.warmup_steps={warmup} is more than the run's {count(steps, 'step')}, "
                "so the learning rate never reaches train.lr."
            )

    def _take_steps(self, data: ExampleSet, checkpoints: Checkpoints, state: TrainingState) -> None:
        config = self.context.config
        with self.monitor.training(state.history, self.batches.steps) as on_step:
            Loop(
                train=config.train,
                seed=config.seed,
                batches=self.batches,
                data=data,
                oom_retry=self.model.loader.oom_retry(),
                checkpoints=checkpoints,
                state=state,
                reporter=self.context.reporter,
                on_step=on_step,
                epoch_rows=self.tokenized.epoch_rows,
                evaluate=partial(self._evaluate_live, state) if self.held_out.rows else None,
                by_score=config.eval.by_score,
                users_callback=self.monitor.users_callback,
                policy_at=lambda step, check: self.runtime.policy(self.model.live(check), step),
            ).run(self.last_step)

    def _evaluate_live(self, state: TrainingState, check: Callable[[], None]) -> tuple[dict[str, Any], str]:
        evaluation = self.held_out.evaluate_during_training(self.model.live(check), state.step)
        return self.held_out.metrics(evaluation), evaluation.score_as_text


def _resumed_execution(context: Context, execution: ExecutionOptions, earlier: ExecutionOptions) -> ExecutionOptions:
    """Reuse the auto-tuned micro-batch and gradient checkpointing options on resume, for identical numerics."""
    settings = context.config.device
    if execution != replace(earlier, max_tokens=execution.max_tokens).recomputing(*execution.recomputation):
        return execution
    if settings.max_tokens is None:
        execution = replace(execution, max_tokens=earlier.max_tokens)
    if settings.gradient_checkpointing == "auto" and settings.offload_activations is not True:
        share, offloads = earlier.recomputation
        execution = execution.recomputing(share, offloads and may_offload_activations(settings, context.device))
    return execution


def peek_training(context: Context) -> tuple[CacheState, str]:
    """Return whether training is cached, would resume or would start anew, and why."""
    state, reason = context.store.peek(train_task(context))
    if state == "cached":
        return state, reason
    step = saved_step(context)
    return ("partial", f"from step {step:,}") if step else ("new", reason)


def saved_step(context: Context) -> int:
    """Return the last step of this training that has a checkpoint in the cache or the run folder, or 0."""
    task, run = train_task(context), Run(folder_for(context))
    saved = list((context.store.root / task.kind).glob(f"{task.key}*/step-*"))
    if run.record.get("train_key") == task.key and not run.has_foreign_checkpoint(CHECKPOINT):
        saved.append(run.path / CHECKPOINT)
    return max((state["step"] for each in saved if (state := read_json(each / "state.json"))), default=0)
