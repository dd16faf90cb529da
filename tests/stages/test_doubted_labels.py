import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from ftpipe.cli.main import main
from ftpipe.stages.doubted_labels import excess_losses
from ftpipe.training.checkpoints import read_state
from tests.commands.labelled import Plain
from tests.support import Pipeline, inside, write_rows
from tests.training.test_resume import at_step, crash

TEAMS = {"river": "water", "harbour": "ships", "cloud": "sky"}
TRAINING = "method=full", "train.lr=1e-2", "train.batch_size=6", "train.result=last"
# By their lines, with the labels that they are given.
WRONG = {"data.jsonl, line 7": "sky", "data.jsonl, line 44": "water", "test.jsonl, line 3": "water"}


def tickets(file, numbers):
    words = [[*TEAMS][number % 3] for number in numbers]
    rows = [
        {"prompt": f"=Item {number} is by the {word}", "answer": WRONG.get(f"{file}, line {line}", TEAMS[word])}
        for line, (number, word) in enumerate(zip(numbers, words, strict=True), 1)
    ]
    write_rows(file, rows)
    return rows


@pytest.fixture(scope="module")
def project(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("doubts")
    with inside(folder):
        pipeline = Pipeline(folder, model_folder)
        rows = tickets("data.jsonl", range(90))
        # The first evaluation row was trained on, and so is left out. The last has another spelling.
        held_out = tickets("test.jsonl", [0, *range(91, 102)])
        write_rows("test.jsonl", [*held_out[:-1], {**held_out[-1], "answer": held_out[-1]["answer"].upper()}])
        settings = *TRAINING, "data.path=data.jsonl", "data.eval_path=test.jsonl", "train.epochs=5", "output=run"
        return pipeline, settings, rows, pipeline.run(*settings, "cache=cache", "data_cache=cache", "until=train")


def test_the_wrong_labels_come_first_with_their_places_and_the_right_labels(project):
    *_, run = project
    first = {each["place"]: each for each in run.record["doubted_labels"]["rows"][:3]}
    assert {place: each["label"] for place, each in first.items()} == WRONG
    for place, each in first.items():
        assert each["preferred"] == TEAMS[each["text"].split()[-1]]
        assert each["is_held_out"] == place.startswith("test")
    assert "Item 43 is by the harbour" in (run.path / "report.html").read_text().partition('id="doubted-labels"')[2]
    with (run.path / "doubted_labels.csv").open(encoding="utf-8-sig", newline="") as file:
        assert all(each["text"].startswith("'=Item") for each in csv.DictReader(file))
    assert not any(isinstance(each, list) for each in run.metrics[0].values())


def test_evaluation_rows_are_scored_in_the_learned_spelling(project):
    *_, run = project
    last = json.loads((run.path / "evaluations/held-out.jsonl").read_text().splitlines()[-1])
    assert (last["reference"], last["tuned_is_right"]) == ("sky", True)


def test_inspect_lists_them_and_a_cached_run_asks_no_model(project, capsys, monkeypatch):
    pipeline, settings, _, run = project
    monkeypatch.setattr("ftpipe.stages.doubted_labels.DoubtedLabels._find", crash)
    caches = "cache=cache", "data_cache=cache"
    with inside(pipeline.folder):
        for arguments in ["run"], [f"model.name={pipeline.model}", "data.path=data.jsonl", *caches]:
            assert main(["inspect", *arguments]) == 0
            assert "data.jsonl, line 44: labelled water; it " in capsys.readouterr().out
        again = pipeline.run(*settings, *caches, "until=train")
    assert again.record["doubted_labels"] == run.record["doubted_labels"]


def row_losses(run):
    return list(read_state(run.path / "checkpoint").row_losses)


SHORT = *TRAINING, "train.shuffle=false", "data.eval_rows=0", "until=train", "train.save_every=1"


@pytest.mark.parametrize(
    "where",
    [
        (),
        pytest.param(("device=mlx",), marks=pytest.mark.slow),
        *(
            pytest.param((f"engine={engine}", "engine.processes_per_node=2"), marks=pytest.mark.slow)
            for engine in ("ddp", "fsdp", "zero3")
        ),
    ],
)
def test_the_first_steps_row_losses_are_those_of_plain_transformers(pipeline, where):
    if "device=mlx" in where:
        pytest.importorskip("mlx_lm")
    rows, plain = tickets("data.jsonl", range(30)), Plain(pipeline.model)
    run = pipeline.run(*SHORT, "train.max_steps=1", *where)
    expected = []
    for row in rows[:6]:
        prompt, answer = plain.ids(row["prompt"]), plain.tokenizer.encode(f"{row['answer']}<|im_end|>")
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        expected.append(plain.model(ids, labels=labels).loss.item() * len(answer))
    assert row_losses(run) == pytest.approx(expected, rel=1e-3)
    # After one step the model is no better than guessing.
    assert "doubted_labels" not in run.record and not Path(run.path, "doubted_labels.csv").exists()


def test_row_losses_survive_a_crash(pipeline, monkeypatch):
    tickets("data.jsonl", range(30))
    unbroken = pipeline.run(*SHORT, "cache=other", "output=unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 3, crash)
        pipeline.run(*SHORT)
    resumed = pipeline.run(*SHORT)
    assert resumed.record["resumed_from"] == 2 and len(row_losses(resumed)) == 18
    assert row_losses(resumed) == row_losses(unbroken)


@pytest.mark.parametrize("seed", range(5))
def test_a_row_that_was_learned_late_outranks_those_that_came_early(seed):
    draw = np.random.default_rng(seed)
    read = np.concatenate([draw.permutation(200) for _ in range(6)])
    losses = 30 * np.exp(-np.arange(len(read)) / 40) * draw.uniform(0.5, 1.5, len(read))
    late = read[150]
    losses[np.flatnonzero(read == late)[:3]] += 4
    losses[5] = math.nan
    excess, usual = excess_losses(read, losses, 201)
    assert excess.argmax() == late and np.sort(excess)[-2] < math.log(2) and excess[200] == 0 and usual < 0.01
