"""Every field of a row is used, or named."""

import re
import shlex

import pytest

from ftpipe import InputError
from ftpipe.cli.main import main
from tests.data.labelling import assistant, call, user
from tests.data.reading import IN_FILE_ORDER, bounded, contents, dicts, read, refusal
from tests.data.rows.test_shapes import shaped
from tests.support import chat_rows, write_rows

pytestmark = pytest.mark.usefixtures("workspace")
PROSE = "The oars are in the shed."


def offered(message):
    """The overrides on each line of a message that has some."""
    return [shlex.split(found[0]) for found in re.finditer(r"'?data\.(columns|filter)\.[^(\n]*", message)]


def warnings_on(rows, recorder, *overrides):
    recorder.warnings.clear()
    bounded(f"data.path={write_rows('a.jsonl', rows)}", *IN_FILE_ORDER, *overrides, reporter=recorder)
    return recorder.warnings


def test_text_that_is_left_out_gets_a_warning_whose_overrides_work_and_lose_nothing(recorder):
    rows = [{"instruction": "Q", "input": "I", "output": "A", "system": "S", "Table Notes": PROSE, "id": 4}]
    (warning,) = warnings_on(rows, recorder)
    using, leaving = offered(warning)
    assert "the column table_notes holds text" in warning
    assert read("a.jsonl", *using) == [("S", f"{PROSE} Q\n\nI", "A")] and read("a.jsonl", *leaving) == read("a.jsonl")
    assert not warnings_on(rows, recorder, *leaving)


@pytest.mark.parametrize(
    ("message", "name"),
    [
        (assistant("A", critique=PROSE), "critique of a message"),
        (assistant([{"type": "text", "text": "A", "citation": PROSE}]), "citation of a part"),
        (assistant("", tool_calls=[call("f", {"a": 1}, why=PROSE)]), "why of a call"),
        ({**user("A"), "reasoning": PROSE}, "reasoning of a message"),
        ({**user("A"), "train": True}, "train in the user's turn of a message"),
    ],
)
def test_so_does_a_key_further_in(recorder, message, name):
    (warning,) = warnings_on([{"messages": [user("Q"), message]}], recorder)
    assert f"{name} holds text" in warning


@pytest.mark.parametrize(
    ("value", "is_text"),
    [("QUJD" * 5000, False), ("ab12" * 400 + " ok", False), ("1 2 3 4", False), ("Gate-12, 30 m", True)],
    ids=["base64", "two words", "numbers", "a word that ends in digits"],
)
def test_three_words_are_text_and_one_long_string_is_not(recorder, value, is_text):
    rows = [{**row, "blob": value} for row in chat_rows(200)]
    assert bool(warnings_on(rows, recorder)) == is_text


def test_options_and_reasoning_are_offered_their_own_places():
    write_rows("a.jsonl", [{"question": "Q", "A": "0 m", "B": "1 m", "Complex_CoT": PROSE, "answer": "B"}])
    (found,) = contents(bounded("data.path=a.jsonl", *IN_FILE_ORDER, *offered(refusal("a.jsonl"))[0]).train)
    assert dicts(found) == [user("Q A) 0 m B) 1 m"), assistant("B", reasoning_content=PROSE)]


def test_each_reading_of_an_ambiguous_file_keeps_the_optional_columns():
    write_rows(
        "a.jsonl",
        [{"system": "S", "instruction": "Q", "input": "I", "output": "A", "messages": [user("Q"), assistant("B")]}],
    )
    assert [read("a.jsonl", *each) for each in offered(refusal("a.jsonl"))] == [
        [("S", "Q", "B")],
        [("S", "Q\n\nI", "A")],
    ]


def test_single_turns_and_cut_answers_are_noticed():
    assert "each row seems to be one turn" in refusal(write_rows("a.jsonl", [{"text": "Hi", "role": "prompter"}]))
    response = {"choices": [{"message": assistant("It is cut of"), "finish_reason": "length"}]}
    assert "was cut off" in shaped({"request": {"messages": [user("Q")]}, "response": response})[0]


