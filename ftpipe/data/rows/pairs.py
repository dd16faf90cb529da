"""Preference pairs: two answers to one history, however the file spreads them over its columns."""

import re
from dataclasses import replace
from itertools import takewhile

from ftpipe.data.messages import Conversation, Message, MessageDict
from ftpipe.data.rows.records import Pair, RowError

Side = tuple[list[Message], list[bool]]
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):[ ]?")


def transcript(text: str) -> list[MessageDict] | None:
    """Return the turns of a "Human: ... Assistant: ..." text, or None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    return [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]


def joined(prompt: list[Message], side: Side) -> Side:
    """Put the prompt before one side, unless that side already begins with the question."""
    messages, trained = side
    if prompt and prompt[-1].role == "user" and messages and messages[0].role in ("system", "user"):
        prompt = []
    if messages[: len(prompt)] == prompt:
        prompt = []
    return [*prompt, *messages], [*[False] * len(prompt), *trained]


def pair_of(chosen: Conversation, rejected: Conversation) -> Pair:
    """Make a pair whose prompt is all the turns that both sides begin with. Only what follows is labelled."""
    both = zip(chosen.messages, rejected.messages, strict=False)
    shared = sum(1 for _ in takewhile(lambda messages: messages[0] == messages[1], both))
    rests = [side.messages[shared:] for side in (chosen, rejected)]
    if any(rest and rest[0].role != "assistant" for rest in rests):
        raise RowError(f"chosen and rejected differ at message {shared + 1}, before either has answered")
    if any(rests) and all(message.role == "system" for message in chosen.messages[:shared]):
        raise RowError("the pair has no prompt; name its column with data.columns.prompt")
    first, second = (replace(side, trained=[False] * shared + side.trained[shared:]) for side in (chosen, rejected))
    return Pair(first, second)
