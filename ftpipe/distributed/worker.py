"""A distributed worker: one rank, which executes the driver's calls on its backend and watches for dead ranks."""

import atexit
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.distributed.rpc import (
    NODE,
    SHARED_SIGNALS,
    TEACHER,
    Call,
    Callback,
    CallResult,
    ExitStatus,
    Prefetch,
    Relay,
    Scattered,
)
from ftpipe.hardware.memory import release_memory
from ftpipe.models.files import fetch_same_model, quick_digest
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import FtpipeError, InputError, explain_write_failures, first_line
from ftpipe.pipeline.locks import run_in_background
from ftpipe.training.backend import OutOfMemory
from ftpipe.training.step_plan import ExecutionOptions

_BEAT_SECONDS = 0.25
# A host that vanishes closes no connection.
_LONGEST_SILENCE = timedelta(minutes=10)
LEFT_WAITING = ExitStatus(1, "The first rank has ended, and another still waits for it to run something.")
_LOST = ExitStatus(1, "Lost contact with another rank, which may have been killed. Run the same command to continue.")
_UNWINDING_SECONDS = 1.0


class Heartbeat:
    """A background thread that shares failures and stop requests among the ranks, even while the main thread blocks."""

    def __init__(self, on_failure: Callable[[ExitStatus | None], None]) -> None:
        """Start the heartbeat thread. `on_failure` gets the failed rank's error, or None if a rank vanished."""
        self.wants_to_stop = self.any_wants_to_stop = False
        # How many of rank 0's calls this rank has executed or is waiting for.
        self.calls = 0
        self.failure: ExitStatus | None = None
        self._own_failure: ExitStatus | None = None
        self._is_done = False
        self._on_failure, self._ended = on_failure, threading.Event()
        self._group = distributed.new_group(backend="gloo", timeout=_LONGEST_SILENCE)
        threading.Thread(target=self._beat, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def end(self, failure: ExitStatus | None = None) -> None:
        """Mark this rank as done or failed, and wait until all ranks are done or have heard of a failure."""
        self._own_failure, self._is_done = failure, True
        self._ended.wait()

    def _beat(self) -> None:
        try:
            while True:
                last_call = self.calls if self._is_done and distributed.get_rank() == 0 else 0
                flags = torch.tensor([self._own_failure is not None, self.wants_to_stop, not self._is_done, last_call])
                distributed.all_reduce(flags, group=self._group)
                failed, self.any_wants_to_stop, busy, _ = flags.bool().tolist()
                if 0 < flags[-1] < self.calls:
                    self._own_failure = LEFT_WAITING
                if failed:
                    failures: list[ExitStatus | None] = [None] * distributed.get_world_size()
                    distributed.all_gather_object(failures, self._own_failure, self._group)
                    self.failure = next(filter(None, failures))
                    break
                if not busy:
                    self._ended.set()
                    return
                time.sleep(_BEAT_SECONDS)
        except RuntimeError:
            pass
        self._ended.set()
        self._on_failure(self.failure)


class Worker:
    def __init__(self, folder: Path | None) -> None:
        """Join the torch process group, and start watching for failed ranks."""
        # The node's temporary folder, or None under the user's own torchrun or srun.
        self._folder = folder
        node = self._node = (folder and read_json(folder / NODE)) or {}
        self.ranks = ProcessGroup()
        self.ranks.join(folder / "ranks" if folder and node["alone"] else None)
        self._is_driver = folder is None and self.ranks.rank == 0
        # Keyed by whether the model is a teacher.
        self._backends: dict[bool, Any] = {}
        self._sent_ahead: Any = None
        self.is_ready, self._has_raised = True, False
        self._heartbeat = Heartbeat(self._on_failure)
        if folder is None:
            atexit.register(self._heartbeat.end)
        if not self._is_driver:
            # A scheduler signals every process. The driver decides when to save.
            for number in SHARED_SIGNALS:
                signal.signal(number, self._on_signal)

    def lead(self, call: Call, callback: Relay | None = None, prefetch: Prefetch | None = None) -> CallResult:
        """On rank 0, execute a call on all ranks and return the reply. Any rank's failure is raised in the driver."""
        self._heartbeat.calls += 1
        self.is_ready = False
        try:
            reply = self._serve(call, callback, prefetch)
        except Exception as error:
            own_failure = ExitStatus.of(error)
            if not isinstance(error, FtpipeError) and not self._heartbeat.has_ended:
                # ftpipe's own launcher keeps this out of sight, unless log_level=debug.
                traceback.print_exc()
                cause = f"{type(error).__name__}: {first_line(error)}"
                own_failure = ExitStatus(1, f"Rank {self.ranks.rank} failed with {cause}")
            # Where a rank has died, the others fail too, and the heartbeat has nothing to tell.
            self._heartbeat.end(own_failure)
            failure = self._heartbeat.failure or _LOST
        else:
            self.is_ready = True
            return reply
        if not self._is_driver:
            # The heartbeat ends this process.
            threading.Event().wait()
        self._has_raised = True
        raise failure.as_error()

    def dismiss(self, outcome: ExitStatus) -> None:
        if self.is_ready:
            self.lead(Call("dismiss", (outcome,)))

    def follow(self) -> ExitStatus:
        """Execute the calls that rank 0 broadcasts until told to exit, and return the exit status."""
        while not isinstance(value := self.lead(Call("")).value, ExitStatus):
            pass
        return value

    def _serve(self, call: Call, callback: Relay | None, prefetch: Prefetch | None) -> CallResult:
        """Broadcast a call from rank 0, scatter its per-rank arguments, and execute it on this rank."""
        parts = [each.parts for each in call.arguments if isinstance(each, Scattered) and each.parts]
        emptied = (Scattered([]) if isinstance(each, Scattered) and each.parts else each for each in call.arguments)
        call, arguments = self.ranks.broadcast(replace(call, arguments=tuple(emptied))), []
        for each in call.arguments:
            if isinstance(each, Scattered):
                each = self._sent_ahead if each.parts is None else self._scatter(parts.pop(0) if parts else None)
            arguments.append(each)
        if not call.has_prefetch:
            return self._execute(call.method, arguments, callback)
        prefetching = run_in_background(lambda: self._scatter(prefetch() if prefetch else None))
        reply = self._execute(call.method, arguments, callback)
        self._sent_ahead = prefetching.result()
        return reply

    def _scatter(self, parts: list[bytes] | None) -> Any:
        own = self.ranks.scatter(parts or [b""] * self.ranks.size)
        return pickle.loads(own) if own else None

    def _execute(self, method: str, arguments: list[Any], callback: Relay | None) -> CallResult:
        if method == "dismiss":
            if self._folder:
                # Each node ends its ranks as soon as it has the outcome, which others must not take for a death.
                self._heartbeat.end()
                arguments[0].write(self._folder)
            return CallResult(arguments[0])
        is_teacher, method = method.startswith(TEACHER), method.removeprefix(TEACHER)
        own: dict[str, Callable[..., Any]] = {"meet": self._meet, "open": self._open}
        own["close"] = partial(self._close, is_teacher)
        given = [(callback or (lambda _: None)) if isinstance(each, Callback) else each for each in arguments]
        try:
            with explain_write_failures(*(each for each in arguments if isinstance(each, Path))):
                value = (own.get(method) or getattr(self._backends[is_teacher], method))(*given)
        except OutOfMemory:
            return CallResult(out_of_memory=True)
        # A reply says that every rank is done.
        self.ranks.barrier()
        return CallResult(value, stop_requested=self._heartbeat.any_wants_to_stop)

    def _meet(self) -> list[dict[str, Any]]:
        """Gather every rank's settings and data hashes, to check that all nodes were started alike."""
        return self.ranks.all_gather(self._node["claim"])

    def _open(self, job: Job) -> tuple[ExecutionOptions, bool, list[int]]:
        # Only now, so that a rank that is merely dismissed need not import transformers.
        from ftpipe.backends.torch.backend import TorchBackend

        self._close(job.is_teacher)
        on_this_node = None if job.is_teacher else self._node.get("model_folder")
        folder = Path(on_this_node or fetch_same_model(job.model_name, job.model_folder))
        if len(set(self.ranks.all_gather(quick_digest(folder)))) > 1:
            raise InputError(f"model.name={job.model_name} holds different weights on different nodes. Copy it anew.")
        # Threads are each node's own, and come through its environment.
        settings = replace(job.settings, threads=None) if self._node else job.settings
        backend = TorchBackend(replace(job, model_folder=folder, settings=settings), self.ranks)
        self._backends[job.is_teacher] = backend
        return backend.execution, backend.can_checkpoint_gradients, backend.token_rows

    def _close(self, is_teacher: bool) -> None:
        if is_teacher in self._backends:
            self._backends.pop(is_teacher).engine.close()
            release_memory()

    def _on_signal(self, number: int, frame: object) -> None:
        self._heartbeat.wants_to_stop = True

    def _on_failure(self, failure: ExitStatus | None) -> None:
        """Report a rank's failure and exit the process, whose main thread may be stuck in a collective."""
        if self._is_driver:
            time.sleep(_UNWINDING_SECONDS)
            if self._has_raised:
                return
            sys.stderr.write(f"error: {(failure or _LOST).message}\n")
        elif failure == LEFT_WAITING:
            sys.stderr.write(f"error: {LEFT_WAITING.message}\n")
        elif self._folder is None:
            # The launcher ends all ranks once one has ended, and the first has yet to say why.
            time.sleep(2 * _UNWINDING_SECONDS)
        elif failure:
            failure.write(self._folder)
        os._exit((failure or _LOST).status)
