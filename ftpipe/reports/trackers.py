"""Sends a run's metrics to TensorBoard, MLflow and W&B.

Each tracker is fed by a subprocess that follows metrics.jsonl, so that it can neither slow nor stop training. Only that
subprocess imports the tracker's client.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import yaml
from filelock import FileLock

from ftpipe.objectives.settings import OBJECTIVES
from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.progress import Reporter, duration
from ftpipe.pipeline.setting_declarations import nested
from ftpipe.reports.redaction import public_config, public_lineage
from ftpipe.reports.run_metrics import Line, RunMetrics, parse_metrics
from ftpipe.runs.run import METRICS
from ftpipe.training.objective_metrics import REWARD_PREFIX

Figures = dict[str, float]
Steps = list[tuple[int, Figures]]
Lineage = list[dict[str, Any]]
_PROJECT, _NOTE = "ftpipe", "sent.json"
_SENT = {"loss", "score", "lr", "grad_norm", "tokens_per_second", "peak_memory", "loss_scale"}
_SENT |= {each.name for objective in OBJECTIVES.values() for each in objective.metrics.logged}
_DESTINATIONS = {
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    "wandb": ("WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"),
}
# By itself, W&B sends the host's name, the program's path and output, the git remote and the installed packages.
_NOTHING_OF_THIS_MACHINE: dict[str, Any] = {
    "host": "",
    "program": "ftpipe",
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    # Each sample of the system's load names the host.
    "x_disable_stats": True,
    "x_save_requirements": False,
}
PATIENCE_SECONDS = 60.0
# `python -m` would search the current folder first, and take a user's tokenize.py for the standard library's.
_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import main; main(*sys.argv[1:4])"
_POLL_SECONDS = 2
# MLflow takes 1,000 figures in one request, which keeps a batch whole.
_STEPS_IN_A_BATCH = 80
_ORPHAN_SECONDS = 90


class Trackers:
    """Starts and stops the subprocesses that send metrics to a run's trackers. Their failures are only warnings."""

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
        """Warn of each tracker whose subprocess has failed. This never blocks."""
        for tracker, (process, _) in list(self._running.items()):
            if process.poll() is not None:
                self._end(tracker)

    def finish(self) -> None:
        """Send the experiment trackers any remaining metrics, and wait a limited time for that to finish."""
        if self._unstarted:
            run = RunMetrics(self._folder)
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


@dataclass
class Sent:
    """How much has been sent to one experiment tracker, saved so that a resumed run sends nothing twice."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Step 0 carries the untrained model's held-out figures.
    step: int = -1
    final: Figures = field(default_factory=dict)
    # The run's `ending` digest at the time when the tracker had been sent everything.
    ending: str | None = None

    @classmethod
    def read(cls, folder: Path, tracker: str) -> "Sent":
        return cls(**(read_json(folder / tracker / _NOTE) or {}))

    def save(self, folder: Path, tracker: str) -> None:
        write_json(folder / tracker / _NOTE, asdict(self))


def ending(run: RunMetrics, tracker: str) -> str:
    """Hash the run's results and the tracker's destination, to detect whether there is anything new to send."""
    destination = [os.environ.get(name) for name in _DESTINATIONS.get(tracker, ())]
    return digest_of([run.record.get("status"), len(run.metrics), final_figures(run), destination])[:32]


def step_figures(line: Line) -> Figures:
    """Return a step's metrics under the trackers' names, such as `train/loss` and `eval/loss`."""
    figures = {}
    for key, value in line.items():
        name = key.removeprefix("eval_")
        if name in _SENT or name.startswith(REWARD_PREFIX):
            figures[f"train/{name}" if name == key else f"eval/{name}"] = value
    return _numbers(figures)


def final_figures(run: RunMetrics) -> Figures:
    record = run.record
    figures = {
        f"final/{name}_{when}": value for when in ("before", "after") for name, value in run.held_out(when).items()
    }
    figures |= {f"final/{name}": record.get("training", {}).get(name) for name in ("steps", "tokens", "loss")}
    for name, export in record.get("exports", {}).items():
        figures[f"export/{name}_kl"] = (export.get("check") or {}).get("kl")
    for evaluation in record.get("evaluations", []):
        for model in ("base", "tuned"):
            results = evaluation.get(model) or {}
            figures |= {f"evaluation_{evaluation['id']}/{model}_{name}": value for name, value in results.items()}
    return _numbers(figures)


def _numbers(figures: dict[str, Any]) -> Figures:
    return {name: value for name, value in figures.items() if isinstance(value, int | float) and math.isfinite(value)}


class Client(Protocol):
    """The common interface to an experiment tracker's library (TensorBoard, MLflow or W&B)."""

    # The last step that the tracker holds, or -1.
    step: int

    def describe(self, lineage: Lineage) -> None: ...

    def log(self, steps: Steps) -> None: ...

    def close(self, step: int, figures: Figures, status: str) -> None: ...


class TensorBoard:
    def __init__(self, run: RunMetrics, sent: Sent) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.step = sent.step
        self._writer = EventFileWriter(str(run.path / "tensorboard"))
        # Makes TensorBoard forget any later steps that a killed process wrote but did not note.
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=sent.step + 1, session_log=start))

    def describe(self, lineage: Lineage) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        # TensorBoard reads text as Markdown, in which an indented block stays as it is.
        text = textwrap.indent(yaml.safe_dump(lineage, sort_keys=False, allow_unicode=True), "    ")
        self._writer.add_event(Event(wall_time=time.time(), step=0, summary=text_pb("lineage", text)))

    def log(self, steps: Steps) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for step, figures in steps:
            summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in figures.items()])
            self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def close(self, step: int, figures: Figures, status: str) -> None:
        self.log([(step, figures)])
        self._writer.close()


