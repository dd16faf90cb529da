"""Turning a row into a conversation, preference pair or document, given what each of its columns holds."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ftpipe.data.messages import Conversation, ImagePart, Message, MessageDict, TextPart, without_last_answers
from ftpipe.data.rows import images, message_formats, row_types
from ftpipe.data.rows.images import IN_ANY_ROW, ImageSlot
from ftpipe.data.rows.label_spellings import respelled
from ftpipe.data.rows.message_formats import REASONING_KEYS, Content, messages_in, pieces_of, plain_text, read_messages
from ftpipe.data.rows.records import (
    CONTINUES,
    PREDICTION,
    Record,
    RowError,
    as_list,
    as_text,
    is_empty,
    normalise_name,
    parse_structure,
    pop_first,
)
from ftpipe.data.rows.row_types import PROMPT, Document, Pair, Pretokenized, PromptOnly, Rated, Turns
from ftpipe.data.rows.split_marks import marks_a_test_row, names_a_flag, names_a_split
from ftpipe.data.rows.unused_fields import LeftoverKinds, Leftovers

# Maps a role to a column's name, or to a template over columns.
Columns = dict[str, str]
RowContent = Conversation | Pair | Rated | PromptOnly | Document | Pretokenized

# A column's name in braces, and optionally how many decimals its numbers get: {price:.2f}.
_PLACEHOLDER = re.compile(r"\{([^{}\"':\s][^{}\"':\n]*)(?::\.(\d)f)?\}")
# A part that needs its columns to be filled, and what stands there otherwise: [?with {input}?:without?].
_OPTIONAL_PART = re.compile(r"\[\?(.*?)(?:\?:(.*?))?\?\]", re.DOTALL)
_NUMBER = re.compile(r"(-?\d+)(?:\.(\d+))?")
# With detected column roles, these columns are read from any row that has them, since the first rows may lack them.
OPTIONAL_COLUMNS = {
    "system": ("system", "system_prompt", "systeminstruction", "system_instruction", "system_message"),
    "tools": ("tools", "functions", "toolconfig"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
    "context": ("input", "context"),
    "documents": ("documents",),
    "template_args": ("chat_template_kwargs",),
    "images": IN_ANY_ROW,
}
_OPTIONAL_NAMES = {name for names in OPTIONAL_COLUMNS.values() for name in names}
_BLANK_PROMPT = Message.of("user")


@dataclass(frozen=True)
class Shape:
    """A data file's column mapping: which columns hold the prompt, the answer, the images and so on."""

    columns: Columns
    # Whether ftpipe chose the columns. If the user named them, no optional column is added.
    detected: bool
    # The fields of the file's sampled rows that training does not use.
    leftovers: LeftoverKinds = field(default_factory=dict)
    # The optional columns that the sampled rows use, by role. A suggested override must name them too.
    optional: dict[str, str] = field(default_factory=dict)
    # PROMPT or LABELLED, if the objective wants that kind of row. The columns alone show the other kinds.
    kind: str | None = None
    # Whether any of the sampled rows has an image. Later rows may have images even if not.
    has_images: bool = False
    # Whether the columns were taken for texts and their labels by their values, since their names do not say.
    is_assumed: bool = False
    # Where the answers are labels: each one's usual spelling, by its `label_key`. Rows are read in that spelling.
    spellings: dict[str, str] = field(default_factory=dict)
    # The unused columns that say which split a row is in.
    marks: list[str] = field(default_factory=list)
    # Whether the rows have their prompts in the system message, so that a blank user message is no missing prompt.
    asks_in_system: bool = False
    # The used columns whose sampled values are all whole numbers that end in .0, as pandas writes them beside gaps.
    whole_floats: list[str] = field(default_factory=list)
    # The unused columns that some of the sampled rows lack or leave empty.
    with_gaps: list[str] = field(default_factory=list)

    @property
    def is_text(self) -> bool:
        """Whether the rows are raw text or token ids, and so need no chat template."""
        return "text" in self.columns or "input_ids" in self.columns

    @property
    def is_pair(self) -> bool:
        return "chosen" in self.columns

    def describe(self) -> str:
        names = {role: " ".join(name.split()) for role, name in self.columns.items() if role != "images"}
        if self.is_pair:
            text = f"pairs, {self.columns['chosen']} over {self.columns['rejected']}"
        elif self.kind == PROMPT:
            reference = f", with {names.pop('answer')} as the reference" if "answer" in names else ""
            text = f"prompts from {', '.join(names.values())}{reference}"
        else:
            rating = f", rated by {names.pop('label')}" if "label" in names else ""
            text = "raw text" if self.columns == {"text": "text"} else " → ".join(names.values()) + rating
        if self.is_assumed:
            text += f" (assumed, since {names['answer']} holds labels; data.columns sets others)"
        return f"{text}, with images" if self.has_images else text

    def test_mark(self, record: Record) -> str | None:
        """Return the name of the column that marks a row as a test or validation row, if one does."""
        for name, value in record.items():
            # A column that only the test rows have may be missing from the sampled rows.
            is_marking = (
                name in self.marks or names_a_split(name) or (names_a_flag(name) and name not in self.leftovers)
            )
            if is_marking and marks_a_test_row(name, value) and name not in self.used_columns:
                return name
        return None

    @property
    def used_columns(self) -> set[str]:
        sources = *self.columns.values(), *self.optional.values()
        return {name for source in sources for name in columns_named_in(source)}

    def read(self, record: Record) -> RowContent:
        return self._read_plain(record) or _RecordReader(self, record).content()

    def _read_plain(self, record: Record) -> Conversation | None:
        """Read a row that is only a prompt and an answer as plain text, several times faster, or else return None."""
        if self.kind or self.columns.keys() != {"prompt", "answer"} or not _OPTIONAL_NAMES.isdisjoint(record):
            return None
        texts = [record.get(normalise_name(self.columns[role])) for role in ("prompt", "answer")]
        # A text that opens with a bracket may hold messages.
        prompt, answer = (text if isinstance(text, str) and text.lstrip()[:1] not in "[{" else "" for text in texts)
        if not (prompt and answer) or any(isinstance(value, dict | list | bytes) for value in record.values()):
            return None
        messages = [Message("user", (TextPart(prompt),)), Message("assistant", (TextPart(answer),))]
        return respelled(Conversation(messages, [False, True]), self.spellings)

    def read_prompt(self, record: Record) -> Conversation | Pretokenized | None:
        """Return a row's prompt without any answer, for predict, or None if the prompt is blank."""
        content = self.read(record)
        if isinstance(content, Conversation):
            return _as_prompt(content, self)
        return content if isinstance(content, Pretokenized) else None

    def as_given(self, record: Record, history: list[Message]) -> str | list[MessageDict]:
        """Return a row's prompt for reward functions: a string if its column holds plain text, else message dicts."""
        is_text = "prompt" in self.columns and not messages_in(record.get(self.columns["prompt"]))
        shown = [message.as_dict() for message in history]
        return str(shown[-1]["content"]) if is_text else shown

    def read_with_leftovers(self, record: Record) -> tuple[RowContent, list[tuple[str, str]]]:
        """Return the training example in a row, and the name and category of each field that it does not use."""
        reading = _RecordReader(self, record)
        content, leftovers = reading.content(), reading.leftovers
        leftovers.add(reading.rest)
        messages = getattr(content, "messages", [])
        texts = [message.text_with_tags for message in messages] or [getattr(content, "text", "")]
        if self.kind == PROMPT:
            # A reference may well be JSON. A list is more likely several answers, and stays a leftover.
            answer, structures = self.columns.get("answer"), leftovers.structures
            leftovers.structures = [
                (name, each) for name, each in structures if name != answer or isinstance(each, list)
            ]
        learns_all = not (self.is_pair or self.kind)
        return content, list(leftovers.kinds(texts, is_raw_text="text" in self.columns, learns_all=learns_all))