def test_answers_that_predict_marked_as_cut_off_are_refused(pipeline):
    write_rows(pipeline.data, [{"question": f"Q{n}", "prediction": "A", "cut_off": n < 3} for n in range(8)])
    keeping, _ = offered(refusal(pipeline.data))
    assert pipeline.run("until=tokenize", "train.epochs=1", *keeping).record["data"]["usable"] == 5


def test_ids_and_repeats_stay_quiet_and_are_listed(pipeline, capsys):
    question = "Where are the oars?"
    rest = {"id": 1, "source_url": PROSE, "prompt": question, "rating": 5, "label": True, "topic": "boats"}
    write_rows(pipeline.data, [{"messages": [user(question), assistant(each, tag="x")], **rest} for each in "ABC"])
    for command in (["inspect"], ["until=tokenize"]):
        assert main([*command, *pipeline.overrides()]) == 0
        said = "".join(capsys.readouterr())
        assert "not used: tag of a message, id, source_url, prompt, rating, label, topic" in said
        assert "warning" not in said


def test_long_documents_beside_a_class_are_ambiguous():
    texts = [f"T{n}" + " word" * 300 for n in range(4)]
    write_rows("a.jsonl", [{"id": n, "text": texts[n], "genre": "ab"[n % 2]} for n in range(4)])
    classifying, plain = offered(refusal("a.jsonl"))
    assert (read("a.jsonl", *classifying)[1], read("a.jsonl", *plain)[1]) == ((texts[1], "b"), texts[1])


def test_the_real_classification_file_needs_no_columns(shared_data):
    assert read(shared_data / "banking77_test.csv")[0][1] == "card_arrival"


@pytest.mark.shows("data.filter", "data.check_fields")
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [("label", True, False), ("kto_tag", "TRUE", "FALSE"), ("rating", 5, 1), ("weight", 1, 0)],
)
def test_rated_answers_are_refused_with_a_way_to_keep_the_good_ones(pipeline, column, good, bad):
    write_rows(pipeline.data, [{**row, column: bad if n % 4 else good} for n, row in enumerate(chat_rows(40))])
    keeping, everything = offered(message := refusal(pipeline.data))
    assert ("objective=kto" in message) == (column != "rating")

    def usable(*overrides):
        return pipeline.run("until=tokenize", "train.epochs=1", "data.eval_rows=0", *overrides).record["data"]["usable"]

    assert usable(keeping[0].replace("LOWEST", "4")) == 10
    assert usable(*everything) == usable("data.check_fields=false") == 40
    with pytest.raises(InputError, match=r"data\.filter\.nowhere has no effect"):
        usable("data.filter.nowhere=1")


def test_a_field_that_no_sampled_row_has_is_found_when_its_row_is(pipeline, capsys):
    rows, whole = chat_rows(1000), ("until=tokenize", "train.epochs=1", "data.eval_rows=0")
    rows[777]["remark"] = PROSE
    write_rows(pipeline.data, rows)
    for command in ([], [], ["inspect"]):
        assert main([*command, *pipeline.overrides(*whole)]) == 0
        assert "line 778: the column remark holds text" in capsys.readouterr().err
    write_rows(pipeline.data, [{**row, "label": number != 333} for number, row in enumerate(rows)])
    with pytest.raises(InputError, match="line 334: the column label rates the answers"):
        pipeline.run(*whole)


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": "false"}, {"loss_weight": 0.0}, {"masked": True}], ids=str)
def test_a_turns_flag_is_honoured(flag):
    (found,) = shaped({"messages": [user("Q"), assistant("Bad", **flag), user("Q"), assistant("A")]})
    assert found.trained == [False, False, False, True]


