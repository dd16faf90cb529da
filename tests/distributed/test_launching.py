"""Ranks that ftpipe starts itself: signals, deaths, and several nodes."""

import json
import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from ftpipe.commands.run import on_first_rank
from ftpipe.distributed import external_launch
from ftpipe.distributed.external_launch import external_ranks
from tests.support import Run, write_rows

LONG = ["train.max_steps=150", "train.batch_size=2", "train.save_every=1", "data.eval_rows=0", "until=train"]
DDP = ["engine=ddp", "output=run"]


def steps_done(pipeline):
    path = pipeline.folder / "run" / "metrics.jsonl"
    return len(path.read_text().splitlines()) if path.exists() else 0


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def training(pipeline, *processes):
    """Wait for some more steps, and return every process that these have started."""
    before = steps_done(pipeline)
    wait_until(lambda: steps_done(pipeline) >= before + 3, *processes)
    return [child for process in processes for child in psutil.Process(process.pid).children(recursive=True)]


def last_rank(processes):
    """torchrun starts them in order."""
    return max(processes, key=lambda each: (each.create_time(), each.pid))


def assert_all_end(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, processes)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finished(pipeline):
    return Run.of({**json.loads((pipeline.folder / "run/run.json").read_text()), "path": pipeline.folder / "run"})


@pytest.mark.shows("engine.processes_per_node")
@pytest.mark.slow
def test_a_run_survives_a_dead_rank_ctrl_c_and_its_own_death(pipeline):
    process = pipeline.start(*pipeline.overrides(*LONG, *DDP))
    started = training(pipeline, process)
    assert len(started) == 3
    listening = {each.laddr.ip for child in started for each in child.net_connections() if each.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::1"}
    last_rank(started).kill()
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 1 and "Rank 1 was killed by SIGKILL" in errors and "Traceback" not in errors
    assert_all_end(started)

    process = pipeline.start(*pipeline.overrides(*LONG, *DDP, "engine.processes_per_node=1"), start_new_session=True)
    started = training(pipeline, process)
    assert len(started) == 2
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and f"checkpoint of step {steps_done(pipeline)} is saved" in errors
    assert_all_end(started)

    process = pipeline.start(*pipeline.overrides(*LONG, "engine=fsdp", "output=run"))
    started = training(pipeline, process)
    process.kill()
    process.communicate()
    assert_all_end(started)

    resumed = pipeline.run(*LONG, "output=run")
    assert resumed.record["stages"]["train"]["status"] == "resumed"
    assert resumed.losses == pytest.approx(pipeline.run(*LONG, "cache=other").losses, abs=1e-4)


def test_a_sweep_reports_a_ranks_error_and_goes_on(pipeline):
    sweep = pipeline.overrides("engine=ddp", "until=train", "method.targets=[nowhere],[q_proj]")
    done = pipeline.command("-m", *sweep)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.count("error: method.targets names nowhere") == 1
    assert done.stderr.count("tokenize  ran") == done.stderr.count("train     ran") == 1


def start_nodes(pipeline, *common, second=()):
    nodes = ["engine.nodes=2", f"engine.rendezvous=127.0.0.1:{free_port()}", "engine.processes_per_node=1", *common]
    own = [["engine.node_rank=0"], ["engine.node_rank=1", *second]]
    return [pipeline.start(*pipeline.overrides(*nodes, *each)) for each in own]


def ended(processes):
    errors = [process.communicate(timeout=300)[1] for process in processes]
    return [process.returncode for process in processes], errors


@pytest.mark.shows("engine.nodes", "engine.node_rank", "engine.rendezvous")
@pytest.mark.slow
def test_two_nodes_stop_together_and_resume_with_separate_caches(pipeline):
    settings = [*LONG[1:], "train.max_steps=40"]
    nodes = start_nodes(pipeline, *settings, *DDP)
    started = training(pipeline, *nodes)
    # As a scheduler would: every process of that node at once.
    for process in [nodes[1], *psutil.Process(nodes[1].pid).children(recursive=True)]:
        process.terminate()
    statuses, errors = ended(nodes)
    assert statuses == [130, 130] and all("is saved" in each for each in errors), errors
    assert_all_end(started)

    statuses, errors = ended(start_nodes(pipeline, *settings, "engine=fsdp", "output=run", second=["cache=its-own"]))
    assert statuses == [0, 0] and "resuming from step" in errors[0] and "tokenize" not in errors[1], errors
    assert finished(pipeline).record["training"]["ranks"] == 2
    assert finished(pipeline).losses == pytest.approx(pipeline.run(*settings, "cache=other").losses, abs=1e-4)


@pytest.mark.slow
def test_nodes_agree_on_chosen_settings_although_only_the_first_knows_them(pipeline):
    settings = "train.max_steps=null", "train.lr=null"
    alone = pipeline.run(*settings, "output=run", "until=train")
    shutil.rmtree(".ftpipe")
    statuses, errors = ended(start_nodes(pipeline, *settings, *DDP, "output=run", second=["output=elsewhere"]))
    assert statuses == [0, 0] and "other defaults" not in errors[0], errors
    assert finished(pipeline).record["chosen"] == alone.record["chosen"] != {}


def test_nodes_that_differ_are_refused(pipeline):
    other = write_rows(pipeline.folder / "other.jsonl", [{"question": "Other?", "answer": "Yes."}] * 30)
    statuses, errors = ended(start_nodes(pipeline, *DDP, second=[f"data.path={other}", "train.lr=1e-3"]))
    assert statuses == [2, 2], errors
    assert all("Node 1 and node 0 differ in train.lr, the data" in each for each in errors), errors


def test_the_first_of_slurms_nodes_is_the_meeting_place(monkeypatch):
    step = {"STEP_NUM_TASKS": "16", "STEP_NUM_NODES": "2", "STEP_NODELIST": "gpu[03-06,09],cpu1", "PROCID": "9"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": each for name, each in {**step, "LOCALID": "1"}.items()})
    assert external_ranks() == 16
    assert [os.environ[name] for name in ("MASTER_ADDR", "RANK", "LOCAL_WORLD_SIZE")] == ["gpu03", "9", "8"]


def test_the_first_rank_meets_the_others_before_it_reads_anything(monkeypatch):
    events = []
    monkeypatch.setattr(os, "environ", {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"})
    monkeypatch.setattr(
        external_launch, "_worker", lambda: events.append("met") or SimpleNamespace(dismiss=lambda _: None)
    )
    on_first_rank(lambda: events.append("ran"))
    assert events[:2] == ["met", "ran"]
