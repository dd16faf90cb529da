"""The workers as one backend. The loop, the data and all files stay with the process that holds this."""

import _thread
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.backends.job import Job
from ftpipe.distributed.rpc import TEACHER, Callback, Dealt, WorkerGroup
from ftpipe.training.backend import OutOfMemory
from ftpipe.training.batching.plan import StepPlan
from ftpipe.training.signals import StopRequested


class RemoteBackend:
    """Forwards any method of `Backend` to the backend of every worker, and returns the first one's result."""

    def __init__(self, job: Job, workers: WorkerGroup) -> None:
        self._workers, self._has_passed_stop_on = workers, False
        self._prefix = TEACHER if job.is_teacher else ""
        self._expected: Callable[[], StepPlan | None] | None = None
        self._sent_ahead: StepPlan | None = None
        self.execution, self.can_checkpoint_gradients, self.token_rows = self._call("open", job)

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def expect(self, next_plan: Callable[[], StepPlan | None]) -> None:
        self._expected = next_plan

    def _call(self, method: str, *arguments: Any) -> Any:
        def relay(value: Any) -> None:
            # Workers cannot leave a step half done, so a stop waits for its end.
            with suppress(StopRequested):
                next(filter(callable, arguments))(value)

        def sequel() -> list[bytes] | None:
            self._sent_ahead = expected() if expected else None
            return self._sent_ahead.messages if self._sent_ahead else None

        sent, expected, self._expected = list(map(self._as_sent, arguments)), self._expected, None
        reply = self._workers.call(self._prefix + method, *sent, callback=relay, sequel=sequel if expected else None)
        if reply.out_of_memory:
            raise OutOfMemory
        if reply.stop_requested and method == "apply_gradients" and not self._has_passed_stop_on:
            # Here the loop is running, and answers a signal with a checkpoint.
            self._has_passed_stop_on = True
            _thread.interrupt_main(signal.SIGTERM)
        return reply.value

    def _as_sent(self, argument: Any) -> Any:
        if isinstance(argument, Path):
            return argument.absolute()
        if isinstance(argument, StepPlan) and argument.rank_plans:
            return Dealt(None if argument is self._sent_ahead else argument.messages)
        return Callback() if callable(argument) else argument
