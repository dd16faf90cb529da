"""Tables as pandas and spreadsheets save them: with an index, merged cells, grouped columns or no quoting."""

import csv
import json
import re
import shlex
from pathlib import Path

import openpyxl
import pandas
import pytest

from tests.data.reading import bounded, pairs, read, refusal, texts
from tests.support import chat_rows

pytestmark = pytest.mark.usefixtures("workspace")
ROWS = chat_rows(30)
TRAIN, TEST = pandas.DataFrame(ROWS[:22]), pandas.DataFrame(ROWS[22:])
JOINED = pandas.concat({"train": TRAIN, "test": TEST})


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("table", [JOINED, JOINED.rename_axis(["split", None])], ids=["unnamed", "named"])
def test_test_rows_that_the_index_marks_are_held_out(name, table):
    (table.to_csv if name == "a.csv" else table.to_excel)(name)
    found = bounded(f"data.path={name}")
    assert sorted(texts(found.evaluation)) == sorted(pairs(ROWS[22:]))
    assert sorted(texts(found.train)) == sorted(pairs(ROWS[:22]))


def test_a_few_other_words_do_not_hide_a_marking_column():
    pandas.DataFrame(ROWS).assign(use=["unsure", "skip"] + ["train"] * 20 + ["test"] * 8).to_csv("a.csv", index=False)
    assert sorted(texts(bounded("data.path=a.csv").evaluation)) == sorted(pairs(ROWS[22:]))


def test_a_cell_that_is_merged_over_rows_counts_for_each():
    rows = [{"question": f"Q{at}", "answer": f"A{at // 3}"} for at in range(9)]
    pandas.DataFrame(rows).assign(id=1).set_index(["answer", "question"]).to_excel("a.xlsx")
    assert openpyxl.load_workbook("a.xlsx").active["A3"].value is None
    assert read("a.xlsx") == pairs(rows)


@pytest.mark.parametrize("groups", [["Input", "", "Output", ""], ["Input", "", "Output"], ["Asked", "", "Given", ""]])
def test_a_line_that_groups_the_columns_is_a_title(groups, recorder):
    with Path("a.csv").open("w", newline="") as file:
        rows = [[at, *pair, ""] for at, pair in enumerate(pairs(ROWS))]
        csv.writer(file).writerows([groups, ["id", "question", "answer", "note"], *rows])
    assert read("a.csv", reporter=recorder) == pairs(ROWS) and groups[0] in recorder.lines[0]


def test_the_fix_for_several_sheets_reads_and_evaluates_on_them():
    with pandas.ExcelWriter("a.xlsx") as book:
        TRAIN.to_excel(book, sheet_name="Old", index=False)
        TEST.to_excel(book, sheet_name="New", index=False)
    advice = refusal("a.xlsx").replace("FILE", "a.xlsx").replace("SHEET", "New").replace("OTHER", "Old")
    both, evaluation = (shlex.split(each)[0] for each in re.findall("'data.*?'", advice))
    assert read(both.removeprefix("data.path=")) == pairs(ROWS[22:] + ROWS[:22])
    assert texts(bounded("data.path=a.xlsx", "data.subset=Old", evaluation).evaluation) == pairs(ROWS[22:])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_object_loses_no_list_of_rows(indent, recorder):
    TRAIN.to_json("table.json", orient="table", index=False, indent=indent)
    assert read("table.json") == pairs(ROWS[:22])
    others = {"authors": [{"name": "Ada"}], "more": ROWS[5:20], "test": ROWS[20:]}
    Path("a.json").write_text(json.dumps({"data": ROWS[:5], **others}, indent=indent))
    assert "a.json holds further rows under more, test;" in refusal("a.json")
    assert read("a.json", "data.broken_rows=skip", reporter=recorder) == pairs(ROWS[:5])
    assert "more, test" in recorder.warnings[0]


def test_stray_quotes_do_not_join_the_rows_of_a_file_without_quoting():
    Path("a.tsv").write_text('question\tanswer\nFirst?\tYes\n"Hi is a word?\tYes\nWho?\tNobody\nIs it 15"\tNo\n')
    assert "a.tsv, lines 3 to 5: each looks like a row" in refusal("a.tsv")
    rows = [("Code?", "if a:\n\tb"), ("Poem?", "One\nTwo")]
    pandas.DataFrame(rows, columns=["question", "answer"]).to_csv("b.tsv", sep="\t", index=False)
    assert read("b.tsv") == rows


def test_a_command_that_only_tokenizes_reads_a_folder_of_splits(pipeline):
    Path("set").mkdir()
    TRAIN.to_csv("set/train.csv", index=False)
    TEST.to_csv("set/test.csv", index=False)
    # A fresh process, since only there is torch kept out.
    done = pipeline.command("inspect", f"model.name={pipeline.model}", "data.path=set", fresh=True)
    assert done.returncode == 0 and "22 rows" in done.stdout, done.stderr
