"""Each tracker's real client: TensorBoard's files, MLflow on a SQLite file, and W&B offline."""

import importlib.util
import json
import os
import socket
import sqlite3
import struct
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing

import pytest

import ftpipe
from ftpipe import InputError
from ftpipe.reports import trackers
from tests.training.test_resume import at_step, crash

TRACKERS = "tensorboard", "mlflow", "wandb"
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, TRACKERS)), reason="the extras tensorboard, mlflow and wandb are missing"
)


@pytest.fixture(autouse=True)
def offline(workspace):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        del os.environ[name]
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update({f"WANDB_{kind}_DIR": str(workspace / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")})


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def in_mlflow(database):
    figures = defaultdict(list)
    with closing(sqlite3.connect(database)) as store:
        for name, step, value in store.execute("select key, step, value from metrics order by step"):
            figures[name].append((step, value))
        runs = store.execute("select name, status from runs").fetchall()
        return figures, runs, dict(store.execute("select key, value from params"))


def wandb_records(folder):
    """A short offline run is one block of a LevelDB log: a 7-byte header, then records with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, place = path.read_bytes(), 7
        assert len(content) < 32768
        while place < len(content):
            length = struct.unpack_from("<H", content, place + 4)[0]
            yield Record.FromString(content[place + 7 : place + 7 + length])
            place += 7 + length


def in_wandb(folder):
    figures, ids = defaultdict(list), set()
    for record in wandb_records(folder):
        ids |= {record.run.run_id} - {""}
        final = [item for item in record.summary.update if item.key.startswith("final/")]
        for item in [*record.history.item, *final]:
            figures[item.key or item.nested_key[0]].append((record.history.step.num, json.loads(item.value_json)))
    return figures, ids


def messages(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.shows("trackers")
@pytest.mark.usefixtures("warm_cache")
def test_a_run_that_crashes_past_its_checkpoint_continues_the_same_tracker_runs(pipeline, monkeypatch, capsys):
    settings = "train.max_steps=6", "train.save_every=2", "train.eval_every=4", "data.eval_rows=4", "output=out"
    settings += (f"trackers=[{','.join(TRACKERS)}]",)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 4, crash)
        pipeline.run(*settings)
    assert in_mlflow("mlflow.db")[1] == [("out", "FAILED")]
    assert [step for step, _ in in_tensorboard(pipeline.folder / "out")["train/loss"]] == [1, 2, 3]

    run = pipeline.run(*settings)
    assert run.record["stages"]["train"]["reason"] == "from step 2"
    assert "tracker" not in messages(capsys).replace(str(pipeline.folder), "")
    (mlflow, mlflow_runs, parameters), (wandb, wandb_ids) = in_mlflow("mlflow.db"), in_wandb(run.path)
    assert mlflow_runs == [("out", "FINISHED")]
    assert parameters["train.max_steps"] == "6"
    assert len(wandb_ids) == 1
    held_out = run.record["eval_loss"]
    for figures in (in_tensorboard(run.path), mlflow, wandb):
        steps, losses = zip(*figures["train/loss"], strict=True)
        assert steps == (1, 2, 3, 4, 5, 6)
        assert losses == pytest.approx(run.losses)
        steps, losses = zip(*figures["eval/loss"], strict=True)
        assert steps == (0, 4, 6)
        assert losses == pytest.approx([held_out["before"], run.metrics[3]["eval_loss"], held_out["after"]])
        assert [value for _, value in figures["final/eval_loss_after"]] == pytest.approx([held_out["after"]])

    monkeypatch.setattr(subprocess, "Popen", crash)
    assert not pipeline.run(*settings).executed
    assert "ZeroDivisionError" not in messages(capsys)


@pytest.mark.usefixtures("warm_cache")
def test_steps_arrive_while_training_goes_on(pipeline, monkeypatch):
    out = pipeline.folder / "out"

    def wait_for(step):
        deadline = time.monotonic() + 120
        while not (out / "tensorboard").is_dir() or len(in_tensorboard(out).get("train/loss", [])) < step:
            assert time.monotonic() < deadline
            time.sleep(0.1)

    at_step(monkeypatch, 2, lambda _: wait_for(1))
    at_step(monkeypatch, 3, lambda _: wait_for(2))
    pipeline.run("trackers=tensorboard", "output=out")
    assert [step for step, _ in in_tensorboard(out)["train/loss"]] == [1, 2, 3]


@pytest.mark.usefixtures("warm_cache")
def test_a_failing_tracker_is_a_warning_and_catches_up_on_the_cached_run(pipeline, capsys):
    run = pipeline.run()
    assert not (run.path / "tensorboard").exists()
    (run.path / "tensorboard").write_text("in the way")
    assert pipeline.run("trackers=tensorboard").record["status"] == "done"
    assert "The tracker tensorboard failed: [Errno 17] File exists" in messages(capsys)
    (run.path / "tensorboard").unlink()
    assert not pipeline.run("trackers=tensorboard").executed
    assert [value for _, value in in_tensorboard(run.path)["train/loss"]] == pytest.approx(run.losses)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_cache")
def test_a_server_that_never_answers_does_not_stop_training(pipeline, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        os.environ.update(MLFLOW_TRACKING_URI=f"http://127.0.0.1:{server.getsockname()[1]}", NO_PROXY="127.0.0.1")
        connections = []
        at_step(monkeypatch, 2, lambda _: connections.append(server.accept()[0]))
        run = pipeline.run("trackers=mlflow")
        with connections[0] as connection, connection.makefile("rb") as request:
            # Reading reaches an end only because the client is gone.
            assert b"mlflow" in request.read()
    assert (run.record["status"], len(run.metrics)) == ("done", 3)
    assert "The tracker mlflow failed: it did not finish" in messages(capsys)


def test_a_missing_package_is_refused_before_any_work(pipeline, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"trackers=wandb needs .* pip install 'ftpipe\[wandb\]'"):
        pipeline.run("trackers=wandb")
    assert not (pipeline.folder / "runs").exists()


def test_a_recipe_cannot_choose_a_tracker(pipeline):
    (pipeline.folder / "mine.yaml").write_text("trackers: [wandb]\n")
    with pytest.raises(InputError, match=r"trackers .* cannot be set by a recipe"):
        ftpipe.run(["+recipe=./mine.yaml", *pipeline.overrides()])
