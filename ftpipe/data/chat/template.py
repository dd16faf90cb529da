"""Rendering a tokenizer's chat template, and finding out by trial which message format the template expects."""

import inspect
import json
import re
import string
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import count, product
from typing import Any

from ftpipe.data.messages import Conversation, Message, MessageDict, Part, ReasoningPart, TextPart, ToolCall, Tools
from ftpipe.data.rows.records import RowError
from ftpipe.pipeline.errors import InputError, first_line

Variables = dict[str, Any]

# Probe texts. Rendering them in place of a row's texts shows what a template does with each part of a message.
QUESTION, ANSWER, SYSTEM, THOUGHT = "Zq1question", "Zq2answer", "Zq3system", "Zq4thought"

TOOL, _PURPOSE, KEY, VALUE, _RESULT = "zq5tool", "Zq6purpose", "zq7key", "Zq8value", "Zq9result"
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A key."}}, "required": [KEY]}
PROBE_TOOL = {"name": TOOL, "description": _PURPOSE, "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": PROBE_TOOL}]
PROBE_CALL = ToolCall(TOOL, {KEY: VALUE})
# Probe messages.
INSTRUCTED = Message.of("system", SYSTEM)
ASKED = Message.of("user", QUESTION)
ANSWERED = Message.of("assistant", ANSWER)
REASONED = Message.of("assistant", ReasoningPart(THOUGHT), ANSWER)
CALLED = Message.of("assistant", PROBE_CALL)
CALLED_TWICE = Message.of("assistant", PROBE_CALL, PROBE_CALL)
RETURNED = Message.of("tool", _RESULT, name=TOOL)

_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
# Mistral's templates accept no other kind of id, and the others accept any.
_STRICT_ID = re.compile(r"[A-Za-z0-9]{9}")
TOOLS_AS_TEXT = (
    "You may call these functions:\n<tools>\n{}\n</tools>\n"
    "To call one, write a JSON object with its name and arguments between <tool_call> and </tool_call>."
)


def unusable_template(cause: str) -> InputError:
    return InputError(
        f"Labels cannot be derived from this chat template: {cause}. "
        "Choose another with model.chat_template=chatml or model.chat_template=FILE."
    )


