"""One rank: it takes the driver's commands from the first rank, and carries out its share of each."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ftpipe.backends.torch.engines.process_group import ProcessGroup
from ftpipe.distributed.handlers import Commands
from ftpipe.distributed.heartbeat import Heartbeat
from ftpipe.distributed.rpc import NODE, OUTCOME, SHARED_SIGNALS, ExitStatus, Reply
from ftpipe.pipeline.errors import FtpipeError, explain_write_failures, first_line
from ftpipe.pipeline.files import read_json, write_json
from ftpipe.training.backend import OnPass, OutOfMemory

_LOST = ExitStatus(1, "Lost contact with another rank, which may have been killed. Run the same command to continue.")
_UNWINDING_SECONDS = 1.0


class Worker:
    def __init__(self, folder: Path | None) -> None:
        """`folder` is the node's where ftpipe launched the ranks, and None under the user's own launcher."""
        self._folder = folder
        node = (folder and read_json(folder / NODE)) or {}
        self.ranks = ProcessGroup(folder / "ranks" if folder and node["alone"] else None)
        self._is_driver = folder is None and self.ranks.rank == 0
        self._commands = Commands(self.ranks, node)
        self.is_ready, self._has_raised = True, False
        self._heartbeat = Heartbeat(self._on_failure)
        if folder is None:
            atexit.register(self._heartbeat.end)
        if not self._is_driver:
            # A scheduler signals every process. The driver decides when to save.
            for number in SHARED_SIGNALS:
                signal.signal(number, self._on_signal)

    def lead(self, method: str, arguments: tuple[Any, ...], on_pass: OnPass | None) -> Reply:
        return self._guarded(lambda: self._execute(*self.ranks.broadcast((method, arguments)), on_pass))

    def dismiss(self, outcome: ExitStatus) -> None:
        if self.is_ready:
            self.lead("dismiss", (outcome,), None)

    def follow(self) -> ExitStatus:
        """Until the first rank dismisses the others."""
        while not isinstance(value := self.lead("", (), None).value, ExitStatus):
            pass
        return value

    def _execute(self, method: str, arguments: tuple[Any, ...], on_pass: OnPass | None) -> Reply:
        if method == "dismiss":
            if self._folder:
                # Each node ends its ranks as soon as it is told, which must not look like a death to the others.
                self._heartbeat.end()
                self._tell(arguments[0])
            return Reply(arguments[0])
        self._commands.on_pass = on_pass or (lambda tokens: None)
        try:
            with explain_write_failures(*(each for each in arguments if isinstance(each, Path))):
                value, out_of_memory = getattr(self._commands, method)(*arguments), False
        except OutOfMemory:
            value, out_of_memory = None, True
        # A sum waits until here, since a rank that ran out of memory would not have joined it.
        results = self.ranks.all_gather((out_of_memory, value if method == "evaluate" else None))
        if any(failed for failed, _ in results):
            return Reply(out_of_memory=True)
        value = sum(loss or 0.0 for _, loss in results) if method == "evaluate" else value
        return Reply(value, stop_requested=self._heartbeat.any_wants_to_stop)

    def _guarded(self, act: Callable[[], Reply]) -> Reply:
        self.is_ready = False
        try:
            reply = act()
        except Exception as error:
            told = ExitStatus.of(error)
            if not isinstance(error, FtpipeError) and not self._heartbeat.has_ended:
                # ftpipe's own launcher keeps this out of sight, unless log_level=debug.
                traceback.print_exc()
                cause = f"{type(error).__name__}: {first_line(error)}"
                told = ExitStatus(1, f"Rank {self.ranks.rank} failed with {cause}")
            # Where a rank has died, the others fail too, and the pulse has nothing to tell.
            self._heartbeat.end(told)
            failure = self._heartbeat.failure or _LOST
        else:
            self.is_ready = True
            return reply
        if not self._is_driver:
            # The pulse ends this process.
            threading.Event().wait()
        self._has_raised = True
        raise failure.as_error()

    def _on_signal(self, number: int, frame: object) -> None:
        self._heartbeat.wants_to_stop = True

    def _on_failure(self, failure: ExitStatus | None) -> None:
        """The main thread may be waiting for a card that will never answer, so this ends the process."""
        if self._is_driver:
            time.sleep(_UNWINDING_SECONDS)
            if self._has_raised:
                return
            sys.stderr.write(f"error: {(failure or _LOST).message}\n")
        elif self._folder is None:
            # The launcher ends all ranks once one has ended, and the first has yet to say why.
            time.sleep(2 * _UNWINDING_SECONDS)
        elif failure:
            self._tell(failure)
        os._exit((failure or _LOST).status)

    def _tell(self, outcome: ExitStatus) -> None:
        if self._folder:
            write_json(self._folder / OUTCOME, asdict(outcome))
