"""Under every well-known template, what is trained reads back as the answer, the reasoning and the calls."""

import pytest

from ftpipe.data.chat.reply_parser import ReplyFormat
from ftpipe.data.messages import Conversation, Message
from tests.data.chat.test_labels_templates import NAMES, encoder_of
from tests.data.labelling import TOOLS, assistant, call, encode, user


@pytest.mark.parametrize("name", NAMES)
def test_a_trained_turn_reads_back(name):
    encoder = encoder_of(name)
    markup = ReplyFormat.of(encoder.chat)

    def read(turn, tools=None):
        if (outcome := encode(encoder, [user("Weather?"), turn], tools)).problem:
            return None
        text = encoder.tokenizer.decode(outcome.rows[0][-1].split_last_answer()[1])
        return markup.read(next(text.removesuffix(end) for end in encoder.chat.terminators if text.endswith(end)))

    plain, reasoned = read(assistant("Rain.")), read(assistant("Rain.", reasoning_content="It is grey."))
    assert (plain.text.strip(), plain.calls, reasoned.content.strip()) == ("Rain.", [], "Rain.")
    assert reasoned.reasoning in ("It is grey.", "")
    paris, oslo = (call("get_weather", {"city": city}) for city in ("Paris", "Oslo"))
    (first,), (second,) = (read(assistant("", tool_calls=[each]), TOOLS).calls for each in (paris, oslo))
    assert first["name"] == "get_weather" and "Paris" in str(first["arguments"]) and first != second
    assert isinstance(first["arguments"], str) or first["arguments"] == {"city": "Paris"}
    # Some templates refuse two calls, or show the first alone.
    both = read(assistant("", tool_calls=[paris, oslo]), TOOLS)
    assert both is None or len(both.calls) == 1 + ("Oslo" in both.content)
    expected = encoder.tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, tokenize=False)
    if not (
        encoder.chat.dialect.content_as_parts
        or encoder.chat.renderer.shows_date
        or encoder.chat.renderer.no_tools == []
    ):
        assert (
            encoder.tokenizer.decode(encoder.prompt(Conversation([Message.of("user", "Hi")], [False])).ids) == expected
        )
