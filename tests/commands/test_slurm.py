import os
import pickle
import signal
import sys

import pytest
from hydra.core.config_store import ConfigStore

from ftpipe import FtpipeError
from ftpipe.cli.main import main
from ftpipe.commands.trial import Trial, run_as_job
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep_plan import plan_sweep
from ftpipe.pipeline.errors import Interrupted
from ftpipe.training.signals import StopRequested, deferred_signals

submitit = pytest.importorskip("submitit", reason="the slurm extra is not installed")

TERM, USR2 = signal.SIGTERM, signal.SIGUSR2
LOCAL = ("-m", "hydra/launcher=submitit_local")


@pytest.mark.slow
def test_failures_in_other_processes_reach_the_summary_and_the_exit_status(pipeline, capsys):
    (pipeline.folder / "bad.jsonl").write_text('{"odd": 1}\n')
    assert main([*LOCAL, *pipeline.overrides("data.path=bad.jsonl,data.jsonl", "until=prepare")]) == 2
    lines = capsys.readouterr().err
    assert "error: Trial 1 of 2: data.path=bad.jsonl " in lines and "odd" in lines
    assert f"Trial 2 of 2: data.path=data.jsonl done in {pipeline.folder}/runs/run-" in lines
    assert "1 of 2 trials failed" in lines


def test_a_trial_finds_its_files_from_another_folder(pipeline):
    app, lines = HydraApp(), pipeline.overrides("data.path=data.jsonl", "until=prepare")
    sent = pickle.dumps(Trial(app, plan_sweep(app, lines), pipeline.folder, pipeline.folder))
    os.chdir(pipeline.model)
    result = pickle.loads(sent)(0, lines)
    assert result.status == 0 and result.path.startswith(f"{pipeline.folder}/runs/")


@pytest.fixture
def events(monkeypatch):
    """Makes this process a job, whose requeue handler notes its call."""
    events = []

    def requeue(number, frame):
        events.append("requeued")
        sys.exit(144)

    monkeypatch.setenv("SUBMITIT_EXECUTOR", "local")
    previous = signal.signal(USR2, requeue)
    yield events
    signal.signal(USR2, previous)


def loop(events, during, after=()):
    def run():
        try:
            with deferred_signals() as check:
                for number in during:
                    signal.raise_signal(number)
                check()
        except StopRequested:
            for number in after:
                signal.raise_signal(number)
            events.append("saved")
            raise Interrupted("Stopped.") from None

    return run


@pytest.mark.parametrize(
    ("during", "after"), [([TERM, USR2], []), ([USR2, TERM], []), ([TERM], [USR2]), ([USR2], [TERM]), ([USR2], [])]
)
def test_the_save_comes_before_the_requeue_in_any_order_of_signals(events, during, after):
    with pytest.raises(SystemExit):
        run_as_job(loop(events, during, after))
    assert events == ["saved", "requeued"]


def test_a_warning_outside_the_loop_requeues_at_once(events):
    with pytest.raises(SystemExit):
        run_as_job(lambda: (signal.raise_signal(USR2), events.append("went on")))
    assert events == ["requeued"]


@pytest.mark.parametrize("number", [TERM, signal.SIGINT])
def test_a_cancelled_job_saves_and_is_not_requeued(events, monkeypatch, number):
    monkeypatch.setattr("ftpipe.commands.trial._GRACE_SECONDS", 0)
    with pytest.raises(Interrupted):
        run_as_job(loop(events, [number]))
    assert events == ["saved"]


def test_a_job_out_of_requeues_says_how_to_go_on(events):
    def refuse(number, frame):
        raise submitit.core.utils.UncompletedJobError("Job not requeued because: timed-out too many times.")

    signal.signal(USR2, refuse)
    with pytest.raises(FtpipeError, match=r"too many times.*max_num_timeout"):
        run_as_job(loop(events, [USR2]))


def test_the_ready_config_reaches_sbatch_and_a_refusal_is_explained(pipeline, capsys):
    (pipeline.folder / "bin").mkdir()
    for name in ("sbatch", "srun"):
        program = pipeline.folder / "bin" / name
        program.write_text('#!/bin/sh\ncp "$1" submitted.sh\necho "invalid partition" >&2\nexit 1\n')
        program.chmod(0o755)
    os.environ["PATH"] = f"{pipeline.folder}/bin:{os.environ['PATH']}"
    assert main(["-m", "hydra/launcher=slurm", "hydra.launcher.partition=a", *pipeline.overrides("output=o")]) == 1
    assert "invalid partition" in capsys.readouterr().err
    script = (pipeline.folder / "submitted.sh").read_text()
    for option in ("requeue", "signal=USR2@300", "partition=a", f"output={pipeline.folder}/o/jobs/%j/%j_0_log.out"):
        assert f"#SBATCH --{option}\n" in script


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hydra.launcher.nodes=2", "Add engine=ddp"),
        ("hydra.launcher.timeout_min=5", "no time to train"),
        ("hydra.launcher.partitoin=a", "partitoin"),
        ("seed=1", "login node"),
    ],
)
def test_what_cannot_work_is_refused_before_it_is_queued(pipeline, capsys, line, message):
    os.environ["PATH"] = ""
    assert main(["-m", "hydra/launcher=slurm", *pipeline.overrides(line)]) == 2
    assert message in capsys.readouterr().err
    assert not (pipeline.folder / "runs").exists()


@pytest.mark.parametrize("choice", ["slurm", "submitit_local"])
def test_a_missing_plugin_is_named(pipeline, capsys, monkeypatch, choice):
    HydraApp()
    for name in ("submitit_slurm.yaml", "submitit_local.yaml"):
        monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], name)
    assert main(["-m", f"hydra/launcher={choice}", *pipeline.overrides()]) == 2
    assert "pip install hydra-submitit-launcher" in capsys.readouterr().err
