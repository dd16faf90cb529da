"""Sweeps that stop their losers, and the link to a sweep's winner."""

import gc
import json
import re
import shutil
import signal
from pathlib import Path

import pytest

import ftpipe
from ftpipe.backends.torch import loading
from ftpipe.cli.main import main
from ftpipe.commands.sweep import rounds
from ftpipe.hardware import selection
from tests.reports.pages import parse, words
from tests.support import Run

COMMON = "device.fast_paths=false", "train.max_steps=8", "method.dropout=0.1"
GRID = "train.lr=1e-5,1e-4,1e-3,1e-2", "sweep.halving=2", "output=out"
ADAPTER = "adapter/adapter_model.safetensors"


def trials(folder="out"):
    """Return the trials by learning rate, lowest first."""
    runs = [
        Run.of({**json.loads(each.read_text()), "path": each.parent}) for each in Path(folder).glob("run-*/run.json")
    ]
    return sorted(runs, key=lambda run: max(line["lr"] for line in run.metrics))


def outcome(folder="out"):
    return [(run.record["status"], len(run.metrics)) for run in trials(folder)]


EXPECTED = [("pruned", 2), ("pruned", 2), ("pruned", 4), ("done", 8)]


def test_the_rounds_end_with_one_trial():
    assert [rounds(9, 3), rounds(10, 3), rounds(2, 5)] == [[9, 3, 1], [10, 4, 2, 1], [2, 1]]


@pytest.mark.slow
@pytest.mark.shows("sweep.halving")
def test_the_winner_and_a_loser_finished_later_equal_the_same_runs_alone(pipeline, capsys, monkeypatch):
    loads, load = [], loading._load
    monkeypatch.setattr(loading, "_load", lambda *given: loads.append(1) or load(*given))
    command = ["-m", *pipeline.overrides(*COMMON, *GRID)]
    assert main(command) == 0 and outcome() == EXPECTED and len(loads) == 1
    table, (loser, *_, winner) = capsys.readouterr().out, trials()
    assert [(run.path / "adapter").exists() for run in trials()] == [False, False, False, True]
    assert Path("out/best").resolve() == winner.path.resolve()
    assert re.findall(r"(\d) of 8", table) == ["4", "2", "2"]
    assert "4 of 8" in words(parse(Path("out/sweep.html").read_text()))

    assert main(command) == 0 and len(loads) == 1 and capsys.readouterr().out == table
    for folder in "elsewhere", "out":
        assert main([each.replace("output=out", f"output={folder}") for each in command]) == 0
        assert [run.record["status"] for run in trials(folder)] == [status for status, _ in EXPECTED]
        assert Path(folder, "best").resolve().name == winner.path.name
        assert re.findall(r"(\d) of 8", capsys.readouterr().out) == ["4", "2", "2"]
    assert main(["continue", str(loser.path)]) == 0 and "train     resumed" in capsys.readouterr().err
    for run, rate in (winner, "1e-2"), (trials()[0], "1e-5"):
        alone = pipeline.run(*COMMON, f"train.lr={rate}", "cache=other")
        assert run.losses == alone.losses and (run.path / ADAPTER).read_bytes() == (alone.path / ADAPTER).read_bytes()
    assert main(command) == 0 and outcome() == [("done", 8), *EXPECTED[1:]]


def test_gc_spares_the_paused_trials_and_without_a_cache_nothing_is_decided_anew(pipeline):
    typed, steps = pipeline.overrides(*COMMON, *GRID, "until=train"), []

    def collect(line):
        steps.append(line["step"])
        if len(steps) == 9:
            # That ends the leases of the trials before this one, as the end of their own processes would.
            gc.collect()
            assert main(["cache", "gc", "--max-size=0", "--unfinished"]) == 0

    ftpipe.sweep(typed, on_step=collect)
    assert outcome() == EXPECTED and len(steps) == sum(taken for _, taken in EXPECTED)
    gc.collect()
    assert main(["cache", "gc", "--max-size=0", "--unfinished"]) == 0 and not list(Path(".ftpipe/train").iterdir())

    shutil.rmtree(".ftpipe")
    steps.clear()
    ranking = Path("out/sweep.json").read_text()
    ftpipe.sweep(typed, on_step=collect)
    assert steps == [] and outcome() == EXPECTED and Path("out/sweep.json").read_text() == ranking


@pytest.mark.slow
def test_a_trial_that_stopped_early_within_a_round_keeps_its_figure_without_a_cache(pipeline, capsys):
    stopping = "train.max_steps=16", "train.eval_every=1", "train.early_stopping=1", "until=train"
    command = ["-m", *pipeline.overrides(*stopping, "train.lr=1e-3,0.3", "sweep.halving=2", "output=out")]
    assert main(command) == 0
    before = outcome()
    assert before[1][0] == "pruned" and before[1][1] < 8
    shutil.rmtree(".ftpipe")
    capsys.readouterr()
    assert main(command) == 0 and outcome() == before and "step 1/16" not in capsys.readouterr().err


@pytest.mark.slow_variants
@pytest.mark.parametrize("method", ["full", "qlora", "osft"])
def test_a_shared_base_carries_nothing_from_one_trial_to_the_next(pipeline, method):
    same = "device.fast_paths=false", f"method={method}", "until=train"
    assert main(["-m", *pipeline.overrides(*same, "train.lr=1e-1,1e-2", "output=out")]) == 0
    assert trials()[0].losses == pipeline.run(*same, "train.lr=1e-2", "cache=other").losses


@pytest.mark.slow
def test_after_a_kill_it_goes_on_with_the_parallel_launcher(pipeline):
    pytest.importorskip("joblib")
    if len(selection.usable_cores()) < 2:
        pytest.skip("this needs two cores")
    typed = [line for line in pipeline.overrides(*COMMON, *GRID, "until=train") if "threads" not in line]
    with pipeline.start("-m", *typed) as killed:
        next(line for line in killed.stderr if line.startswith("Round 2"))
        killed.send_signal(signal.SIGKILL)
    done = pipeline.command("-m", "hydra/launcher=parallel", *typed)
    assert done.returncode == 0 and outcome() == EXPECTED, done.stderr
    assert "paused after step 2" not in done.stderr


def test_the_winner_by_score_is_linked_and_every_command_takes_the_link(pipeline, capsys):
    # It prefers what the lower learning rate gives, which is the base model's answers, and the loss does not.
    Path("mine.py").write_text("def unlike(completions, **_):\n    return [-c.count(' ') for c in completions]\n")
    scored = "eval.score=mine.py:unlike", "eval.select_by=score", "eval.max_new_tokens=8", "data.eval_rows=4"
    assert main(["-m", *pipeline.overrides(*COMMON, *scored, "train.lr=1e-6,3e-2", "output=out")]) == 0
    runs = trials()
    best = max(runs, key=lambda run: run.record["eval_score"]["after"])
    assert best is not min(runs, key=lambda run: run.record["eval_loss"]["after"])
    assert Path("out/best").resolve() == best.path.resolve()

    assert main(["predict", "out/best", "data.path=data.jsonl", "--out", "p.csv", "--max-new-tokens", "2"]) == 0
    assert main(["export", "out/best", "export.formats=[merged]"]) == 0 and (best.path / "merged").is_dir()
    assert (
        main(["continue", "out/best", "train.max_steps=9", "until=train", "eval.score=none", "eval.select_by=loss"])
        == 0
    )
    assert pipeline.command("chat", "out/best", "--max-new-tokens", "2").returncode == 0
    capsys.readouterr()
    assert main(["runs", "out", "--json"]) == 0 and len(json.loads(capsys.readouterr().out)) == 2