class Renderer:
    """Renders message dicts with the tokenizer's chat template, with fixed variables and a fixed date."""

    def __init__(self, tokenizer: Any, today: str, variables: Variables | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "The data holds conversations, but the model has no chat template, as is usual for a base model. "
                "Add model.chat_template=chatml, or name the model's instruct version."
            )
        self._tokenizer = tokenizer
        try:
            # A model can have a second template for rows with tools.
            plain, with_tools = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}])
        except ValueError:
            raise unusable_template("the model has several templates and none is the default") from None
        self.shows_date = "strftime_now" in plain + with_tools
        self.clock = _stopped_clock(date.fromisoformat(today)) if self.shows_date else ""
        self._plain, self._with_tools = self.clock + plain, self.clock + with_tools
        self.variables = {name: value for name, value in (variables or {}).items() if self.reads(name)}
        # Some templates loop over the tools without asking whether there are any.
        self.no_tools: Tools = None
        asked = [{"role": "user", "content": QUESTION}]
        if not self.try_render(asked) and self.try_render(asked, []):
            self.no_tools = []

    def reads(self, variable: str) -> bool:
        """Return whether the template uses a variable of this name."""
        return variable in self._names

    @cached_property
    def _names(self) -> set[str]:
        from jinja2 import Environment, TemplateError, nodes

        # Only transformers knows the generation tag.
        text = _GENERATION_TAG.sub("", self._plain + self._with_tools)
        try:
            tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(text)
        except TemplateError as error:
            raise unusable_template(first_line(error)) from None
        # A row must not be able to set apply_chat_template's own arguments, such as chat_template.
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        return {each.name for each in tree.find_all(nodes.Name)} - reserved - {"messages"}

    def render(
        self, messages: list[MessageDict], tools: Tools = None, *, prompt: bool = False, more: Variables | None = None
    ) -> str:
        return str(self._applied(messages, tools, add_generation_prompt=prompt, tokenize=False, **more or {}))

    @cached_property
    def marks_answers(self) -> bool:
        return bool(_GENERATION_TAG.search(self._plain))

    def marked(self, messages: list[MessageDict], tools: Tools) -> tuple[list[int], list[int]]:
        """Return the token ids, and for each whether it stands between the template's generation tags."""
        found = self._applied(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
        return found["input_ids"], found["assistant_masks"]

    def _applied(self, messages: list[MessageDict], tools: Tools, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=self.no_tools if tools is None else tools,
                chat_template=self._with_tools if tools else self._plain,
                **self.variables | options,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template fails on this conversation ({first_line(error)})") from None

    def try_render(self, messages: list[MessageDict], tools: Tools = None, *, prompt: bool = False) -> str:
        """Render the messages, or return "" if the template fails on them."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except RowError:
            return ""


def _stopped_clock(today: date) -> str:
    """Return a Jinja macro that overrides `strftime_now`, so that the template always sees the date `today`."""
    codes = [f"%{letter}" for letter in string.ascii_letters if letter not in "EOnst"]
    values = {code: today.strftime(code) for code in codes} | {"%-d": str(today.day), "%-m": str(today.month)}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    # A Python function cannot be passed in as a template variable, hence a macro.
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


@dataclass(frozen=True)
class Dialect:
    """What one chat template supports, and in which form it wants content, tool calls and their arguments."""

    content_as_parts: bool = False
    has_system: bool = True
    # Whether the template can show tool definitions, calls and results. If not, they go into the text, Hermes-style.
    has_tools: bool = True
    has_calls: bool = True
    has_results: bool = True
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    needs_call_ids: bool = False
    # Whether a turn with calls may have both text and reasoning.
    has_text_beside_reasoning: bool = True

    def rewrites(self, conversation: Conversation) -> bool:
        """Return whether the conversation uses tools in a way that the chat template cannot render."""
        return bool(conversation.tools and not self.has_tools) or any(
            (message.tool_calls and not self.has_calls) or (message.role == "tool" and not self.has_results)
            for message in conversation.messages
        )

    def with_tools_as_text(self, conversation: Conversation) -> Conversation:
        """Move tool definitions, calls and results into the message text where the template does not support them."""
        messages: list[Message] = []
        trained: list[bool] = []
        after_result = False
        for message, is_trained in zip(conversation.messages, conversation.trained, strict=True):
            is_result = message.role == "tool" and not self.has_results
            if is_result:
                earlier: list[Part | str] = []
                if after_result:
                    earlier = [*messages.pop().parts, "\n"]
                    trained.pop()
                message = Message.of("user", *earlier, "<tool_response>\n", *message.parts, "\n</tool_response>")
            elif message.tool_calls and not self.has_calls:
                functions = [_json(call.as_dict()["function"]) for call in message.tool_calls]
                calls = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
                text = "\n".join(filter(None, [message.text, *calls]))
                message = message.with_parts(ReasoningPart(message.reasoning), text)
            messages.append(message)
            trained.append(is_trained)
            after_result = is_result
        if not conversation.tools or self.has_tools:
            return replace(conversation, messages=messages, trained=trained)
        listing = TOOLS_AS_TEXT.format("\n".join(map(_json, conversation.tools)))
        first = messages[0]
        if first.role == "system":
            messages[0] = first.with_parts(*first.parts, f"\n\n{listing}")
        elif not self.has_system and first.role == "user":
            messages[0] = first.with_parts(f"{listing}\n\n", *first.parts)
        else:
            messages, trained = [Message.of("system", listing), *messages], [False, *trained]
        return replace(conversation, messages=messages, trained=trained, tools=None)

    def as_dicts(self, messages: list[Message]) -> list[MessageDict]:
        """Convert each message to the dict that the chat template expects."""
        if not self.has_system and any(message.role == "system" for message in messages):
            raise RowError(
                "the row has a system prompt, and the chat template has no place for one; move it into the first "
                "user message, or choose another template with model.chat_template"
            )
        return [self._as_dict(message) for message in (_with_ids(messages) if self.needs_call_ids else messages)]

    def _as_dict(self, message: Message) -> MessageDict:
        result = message.as_dict()
        if message.reasoning:
            result["thinking"] = message.reasoning
        if message.tool_calls:
            if message.reasoning and not self.has_text_beside_reasoning:
                result["content"] = ""
            if self.null_beside_calls and not result["content"]:
                result["content"] = None
            if self.arguments_as_text:
                for call in result["tool_calls"]:
                    call["function"]["arguments"] = _json(call["function"]["arguments"])
        if message.images:
            # The template is never shown where an image comes from.
            result["content"] = [
                {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": "image"}
                for part in message.content
            ]
        elif self.content_as_parts and result["content"] is not None:
            result["content"] = [{"type": "text", "text": result["content"]}]
        return result


def probe_dialect(renderer: Renderer) -> Dialect:
    """Find out which message features a chat template supports, and in which form, by rendering test messages."""

    def shown(dialect: Dialect, messages: list[Message], tools: Tools = None) -> str:
        return renderer.try_render(dialect.as_dicts(messages), tools, prompt=messages[-1].role != "assistant")

    for dialect in (Dialect(), Dialect(content_as_parts=True)):
        text = shown(dialect, [ASKED, ANSWERED])
        if QUESTION in text and ANSWER in text:
            break
    else:
        try:
            renderer.render([ASKED.as_dict(), ANSWERED.as_dict()])
        except RowError as error:
            raise unusable_template(str(error).replace("this conversation", "a question and its answer")) from None
        raise unusable_template("it does not print a question and its answer")
    dialect = replace(
        dialect,
        has_system=SYSTEM in shown(dialect, [INSTRUCTED, ASKED]),
        has_tools=_PURPOSE in shown(dialect, [ASKED], PROBE_TOOLS),
    )
    tools = PROBE_TOOLS if dialect.has_tools else None
    fallback = replace(dialect, has_calls=False, has_results=False)
    for ids, null, as_text in product((False, True), repeat=3):
        trial = replace(dialect, needs_call_ids=ids, null_beside_calls=null, arguments_as_text=as_text)
        if not _shows_call(shown(trial, [ASKED, CALLED], tools)):
            continue
        crowded = REASONED.with_parts(*REASONED.parts, PROBE_CALL)
        trial = replace(trial, has_text_beside_reasoning=bool(shown(trial, [ASKED, crowded], tools)))
        if _RESULT in shown(trial, [ASKED, CALLED, RETURNED], tools):
            return trial
        if not fallback.has_calls:
            fallback = replace(trial, has_results=False)
    return fallback


def _shows_call(text: str) -> bool:
    """Return whether a test tool call's arguments were rendered properly: not double-encoded, not as a Python dict."""
    return VALUE in text and f'\\"{VALUE}' not in text and f"'{KEY}'" not in text


def _with_ids(messages: list[Message]) -> list[Message]:
    """Give each tool call and its result a matching id, in a form that all chat templates accept."""
    numbers = count(1)
    waiting: list[tuple[str | None, str]] = []
    result = []
    for message in messages:
        if calls := message.tool_calls:
            given = [call.id for call in calls]
            waiting = [(old, old if old and _STRICT_ID.fullmatch(old) else f"call{next(numbers):05}") for old in given]
            calls = [replace(call, id=new) for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message.with_parts(ReasoningPart(message.reasoning), *message.content, *calls)
        elif message.role == "tool" and waiting:
            pair = next((pair for pair in waiting if pair[0] == message.tool_call_id), waiting[0])
            waiting.remove(pair)
            message = replace(message, tool_call_id=pair[1])
        result.append(message)
    return result


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
