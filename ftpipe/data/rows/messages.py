"""Every way of writing a conversation, brought to one: OpenAI's, with tool arguments as objects."""

import json
import re
from typing import Any

from ftpipe.data.rows.records import Message, RowError, normalise_keys, parse_json

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {alias: role for role, aliases in _ROLE_NAMES.items() for alias in aliases}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KEYS = ("images", "image", "audio", "audios", "video", "videos")
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
ONLY_TEXT = "ftpipe trains on text only"


def read_messages(value: Any) -> tuple[list[Message], list[bool]]:
    """Return the messages, and for each whether it is trained."""
    items = as_list(value, "the conversation")
    read = [_read_message(item, number) for number, item in enumerate(items, 1)]
    messages: list[Message] = []
    trained: list[bool] = []
    for item, (message, weight) in zip(items, read, strict=True):
        if _is_call_turn(item) and "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
            # ShareGPT writes the text and the calls of one turn as separate items.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
            trained.append(weight)
    _name_tool_results(messages)
    return messages, trained


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools = [parse_json(tool, "a tool") if isinstance(tool, str) else tool for tool in as_list(value, "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("each tool must be an object with a name and parameters")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    stripped = {name: value for name, value in message.items() if name != "reasoning_content"}
    if thought := _LEADING_THOUGHT.match(message["content"]):
        stripped["content"] = message["content"][thought.end() :]
    return stripped


def as_list(value: Any, what: str) -> list[Any]:
    """Return a list, also where a CSV cell or a careless export holds it as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, what)
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise RowError(f"{what} must be a list, not {type(value).__name__ if value is not None else 'null'}")
    return value


def as_text(value: Any) -> str:
    """Return text as it is, and numbers and structures as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    is_typed_list = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if is_typed_list and any(map(_is_content_part, value)):
        return "".join(map(_part_text, value))

    def spelled(other: Any) -> str:
        if isinstance(other, bytes):
            raise RowError(f"the row holds binary data, such as an image or audio; {ONLY_TEXT}")
        return str(other)

    if isinstance(value, dict | list | bool | int | float):
        return json.dumps(value, ensure_ascii=False, default=spelled)
    return spelled(value)


def _is_content_part(part: dict[str, Any]) -> bool:
    kind = str(part["type"])
    return kind in _TEXT_PARTS or any(word in kind for word in ("image", "audio", "video"))


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise RowError(f"the row holds a content part of type {kind} with no text; {ONLY_TEXT}")
    return str(part["text"])


def _role_of(item: dict[str, Any]) -> Any:
    return item["role"] if item.get("role") is not None else item.get("from")


def _is_call_turn(item: dict[str, Any]) -> bool:
    return _ROLES.get(str(_role_of(normalise_keys(item))).strip().lower()) == "call"


def _read_message(item: Any, number: int) -> tuple[Message, bool]:
    if not isinstance(item, dict):
        raise RowError(f'message {number} is not an object such as {{"role": "user", "content": "..."}}')
    item = normalise_keys(item)
    written = _role_of(item)
    role = _ROLES.get(str(written).strip().lower())
    if role is None:
        problem = "has no role" if written is None else f"has the unknown role {written!r}"
        raise RowError(f"message {number} {problem}; known roles are {', '.join(_ROLES)}")
    if any(item.get(key) for key in _MEDIA_KEYS):
        raise RowError(f"message {number} holds an image, audio or video; {ONLY_TEXT}")
    calls = item.get("tool_calls") or item.get("function_call")
    if not calls and not {"content", "value", "text"} & set(item):
        raise RowError(f"message {number} has no content")
    content = next((item[key] for key in ("content", "value", "text") if item.get(key) is not None), None)
    if role == "call":
        role, content, calls = "assistant", None, content
    if isinstance(content, dict) and "type" in content and _is_content_part(content):
        content = [content]
    if isinstance(content, list) and role != "tool":
        content = "".join(_part_text(part) for part in content)
    message: Message = {"role": role, "content": as_text(content)}
    message.update({key: item[key] for key in ("name", "tool_call_id") if isinstance(item.get(key), str)})
    if role == "assistant":
        if reasoning := next((item[key] for key in REASONING_KEYS if item.get(key)), None):
            message["reasoning_content"] = as_text(reasoning)
        if (calls or _is_call_turn(item)) and (listed := as_list(calls, f"message {number}'s tool call")):
            message["tool_calls"] = [_read_call(call) for call in listed]
    weight = item.get("weight")
    if weight not in (None, 0, 1):
        raise RowError(f"message {number} has weight {weight!r}; only 0 (not trained) and 1 are supported")
    return message, role == "assistant" and weight != 0


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("a tool call has no name")
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = parse_json(arguments.strip() or "{}", f"the text of the arguments to {function['name']}")
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments to {function['name']} must be an object")
    identity = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def _name_tool_results(messages: list[Message]) -> None:
    """Add the tool's name to each result. Some templates print it, and most data leaves it out."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", []))
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if "id" in call and call["id"] == message.get("tool_call_id")]
            call = (by_id or waiting)[0]
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
