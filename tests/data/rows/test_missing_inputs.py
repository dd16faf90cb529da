"""No answer is trained without what it answers: a column that it depends on, or a prompt at all."""

import pytest

from ftpipe.data.rows.column_detection import detect_prompt, detect_shape
from ftpipe.data.rows.row_types import Document
from tests.data.labelling import assistant, system, user
from tests.data.reading import read, refusal
from tests.data.rows.test_fields import PROSE, offered, warnings_on
from tests.data.rows.test_shapes import shaped
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("workspace")
WORDS = {"dog": "chien", "cat": "chat", "red": "rouge", "oar": "rame"}
ASKED = "Translate to French."


@pytest.mark.parametrize("column", ["word", "source", "model", "author", "file", "lang", "meta", "version"])
def test_a_column_that_tells_one_prompts_answers_apart_is_asked_about(column):
    write_rows("a.jsonl", [{"question": ASKED, column: word, "answer": answer} for word, answer in WORDS.items()] * 3)
    using, leaving = offered(message := refusal("a.jsonl"))
    assert f"differ in the column {column}" in message
    assert read("a.jsonl", *using)[1] == (f"{ASKED}\n\ncat", "chat") and read("a.jsonl", *leaving)[1] == (ASKED, "chat")


@pytest.mark.parametrize(
    ("rows", "first"),
    [
        ([{"question": "Add.", "x": n, "y": 7 - 2 * n, "answer": 7 - n} for n in range(3)], ("0 7 Add.", "7")),
        ([{"messages": [user("Q"), assistant(a)], "w": w} for w, a in WORDS.items()], ("dog", "Q", "chien")),
        ([{"prompt": [user("Q")], "completion": a, "w": w} for w, a in WORDS.items()], ("Q\n\ndog", "chien")),
        ([{"question": "Q", "answer": w, "id": f"Saya suka {w}"} for w in WORDS], ("Q\n\nSaya suka dog", "dog")),
        ([{"question": "Q", "answer": "A", "sql_context": PROSE}], (f"Q\n\n{PROSE}", "A")),
        ([{"question": "Where?", "answer": "the shed", "blurb": PROSE}], (f"Where?\n\n{PROSE}", "the shed")),
        ([{"messages": [user("Q"), assistant("A")], "context": PROSE}], (PROSE, "Q", "A")),
        ([{"messages": [user("Q"), assistant("B")], "choices": ["up", "down"]}], ('["up", "down"]', "Q", "B")),
    ],
    ids=["numbers", "messages", "a prompt of messages", "prose as id", "by name", "by words", "context", "choices"],
)
def test_the_offered_columns_put_what_is_missing_into_the_prompt(rows, first):
    assert read("a.jsonl", *offered(refusal(write_rows("a.jsonl", rows)))[0])[0] == first


def test_a_column_that_only_some_rows_have_can_be_used_too():
    rows = [{"question": ASKED, "word": word, "answer": answer} for word, answer in WORDS.items()]
    write_rows("a.jsonl", [*({"question": f"Q{at}", "answer": "A"} for at in range(40)), *rows])
    assert read("a.jsonl", *offered(refusal("a.jsonl"))[0])[39:41] == [("Q39", "A"), (f"{ASKED}\n\ndog", "chien")]


def test_so_can_an_option_that_only_some_rows_have():
    row = {"question": "Which?", "A": "up", "B": "down", "answer": "B"}
    write_rows("a.jsonl", [row, row | {"C": "left"}])
    prompts = [prompt for prompt, _ in read("a.jsonl", *offered(refusal("a.jsonl"))[0])]
    assert prompts == ["Which? A) up B) down", "Which? A) up B) down C) left"]


def test_ids_dates_and_origins_beside_many_answers_to_one_prompt_are_harmless(recorder):
    def about(at):
        ids = {"id": f"p-{at}", "no": at, "token": f"{7**at:020x}", "page": f"https://a.invalid/{at}", "seed": at}
        dates = {"when": f"2024-03-{at + 1:02}", "date": f"May {at + 1}, 2024", "created_at": 1_700_000_000 + at}
        origins = {"source": ("web", "book")[at % 2], "model": "ab"[at % 2], "author": f"Poet {at}", "word_count": at}
        return ids | dates | origins | {"text": f"Write a poem. Poem {at}", "meta": {"batch": at}}

    rows = [{"prompt": "Write a poem.", "response": f"Poem {at}", **about(at)} for at in range(20)]
    assert not warnings_on(rows, recorder)


