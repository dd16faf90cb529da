"""Checking that a template printed what a row holds. Templates drop text without a word."""

from collections import Counter

from ftpipe.data.chat.rendering import SYSTEM
from ftpipe.data.chat.turns import ChatFormat, Turn
from ftpipe.data.messages import Message, Tools
from ftpipe.data.rows.counts import Flag
from ftpipe.data.rows.records import RowError


def check_answer(message: Message, turn: Turn) -> Flag:
    """Flag what the template left out of a trained turn, or refuse it if the rest is not worth learning."""
    text, flags = turn.own_text, Flag.OTHER_PROMPT if turn.has_other_prompt else Flag(0)
    thought, _, content = message.text.rpartition("</think>")
    thoughts = (thought.rpartition("<think>")[2], message.reasoning)
    if any(thought.strip() not in text for thought in thoughts):
        flags |= Flag.LOST_REASONING
    calls = Counter(call.name for call in message.tool_calls)
    if any(text.count(name) < number for name, number in calls.items()):
        raise RowError("the chat template leaves out a tool call; some show only one call in a turn")
    # From the header on, since the prompt can have begun the answer.
    if content.strip() not in text and content.strip() not in turn.text[max(turn.start - 32, 0) : turn.end]:
        if not calls:
            raise RowError("the chat template changes or leaves out the text of an answer")
        flags |= Flag.LOST_TEXT
    return flags


def check_context(chat: ChatFormat, history: list[Message], tools: Tools, turn: Turn) -> None:
    for index, message in enumerate(history):
        if message.role == "assistant":
            continue
        if not message.images and turn.text.find(message.text.strip(), 0, turn.start) >= 0:
            continue
        # The template may only have escaped or edited the text, which it will do in use as well.
        marked = [*history[:index], message.with_parts(SYSTEM), *history[index + 1 :]]
        if SYSTEM not in chat.renderer.attempt(chat.dialect.as_dicts(marked), tools, prompt=True):
            raise RowError(f"the chat template leaves out message {index + 1}, of the role {message.role}")
