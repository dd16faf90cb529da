"""A command that sets neither rate nor length, from its plan to its continuation."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import ftpipe
from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.objectives.sft import Sft
from ftpipe.training import default_rules
from tests.support import Run, chat_rows, objective_settings, pair_rows, write_rows

MACHINE = ["device=cpu", "device.precision=fp32", "device.threads=1", "device.fast_paths=false", "until=train"]


class Stop(Exception):
    pass


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """Rules of the tests' own, so that runs are quick and stay as they are when the real numbers are tuned."""
    patterned = default_rules.SUPERVISED[default_rules.AnswerKind.PATTERNED]
    own = replace(patterned, epochs=3, target_rows=100, min_steps=12, min_batch_size=4, max_epochs=6)
    monkeypatch.setattr(Sft, "default_rules", replace(own, cautious_epochs=1, cautious_max_epochs=2))
    for name, value in {"MIN_EVAL_SUBSET": 2, "EVALUATIONS_PER_EPOCH": 2, "MIN_PATIENCE": 2, "MAX_PATIENCE": 2}.items():
        monkeypatch.setattr(default_rules, name, value)


@pytest.fixture
def command(workspace, model_folder):
    rows = chat_rows(36)
    write_rows("rows.jsonl", rows[:24])
    write_rows("held.jsonl", rows[24:])
    return [f"model.name={model_folder}", "data.path=rows.jsonl", "data.eval_path=held.jsonl", *MACHINE]


@pytest.fixture
def run(command):
    return lambda *more, **options: Run.of(ftpipe.run([*command, *more], **options))


def settings_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())["train"]


def curve_of(run):
    return {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}


