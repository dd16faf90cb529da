"""The verdict: its statistics on made-up rows, and its advice on real runs."""

import itertools
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from benchmarks.verdicts import share_called_better
from ftpipe.cli.main import main
from ftpipe.reports.verdict import compare, curve_of
from ftpipe.scorers.statistics import sign_flip_p_value
from tests.reports.pages import page_of, part, words
from tests.support import chat_rows, objective_settings, pair_rows, write_rows

QUICK = "device.fast_paths=false", "data.eval_rows=10"


def right(some, rows):
    return [1.0] * some + [0.0] * (rows - some)


def judged(before, after, primary="loss", tries=1):
    return compare({"before": before, "after": after}, primary, tries)


def test_the_p_value_is_the_share_of_all_sign_flips_with_so_large_a_sum():
    random = np.random.default_rng(0)
    for rows in range(11):
        gains = random.choice([-4, -2, -1, 0, 1, 2, 4], rows)
        sums = [np.dot(signs, gains) for signs in itertools.product((-1, 1), repeat=rows)]
        assert sign_flip_p_value(gains.tolist()) == pytest.approx(np.mean(np.array(sums) >= gains.sum()))
    # The binomial tail of 170 or more in 300.
    assert sign_flip_p_value([1] * 170 + [-1] * 130) == pytest.approx(0.0121, abs=0.002)


@pytest.mark.parametrize(("rows", "steps"), [(3, 1), (10, 1), (10, 10), (30, 10)])
@pytest.mark.parametrize("is_score", [False, True])
def test_chance_is_rarely_called_better_also_where_the_best_step_was_picked(rows, steps, is_score):
    assert share_called_better(rows, is_score=is_score, steps=steps, runs=200) <= 0.05


def test_a_falling_loss_is_no_gain_unless_the_score_beats_the_base_and_the_baseline():
    def outcome(some, **baseline):
        before = {"loss": [5.29] * 120, "score": right(0, 120)}
        return judged(before, {"loss": [1.63] * 120, "score": right(some, 120), **baseline})

    baseline = right(8, 120)[::-1]
    assert outcome(3)[:2] == ("no clear gain", "the held-out loss fell, but the score did not clearly rise")
    assert outcome(12).outcome == outcome(90, baseline=baseline).outcome == "better"
    assert outcome(12, baseline=baseline).outcome == "no clear gain"
    assert "most common label (6.7%)" in outcome(12, baseline=baseline).reason


def test_a_large_rise_on_few_rows_asks_for_more_rows_and_a_slight_one_does_not():
    def finding(before, after, rows):
        return judged(
            {"loss": [5] * rows, "score": right(before, rows)}, {"loss": [1] * rows, "score": right(after, rows)}
        )

    assert finding(6, 9, 10) == ("no clear gain", "the score rose, but on 10 held-out rows that may be chance", True)
    # It clearly beats the base, but only five rows set it apart from the most common label.
    before, after = {"loss": [5] * 10, "score": right(0, 10)}, {"loss": [1] * 10, "score": right(9, 10)}
    assert judged(before, {**after, "baseline": right(4, 10)}) == finding(6, 9, 10)
    assert not finding(0, 1, 30).lacks_rows and not finding(0, 3, 120).lacks_rows


def test_harm_few_rows_and_slight_changes_are_named():
    assert judged({"loss": [1] * 10}, {"loss": [2] * 10}).outcome == "worse"
    assert judged({"reward": [1] * 10}, {"reward": [2] * 9 + [None]}, "reward").outcome == "better"
    assert judged({"loss": [2] * 9, "score": right(9, 9)}, {"loss": [1] * 9, "score": right(1, 9)}).outcome == "worse"
    assert judged({"loss": [1] * 99}, {"loss": [0.999] * 99}).outcome == "no clear gain"
    few = judged({"loss": [5] * 3}, {"loss": [1] * 3})
    assert few.outcome == "no clear gain" and few.lacks_rows
    assert [judged({"loss": [5] * 7}, {"loss": [1] * 7}, tries=n).lacks_rows for n in (1, 10)] == [False, True]


@pytest.mark.parametrize(
    ("held_out", "training", "expected"),
    [
        ([3, 2, 1], [3, 2, 1], ("improving", 3)),
        ([3, 2, 1.99], [3, 2, 1], ("flat", 3)),
        ([3, 2, 2.5], [3, 2, 1], ("overfitted", 2)),
        ([3, 2, 2.5], [3, 2, 4], ("unstable", 2)),
        ([3], [3], (None, 0)),
    ],
)
def test_the_end_of_the_curve(held_out, training, expected):
    history = [
        {"step": step, "loss": own, "eval_loss": loss, "eval_folds": [loss] * 12}
        for step, (loss, own) in enumerate(zip(held_out, training, strict=True), 1)
    ]
    assert curve_of(history, "loss") == expected


def follow(record):
    """Paste a run's suggested command, and return the record of the one run that it adds."""
    earlier = set(Path().rglob("run.json"))
    assert main(shlex.split(record["verdict"]["command"])[1:]) == 0
    (added,) = set(Path().rglob("run.json")) - earlier
    return json.loads(added.read_text())


