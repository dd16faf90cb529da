import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftpipe.data.rows.row_types import Document
from tests.data.reading import IN_FILE_ORDER, bounded, contents, dicts, read, refusal
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("workspace")


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def turn(speaker, value):
    return {"from": speaker, "value": value}


def shaped(*rows):
    return contents(bounded(f"data.path={write_rows('rows.jsonl', rows)}", *IN_FILE_ORDER).train)


SYSTEM, USER, ASSISTANT = message("system", "S"), message("user", "Q"), message("assistant", "A")
TOOL = {"name": "weather", "parameters": {"type": "object"}}
ARGUMENTS = {"city": "Zürich", "unit": None}
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT]},
        [USER, ASSISTANT],
        {"messages": json.dumps([USER, ASSISTANT])},
        {"messages": [message("user", [{"type": "text", "text": "Q"}]), message("Assistant", "A", tool_calls="[]")]},
        {"messages": [USER, ASSISTANT], "prompt": "Q", "id": 7},
        {"conversations": [turn("human", "Q"), turn("gpt", "A")], "system": "", "tools": ""},
        {"conversations": [turn("user", "Q"), turn("model", "A")]},
        {"instruction": "Q", "input": "", "output": "A", "history": []},
        {"instruction": "Q", "output": "A", "text": "### Instruction: Q ### Response: A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"question": "Q", "answer": "A", "image": "none", "audio": None, "images": []},
        {"user": "Q", "assistant": "A"},
        {"input": "Q", "output": "A"},
    ],
    ids=str,
)
def test_each_shape_gives_the_same_conversation(row):
    for found in shaped(row, row):
        assert (dicts(found), found.trained, found.tools) == ([USER, ASSISTANT], [False, True], None)


def test_alpaca_with_input_system_and_history_that_the_first_rows_lack():
    late = {"instruction": "Sum", "input": "1 2", "output": 3, "system": "S", "history": [["Q", "A"]]}
    found = shaped(*[{"instruction": "Q", "output": "A"}] * 150, late)[-1]
    assert dicts(found) == [SYSTEM, USER, ASSISTANT, message("user", "Sum\n\n1 2"), message("assistant", "3")]
    assert found.trained == [False, False, True, False, True]


def test_raw_text():
    assert shaped({"text": " As written.\n", "url": "https://example.org"}) == [Document(" As written.\n")]


def test_reasoning_and_weights():
    thought = message("assistant", "A", reasoning_content="Hm")
    (found,) = shaped({"messages": [USER, {**ASSISTANT, "weight": 0}, USER, {**thought, "weight": 1}]})
    assert (dicts(found), found.trained) == ([USER, ASSISTANT, USER, thought], [False, False, False, True])
    assert dicts(shaped({"question": "Q", "reasoning": "Hm", "answer": "A"})[0]) == [USER, thought]


def test_every_way_of_writing_a_tool_call_agrees():
    as_text = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}

    def openai(result_role="tool", **call):
        messages = [USER, message("assistant", None, **call), message(result_role, "9°"), ASSISTANT]
        return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}

    sharegpt = [turn("human", "Q"), turn("function_call", json.dumps(CALL["function"])), turn("observation", "9°")]
    found = shaped(
        openai(tool_calls=[CALL]), openai(tool_calls=[{"function": as_text}]), openai("function", function_call=as_text)
    )
    found += shaped({"conversations": [*sharegpt, turn("gpt", "A")], "tools": json.dumps([TOOL])})
    expected = [USER, message("assistant", "", tool_calls=[CALL]), message("tool", "9°", name="weather"), ASSISTANT]
    for conversation in found:
        assert (dicts(conversation), conversation.trained) == (expected, [False, True, False, True])
        assert conversation.tools == [{"type": "function", "function": TOOL}]


def test_results_of_parallel_calls_are_matched_by_id():
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in "ab"]
    results = [message("tool", "", tool_call_id=name) for name in "ba"]
    (found,) = shaped({"messages": [USER, message("assistant", None, tool_calls=calls), *results]})
    assert [result["name"] for result in dicts(found)[2:]] == ["b", "a"]


