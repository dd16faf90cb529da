"""What the driver and the ranks say to each other."""

import signal
from dataclasses import dataclass
from typing import Any, Protocol

from ftpipe.pipeline.errors import FtpipeError, InputError, Interrupted, first_line
from ftpipe.training.backend import OnPass

# In a node's private folder: what its ranks need to know, the driver's socket, how it ended, and who died how.
NODE, SOCKET, OUTCOME, EXITS = "node.json", "driver", "outcome.json", "exits.json"
# Those that a terminal or a scheduler may send to every process of a run.
SHARED_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR2") if hasattr(signal, name)]


@dataclass(frozen=True)
class ExitStatus:
    """How a team's work ended."""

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


class WorkerGroup(Protocol):
    def call(self, method: str, *arguments: Any, on_pass: OnPass | None = None) -> Reply:
        """Run a method of `Commands` on every rank, and return the first rank's result."""

    def close(self, outcome: ExitStatus) -> None: ...
