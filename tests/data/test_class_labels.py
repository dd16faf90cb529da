"""Which answers are a closed set of labels, and which files plainly hold texts with their labels."""

import json
import random
from types import SimpleNamespace

import pytest

from ftpipe import InputError
from ftpipe.data.class_labels import find_labels
from ftpipe.data.rows.column_detection import detect_prompt, detect_shape
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import RowFilter


def are_classes(answers, column="answer", prompt="What about it?"):
    shape = Shape({"prompt": "prompt", "answer": column}, detected=False)
    records = ({"prompt": prompt.format(each), column: each} for each in answers)
    rows = (SimpleNamespace(shape=shape, payload=json.dumps(each).encode()) for each in records)
    return find_labels(rows, RowFilter(None)).are_classes


@pytest.mark.parametrize("seed", range(5))
def test_many_labels_in_few_rows_are_classes_and_names_or_quantities_are_not(seed):
    draw = random.Random(seed)

    def drawn(form, kinds, rows=300, weights=None):
        return [form.format(each) for each in draw.choices(range(kinds), weights, k=rows)]

    assert are_classes(drawn("card_problem_{}", 77)) and are_classes(drawn("Problem {}", 77, 150), "category")
    assert (
        are_classes(drawn("Team {}", 4, 40)) and are_classes(drawn("{}", 5)) and are_classes(drawn("{}", 77), "label")
    )
    assert are_classes(drawn("team {}", 3), prompt="team 0, team 1 or team 2?")
    assert not are_classes(drawn("Town{}", 77))
    assert not are_classes(drawn("town{}", 500, weights=[1 / rank for rank in range(1, 501)]))
    assert not are_classes(drawn("Town{}", 8), prompt="Where did I go? I flew to {}.")
    assert not are_classes(drawn("{}", 20)) and not are_classes(drawn('{{"kind": {}}}', 3), "label")
    assert not are_classes(drawn("<think>It seems so.</think>kind_{}", 3)) and not are_classes(["yes"] * 50)


def columns_of(records):
    return detect_shape(records[:100], None, None, "a.csv", [json.dumps(each).encode() for each in records[100:]])


@pytest.mark.parametrize(("text", "label"), [("text", "category"), ("message", "team"), ("body", "who")])
def test_texts_beside_their_labels_need_no_columns_also_in_a_sorted_file(text, label):
    records = [{"id": at, label: f"kind {at // 120}", text: f"Item {at} is late"} for at in range(300)]
    shape = columns_of(records)
    assert shape.columns == {"prompt": text, "answer": label} and f"assumed, since {label}" in shape.describe()
    assert detect_prompt(records[::3], None, None, "a.csv").columns == {"prompt": text}


def test_other_files_of_two_columns_are_not_taken_for_labels():
    for other in ("source", "title"):
        assert columns_of([{"text": f"Line {at}", other: f"{at % 3}"} for at in range(30)]).columns == {"text": "text"}
    assert not columns_of([{"text": f"{at} " + "word " * 500, "genre": f"{at % 3}"} for at in range(30)]).is_assumed
    with pytest.raises(InputError, match="no columns that ftpipe knows"):
        columns_of([{"english": f"Line {at}", "german": f"Zeile {at}"} for at in range(30)])
