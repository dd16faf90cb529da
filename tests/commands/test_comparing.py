"""Sweeps and `ftpipe eval A B` compare only what is comparable, and name ties as ties."""

import json
import re
from pathlib import Path

import pytest

from tests.commands.labelled import COLUMNS, record_of
from tests.reports.pages import parse, words
from tests.support import pair_rows, write_rows

QUICK = "device.fast_paths=false", "until=train", "output=out"


@pytest.fixture
def sweep(pipeline, say):
    return lambda *more: say("-m", *pipeline.overrides(*QUICK, *more))


def summary_of():
    return json.loads(Path("out/sweep.json").read_text())


def test_a_tie_is_named_everywhere_and_only_a_clear_lead_wins(sweep, warm_cache):
    _, table, said = sweep("seed=1,2", "data.eval_rows=4", "train.lr=1e-2")
    found = summary_of()
    assert found["tied"] == found["trials"] and found["winner"] is None and table.count("\n1= ") == 2
    assert "No trial is clearly the best" in said and "best trial is" not in said
    assert "are tied" in words(parse(Path("out/sweep.html").read_text()))
    assert Path("out/best").resolve().name == found["trials"][0]

    _, table, said = sweep("train.lr=1e-6,1e-2", "data.eval_rows=10")
    found = summary_of()
    assert found["winner"] == found["trials"][0] and not found["tied"] and "1=" not in table
    assert "The best trial is linked" in said


@pytest.mark.parametrize("halving", [pytest.param([], marks=pytest.mark.slow), ["sweep.halving=2"]])
def test_a_sweep_over_beta_goes_by_accuracy_and_not_by_the_losss_scale(sweep, pipeline, halving):
    # A large beta lowers the loss at any rate, so the scale alone would pick it.
    write_rows(pipeline.data, pair_rows(40))
    settings = "objective=dpo", "data.eval_rows=10", "train.max_steps=4", "train.lr=1e-3"
    status, table, said = sweep(*settings, "objective.beta=0.05,0.5", *halving)
    first, second = (record_of(f"out/{name}") for name in summary_of()["trials"])
    assert status == 0 and summary_of()["ranked_by"] == "reward_accuracy" and "accuracy" in table
    if halving:
        (own,), (other,) = first["rounds"], second["rounds"]
        assert own["eval_reward_accuracy"] >= other["eval_reward_accuracy"] and own["eval_loss"] > other["eval_loss"]
        assert "after training" not in said and "at step 2" in said and "best trial" not in said
    else:
        assert first["eval_loss"]["after"] > second["eval_loss"]["after"] and len(summary_of()["tied"]) == 2


@pytest.mark.slow
def test_losses_of_different_kinds_are_not_ranked_and_the_advice_ranks_them(sweep, pipeline):
    write_rows(pipeline.data, pair_rows(40))
    settings = "objective=dpo", "objective.loss=sigmoid,simpo", "train.max_steps=2"
    status, _, said = sweep(*settings, "sweep.halving=2")
    assert status == 2 and "differ in objective.loss," in said and "Trial" not in said
    advice = re.search(r"add (eval.select_by=\w+) and a scorer: (eval.score=\w+)", said).groups()
    status, table, said = sweep(*settings)
    assert status == 0 and summary_of()["ranked_by"] is None and table.count("\n– ") == 2
    assert "cannot be ranked" in said and Path("out/best/run.json").exists()
    assert sweep(*settings, *advice, "sweep.halving=2", "output=scored")[0] == 0
    assert json.loads(Path("scored/sweep.json").read_text())["ranked_by"] == "score"


@pytest.mark.slow
def test_trials_with_other_held_out_tokens_are_neither_ranked_nor_pruned(sweep):
    settings = "data.max_length=20,200", "data.overflow=truncate", "train.max_steps=2"
    status, _, said = sweep(*settings, "sweep.halving=2")
    assert status == 2 and "cannot be compared" in said
    assert sweep(*settings)[0] == 0 and summary_of()["ranked_by"] is None
    pytest.importorskip("optuna")
    status, _, said = sweep(*settings, "hydra/sweeper=search")
    assert status == 2 and "cannot be compared" in said and "Traceback" not in said


def test_eval_gives_each_scorer_its_table_and_no_base_two_figures(tickets, say):
    tickets.run("data.path=train.csv", *COLUMNS, "eval.score=exact", "train.max_steps=1", "output=runs/b", *QUICK[:2])
    _, out, said = say("eval runs/a runs/b data.path=test.csv")
    first, second = out.split("\n\n")
    assert "runs/a" in first and "runs/b" not in first and "exact match" in second and "exact match" not in first
    assert first.count("the base") == second.count("the base") == 1 and "only those in one table" in said
    # Only runs/a has a system prompt.
    _, out, _ = say("eval runs/a runs/b data.path=test.csv --score choice")
    assert out.count("On test.csv") == 1 and "\nthe base" not in out and "prompt or load the base differently" in out
