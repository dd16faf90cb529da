"""Which columns play which role, and how a record becomes a conversation, a pair of them or a document."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ftpipe.data.messages import (
    Conversation,
    ImagePart,
    Message,
    MessageDict,
    ReasoningPart,
    images_in,
    without_last_answers,
)
from ftpipe.data.rows.images import (
    IMAGE_IN_ANSWER,
    IN_ANY_ROW,
    USUAL_COLUMNS,
    ImageSlot,
    awaits_images,
    holds_media,
    image_sources,
    is_image,
    media_refusal,
    place_images,
)
from ftpipe.data.rows.message_formats import (
    REASONING_KEYS,
    Content,
    are_parts,
    messages_in,
    pieces_of,
    plain_text,
    read_messages,
    read_tools,
    text_of,
)
from ftpipe.data.rows.records import (
    CONTINUES,
    PREDICTION,
    Record,
    RowError,
    as_list,
    is_empty,
    normalise_name,
    parse_structure,
    take,
)
from ftpipe.data.rows.row_types import (
    PROMPT,
    Document,
    Pair,
    Pretokenized,
    PromptOnly,
    Rated,
    Side,
    is_good,
    joined,
    pair_of,
    read_pretokenized,
    transcript,
)
from ftpipe.data.rows.unused_fields import Kinds, Leftovers

RowContent = Conversation | Pair | Rated | PromptOnly | Document | Pretokenized

_PLACEHOLDER = re.compile(r"\{([^{}\"':\s][^{}\"':\n]*)\}")
# Columns that a detected shape picks up wherever a row has them, since the first rows may not.
OPTIONAL_COLUMNS = {
    "system": ("system", "system_prompt", "systeminstruction", "system_instruction"),
    "tools": ("tools", "functions", "toolconfig"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
    "context": ("input", "context"),
    "documents": ("documents",),
    "template_args": ("chat_template_kwargs",),
    "images": IN_ANY_ROW,
}
_BLANK_PROMPT = Message.of("user")


@dataclass(frozen=True)
class Shape:
    # Role → a column's name, or a template over columns.
    columns: dict[str, str]
    # Whether ftpipe chose the columns. A user's own choice is taken as complete.
    detected: bool
    # What training leaves of the file's sampled rows.
    leftovers: Kinds = field(default_factory=dict)
    # The optional columns that those rows use, by role. A suggested override must name them too.
    optional: dict[str, str] = field(default_factory=dict)
    # The kind of row that the objective has asked for, where the columns alone do not show it.
    kind: str | None = None
    # Whether any of the sampled rows has an image. Others may have one all the same.
    has_images: bool = False

    @property
    def is_text(self) -> bool:
        """Return whether the rows have no turns, and so need no chat template."""
        return "text" in self.columns or "input_ids" in self.columns

    @property
    def is_pair(self) -> bool:
        return "chosen" in self.columns

    def describe(self) -> str:
        return self._describe_text() + ", with images" * self.has_images

    def _describe_text(self) -> str:
        if self.is_pair:
            return f"pairs, {self.columns['chosen']} over {self.columns['rejected']}"
        names = {role: " ".join(name.split()) for role, name in self.columns.items() if role != "images"}
        if self.kind == PROMPT:
            reference = f", with {names.pop('answer')} as the reference" if "answer" in names else ""
            return f"prompts from {', '.join(names.values())}{reference}"
        rating = f", rated by {names.pop('label')}" if "label" in names else ""
        return "raw text" if self.columns == {"text": "text"} else " → ".join(names.values()) + rating

    def read(self, record: Record) -> RowContent:
        return _Reading(self, record).content()

    def as_given(self, record: Record, history: list[Message]) -> str | list[MessageDict]:
        """Return a prompt as the row has it: as a text, or as messages."""
        is_text = "prompt" in self.columns and not messages_in(record.get(self.columns["prompt"]))
        shown = [message.as_dict() for message in history]
        return str(shown[-1]["content"]) if is_text else shown

    def read_with_leftovers(self, record: Record) -> tuple[RowContent, list[tuple[str, str]]]:
        """Return the row's content, and the name and kind of each field that is not used as it stands."""
        reading = _Reading(self, record)
        content, leftovers = reading.content(), reading.leftovers
        leftovers.leave(reading.rest)
        texts = [message.text for message in getattr(content, "messages", [])] or [getattr(content, "text", "")]
        if self.kind == PROMPT:
            # A reference may well be JSON. A list is more likely several answers, and stays a leftover.
            leftovers.structures = [
                (name, value)
                for name, value in leftovers.structures
                if name != self.columns.get("answer") or isinstance(value, list)
            ]
        learns_all = not (self.is_pair or self.kind)
        return content, list(leftovers.kinds(texts, is_raw_text="text" in self.columns, learns_all=learns_all))


