import json
import subprocess
import sys
import time

import pytest

from ftpipe import InputError
from ftpipe.pipeline.cache_store import Store, Task
from tests.support import ROOT

TASK = Task("train", 1, {"train.lr": 0.1}, {"the data": "abc"})

# Builds TASK in another process, and stays in the build until a line arrives.
BUILDER = f"""
import pathlib, sys
from ftpipe.pipeline.cache_store import Store, Task
from tests.support import Recorder

def build(work):
    (work.folder / "half").write_text("done")
    print("building", flush=True)
    sys.stdin.readline()
    return {{"by": "the other process"}}

Store(pathlib.Path(sys.argv[1]), Recorder()).get_or_build({TASK!r}, build, resumable=True)
"""


@pytest.fixture
def store(tmp_path, recorder):
    return Store(tmp_path / "cache", recorder)


@pytest.fixture
def builder(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUILDER, store.root], cwd=ROOT, text=True, **pipes) as process:
        assert process.stdout.readline() == "building\n"
        yield process


def build(work):
    (work.folder / "weights").write_bytes(b"12345")
    return {"lengths": {2: (1, 2), 10: (3, 4)}}


def never(work):
    raise AssertionError("built again")


def test_work_is_done_once_and_reads_the_same_either_way(store):
    first, second = store.get_or_build(TASK, build), store.get_or_build(TASK, never)
    assert (first.status, first.reason, second.status) == ("ran", "not in the cache", "cached")
    assert first.result == second.result == {"lengths": {"2": [1, 2], "10": [3, 4]}}
    assert (second.folder / "weights").read_bytes() == b"12345"


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (Task("train", 1, {"train.lr": 0.2}, TASK.inputs), "train.lr changed"),
        (Task("train", 1, TASK.spec, {"the data": "abd"}), "the data changed"),
        (Task("train", 2, TASK.spec, TASK.inputs), "ftpipe's version changed"),
        (Task("train", 2, TASK.spec, {"the weights": "keyed another way"}), "ftpipe's version changed"),
        (Task("train", 1, {"train.lr": 5, "a": 1, "b": 1}, {"the data": "other"}), "not in the cache"),
    ],
)
def test_a_rerun_names_what_differs_from_the_nearest_entry(store, task, reason):
    store.get_or_build(TASK, build)
    store.get_or_build(Task("train", 1, {"train.lr": 9, "seed": 1}, {"the data": "x"}), build)
    assert store.get_or_build(task, build).reason == reason


def test_a_key_ignores_the_order_of_settings():
    assert Task("a", 1, {"x": 1, "y": 2}, {}).key == Task("a", 1, {"y": 2, "x": 1}, {}).key


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("weights", None),
        ("weights", b"54321"),
        ("entry.json", None),
        ("entry.json", b'{"finished": "x", "task": 1}'),
        ("entry.json", b"\0\0"),
    ],
)
def test_a_damaged_entry_is_a_miss_with_a_warning(store, recorder, name, content):
    path = store.get_or_build(TASK, build).folder / name
    path.unlink()
    if content:
        path.write_bytes(content)
    assert store.get_or_build(Task("train", 2, {}, {}), build).status == "ran"
    rebuilt = store.get_or_build(TASK, build)
    assert (rebuilt.status, (rebuilt.folder / "weights").read_bytes()) == ("ran", b"12345")
    assert len(recorder.warnings) == 1 and name in recorder.warnings[0]
    assert store.get_or_build(TASK, never).status == "cached"


@pytest.mark.parametrize("resumable", [False, True])
def test_a_failed_build_publishes_nothing(store, resumable):
    def fail(work):
        build(work)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.get_or_build(TASK, fail, resumable=resumable)
    entry = store.get_or_build(TASK, lambda work: {"kept": (work.folder / "weights").exists()}, resumable=resumable)
    assert entry.result == {"kept": resumable}


def test_of_two_processes_one_builds_and_the_other_waits(store, builder, recorder):
    def release_the_builder(text):
        recorder.lines.append(text)
        time.sleep(0.2)
        builder.stdin.close()

    recorder.info = release_the_builder
    entry = store.get_or_build(TASK, never)
    assert (entry.status, entry.result) == ("cached", {"by": "the other process"})
    assert recorder.lines == ["Another process is working on the same train step; waiting for it."]


def test_a_killed_builder_frees_the_lock_and_leaves_its_work(store, builder):
    def go_on(work):
        work.resumed = "from the half"
        return {"found": (work.folder / "half").read_text()}

    builder.kill()
    builder.wait()
    entry = store.get_or_build(TASK, go_on, resumable=True)
    assert (entry.status, entry.reason, entry.result) == ("resumed", "from the half", {"found": "done"})


def test_an_answer_is_remembered_while_it_is_intact_and_valid(store):
    answers = iter(range(3))

    def ask(valid=True):
        return store.memoize("which?", lambda: {"number": next(answers)}, lambda answer: valid)["number"]

    assert [ask(), ask(), ask(valid=False)] == [0, 0, 1]
    (memo,) = (store.root / "answers").iterdir()
    memo.write_text(memo.read_text().replace('"number": 1', '"number": 7'))
    assert ask() == 2


def test_a_cache_of_another_format_or_a_file_is_refused(store, recorder):
    (store.root / "store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        Store(store.root, recorder)
    with pytest.raises(InputError, match="is a file"):
        Store(store.root / "store.json", recorder)
