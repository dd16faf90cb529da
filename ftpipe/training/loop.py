"""The training loop, and the summary that is printed when it ends."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from ftpipe.pipeline.errors import FtpipeError, InputError, Interrupted
from ftpipe.pipeline.progress import Progress, Reporter, count
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.training.backend import MultiRankBackend, OomRetry
from ftpipe.training.checkpoints import Checkpoints, SaveClock, TrainingState
from ftpipe.training.evaluation import step_metrics
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example, ExampleSet, StepExamples
from ftpipe.training.objective_metrics import has_stalled, is_evaluated, step_to_export
from ftpipe.training.objective_needs import Policy
from ftpipe.training.schedule import Batches, LossScale, learning_rate, overflow_advice
from ftpipe.training.settings import TrainSettings
from ftpipe.training.signals import StopRequested, deferred_signals
from ftpipe.training.step_plan import ExecutionOptions, StepPlan

PlannedStep = tuple[list[Example], StepPlan | None]
OnStep = Callable[[dict[str, Any]], object]
_SHOWN_STEPS = 4
_HEAVY_SKIPPING = 0.1


class Lookahead:
    """Prefetches the next step's rows and micro-batches in a thread while the current step runs."""

    def __init__(self, batches: Batches, data: ExampleSet, last_step: int) -> None:
        self._batches, self._data, self._last_step = batches, data, last_step
        self._pool = ThreadPoolExecutor(1, "lookahead")
        self._started: dict[int, Future[PlannedStep]] = {}

    def start(self, step: int, execution: ExecutionOptions | None) -> None:
        """Start prefetching a step's rows, and their split into micro-batches if `execution` options are given."""
        if step <= self._last_step and step not in self._started:
            self._started[step] = self._pool.submit(self._prepare, step, execution)

    def plan_of(self, step: int) -> StepPlan | None:
        """Wait for a step's prefetched micro-batches and return them, or None if prefetching made none or failed."""
        started = self._started.get(step)
        # `take` raises any error.
        return started.result()[1] if started and not started.exception() else None

    def take(self, step: int) -> PlannedStep:
        return self._started.pop(step).result() if step in self._started else self._prepare(step, None)

    def close(self) -> None:
        self._pool.shutdown()

    def _prepare(self, step: int, execution: ExecutionOptions | None) -> PlannedStep:
        rows = self._data.take(self._batches.indices(step))
        if execution is None:
            return rows, None
        plan = plan_step(rows, self._data.objective, execution)
        # The plan caches the ranks' messages, so they are serialized in this thread too.
        _ = plan.messages
        return rows, plan


