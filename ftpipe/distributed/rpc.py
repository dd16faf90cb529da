"""The messages that the driver process and the distributed workers exchange."""

import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from ftpipe.pipeline.atomic_files import write_json
from ftpipe.pipeline.errors import FtpipeError, InputError, Interrupted, first_line

# Files in a node's temporary folder: its settings, the driver's socket, the outcome, and ranks' exit codes.
NODE, SOCKET, OUTCOME, EXITS = "node.json", "driver", "outcome.json", "exits.json"
# The signals that a terminal or a scheduler may send to every process of a run.
SHARED_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR2") if hasattr(signal, name)]
# The prefix of a method's name that sends the call to the teacher's backend.
TEACHER = "teacher."
# Passes a callback's argument from rank 0 to the driver.
Relay = Callable[[Any], None]
# Waits for the next step's plan, and returns each rank's serialized part of it, or None.
Prefetch = Callable[[], list[bytes] | None]


@dataclass(frozen=True)
class ExitStatus:
    """The exit status and error message with which a distributed run ended."""

    status: int = 0
    message: str = ""

    @classmethod
    def of(cls, error: BaseException | None) -> "ExitStatus":
        if error is None:
            return cls()
        if isinstance(error, KeyboardInterrupt):
            return cls(130, str(error) or "Stopped. Run the same command to continue.")
        return cls(error.exit_status, str(error)) if isinstance(error, FtpipeError) else cls(1, first_line(error))

    def write(self, folder: Path) -> None:
        write_json(folder / OUTCOME, asdict(self))

    def as_error(self) -> BaseException:
        return {2: InputError, 130: Interrupted}.get(self.status, FtpipeError)(self.message)


@dataclass(frozen=True)
class CallResult:
    value: Any = None
    out_of_memory: bool = False
    # Some rank has had a signal.
    stop_requested: bool = False


class Callback:
    """A placeholder for a callback argument in a remote call. Rank 0 relays each invocation back to the driver."""


@dataclass(frozen=True)
class Scattered:
    """A remote call's argument that is scattered, so that each rank receives only its own serialized part."""

    # None means the parts that were prefetched during the previous call.
    parts: list[bytes] | None


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    # Whether the next step's plan is scattered to the ranks while this call runs.
    has_prefetch: bool = False


class WorkerGroup(Protocol):
    def call(self, call: Call, callback: Relay | None = None, prefetch: Prefetch | None = None) -> CallResult:
        """Run a remote call on every worker, and return rank 0's reply."""

    def close(self, outcome: ExitStatus) -> None: ...
