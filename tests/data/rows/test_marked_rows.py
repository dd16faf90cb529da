"""Rows that a column marks as test rows are evaluated on, and never trained on."""

import pytest

import ftpipe
from ftpipe import InputError
from ftpipe.stages import split
from tests.data.reading import bounded, read, texts
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("workspace")
NAMED = "data.columns.prompt=question", "data.columns.answer=answer"


def rows_with(training, test, is_test, rows=30):
    return [{"question": f"Q{at}?", "answer": f"A{at}", **(test if is_test(at) else training)} for at in range(rows)]


def numbers(feed):
    return sorted(int(answer[1:]) for _, answer in texts(feed))


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ({"split": "train"}, {"split": "test"}),
        ({"Set": "Training"}, {"Set": "Validation"}),
        ({"subset": "algebra"}, {"subset": "val2014"}),
        ({"fold": 1}, {"fold": "holdout"}),
        ({}, {"partition": "dev"}),
        ({"verwendung": "train"}, {"verwendung": "test"}),
        ({"remark": ""}, {"remark": "test"}),
        ({"is_test": False}, {"is_test": True}),
        ({"in_test_set?": "No"}, {"in_test_set?": "Yes"}),
        ({"used_for_testing": False}, {"used_for_testing": True}),
        ({"is_train": "1"}, {"is_train": "0"}),
        ({"extra_info": {"split": "train"}}, {"extra_info": {"split": "test"}}),
    ],
    ids=str,
)
def test_marked_rows_are_the_held_out_ones_whatever_the_column_is_called(training, test):
    write_rows("a.jsonl", rows_with(training, test, lambda at: at % 5 == 0))
    for columns in ((), NAMED):
        found = bounded("data.path=a.jsonl", *columns)
        assert numbers(found.evaluation) == list(range(0, 30, 5))
        assert numbers(found.train) == [at for at in range(30) if at % 5]
        assert f"the column {next(iter(test)).lower()} marks test rows" in found.summary


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({"team": "sales"}, {"team": "dev"}),
        ({"status": ""}, {"status": "valid"}),
        ({"fold": 0}, {"fold": 1}),
        ({"test": 2}, {"test": 1}),
        ({"system": ""}, {"system": "test"}),
    ],
    ids=str,
)
def test_other_columns_mark_nothing(usual, other):
    found = bounded(f"data.path={write_rows('a.jsonl', rows_with(usual, other, lambda at: at % 2))}")
    assert not found.split.mark and found.held_out <= 6


def test_a_mark_is_no_class():
    rows = [{"text": f"Ticket {at}", "team": "ab"[at % 2], "set": "train" if at else "test"} for at in range(20)]
    assert texts(bounded(f"data.path={write_rows('a.jsonl', rows)}").evaluation) == [("Ticket 0", "a")]
    assert read(write_rows("b.jsonl", [{"text": row["text"], "set": row["set"]} for row in rows]))[1] == "Ticket 1"


def test_they_are_found_at_the_end_of_a_file_too_large_to_read_for_the_split(monkeypatch):
    monkeypatch.setattr(split, "_MOST_ROWS_READ", 100)
    monkeypatch.setattr(split, "_SAMPLE_ROWS", 20)
    write_rows("a.jsonl", rows_with({"use": "train"}, {"use": "test"}, lambda at: at >= 1497, 1500))
    assert numbers(bounded("data.path=a.jsonl").evaluation) == [1497, 1498, 1499]


def test_more_evaluation_rows_than_are_marked_are_held_out_of_the_rest():
    write_rows("a.jsonl", rows_with({"split": "train"}, {"split": "test"}, lambda at: at < 2))
    found = bounded("data.path=a.jsonl", "data.eval_rows=5")
    assert numbers(found.evaluation)[:2] == [0, 1] and (found.held_out, found.train.length) == (5, 25)


@pytest.mark.parametrize(
    "settings",
    [
        "data.eval_rows=0 train.epochs=1",
        "data.eval_path=b.jsonl train.epochs=1",
        "data.streaming=true train.max_steps=99",
    ],
)
def test_no_other_way_of_evaluating_trains_them(pipeline, settings, monkeypatch):
    monkeypatch.setattr(split, "_STREAM_SAMPLE_ROWS", 5)
    write_rows(pipeline.data, rows_with({"split": "train"}, {"split": "test"}, lambda at: at >= 26))
    write_rows("b.jsonl", [{"question": "Other?", "answer": "Yes.", "split": "test"}])
    pipeline.base = [each for each in pipeline.base if not each.startswith(("data.eval_rows", "train.max_steps"))]
    counts = pipeline.run("until=tokenize", *settings.split()).record["data"]
    assert (counts["usable"], counts["dropped"]) == (26, {"test_row": 4})


@pytest.mark.shows("data.test_rows")
def test_a_file_of_only_test_rows_can_be_scored_and_is_trained_on_only_by_choice(pipeline):
    write_rows(pipeline.data, rows := rows_with({}, {"split": "test"}, lambda at: True, 12))
    for more in ((), ("data.eval_rows=0",)):
        with pytest.raises(InputError, match=r"add data\.test_rows=train"):
            pipeline.run("until=tokenize", *more)
    chosen = "data.test_rows=train", "data.eval_rows=0", "train.max_steps=99"
    assert pipeline.run("until=tokenize", *chosen).record["data"]["usable"] == 12
    assert ftpipe.load(str(pipeline.model), ["device=cpu"]).evaluate(rows, score="none")["rows"] == 12
