"""Reading and planning the next step while this one runs."""

from concurrent.futures import Future, ThreadPoolExecutor

from ftpipe.training.batches import Batches
from ftpipe.training.batching.plan import ExecutionOptions, StepPlan
from ftpipe.training.batching.planner import plan_step
from ftpipe.training.objective import Example, ExampleSet

Prepared = tuple[list[Example], StepPlan | None]


class Lookahead:
    def __init__(self, batches: Batches, data: ExampleSet, last_step: int) -> None:
        self._batches, self._data, self._last_step = batches, data, last_step
        self._pool = ThreadPoolExecutor(1, "lookahead")
        self._started: dict[int, Future[Prepared]] = {}

    def start(self, step: int, execution: ExecutionOptions | None) -> None:
        """Begin to read a step's rows. With `execution`, plan them too."""
        if step <= self._last_step and step not in self._started:
            self._started[step] = self._pool.submit(self._prepare, step, execution)

    def plan_of(self, step: int) -> StepPlan | None:
        """Wait for a step's plan, if one was begun. An error is left for `take` to raise."""
        started = self._started.get(step)
        return started.result()[1] if started and not started.exception() else None

    def take(self, step: int) -> Prepared:
        return self._started.pop(step).result() if step in self._started else self._prepare(step, None)

    def close(self) -> None:
        self._pool.shutdown()

    def _prepare(self, step: int, execution: ExecutionOptions | None) -> Prepared:
        rows = self._data.take(self._batches.indices(step))
        if execution is None:
            return rows, None
        plan = plan_step(rows, self._data.objective, execution)
        # The plan keeps them, so they too are made here.
        _ = plan.messages
        return rows, plan
