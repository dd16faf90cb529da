"""Defers Ctrl-C, SIGTERM and a job scheduler's signals until the training loop can save a checkpoint."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


class StopRequested(Exception):
    """A signal has asked the run to stop."""


@dataclass(frozen=True)
class SchedulerSignals:
    numbers: tuple[int, ...] = ()
    received: list[int] = field(default_factory=list)

    def wait_for(self, number: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while number not in self.received and time.monotonic() < deadline:
            time.sleep(0.05)
        return number in self.received


_scheduler: ContextVar[SchedulerSignals | None] = ContextVar("scheduler", default=None)


@contextmanager
def scheduler_signals(*numbers: int) -> Iterator[SchedulerSignals]:
    """Turn the first of these signals into KeyboardInterrupt. Later ones do not interrupt the cleanup."""
    signals = SchedulerSignals(numbers)

    def handle(number: int, _frame: object) -> None:
        is_first = not signals.received
        signals.received.append(number)
        if is_first:
            raise KeyboardInterrupt

    token = _scheduler.set(signals)
    try:
        with _handled(numbers, handle):
            yield signals
    finally:
        _scheduler.reset(token)


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yield a function that raises StopRequested once a stop signal has arrived. A second Ctrl-C stops at once."""
    scheduler = _scheduler.get() or SchedulerSignals()
    received = scheduler.received

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        if received:
            raise StopRequested

    numbers = [signal.SIGINT, signal.SIGTERM, *scheduler.numbers]
    # A dropped connection saves too, unless nohup has asked for it to be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    with _handled(numbers, handle):
        yield check


@contextmanager
def _handled(numbers: Iterable[int], handle: Callable[[int, object], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handle) for number in set(numbers)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