class MLflow:
    def __init__(self, run: RunMetrics, sent: Sent) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT)
        if earlier := client.search_runs([experiment], f"tags.ftpipe_id = '{sent.id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:
            self._id = client.create_run(experiment, tags={"ftpipe_id": sent.id}, run_name=run.folder_name).info.run_id
        # MLflow refuses to change a parameter, and runtime settings may differ after a resume.
        if not (earlier and earlier[0].data.params):
            client.log_batch(
                self._id, params=[Param(key, str(value)) for key, value in _config_of(run).items() if value is not None]
            )
        self.step = max((metric.step for metric in client.get_metric_history(self._id, "train/lr")), default=-1)

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if found := self._client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(name))
        except MlflowException:
            # Another trial of the sweep may have been quicker.
            if found := self._client.get_experiment_by_name(name):
                return str(found.experiment_id)
            raise

    def describe(self, lineage: Lineage) -> None:
        from mlflow.entities import RunTag

        tags = [
            RunTag(f"lineage.{number}.{name}", value if isinstance(value, str) else json.dumps(value))
            for number, earlier in enumerate(lineage, 1)
            for name, value in earlier.items()
        ]
        self._client.log_batch(self._id, tags=tags, synchronous=True)

    def log(self, steps: Steps) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for step, figures in steps for name, value in figures.items()]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, step: int, figures: Figures, status: str) -> None:
        self.log([(step, figures)])
        self._client.set_terminated(self._id, {"done": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))


class WeightsAndBiases:
    def __init__(self, run: RunMetrics, sent: Sent) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            id=sent.id,
            name=run.folder_name,
            dir=run.path,
            config=nested(_config_of(run)),
            resume="allow",
            settings=wandb.Settings(silent=True, **_NOTHING_OF_THIS_MACHINE),
        )
        self.step = sent.step if self._run.offline else self._run.step - 1

    def describe(self, lineage: Lineage) -> None:
        self._run.config.update({"lineage": lineage}, allow_val_change=True)

    def log(self, steps: Steps) -> None:
        for step, figures in steps:
            self._run.log(figures, step=step, commit=True)

    def close(self, step: int, figures: Figures, status: str) -> None:
        self._run.summary.update({**figures, "status": status})
        self._run.finish(exit_code=0 if status == "done" else 1)


CLIENTS: dict[str, Callable[[RunMetrics, Sent], Client]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}


def _config_of(run: RunMetrics) -> dict[str, Any]:
    # The fingerprint tells files of one name apart.
    return {**public_config(run), "data_fingerprint": run.record.get("data_fingerprint")}


class Feeder:
    """Sends an experiment tracker the steps that it does not have yet, and saves how far it got."""

    def __init__(self, tracker: str, run: RunMetrics) -> None:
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
            self._client.describe(public_lineage(run))
        self.send(run.lines)

    def send(self, lines: list[Line]) -> None:
        """Send the steps that the tracker lacks. Steps that a resumed run repeats are not sent again."""
        unsent = [line for line in lines if line["step"] > self._sent.step and line["step"] != self._last]
        new = [(line["step"], step_figures(line)) for line in unsent]
        for start in range(0, len(new), _STEPS_IN_A_BATCH):
            batch = new[start : start + _STEPS_IN_A_BATCH]
            self._client.log([(step, figures) for step, figures in batch if figures])
            self._sent.step = batch[-1][0]
            self._sent.save(self._folder, self._tracker)

    def finish(self, run: RunMetrics) -> None:
        if "train" in run.record["stages"]:
            self._last = None
        self.send(run.lines)
        final = final_figures(run)
        changed = {name: value for name, value in final.items() if self._sent.final.get(name) != value}
        self._client.close(self._sent.step, changed, run.record["status"])
        self._sent.final, self._sent.ending = final, ending(run, self._tracker)
        self._sent.save(self._folder, self._tracker)


def follow(tracker: str, folder: Path, ended: threading.Event) -> None:
    """Pass each new line of the run's metrics.jsonl on to the tracker, until `ended` is set."""
    # A run that never takes a step leaves nothing behind, in the tracker or in its folder.
    while not (folder / METRICS).stat().st_size:
        if ended.wait(_POLL_SECONDS) and not (folder / METRICS).stat().st_size:
            return
    (folder / tracker).mkdir(exist_ok=True)
    # The process that fed a killed run may still be finishing.
    with FileLock(folder / tracker / "feeding.lock"):
        followed, position = (folder / METRICS).stat(), 0
        feeder, rest = Feeder(tracker, RunMetrics(folder)), b""
        while not ended.wait(_POLL_SECONDS):
            # Not kept open, since Windows could then not replace it. The replacement is read whole at the end.
            with (folder / METRICS).open("rb") as metrics:
                if not os.path.samestat(followed, os.fstat(metrics.fileno())):
                    continue
                metrics.seek(position)
                *lines, rest = (rest + metrics.read()).split(b"\n")
                position = metrics.tell()
            feeder.send(parse_metrics(lines))
        feeder.finish(RunMetrics(folder))


def _await_the_end(ended: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    ended.set()
    # If training was killed, nobody is left to end a client that hangs.
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main(tracker: str, folder: str, problem: str) -> None:
    """Run the subprocess that sends metrics to one tracker until stdin closes. Errors go to the file `problem`."""
    ended = threading.Event()
    threading.Thread(target=_await_the_end, args=[ended], daemon=True).start()
    try:
        follow(tracker, Path(folder), ended)
    except Exception as error:
        # Clients write much else to stderr.
        Path(problem).touch(0o600, exist_ok=False)
        Path(problem).write_bytes(first_line(error)[:300].encode(errors="replace"))
        raise
