"""The process that follows a run's metrics.jsonl and passes it on to one tracker, until its stdin ends."""

import os
import sys
import threading
import time
from pathlib import Path

from filelock import FileLock

from ftpipe.pipeline.errors import first_line
from ftpipe.reports.reading import Line, RunFiles, parse_metrics
from ftpipe.reports.trackers.clients import CLIENTS
from ftpipe.reports.trackers.metrics import Sent, ending, final_figures, step_figures
from ftpipe.runs.folder import METRICS

_POLL_SECONDS = 2
# MLflow takes 1,000 figures in one request, which keeps a batch whole.
_STEPS_IN_A_BATCH = 80
_ORPHAN_SECONDS = 90


class Feeding:
    def __init__(self, tracker: str, run: RunFiles) -> None:
        self._tracker, self._folder = tracker, run.path
        self._sent = Sent.read(run.path, tracker)
        self._sent.ending = None
        self._sent.save(run.path, tracker)
        self._client = CLIENTS[tracker](run, self._sent)
        self._sent.step = self._client.step
        if self._sent.step < 0:
            self._sent.final = {}
        # The last step waits for its held-out loss, which is measured after the loop.
        self._last = run.record.get("planned_steps")
        if run.lineage:
            self._client.describe(run.lineage)
        self.send(run.lines)

    def send(self, lines: list[Line]) -> None:
        """Send new steps. Those that a resumed run takes a second time are not sent again."""
        new = [(line["step"], step_figures(line)) for line in lines if self._sent.step < line["step"] != self._last]
        for start in range(0, len(new), _STEPS_IN_A_BATCH):
            batch = new[start : start + _STEPS_IN_A_BATCH]
            self._client.log([(step, figures) for step, figures in batch if figures])
            self._sent.step = batch[-1][0]
            self._sent.save(self._folder, self._tracker)

    def finish(self, run: RunFiles) -> None:
        if "train" in run.record["stages"]:
            self._last = None
        self.send(run.lines)
        final = final_figures(run)
        changed = {name: value for name, value in final.items() if self._sent.final.get(name) != value}
        self._client.close(self._sent.step, changed, run.record["status"])
        self._sent.final, self._sent.ending = final, ending(run, self._tracker)
        self._sent.save(self._folder, self._tracker)


def follow(tracker: str, folder: Path, ended: threading.Event) -> None:
    # A run that never takes a step leaves nothing behind, in the tracker or in its folder.
    while not (folder / METRICS).stat().st_size:
        if ended.wait(_POLL_SECONDS) and not (folder / METRICS).stat().st_size:
            return
    (folder / tracker).mkdir(exist_ok=True)
    # The process that fed a killed run may still be finishing.
    with FileLock(folder / tracker / "feeding.lock"):
        followed, position = (folder / METRICS).stat(), 0
        feeding, rest = Feeding(tracker, RunFiles.read(folder)), b""
        while not ended.wait(_POLL_SECONDS):
            # Not kept open, since Windows could then not replace it. The replacement is read whole at the end.
            with (folder / METRICS).open("rb") as metrics:
                if not os.path.samestat(followed, os.fstat(metrics.fileno())):
                    continue
                metrics.seek(position)
                *lines, rest = (rest + metrics.read()).split(b"\n")
                position = metrics.tell()
            feeding.send(parse_metrics(lines))
        feeding.finish(RunFiles.read(folder))


def _await_the_end(ended: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    ended.set()
    # If training was killed, nobody is left to end a client that hangs.
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main(tracker: str, folder: str, problem: str) -> None:
    ended = threading.Event()
    threading.Thread(target=_await_the_end, args=[ended], daemon=True).start()
    try:
        follow(tracker, Path(folder), ended)
    except Exception as error:
        # Clients write much else to stderr.
        Path(problem).touch(0o600, exist_ok=False)
        Path(problem).write_bytes(first_line(error)[:300].encode(errors="replace"))
        raise
