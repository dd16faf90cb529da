"""Parsing the text that a model generated into its answer, its reasoning and its tool calls."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from ftpipe.data.chat.assistant_turns import ChatFormat
from ftpipe.data.chat.template import (
    ANSWER,
    ANSWERED,
    ASKED,
    CALLED,
    CALLED_TWICE,
    KEY,
    PROBE_TOOLS,
    REASONED,
    THOUGHT,
    TOOL,
    VALUE,
)
from ftpipe.data.messages import Conversation, Message
from ftpipe.data.rows.records import RowError

THINK = "<think>", "</think>"
_TAG = r"<[^<>]+>|\[[A-Z_]+\]"
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Reply:
    # The text without the reasoning. Tool calls remain in it as the model wrote them.
    content: str
    reasoning: str = ""
    # The parsed tool calls, each with `name` and `arguments`.
    calls: list[dict[str, Any]] = field(default_factory=list)
    # Whether generation reached its token limit before a stop token.
    is_cut_off: bool = False
    # The whole reply in the template's markup, without the stop token.
    written: str = field(default="", compare=False)
    # Whether it ends within its reasoning, which is then all of `content`.
    is_in_thought: bool = field(default=False, compare=False)

    @property
    def text(self) -> str:
        """The answer, preceded by any reasoning in <think> tags."""
        return f"<think>\n{self.reasoning}\n</think>\n\n{self.content}" if self.reasoning else self.content

    @property
    def shown(self) -> str:
        return f"{self.text}…" if self.is_cut_off else self.text


@dataclass(frozen=True)
class ReplyFormat:
    """The markup that a chat template puts around answers, reasoning and tool calls."""

    is_chat: bool = False
    # The text that the template puts before and after a plain answer, and before and after reasoning.
    lead: str = ""
    trail: str = ""
    thought_opener: str = THINK[0]
    thought_closer: str = THINK[1]
    # The text before each tool call's name, and a regex for one argument if arguments are tags and not JSON.
    call_opener: str = ""
    argument: str = ""
    # Whether tool calls are written as Python function calls.
    is_pythonic: bool = False
    # Whether the prompt itself opens a thought, so that an answer is reasoning until it closes that.
    opens_thought: bool = False

    @classmethod
    def of(cls, chat: ChatFormat) -> "ReplyFormat":
        lead, _, trail = _rendered_turn(chat, ANSWERED).removesuffix(chat.terminators[0]).partition(ANSWER)
        before, _, rest = _rendered_turn(chat, REASONED).partition(THOUGHT)
        after = rest.partition(ANSWER)[0].strip()
        thought_opener, thought_closer = (before.strip(), after) if after else THINK
        calls = _rendered_turn(chat, CALLED_TWICE) or _rendered_turn(chat, CALLED)
        is_pythonic = f"{TOOL}({KEY}=" in calls
        # The opener is the text that each call has before its name. If a template writes a name twice, the one
        # before the arguments counts.
        openers = [each.rpartition(TOOL)[0] for each in calls.removeprefix(lead).split(KEY)[:-1]]
        opener = commonprefix([each[::-1] for each in openers[: 1 if is_pythonic else 2]])[::-1]  # noqa: RUF071
        opener = opener.rpartition(TOOL)[2].lstrip("|>").strip()
        tags = re.search(rf"(<[^<>]*>?){KEY}([^{{}}]*?>)\s*{VALUE}\s*(</[^<>]+>)", calls)
        argument = ""
        if tags:
            before_name, before_value, after_value = map(_any_spacing, tags.groups())
            argument = rf"{before_name}([^<>]+?){before_value}\s*(.*?)\s*{after_value}"
        opens_thought = chat.prompt([ASKED])[0].rstrip().endswith(THINK[0])
        return cls(True, lead, trail, thought_opener, thought_closer, opener, argument, is_pythonic, opens_thought)

    def read(self, text: str, *, is_cut_off: bool = False) -> Reply:
        if not self.is_chat:
            return Reply(text, is_cut_off=is_cut_off)
        openers = tuple(filter(None, (self.thought_opener, THINK[0])))
        has_begun = self.opens_thought or text.lstrip().startswith(openers)
        is_in_thought = has_begun and self.thought_closer not in text and THINK[1] not in text
        text, reasoning = text.removeprefix(self.lead).removesuffix(self.trail), ""
        for opener, closer in ((self.thought_opener, self.thought_closer), THINK):
            if closer in text and not reasoning:
                before, _, text = text.partition(closer)
                reasoning, text = before.strip().removeprefix(opener).strip(), text.lstrip()
        return Reply(text, reasoning, list(self._calls(text)), is_cut_off, is_in_thought=is_in_thought)

    def letters(self, reply: Reply) -> str:
        """Return a reply's reasoning and answer without white space and markup, in which servers differ."""
        text = "".join((reply.reasoning + reply.content).split())
        for markup in sorted((self.lead, self.thought_opener, self.thought_closer, *THINK), key=len, reverse=True):
            text = text.replace("".join(markup.split()), "")
        return text

    def _calls(self, text: str) -> Iterator[dict[str, Any]]:
        if '"name"' in self.call_opener:
            # Each call is one JSON object. Without the template's tag, no server would take it for a call.
            tags = re.findall(_TAG, self.call_opener)
            for found in _json_objects(text) if all(tag in text for tag in tags) else ():
                if isinstance(found.get("name"), str):
                    given = [found[key] for key in ("arguments", "parameters", "args") if key in found]
                    yield {"name": found["name"], "arguments": given[0] if given else {}}
        elif self.is_pythonic:
            yield from _python_calls(text.partition(self.call_opener)[2] if self.call_opener else text)
        elif self.call_opener:
            parts = re.split(rf"{_any_spacing(self.call_opener)}\s*([\w.-]+)", text)[1:]
            for name, rest in zip(parts[::2], parts[1::2], strict=True):
                yield {"name": name, "arguments": self._arguments(rest)}

    def _arguments(self, text: str) -> Any:
        """Parse a tool call's arguments into a dict, or return their text if the notation is not known."""
        if self.argument:
            return dict(re.findall(self.argument, text, re.DOTALL))
        return next(_json_objects(text), " ".join(text.split()))