def test_parquet_adds_no_other_rows_keys_to_a_call():
    arguments = [{"city": "Oslo"}, {"days": 3}]
    calls = [message("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": a}}]) for a in arguments]
    pq.write_table(pa.Table.from_pylist([{"messages": [USER, call]} for call in calls]), "a.parquet")
    found = contents(bounded("data.path=a.parquet", *IN_FILE_ORDER).train)
    assert [dicts(row)[1]["tool_calls"][0]["function"]["arguments"] for row in found] == arguments


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (message("narrator", "x"), "message 1 has the unknown role 'narrator'"),
        ({"content": "x"}, "message 1 has no role"),
        ({"role": "user"}, "message 1 has no content"),
        ("hello", "message 1 is not an object"),
        (message("user", [{"type": "video_url", "video_url": {"url": "a.mp4"}}]), "part of type video_url"),
        (message("user", {"type": "input_audio", "input_audio": {}}), "part of type input_audio"),
        (message("user", "x", audios=["aGk="]), "holds audio or video"),
        (message("assistant", "x", weight=0.5), "only 0 (not trained) and 1"),
        (message("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "not valid JSON"),
        (message("assistant", None, tool_calls=[{"function": {"arguments": {}}}]), "has no name"),
    ],
)
def test_a_message_that_cannot_be_used_breaks_its_row(bad, problem):
    _, found = shaped({"messages": [USER, ASSISTANT]}, {"messages": [bad, ASSISTANT]})
    assert found.startswith("rows.jsonl, line 2: ") and problem in found


@pytest.mark.shows("data.columns")
def test_columns_and_templates_map_anything_else():
    path = write_rows("a.jsonl", [{"Post Title": "T {body}", "body": 5, "reply": "R", "persona": "P"}])
    columns = ["data.columns.prompt={Post Title}: {body}", "data.columns.answer=reply", "data.columns.system=persona"]
    assert read(path, *columns) == [("P", "T {body}: 5", "R")]
    assert read(path, 'data.columns.text={"said": "{reply}"}') == ['{"said": "R"}']
    assert "Did you mean reply?" in refusal(path, "data.columns.text=replies")


@pytest.mark.parametrize(
    "row",
    [
        {"user query": "Q", "id": 1, "the reply": "A"},
        {"question": "Q", "answer": "A", "response": "B"},
        {"question": "Q", "context": "C", "answer": "A"},
        {"messages": [USER, ASSISTANT], "prompt": "Q", "completion": "B"},
    ],
    ids=str,
)
def test_an_ambiguous_file_is_refused_with_its_columns_and_overrides_that_work(row):
    problem, *options = refusal(write_rows("a.jsonl", [row])).splitlines()
    assert f"Its columns are: {', '.join(name.replace(' ', '_') for name in row)}." in problem
    readings = [read("a.jsonl", *shlex.split(option))[0] for option in options]
    assert readings and len(set(readings)) == len(readings) and all(len(texts) == 2 for texts in readings)


def test_preference_pairs_are_refused_with_a_way_to_use_them():
    row = {"conversations": [turn("human", "Q")], "chosen": turn("gpt", "A"), "rejected": turn("gpt", "B")}
    fix = refusal(write_rows("a.jsonl", [row])).partition("alone: ")[2]
    assert read("a.jsonl", *fix.split()) == [("Q", "A")]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("attachment", "photos/1.JPG"),
        ("attachment", ["clip.wav"]),
        ("attachment", "data:image/png;base64,AAAA"),
        ("attachment", {"array": [0.0], "sampling_rate": 16000}),
        ("question", "photos/1.jpg"),
    ],
)
def test_media_is_refused_by_what_it_holds(column, value):
    path = write_rows("a.jsonl", [{"question": "Q", "answer": "A", column: value}])
    assert f"the column {column} holds images, audio or video" in refusal(path)


def test_text_about_media_is_text():
    assert read(write_rows("a.jsonl", [{"question": "Open cat.png", "answer": "cat.png"}])) == [
        ("Open cat.png", "cat.png")
    ]


def test_binary_images_are_refused_unless_the_text_is_named():
    rows = [{"question": "Q", "answer": "A", "x": {"bytes": b"\x89PNG", "path": None}}]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert "the column x holds images" in refusal("a.parquet")
    assert read("a.parquet", "data.columns={prompt:question,answer:answer}") == [("Q", "A")]
    assert "binary data" in read("a.parquet", "data.columns={prompt:x,answer:answer}")[0]
