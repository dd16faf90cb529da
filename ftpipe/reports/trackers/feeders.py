"""Starting and ending the processes that feed a run's trackers. Whatever goes wrong with one is a warning."""

import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.reporting import Reporter, duration
from ftpipe.reports.reading import RunFiles
from ftpipe.reports.trackers.metrics import Sent, ending

PATIENCE_SECONDS = 60.0
# `python -m` would search the current folder first, and take a user's tokenize.py for the standard library's.
_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__package__}.feeding import main; main(*sys.argv[1:4])"


class Feeders:
    def __init__(self, folder: Path, trackers: Iterable[str], reporter: Reporter, *, verbose: bool) -> None:
        self._folder, self._reporter = folder.absolute(), reporter
        self._messages = None if verbose else subprocess.DEVNULL
        self._unstarted = list(dict.fromkeys(trackers))
        # Each process, with the file that it creates to say what went wrong. Windows cannot hand it a pipe.
        self._running: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}

    def start(self) -> None:
        while self._unstarted:
            tracker = self._unstarted.pop(0)
            try:
                problem = Path(tempfile.gettempdir(), f"ftpipe-{uuid.uuid4().hex}")
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, tracker, str(self._folder), str(problem), *sys.path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=self._messages,
                    # Ctrl-C is for training. The tracker is told of it afterwards.
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
                self._running[tracker] = process, problem
            except OSError as error:
                self._warn(tracker, first_line(error))

    def check(self) -> None:
        """Tell of those that have failed. Never waits."""
        for tracker, (process, _) in list(self._running.items()):
            if process.poll() is not None:
                self._end(tracker)

    def finish(self) -> None:
        """Start those that have something to catch up on, then wait a limited time for all."""
        if self._unstarted:
            run = RunFiles.read(self._folder)
            behind = [name for name in self._unstarted if Sent.read(run.path, name).ending != ending(run, name)]
            self._unstarted = behind if run.metrics else []
            self.start()
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            for process, _ in self._running.values():
                assert process.stdin
                process.stdin.close()
            for tracker, (process, _) in self._running.items():
                with self._reporter.progress(f"sending to {tracker}"), suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for tracker in list(self._running):
                self._end(tracker)

    def _end(self, tracker: str) -> None:
        process, problem = self._running.pop(tracker)
        status, said = process.poll(), b""
        with process:
            process.kill()
        with suppress(OSError):
            said = problem.read_bytes()
            problem.unlink()
        if status != 0:
            silence = (
                f"it did not finish in {duration(PATIENCE_SECONDS)}" if status is None else f"exit status {status}"
            )
            self._warn(tracker, said.decode(errors="replace") or silence)

    def _warn(self, tracker: str, problem: str) -> None:
        self._reporter.warn(
            f"The tracker {tracker} failed: {problem.rstrip('.')}. Training is not affected. "
            "Run the same command again to send what is missing; log_level=debug shows the client's messages."
        )
