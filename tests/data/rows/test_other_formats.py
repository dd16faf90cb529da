"""What other tools export gives the conversation that OpenAI's form gives."""

import datetime
import json

import openpyxl
import pytest

from ftpipe.cli.main import main
from ftpipe.data.rows.row_types import Pretokenized
from tests.data.labelling import assistant, system, user
from tests.data.reading import IN_FILE_ORDER, bounded, contents, dicts, read, refusal
from tests.data.rows.test_shapes import shaped
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("workspace")

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
ABOUT, ARGUMENTS = {"name": "tide", "description": "Tides."}, {"port": "Brest"}
FUNCTION = {**ABOUT, "parameters": SCHEMA}
AS_TEXT = json.dumps({"name": "tide", "arguments": ARGUMENTS})


def turn(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def langchain(kind, content, **more):
    return {"type": kind, "data": {"content": content, "type": kind, "additional_kwargs": {}, "example": False, **more}}


def constructed(name, content, **more):
    path = ["langchain", "schema", "messages", name]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": content, **more}}


LISTED = [{"name": "tide", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}]
EXPORTS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{**ABOUT, "input_schema": SCHEMA}],
        "messages": [
            user("Q"),
            turn("assistant", {"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS}),
            turn("user", {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "R"}]}),
            turn("assistant", {"type": "thinking", "thinking": "T", "signature": "x"}, {"type": "text", "text": "A"}),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "toolConfig": {"tools": [{"toolSpec": {**ABOUT, "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            turn("user", {"text": "Q"}),
            turn("assistant", {"toolUse": {"toolUseId": "c1", "name": "tide", "input": ARGUMENTS}}),
            turn("user", {"toolResult": {"toolUseId": "c1", "content": [{"text": "R"}]}}),
            turn("assistant", {"reasoningContent": {"reasoningText": {"text": "T"}}}, {"text": "A"}),
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            turn("user", {"text": "Q"}, key="parts"),
            turn("model", {"functionCall": {"name": "tide", "args": ARGUMENTS}}, key="parts"),
            turn("function", {"functionResponse": {"name": "tide", "response": "R"}}, key="parts"),
            turn("model", {"text": "T", "thought": True}, {"text": "A"}, key="parts"),
        ],
    },
    "OpenAI's Responses": {
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            system("S"),
            {"type": "message", **turn("user", {"type": "input_text", "text": "Q"})},
            {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c1", "output": "R"},
        ],
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]},
            {"type": "message", **turn("assistant", {"type": "output_text", "text": "A", "annotations": []})},
        ],
    },
    "OpenAI's logged completions": {
        "request": {
            "tools": [FUNCTION],
            "messages": [system("S"), user("Q"), assistant(None, tool_calls=LISTED), {"role": "tool", "content": "R"}],
        },
        "response": {"choices": [{"message": assistant("A", reasoning="T")}]},
    },
    "LangChain": {
        "tools": [FUNCTION],
        "messages": [
            langchain("system", "S"),
            langchain("human", "Q"),
            langchain("ai", "", tool_calls=LISTED),
            langchain("tool", "R", tool_call_id="c1"),
            langchain("ai", "A", additional_kwargs={"reasoning_content": "T"}),
        ],
    },
    "LangChain's dumps": {
        "tools": [FUNCTION],
        "messages": [
            constructed("SystemMessage", "S"),
            constructed("HumanMessage", "Q"),
            constructed("AIMessage", "", tool_calls=LISTED),
            constructed("ToolMessage", "R", tool_call_id="c1"),
            constructed("AIMessage", "A", additional_kwargs={"reasoning_content": "T"}),
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([FUNCTION]),
        "messages": [
            {**turn("system", {"type": "text", "value": "S"}), "loss_weight": 0.0},
            turn("user", {"type": "text", "value": "Q"}),
            {**turn("assistant", {"type": "tool_call", "value": AS_TEXT}), "loss_weight": 1.0},
            turn("tool", {"type": "text", "value": "R"}),
            turn("assistant", {"type": "reasoning", "value": "T"}, {"type": "text", "value": "A"}),
        ],
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_gives_the_same_conversation(name, recorder):
    (found,) = contents(
        bounded(f"data.path={write_rows('a.jsonl', [EXPORTS[name]])}", *IN_FILE_ORDER, reporter=recorder).train
    )
    said = [(each["role"], each["content"], each.get("reasoning_content")) for each in dicts(found)]
    roles = "system", "user", "assistant", "tool", "assistant"
    assert said == list(zip(roles, ["S", "Q", "", "R", "A"], [None] * 4 + ["T"], strict=True))
    assert [call["function"] for call in dicts(found)[2]["tool_calls"]] == [{"name": "tide", "arguments": ARGUMENTS}]
    assert dicts(found)[3]["name"] == "tide" and found.tools == [{"type": "function", "function": FUNCTION}]
    # Turns in a prompt's column are context.
    assert found.trained == [False, False, not name.startswith("OpenAI"), False, True] and not recorder.warnings


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        (
            {"conversation": [{"system": "S", "human": "Q", "assistant": "A"}, {"human": "Q", "assistant": "B"}]},
            "SQAQB",
        ),
        (
            {"context": "C", "question": "Q", "answers": {"text": ["A", "an A"], "answer_start": [3, 0]}},
            ["C\n\nQ", "A"],
        ),
        ({"context": "C", "question": "Q", "answers": [{"text": "A", "answer_start": 3}]}, ["C\n\nQ", "A"]),
        ({"inputs": {"messages": [user("Q")]}, "outputs": {"message": assistant("A")}}, "QA"),
        ({"prompt": str([user("Q")]), "completion": str([assistant("It's A")])}, ["Q", "It's A"]),
        ({"messages": f"[{user('Q')}\n {assistant('A')}]"}, "QA"),
        ({"question": "Q", "answer": '{"role": "admin", "content": "x"}'}, ["Q", '{"role": "admin", "content": "x"}']),
        ({"question": "Q", "answer": (talk := json.dumps([user("a"), assistant("b")]))}, ["Q", talk]),
        ({"conversation": [{"input": "Q", "output": "A"}]}, "QA"),
        ({"messages": [{"author": "user", "content": "Q"}, {"author": "bot", "content": "A"}]}, "QA"),
        ({"messages": "\n\nHuman: Q\n\nAssistant: A"}, "QA"),
    ],
    ids=range(11),
)
def test_other_layouts(row, texts):
    assert read(write_rows("a.jsonl", [row])) == [tuple(texts)]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen_messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
        {"messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
        {"messages": [user("Q"), assistant("A")], "rejected_response": "B"},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"prompt": str([user("Q")]), "chosen": str([assistant("A")]), "rejected": json.dumps([assistant("B")])},
    ],
    ids=str,
)
def test_other_layouts_of_pairs(row):
    (pair,) = contents(bounded(f"data.path={write_rows('a.jsonl', [row])}", "objective=dpo", *IN_FILE_ORDER).train)
    assert [dicts(pair.chosen), dicts(pair.rejected)] == [[user("Q"), assistant(text)] for text in "AB"]
    assert read("a.jsonl", *refusal("a.jsonl").partition("alone: ")[2].split()) == [("Q", "A")]


