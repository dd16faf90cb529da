"""Running a plan, and planning smaller when memory runs out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.training.backend import Backend, OutOfMemory
from ftpipe.training.batching.plan import ExecutionOptions, StepPlan
from ftpipe.training.batching.planner import plan_step
from ftpipe.training.objective import Example, Objective

Result = TypeVar("Result")


class OomRetry:
    def __init__(self, backend: Backend, reporter: Reporter, *, may_checkpoint: bool) -> None:
        self.backend = backend
        self._reporter, self._may_checkpoint = reporter, may_checkpoint

    def run(
        self, examples: Sequence[Example], objective: Objective, compute: Callable[[StepPlan], Result]
    ) -> tuple[StepPlan, Result]:
        while True:
            plan = plan_step(examples, objective, self.backend.execution)
            try:
                return plan, compute(plan)
            except OutOfMemory:
                self.backend.execution = self._smaller(self.backend.execution, plan)

    def _smaller(self, execution: ExecutionOptions, plan: StepPlan) -> ExecutionOptions:
        if execution.max_tokens > 1 and (plan.peak_tokens > plan.longest or execution.max_tokens > plan.longest):
            budget = max(min(execution.max_tokens, plan.peak_tokens) // 2, 1)
            self._reporter.warn(f"Out of memory. Trying again with device.max_tokens={budget}; results do not change.")
            return replace(execution, max_tokens=budget)
        if self._may_checkpoint and not execution.gradient_checkpointing:
            self._reporter.warn("Out of memory. Trying again with gradient checkpointing; results do not change.")
            return replace(execution, gradient_checkpointing=True)
        checkpointing = "" if execution.gradient_checkpointing else "device.gradient_checkpointing=true, "
        raise FtpipeError(
            f"Out of memory: a single row of {plan.longest + 1:,} tokens does not fit. These help: {checkpointing}"
            "a lower data.max_length, method=qlora, device.precision=bf16, or a smaller model. "
            "A lower train.batch_size does not, since rows are already computed one at a time."
        )