def test_it_is_shown_everywhere_and_a_continuation_is_judged_against_its_parent(pipeline, warm_cache, capsys):
    settings = *QUICK, "train.lr=1e-2", "train.max_steps=9", "train.eval_every=3", "train.schedule=constant"
    settings += "data.system=It's $5, or so", "output=my runs/it's"
    run = pipeline.run(*settings)
    verdict = run.record["verdict"]
    assert (verdict["outcome"], verdict["trend"]) == ("better", "improving")
    assert verdict["text"] in words(part(page_of(run.path), "verdict"))
    capsys.readouterr()
    again = pipeline.run(*settings)
    said = capsys.readouterr().err
    assert not again.executed and again.record["verdict"] == verdict and verdict["text"] in said
    assert shlex.split(said.splitlines()[-1])[1:] == ["continue", "my runs/it's", "train.max_steps=20"]
    assert follow(run.record)["training"]["steps"] == 20

    assert main(["continue", str(run.path), "train.max_steps=10", "train.lr=0.04", "output=harmed", "until=train"]) == 0
    harmed = json.loads(Path("harmed/run.json").read_text())
    assert harmed["eval_loss"]["before"] == run.record["eval_loss"]["after"] and harmed["before_step"] == 9
    assert harmed["verdict"]["text"].startswith("Worse than the run that it continues")
    assert follow(harmed)["eval_loss"]["after"] < harmed["eval_loss"]["after"]


def test_a_classifier_that_learns_only_the_most_common_label_has_no_clear_gain(pipeline):
    # Nothing in a prompt tells its label, and the untrained model prefers the shorter one.
    labels = np.random.default_rng(0).choice(["the stone by the river", "a"], 100, p=[0.9, 0.1])
    write_rows(pipeline.data, [{"text": f"Item {at}", "label": str(each)} for at, each in enumerate(labels)])
    columns = "data.columns.prompt=text", "data.columns.answer=label"
    learning = "method=full", "train.lr=1e-2", "train.max_steps=20", "data.eval_rows=30", "until=train"
    record = pipeline.run(*QUICK, *columns, *learning).record
    assert record["eval_score"]["after"] > record["eval_score"]["before"] + 0.3
    assert record["verdict"]["outcome"] == "no clear gain" and "most common label" in record["verdict"]["text"]


@pytest.mark.slow
def test_a_plain_run_can_be_trained_for_longer_as_advised(pipeline):
    write_rows(pipeline.data, chat_rows(120))
    settings = "train.max_steps=null", "train.lr=1e-3", "method=full", "train.schedule=constant", "data.eval_rows=20"
    record = pipeline.run(*QUICK, *settings).record
    assert "train.epochs" in record["chosen"] and record["verdict"]["trend"] == "improving"
    assert follow(record)["eval_loss"]["before"] == record["eval_loss"]["after"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "outcome", "ending"),
    [
        ("train.max_steps=1 data.eval_rows=0", "unknown", "train.max_steps=20"),
        ("train.max_steps=5 data.eval_rows=0", "unknown", "data.eval_rows=30"),
        ("train.max_steps=5 train.lr=1e-7", "no clear gain", "train.lr=3e-07"),
        ("train.max_steps=5 train.lr=3 train.min_lr=1.5 method=full", "worse", "train.lr=1 train.min_lr=0.5"),
    ],
)
def test_the_suggested_command_works_when_pasted(pipeline, settings, outcome, ending):
    write_rows(pipeline.data, chat_rows(100))
    record = pipeline.run(*QUICK, "until=train", "data.system=Hi, it's me", "output=first", *settings.split()).record
    assert record["verdict"]["outcome"] == outcome and record["verdict"]["command"].endswith(ending)
    assert follow(record)["status"] == "done"


def test_evaluation_data_that_was_all_trained_on_is_replaced_by_held_out_rows(pipeline):
    record = pipeline.run(f"data.eval_path={pipeline.data}", "train.max_steps=10", "until=train").record
    assert record["verdict"]["outcome"] == "unknown" and "every evaluation row" in record["verdict"]["text"]
    assert follow(record)["split"]["held_out"] > 0


def test_a_rate_that_the_rule_chose_is_not_raised(pipeline):
    record = pipeline.run(
        *QUICK, "until=train", "train.lr=null", "train.max_steps=5", "train.warmup_steps=100000"
    ).record
    assert record["verdict"]["outcome"] == "no clear gain" and record["verdict"]["command"].endswith("max_steps=20")


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["dpo", "kto", "grpo", "distill", "on-policy"])
def test_each_objective_is_judged_by_rows_that_average_to_its_figure(pipeline, name):
    pairs = write_rows("pairs.jsonl", pair_rows(40))
    settings = {"dpo": ["objective=dpo", f"data.path={pairs}"], **objective_settings(pipeline.folder)}[name]
    run = pipeline.run(*QUICK, *settings, "train.lr=1e-4", "train.max_steps=2", "until=train")
    rows = json.loads((run.path / "evaluations/held-out-rows.json").read_text())["after"]
    figure = "reward" if name == "grpo" else "loss"
    assert len(rows[figure]) > 2 and np.mean(rows[figure]) == pytest.approx(run.metrics[-1][f"eval_{figure}"])
    assert "It took only 2 steps." in run.record["verdict"]["text"]
    if name == "grpo":
        # Its folder cannot name the reward function, so the command must.
        assert follow(run.record)["before_step"] == 2
