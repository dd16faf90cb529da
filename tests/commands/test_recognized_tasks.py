"""What a run scores without being asked, and a classifier's labels, baseline and confidence."""

import json
import math
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ftpipe
from ftpipe import FtpipeError, InputError
from tests.commands.labelled import SYSTEM, TEAMS, Plain, read_csv, read_lines, record_of, save_csv
from tests.data.labelling import TOOLS, assistant, call, tool, user
from tests.reports.pages import page_of, part, words
from tests.support import chat_rows, write_rows

QUICK = "until=train", "train.max_steps=2", "train.show_answers=0"


def test_a_plain_run_on_two_columns_is_a_classifier_whose_score_is_that_of_predict(pipeline, say):
    teams = ["sky", "sky", "water", "water works"]
    save_csv("t.csv", [{"message": f"Item {at} is here", "team": teams[at % 4]} for at in range(60)])
    settings = "data.path=t.csv", "data.eval_rows=12", "train.eval_every=1", "output=run", "train.max_steps=2"
    status, out, said = say("", *pipeline.overrides(*settings))
    record, scored = record_of("run"), read_lines("run/evaluations/held-out.jsonl")
    share = sum(each["reference"] == "sky" for each in scored) / len(scored)
    assert status == 0 and "message → team (assumed" in said and record["labels"] == sorted(set(teams))
    assert record["scoring"]["baseline"] == {"label": "sky", "score": share}
    assert f"sky, would score {share:.1%}" in out + said
    assert f"against {share:.1%}" in Path("run/adapter/README.md").read_text()
    assert "always sky, the most common label" in say("eval run")[1]
    first = read_lines("run/metrics.jsonl")[0]
    assert (
        "eval_loss" in first
        and "eval_score" not in first
        and "no curve" not in say("", *pipeline.overrides(*settings))[2]
    )

    save_csv("new.csv", [{"customer": "Ada", "message": each["prompt"]} for each in scored])
    assert say("predict run data.path=new.csv --out o.csv")[0] == 0
    assert [row["prediction"] for row in read_csv("o.csv")] == [each["tuned"] for each in scored]
    said = say("predict run data.path=new.csv --out o.csv --no-choice --max-new-tokens 3")[2]
    assert "To train on them" not in said and {row["prediction"] for row in read_csv("o.csv")}.isdisjoint(teams)


def test_a_classifier_without_held_out_rows_has_labels_and_is_calibrated_by_eval(tickets, say):
    record = tickets.run("data.path=train.csv", "data.eval_rows=0", "output=run", *QUICK).record
    assert record["labels"] == sorted(TEAMS.values()) and "scoring" not in record
    with ftpipe.load("run") as model:
        assert model.predict(["Zzz?"])[0] in TEAMS.values()
        with pytest.raises(InputError, match=f"ftpipe eval {Path('run').absolute()} --score choice data.path="):
            model.predict(["Zzz?"], confidence=True)
        assert say("eval run --score choice data.path=test.csv")[0] == 0
        assert 0 < model.predict(["Zzz?"], confidence=True)[0]["confidence"] < 0.7


def test_the_confidence_is_the_calibrated_probability_that_transformers_gives(tickets, say):
    texts, fitted = ["Item 7 is by the river", "Zzz?", ""], record_of()["scoring"]["calibration"]
    write_rows("in.jsonl", [{"prompt": each} for each in texts])
    for suffix in ("csv", "parquet"):
        assert say(f"predict runs/a data.path=in.jsonl --out o.{suffix} --confidence")[0] == 0
    *rows, blank = pq.read_table("o.parquet").to_pylist()
    plain = Plain("runs/a/merged", SYSTEM)
    for row in rows:
        probability = math.exp(plain.log_prob(row["prompt"], row["prediction"]))
        odds = (probability / (1 - probability)) ** fitted["slope"] * math.exp(fitted["bias"])
        assert row["confidence"] == pytest.approx(
            odds / (1 + odds) * (fitted["rows"] + 0.5) / (fitted["rows"] + 1), abs=1e-3
        )
    assert blank["confidence"] is None and rows[0]["confidence"] > 0.9
    assert [row["confidence"] for row in read_csv("o.csv")] == [*(str(row["confidence"]) for row in rows), ""]
    with ftpipe.load("runs/a") as model:
        found = model.predict(texts[:2], confidence=True)
    assert found == [{"prediction": row["prediction"], "confidence": row["confidence"]} for row in rows]
    assert f"{fitted['coverage'][0]['threshold']} 100% 100%" in words(part(page_of(Path("runs/a")), "scores"))
    for arguments, message in {
        "runs/a --no-choice": "cannot also write freely",
        "runs/a eval.labels=[sky,sea]": "not been calibrated",
        f"{tickets.model}": "needs a run that was trained to give labels",
    }.items():
        status, _, said = say(f"predict {arguments} data.path=in.jsonl --out o.csv --confidence")
        assert status == 2 and message in said


