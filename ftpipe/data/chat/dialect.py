"""The form in which a template wants its messages, found by trying, and conversations rewritten into that form."""

import json
import re
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any

from ftpipe.data.chat.rendering import ANSWER, QUESTION, SYSTEM, THOUGHT, Renderer, Tools, unusable_template
from ftpipe.data.rows.images import as_parts, has_images
from ftpipe.data.rows.records import Conversation, Message, RowError

TOOL, _PURPOSE, KEY, VALUE, _RESULT = "zq5tool", "Zq6purpose", "zq7key", "Zq8value", "Zq9result"
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A key."}}, "required": [KEY]}
PROBE_TOOL = {"name": TOOL, "description": _PURPOSE, "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": PROBE_TOOL}]
PROBE_CALL = {"type": "function", "function": {"name": TOOL, "arguments": {KEY: VALUE}}}
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
RETURNED: Message = {"role": "tool", "name": TOOL, "content": _RESULT}
INSTRUCTED: Message = {"role": "system", "content": SYSTEM}

# Mistral's templates accept no other kind of id, and the others accept any.
_STRICT_ID = re.compile(r"[A-Za-z0-9]{9}")
TOOLS_AS_TEXT = (
    "You may call these functions:\n<tools>\n{}\n</tools>\n"
    "To call one, write a JSON object with its name and arguments between <tool_call> and </tool_call>."
)


@dataclass(frozen=True)
class Dialect:
    content_as_parts: bool = False
    has_system: bool = True
    # What the template cannot show of these three is written into the text, in Hermes's form.
    has_tools: bool = True
    has_calls: bool = True
    has_results: bool = True
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    needs_call_ids: bool = False
    # Whether a turn with calls may have both text and reasoning.
    has_text_beside_reasoning: bool = True

    def rewrites(self, conversation: Conversation) -> bool:
        """Return whether any tool, call or result of this conversation is written into the text."""
        return bool(conversation.tools and not self.has_tools) or any(
            (message.get("tool_calls") and not self.has_calls) or (message["role"] == "tool" and not self.has_results)
            for message in conversation.messages
        )

    def with_tools_as_text(self, conversation: Conversation) -> Conversation:
        messages: list[Message] = []
        trained: list[bool] = []
        after_result = False
        for message, is_trained in zip(conversation.messages, conversation.trained, strict=True):
            is_result = message["role"] == "tool" and not self.has_results
            if is_result:
                text = f"<tool_response>\n{message['content']}\n</tool_response>"
                if after_result:
                    text = f"{messages.pop()['content']}\n{text}"
                    trained.pop()
                message = {"role": "user", "content": text}
            elif message.get("tool_calls") and not self.has_calls:
                calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
                text = "\n".join(filter(None, [message["content"], *calls]))
                message = {**{key: value for key, value in message.items() if key != "tool_calls"}, "content": text}
            messages.append(message)
            trained.append(is_trained)
            after_result = is_result
        if not conversation.tools or self.has_tools:
            return replace(conversation, messages=messages, trained=trained)
        listing = TOOLS_AS_TEXT.format("\n".join(map(_json, conversation.tools)))
        first = messages[0]
        if first["role"] == "system":
            messages[0] = {**first, "content": f"{first['content']}\n\n{listing}"}
        elif not self.has_system and first["role"] == "user":
            messages[0] = {**first, "content": f"{listing}\n\n{first['content']}"}
        else:
            messages, trained = [{"role": "system", "content": listing}, *messages], [False, *trained]
        return replace(conversation, messages=messages, trained=trained, tools=None)

    def spell(self, messages: list[Message]) -> list[Message]:
        """Return the same messages, one for one, as the template takes them."""
        if not self.has_system and any(message["role"] == "system" for message in messages):
            raise RowError(
                "the row has a system prompt, and the chat template has no place for one; move it into the first "
                "user message, or choose another template with model.chat_template"
            )
        return [self._spell(message) for message in (_with_ids(messages) if self.needs_call_ids else messages)]

    def _spell(self, message: Message) -> Message:
        message = dict(message)
        if reasoning := message.get("reasoning_content"):
            message["thinking"] = reasoning
        if calls := message.get("tool_calls"):
            if reasoning and not self.has_text_beside_reasoning:
                message["content"] = ""
            if self.null_beside_calls and not message["content"]:
                message["content"] = None
            if self.arguments_as_text:
                message["tool_calls"] = [
                    {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
                    for call in calls
                ]
        if has_images(message["content"] or ""):
            message["content"] = as_parts(message["content"])
        elif self.content_as_parts and message["content"] is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def probe_dialect(renderer: Renderer) -> Dialect:
    def shown(dialect: Dialect, messages: list[Message], tools: Tools = None) -> str:
        return renderer.attempt(dialect.spell(messages), tools, prompt=messages[-1]["role"] != "assistant")

    for dialect in (Dialect(), Dialect(content_as_parts=True)):
        text = shown(dialect, [ASKED, ANSWERED])
        if QUESTION in text and ANSWER in text:
            break
    else:
        try:
            renderer.render([ASKED, ANSWERED])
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
        crowded = {**CALLED, "content": ANSWER, "reasoning_content": THOUGHT}
        trial = replace(trial, has_text_beside_reasoning=bool(shown(trial, [ASKED, crowded], tools)))
        if _RESULT in shown(trial, [ASKED, CALLED, RETURNED], tools):
            return trial
        if not fallback.has_calls:
            fallback = replace(trial, has_results=False)
    return fallback


def _shows_call(text: str) -> bool:
    """Return whether the arguments are there, and are neither encoded twice nor printed as a Python dict."""
    return VALUE in text and f'\\"{VALUE}' not in text and f"'{KEY}'" not in text


def _with_ids(messages: list[Message]) -> list[Message]:
    numbers = count(1)
    waiting: list[tuple[str | None, str]] = []
    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            given = [call.get("id") for call in calls]
            waiting = [(old, old if _STRICT_ID.fullmatch(old or "") else f"call{next(numbers):05}") for old in given]
            calls = [{**call, "id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            pair = next((pair for pair in waiting if pair[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(pair)
            message = {**message, "tool_call_id": pair[1]}
        result.append(message)
    return result


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
