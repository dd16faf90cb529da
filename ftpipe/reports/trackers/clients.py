"""Each tracker's own client behind one protocol. Only a feeding process imports them."""

import json
import os
import textwrap
import time
from collections.abc import Callable
from typing import Any, Protocol

import yaml

from ftpipe.reports.reading import RunFiles
from ftpipe.reports.trackers.metrics import Figures, Sent

Steps = list[tuple[int, Figures]]
Lineage = list[dict[str, Any]]
_PROJECT = "ftpipe"


class Client(Protocol):
    # The last step that the tracker holds, or -1.
    step: int

    def describe(self, lineage: Lineage) -> None: ...

    def log(self, steps: Steps) -> None: ...

    def close(self, step: int, figures: Figures, status: str) -> None: ...


class TensorBoard:
    def __init__(self, run: RunFiles, sent: Sent) -> None:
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
    def __init__(self, run: RunFiles, sent: Sent) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT)
        if earlier := client.search_runs([experiment], f"tags.ftpipe_id = '{sent.id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
        else:
            self._id = client.create_run(experiment, tags={"ftpipe_id": sent.id}, run_name=run.name).info.run_id
        # MLflow refuses to change a parameter, and runtime settings may differ after a resume.
        if not (earlier and earlier[0].data.params):
            client.log_batch(self._id, params=[Param(key, value) for key, value in _flat_config(run).items()])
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
    def __init__(self, run: RunFiles, sent: Sent) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            id=sent.id,
            name=run.name,
            dir=run.path,
            config=run.config,
            resume="allow",
            # Left on, these would describe the feeding process and not the training.
            settings=wandb.Settings(console="off", x_disable_meta=True, silent=True),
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


CLIENTS: dict[str, Callable[[RunFiles, Sent], Client]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}


def _flat_config(run: RunFiles) -> dict[str, str]:
    flat: dict[str, Any] = {}
    for section, values in run.config.items():
        is_section = isinstance(values, dict) and section != "vars"
        flat |= {f"{section}.{key}": value for key, value in values.items()} if is_section else {section: values}
    return {key: str(value) for key, value in flat.items() if value is not None}
