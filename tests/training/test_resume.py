import json
import os
import resource
import signal
import time

import pytest

from ftpipe import FtpipeError
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.pipeline.errors import Interrupted
from tests.support import Pipeline, chat_rows, write_rows

# Several epochs, dropout and a schedule, so that every part of the state matters.
LONG = "train.max_steps=12", "train.batch_size=9", "train.lr=1e-2", "method.dropout=0.2", "device.max_tokens=100"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("unbroken")
    return Pipeline(folder, model_folder).run(*LONG, f"cache={folder}/cache", f"output={folder}/run")


def adapter_bytes(folder):
    return (folder / "adapter" / "adapter_model.safetensors").read_bytes()


def checkpoints(pipeline):
    return sorted(pipeline.folder.glob(".ftpipe/train/*/step-*"))


def steps_of(paths):
    return [int(path.name.removeprefix("step-")) for path in paths]


def at_step(monkeypatch, step, action):
    """Do something once, just before a step's update."""
    apply, calls = TorchBackend.apply_gradients, []

    def counted(self, lr):
        calls.append(lr)
        if len(calls) == step:
            action(self)
        return apply(self, lr)

    monkeypatch.setattr(TorchBackend, "apply_gradients", counted)


def crash(_):
    raise ZeroDivisionError


def wait_for_step(process, metrics, step):
    while not metrics.exists() or metrics.read_text().count("\n") < step:
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_cache")
def test_sigkill_and_sigterm_in_later_epochs_end_in_the_same_adapter(pipeline):
    settings = (*LONG, "train.max_steps=60", "train.save_every=1")[1:]
    unbroken = pipeline.run(*settings, "cache=other", "output=unbroken")
    arguments, out = pipeline.overrides(*settings, "output=out"), pipeline.folder / "out"
    for step, number in ((7, signal.SIGKILL), (20, signal.SIGTERM)):
        process = pipeline.start(*arguments)
        wait_for_step(process, out / "metrics.jsonl", step)
        process.send_signal(number)
        messages = process.communicate()[1]
    assert process.returncode == 130
    assert "resuming from step" in messages
    assert "Traceback" not in messages
    assert json.loads((out / "run.json").read_text())["status"] == "interrupted"
    resumed = pipeline.run(*settings, "output=out")
    assert resumed.record["stages"]["train"]["status"] == "resumed"
    assert [line["step"] for line in resumed.metrics] == list(range(1, 61))
    assert resumed.losses == unbroken.losses
    assert adapter_bytes(out) == adapter_bytes(unbroken.path)


@pytest.mark.slow_variants
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.usefixtures("warm_cache")
def test_a_signal_saves_the_step_that_it_came_in(pipeline, unbroken, monkeypatch, number):
    # A test run under nohup inherits an ignored SIGHUP.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    handler = signal.getsignal(number)
    at_step(monkeypatch, 6, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(Interrupted, match="checkpoint of step 6 is saved"):
        pipeline.run(*LONG)
    assert signal.getsignal(number) == handler
    resumed = pipeline.run(*LONG)
    assert resumed.record["stages"]["train"]["reason"] == "from step 6"
    assert adapter_bytes(resumed.path) == adapter_bytes(unbroken.path)


@pytest.mark.slow_variants
@pytest.mark.parametrize("file", ["weights.safetensors", "optimizer.safetensors", "state.json", "metrics.jsonl"])
@pytest.mark.usefixtures("warm_cache")
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pipeline, unbroken, monkeypatch, capsys, file):
    at_step(monkeypatch, 10, crash)
    with pytest.raises(ZeroDivisionError):
        pipeline.run(*LONG, "train.save_every=3")
    damaged = checkpoints(pipeline)[-1] / file
    content = bytearray(damaged.read_bytes())
    content[-20] ^= 1
    damaged.write_bytes(content)
    resumed = pipeline.run(*LONG)
    assert "step-00000009 is damaged" in capsys.readouterr().err
    assert resumed.record["stages"]["train"]["reason"] == "from step 6"
    assert adapter_bytes(resumed.path) == adapter_bytes(unbroken.path)


def test_a_full_fine_tune_resumes_under_other_memory_settings(pipeline, monkeypatch):
    settings = "method=full", "train.max_steps=8", "train.lr=1e-3"
    unbroken = pipeline.run(*settings, "cache=other", "output=unbroken")
    at_step(monkeypatch, 5, crash)
    with pytest.raises(ZeroDivisionError):
        pipeline.run(*settings, "train.save_every=2")
    resumed = pipeline.run(*settings, "device.fast_paths=false", "device.max_tokens=50")
    assert resumed.record["stages"]["train"]["reason"] == "from step 4"
    assert resumed.losses == pytest.approx(unbroken.losses, rel=1e-5)


@pytest.mark.shows("train.save_every", "train.save_minutes", "train.keep_checkpoints", "train.keep_final_checkpoint")
@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("keep_final_checkpoint=false", [7]),
        ("save_every=2", [6, 7]),
        ("save_every=2 keep_checkpoints=3", [4, 6, 7]),
        ("save_every=epoch keep_checkpoints=9", [3, 5, 7]),
        ("save_minutes=1e-9 keep_checkpoints=4", [4, 5, 6, 7]),
    ],
)
@pytest.mark.usefixtures("warm_cache")
def test_checkpoints_are_saved_by_steps_and_time_and_pruned(pipeline, settings, kept):
    write_rows(pipeline.data, chat_rows(10))
    run = pipeline.run("train.max_steps=7", *(f"train.{each}" for each in settings.split()))
    assert steps_of(checkpoints(pipeline)) == kept
    assert (run.path / "checkpoint" / "optimizer.safetensors").exists() == ("keep_final" not in settings)


@pytest.mark.usefixtures("warm_cache")
def test_a_loss_that_is_not_finite_stops_and_spares_the_last_checkpoint(pipeline, unbroken, monkeypatch):
    at_step(monkeypatch, 5, lambda backend: next(iter(backend.parameters.values())).grad.fill_(float("nan")))
    with pytest.raises(FtpipeError, match=r"step 5.*not finite.*checkpoint of step 4 is saved.*Lower train.lr"):
        pipeline.run(*LONG, "train.save_every=1")
    assert adapter_bytes(pipeline.run(*LONG).path) == adapter_bytes(unbroken.path)
    with pytest.raises(FtpipeError, match="not finite"):
        pipeline.run("method=full", "train.lr=1e30")


@pytest.mark.usefixtures("warm_cache")
def test_a_full_disk_stops_and_spares_the_last_checkpoint(pipeline, unbroken, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # From here on, the kernel refuses any write that takes a file past 30 kB.
    at_step(monkeypatch, 5, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1])))
    try:
        with pytest.raises(FtpipeError, match="The disk is full"):
            pipeline.run(*LONG, "train.save_every=2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_of(checkpoints(pipeline)) == [2, 4]
    assert not list(pipeline.folder.rglob("*.unfinished"))
    assert adapter_bytes(pipeline.run(*LONG).path) == adapter_bytes(unbroken.path)
