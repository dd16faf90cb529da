"""Scores during a run and after it, what they steer, and where they are shown."""

import json
import re
from pathlib import Path

import pytest

import ftpipe
from ftpipe import InputError
from tests.commands.labelled import COLUMNS, SYSTEM, TEAMS, TRAINING, Plain, read_csv, read_lines, record_of
from tests.data.labelling import TOOLS, assistant, call, tool, user
from tests.reports.pages import page_of, part, words
from tests.support import chat_rows, write_rows
from tests.training.test_resume import at_step, crash

# The longer the answer, the better, so that the score and the loss disagree.
LENGTH = "def length(completions, **columns):\n    return [len(each) for each in completions]\n"


@pytest.mark.shows("eval.score")
def test_a_run_scores_labels_by_choice_as_plain_transformers_does(tickets, say):
    record, answers = record_of(), read_lines("runs/a/evaluations/held-out.jsonl")
    base = Plain(tickets.model, SYSTEM)
    assert [each["base"] for each in answers] == [base.likeliest(each["prompt"], TEAMS.values()) for each in answers]
    right = sum(each["base"] == each["reference"] for each in answers) / 12
    assert record["eval_score"] == {"before": right, "after": 1.0} and right < 0.7
    assert record["labels"] == sorted(TEAMS.values()) and read_lines("runs/a/metrics.jsonl")[-1]["eval_score"] == 1
    assert f"{right:.1%} before, 100.0% after" in Path("runs/a/merged/README.md").read_text()
    assert "score: auto" in say("share runs/a")[1] and "100.0%" in say("runs")[1]
    again = tickets.run(*TRAINING, "eval.score=none")
    assert again.executed == [] and "eval_score" not in again.record


def test_eval_gives_each_label_the_confusions_and_the_mistakes(tickets, say):
    status, table, _ = say("eval runs/a data.eval_path=test.csv")
    (result,) = record_of()["evaluations"]
    truth = [(row["Team"], TEAMS[row["Ticket text"].split()[-1]]) for row in read_csv("test.csv")]
    assert status == 0 and result["tuned"]["score"] == sum(a == b for a, b in truth) / 30 == 26 / 30
    assert re.search(r"sky +14 +100.0% +71.4% +83.3%", table) and "sky taken for water: 2 rows" in table
    assert re.search(r"interval from .* 70.3%\n.*interval to .* 94.7%", table)
    shown = words(part(page_of(Path("runs/a")), "evaluations"))
    assert "sky water works 2" in shown and "Item 60 is by the river sky water" in shown
    assert "test.csv" not in Path("runs/a/merged/README.md").read_text()
    for flags, is_there in (["--card"], True), ([], True), (["--no-card"], False), ([], False):
        assert say("eval runs/a data.path=test.csv", *flags)[0] == 0
        assert ("test.csv" in Path("runs/a/merged/README.md").read_text()) == is_there


@pytest.mark.shows("data.eval_shuffle")
def test_the_first_rows_are_called_so_and_a_sample_is_the_same_in_eval_and_in_a_run(tickets, say):
    _, table, said = say("eval runs/a data.path=test.csv data.eval_rows=9")
    assert "the start of test.csv (9 rows)" in table and "seems sorted" in said and "before training" not in said
    _, out, said = say("eval runs/a data.path=test.csv data.eval_rows=9 data.eval_shuffle=true --json")
    sample = read_lines(Path("runs/a", json.loads(out)["answers"]))
    assert "seems sorted" not in said and len({each["reference"] for each in sample}) == 3
    training = [each for each in TRAINING if "hold_out_by" not in each]
    settings = *training, "data.eval_path=test.csv", "data.eval_rows=9", "train.max_steps=1", "until=train"
    assert "the first 9 of 30 for evaluation" in say("", *tickets.overrides(*settings, "output=b"))[2]
    tickets.run(*settings, "data.eval_shuffle=true", "seed=3", "output=c")
    assert [each["prompt"] for each in read_lines("c/evaluations/held-out.jsonl")] == [x["prompt"] for x in sample]


def test_a_run_that_recorded_no_labels_gets_them_from_its_training_rows(tickets, say):
    tickets.run("data.path=train.csv", *COLUMNS, "train.max_steps=1", "output=runs/b", "until=train", "eval.score=none")
    # As earlier releases left it.
    Path("runs/b/run.json").write_text(json.dumps({k: v for k, v in record_of("runs/b").items() if k != "labels"}))
    write_rows("one.jsonl", [{"prompt": "Item 100 is by the cloud", "answer": "sky"}])
    assert json.loads(say("eval runs/b data.path=one.jsonl --json")[1])["metric"] == "exact match"
    assert say("eval runs/b data.path=one.jsonl --score choice")[0] == 0
    assert "likeliest of 3 labels" in say("predict runs/b data.path=test.csv --out o.csv --choice")[2]
    status, table, said = say("eval runs data.path=test.csv --score choice")
    lines = table.splitlines()
    assert (
        status == 0 and [line.split("  ")[0] for line in lines[2:4]] == ["runs/a", "runs/b"] and "warning" not in said
    )
    assert "86.7%" in lines[2] and "70.3% to 94.7%" in lines[2] and re.search(r"-\S+% +-\S+% to -\S+%$", lines[3])
    first, second = json.loads(say("eval runs/b runs/a data.path=test.csv --score choice --json")[1])
    assert second["against_best"]["mean"] == pytest.approx(second["tuned"]["score"] - first["tuned"]["score"])
    assert "differ in their rows or their scorer" in say("eval runs/a runs/b")[2]