class _RecordReader:
    """Builds the training example from one row's columns, and tracks which fields go unused."""

    def __init__(self, shape: Shape, record: Record) -> None:
        self._shape, self._columns, self._record = shape, _columns_for(record, shape.columns), record
        self.rest = {name: value for name, value in record.items() if name != CONTINUES}
        self.leftovers = Leftovers()

    def content(self) -> RowContent:
        if self._shape.detected:
            images.refuse_media_in_row(self._record, self._columns, takes_images=not self._shape.is_text)
        if "input_ids" in self._columns:
            return row_types.read_pretokenized(self._value("input_ids"), self.rest)
        if "text" in self._columns:
            if (text := plain_text(self._pieces("text"))) is None:
                raise RowError("raw text cannot hold an image; give the row a prompt and an answer")
            return Document("" if self._is_unfilled("text") else text, ends=CONTINUES not in self._record)
        if self._shape.is_pair:
            turns_of_chosen = self._pair_side("chosen")
            chosen = self._conversation(turns_of_chosen)
            rejected = self._conversation(self._pair_side("rejected", turns_of_chosen))
            return Document("") if _has_blank_prompt(chosen, self._shape) else row_types.make_pair(chosen, rejected)
        if "messages" in self._columns:
            value = self._value("messages") or []
            turns = row_types.parse_transcript(value) if isinstance(value, str) else None
            conversation = self._conversation(read_messages(turns or value, self.leftovers))
        else:
            conversation = self._conversation(self._prompt_and_answer())
        has_other_answers = any(conversation.trained) and "label" not in self._columns
        if not has_other_answers and _has_blank_prompt(conversation, self._shape):
            # Its answer would be learnt as the reply to nothing, so the row counts as an empty one.
            return Document("")
        conversation = respelled(conversation, self._shape.spellings)
        if self._shape.kind == PROMPT:
            return _prompt_only(conversation, self._shape)
        if "label" in self._columns:
            # The rating is for the last answer. Everything before that answer is its prompt.
            last = max((at for at, each in enumerate(conversation.trained) if each), default=None)
            trained = [at == last for at in range(len(conversation.trained))]
            is_good = row_types.is_good(self._value("label"), self._columns["label"])
            return Rated(replace(conversation, trained=trained), is_good)
        return conversation

    def _conversation(self, side: Turns) -> Conversation:
        messages, trained = side
        if not any(message.role == "system" for message in messages) and not _is_blank(system := self._system()):
            messages, trained = [Message.of("system", *system), *messages], [False, *trained]
        request = self._value("prompt") if "prompt" in self._columns else None
        tools = request.get("tools") if isinstance(request, dict) and "messages" in request else None
        messages = images.place_images(messages, self._images(messages))
        images.refuse_unfilled_boxes(self._record, messages)
        tools, variables = message_formats.read_tools(tools or self._value("tools")), self._variables()
        if not variables.get("documents"):
            prompted = row_types.prompted_turns((messages, trained), asks_in_system=self._shape.asks_in_system)
            if prompted != trained:
                self.leftovers.add({"answers to blank prompts": True})
            trained = prompted
        return Conversation(messages, trained, tools, variables)

    def _images(self, messages: list[Message]) -> list[str] | None:
        """Return the path or URL of each image in the row's image column, or None if it has no such column."""
        if not self._shape.detected:
            return images.image_sources(self._value("images")) if "images" in self._columns else None
        return images.detected_images(self._record, self._columns, messages, self._column)

    def _system(self) -> list[str | ImagePart]:
        value = self._value("system")
        # Gemini's system instruction is a message with parts.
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

    def _prompt_and_answer(self) -> Turns:
        messages, trained = self._history()
        asked = self._prompt()
        is_predicted = self._columns.get("answer") == PREDICTION
        if self._shape.kind == PROMPT and asked[-1].role == "assistant" and not is_predicted:
            raise RowError(
                f"{self._columns['prompt']} ends with an assistant's message, and a begun answer cannot be continued; "
                "remove it or, if it is the reference, name the column as data.columns.messages"
            )
        if "answer" not in self._columns:
            return [*messages, *asked], [*trained, *[False] * len(asked)]
        value = self._value("answer")
        answer = messages_in(value)
        # A dialogue in a string may be the very text that the model should write, so it stays text.
        if answer is None or (isinstance(value, str) and len(answer) > 1 and not messages_in(self._value("prompt"))):
            reasoning = message_formats.reasoning_in(self._value("reasoning"), self.leftovers)
            answered, answer_trained = [self._answer("answer", _first_span(value), reasoning)], [True]
        else:
            answered, answer_trained = read_messages(answer, self.leftovers)
        if is_predicted:
            # The prediction replaces the conversation's own answer.
            asked = without_last_answers(asked)
        if len(answered) > len(asked) and answered[: len(asked)] == asked:
            # The answer's column holds the whole conversation.
            asked = []
        return [*messages, *asked, *answered], [*trained, *[False] * len(asked), *answer_trained]

    def _pair_side(self, role: str, chosen: Turns | None = None) -> Turns:
        prompt, value = self._history()[0], self._value(role)
        if "prompt" in self._columns and (asked := self._prompt()) != [_BLANK_PROMPT]:
            prompt += asked
        if turns := messages_in(value):
            side = read_messages(turns, self.leftovers)
        else:
            answer = self._answer(role, value)
            is_text = not (prompt or answer.images or answer.reasoning or answer.tool_calls)
            turns = row_types.parse_transcript(answer.text) if is_text else None
            side = read_messages(turns, self.leftovers) if turns else ([answer], [True])
        if chosen and not prompt and [message.role for message in side[0]] == ["assistant"]:
            # ms-swift gives a whole conversation, and another last answer.
            prompt = chosen[0][:-1]
        return row_types.prepend_prompt(prompt or [_BLANK_PROMPT] * ("prompt" in self._columns), side)

    def _prompt(self) -> list[Message]:
        has_context = "context" in self._columns or (self._shape.detected and self._columns["prompt"] == "instruction")
        context = self._pieces("context") if has_context else []
        if turns := messages_in(self._value("prompt")):
            messages = read_messages(turns, self.leftovers)[0]
            if not _is_blank(context):
                messages[-1] = messages[-1].with_parts(*messages[-1].parts, "\n\n", *context)
            return messages
        if _is_blank(context) and self._is_unfilled("prompt"):
            return [_BLANK_PROMPT]
        columns = self._pieces("prompt"), context
        separated = [piece for pieces in columns if not _is_blank(pieces) for piece in ("\n\n", *pieces)]
        return [Message.of("user", *separated[1:])]

    def _history(self) -> Turns:
        """Read the `history` column, which holds earlier messages or Alpaca's [prompt, answer] pairs."""
        messages = []
        for item in as_list(self._value("history") or [], "history"):
            if isinstance(item, dict):
                messages.append(item)
            elif isinstance(item, list) and len(item) == 2:
                messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
            else:
                raise RowError("each item of history must be a [prompt, answer] pair")
        return read_messages(messages, self.leftovers)

    def _pieces(self, role: str, value: Any = None) -> list[str | ImagePart]:
        value = self._value(role) if value is None else value
        self._note_structure(role, value)
        return pieces_of(value, f"the column {self._columns.get(role, role)}", self.leftovers)

    def _answer(self, role: str, value: Any, reasoning: str = "") -> Message:
        self._note_structure(role, value)
        value = "" if self._is_unfilled(role) else value
        return message_formats.answer_of(value, f"the column {self._columns[role]}", self.leftovers, reasoning)

    def _note_structure(self, role: str, value: Any) -> None:
        """Record that a column's list or dict will be trained on as JSON text, so that the user can be told."""
        if value and isinstance(value, dict | list) and not message_formats.is_part_list(value):
            self.leftovers.structures.append((self._columns.get(role, role), value))

    def _value(self, role: str) -> Any:
        """Return the row's value for a role such as "prompt", from one column or a "{column}" format string."""
        if role not in self._columns:
            names = [name for name in OPTIONAL_COLUMNS[role] if self._shape.detected and self._record.get(name)]
            return self._column(names[0]) if names else None
        source = self._columns[role]
        if not _PLACEHOLDER.search(source):
            is_absent = role in OPTIONAL_COLUMNS and normalise_name(source) not in self._record
            return None if is_absent else self._column(source)
        # One pass of plain substitution: braces in the data, and anything else in the template, stay text.
        first, *rest = _PLACEHOLDER.split(source)
        pieces: list[str | ImagePart] = [first]
        for name, decimals, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            pieces += [*self._substitute(name, decimals), following]
        text = plain_text(pieces)
        return Content(pieces) if text is None else text

    def _substitute(self, name: str, decimals: str | None) -> list[str | ImagePart]:
        value = self._column(name)
        if normalise_name(name) == normalise_name(self._columns.get("images", "")):
            return [ImageSlot() for _ in images.image_sources(value)]
        if decimals:
            return [_with_decimals(as_text(value), int(decimals))]
        return pieces_of(value, f"the column {name}", self.leftovers)

    def _is_unfilled(self, role: str) -> bool:
        """Return whether a role has a template whose columns are all blank in this row."""
        values = [self._column(name) for name, _ in _PLACEHOLDER.findall(self._columns[role])]
        return bool(values) and all(is_empty(each.strip() if isinstance(each, str) else each) for each in values)

    def _column(self, name: str) -> Any:
        if (key := normalise_name(name)) not in self._record:
            raise RowError(f"the row has no column {name}; it has {', '.join(self._record) or 'none'}")
        pop_first(self.rest, key)
        return self._record[key]