class _Reading:
    """One record on its way through a shape. A column stays in `rest` until it is used."""

    def __init__(self, shape: Shape, record: Record) -> None:
        self._shape, self._columns, self._record = shape, shape.columns, record
        self.rest = {name: value for name, value in record.items() if name != CONTINUES}
        self.leftovers = Leftovers()

    def content(self) -> RowContent:
        if self._shape.detected:
            self._refuse_media()
        if "input_ids" in self._columns:
            return read_pretokenized(self._value("input_ids"), self.rest)
        if "text" in self._columns:
            if (text := plain_text(self._pieces("text"))) is None:
                raise RowError("raw text cannot hold an image; give the row a prompt and an answer")
            return Document(text, ends=CONTINUES not in self._record)
        if self._shape.is_pair:
            chosen = self._side("chosen")
            return pair_of(self._conversation(chosen), self._conversation(self._side("rejected", chosen)))
        if "messages" in self._columns:
            value = self._value("messages") or []
            conversation = self._conversation(self._messages((isinstance(value, str) and transcript(value)) or value))
        else:
            conversation = self._conversation(self._answered())
            if self._shape.detected and conversation.messages[0] == _BLANK_PROMPT and len(conversation.messages) == 2:
                # A blank cell would teach this answer as the reply to nothing, so the row counts as an empty one.
                return Document("")
        if self._shape.kind == PROMPT:
            return _prompt_of(conversation)
        if "label" in self._columns:
            # The rating is for the last answer. All before it is its prompt.
            last = max((at for at, each in enumerate(conversation.trained) if each), default=None)
            trained = [at == last for at in range(len(conversation.trained))]
            return Rated(replace(conversation, trained=trained), is_good(self._value("label"), self._columns["label"]))
        return conversation

    def _conversation(self, side: Side) -> Conversation:
        messages, trained = side
        if not any(message.role == "system" for message in messages) and not _is_blank(system := self._system()):
            messages, trained = [Message.of("system", *system), *messages], [False, *trained]
        request = self._value("prompt") if "prompt" in self._columns else None
        tools = request.get("tools") if isinstance(request, dict) and "messages" in request else None
        messages = place_images(messages, self._images(messages))
        return Conversation(messages, trained, read_tools(tools or self._value("tools")), self._variables())

    def _images(self, messages: list[Message]) -> list[str] | None:
        """Return the images of the row's column, or None where it has no such column."""
        if not self._shape.detected:
            return image_sources(self._value("images")) if "images" in self._columns else None
        name = self._image_column or next(
            (each for each in USUAL_COLUMNS if self._record.get(each) and awaits_images(messages, self._record[each])),
            None,
        )
        if name is None:
            return [] if self._columns.get("images") in self._record else None
        # Beside images that the messages name themselves, another column only describes them.
        if name not in USUAL_COLUMNS and any(image.source for image in images_in(messages)):
            return None
        return image_sources(self._column(name))

    @cached_property
    def _image_column(self) -> str | None:
        """Return the file's column of images or, where this row has nothing in it, another that shows some."""
        if self._record.get(own := self._columns.get("images", "")):
            return own
        return next((name for name in IN_ANY_ROW if name in self._record and is_image(self._record[name])), None)

    def _system(self) -> list[str | ImagePart]:
        value = self._value("system")
        # Gemini's is a message.
        return self._pieces("system", value["parts"] if isinstance(value, dict) and "parts" in value else value)

    def _variables(self) -> dict[str, Any]:
        given = self._value("template_args") or {}
        variables = parse_structure(given, "chat_template_kwargs") if isinstance(given, str) else given
        if not isinstance(variables, dict):
            raise RowError('chat_template_kwargs must be an object such as {"enable_thinking": false}')
        if documents := self._value("documents"):
            is_prose = isinstance(documents, str) and not documents.lstrip().startswith(("[", "{"))
            listed = [documents] if is_prose else as_list(documents, "documents")
            return {**variables, "documents": [each if isinstance(each, dict) else {"text": each} for each in listed]}
        return variables

    def _answered(self) -> Side:
        messages, trained = self._history()
        asked = self._asked()
        if self._shape.kind == PROMPT and asked[-1].role == "assistant" and self._columns.get("answer") != PREDICTION:
            raise RowError(
                f"{self._columns['prompt']} ends with an assistant's message, and a begun answer cannot be continued; "
                "remove it or, if it is the reference, name the column as data.columns.messages"
            )
        if "answer" not in self._columns:
            return [*messages, *asked], [*trained, *[False] * len(asked)]
        value = self._value("answer")
        answer = messages_in(value)
        # A written-out dialogue can be the very text that a model is to produce.
        if answer is None or (isinstance(value, str) and len(answer) > 1 and not messages_in(self._value("prompt"))):
            pieces = self._pieces("answer", _first_span(value))
            thought = self._value("reasoning")
            reasoning = ReasoningPart(text_of(None if is_empty(thought) else thought, self.leftovers, IMAGE_IN_ANSWER))
            answered, answer_trained = [Message.of("assistant", reasoning, *pieces)], [True]
        else:
            answered, answer_trained = self._messages(answer)
        if self._columns["answer"] == PREDICTION:
            # It takes the place of the answer that the conversation had.
            asked = without_last_answers(asked)
        if len(answered) > len(asked) and answered[: len(asked)] == asked:
            # The answer's column holds the whole conversation.
            asked = []
        return [*messages, *asked, *answered], [*trained, *[False] * len(asked), *answer_trained]

    def _side(self, role: str, chosen: Side | None = None) -> Side:
        prompt, value = self._history()[0], self._value(role)
        if "prompt" in self._columns and (asked := self._asked()) != [_BLANK_PROMPT]:
            prompt += asked
        turns = messages_in(value)
        if turns is None:
            if (text := plain_text(self._pieces(role, value))) is None:
                raise RowError(IMAGE_IN_ANSWER)
            turns = (None if prompt else transcript(text)) or [{"role": "assistant", "content": text}]
        side = self._messages(turns)
        if chosen and not prompt and [message.role for message in side[0]] == ["assistant"]:
            # ms-swift gives a whole conversation, and another last answer.
            prompt = chosen[0][:-1]
        return joined(prompt, side)

    def _asked(self) -> list[Message]:
        if turns := messages_in(self._value("prompt")):
            return self._messages(turns)[0]
        columns = [self._pieces("prompt")]
        if "context" in self._columns or (self._shape.detected and self._columns["prompt"] == "instruction"):
            columns.append(self._pieces("context"))
        separated = [piece for pieces in columns if not _is_blank(pieces) for piece in ("\n\n", *pieces)]
        return [Message.of("user", *separated[1:])]

    def _history(self) -> Side:
        """Read Alpaca's earlier turns, which are pairs of a prompt and its answer."""
        messages = []
        for item in as_list(self._value("history") or [], "history"):
            if isinstance(item, dict):
                messages.append(item)
            elif isinstance(item, list) and len(item) == 2:
                messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
            else:
                raise RowError("each item of history must be a [prompt, answer] pair")
        return self._messages(messages)

    def _messages(self, value: Any) -> Side:
        return read_messages(value, self.leftovers)

    def _pieces(self, role: str, value: Any = None) -> list[str | ImagePart]:
        value = self._value(role) if value is None else value
        if value and isinstance(value, dict | list) and not are_parts(value):
            self.leftovers.structures.append((self._columns.get(role, role), value))
        return pieces_of(value, self.leftovers)

    def _value(self, role: str) -> Any:
        if role not in self._columns:
            names = [name for name in OPTIONAL_COLUMNS[role] if self._shape.detected and self._record.get(name)]
            return self._column(names[0]) if names else None
        source = self._columns[role]
        if not _PLACEHOLDER.search(source):
            is_absent = role in OPTIONAL_COLUMNS and normalise_name(source) not in self._record
            return None if is_absent else self._column(source)
        # One pass of plain substitution: braces in the data, and anything else in the template, stay text.
        pieces: list[str | ImagePart] = []
        for at, each in enumerate(_PLACEHOLDER.split(source)):
            pieces += self._substitute(each) if at % 2 else [each]
        text = plain_text(pieces)
        return Content(pieces) if text is None else text

    def _substitute(self, name: str) -> list[str | ImagePart]:
        if normalise_name(name) == normalise_name(self._columns.get("images", "")):
            return [ImageSlot() for _ in image_sources(self._column(name))]
        return pieces_of(self._column(name), self.leftovers)

    def _column(self, name: str) -> Any:
        if (key := normalise_name(name)) not in self._record:
            raise RowError(f"the row has no column {name}; it has {', '.join(self._record) or 'none'}")
        take(self.rest, key)
        return self._record[key]

    def _refuse_media(self) -> None:
        read = {*self._columns.values(), None if self._shape.is_text else self._image_column}
        for name, value in self._record.items():
            if not isinstance(value, str) and name not in read and holds_media(value):
                raise RowError(media_refusal(name, value))


def _prompt_of(conversation: Conversation) -> PromptOnly | Document:
    if (history := conversation.as_prompt()) is None:
        return Document("")
    answers = conversation.messages[len(history.messages) :]
    return PromptOnly(history, next((answer for answer in answers if not answer.is_blank), None))


def _is_blank(pieces: list[str | ImagePart]) -> bool:
    return all(isinstance(piece, str) and not piece.strip() for piece in pieces)


def columns_named_in(source: str) -> list[str]:
    return [normalise_name(name) for name in _PLACEHOLDER.findall(source) or [source]]


def is_span(value: Any) -> bool:
    """Return whether an answer is SQuAD's: texts with their places in the context, by column or by answer."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and {"text", "answer_start"} <= set(first)


def _first_span(value: Any) -> Any:
    """Return the first of SQuAD's answers, which are rewordings of each other, and any other value as it is."""
    if not is_span(value):
        return value
    text = (value[0] if isinstance(value, list) else value)["text"]
    return next(iter(text), "") if isinstance(text, list) else text