@pytest.mark.slow
@pytest.mark.shows("eval.select_by", "eval.max_new_tokens")
def test_the_score_steers_early_stopping_and_the_best_checkpoint_also_after_a_kill(pipeline, monkeypatch, say):
    Path("mine.py").write_text(LENGTH)
    write_rows(pipeline.data, [{**row, "answer": "ok"} for row in chat_rows(30)])
    settings = "method=full train.lr=2e-2 train.max_steps=12 train.eval_every=1 train.early_stopping=3 until=train"
    settings = [*settings.split(), "eval.score=mine.py:length", "eval.max_new_tokens=4"]
    by_loss, run = pipeline.run(*settings), pipeline.run(*settings, "eval.select_by=score")
    scores = [line["eval_score"] for line in run.metrics]
    best = scores.index(max(scores)) + 1
    assert len(scores) == best + 3 < 12 == by_loss.record["training"]["exported_step"]
    assert (
        scores == [line["eval_score"] for line in by_loss.metrics][: len(scores)]
        and run.losses == by_loss.losses[: len(scores)]
    )
    assert run.record["eval_score"]["after"] == max(scores) and run.record["scoring"]["cut_off"]["base"] == 3
    settings.append("eval.select_by=score")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, best + 2, crash)
        pipeline.run(*settings, "cache=other", "output=resumed")
    resumed = pipeline.run(*settings, "cache=other", "output=resumed")
    assert [line["eval_score"] for line in resumed.metrics] == scores
    # Neither a shared recipe nor the run's folder can name the function.
    assert "score: ???" in say("share resumed")[1] and "--score mine.py:length" in say("eval resumed")[2]
    assert "needs a value for eval.score" in say("continue resumed train.max_steps=20")[2]
    Path("mine.py").rename("moved.py")
    moved = [*settings, "eval.score=moved.py:length", "until=tokenize"]
    assert pipeline.run(*moved).record["train_key"] == run.record["train_key"]
    Path("moved.py").write_text(LENGTH.replace("len(", "-len("))
    assert pipeline.run(*moved).record["train_key"] != run.record["train_key"]


@pytest.mark.shows("eval.regex")
def test_another_scorer_retrains_nothing_and_shows_no_other_scorers_curve(pipeline, capsys):
    first = pipeline.run("eval.score=rouge", "train.eval_every=1", "until=train")
    second = pipeline.run(r"eval.regex=Item (\d*[02468]) ", "train.eval_every=1", "until=train")
    assert all("eval_score" in line for line in first.metrics) and second.executed == []
    assert ["eval_score" in line for line in second.metrics] == [False, False, True]
    said = capsys.readouterr().err
    assert "no curve of the score" in said and "of 4 rows get no score" in said
    assert second.record["scoring"]["metric"] == r"same group of Item (\d*[02468]) "


@pytest.mark.slow
def test_tool_calls_are_asked_for_and_a_function_gets_messages(pipeline, say):
    turns = [assistant("", tool_calls=[call("get_weather", {"city": "Oslo"})]), tool("Rain"), assistant("Rain.")]
    rows = [{"messages": [user(row["question"]), *turns], "tools": TOOLS, "Level": 2} for row in chat_rows(12)]
    write_rows(pipeline.data, rows)
    settings = (
        "method=full train.lr=1e-2 train.max_steps=120 train.batch_size=1 data.eval_rows=2 output=run until=train"
    )
    record = pipeline.run(*settings.split(), "eval.score=tool_call").record
    assert record["eval_score"] == {"before": 0, "after": 1}
    assert record["scoring"]["parts"]["right names"] == {"base": 0, "tuned": 1}
    seen = []
    ftpipe.load("run").evaluate(
        score=lambda prompts, completions, level, **_: seen.append((prompts[0], completions[0])) or level
    )
    assert [each["role"] for each in seen[1][0]] == ["user", "assistant", "tool"] and seen[1][1] == [assistant("Rain.")]


def test_mistakes_in_scoring_are_explained_before_any_step(pipeline):
    Path("mine.py").write_text("open('ran', 'w').close()\ndef no(completions):\n    return [None] * len(completions)")
    for name, text in {
        "a": "eval: {score: 'mine.py:no'}",
        "b": "vars: {x: 'mine.py:no'}\neval: {score: '${vars.x}'}",
    }.items():
        Path(f"{name}.yaml").write_text(text)
        with pytest.raises(InputError, match="cannot be set by a recipe"):
            pipeline.run(f"+recipe={name}.yaml")
    assert not Path("ran").exists()
    write_rows("long.jsonl", [{"prompt": "a", "answer": "b " * 200}])
    for settings, message in {
        "eval.score=exakt": "Did you mean exact",
        "eval.score=gone.py:f": "Cannot read the scorer's file",
        "eval.score=mine.py:no": "returned None for every row",
        "eval.score=json": "No answer in the data can be scored",
        "eval.score=choice data.eval_path=long.jsonl": "needs answers that are labels",
        "eval.score=exact data.eval_rows=0": "no effect with data.eval_rows=0",
        "eval.score=exact eval.regex=a": "no effect with eval.score=exact",
        "eval.score=none eval.max_new_tokens=3": "writes no answers",
        "eval.select_by=score eval.score=none": "no effect with eval.score=none",
        "data.eval_shuffle=true": "picked at random anyway",
    }.items():
        with pytest.raises(InputError, match=message):
            pipeline.run(*settings.split())
    assert not [path for path in Path().rglob("metrics.jsonl") if path.read_text()]


def test_a_stream_is_evaluated_though_the_run_has_no_max_steps(pipeline, say):
    pipeline.run("output=run", "until=train", "train.epochs=0.1")
    write_rows("other.jsonl", chat_rows(49)[40:])
    status, out, _ = say("eval run data.path=other.jsonl data.streaming=true data.eval_rows=5 --score none --json")
    assert status == 0 and json.loads(out)["rows"] == 5
