"""Held-out means unseen: twins stay on one side, the split follows content, and what was trained on is not scored."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ftpipe
from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.data.hold_out import evaluated_rows
from ftpipe.data.row_digests import prefix_digests
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import RowError
from ftpipe.stages import split
from tests.data.labelling import save_model
from tests.data.reading import bounded, texts
from tests.stages.test_data_stages import Stages
from tests.support import chat_rows, write_rows

pytestmark = pytest.mark.usefixtures("workspace")
STREAM = "data.streaming=true", "train.max_steps=1000"
QUICK = "until=train", "train.max_steps=9", "train.lr=1e-3", "eval.score=none"


def asked(numbers):
    return [{"prompt": f"Code {number}?", "answer": str(number * 7 % 100)} for number in numbers]


def turns(*contents):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]}


def sides(rows, *overrides):
    """The training rows and the held-out rows, each as the texts of its messages."""
    write_rows("data.jsonl", rows)
    found = bounded("data.path=data.jsonl", *overrides)
    return texts(found.train, 10**6), texts(found.evaluation, 10**6) if found.evaluation else []


def prompts(rows):
    return {"".join(row[0].lower().split()) for row in rows}


SPELLINGS = "Code {}?", "code  {} ?", " CODE {}?\n"
TWINS = {
    "copies": (asked(range(50)) * 3, ()),
    "spellings": ([{"prompt": each.format(n), "answer": each} for n in range(50) for each in SPELLINGS], ()),
    "pairs": (
        [{"prompt": f"Code {n % 50}?", "chosen": f"Good {n}", "rejected": "Bad"} for n in range(150)],
        ("objective=dpo",),
    ),
    "ratings": ([{**row, "label": good} for row in asked(range(50)) for good in (0, 1, 1)], ("objective=kto",)),
    "logs": ([turns(*[f"Chat {n}", "a", "b", "c", "d", "e"][:size]) for n in range(50) for size in (2, 4, 6)], ()),
}


@pytest.mark.parametrize("size", [(), ("data.eval_rows=7",)])
@pytest.mark.parametrize("kind", TWINS)
def test_twins_stay_on_one_side(kind, size):
    rows, overrides = TWINS[kind]
    train, held = sides(rows, *overrides, *size)
    assert len(train) + len(held) == 150 and 6 <= len(held) <= 30
    assert not prompts(train) & prompts(held)
    assert len(prompts(held[: len(held) // 3])) == len(held) // 3


def test_rows_that_share_a_prompt_are_told_apart_by_what_follows():
    train, held = sides([{"prompt": "Write a poem", "answer": f"Poem {n % 100}"} for n in range(200)])
    assert 10 <= len(held) <= 40 and not set(train) & set(held)
    logs = [turns(*["Hi", "Hello", f"Topic {n}", "a", "b", "c"][:size]) for n in range(60) for size in (2, 4, 6)]
    train, held = sides(logs)
    assert 9 <= len(held) <= 36 and not {row[2] for row in held} & {row[2] for row in train if row[2:]}


def test_a_frequent_prompt_among_others_is_trained_on_whole():
    train, held = sides([{"prompt": "Poem", "answer": str(n)} for n in range(60)] + asked(range(140)))
    assert held and "poem" not in prompts(held) and len(train) + len(held) == 200


@pytest.mark.parametrize("seed", range(3))
def test_sorting_and_adding_rows_moves_none_across(seed):
    rng = random.Random(seed)
    rows = asked(rng.sample(range(10**6), 700))
    train, held = sides(rows[:500], f"seed={seed}")
    rng.shuffle(rows)
    later_train, later_held = sides(rows)
    assert set(held) <= set(later_held) and set(train) <= set(later_train) and 45 < len(later_held) < 95


def test_beyond_the_cap_added_rows_never_hold_out_a_training_row(monkeypatch):
    monkeypatch.setattr("ftpipe.data.hold_out.MOST_HELD_OUT", 20)
    (train, held), (_, later_held) = sides(asked(range(400))), sides(asked(range(600))[::-1])
    assert len(held) == len(later_held) == 20 and not set(train) & set(later_held)


def test_small_data_holds_something_out_and_a_short_run_evaluates_a_part():
    assert [bool(sides(asked(range(size)))[1]) for size in (9, 10, 12)] == [False, True, True]
    assert [evaluated_rows(rows) for rows in (8, 3000, 10**6, None)] == [64, 300, 1000, 1000]
    write_rows("data.jsonl", asked(range(1500)))
    short, whole = bounded("data.path=data.jsonl", "train.max_steps=2"), bounded("data.path=data.jsonl")
    assert (short.eval_target, short.held_out) == (64, whole.held_out) and whole.held_out > 120


def test_a_filter_and_weights_leave_twins_together():
    write_rows("other.jsonl", [{**row, "keep": 1} for row in asked(range(100))])
    rows = [{**row, "keep": number % 2} for number, row in enumerate(asked(range(200)))]
    train, held = sides(
        rows, "data.path=[{path:data.jsonl,weight:1},{path:other.jsonl,weight:3}]", "data.filter.keep=1"
    )
    kept = {f"code{number}?" for number in range(1, 200, 2)}
    assert held and not prompts(train) & prompts(held) & kept
    assert all(int(row[0][5:-1]) < 100 or prompts([row]) <= kept for row in held)


def test_a_document_is_held_out_whole(monkeypatch):
    monkeypatch.setattr("ftpipe.data.sources.readers._PIECE_CHARACTERS", 40)
    Path("docs").mkdir()
    for name in "abcde":
        Path("docs", f"{name}.txt").write_text("".join(f"{name} has the line {line}.\n" for line in range(20)))
    found = bounded("data.path=docs")
    train, held = ({piece[0] for piece in texts(feed)} for feed in (found.train, found.evaluation))
    assert len(held) == 1 and len(train) == 4 and found.held_out > 1
    assert bounded("data.path=docs/a.txt").held_out


def test_an_image_is_part_of_the_prompt_by_its_content():
    for name, content in {"a": b"one", "b": b"one", "c": b"two"}.items():
        Path(f"{name}.png").write_bytes(content)
    rows = [{"prompt": "What?", "answer": name, "image": f"{name}.png"} for name in "abc"]
    shape = Shape({"prompt": "prompt", "answer": "answer", "images": "image"}, detected=False)
    a, b, c = (prefix_digests(shape.read(row), "")[0] for row in rows)
    assert a == b != c


@pytest.mark.parametrize("detected", [True, False])
def test_the_quick_reader_of_plain_rows_agrees_with_the_full_one(detected):
    rng, shape = random.Random(0), Shape({"prompt": "Question", "answer": "answer"}, detected)
    values = ["Hi", " Hi \n", "", " ", "<image> a", "<think>a</think>b", "a.png", 3, None, {"a": 1}, '{"a": 1}']
    values += ['[{"role": "user", "content": "Hi"}]', "Human: a\n\nAssistant: b"]

    def outcome(read):
        try:
            return read()
        except RowError as error:
            return str(error)

    for _ in range(1500):
        names = "question", "answer", rng.choice(["id", "id", "system", "image", "reasoning", "input"])
        row = {name: rng.choice(values) for name in names}
        assert outcome(partial(shape.read, row)) == outcome(lambda row=row: shape.read_with_leftovers(row)[0])


def test_digests_are_those_that_run_folders_have_stored():
    shape = Shape({"prompt": "prompt", "answer": "answer"}, detected=False)
    assert prefix_digests(shape.read(asked([1])[0]), "")[0] == 192601550969288785


@pytest.mark.parametrize("mode", [(), STREAM])
def test_where_only_a_sample_is_read_training_drops_the_twins(mode, monkeypatch):
    for name, value in {"_MOST_ROWS_READ": 100, "_SAMPLE_ROWS": 60, "_STREAM_SAMPLE_ROWS": 60}.items():
        monkeypatch.setattr(split, name, value)
    save_model("model")
    write_rows("data.jsonl", chat_rows(80) * 3)
    whole = Stages(*mode)
    held, counts = whole.texts("evaluation"), whole.tokenized.counts
    assert held and not set(held) & set(whole.texts())
    assert counts["dropped"] == {"held_out_twin": 3 * len(set(held)) - len(held)}
    assert Stages(*mode, "train.max_steps=10", "cache=other").ids() == whole.ids()[:80]


@pytest.mark.shows("data.hold_out_by")
def test_by_position_twins_cross_and_are_counted():
    save_model("model")
    write_rows("data.jsonl", chat_rows(20) * 5)
    stages = Stages("data.hold_out_by=position")
    assert len(stages.tokenized.evaluation) == 10 and "10 of 10 evaluation rows overlap" in stages.warnings


def test_evaluation_data_loses_the_rows_that_are_trained_on():
    save_model("model")
    rows = chat_rows(46)
    write_rows("data.jsonl", rows[:40])
    twin = {"question": rows[5]["question"].upper(), "answer": "Another."}
    write_rows("eval.jsonl", [rows[0], *rows[40:43], twin, rows[39], *rows[43:]])
    write_rows("clean.jsonl", rows[40:])
    stages, clean = Stages("data.eval_path=eval.jsonl"), Stages("data.eval_path=clean.jsonl")
    assert stages.ids("evaluation") == clean.ids("evaluation") and "3 of 9 evaluation rows overlap" in stages.warnings
    assert texts(stages.tokenized.evaluation_feed) == texts(clean.tokenized.evaluation_feed)
    assert Stages("data.eval_path=eval.jsonl", "train.shuffle=false", "train.max_steps=1").tokenized.overlap == 2


def test_a_run_is_never_scored_on_what_it_or_its_ancestors_trained_on(pipeline, monkeypatch, capsys):
    rows = chat_rows(200)
    write_rows("data.jsonl", rows[:36])
    pipeline.run(*QUICK, "data.eval_rows=0", "output=first")
    write_rows("second.jsonl", rows[36:76])
    second = pipeline.run(*QUICK, "model.name=first", "data.path=second.jsonl", "output=second")
    held = {rows[36 + number]["question"] for number in np.load("second/split.npz")["held_out"]}
    assert len(held) == second.record["split"]["held_out"] > 0

    write_rows("all.jsonl", rows[::-1])
    chained = bounded("model.name=second", "data.path=all.jsonl", "data.eval_rows=150")
    unseen = held | {row["question"] for row in rows[76:]}
    assert {row[0] for row in texts(chained.evaluation)} == unseen
    # Without stored digests, as after 0.1.0, they are read from the data while it is there.
    for name in ("first", "second"):
        Path(name, "split.npz").rename(f"{name}.npz")
    again = bounded("model.name=second", "data.path=all.jsonl", "data.eval_rows=150", "cache=other")
    assert {row[0] for row in texts(again.evaluation)} == unseen
    write_rows("data.jsonl", rows[:37])
    lost = Stages("model.name=second", "data.path=all.jsonl", "cache=third")
    assert "It is not known which rows first trained on" in lost.warnings
    Path("second.npz").rename("second/split.npz")

    Path("splits").mkdir()
    write_rows("splits/train.jsonl", rows[:8])
    write_rows("splits/test.jsonl", rows[30:36] + rows[100:105])

    def evaluated(*overrides):
        assert main(["eval", "second", "--score=none", "--json", *overrides]) == 0
        result = json.loads(capsys.readouterr().out)
        return result["data"], result["rows"], result["overlap"]

    assert evaluated("data.path=splits") == ("splits (test)", 5, 6)
    assert evaluated("data.path=splits", "data.split=train") == ("splits, with 8 rows that it was trained on", 8, 8)
    with ftpipe.load("second") as model, pytest.raises(InputError, match="trained on every row"):
        model.evaluate(rows[:8], score="none")

    # Another rule leaves the run, and its continuation, on their own rows.
    monkeypatch.setattr(split, "VERSION", 0)
    monkeypatch.setattr("ftpipe.data.hold_out._LOT_FACTOR", np.uint64(12345))
    repeated = pipeline.run(*QUICK, "model.name=first", "data.path=second.jsonl", "output=second")
    assert repeated.record["stages"]["train"]["status"] == "cached"
    assert main(["continue", "second", "train.max_steps=10", "until=train", "output=longer"]) == 0
    assert np.array_equal(np.load("longer/split.npz")["held_out"], np.load("second/split.npz")["held_out"])