def calling(at):
    turns = [assistant("", tool_calls=[call("get_weather", {"city": f"C{at}"})]), tool("Rain"), assistant("Rain.")]
    return {"messages": [user(f"And in C{at}?"), *turns], "tools": TOOLS}


@pytest.mark.parametrize(
    ("row", "metric"),
    [
        (lambda at: {"prompt": f"{at} + 1?", "answer": f"{at} + 1 = {at + 1}\n#### {at + 1}"}, "same number"),
        (lambda at: {"prompt": f"Item {at}", "answer": json.dumps({"n": at})}, "equal JSON"),
        (calling, "same tool calls"),
        (lambda at: {"prompt": f"Item {at}", "answer": f"Town{at}"}, None),
    ],
)
def test_a_plain_run_scores_only_answers_that_can_be_right_or_wrong(pipeline, capsys, row, metric):
    write_rows(pipeline.data, map(row, range(16)))
    record = pipeline.run(*QUICK, "data.eval_rows=2").record
    assert record.get("scoring", {}).get("metric") == metric and "labels" not in record
    assert ("held-out score" in capsys.readouterr().err) == bool(metric)


def test_scores_that_nobody_asked_for_are_bounded_and_fail_no_run(pipeline, capsys, monkeypatch):
    rows = [{**row, "answer": str(at)} for at, row in enumerate(chat_rows(60))]
    write_rows(pipeline.data, rows[:20])
    settings = *QUICK, f"data.eval_path={write_rows('eval.jsonl', rows[20:])}"
    monkeypatch.setattr("ftpipe.stages.evaluation._DEFAULT_NEW_TOKENS", 1)
    scoring = pipeline.run(*settings).record["scoring"]
    assert (scoring["scored_rows"], scoring["sampled_from"]) == (32, 40) and "32 of the 40" in capsys.readouterr().err
    assert pipeline.run(*settings, "eval.score=auto").record["scoring"]["scored_rows"] == 40

    def fail(*_):
        raise FtpipeError("Out of memory.")

    monkeypatch.setattr("ftpipe.inference.loaded_model.LoadedModel.generate", fail)
    record = pipeline.run(*settings).record
    assert record["status"] == "done" and "scoring" not in record and "not scored" in capsys.readouterr().err


def test_a_run_that_steers_by_its_score_keeps_its_scorer_when_the_rule_changes(pipeline, monkeypatch):
    write_rows(pipeline.data, [{**row, "answer": str(at)} for at, row in enumerate(chat_rows(20))])
    settings = *QUICK, "eval.select_by=score", "train.result=best", "train.eval_every=1", "output=run"
    with monkeypatch.context() as patch:
        patch.setattr("ftpipe.stages.evaluation.scorer_suiting", lambda _: None)
        pipeline.run(*settings)
    again = pipeline.run(*settings)
    assert again.record["scoring"]["metric"] == "exact match" and all("eval_score" in line for line in again.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["device=mlx", "engine=fsdp"])
def test_another_backend_or_an_engine_gives_the_same_confidence(tickets, setting):
    texts = ["Item 7 is by the river", "Zzz?"]
    write_rows("in.jsonl", [{"prompt": each} for each in texts])
    done = tickets.command("predict", "runs/a", "data.path=in.jsonl", "--out=o.jsonl", "--confidence", setting)
    assert done.returncode == 0, done.stderr
    with ftpipe.load("runs/a") as model:
        expected = [each["confidence"] for each in model.predict(texts, confidence=True)]
    assert [each["confidence"] for each in read_lines("o.jsonl")] == pytest.approx(expected, abs=2e-3)
