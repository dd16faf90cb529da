"""A typed part in a plain column is read as it is in a message, or its row is refused. It is never dropped."""

import pytest

from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import RowError
from tests.data.reading import IN_FILE_ORDER, bounded, contents
from tests.support import write_rows

TEXT = {"type": "text", "text": "A"}
THINKING = {"type": "thinking", "thinking": "T"}
CALL = {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Brest"}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": "R"}
ANSWERS = [
    [THINKING, TEXT],
    [TEXT, CALL],
    [THINKING, CALL],
    [{"text": "T", "thought": True}, {"text": "A"}],
    [{"reasoningContent": {"reasoningText": {"text": "T"}}}, {"text": "A"}],
    [{"text": "A"}, {"functionCall": {"name": "tide", "args": {}}}],
]


def read(row, **columns):
    return Shape({name: name for name in row} | columns, detected=False).read(row)


@pytest.mark.parametrize("parts", ANSWERS)
def test_an_answer_keeps_its_reasoning_and_calls(parts, workspace):
    expected = read({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": parts}]})
    assert expected.messages[1].reasoning or expected.messages[1].tool_calls
    write_rows(workspace / "rows.jsonl", [{"prompt": "Q", "answer": parts}])
    assert contents(bounded("data.path=rows.jsonl", *IN_FILE_ORDER).train) == [expected]
    assert read({"prompt": "Q", "chosen": parts, "rejected": "B"}).chosen == expected
    assert read({"prompt": "Q", "chosen": "B", "rejected": parts}).rejected == expected


@pytest.mark.parametrize(
    ("reasoning", "answer", "expected"),
    [("S", [THINKING, TEXT], "S\nT"), ("T", [THINKING, TEXT], "T"), ([THINKING, TEXT], "B", "T\nA")],
)
def test_a_reasoning_column_loses_nothing(reasoning, answer, expected):
    assert read({"prompt": "Q", "reasoning": reasoning, "answer": answer}).messages[1].reasoning == expected


@pytest.mark.parametrize(
    ("part", "name"), [(THINKING, "reasoning"), (CALL, "a tool call"), (RESULT, "a tool's result")]
)
def test_a_part_is_refused_where_only_text_fits(part, name):
    parts, plain = [TEXT, part], {"prompt": "Q", "answer": "A"}
    for column in ("prompt", "system", "context"):
        with pytest.raises(RowError, match=f"the column {column} holds {name} .* list of messages"):
            read(plain | {column: parts})
    with pytest.raises(RowError, match=f"the column text holds {name}"):
        read({"text": parts})
    with pytest.raises(RowError, match=f"the column answer holds {name}"):
        read(plain | {"answer": parts}, answer="So: {answer}")
    for message in ({"role": "tool", "content": parts}, {"role": "user", "content": [RESULT | {"content": parts}]}):
        with pytest.raises(RowError, match=f"holds {name}"):
            read({"messages": [message]})


@pytest.mark.parametrize(("column", "part"), [("answer", RESULT), ("reasoning", RESULT), ("reasoning", CALL)])
def test_a_part_is_refused_in_an_answer_that_has_no_place_for_it(column, part):
    with pytest.raises(RowError, match="has no place there"):
        read({"prompt": "Q", "answer": "A", column: [TEXT, part]})


def test_a_list_of_other_objects_stays_json():
    assert read({"prompt": "Q", "answer": [{"type": "city"}]}).messages[1].text == '[{"type": "city"}]'
