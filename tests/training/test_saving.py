"""Checkpoints in parts and in the background, when they are saved, and planning ahead."""

import errno
import hashlib
import threading
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file

import ftpipe
from ftpipe import FtpipeError
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.backends.torch.engines import checkpoint_io
from ftpipe.backends.torch.engines.checkpoint_io import ParameterShard
from ftpipe.hardware.memory import room_in_cgroups
from ftpipe.pipeline import digests
from ftpipe.training import backend, loop
from ftpipe.training.checkpoints import SaveClock, SavedTensors, part_name
from ftpipe.training.settings import TrainSettings

QUICK = "device.fast_paths=false", "until=train", "data.eval_rows=0", "train.max_steps=4"
PLACES = st.lists(st.integers(0, 35), max_size=5)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(PLACES, PLACES, st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]))
def test_any_cut_into_parts_is_read_under_any_other(tmp_path_factory, written, wanted, dtype):
    folder, whole = tmp_path_factory.mktemp("parts"), torch.arange(35).to(dtype).view(5, 7)
    for rank, (start, stop) in enumerate(pairwise([0, *sorted(written), 35])):
        file, own = part_name("w.safetensors", rank), whole.flatten()[start:stop]
        found = checkpoint_io._write(folder, True, {file: {"x": ParameterShard(own, start, whole.shape)}})
        assert found == {file: hashlib.sha256((folder / file).read_bytes()).hexdigest()}
        assert torch.equal(load_file(folder / file)["x"], own)
    saved = SavedTensors(folder / "w.safetensors")
    pieces = [
        checkpoint_io._read(saved, "x", start, stop - start) for start, stop in pairwise([0, *sorted(wanted), 35])
    ]
    assert torch.equal(torch.cat(pieces), whole.flatten())
    assert torch.equal(load(b"".join(saved.as_one_file()))["x"], whole)


@pytest.fixture
def held_writer(monkeypatch):
    """Makes every save but the last wait in the background until it is let go."""
    may_write, write = threading.Event(), checkpoint_io._write

    def waiting(*given):
        assert threading.current_thread() is threading.main_thread() or may_write.wait(60)
        if may_write.error:
            raise may_write.error
        return write(*given)

    may_write.error = None
    monkeypatch.setattr(checkpoint_io, "_BACKGROUND_FROM_BYTES", 0)
    monkeypatch.setattr(checkpoint_io, "_write", waiting)
    return may_write


def run_watched(pipeline, on_step, *settings):
    return ftpipe.run(pipeline.overrides(*QUICK, "train.save_every=2", *settings), on_step=on_step)


def test_training_goes_on_while_a_checkpoint_is_written_and_no_file_is_read_back(pipeline, held_writer, monkeypatch):
    hashed, sha256, seen = [], digests._sha256, {}
    monkeypatch.setattr(digests, "_sha256", lambda path: hashed.append(path) or sha256(path))
    monkeypatch.setattr(digests, "_REMEMBER_FROM_BYTES", 1 << 12)

    def on_step(line):
        seen[line["step"]] = [path.name for path in pipeline.folder.glob(".ftpipe/train/*/step-*")]
        if line["step"] == 4:
            held_writer.set()

    run_watched(pipeline, on_step, "train.schedule=constant", "train.keep_final_checkpoint=false")
    assert seen[4] == []
    assert not [path for path in hashed if path.suffix == ".safetensors" and "train" in path.parts]
    (early,) = pipeline.folder.glob(".ftpipe/train/*/step-00000002")
    short = pipeline.run(*QUICK[:-1], "train.max_steps=2", "train.schedule=constant")
    for file in ("weights.safetensors", "optimizer.safetensors"):
        assert (early / file).read_bytes() == (short.path / "checkpoint" / file).read_bytes()


def test_a_full_disk_in_the_background_stops_the_run_and_leaves_no_half_checkpoint(pipeline, held_writer):
    def on_step(line):
        if line["step"] == 3:
            held_writer.error = OSError(errno.ENOSPC, "No space left on device")
            held_writer.set()

    with pytest.raises(FtpipeError, match=r"(?i)space|full"):
        run_watched(pipeline, on_step)
    assert not list(pipeline.folder.glob(".ftpipe/train/*/*step-*"))


@pytest.mark.parametrize(("minutes", "cost", "interval"), [(5.0, 1, 300), (5.0, 60, 1200), (4.0, 60, 240)])
def test_saving_takes_at_most_5_percent_unless_an_interval_was_asked_for(recorder, minutes, cost, interval):
    now, starts = [0], []
    clock = SaveClock(TrainSettings(save_minutes=minutes), recorder, lambda: now[0])
    while len(starts) < 4:
        now[0] += 1
        if clock.is_due():
            starts.append(now[0])
            clock.restart()
            with clock.waiting():
                now[0] += cost
    assert {after - before for before, after in pairwise(starts)} == {interval}


def test_every_step_but_the_first_is_planned_beside_the_one_before(pipeline, monkeypatch):
    threads, plan_step = [], loop.plan_step

    def noting(*given):
        threads.append(threading.current_thread() is threading.main_thread())
        return plan_step(*given)

    for module in (loop, backend):
        monkeypatch.setattr(module, "plan_step", noting)
    pipeline.run(*QUICK)
    assert threads == [True, False, False, False]


def test_an_interrupt_within_a_step_does_not_wait_for_a_checkpoint(pipeline, held_writer, monkeypatch):
    steps, apply = [], TorchBackend.apply_gradients

    def interrupted_in_the_third(*given):
        steps.append(None)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return apply(*given)

    monkeypatch.setattr(TorchBackend, "apply_gradients", interrupted_in_the_third)
    with pytest.raises(KeyboardInterrupt):
        run_watched(pipeline, None)
    held_writer.set()
    assert not list(pipeline.folder.glob(".ftpipe/train/*/*step-*"))


@pytest.mark.parametrize(
    ("line", "base", "limit", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_jobs_memory_limit_is_found_above_its_own_group(tmp_path, line, base, limit, used):
    job = tmp_path / "sys/fs/cgroup" / base / "job"
    for folder, most in ((job / "step", "max"), (job, "1000")):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(most)
        (folder / "memory.stat").write_text(f"file 500\n{used} 300\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    assert list(room_in_cgroups(tmp_path)) == [700]
