"""Whole runs under Windows' rules for files. Windows itself has not run them."""

import mmap
import os
import signal
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftpipe import FtpipeError, InputError
from ftpipe.cli.main import main
from ftpipe.pipeline import atomic_files
from ftpipe.pipeline.atomic_files import files_under, link_or_clone, remove, replacing, write_text
from ftpipe.pipeline.errors import Interrupted, explain_write_failures
from tests.support import CHATML, chat_rows
from tests.training.test_resume import at_step

if sys.platform != "linux":
    pytest.skip("open files are found through /proc", allow_module_level=True)

from tests.windows_rules import windows_rules


@pytest.fixture
def windows(workspace):
    with windows_rules(workspace):
        yield workspace


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(atomic_files, "_PAUSES", (0,))


def mapped(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_the_rules_refuse_what_windows_refuses(windows):
    file, other = windows / "folder/file", windows / "other"
    file.parent.mkdir()
    for path in (file, other):
        path.write_text("é\n")
    assert file.read_bytes() == b"\xe9\r\n"
    with file.open("rb") as reading, pytest.raises(OSError, match="Bad file descriptor"):
        os.fsync(reading.fileno())
    for hold in (file.open, lambda: mapped(file)):
        for attempt in (file.unlink, lambda: other.replace(file), lambda: file.parent.rename("moved")):
            with hold(), pytest.raises(PermissionError):
                attempt()
    with pytest.raises(FileExistsError):
        other.rename(file)
    with pytest.raises(OSError, match="Invalid argument"):
        (windows / "12:30").mkdir()


def test_a_run_stops_resumes_and_exports_with_the_keys_and_bytes_of_linux(pipeline, monkeypatch):
    data = parquet(pipeline.folder / "rows.parquet", chat_rows(40))
    template = pipeline.folder / "template.jinja"
    template.write_text("{# Привет\n#}" + CHATML, encoding="utf-8")
    settings = f"data.path={data}", f"model.chat_template={template}", "data.system=Привет", "data.eval_rows=4"
    settings += "train.max_steps=4", "train.save_every=1", "train.keep_checkpoints=1", "train.show_answers=0"
    settings += "export.formats=[adapter,merged]", "device.fast_paths=false"
    linux = pipeline.run(*settings, "cache=linux-cache", "output=linux")

    with windows_rules(pipeline.folder):
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            at_step(patch, 2, lambda _: signal.raise_signal(signal.SIGINT))
            pipeline.run(*settings, "output=out")
        run = pipeline.run(*settings, "output=out")
        assert run.record["stages"]["train"]["status"] == "resumed"
        assert [each["check"]["status"] for each in run.record["exports"].values()] == ["passed", "passed"]

        (cached,) = pipeline.folder.glob(".ftpipe/export/*/merged/model.safetensors")
        for damaged in (cached, run.path / "merged/model.safetensors"):
            damaged.write_bytes(b"damaged")
        assert pipeline.run(*settings, "output=out").executed == ["export"]
        assert main(["cache", "gc", "--max-size", "0"]) == 0
        assert not list(pipeline.folder.glob(".ftpipe/*/*/entry.json"))

    assert run.losses == linux.losses
    for stage, record in linux.record["stages"].items():
        assert run.record["stages"][stage]["key"] == record["key"], stage
    for name in ("merged/model.safetensors", "adapter/adapter_model.safetensors", "tokenizer/chat_template.jinja"):
        assert (run.path / name).read_bytes() == (linux.path / name).read_bytes(), name
    for name in ("run.json", "config.yaml", "metrics.jsonl", "checkpoint/metrics.jsonl", "checkpoint/state.json"):
        assert b"\r" not in (run.path / name).read_bytes(), name
    assert not list(pipeline.folder.rglob("*.unfinished"))


def test_a_tracker_leaves_the_metrics_free_to_be_replaced(pipeline, windows, monkeypatch, capsys):
    pytest.importorskip("tensorboard")
    sent = windows / "out/tensorboard"

    def wait_for_the_tracker(_):
        for _ in range(1200):
            if any(sent.glob("events.*")):
                return
            threading.Event().wait(0.1)
        pytest.fail("the tracker did not start")

    at_step(monkeypatch, 2, wait_for_the_tracker)
    assert pipeline.run("trackers=[tensorboard]", "until=train", "output=out").record["status"] == "done"
    assert "The tracker" not in capsys.readouterr().err


def test_bad_rows_are_reported_although_their_copy_is_still_mapped(pipeline, windows, impatient):
    data = parquet(windows / "rows.parquet", [{"first": 1, "second": 2}])
    with pytest.raises(InputError, match=r"data\.columns"):
        pipeline.run(f"data.path={data}")


def test_a_file_that_is_open_for_a_moment_is_waited_for(windows):
    write_text(windows / "run.json", "old")
    closing = threading.Timer(0.1, (windows / "run.json").open().close)
    closing.start()
    write_text(windows / "run.json", "new")
    closing.join()
    assert (windows / "run.json").read_text() == "new"


def test_a_file_that_only_garbage_maps_is_removed(windows, impatient):
    write_text(windows / "folder/weights", "weights")
    cycle = [mapped(windows / "folder/weights")]
    cycle.append(cycle)
    del cycle
    remove(windows / "folder")
    assert not (windows / "folder").exists()


def test_a_file_that_stays_open_is_named_and_kept(windows, impatient):
    target = windows / "model.gguf"
    write_text(target, "old")
    refused = pytest.raises(FtpipeError, match=f"{target}: it is in use .* Close the program")
    with mapped(target), refused, explain_write_failures(windows):
        write_text(target, "new")
    assert [path.read_text() for path in files_under(windows)] == ["old"]


def test_a_read_only_result_can_be_synced_and_later_replaced(windows):
    with replacing(windows / "result") as scratch:
        scratch.write_text("old")
        scratch.chmod(0o444)
    write_text(windows / "result", "new")
    assert (windows / "result").read_text() == "new"


def test_a_file_is_copied_where_it_may_not_be_linked(windows):
    write_text(windows / "model.gguf", "weights")
    link_or_clone(windows / "model.gguf", windows / "link")
    assert (windows / "link").read_text() == "weights" and not (windows / "link").is_symlink()


def test_files_are_listed_in_one_order_on_every_system(tmp_path):
    names = ["B.txt", "a/z.txt", "a.txt", "a1/b.txt"]
    for name in names:
        write_text(tmp_path / name, "")
    assert files_under(tmp_path) == [tmp_path / name for name in names]


def test_a_full_disk_is_known_by_its_windows_number(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FtpipeError, match="The disk is full"):
        patch.setattr(sys, "platform", "win32")
        with explain_write_failures(tmp_path):
            raise Exception("I/O error: There is not enough space on the disk. (os error 112)")
