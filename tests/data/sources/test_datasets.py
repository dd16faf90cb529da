"""Datasets with subsets, splits and revisions: in a local folder, and on a mock Hub."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.reading import IN_FILE_ORDER, bounded, contents, dicts, pairs, read, refusal, texts
from tests.support import ROOT, chat_rows, write_rows

ROWS = chat_rows(60)
CARD = """---
configs:
- config_name: first
  data_files: [{split: train, path: "first/train-*"}, {split: test, path: first/test.jsonl}]
- config_name: second
  data_files: [{split: train, path: second/rows.jsonl}]
---
"""
READ = """
import json, sys
from ftpipe import InputError
from tests.data.reading import bounded, texts
try:
    found = texts(bounded(*sys.argv[1:]).train, 256)
except InputError as error:
    found = str(error)
print(json.dumps(found))
"""


@pytest.fixture
def dataset(workspace):
    write_rows("set/first/train-0.jsonl", ROWS[:10])
    write_rows("set/first/train-1.jsonl", ROWS[10:20])
    write_rows("set/first/test.jsonl", ROWS[20:25])
    write_rows("set/second/rows.jsonl", ROWS[30:])
    Path("set/README.md").write_text(CARD)
    return workspace / "set"


@pytest.mark.shows("data.subset")
def test_subsets(dataset):
    assert read("set", "data.subset=first") == pairs(ROWS[:20])
    assert read("set", "data.subset=second") == pairs(ROWS[30:])
    assert "data.subset" in refusal("set") and "second" in refusal("set", "data.subset=third")


@pytest.mark.shows("data.split")
@pytest.mark.parametrize(
    ("split", "rows"),
    [("test", ROWS[20:25]), ("train[8:12]", ROWS[8:12]), ("train[:25%]", ROWS[:5]), ("train[-3:]", ROWS[17:20])],
)
def test_splits_and_ranges(dataset, split, rows):
    assert read("set", "data.subset=first", f"data.split={split}") == pairs(rows)


def test_bad_splits(dataset):
    assert "Its splits are: train, test" in refusal("set", "data.subset=first", "data.split=dev")
    assert "no rows in the range" in refusal("set", "data.subset=first", "data.split=train[50:]")
    assert "Cannot read the split" in refusal("set", "data.subset=first", "data.split=train[1")


@pytest.mark.shows("data.eval_split")
def test_evaluating_on_another_split(dataset):
    found = bounded("data.path=set", "data.subset=first", "data.eval_split=test")
    assert sorted(texts(found.train)) == sorted(pairs(ROWS[:20])) and texts(found.evaluation) == pairs(ROWS[20:25])


def test_a_folders_test_rows_are_not_trained_on_and_edits_are_seen(workspace):
    write_rows("set/train.jsonl", ROWS[:3])
    write_rows("set/test.jsonl", ROWS[3:5])
    assert read("set") == pairs(ROWS[:3])
    write_rows("set/train.jsonl", ROWS[5:8])
    write_rows("set/train_2.jsonl", ROWS[8:9])
    assert read("set") == pairs(ROWS[5:9])


def test_datasets_saved_to_disk(workspace):
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_list(ROWS[:4]), test=Dataset.from_list(ROWS[4:6])).save_to_disk("saved")
    assert read("saved") == pairs(ROWS[:4])
    assert read("saved", "data.split=test") == read("saved/test") == pairs(ROWS[4:6])


def test_tool_arguments_in_a_dataset_keep_their_own_keys_and_types(workspace):
    arguments = [{"city": "Oslo", "unit": None}, {"city": 7}, {}, {"when": "2024-01-01T00:00:00"}]
    calls = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": a}}]} for a in arguments]
    write_rows("set/train.jsonl", [{"messages": [{"role": "user", "content": "Go"}, call]} for call in calls])
    write_rows("set/test.jsonl", ROWS[:1])
    found = contents(bounded("data.path=set", *IN_FILE_ORDER).train)
    assert [dicts(row)[1]["tool_calls"][0]["function"]["arguments"] for row in found] == arguments


@pytest.fixture
def from_hub(hub, workspace):
    def found(*overrides):
        command = [sys.executable, "-c", READ, *IN_FILE_ORDER, *overrides]
        rows = json.loads(subprocess.check_output(command, env={**hub.environment, "PYTHONPATH": str(ROOT)}))
        return rows if isinstance(rows, str) else [tuple(row) for row in rows]

    return found


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


@pytest.mark.slow
@pytest.mark.shows("data.revision")
def test_a_hub_dataset_by_subset_revision_and_range(hub, from_hub, dataset):
    files = {str(path.relative_to(dataset)): path.read_bytes() for path in dataset.rglob("*.*")}
    hub.push("dataset", "org/set", files, ref="v1")
    hub.push("dataset", "org/set", {"data/train-00000-of-00001.parquet": parquet(ROWS[40:])})
    pinned = ("data.path=org/set", "data.revision=v1", "data.subset=first", "data.split=train[8:12]")
    assert from_hub(*pinned) == pairs(ROWS[8:12])
    assert "first/test.jsonl" not in hub.downloads
    assert from_hub("data.path=org/set") == pairs(ROWS[40:])
    assert "not on the Hub" in from_hub("data.path=org/absent")
    assert "has no such revision" in from_hub("data.path=org/set", "data.revision=v9")
    hub.stop()
    assert from_hub(*pinned) == pairs(ROWS[8:12])


def test_a_gated_dataset_says_how_to_get_access(hub, from_hub):
    hub.push("dataset", "org/set", {"README.md": b"---\nlicense: mit\n---\n", "train.parquet": parquet(ROWS)})
    hub.gated.add("org/set")
    assert "is gated or closed to you" in from_hub("data.path=org/set")


def test_a_hub_stream_is_pinned_reads_only_what_it_needs_and_is_stored(hub, from_hub):
    rows = chat_rows(3000)
    parts = {f"data/train-{part}.parquet": parquet(rows[part * 1000 :][:1000]) for part in range(3)}
    hub.push("dataset", "org/big", parts)
    stream = ("data.path=org/big", "data.streaming=true", "train.max_steps=2")
    assert from_hub(*stream) == pairs(rows[:256])
    assert set(hub.downloads) == {"data/train-0.parquet"}
    hub.push("dataset", "org/big", {"data/train-0.parquet": parquet(rows[::-1])})
    assert from_hub(*stream, "data.split=train[5:]") == pairs(rows[5:261])
    hub.stop()
    assert from_hub(*stream) == pairs(rows[:256])


@pytest.mark.slow
def test_a_hub_datasets_card_is_followed_and_its_test_files_are_kept_apart(hub, from_hub):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: '*.csv'\n  column_names: [question, answer]\n---\n"
    hub.push("dataset", "org/set", {"README.md": card, "Train.csv": b"q,a\n", "Test.csv": b"r,b\n"})
    assert from_hub("data.path=org/set") == [("q", "a")]
    assert from_hub("data.path=org/set", "data.split=test") == [("r", "b")]


@pytest.mark.slow
@pytest.mark.parametrize("limited", ["README.md", "train.parquet"])
def test_a_hub_that_has_had_too_many_requests_says_to_wait_or_log_in(hub, from_hub, limited):
    hub.push("dataset", "org/set", {"README.md": b"---\nlicense: mit\n---\n", "train.parquet": parquet(ROWS)})
    hub.limited = limited
    message = from_hub("data.path=org/set")
    assert "Wait a few minutes" in message and "hf auth login" in message and "data file" not in message
