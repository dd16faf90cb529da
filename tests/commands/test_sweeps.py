"""Whole sweeps, and `ftpipe runs`."""

import gc
import json
import os
import platform
import re
from pathlib import Path

import psutil
import pytest
import torch

from ftpipe.cli.main import main
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep_plan import plan_sweep
from ftpipe.hardware import selection
from ftpipe.hardware.devices import DeviceInfo
from ftpipe.hardware.memory import release_memory
from tests.reports.pages import curves, parse, part, words
from tests.support import pair_rows, write_rows
from tests.training.test_resume import at_step

QUICK = "device.fast_paths=false", "until=train"


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")


@pytest.fixture
def sweep(pipeline, capsys):
    def swept(*more):
        capsys.readouterr()
        status = main(["-m", *pipeline.overrides(*QUICK, *more)])
        return status, *capsys.readouterr()

    return swept


def cells(table):
    return [re.split(r"  +", line) for line in table.splitlines()]


def records(folder):
    return [json.loads(path.read_text()) for path in Path(folder).glob("run-*/run.json")]


def interrupt(_):
    raise KeyboardInterrupt


def test_it_ranks_its_trials_and_when_widened_trains_only_what_is_left(sweep, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        at_step(patch, 6, interrupt)
        status, _, said = sweep("train.lr=1e-4,1e-2", "method.rank=2", "output=out", "train.save_every=1")
    assert status == 130 and said.count("tokenize  ran") == said.count("before training") == 1
    status, table, said = sweep("train.lr=1e-4,1e-2", "method.rank=2,4", "output=out")
    assert status == 0 and re.findall(r"train     (\w+)", said) == ["cached", "ran", "resumed", "ran"]
    assert "tokenize  ran" not in said and "before training" not in said

    header, *rows = cells(table)
    assert header == ["#", "held-out loss", "method.rank", "train.lr", "steps", "time", "status", "run"]
    assert [row[1] for row in rows] == [
        f"{loss:.4f}" for loss in sorted(r["eval_loss"]["after"] for r in records("out"))
    ]
    assert rows[0][3] == "0.01" and len(rows) == 4
    page = parse(Path("out/sweep.html").read_text())
    assert [len(curves(figure)) for figure in page.iter("figure")] == [4, 4]
    assert all(Path("out", link.get("href")).is_file() for link in page.iter("a"))

    assert main(["runs", "out"]) == 0 and capsys.readouterr().out == table
    assert words(part(parse(Path("out/runs.html").read_text()), "ranking")) == words(part(page, "ranking"))
    assert main(["runs", ".", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [Path(each["path"]).resolve() for each in listed] == [Path(row[-1]).resolve() for row in rows]
    assert listed[0]["format"] == 1


@pytest.mark.slow
def test_a_failing_trial_stops_no_other_and_leaves_no_model_behind(sweep):
    def tensors():
        gc.collect()
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    sweep("train.lr=1e-3")
    before = tensors()
    status, table, said = sweep("train.lr=1e30,1e-3,1e-2", "method.targets=[q_proj],[nowhere]", "train.max_grad_norm=0")
    assert status == 2 and len(cells(table)) == 1 + 2 and tensors() <= before
    assert "4 of 6 trials failed" in said and "Trial 4 of 6: train.lr=0.001 method.targets=[nowhere] method." in said


def test_runs_of_any_kind_and_state_are_listed_and_their_text_stays_text(pipeline, capsys):
    markup = "<script>alert(1)</script>"
    pipeline.run(*QUICK, "output=runs/deep/a", f"data.system={markup}", "data.eval_rows=2")
    pipeline.run(*QUICK, "output=runs/b", "method=full")
    pipeline.run("until=tokenize", "output=runs/c")
    Path("runs/d").mkdir()
    Path("runs/d/run.json").write_text("{")
    capsys.readouterr()
    assert main(["runs"]) == 0
    shown = capsys.readouterr()
    header, *rows = cells(shown.out)
    assert "method" in header and "method.rank" not in header and (rows[2][0], rows[2][-1]) == ("–", "runs/c")
    assert "runs/d is left out" in shown.err and "not all losses can be compared" in shown.err
    page = parse(Path("runs/runs.html").read_text())
    assert markup in words(page) and page.find(".//script") is None
    assert main(["runs", "nowhere"]) == 2


def test_runs_of_one_objective_stand_together_and_refused_data_leaves_none(pipeline, capsys):
    pairs = write_rows(pipeline.folder / "pairs.jsonl", pair_rows(40))
    pipeline.run(*QUICK, "output=runs/dpo", "objective=dpo", f"data.path={pairs}")
    pipeline.run(*QUICK, "output=runs/sft")
    assert main(pipeline.overrides("objective=dpo")) == 2 and "needs preference pairs" in capsys.readouterr().err
    assert main(["runs"]) == 0
    _, sft, dpo = cells(capsys.readouterr().out)
    assert (sft[-1], dpo[-1]) == ("runs/sft", "runs/dpo") and float(dpo[1]) < float(sft[1])


@pytest.mark.slow
def test_a_search_minimises_the_loss_survives_a_failure_and_repeats_nothing(sweep):
    pytest.importorskip("optuna")
    search = "hydra/sweeper=search", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.n_startup_trials=3"
    search += (
        "train.lr=tag(log,interval(1e-6,1e-2))",
        "method.targets=[q_proj,v_proj],[v_proj],[nowhere]",
        "data.system=Hi: you",
    )
    status, table, said = sweep(*search)
    header, *rows = cells(table)
    rates = [float(row[header.index("train.lr")]) for row in rows]
    assert status == 2 and 2 <= len(rows) == 6 - said.count("error: Trial") and rates[0] > rates[-1]
    assert "[I 20" not in said and "Traceback" not in said
    _, again, said = sweep(*search)
    assert again == table and "train     ran" not in said


def test_a_search_is_steered_by_the_score_where_that_selects(sweep, monkeypatch):
    optuna = pytest.importorskip("optuna")
    Path("mine.py").write_text("def length(completions, **columns):\n    return [len(each) for each in completions]\n")
    studies, create = [], optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **given: studies.append(create(**given)) or studies[-1])
    search = "hydra/sweeper=search", "hydra.sweeper.n_trials=3", "train.lr=tag(log,interval(1e-4,1e-1))"
    scored = "eval.score=mine.py:length", "eval.select_by=score", "eval.max_new_tokens=4"
    status, _, said = sweep(*search, *scored)
    assert status == 0, said
    scores = [record["eval_score"]["after"] for record in records("runs")]
    assert len(set(scores)) > 1 and {-each.value for each in studies[0].trials} == set(scores)


@pytest.mark.slow
def test_parallel_trials_get_cores_of_their_own_and_share_the_data_stages(pipeline):
    pytest.importorskip("joblib")
    if len(selection.usable_cores()) < 2:
        pytest.skip("this needs two cores")
    typed = [line for line in pipeline.overrides(*QUICK, "train.lr=1e-4,1e-3,1e-2") if "threads" not in line]
    done = pipeline.command("-m", "hydra/launcher=parallel", *typed)
    assert done.returncode == 0 and len(cells(done.stdout)) == 4, done.stderr
    assert len(set(re.findall(r"\[\d\] Trial \d of 3: train.lr=\S+ \(on (cores? .*)\)", done.stderr))) == 2
    assert done.stderr.count("tokenize  ran") == done.stderr.count("before training") == 1
    threads = len(selection.usable_cores()) // 2
    assert all(record["training"]["hardware"].startswith(f"{threads} thread") for record in records("runs"))


def test_parallel_trials_share_out_the_visible_cards(workspace, monkeypatch):
    pytest.importorskip("joblib")
    monkeypatch.setattr("ftpipe.hardware.devices.Cuda.find", lambda self: DeviceInfo(4))
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None, raising=False)
    typed = "hydra/launcher=parallel", "device=cuda", "seed=1,2"
    assert plan_sweep(HydraApp(), typed).launcher.at_once == 4
    launcher = plan_sweep(HydraApp(), [*typed, "engine=ddp", "engine.processes_per_node=2"]).launcher
    os.environ["CUDA_VISIBLE_DEVICES"], given = "1,3,5,7", []
    for _ in range(launcher.at_once):
        # As in a process of its own.
        selection._free_slot.cache_clear()
        selection.take_slot(workspace, launcher.at_once, launcher.cores, launcher.accelerators)
        given.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert given == ["1,3", "5,7"]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("hydra/launcher=parallel hydra.launcher.n_jobs=9999", "trials share no core"),
        ("hydra/launcher=parallel device=cuda device.cards=0,1", "given devices of their own"),
        ("hydra/sweeper=search", "nothing to vary"),
        ("hydra/sweeper=search train.lr=interval(0,1)", "must be above 0"),
        ("hydra/sweeper=search seed=1,2 data.eval_rows=0", "needs each trial's held-out loss"),
        ("hydra/sweeper=search seed=1,2 hydra.sweeper.direction=maximize", "must be minimize"),
        ("hydra/sweeper=search seed=1,2 hydra.sweeper.storage='sqlite:///study.db'", "needs SQLAlchemy 1"),
        ("train.lr=interval(0.1,1)", "hydra/sweeper=search"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_trial(sweep, typed, message):
    pytest.importorskip("optuna"), pytest.importorskip("joblib")
    status, _, said = sweep(*typed.split())
    assert status == 2 and message in said and "Trial" not in said


def test_one_file_under_two_names_is_no_difference(pipeline, capsys):
    pipeline.run("until=prepare", "output=runs/a", "data.path=data.jsonl")
    pipeline.run("until=prepare", "output=runs/b", "seed=1")
    capsys.readouterr()
    assert main(["runs"]) == 0
    assert cells(capsys.readouterr().out)[0] == ["#", "held-out loss", "seed", "steps", "time", "status", "run"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_freed_memory_goes_back_to_the_system_after_a_trial(pipeline):
    pipeline.run(*QUICK)
    blocks = [torch.ones(10_000) for _ in range(5000)]
    full = psutil.Process().memory_info().rss
    del blocks[:-1]
    release_memory()
    assert psutil.Process().memory_info().rss < full - 100e6


def test_many_differences_go_below_their_run_and_its_name_opens_it(pipeline, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    wide = "method.rank=2 method.alpha=3 train.lr=0.1 train.weight_decay=0.1 train.schedule=linear train.adam_beta1=0.5"
    for more in (["output=out/deep/a"], [*wide.split(), "seed=4", "output=out/b"]):
        pipeline.run(*more, "until=train")
    capsys.readouterr()
    assert main(["runs", "out"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 120 and "train.schedule=linear" in "".join(lines)
    names = [line.split()[-1] for line in lines[1:] if not line.startswith(" ")]
    assert sorted(names) == ["out/b", "out/deep/a"] and main(["share", names[0]]) == 0
    assert main(["inspect", "--help"]) == 0 and "usage: ftpipe inspect" in capsys.readouterr().out
