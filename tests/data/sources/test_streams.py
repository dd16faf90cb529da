import json
from collections import Counter
from pathlib import Path

import pytest

from tests.data.reading import bounded, pairs, refusal, texts
from tests.support import chat_rows, write_rows

pytestmark = pytest.mark.usefixtures("workspace")

ROWS = chat_rows(700)
STREAM = ("data.streaming=true", "train.max_steps=2")


@pytest.mark.shows("data.streaming")
def test_a_stream_never_reads_what_training_does_not_reach():
    write_rows("parts/a.jsonl", ROWS)
    Path("parts/b.json").write_text("[this file cannot be read")
    assert "b.json, line 1" in refusal("parts")
    found = bounded("data.path=parts", *STREAM, "train.shuffle=false", "data.eval_rows=0")
    assert (found.train.length, texts(found.train, 16)) == (None, pairs(ROWS[:16]))


@pytest.mark.shows("data.shuffle_buffer")
def test_a_seeded_buffer_shuffles():
    write_rows("a.jsonl", ROWS)

    def order(*more):
        feed = bounded("data.path=a.jsonl", *STREAM, "data.eval_rows=0", *more).train
        return [int(answer.split()[1]) for _, answer in texts(feed)]

    small = order("data.shuffle_buffer=10")
    assert small != sorted(small) == list(range(700))
    assert all(row < position + 10 for position, row in enumerate(small))
    assert max(order()[:20]) > 300
    assert small == order("data.shuffle_buffer=10", "cache=other", "train.max_steps=9")
    assert small != order("data.shuffle_buffer=10", "seed=1")


@pytest.mark.parametrize("name", ["a.jsonl", "one-line.json"])
def test_a_stream_does_not_train_on_its_held_out_rows(name):
    write_rows(name, ROWS) if name == "a.jsonl" else Path(name).write_text(json.dumps(ROWS))
    found = bounded(f"data.path={name}", *STREAM, "data.eval_rows=5")
    assert texts(found.evaluation) == texts(bounded(f"data.path={name}", "data.eval_rows=5").evaluation)
    assert sorted(texts(found.train) + texts(found.evaluation)) == sorted(pairs(ROWS))
    found = bounded(f"data.path={name}", *STREAM, "data.eval_rows=5", "data.hold_out_by=position")
    assert texts(found.evaluation) == pairs(ROWS[:5])
    assert sorted(texts(found.train)) == sorted(pairs(ROWS[5:]))


def test_damaged_stored_rows_are_read_again():
    write_rows("a.jsonl", ROWS)
    first = texts(bounded("data.path=a.jsonl", *STREAM).train)
    # The check of the data has stored its rows too.
    blocks = list(Path(".ftpipe/streams").glob("*/00000001.json"))
    assert len(blocks) == 2
    for block in blocks:
        block.write_text(block.read_text().replace("Item", "Atom"))
    assert texts(bounded("data.path=a.jsonl", *STREAM).train) == first


def test_a_streams_range_counts_from_the_start():
    assert "must count rows from the start" in refusal(write_rows("a.jsonl", ROWS), *STREAM, "data.split=train[:10%]")


@pytest.mark.shows("data.path")
@pytest.mark.parametrize("mode", [(), (*STREAM, "data.shuffle_buffer=1")])
def test_a_mixture_follows_its_weights_and_each_source_keeps_its_own_shape(mode):
    write_rows("large.jsonl", ROWS[:90])
    Path("small.csv").write_text("ask,say\n" + "".join(f"small {number},yes\n" for number in range(10)))
    mixture = "[{path:large.jsonl,weight:3},{path:small.csv,weight:1,columns:{prompt:ask,answer:say}}]"
    rows = texts(bounded(f"data.path={mixture}", "data.eval_rows=0", *mode).train)
    assert Counter(answer == "yes" for _, answer in rows[:40]) == {False: 30, True: 10}
    seen = Counter(rows)
    assert [seen[row] for row in pairs(ROWS[:90])] == [1] * 90
    assert [seen[f"small {number}", "yes"] for number in range(10)] == [3] * 10
