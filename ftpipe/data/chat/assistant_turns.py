"""Finding where each assistant turn begins and ends in the text that a chat template renders."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from ftpipe.data.chat.template import (
    ANSWER,
    ANSWERED,
    ASKED,
    CALLED,
    CALLED_TWICE,
    INSTRUCTED,
    PROBE_TOOLS,
    QUESTION,
    REASONED,
    RETURNED,
    SYSTEM,
    Renderer,
    Variables,
    probe_dialect,
    unusable_template,
)
from ftpipe.data.dropped_rows import Flag
from ftpipe.data.messages import Conversation, ImagePart, Message, MessageDict, Tools, images_in
from ftpipe.data.rows.records import RowError
from ftpipe.data.tokenizer import Vocabulary, any_of

_TAG = r"<[^<>\s]+>"
# As in Gemma 4's generation prompt: an opening tag, perhaps a channel's name, and a closing tag.
_EMPTY_THOUGHT = re.compile(rf"\s*{_TAG}\w*\s*{_TAG}\s*")
_UNCERTAIN = "so its labels would be a guess"


@dataclass(frozen=True)
class Turn:
    """A rendered conversation whose last assistant message is at `text[start:end]`."""

    text: str
    start: int
    end: int
    # The images whose placeholders the text holds, in order. All come before `start`.
    images: tuple[ImagePart, ...]
    # The text, such as <think>, with which the generation prompt begins the answer, and which this turn lacks.
    missing_opening: str = ""

    @property
    def answer_text(self) -> str:
        return self.text[self.start : self.end]


class ChatFormat:
    """Renders conversations with one chat template, and finds the assistant's turns for the loss mask.

    A template is refused if those turns cannot be located with certainty.
    """

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, today: str, variables: Variables | None = None) -> None:
        self.renderer = Renderer(tokenizer, today, variables)
        self._added = any_of(vocabulary.added.values())
        self.dialect = probe_dialect(self.renderer)
        self._marker = re.compile(f"{self._added.pattern}|{_TAG}")
        try:
            self._probe_answer(tokenizer.eos_token)
            # Whether the white space that ends a prompt gets other tokens once an answer follows, as where a prompt's
            # "<think>\n" meets the "\n</think>" of an empty thought.
            self.merges_with_prompt = self._probe_merging(vocabulary)
        except RowError as error:
            raise unusable_template(str(error)) from None
        if self.dialect.has_calls:
            self._probe_calls()

    def with_documents(self, documents: list[dict[str, Any]]) -> "ChatFormat":
        """Return a copy of this format that passes `documents` to the chat template as a variable."""
        # The copy keeps the headers and stop tokens that were found without documents.
        other = copy(self)
        other.renderer = copy(self.renderer)
        other.renderer.variables = {**self.renderer.variables, "documents": documents}
        return other

    def prompt(self, messages: list[Message], tools: Tools = None) -> tuple[str, tuple[ImagePart, ...]]:
        """Return the messages rendered with the generation prompt, and the images that they contain."""
        return self.renderer.render(self.dialect.as_dicts(messages), tools, prompt=True), images_in(messages)

    def turns(self, messages: list[Message], indices: list[int], tools: Tools = None) -> Iterator[Turn]:
        """For each assistant message in `indices`, yield the conversation rendered up to the end of that message."""
        dicts = self.dialect.as_dicts(messages)
        for index in indices:
            yield self._turn(dicts, index, tools, images_in(messages[:index]))

    def _turn(self, messages: list[MessageDict], index: int, tools: Tools, images: tuple[ImagePart, ...]) -> Turn:
        history = messages[:index]
        prompt = self.renderer.render(history, tools, prompt=True)
        text = self.renderer.render(messages[: index + 1], tools)
        start = self._answer_start(prompt, text, history, tools)
        if start is None:
            text, start = self._graft_turn(prompt, text, history, tools)
        text += self._call_closer if messages[index].get("tool_calls") else self._closer
        end = len(self._without_trailer(text))
        if not text.endswith(tuple(self.terminators), start, end):
            raise RowError(f"the chat template does not close message {index + 1} with a stop token, {_UNCERTAIN}")
        return Turn(text, start, end, images, missing_opening=prompt[start:] if prompt[start:].strip() else "")

    def plain_sample(self) -> str:
        """Render test conversations that show every token the template emits in ordinary chat."""
        opening = [INSTRUCTED] if self.dialect.has_system else []
        return self._try_render([*opening, ASKED, ANSWERED, ASKED, ANSWERED]) + self._try_render([ASKED], prompt=True)

    def rare_sample(self) -> str:
        """Render test conversations that show every token the template emits for reasoning and tools."""
        text = self._try_render([ASKED, REASONED])
        return text + "".join(self._try_render_with_tools(rest) for rest in ([CALLED], [CALLED, RETURNED, ANSWERED]))

    def _answer_start(self, prompt: str, text: str, history: list[MessageDict], tools: Tools) -> int | None:
        """Return the last answer's offset in `text`, or None if `text` and `prompt` differ in earlier messages."""
        if text.startswith(prompt):
            return len(prompt)
        # A generation prompt can go past the header and begin the answer, with <think> say.
        shared = _common_prefix(prompt, text)
        history_ends = len(_common_prefix(prompt, self.renderer.render(history, tools)))
        if self._always_prompts:
            # This template always appends the generation prompt, so no rendering shows where the history ends.
            history_ends = len(prompt) - len(self._after_question)
        return len(shared) if len(shared) > history_ends else None

    def _graft_turn(self, prompt: str, text: str, history: list[MessageDict], tools: Tools) -> tuple[str, int]:
        """Join `prompt` and the last answer of `text`. Return the joined text and the answer's offset."""
        # Some templates render earlier messages differently once an answer follows, so `text` is not usable as is.
        stand_in = self.renderer.render([*history, *self.dialect.as_dicts([ANSWERED])], tools)
        before, found, _ = stand_in.rpartition(self._lead + ANSWER)
        if not found or not text.startswith(before):
            raise RowError(f"the chat template hides where message {len(history) + 1} begins, {_UNCERTAIN}")
        header = prompt.removesuffix(self._prefill)
        text = header + text[len(before) :]
        return text, len(prompt if text.startswith(prompt) else header)

    def _without_trailer(self, text: str) -> str:
        return text.removesuffix(self._trailer).rstrip()

    def _probe_answer(self, eos: str | None) -> None:
        """Find the template's assistant header and stop token by rendering a test conversation."""
        asked = self.dialect.as_dicts([ASKED])
        prompt, text = self.renderer.render(asked, prompt=True), self._try_render([ASKED, ANSWERED])
        unprompted, closing = self.renderer.render(asked), text.rpartition(ANSWER)[2]
        in_history = self._try_render([ASKED, ANSWERED, ASKED], prompt=True).rpartition(ANSWER)[2]
        self._after_question = prompt.rpartition(QUESTION)[2]
        self._always_prompts = prompt == unprompted and not in_history.startswith(closing.rstrip())
        start = self._answer_start(prompt, text, asked, None)
        if start is None or ANSWER not in text[start:]:
            raise RowError("its prompt for an answer is not how it begins a finished answer")
        self._prefill = prompt[start:]
        # The text between a question and the start of its answer, without the token that ends the question.
        header = prompt[len(_common_prefix(prompt, unprompted)) : start]
        self.answer_header = header or prompt[:start].rpartition(QUESTION)[2]
        self._lead = text[start:].rpartition(ANSWER)[0]
        if self._lead.strip() and prompt == unprompted and not self._always_prompts:
            raise RowError("it ignores add_generation_prompt, so the role's header cannot be told from the answer")
        # Some templates end a turn only once another follows, with an end token or with the next role's marker.
        self._closer = self._call_closer = "" if closing.strip() else self._next_token(closing, in_history)
        closing += self._closer
        terminator = self._marker.search(closing)
        if terminator is None:
            raise RowError("it puts no stop token after an answer, so the model would not learn to stop")
        # Some templates close the answer's text with one token and the turn with a second. The second is not part of
        # the turn if it appears only at the very end of the conversation, or if it opens the next role's header.
        ends_question = "" if prompt == unprompted else unprompted.rpartition(QUESTION)[2]
        while terminator[0] != eos and (following := self._marker.match(closing, terminator.end())):
            both = terminator[0] + following[0]
            opens_header = both in self._after_question and both not in ends_question and following[0] != eos
            if opens_header or not in_history.startswith(closing[: following.end()]):
                break
            terminator = following
        self._trailer = closing[terminator.end() :]
        # The stop token that ends an answer, then any other stop token that ends a tool call.
        self.terminators = [terminator[0]]

    def _probe_merging(self, vocabulary: Vocabulary) -> bool:
        turn = with_thought(ANSWERED, next(self.turns([ASKED, ANSWERED], [1])), inlines=False)
        prompt, whole = (vocabulary.encode(text).ids for text in (turn.text[: turn.start], turn.text))
        return turn.text[: turn.start][-1:].isspace() and whole[: len(prompt)] != prompt

    def _next_token(self, text: str, longer: str) -> str:
        """Return the added token that comes right after `text` in `longer`, with any white space, or ""."""
        rest = longer.removeprefix(text) if longer.startswith(text) else ""
        found = self._added.search(rest)
        return rest[: found.end()] if found and not rest[: found.start()].strip() else ""

    def _probe_calls(self) -> None:
        """Find the stop token that ends a tool call's turn. Without one, fall back to tool calls as plain text."""
        text = self._try_render_with_tools([CALLED])
        if self._closer:
            self._call_closer = self._next_token(text, self._try_render_with_tools([CALLED, RETURNED]))
        text = self._without_trailer(text + self._call_closer)
        if text.endswith(self.terminators[0]):
            return
        last = [match[0] for match in self._marker.finditer(text) if match.end() == len(text)]
        twice = self._try_render_with_tools([CALLED_TWICE]).rpartition(QUESTION)[2]
        # A token that follows each of two calls closes a call, not the turn.
        closes_the_turn = last and twice.count(last[0]) <= 1
        if self._call_closer or (closes_the_turn and (not twice or self._without_trailer(twice).endswith(last[0]))):
            self.terminators += last
        else:
            self.dialect = replace(self.dialect, has_calls=False, has_results=False)

    def _try_render(self, messages: list[Message], *, prompt: bool = False) -> str:
        return self.renderer.try_render(self.dialect.as_dicts(messages), prompt=prompt)

    def _try_render_with_tools(self, answers: list[Message]) -> str:
        messages = [ASKED, *answers]
        conversation = self.dialect.with_tools_as_text(Conversation(messages, [False] * len(messages), PROBE_TOOLS))
        return self.renderer.try_render(self.dialect.as_dicts(conversation.messages), conversation.tools)