def test_columns_that_the_prompt_shows_or_that_follow_from_the_answer_are_not_refused(recorder):
    assert not warnings_on([{"question": "Is it up or down?", "A": "up", "B": "down", "answer": "A"}], recorder)
    assert not warnings_on([{"messages": [user(f"{PROSE} Where?"), assistant("A")], "context": PROSE}], recorder)
    rows = [{"question": f"Q{min(at, 18)}", "answer": f"shed {at}", "topic": f"t{at}"} for at in range(20)]
    (warning,) = warnings_on([row | {"explanation": PROSE, "original_context": PROSE} for row in rows], recorder)
    assert "hold text that is not trained on" in warning


def test_reasoning_under_another_name_is_asked_about():
    write_rows("a.jsonl", [{"question": "Q", "deepseek_reasoning": PROSE, "answer": "A"}])
    assert "data.columns.reasoning=deepseek_reasoning" in offered(refusal("a.jsonl"))[0]


@pytest.mark.parametrize(
    ("blank", "settings"),
    [
        ({"messages": [user(None), assistant("A")]}, ""),
        ({"messages": [system("S"), user(" "), assistant("A")]}, "data.columns.messages=messages"),
        ({"system": "S", "question": "", "answer": "A"}, ""),
        ({"q": None, "a": "A"}, "data.columns.prompt=q data.columns.answer=a"),
        ({"q": "", "r": " ", "a": "A"}, "data.columns.prompt={q}:{r} data.columns.answer=a"),
        ({"q": ""}, "data.columns.text=Title:{q}"),
        ({"q": "", "a": "A", "b": "B"}, "objective=dpo data.columns={prompt:q,chosen:a,rejected:b}"),
        ({"chosen": [user(""), assistant("A")], "rejected": [user(""), assistant("B")]}, "objective=dpo"),
        ({"prompt": "", "completion": "A", "label": True}, "objective=kto"),
    ],
    ids=str,
)
def test_a_row_with_a_blank_prompt_is_empty(blank, settings):
    assert read(write_rows("a.jsonl", [blank] * 2), *settings.split()) == ["", ""]


def test_such_rows_are_dropped_and_counted(pipeline):
    write_rows(pipeline.data, [{"messages": [user("Q" * (at % 3)), assistant(f"A{at}")]} for at in range(9)])
    counts = pipeline.run("until=tokenize", "train.max_steps=9", "data.eval_rows=0").record["data"]
    assert (counts["usable"], counts["dropped"]) == (6, {"empty": 3})


def test_in_a_longer_conversation_only_the_reply_to_a_blank_turn_is_left_out():
    (found,) = shaped({"messages": [user(""), assistant("Hi"), user("Q"), assistant("A"), user(""), assistant("B")]})
    assert found.trained == [False, False, False, True, False, False]


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": [user([{"type": "image", "path": "a.png"}]), assistant("A")]}],
        [{"question": "", "image": "a.png", "answer": "A"}],
        [{"messages": [system("Tell a joke."), assistant("A")]}],
        [{"messages": [user(""), assistant("A")], "documents": [PROSE]}],
        [{"system": f"Translate {word}.", "question": "", "answer": answer} for word, answer in WORDS.items()],
    ],
    ids=["an image part", "an image column", "no user", "documents", "prompts in the system message"],
)
def test_a_prompt_need_not_be_the_users_text(rows):
    shape = detect_shape(rows, None, None, "a")
    assert not any(isinstance(found := shape.read(row), Document) or not found.trained[-1] for row in rows)


def test_predict_is_told_which_prompts_are_blank():
    rows = [{"title": "", "body": ""}, {"title": "T", "body": ""}]
    shape = detect_prompt(rows, {"prompt": "{title}: {body}"}, None, "a")
    assert shape.read_prompt(rows[0]) is None and shape.read_prompt(rows[1]).messages[0].text == "T: "
    rows = [{"system": f"Translate {word}.", "question": ""} for word in WORDS]
    assert detect_prompt(rows, None, None, "a").read_prompt(rows[0]).messages[0].text == "Translate dog."