def _as_prompt(conversation: Conversation, shape: Shape) -> Conversation | None:
    """Return a conversation without its last answers, or None if that leaves nothing to answer."""
    messages = without_last_answers(conversation.messages)
    if all(message.role == "system" for message in messages) or _has_blank_prompt(conversation, shape):
        return None
    return replace(conversation, messages=messages, trained=[False] * len(messages))


def _has_blank_prompt(conversation: Conversation, shape: Shape) -> bool:
    is_blank = row_types.has_blank_prompt(conversation.messages, asks_in_system=shape.asks_in_system)
    return is_blank and not conversation.variables.get("documents")


def _prompt_only(conversation: Conversation, shape: Shape) -> PromptOnly | Document:
    if (history := _as_prompt(conversation, shape)) is None:
        return Document("")
    answers = conversation.messages[len(history.messages) :]
    return PromptOnly(history, next((answer for answer in answers if not answer.is_blank), None))


def _is_blank(pieces: list[str | ImagePart]) -> bool:
    return all(isinstance(piece, str) and not piece.strip() for piece in pieces)


def _columns_for(record: Record, columns: Columns) -> Columns:
    """Return the columns with each optional part decided for this row, less the optional roles that are left empty."""
    if not any("[?" in source for source in columns.values()):
        return columns

    def chosen(part: re.Match[str]) -> str:
        is_filled = not any(is_empty(record.get(name)) for name in columns_named_in(part[1]))
        return part[1] if is_filled else part[2] or ""

    decided = {role: _OPTIONAL_PART.sub(chosen, source) for role, source in columns.items()}
    return {role: source for role, source in decided.items() if source or role not in OPTIONAL_COLUMNS}