def group_turns(turns: Sequence[Turn]) -> list[list[Turn]]:
    """Group assistant turns into training sequences. Turns share one if their renderings agree on the history."""
    groups: list[list[Turn]] = []
    for turn in reversed(turns):
        through_turn = turn.text[: turn.end]
        for group in groups:
            if group[-1].text.startswith(through_turn) and turn.end <= group[0].start:
                group.insert(0, turn)
                break
        else:
            groups.insert(0, [turn])
    return groups


def with_thought(message: Message, turn: Turn, *, inlines: bool) -> Turn:
    """Begin a turn with the thought that generation opens, and if `inlines`, with reasoning that the template lost."""
    thought, opening, answer = _lost_thought(message, turn), turn.missing_opening, turn.text[turn.start :]
    if not (inlines if thought else opening):
        return turn
    has_reasoning = message.reasoning or "</think>" in message.text
    if _EMPTY_THOUGHT.fullmatch(opening) and not has_reasoning:
        added = opening
    elif opening.strip() not in ("", "<think>") or "<think>" in turn.answer_text:
        return turn
    elif "</think>" not in turn.answer_text:
        added = (opening or "<think>\n") + (f"{thought}\n" if thought else "") + "</think>\n\n"
        answer = answer.lstrip()
    else:
        # The template closes the thought itself.
        added = (opening or "<think>") + thought
    text = turn.text[: turn.start] + added + answer
    return Turn(text, turn.start + len(opening), turn.end + len(text) - len(turn.text), turn.images)