def test_a_thought_before_a_call_is_its_reasoning():
    turns = [{"from": "human", "value": "Q"}, {"from": "function_call", "value": f"<think>\nT\n</think>\n\n{AS_TEXT}"}]
    called = dicts(shaped({"conversations": turns})[0])[1]
    assert (called["reasoning_content"], called["tool_calls"][0]["function"]["arguments"]) == ("T", ARGUMENTS)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, Pretokenized([5, 6, 7], [True] * 3)),
        ({"labels": [-100, 6, -100], "attention_mask": [1, 1, 0]}, Pretokenized([5, 6], [False, True])),
        ({"completion_mask": [0, 0, 1]}, Pretokenized([5, 6, 7], [False, False, True])),
        ({"labels": [6, 7, -100]}, "must not be shifted"),
        ({"labels": [5, 6]}, "labels has 2 entries"),
        ({"position_ids": [0, 1, 0]}, "packed together"),
    ],
    ids=str,
)
def test_pretokenized_rows(more, expected):
    (found,) = shaped({"input_ids": [5, 6, 7], **more})
    assert found == expected or expected in found


def test_pretokenized_rows_train_as_the_conversations_that_they_were_made_from(pipeline, capsys):
    assert main(["inspect", "--json", *pipeline.overrides()]) == 0
    (pipeline.folder / "ids.jsonl").write_text(capsys.readouterr().out)
    # Rows are held out by their content, which is written differently in the two files.
    settings = "until=train", "data.hold_out_by=position"
    assert pipeline.run("data.path=ids.jsonl", *settings).losses == pipeline.run(*settings).losses
    write_rows("ids.jsonl", [{"input_ids": [1, 100_000]}])
    assert main(pipeline.overrides("data.path=ids.jsonl")) == 2 and "another model" in capsys.readouterr().err


def test_a_workbook_gives_its_cells_as_text_and_several_sheets_need_a_name():
    book = openpyxl.Workbook()
    rows = [["Export of May"], [], [None, "Question", "Answer"], [None, "007", 5], [], [None, "a\nb", 0.1 + 0.2]]
    for row in [*rows, [None, datetime.date(2026, 5, 1), True], [None, "Q", "A", "stray"]]:
        book.active.append(row)
    book.create_sheet("Empty")
    book.save("a.xlsx")
    *found, broken = read("a.xlsx")
    assert found == [("007", "5"), ("a\nb", "0.3"), ("2026-05-01", "TRUE")] and broken.startswith("a.xlsx, row 8: ")
    for row in (["prompt", "completion"], ["Q", "A"]):
        book["Empty"].append(row)
    book.save("a.xlsx")
    assert "Name one with data.subset: Sheet, Empty" in refusal("a.xlsx")
    assert read("a.xlsx", "data.subset=Empty") == [("Q", "A")] and read("a.xlsx", "data.subset=Sheet")[0] == found[0]
    assert "is not a whole workbook" in refusal(write_rows("b.xlsx", [{"question": "Q"}]))


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_a_class_label_is_its_name(save):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    path = "a.parquet" if save == "to_parquet" else "saved"
    getattr(datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features), save)(path)
    assert read(path, "data.columns={prompt:text,answer:label}") == [("a", "yes"), ("b", "no")]