def required_columns(source: str) -> list[str]:
    """Return the columns that a name or a template needs even where its optional parts are left out."""
    rest = _OPTIONAL_PART.sub(r"\2", source)
    return columns_named_in(rest) if rest else []


def columns_named_in(source: str) -> list[str]:
    source = _OPTIONAL_PART.sub(r"\1\2", source)
    return [normalise_name(name) for name, _ in _PLACEHOLDER.findall(source) or [(source, "")]]


def with_formats(source: str, names: list[str], spec: str) -> str:
    """Return a column's name, or a template, as a template in which the columns `names` have a format such as .0f."""

    def formatted(found: re.Match[str]) -> str:
        return f"{{{found[1]}:{spec}}}" if normalise_name(found[1]) in names and not found[2] else found[0]

    if _PLACEHOLDER.search(source):
        return _PLACEHOLDER.sub(formatted, source)
    return f"{{{source}:{spec}}}" if normalise_name(source) in names else source


def _with_decimals(text: str, decimals: int) -> str:
    """Add or remove a number's last zeros, to give it this many decimals. It is never rounded."""
    if not (number := _NUMBER.fullmatch(text)):
        return text
    fraction = (number[2] or "").rstrip("0").ljust(decimals, "0")
    return f"{number[1]}.{fraction}" if fraction else number[1]


def is_span(value: Any) -> bool:
    """Return whether an answer is in SQuAD's format, with `text` and `answer_start`."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and {"text", "answer_start"} <= set(first)


def _first_span(value: Any) -> Any:
    """Return the first answer's text if `value` is in SQuAD's format, and otherwise `value` itself."""
    if not is_span(value):
        return value
    text = (value[0] if isinstance(value, list) else value)["text"]
    return next(iter(text), "") if isinstance(text, list) else text
