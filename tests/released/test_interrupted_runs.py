"""A release's interrupted runs go on from their checkpoints, and end as its unbroken runs did."""

import json
from pathlib import Path

import pytest

import ftpipe
from tests.released.project import (
    assert_curves,
    expected_of,
    losses_of,
    on_one_process,
    place_of,
    printed,
    record_of,
    releases_with,
    runs_under,
    unpacked,
)

RELEASES = releases_with("interrupted")
pytestmark = pytest.mark.xdist_group("released")
each_release = pytest.mark.parametrize("release", RELEASES)
each_run = pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, marks=[pytest.mark.slow] if "engine=" in run["command"] else [])
        for release in RELEASES
        for name, run in expected_of(release)["interrupted"].items()
    ],
)


@pytest.fixture
def expected(release, workspace, monkeypatch):
    """What the release's unbroken runs computed. The project with the interrupted ones is the current folder."""
    with unpacked(release, "interrupted") as expected:
        monkeypatch.chdir(place_of(release))
        yield expected


def assert_resumes(frozen, overrides):
    folder, unbroken = Path(frozen["path"]), frozen["curves"]
    before, taken, steps = record_of(folder), losses_of(folder), []
    record = ftpipe.run(overrides, on_step=lambda line: steps.append(line["step"]))
    assert (before["status"], record["status"]) == ("interrupted", "done")
    assert (Path(record["path"]), record["train_key"]) == (folder.absolute(), before["train_key"])
    assert record["stages"]["train"]["reason"] == f"from step {len(taken)}"
    assert steps == list(range(len(taken) + 1, before["planned_steps"] + 1))
    assert losses_of(folder)[: len(taken)] == taken
    # Of a long run, only the end was recorded.
    assert_curves(folder, unbroken, last=len(unbroken["loss"]))
    assert record["exports"]["adapter"]["check"]["status"] == "passed"


@pytest.mark.slow_variants
@each_run
def test_its_command_resumes_to_the_unbroken_runs_curves(expected, name):
    frozen = expected["interrupted"][name]
    assert_resumes(frozen, frozen["command"].split())


@each_release
def test_a_sharded_checkpoint_resumes_in_one_process(expected):
    frozen = expected["interrupted"]["sharded"]
    (checkpoint,) = Path(".ftpipe/train").glob(f"{record_of(frozen['path'])['train_key']}*/step-*")
    parts = sorted(path.name for path in checkpoint.glob("weights*"))
    assert parts == ["weights-00000.safetensors", "weights-00001.safetensors"]
    assert_resumes(frozen, on_one_process(frozen["command"]))


@each_release
def test_without_its_cache_its_command_starts_the_same_run_again(expected):
    frozen = expected["interrupted"]["sft"]
    before = record_of(frozen["path"])
    record = ftpipe.run([*frozen["command"].split(), "cache=empty", "until=train"])
    assert (record["train_key"], record["tokens_fingerprint"]) == (before["train_key"], before["tokens_fingerprint"])
    assert_curves(frozen["path"], frozen["curves"])


@each_release
def test_its_sweep_goes_on_with_the_winner_alone(expected):
    sweep, steps = expected["sweep"], []
    winner = Path("sweep", sweep["best"])
    taken = len(losses_of(winner))
    ftpipe.sweep(sweep["command"].split(), on_step=lambda line: steps.append(line["step"]))
    assert steps and steps == list(range(taken + 1, record_of(winner)["planned_steps"] + 1))
    assert Path("sweep/best").resolve() == winner.absolute() and runs_under("sweep") == sorted(sweep["trials"])
    for path, trial in sweep["trials"].items():
        assert record_of(path)["status"] == trial["status"]
        assert_curves(path, trial["curves"])


@each_release
def test_its_runs_are_listed_as_interrupted(expected):
    listed = json.loads(printed("runs", "--json"))
    interrupted = {Path(each["path"]).name for each in listed if each["status"] == "interrupted"}
    assert interrupted == {Path(each["path"]).name for each in expected["interrupted"].values()}