def _lost_thought(message: Message, turn: Turn) -> str:
    in_text = message.text.rpartition("</think>")[0].rpartition("<think>")[2]
    return "\n".join(each.strip() for each in (message.reasoning, in_text) if each.strip() not in turn.answer_text)


def check_answer(message: Message, turn: Turn) -> Flag:
    """Raise if the chat template left out a message's answer or tool call. Flag omissions such as reasoning."""
    text, flags = turn.answer_text, Flag.OTHER_PROMPT if turn.missing_opening else Flag(0)
    content = message.text.rpartition("</think>")[2]
    if _lost_thought(message, turn):
        flags |= Flag.LOST_REASONING
    calls = Counter(call.name for call in message.tool_calls)
    if any(text.count(name) < number for name, number in calls.items()):
        raise RowError("the chat template leaves out a tool call; some show only one call in a turn")
    # Search from the role's header on, since the generation prompt may have begun the answer.
    if content.strip() not in text and content.strip() not in turn.text[max(turn.start - 32, 0) : turn.end]:
        if not calls:
            raise RowError("the chat template changes or leaves out the text of an answer")
        flags |= Flag.LOST_TEXT
    return flags


def check_context(chat: ChatFormat, history: list[Message], tools: Tools, turn: Turn) -> None:
    """Refuse a row if the template leaves out one of its system, user or tool messages."""
    for index, message in enumerate(history):
        if message.role == "assistant":
            continue
        if not message.images and turn.text.find(message.text.strip(), 0, turn.start) >= 0:
            continue
        # The template may only have escaped or edited the text, which it will do in use as well.
        marked = [*history[:index], message.with_parts(SYSTEM), *history[index + 1 :]]
        if SYSTEM not in chat.renderer.try_render(chat.dialect.as_dicts(marked), tools, prompt=True):
            raise RowError(f"the chat template leaves out message {index + 1}, of the role {message.role}")


def _common_prefix(first: str, second: str) -> str:
    """Return the common prefix of two texts, shortened so that it does not end inside a <tag>."""
    shared = commonprefix([first, second])  # noqa: RUF071
    opened = re.search(r"<[^<>\s]*\Z", shared[-64:])
    return shared[: -len(opened[0])] if opened else shared
