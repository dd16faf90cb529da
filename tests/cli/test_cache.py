import json
import os
import time
from pathlib import Path

import pytest

from ftpipe.cli.main import main
from tests.training.test_resume import at_step, crash

QUICK = "device.fast_paths=false"


@pytest.fixture
def entries(capsys):
    def listed():
        capsys.readouterr()
        assert main(["cache", "ls", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return listed


def kinds(entries):
    return sorted(entry["kind"] for entry in entries)


def test_it_frees_by_age_and_by_size_and_no_result_is_lost(pipeline, entries, capsys):
    old = pipeline.run(QUICK)
    for path in Path(".ftpipe").rglob("*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    Path(".ftpipe/notes").mkdir()
    Path(".ftpipe/notes/mine.txt").write_text("mine")
    new = pipeline.run(QUICK, "train.lr=1e-3")
    before = entries()
    (training, _) = (entry for entry in before if entry["kind"] == "train")
    assert training["bytes"] == sum(path.stat().st_size for path in Path(training["path"]).rglob("*") if path.is_file())
    assert main(["cache", "ls"]) == 0 and "train (2)" in capsys.readouterr().out
    assert main(["cache"]) == 0 and "train (2)" in capsys.readouterr().out

    assert main(["cache", "gc", "--older-than=30d", "--dry-run"]) == 0 and entries() == before
    assert main(["cache", "gc", "--older-than=30d"]) == 0
    gone = [entry for entry in before if entry not in entries()]
    assert kinds(gone) == ["evaluate", "export", "snapshot", "train"] and old.record["train_key"] in str(gone)
    assert not pipeline.run(QUICK, "train.lr=1e-3").executed

    limit = sum(entry["bytes"] for entry in entries()) // 2
    assert main(["cache", "gc", f"--max-size={limit}B"]) == 0 and sum(each["bytes"] for each in entries()) <= limit
    assert main(["cache", "gc", "--max-size=0"]) == 0 and entries() == []
    again = pipeline.run(QUICK, "train.lr=1e-3")
    assert again.record["stages"]["train"]["reason"] == "from step 3" and again.losses == new.losses
    assert "damaged" not in capsys.readouterr().err and Path(".ftpipe/notes/mine.txt").exists()


def test_a_running_stage_is_never_touched_and_unfinished_training_only_on_request(
    pipeline, entries, monkeypatch, capsys
):
    def collect_then_crash(backend):
        before = kinds(entries())
        done = pipeline.command("cache", "gc", "--max-size=0", "--unfinished")
        assert "Running commands use" in done.stderr and kinds(entries()) == before
        crash(backend)

    with monkeypatch.context() as patch:
        at_step(patch, 3, collect_then_crash)
        assert main(["-m", *pipeline.overrides(QUICK, "train.save_every=1")]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert main(["cache", "gc", "--max-size=0"]) == 0 and "add --unfinished" in capsys.readouterr().err
    assert [(entry["kind"], entry["is_unfinished_training"]) for entry in entries()] == [("train", True)]
    assert main(["cache", "gc", "--max-size=0", "--unfinished"]) == 0 and entries() == []


def test_only_a_cache_is_cleaned_and_only_with_a_limit(pipeline, capsys):
    pipeline.run("until=prepare", "cache=elsewhere")
    for typed, message in {
        "gc cache=elsewhere": "Say how much",
        "gc cache=runs --max-size=0": "is not a cache",
        "gc cache=elsewhere --older-than=30": "is not an age",
        "gc cache=elsewhere --max-size=20": "is not a size",
    }.items():
        assert main(["cache", *typed.split()]) == 2 and message in capsys.readouterr().err
