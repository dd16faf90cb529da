"""Recipes that depend on recipes, run whole."""

import json
import re
from pathlib import Path

import pytest
import yaml

import ftpipe
from ftpipe.cli.main import main
from tests.support import Run, chat_rows, pair_rows, write_rows

HERE = ["device=cpu", "device.precision=fp32", "device.threads=1", "device.fast_paths=false"]
SHORT = {"max_steps": 2, "batch_size": 4, "lr": 1e-2}


@pytest.fixture
def chain(pipeline, capsys):
    """Pretraining, SFT and DPO. Returns the exit status, how each run's train stage went, and all that was said."""
    write_rows("text.jsonl", [{"text": row["answer"]} for row in chat_rows(30)])
    write_rows("pairs.jsonl", pair_rows(30))
    for name, own in {
        "pre": {"model": {"name": str(pipeline.model)}, "data": {"path": "text.jsonl"}, "method": "full"},
        "sft": {"model": {"recipe": "pre.yaml"}, "data": {"path": "data.jsonl", "system": "Be brief."}},
        "dpo": {"model": {"recipe": "sft.yaml"}, "data": {"path": "pairs.jsonl"}, "objective": "dpo"},
    }.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump({**own, "train": SHORT}))

    def run(*more):
        capsys.readouterr()
        status = main(["+recipe=dpo.yaml", *HERE, *more])
        said = capsys.readouterr().err
        return status, re.findall(r"^train +(\w+)", said, re.M), said

    return run


def planned(capsys, *more):
    assert main(["plan", "--json", "+recipe=dpo.yaml", *HERE, *more]) == 0
    plan = json.loads(capsys.readouterr().out)
    return {each["name"]: each["stages"]["train"]["status"] for each in (*plan["earlier"], plan)}


@pytest.mark.slow
@pytest.mark.shows("model.recipe")
def test_one_command_runs_the_chain_as_three_would_and_a_change_reruns_what_follows_it(chain, capsys):
    assert planned(capsys) == dict.fromkeys(["pre", "sft", "dpo"], "will run") and not Path("runs").exists()
    assert chain("output=runs/last")[:2] == (0, ["ran"] * 3)
    assert planned(capsys, "output=runs/last") == {"pre": "cached", "sft": "cached", "dpo": "cached"}
    assert chain("output=runs/last")[1] == ["cached"] * 3
    assert planned(capsys, "model.recipe.seed=1") == {"pre": "cached", "sft": "will run", "dpo": "will run"}
    assert chain("model.recipe.seed=1", "until=train")[1] == ["cached", "ran", "ran"]
    assert chain("train.lr=1e-3", "until=train")[1] == ["cached", "cached", "ran"]

    by_hand = [*HERE, "cache=other", "until=train"]
    ftpipe.run(["+recipe=pre.yaml", *by_hand, "output=a"])
    ftpipe.run(["+recipe=sft.yaml", *by_hand, "model.name=a", "output=b"])
    last = Run.of(ftpipe.run(["+recipe=dpo.yaml", *by_hand, "model.name=b", "output=c"]))
    chained = Run.of({**json.loads(Path("runs/last/run.json").read_text()), "path": "runs/last"})
    assert (chained.losses, chained.record["train_key"]) == (last.losses, last.record["train_key"])
    assert yaml.safe_load(Path("runs/last/config.yaml").read_text())["data"]["system"] == "Be brief."


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("data.path=missing.jsonl", "missing.jsonl"),
        ("model.recipe.train.lrr=1", "train.lr"),
        ("model.recipe.model.recipe.model.recipe=dpo.yaml", "circle: sft → pre → dpo → sft"),
        ("model.revision=main", "model.recipe.model.revision"),
    ],
)
def test_a_fault_anywhere_is_found_before_any_run_trains(chain, fault, message):
    status, trained, said = chain(fault)
    assert (status, trained) == (2, []) and message in said


def test_a_sweep_over_the_last_recipe_trains_the_earlier_ones_once(chain):
    status, trained, _ = chain("-m", "train.lr=1e-3,1e-2", "until=train", "output=out")
    assert (status, trained) == (0, ["ran"] * 3 + ["cached", "cached", "ran"])
    assert Path("out/best").resolve().name.startswith("dpo-")