@dataclass(kw_only=True)
class Loop:
    """The training loop: takes optimizer steps, and evaluates and saves checkpoints when due."""

    train: TrainSettings
    seed: int
    batches: Batches
    data: ExampleSet
    oom_retry: OomRetry
    checkpoints: Checkpoints
    state: TrainingState
    reporter: Reporter
    on_step: OnStep
    epoch_rows: float
    # Evaluates the held-out rows, calling its argument now and then. Returns a line's fields, and the score as text.
    evaluate: Callable[[Callable[[], None]], tuple[dict[str, Any], str]] | None
    by_score: bool
    # It may raise, to stop the run at a checkpoint.
    users_callback: OnStep | None
    # Makes a step's `Policy`, given the step and a function that raises if the run should stop.
    policy_at: Callable[[int, Callable[[], None]], Policy]
    _warned: set[str] = field(init=False, default_factory=set)
    # The step of the last checkpoint, which may still be being written.
    _saving_step: int = field(init=False)
    _clock: SaveClock = field(init=False)
    _lookahead: Lookahead = field(init=False)

    def run(self, last_step: int) -> None:
        """Train through `last_step`. The learning-rate schedule spans the whole run, even if this stops earlier."""
        self._saving_step = self.state.step
        self._clock = SaveClock(self.train, self.reporter)
        self._lookahead = Lookahead(self.batches, self.data, last_step)
        progress = self.reporter.progress("step", self.batches.steps, self.state.step)
        with deferred_signals() as check, progress as bar, closing(self._lookahead):
            try:
                for step in range(self.state.step + 1, last_step + 1):
                    if self._has_stalled():
                        break
                    check()
                    self._finish_step(self._take_step(step, bar, check), bar, check)
                    self._call_users_callback(self.state.history[-1])
                    with self._clock.waiting():
                        self.checkpoints.finish(wait=False)
                    overdue = not self.checkpoints.is_saving and self._clock.is_due()
                    if overdue or self._is_due(self.train.save_every, step) or self._is_best(step):
                        self._save(in_background=step < last_step)
                self._save()
                check()
            except StopRequested:
                self._save()
                raise Interrupted(f"Stopped. {self._where_saved()} Run the same command to continue.") from None
            except Exception:
                # Finish a checkpoint that is being written, unless the error has also killed the ranks that write it.
                with suppress(Exception):
                    self.checkpoints.finish(wait=True)
                raise
            finally:
                # A second Ctrl-C waits for nothing, and may have left the ranks in the middle of a call.
                self.checkpoints.abandon()

    def _take_step(self, step: int, bar: Progress, check: Callable[[], None]) -> dict[str, Any]:
        started = time.perf_counter()
        backend, scale = self.oom_retry.backend, self.state.loss_scale

        def on_progress(share: float) -> None:
            if share < 1:
                bar.update(step - 1 + share)
                check()

        def look_ahead() -> None:
            # Where the objective makes new examples, they depend on this step's update and cannot be planned yet.
            self._lookahead.start(step + 1, backend.execution if made.examples is rows else None)

        def compute(plan: StepPlan) -> None:
            if plan.rank_plans:
                look_ahead()
                cast(MultiRankBackend, backend).expect(partial(self._lookahead.plan_of, step + 1))
            seed = seed_from("dropout", self.seed, step)
            backend.compute_gradients(plan, seed, on_progress, scale.value if scale else 1.0)
            # In one process, planning earlier would have slowed the thread that keeps the GPU busy.
            look_ahead()

        rows, ahead = self._lookahead.take(step)
        objective, made = self.data.objective, self._make_step(step, rows, check)
        plan, _ = self.oom_retry.run(made.examples, objective, compute, ahead if made.examples is rows else None)
        lr = learning_rate(self.train, step, self.batches.steps)
        loss, grad_norm, log_probs, router_loss = backend.apply_gradients(lr)
        overflowed = not (math.isfinite(loss) and math.isfinite(grad_norm))
        if scale:
            self.state.loss_scale = scale.after(overflowed, self.train)
            self._stop_if_overflow_persists(step, self.state.loss_scale)
        elif overflowed:
            raise FtpipeError(
                f"Training stopped at step {step}: the loss ({loss}) or its gradient's norm ({grad_norm}) is not "
                f"finite. {self._where_saved()} Lower train.lr (now {self.train.lr}), or try device.precision=fp32."
            )
        if self.state.row_losses is not None:
            self.state.row_losses.extend(-sum(log_probs.get(at, [math.nan])) for at in range(len(rows)))
        return {
            "step": step,
            "loss": loss if math.isfinite(loss) else None,
            **made.metrics,
            **step_metrics(objective, made.examples, log_probs),
            **({"router_loss": None if overflowed else router_loss} if router_loss is not None else {}),
            "lr": lr,
            "grad_norm": None if overflowed else grad_norm,
            "tokens": made.tokens or plan.tokens,
            "shared_tokens": plan.shared_tokens,
            "peak_memory": backend.peak_memory(),
            "seconds": time.perf_counter() - started,
            **({"loss_scale": scale.value, "skipped": overflowed} if scale else {}),
            **({"shown": made.shown} if made.shown and self._is_shown(step) else {}),
        }

    def _make_step(self, step: int, rows: list[Example], check: Callable[[], None]) -> StepExamples:
        try:
            return self.data.objective.examples(rows, self.policy_at(step, check))
        except InputError as error:
            # The user's reward has failed. The weights are still those of the step before.
            self._save()
            raise InputError(f"{str(error).rstrip('.')}.\nThis was in step {step}. {self._where_saved()}") from error

    def _is_shown(self, step: int) -> bool:
        """Say whether the report shows this step's sampled completions. It does for a few evenly spaced steps."""
        return step in {1 + (self.batches.steps - 1) * at // (_SHOWN_STEPS - 1) for at in range(_SHOWN_STEPS)}

    def _stop_if_overflow_persists(self, step: int, scale: LossScale) -> None:
        if scale.skipped > self.train.max_skipped_steps or scale.skipped == self.batches.steps:
            raise FtpipeError(
                f"Training stopped at step {step}: fp16 overflowed in {count(scale.skipped, 'step')} in a row, and the "
                f"loss scale is now {scale.value:g}. {self._where_saved()} {overflow_advice(self.train)}"
            )

    def _finish_step(self, line: dict[str, Any], bar: Progress, check: Callable[[], None]) -> None:
        step = line["step"]
        is_last = step == self.batches.steps
        self.state.step, self.state.rows_read = step, self.batches.rows_read(step)
        self.state.history.append(line)
        # The stage evaluates the last step itself, so the loop does so only to pick the best step.
        is_due = self.train.result == "best" if is_last else self._is_due(self.train.eval_every, step)
        # If evaluations decide when to stop or which step is best, a signal must not cut one short.
        interruption = (lambda: None) if self.train.is_steered_by_evaluation else check
        score = ""
        try:
            if self.evaluate and is_due:
                fields, score = self.evaluate(interruption)
                line |= fields
        except InputError:
            # The user's scorer has failed. The steps are kept, unless this evaluation decides on them.
            if not self.train.is_steered_by_evaluation:
                self._save()
            raise
        finally:
            self.on_step(line)
        recent = self.state.history[-10:]
        speed = sum(each["tokens"] for each in recent) / sum(each["seconds"] for each in recent)
        objective = self.data.objective
        detail = f"{objective.metrics.headline(line)}  lr {line['lr']:.2e}  {speed:,.0f} tokens/s"
        if "loss_scale" in line:
            detail += f"  scale {line['loss_scale']:g}" + (" (overflow: skipped)" if line["skipped"] else "")
        bar.update(step, detail, announce=is_last or step % self.train.log_every == 0)
        if is_evaluated(line):
            figures = f"{objective.metrics.headline(line, 'eval_')}{score and f', score {score}'}"
            self.reporter.info(f"  held-out {figures} after step {step}")
        for name, warning in objective.warnings(self.state.history, is_last=is_last).items():
            if name not in self._warned:
                self._warned.add(name)
                self.reporter.warn(warning)

    def _call_users_callback(self, line: dict[str, Any]) -> None:
        try:
            if self.users_callback:
                self.users_callback(dict(line))
        except BaseException:
            self._save()
            raise

    def _has_stalled(self) -> bool:
        history = self.state.history
        return bool(history) and is_evaluated(history[-1]) and has_stalled(history, self.train, by_score=self.by_score)

    def _is_best(self, step: int) -> bool:
        return is_evaluated(self.state.history[-1]) and self._best() == step

    def _best(self) -> int | None:
        return step_to_export(self.state.history, self.train, by_score=self.by_score)

    def _is_due(self, interval: float | str | None, step: int) -> bool:
        if isinstance(interval, int):
            return step % interval == 0
        if isinstance(interval, float):
            before, after = (self.batches.rows_read(at) / (interval * self.epoch_rows) for at in (step - 1, step))
            # The margin keeps a share such as 0.1 from falling just short of its row.
            return int(after + 1e-9) > int(before + 1e-9)
        return interval == "epoch" and self.batches.ends_epoch(step)

    def _save(self, *, in_background: bool = False) -> None:
        self.checkpoints.finish(wait=True)
        if self.state.step > self._saving_step:
            backend = self.oom_retry.backend
            self.state.execution = backend.execution
            self._clock.restart()
            with self._clock.waiting():
                self.checkpoints.save(self.state, backend, self._best(), in_background=in_background)
            self._saving_step = self.state.step

    def _where_saved(self) -> str:
        self.checkpoints.finish(wait=True)
        return f"The checkpoint of step {self._saving_step} is saved." if self._saving_step else "No step was saved."


def totals_of(state: TrainingState) -> dict[str, Any]:
    totals = {name: sum(line[name] for line in state.history) for name in ("tokens", "shared_tokens")}
    if state.loss_scale:
        totals["skipped_steps"] = sum(line.get("skipped", 0) for line in state.history)
    loss = next(line["loss"] for line in reversed(state.history) if line["loss"] is not None)
    reward = {"reward": state.history[-1]["reward"]} if "reward" in state.history[-1] else {}
    return {"steps": state.step, **totals, "loss": loss, **reward}


def summarize(totals: dict[str, Any], settings: TrainSettings, reporter: Reporter) -> str:
    """Return the training summary line, such as "20 steps, 8,192 tokens". Warn if many steps overflowed in fp16."""
    steps, tokens = totals["steps"], totals["tokens"]
    summary = f"{count(steps, 'step')}, {count(tokens, 'token')}"
    if totals["shared_tokens"]:
        summary += f", {totals['shared_tokens'] / tokens:.0%} of them saved by sharing prefixes"
    if steps < totals["planned_steps"]:
        summary += f"; stopped early, of {totals['planned_steps']:,}"
    if settings.result == "best":
        judged = "is exported, as none was clearly better" if settings.best_tolerance else "was the best"
        summary += f"; step {totals['exported_step']:,} {judged}"
    if skipped := totals.get("skipped_steps"):
        summary += f"; {count(skipped, 'step')} skipped for fp16 overflow"
        if skipped > _HEAVY_SKIPPING * steps:
            reporter.warn(
                f"{skipped} of {count(steps, 'step')} overflowed, so their rows taught nothing. "
                + overflow_advice(settings)
            )
    return summary