@pytest.mark.parametrize(
    ("turns", "problem"),
    [
        ([assistant("A", replies=[user("B")])], "a tree of turns"),
        ([assistant("A", mask=1)], "could mean trained or not"),
        ([assistant("A", loss_scale=2)], "only 0 (not trained) and 1"),
        ([assistant("A"), {"role": "tool_call", "content": {"name": "f"}, "weight": 0}], "the same weight"),
        ([assistant("A", weight=0), {"role": "tool_call", "content": {"name": "f"}}], "the same weight"),
        ([assistant("", tool_calls=[{"name": "f", "params": {"a": 1}}])], "has no arguments, but has params"),
    ],
)
def test_what_cannot_be_honoured_breaks_its_row(turns, problem):
    assert problem in shaped({"messages": [user("Q"), *turns]})[0]


def test_a_rating_on_a_turn_is_refused():
    rows = [{"messages": [user("Q"), assistant("A", rating=rating)]} for rating in (1, 5)]
    assert "rating of a message rates the answers (1, 5)" in refusal(write_rows("a.jsonl", rows))


@pytest.mark.parametrize(("answer", "meant"), [(["a", "b"], '["a", "b"]'), ("{'a': 1}", "{'a': 1}")])
def test_a_list_or_a_literal_is_text_only_on_request(answer, meant):
    (naming,) = offered(refusal(write_rows("a.jsonl", [{"question": "Q", "answer": answer}])))
    assert read("a.jsonl", *naming) == [("Q", meant)]


def test_an_object_is_trained_as_json_and_said_to_be(recorder):
    assert "trained as JSON" in warnings_on([{"question": "Q", "answer": {"a": 1}}], recorder)[0]
    assert read("a.jsonl") == [("Q", '{"a": 1}')]
    assert not warnings_on([{"question": "Q", "answer": '{"a": 1}'}], recorder)


@pytest.mark.parametrize(
    ("row", "suggested"),
    [
        ({"alpha": "x", "beta": "y"}, "prompt=COLUMN answer=COLUMN"),
        ({"gold_reply": "x", "customer_query": "y", "id": 1}, "prompt=customer_query answer=gold_reply"),
        ({"ask": "x", "good_answer": "y", "bad_answer": "z"}, "prompt=COLUMN chosen=good_answer rejected=bad_answer"),
        ({"dialog": [user("Q"), assistant("A")], "zone": "x"}, "messages=dialog"),
    ],
)
def test_suggestions_follow_from_names_and_values_or_are_placeholders(row, suggested):
    assert offered(refusal(write_rows("a.jsonl", [row]))) == [[f"data.columns.{each}" for each in suggested.split()]]


@pytest.mark.parametrize("path", [".", "**/*.json*"])
def test_runs_and_caches_are_never_read_as_data(pipeline, path):
    first = pipeline.run(f"data.path='{path}'", "cache=visible", "until=tokenize")
    assert pipeline.run(f"data.path='{path}'", "cache=visible", "until=tokenize").path == first.path


def test_past_a_limit_a_file_is_refused_without_being_read_whole(workspace, capsys):
    (workspace / "wide.csv").write_text(",".join(f"c{n}" for n in range(60_000)) + "\n" + "x," * 59_999 + "x\n")
    assert "over 10,000 columns" in refusal("wide.csv")
    (workspace / "long.csv").write_text("question,answer\nQ," + "x" * (33 << 20))
    assert "line 2: the row is over the limit" in refusal("long.csv")
    (workspace / "deep.yaml").write_text("seed: " + "[" * 20_000 + "]" * 20_000)
    assert main(["+recipe=deep.yaml"]) == 2 and "nested over 30 levels" in capsys.readouterr().err


def test_a_file_of_rows_that_are_all_too_long_says_so_early(pipeline, capsys):
    write_rows(pipeline.data, chat_rows(1000))
    assert main(pipeline.overrides("data.max_length=8")) == 2
    assert re.search(r"None of the first \d\d\d rows is usable: .* too long .*data.max_length", capsys.readouterr().err)
