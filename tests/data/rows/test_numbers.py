"""Numbers are trained as their writer meant them."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftpipe.data.rows.row_types import Pretokenized
from tests.data.reading import read, refusal
from tests.data.rows.test_fields import offered
from tests.data.rows.test_shapes import shaped
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("workspace")
SPELLINGS = [
    "3.10",
    "1e3",
    "1.50E-7",
    "0.1234567890123456789012",
    "123456789012345678901234567890",
    '{"é": [1.50, null]}',
]


@pytest.mark.parametrize("layout", ["{}\n", "[\n{}\n]"], ids=["lines", "array"])
def test_a_json_number_keeps_its_spelling(layout):
    rows = [f'{{"question": {each}, "answer": {each}}}' for each in SPELLINGS]
    Path("a.json").write_text(layout.format((",\n" if "[" in layout else "\n").join(rows)), encoding="utf-8")
    assert read("a.json") == [(each, each) for each in SPELLINGS]


def test_so_does_one_in_a_message_or_a_template():
    Path("a.jsonl").write_text('{"messages": [{"role": "user", "content": 3.10}], "v": 2.50}')
    assert read("a.jsonl") == [("3.10",)] and read("a.jsonl", "data.columns.text=v{v}") == ["v2.50"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_whole_numbers_saved_as_floats_are_asked_about(name):
    rows = [{"question": "Q", "answer": answer} for answer in (3.0, None, -40.0)]
    Path("a.csv").write_text("question,answer\nQ,3.0\nQ,\nQ,-40.0\n")
    write_rows("a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    whole, as_written = offered(refusal(name))
    assert [answer for _, answer in read(name, *whole)] == ["3", "", "-40"]
    assert [answer for _, answer in read(name, *as_written)] == ["3.0", "", "-40.0"]


def test_named_columns_are_asked_about_too_and_other_numbers_are_not():
    write_rows(
        "a.jsonl", [{"legs": 3.0, "weight_kg": 2.0, "price": 4.0}, {"legs": 4.0, "weight_kg": 1.0, "price": 2.5}]
    )
    whole, _ = offered(refusal("a.jsonl", "data.columns.prompt={Legs} legs?", "data.columns.answer=price"))
    assert read("a.jsonl", *whole) == [("3 legs?", "4.0"), ("4 legs?", "2.5")]
    assert read("a.jsonl", "data.columns.text={price:.0f} or {price:.2f}") == ["4 or 4.00", "2.5 or 2.50"]


def test_ids_and_masks_may_be_floats_if_they_are_whole():
    masks = [1.0, 1.0, 0.0], [1.0, 0.5, 0.0]
    whole, broken = shaped(*({"input_ids": [1, 4.0, 0], "attention_mask": mask} for mask in masks))
    assert whole == Pretokenized([1, 4], [True, True]) and type(whole.ids[1]) is int
    assert "attention_mask must be a list of whole numbers" in broken
