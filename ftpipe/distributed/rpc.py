"""What the driver and the workers say to each other."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ftpipe.pipeline.errors import FtpipeError, InputError, Interrupted, first_line

# In a node's private folder: what its ranks need to know, the driver's socket, how it ended, and who died how.
NODE, SOCKET, OUTCOME, EXITS = "node.json", "driver", "outcome.json", "exits.json"
# Those that a terminal or a scheduler may send to every process of a run.
SHARED_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR2") if hasattr(signal, name)]
# A method whose name begins so is the teacher's.
TEACHER = "teacher."
Relay = Callable[[Any], None]
# Waits for the ranks' parts of a later call, and returns them, or None.
Prefetch = Callable[[], list[bytes] | None]


@dataclass(frozen=True)
class ExitStatus:
    """How the workers' job ended."""

    status: int = 0
    message: str = ""

    @classmethod
    def of(cls, error: BaseException | None) -> "ExitStatus":
        if error is None:
            return cls()
        if isinstance(error, KeyboardInterrupt):
            return cls(130, str(error) or "Stopped. Run the same command to continue.")
        return cls(error.exit_status, str(error)) if isinstance(error, FtpipeError) else cls(1, first_line(error))

    def as_error(self) -> BaseException:
        return {2: InputError, 130: Interrupted}.get(self.status, FtpipeError)(self.message)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    out_of_memory: bool = False
    # Some rank has had a signal.
    stop_requested: bool = False


class Callback:
    """Takes the place of a function among a call's arguments. The first worker sends its calls back to the driver."""


@dataclass(frozen=True)
class Scattered:
    """Takes the place of an argument of which each rank gets only its own part, as a pickle."""

    # None stands for those that were sent during the call before.
    parts: list[bytes] | None


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    # While it runs, the ranks are sent their parts of a later call.
    has_prefetch: bool = False


class WorkerGroup(Protocol):
    def call(
        self, method: str, *arguments: Any, callback: Relay | None = None, prefetch: Prefetch | None = None
    ) -> Reply:
        """Run a method of the backend, or `meet`, `open` or `close`, on every worker. Return the first one's reply."""

    def close(self, outcome: ExitStatus) -> None: ...