def test_a_plain_run_learns_as_planned_says_why_and_stays_the_same_run(command, run, capsys, monkeypatch):
    assert main(["plan", *command, "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    first = run()
    record, banner, settings = first.record, capsys.readouterr().err, settings_of(first.path)
    assert record["eval_loss"]["after"] < record["eval_loss"]["before"]
    assert (planned["chosen"], planned["steps"]) == (record["chosen"], record["planned_steps"])
    assert Path(planned["path"]).absolute() == first.path
    assert (settings["epochs"], settings["batch_size"], len(first.losses)) == (3, 4, 18)
    assert max(line["lr"] for line in first.metrics) == pytest.approx(settings["lr"])
    assert {*curve_of(first)} == {*range(settings["eval_every"], 18, settings["eval_every"]), 18}
    for key, chosen in record["chosen"].items():
        assert settings[key.removeprefix("train.")] == chosen["value"]
        assert any(f"{key}=" in line and chosen["reason"] in line for line in banner.splitlines())
        assert f"{key}={chosen['value']}" in (first.path / "report.html").read_text()

    again = run("train.lr=null")
    assert (again.path, again.executed, again.record["chosen"]) == (first.path, [], record["chosen"])
    assert "warning" not in capsys.readouterr().err.lower()
    assert main(["plan", *command]) == 0 and "steps     at most 18\nchosen    train." in capsys.readouterr().out
    # The same length, typed, is a run that goes on to its last step. A typed batch size is kept.
    for typed in ("train.epochs=3", "train.batch_size=8", "train.early_stopping=null"):
        assert run(typed, "until=tokenize").path != first.path
        with pytest.raises(InputError, match="holds another training run"):
            run(typed, f"output={first.path}")

    monkeypatch.setattr(Sft, "default_rules", replace(Sft.default_rules, epochs=2))
    assert run().executed == [] and "keeps them: train.epochs=3.0 (now 2.0)" in capsys.readouterr().err
    assert main(["share", str(first.path)]) == 0
    Path("shared.yaml").write_text(capsys.readouterr().out)
    shared = Run.of(ftpipe.run(["+recipe=shared.yaml", f"model.name={record['model']['name']}", *MACHINE]))
    assert shared.record["train_key"] == record["train_key"] and not shared.record["chosen"]


@pytest.mark.shows("train.best_tolerance")
def test_it_stops_when_it_overfits_also_after_a_resume_and_continues_at_its_rate(command, capsys, monkeypatch):
    write_rows("held.jsonl", [{"question": "What is thing A?", "answer": "ZZZ QQQ XXX"}])
    monkeypatch.setattr(default_rules, "BASE_RATE", 1.0)
    monkeypatch.setattr(default_rules, "MAX_BASE_RATE", 0.02)
    monkeypatch.setattr(Sft, "default_rules", replace(Sft.default_rules, full_rate=0.1))
    command += ["method=full"]
    whole = Run.of(ftpipe.run([*command, "output=whole"]))
    curve, totals = curve_of(whole), whole.record["training"]
    assert totals["exported_step"] < totals["steps"] < totals["planned_steps"]
    assert whole.record["eval_loss"]["after"] == pytest.approx(curve[totals["exported_step"]], rel=1e-5)
    assert whole.record["eval_loss"]["after"] < curve[totals["steps"]]

    def interrupt(line):
        if line["step"] == totals["exported_step"] + 1:
            raise Stop

    shutil.rmtree(".ftpipe/train")
    with pytest.raises(Stop):
        ftpipe.run([*command, "output=resumed"], on_step=interrupt)
    resumed = Run.of(ftpipe.run([*command, "output=resumed"]))
    assert resumed.record["stages"]["train"]["status"] == "resumed" and resumed.losses == whole.losses
    weights = "best_checkpoint/weights.safetensors"
    assert (resumed.path / weights).read_bytes() == (whole.path / weights).read_bytes()

    monkeypatch.setattr(default_rules, "MAX_BASE_RATE", 0.01)
    steps = totals["steps"] + 2
    assert main(["continue", "whole", f"train.max_steps={steps}", "output=more", "until=train"]) == 0
    more = json.loads(Path("more/run.json").read_text())["training"]
    assert more["steps"] == more["exported_step"] == steps and settings_of("more")["lr"] == settings_of("whole")["lr"]


@pytest.mark.shows("train.eval_subset")
def test_evaluations_on_the_way_read_a_spread_of_the_rows_and_generate_nothing(run):
    settings = "train.max_steps=2", "train.eval_every=1"
    quick = run(*settings, "train.eval_subset=3", "eval.score=rouge", "eval.max_new_tokens=2")
    write_rows("part.jsonl", chat_rows(36)[24::4])
    on_part = run(*settings, "data.eval_path=part.jsonl")
    assert curve_of(quick)[1] == pytest.approx(curve_of(on_part)[1], rel=1e-5)
    assert ["eval_score" in line for line in quick.metrics] == [False, True]
    assert quick.record["eval_loss"]["after"] != pytest.approx(on_part.record["eval_loss"]["after"])


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_the_exported_steps_loss_is_measured_once(run, objective, capsys):
    write_rows("pairs.jsonl", pair_rows(24))
    data = ["data.path=pairs.jsonl", "data.eval_path=null", "data.eval_rows=4"] if objective == "dpo" else []
    settings = f"objective={objective}", *data, "train.max_steps=2", "train.lr=1e-3", "train.result=best"
    first = run(*settings, "train.eval_every=1")
    said = capsys.readouterr().err
    assert "after step 2" in said and "at step 2" not in said
    for kind in ("evaluate", "score"):
        shutil.rmtree(f".ftpipe/{kind}", ignore_errors=True)
    afresh = run(*settings, "train.eval_every=1")
    assert "at step 2" in capsys.readouterr().err
    assert afresh.record["eval_loss"] == pytest.approx(first.record["eval_loss"], rel=1e-6)


def test_the_plan_counts_evaluation_rows_that_overlap_training(command, capsys):
    write_rows("held.jsonl", chat_rows(36)[19:])
    assert main(["plan", *command]) == 0
    assert "17 for evaluation, of which at least 5 overlap training" in capsys.readouterr().out


def test_the_length_follows_from_the_rows_that_are_trained_on(command, run):
    write_rows("rows.jsonl", [{**row, "keep": at < 10} for at, row in enumerate(chat_rows(200))])
    filtered = run("data.filter.keep=true", "until=tokenize")
    assert settings_of(filtered.path)["epochs"] == math.ceil(12 * 4 / 10)
    assert settings_of(run("data.check_fields=false", "until=tokenize").path)["epochs"] == 1


def test_the_rate_follows_the_kind_of_the_answers_also_under_a_given_length(run, monkeypatch):
    monkeypatch.setattr(Sft, "default_rules", default_rules.SUPERVISED)
    chosen = []
    for answer in ("yes", "The answer that you asked for is, as it always is in this place, quite simply yes."):
        write_rows("rows.jsonl", [{"question": f"Is it {at}?", "answer": answer} for at in range(30)])
        chosen.append(run("train.max_steps=3", "until=tokenize").record["chosen"]["train.lr"])
    assert [each["reason"].split(",")[0] for each in chosen] == ["short answers", "answers in a fixed form"]
    assert chosen[0]["value"] > chosen[1]["value"]


def test_settings_that_need_others_work_with_the_chosen_ones_or_are_refused(run):
    assert settings_of(run("train.early_stopping_delta=0.1", "until=tokenize").path)["early_stopping"] == 2
    assert settings_of(run("train.max_steps=9", "train.result=best", "until=tokenize").path)["eval_every"] < 9
    for typed, message in {
        "train.early_stopping_delta=0.1 data.eval_rows=0": "train.early_stopping_delta has no effect",
        "train.early_stopping_delta=0.1 train.epochs=1": "train.early_stopping_delta has no effect",
        "train.best_tolerance=0.1 train.epochs=1": "train.best_tolerance has no effect",
        "train.result=best data.eval_rows=0": "has no effect with data.eval_rows=0",
        "train.min_lr=0.9": "is above train.lr",
    }.items():
        with pytest.raises(InputError, match=message):
            run(*typed.split())


@pytest.mark.slow
def test_halving_over_rates_ends_with_the_run_that_its_winner_is_alone(command, run):
    assert main(["-m", *command, "train.lr=1e-5,1e-2", "sweep.halving=2", "output=sweep"]) == 0
    alone = run("train.lr=1e-2", "cache=other")
    winner = Run.of({**json.loads(Path("sweep/best/run.json").read_text()), "path": "sweep/best"})
    assert winner.losses == alone.losses and "train.lr" not in winner.record["chosen"]
    (pruned,) = [path for path in Path("sweep").glob("run-*") if settings_of(path)["lr"] == 1e-5]
    assert main(["continue", str(pruned), "until=train"]) == 0
    finished = json.loads((pruned / "run.json").read_text())
    assert finished["status"] == "done" and finished["chosen"] == winner.record["chosen"]
    assert main(["eval", "sweep/best", "--score=none"]) == main(["export", "sweep/best"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "kto", "grpo", "distill"])
def test_every_objective_is_evaluated_on_the_way_and_exports_an_evaluated_step(run, workspace, name):
    write_rows("pairs.jsonl", pair_rows(24))
    settings = objective_settings(workspace) | {"dpo": ["objective=dpo", "data.path=pairs.jsonl"]}
    trained = run(*settings[name], "data.eval_path=null", "data.eval_rows=3", "train.eval_subset=2")
    evaluated = [line["step"] for line in trained.metrics if line.keys() & {"eval_loss", "eval_reward"}]
    assert len(evaluated) > 1 and trained.record["training"]["exported_step"] in evaluated
