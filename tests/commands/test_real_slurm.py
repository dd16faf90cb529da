"""Jobs on a real Slurm: a sweep through the launcher, ranks under srun, and a requeued job."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.fork_server import with_checkout
from tests.slurm_cluster import slurm_cluster
from tests.support import Run

pytest.importorskip("submitit", reason="the slurm extra is not installed")
pytestmark = pytest.mark.xdist_group("slurm")
LAUNCHER = "-m", "hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"


@pytest.fixture(scope="module")
def cluster(slurm_programs):
    with slurm_cluster() as variables:
        yield variables


@pytest.fixture(autouse=True)
def on_the_login_node(cluster, pipeline):
    os.environ.update(cluster)


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout.strip()


def runs_in(folder):
    paths = sorted(folder.glob("run-*"))
    return [Run.of({**json.loads((path / "run.json").read_text()), "path": path}) for path in paths]


def test_each_trial_of_a_sweep_is_a_job_and_a_failed_one_reaches_the_summary(pipeline):
    (pipeline.folder / "bad.jsonl").write_text('{"odd": 1}\n')
    process = pipeline.start(*LAUNCHER, *pipeline.overrides("data.path=bad.jsonl,data.jsonl", "until=train"))
    messages = process.communicate(timeout=300)[1]
    assert process.returncode == 2 and "Traceback" not in messages and "sacct knows no jobs" in messages, messages
    assert "error: Trial 1 of 2: data.path=bad.jsonl " in messages and "odd" in messages
    assert f"Trial 2 of 2: data.path=data.jsonl done in {pipeline.folder}/runs/run-" in messages
    assert "1 of 2 trials failed" in messages and len(list(pipeline.folder.glob("runs/jobs/*/*_log.out"))) == 2


def test_sruns_tasks_are_the_ranks_of_a_whole_sweep(pipeline):
    sweep = pipeline.overrides("engine=ddp", "until=train", "train.lr=1e-4,1e-3", "output=sweep")
    command = ["srun", "--ntasks=2", "--label", "--quiet", sys.executable, "-m", "ftpipe", "-m", *sweep]
    done = subprocess.run(command, env=with_checkout(os.environ), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and {line[:2] for line in done.stderr.splitlines()} == {"0:"}, done.stderr
    assert [run.record["training"]["ranks"] for run in runs_in(pipeline.folder / "sweep")] == [2, 2]


def test_a_job_of_two_tasks_that_is_warned_saves_is_requeued_and_ends_as_an_unbroken_run(pipeline):
    settings = ["train.max_steps=80", "data.path=data.jsonl", "data.eval_rows=0", "until=train"]
    process = pipeline.start(
        *LAUNCHER, "hydra.launcher.tasks_per_node=2", *pipeline.overrides(*settings, "engine=fsdp")
    )
    unbroken, deadline = pipeline.run(*settings, "cache=other", "output=unbroken"), time.monotonic() + 300

    def until(is_so):
        while not is_so():
            assert process.poll() is None and time.monotonic() < deadline, process.kill() or process.communicate()
            time.sleep(0.02)

    until(lambda: any(path.read_text().count("\n") >= 3 for path in pipeline.folder.glob("runs/*/metrics.jsonl")))
    job = slurm("squeue", "--noheader", "--format=%i")
    # What Slurm sends before the time limit.
    slurm("scancel", "--signal=USR2", job)
    until(lambda: slurm("squeue", "--noheader", "--format=%T") == "PENDING")
    # Slurm would hold it back for a while.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    messages = process.communicate(timeout=300)[1]
    assert process.returncode == 0, messages

    (resumed,) = runs_in(pipeline.folder / "runs")
    assert resumed.record["stages"]["train"]["status"] == "resumed" and resumed.record["training"]["ranks"] == 2
    assert resumed.losses == pytest.approx(unbroken.losses, abs=1e-4)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert f"done in {resumed.path}" in messages and f"logs are in {pipeline.folder}/runs/jobs" in messages
    log = "".join(path.read_text() for path in pipeline.folder.glob("runs/jobs/**/*_log.*"))
    assert "is saved" in log and "Traceback" not in log
