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
    def __init__(
        self, backend: Backend, reporter: Reporter, *, may_checkpoint: bool, may_offload: bool = False
    ) -> None:
        self.backend = backend
        self._reporter, self._may_checkpoint, self._may_offload = reporter, may_checkpoint, may_offload

    def run(
        self,
        examples: Sequence[Example],
        objective: Objective,
        compute: Callable[[StepPlan], Result],
        ahead: StepPlan | None = None,
    ) -> tuple[StepPlan, Result]:
        """Return the plan that ran, and its result. One that was made `ahead` serves while its options hold."""
        while True:
            execution = self.backend.execution
            plan = ahead if ahead and ahead.execution == execution else plan_step(examples, objective, execution)
            try:
                return plan, compute(plan)
            except OutOfMemory:
                self.backend.execution = self._smaller(execution, plan)

    def _smaller(self, execution: ExecutionOptions, plan: StepPlan) -> ExecutionOptions:
        if execution.max_tokens > 1 and (plan.peak_tokens > plan.longest or execution.max_tokens > plan.longest):
            budget = max(min(execution.max_tokens, plan.peak_tokens) // 2, 1)
            self._reporter.warn(f"Out of memory. Trying again with device.max_tokens={budget}; results do not change.")
            return replace(execution, max_tokens=budget)
        share, offloads = execution.recomputation
        if self._may_checkpoint and share < 1:
            share = 0.5 if share < 0.5 else 1.0
            self._reporter.warn(
                f"Out of memory. Trying again with gradient checkpointing in {'all' if share == 1 else 'half'} "
                "of the blocks; results do not change."
            )
            return execution.recomputing(share, False)
        if self._may_offload and share and not offloads:
            self._reporter.warn("Out of memory. Trying again with activations in main memory; results do not change.")
            return execution.recomputing(1.0, True)
        checkpointing = "" if execution.gradient_checkpointing else "device.gradient_checkpointing=true, "
        raise FtpipeError(
            f"Out of memory: a single row of {plan.longest + 1:,} tokens does not fit. These help: {checkpointing}"
            "a lower data.max_length, method=qlora, device.precision=bf16, or a smaller model. "
            "A lower train.batch_size does not, since rows are already computed one at a time."
        )
