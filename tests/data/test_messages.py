"""Messages as typed parts, and the dicts that templates and reward functions get of them."""

from ftpipe.data.messages import Conversation, ImagePart, Message, ReasoningPart, TextPart, ToolCall
from tests.data.labelling import call, encoder_for, trl_template

PHOTO, CHART = ImagePart("photo.png"), ImagePart("chart.png")


def test_equal_content_gives_equal_parts():
    assert Message.of("user", "a", "", TextPart("b"), PHOTO, "").parts == (TextPart("ab"), PHOTO)
    assert Message.of("assistant", ReasoningPart(""), "a") == Message.of("assistant", "a")
    assert Message.of("assistant", ReasoningPart("a")) != Message.of("assistant", "a")
    assert Message.of("user", "<image>") != Message.of("user", PHOTO)


def test_a_dict_is_openais_and_names_no_file():
    assert Message.of("user", PHOTO, "What?").as_dict() == {"role": "user", "content": "<image>What?"}
    calling = Message.of("assistant", ReasoningPart("Hm."), "Wait.", ToolCall("f", {"a": 1}, "c1"))
    assert calling.as_dict() == {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [call("f", {"a": 1}, id="c1")],
    }


def test_removing_reasoning_keeps_the_answer_and_the_calls():
    tool_call = ToolCall("f", {})
    reasoned = Message.of("assistant", ReasoningPart("Hm."), "<think>Hm.</think> Yes.", tool_call, name="bot")
    assert reasoned.without_reasoning() == Message.of("assistant", "Yes.", tool_call, name="bot")
    assert Message.of("user", "<think>Hm.</think>").without_reasoning().text == "<think>Hm.</think>"


def test_rendering_returns_the_images_that_precede_each_turn():
    chat, answer = encoder_for(trl_template("qwen3_vl")).chat, Message.of("assistant", "A stone.")
    messages = [Message.of("user", PHOTO, "What?"), answer, Message.of("user", "And", CHART), answer]
    assert [turn.images for turn in chat.turns(messages, [1, 3])] == [(PHOTO,), (PHOTO, CHART)]
    text, images = chat.prompt(messages[:3])
    assert images == (PHOTO, CHART) and text.count("<|image_pad|>") == 2 and ".png" not in text


def test_tool_results_that_are_written_as_text_keep_their_images():
    calls = Message.of("assistant", ToolCall("look", {}), ToolCall("look", {}))
    messages = [Message.of("user", "Look."), calls, Message.of("tool", PHOTO), Message.of("tool", "ok", CHART)]
    rewritten = encoder_for().chat.dialect.with_tools_as_text(Conversation(messages, [False, True, False, False]))
    opening, closing = "<tool_response>\n", "\n</tool_response>"
    assert rewritten.messages[2:] == [Message.of("user", opening, PHOTO, f"{closing}\n{opening}ok", CHART, closing)]
