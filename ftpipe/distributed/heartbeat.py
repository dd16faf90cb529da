"""A thread on each rank that keeps in touch with the others, whatever the main thread is waiting for."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import distributed

from ftpipe.distributed.rpc import ExitStatus

_BEAT_SECONDS = 0.25
# A host that vanishes closes no connection.
_LONGEST_SILENCE = timedelta(minutes=10)
LEFT_WAITING = ExitStatus(1, "The first rank has ended, and another still waits for it to run something.")


class Heartbeat:
    def __init__(self, on_failure: Callable[[ExitStatus | None], None]) -> None:
        """Start beating. `on_failure` gets the error of the rank that failed, or None if one is simply gone."""
        self.wants_to_stop = self.any_wants_to_stop = False
        # How many of the first rank's calls this one has made, or is waiting for.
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
        """Wait until every rank is done, or knows of a failure."""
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
