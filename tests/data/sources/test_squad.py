"""SQuAD's own nested JSON."""

import json
from pathlib import Path

import pytest

from tests.data.reading import read, refusal

pytestmark = pytest.mark.usefixtures("workspace")

CONTEXT = "Oslo is in Norway."


def question(text, *answers):
    spans = [{"text": answer, "answer_start": CONTEXT.index(answer)} for answer in answers]
    guess = {} if answers else {"plausible_answers": [{"text": "Norway", "answer_start": 11}]}
    return {"question": text, "id": text, "answers": spans, "is_impossible": not answers, **guess}


def squad(*questions):
    articles = [{"title": "Oslo", "paragraphs": [{"qas": [each], "context": CONTEXT}]} for each in questions]
    return {"version": "v2.0", "data": articles}


@pytest.mark.parametrize("mode", [(), ("data.streaming=true", "train.max_steps=1")])
@pytest.mark.parametrize("indent", [None, 2])
def test_each_question_is_a_row(indent, mode, recorder):
    whole = squad(question("Where?", "Norway", "in Norway"), question("What?", "Oslo"))
    Path("a.json").write_text(json.dumps(whole, indent=indent))
    rows = [(f"{CONTEXT}\n\nWhere?", "Norway"), (f"{CONTEXT}\n\nWhat?", "Oslo")]
    assert read("a.json", *mode, reporter=recorder) == rows and not recorder.warnings


def test_questions_without_an_answer_are_counted_and_their_decoys_not_trained(pipeline, capsys):
    questions = [question(f"Where {number}?", "Norway") for number in range(4)] + [question("Where is Rome?")] * 2
    (path := pipeline.folder / "squad.json").write_text(json.dumps(squad(*questions)))
    pipeline.run(f"data.path={path}", "until=tokenize")
    assert "Dropped 2 of 6 rows: 2 with no answer" in capsys.readouterr().err


def test_a_file_that_is_nested_only_in_part_is_refused():
    whole = squad(question("Where?", "Norway"))
    whole["data"].append({"title": "Rome"})
    Path("a.json").write_text(json.dumps(whole))
    assert "not all of it is nested as data, paragraphs and qas" in refusal("a.json")
