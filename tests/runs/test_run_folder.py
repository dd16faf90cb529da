import json
import re

import pytest
import yaml

from ftpipe import InputError
from ftpipe.pipeline.digests import Digests
from ftpipe.runs.folder_writer import RunWriter
from tests.support import chat_rows, write_rows


@pytest.fixture
def claim(tmp_path, recorder):
    def claimed(key):
        folder = RunWriter(tmp_path / "run", Digests(tmp_path / "memos"), recorder)
        folder.claim(key, {"data": {"system": "año"}})
        return folder

    return claimed


def test_the_same_run_may_return_and_another_may_not(claim):
    folder = claim("a")
    folder.append_metrics({"step": 1})
    folder.update(status="failed", error="no room")
    assert yaml.safe_load((folder.path / "config.yaml").read_bytes()) == {"data": {"system": "año"}}
    with pytest.raises(InputError, match="holds another training run"):
        claim("b")
    assert json.loads((folder.path / "run.json").read_text())["status"] == "failed"
    record = claim("a").record
    assert list(record.pop("written")) == ["config.yaml"]
    assert record == {"format": 1, "status": "running", "train_key": "a", "stages": {}}


def test_a_run_that_never_took_a_step_gives_way(claim):
    claim("a").write_metrics([])
    assert claim("b").record["train_key"] == "b"


@pytest.mark.parametrize("name", ["run", "run/notes.txt", "run/config.yaml", "run/run.json"])
def test_the_users_files_are_never_overwritten(claim, tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"mine": 1}')
    with pytest.raises(InputError, match="files that ftpipe did not write"):
        claim("a")
    assert path.read_text() == '{"mine": 1}'


def test_a_newer_format_is_refused(claim):
    claim("a").update(format=2)
    with pytest.raises(InputError, match="newer ftpipe"):
        claim("a")


def test_results_are_independent_copies_and_are_repaired(claim, tmp_path):
    source = tmp_path / "entry"
    source.mkdir()
    (source / "weights.bin").write_text("trained")
    folder = claim("a")
    folder.publish(source, "adapter")
    with (folder.path / "adapter/weights.bin").open("r+") as file:
        file.write("edited!")
    (folder.path / "adapter/README.md").write_text("mine")
    assert (source / "weights.bin").read_text() == "trained"
    folder.publish(source, "adapter")
    found = {path.name: path.read_text() for path in (folder.path / "adapter").iterdir()}
    assert found == {"README.md": "mine", "weights.bin": "trained", "weights.bin.old": "edited!"}


def test_the_refusal_of_an_occupied_folder_names_what_differs(pipeline):
    pipeline.base = [line for line in pipeline.base if "train.lr" not in line] + ["output=out", "until=train"]
    pipeline.run()
    for typed, named in {
        "method.rank=4": "(method.rank is 16 there and 4 here",
        "train.max_steps=2": "(train.max_steps is 3 there and 2 here)",
        f"data.system={'Be brief. ' * 9}.": "(data.system changed)",
        f"data.path={write_rows('other.jsonl', chat_rows(9))}": "(the data changed",
    }.items():
        with pytest.raises(InputError, match=re.escape(f"holds another training run {named}")):
            pipeline.run(typed)
