"""Which columns play which role, and how a record becomes a conversation, a pair of them or a document."""

import re
from dataclasses import dataclass
from typing import Any, TypeGuard

from ftpipe.data.rows.messages import ONLY_TEXT, REASONING_KEYS, as_list, as_text, read_messages, read_tools
from ftpipe.data.rows.pairs import Side, joined, pair_of, transcript
from ftpipe.data.rows.records import CONTINUES, Conversation, Document, Message, Pair, RowError, normalise_name

Record = dict[str, Any]

_PLACEHOLDER = re.compile(r"\{([^{}\"':\s][^{}\"':\n]*)\}")
# Columns that a detected shape picks up wherever a row has them, since the first rows may not.
OPTIONAL_COLUMNS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
    "context": ("input", "context"),
}
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_BLANK_PROMPT = {"role": "user", "content": ""}
_MEDIA = re.compile(
    r"^data:(image|audio|video)/|^\S[^\n]{0,400}\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|avi|mov)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shape:
    # Role → a column's name, or a template over columns.
    columns: dict[str, str]
    # Whether ftpipe chose the columns. A user's own choice is taken as complete.
    detected: bool

    @property
    def is_text(self) -> bool:
        return "text" in self.columns

    @property
    def is_pair(self) -> bool:
        return "chosen" in self.columns

    def describe(self) -> str:
        if self.is_pair:
            return f"pairs, {self.columns['chosen']} over {self.columns['rejected']}"
        return "raw text" if self.columns == {"text": "text"} else " → ".join(self.columns.values())

    def read(self, record: Record) -> Conversation | Pair | Document:
        if self.detected:
            self._refuse_media(record)
        if self.is_text:
            return Document(as_text(self._value("text", record)), ends=CONTINUES not in record)
        if self.is_pair:
            return pair_of(*(self._conversation(record, self._side(role, record)) for role in ("chosen", "rejected")))
        if "messages" in self.columns:
            return self._conversation(record, read_messages(self._value("messages", record) or []))
        conversation = self._conversation(record, self._answered(record))
        if self.detected and conversation.messages[0] == _BLANK_PROMPT and len(conversation.messages) == 2:
            # A blank cell would teach this answer as the reply to nothing, so the row counts as an empty one.
            return Document("")
        return conversation

    def _conversation(self, record: Record, side: Side) -> Conversation:
        messages, trained = side
        system = as_text(self._value("system", record))
        if system.strip() and not any(message["role"] == "system" for message in messages):
            messages, trained = [{"role": "system", "content": system}, *messages], [False, *trained]
        request = self._value("prompt", record) if "prompt" in self.columns else None
        tools = request.get("tools") if _is_request(request) else None
        return Conversation(messages, trained, read_tools(tools or self._value("tools", record)))

    def _answered(self, record: Record) -> Side:
        messages, trained = read_messages(_history(self._value("history", record)))
        asked, answer = self._asked(record), self._value("answer", record)
        if not _is_conversation(answer):
            answer = [{"role": "assistant", "content": as_text(answer), "reasoning": self._value("reasoning", record)}]
        answered, answer_trained = read_messages(answer)
        return [*messages, *asked, *answered], [*trained, *[False] * len(asked), *answer_trained]

    def _side(self, role: str, record: Record) -> Side:
        prompt = read_messages(_history(self._value("history", record)))[0]
        if "prompt" in self.columns and (asked := self._asked(record)) != [_BLANK_PROMPT]:
            prompt += asked
        return joined(prompt, read_messages(as_turns(self._value(role, record), has_prompt=bool(prompt))))

    def _asked(self, record: Record) -> list[Message]:
        prompt = self._value("prompt", record)
        if _is_request(prompt):
            prompt = prompt["messages"]
        if _is_conversation(prompt):
            return read_messages(prompt)[0]
        parts = [as_text(prompt)]
        if self.detected and self.columns["prompt"] == "instruction":
            parts.append(as_text(self._value("context", record)))
        return [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]

    def _value(self, role: str, record: Record) -> Any:
        if role not in self.columns:
            names = OPTIONAL_COLUMNS[role] if self.detected else ()
            return next((record[name] for name in names if record.get(name)), None)
        source = self.columns[role]
        if not _PLACEHOLDER.search(source):
            return record.get(normalise_name(source)) if role in OPTIONAL_COLUMNS else _column(record, source)
        # One pass of plain substitution: braces in the data, and anything else in the template, stay text.
        return _PLACEHOLDER.sub(lambda match: as_text(_column(record, match[1])), source)

    def _refuse_media(self, record: Record) -> None:
        for name, value in record.items():
            if not isinstance(value, str) and name not in self.columns.values() and holds_media(value):
                raise RowError(media_refusal(name))


def columns_named_in(source: str) -> list[str]:
    return [normalise_name(name) for name in _PLACEHOLDER.findall(source) or [source]]


def holds_media(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and holds_media(value[0])
    if isinstance(value, dict):
        return "sampling_rate" in value or any(holds_media(value.get(key)) for key in ("bytes", "path", "url"))
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA.search(value[:500])))


def media_refusal(column: str) -> str:
    return (
        f"the column {column} holds images, audio or video, and {ONLY_TEXT}; "
        "if the text stands without them, name its columns with data.columns"
    )


def _column(record: Record, name: str) -> Any:
    try:
        return record[normalise_name(name)]
    except KeyError:
        raise RowError(f"the row has no column {name}; it has {', '.join(record) or 'none'}") from None


def as_turns(side: Any, *, has_prompt: bool) -> Any:
    """Return one side of a pair as messages: its answer alone, or its whole conversation."""
    if _is_conversation(side):
        return side
    return (None if has_prompt else transcript(as_text(side))) or [{"role": "assistant", "content": as_text(side)}]


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(keys <= set(first) for keys in _MESSAGE_KEYS)


def _is_request(value: Any) -> TypeGuard[Record]:
    """Return whether this is a prompt in OpenAI's form: the messages, and perhaps tools."""
    return isinstance(value, dict) and _is_conversation(value.get("messages"))


def _history(value: Any) -> list[Any]:
    """Read Alpaca's earlier turns, which are pairs of a prompt and its answer."""
    messages = []
    for item in as_list(value or [], "history"):
        if isinstance(item, dict):
            messages.append(item)
        elif isinstance(item, list) and len(item) == 2:
            messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            raise RowError("each item of history must be a [prompt, answer] pair")
    return messages