def _rendered_turn(chat: ChatFormat, message: Message) -> str:
    """Render an assistant message as the model would write it, or return "" if the template fails on it."""
    tools = PROBE_TOOLS if message.tool_calls else None
    conversation = chat.dialect.with_tools_as_text(Conversation([ASKED, message], [False, True], tools))
    try:
        return next(chat.turns(conversation.messages, [len(conversation.messages) - 1], conversation.tools)).answer_text
    except RowError:
        return ""


def _any_spacing(markup: str) -> str:
    return r"\s*".join(map(re.escape, markup.split()))


def _python_calls(text: str) -> list[dict[str, Any]]:
    """Parse tool calls that are written as Python calls with keyword arguments. No code is run."""
    try:
        tree = ast.parse(text[: text.rfind(")") + 1].lstrip("[ \n"))
        calls = sorted((each for each in ast.walk(tree) if isinstance(each, ast.Call)), key=lambda each: each.lineno)
        return [
            {"name": ast.unparse(call.func), "arguments": {each.arg: _json_value(each.value) for each in call.keywords}}
            for call in calls
        ]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _json_value(node: ast.expr) -> Any:
    """Convert a Python literal to a JSON value, or return the expression's source text if that fails."""
    with suppress(ValueError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(node)))
    return ast.unparse(node)


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    """Yield the outermost JSON objects in a text."""
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with suppress(ValueError, RecursionError):
            found, end = _DECODER.raw_decode(text, start)
            yield found
        start = text.find("{", end)
