"""Kinds of training example: preference pairs, rated answers, prompts, documents and pretokenized rows."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ftpipe.data.messages import Conversation, Message, MessageDict
from ftpipe.data.rows.records import Record, RowError, as_list, as_text, comparable, pop_first

# A list of messages, and for each whether it is trained.
Turns = tuple[list[Message], list[bool]]
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):[ ]?")

# The kinds of row that objectives train on: a conversation with answers to learn, a chosen and a rejected answer, an
# answer that is rated good or bad, and a prompt without an answer.
COMPLETION, PAIR, LABELLED, PROMPT = "completion", "pair", "labelled", "prompt"

_GOOD = {1.0, "good", "up", "thumbs_up", "thumbs up", "👍", "desirable", "positive"}
_BAD = {0.0, -1.0, "bad", "down", "thumbs_down", "thumbs down", "👎", "undesirable", "negative"}

_NO_LOSS = -100
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True)
class Pair:
    chosen: Conversation
    rejected: Conversation

    @property
    def messages(self) -> list[Message]:
        return self.chosen.messages


@dataclass(frozen=True)
class Rated:
    """A conversation whose last answer is rated good or bad."""

    conversation: Conversation
    is_good: bool

    @property
    def messages(self) -> list[Message]:
        return self.conversation.messages


@dataclass(frozen=True)
class PromptOnly:
    """A conversation for the model to answer, with the row's reference answer if it has one."""

    history: Conversation
    reference: Message | None

    @property
    def messages(self) -> list[Message]:
        return [*self.history.messages, *filter(None, [self.reference])]


@dataclass(frozen=True)
class Document:
    text: str
    # A long text file comes in pieces, and only the last one ends the document.
    ends: bool = True


@dataclass(frozen=True)
class Pretokenized:
    ids: list[int]
    loss_mask: list[bool]


def parse_transcript(text: str) -> list[MessageDict] | None:
    """Split a "Human: ... Assistant: ..." text into messages, or return None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    return [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]


def prepend_prompt(prompt: list[Message], side: Turns) -> Turns:
    """Put a preference pair's prompt before the chosen or rejected messages, unless they already include it."""
    messages, trained = side
    if prompt and prompt[-1].role == "user" and messages and messages[0].role in ("system", "user"):
        prompt = []
    if messages[: len(prompt)] == prompt:
        prompt = []
    return [*prompt, *messages], [*[False] * len(prompt), *trained]


def make_pair(chosen: Conversation, rejected: Conversation) -> Pair:
    """Build a preference pair. The leading messages that both sides share are the prompt, and get no loss."""
    both = zip(chosen.messages, rejected.messages, strict=False)
    shared = sum(1 for _ in takewhile(lambda messages: messages[0] == messages[1], both))
    rests = [side.messages[shared:] for side in (chosen, rejected)]
    if any(rest and rest[0].role != "assistant" for rest in rests):
        raise RowError(f"chosen and rejected differ at message {shared + 1}, before either has answered")
    if any(rests) and all(message.role == "system" for message in chosen.messages[:shared]):
        raise RowError("the pair has no prompt; name its column with data.columns.prompt")
    first, second = (replace(side, trained=[False] * shared + side.trained[shared:]) for side in (chosen, rejected))
    return Pair(first, second)


def prompted_turns(turns: Turns, *, asks_in_system: bool) -> list[bool]:
    """Return whether each message is trained, leaving out the answers that reply to a blank prompt."""
    messages, trained = turns
    if not any(message.role == "user" and message.is_blank for message in messages):
        return trained
    prompted = (not has_blank_prompt(messages[:at], asks_in_system=asks_in_system) for at in range(len(messages)))
    return [is_trained and is_prompted for is_trained, is_prompted in zip(trained, prompted, strict=True)]


def has_blank_prompt(messages: list[Message], *, asks_in_system: bool = False) -> bool:
    """Return whether the last prompt is only blank user messages. With `asks_in_system`, the system's counts too."""
    is_blank = False
    for message in reversed(messages):
        if message.role == "assistant":
            if is_blank:
                break
        elif message.role == "user" and message.is_blank:
            is_blank = True
        elif message.role != "system" or (asks_in_system and not message.is_blank):
            return False
    return is_blank


def is_rating(value: Any) -> bool:
    return not isinstance(value, dict | list | bytes) and comparable(value) in _GOOD | _BAD


def is_good(value: Any, column: str) -> bool:
    if not is_rating(value):
        found = repr(as_text(value)[:40]) if as_text(value).strip() else "empty"
        raise RowError(f"{column} is {found}, and must be true or false (or 1 and 0, yes and no, good and bad)")
    return comparable(value) in _GOOD


def read_pretokenized(ids: Any, rest: Record) -> Pretokenized:
    """Read a row's input_ids, and build its loss mask from the label and mask columns, popped from `rest`."""
    ids = _numbers(ids, "input_ids")

    def column(name: str, default: list[int]) -> list[int]:
        if (given := pop_first(rest, name)) is None:
            return default
        if len(values := _numbers(given, name)) != len(ids):
            raise RowError(f"{name} has {len(values):,} entries, and input_ids {len(ids):,}")
        return values

    ones, labels = [1] * len(ids), column("labels", ids)
    if any(label not in (token, _NO_LOSS) for token, label in zip(ids, labels, strict=True)):
        raise RowError(f"each label must be its own token's id or {_NO_LOSS}; labels must not be shifted")
    attention, masks = column("attention_mask", ones), [column(name, ones) for name in _MASKS]
    kept = [at for at, flag in enumerate(attention) if flag]
    positions = column("position_ids", list(range(len(ids))))
    restarts = any(positions[at] == 0 for at in kept[1:])
    if restarts or len(_numbers(pop_first(rest, "seq_lengths"), "seq_lengths")) > 1 or max(attention, default=0) > 1:
        raise RowError("the row is several sequences packed together; give each as a row, and ftpipe packs them")
    if any(value not in (0, 1) for mask in masks for value in mask):
        raise RowError("a mask must hold only 0 and 1")
    trained = [labels[at] != _NO_LOSS and all(mask[at] for mask in masks) for at in kept]
    return Pretokenized([ids[at] for at in kept], trained)


def _numbers(value: Any, name: str) -> list[int]:
    values = as_list(value or [], name)
    if all(isinstance(each, int) for each in values):
        return values
    if not all(isinstance(each, int | float) and each % 1 == 0 for each in values):
        raise RowError(f"{name} must be a list of whole numbers")
    return list(map(int, values))
