"""Reading messages, content parts and tools from the formats of OpenAI, Anthropic, Gemini, ShareGPT and others."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ftpipe.data.messages import LEADING_THINK_BLOCK, ImagePart, Message, Part, ReasoningPart, ToolCall, Tools
from ftpipe.data.rows.images import IMAGE_IN_ANSWER, USUAL_COLUMNS, image_sources, place_images, pop_image
from ftpipe.data.rows.records import (
    NO_OTHER_MEDIA,
    Record,
    RowError,
    as_list,
    as_text,
    is_empty,
    normalise_keys,
    parse_json,
    parse_structure,
    pop_first,
)
from ftpipe.data.rows.unused_fields import Leftovers

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
ROLES = {alias: role for role, aliases in _ROLE_NAMES.items() for alias in aliases}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_MEDIA_KEYS = ("audio", "audios", "video", "videos")
# Keys with which other trainers mark a message as trained, or as not trained.
_TRAINED_FLAGS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "is_trainable", "learn"),
)
_UNTRAINED_FLAGS = ("masked", "ignore", "no_loss", "skip_loss")
_FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# Keys that would change what is trained in a way that ftpipe does not support, with the reason to print.
_REFUSED_KEYS = {
    **dict.fromkeys(("replies", "children"), "a tree of turns; write each path through it as a row of its own"),
    **dict.fromkeys(("train_detail", "training_detail"), "labels for parts of a turn; only whole turns can be chosen"),
    "mask": 'which could mean trained or not trained; write "weight": 0 or 1 in its place',
}

_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"role", "parts"}, {"from", "value"})
ROLE_KEYS = ("role", "from", "author")
# ms-swift, XTuner and others have a question and its answer in one item.
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool")
_RESPONSE_ITEMS = ("function_call", "function_call_output", "reasoning")
_WRITTEN_LIST = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:.*\]\s*""", re.DOTALL)

_PART_TYPES = {
    "text": ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    "image": ("image", "image_url", "input_image", "inline_data", "inlineData"),
    "reasoning": ("thinking", "reasoning", "reasoningContent"),
    "call": ("tool_use", "tool_call", "toolUse", "functionCall", "function_call"),
    "result": ("tool_result", "toolResult", "functionResponse", "function_response"),
}
_PART_KINDS = {name: kind for kind, names in _PART_TYPES.items() for name in names}
# Keys that mark a part whose neighbours are parts. Bedrock and Gemini have no `type`, and name it by such a key.
_PART_MARKS = {"type", "reasoningContent", "toolUse", "toolResult", "functionCall", "functionResponse"}
_MEDIA = re.compile("image|audio|video|inline_?data|file_?data", re.IGNORECASE)

_ARGUMENTS = ("arguments", "parameters", "args", "input")


@dataclass
class Content:
    """The content of one message or column, split into text and images, reasoning, tool calls and tool results."""

    # Text and images, in order.
    pieces: list[str | ImagePart] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    # Anthropic, Bedrock and Gemini put a tool's results into a user's turn. Each becomes a message of its own.
    results: list[Message] = field(default_factory=list)


def messages_in(value: Any) -> Any:
    """Return the raw messages in a column's value, or None if the value is not a conversation."""
    if isinstance(value, str):
        if not _WRITTEN_LIST.fullmatch(value):
            return None
        try:
            value = parse_structure(value, "a list of messages")
        except RowError:
            # Invalid JSON may be an answer's text. A Python literal, as pandas writes it, never is.
            if "'" in value[:8]:
                raise
            return None
    if isinstance(value, dict) and not _is_message(value):
        # Unwrap an API request or a chat completion.
        with suppress(KeyError, IndexError, TypeError):
            if (reason := value["choices"][0]["finish_reason"]) in ("length", "content_filter"):
                raise RowError(f"its answer was cut off (finish_reason is {reason}), and would teach stopping there")
        with suppress(KeyError, IndexError, TypeError):
            value = value.get("messages") or value.get("message") or value["choices"][0]["message"]
    return value if _is_message(value[0] if isinstance(value, list) and value else value) else None


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("type") in _LANGCHAIN_TYPES:
        return "content" in item or "data" in item
    is_vendors = item.get("type") in _RESPONSE_ITEMS and not {"call_id", "summary"}.isdisjoint(item)
    return is_vendors or {"lc", "kwargs"} <= set(item) or any(keys <= set(item) for keys in _MESSAGE_KEYS)


def read_messages(value: Any, leftovers: Leftovers) -> tuple[list[Message], list[bool]]:
    """Parse a conversation in any supported format. Return its messages, and whether each is trained on."""
    messages: list[Message] = []
    trained: list[bool] = []
    for number, item in enumerate(_items_with_roles(as_list(value, "the conversation")), 1):
        role = _read_role(item, number)
        is_trained = _is_trained(item, role, number)
        read = _read_message(item, role, number, leftovers)
        if role == "call" and read[-1].tool_calls and messages and messages[-1].role == "assistant":
            # ShareGPT writes the text and the calls of one turn as separate items.
            if is_trained != trained[-1]:
                raise RowError(
                    f"the call in message {number} and the message before it form one turn, but only one of them is "
                    "marked as trained; give both the same weight"
                )
            turn, call = messages[-1], read[-1]
            reasoning = ReasoningPart("\n".join(filter(None, [turn.reasoning, call.reasoning])))
            messages[-1] = turn.with_parts(reasoning, *turn.content, *turn.tool_calls, *call.tool_calls)
        else:
            messages += read
            trained += [is_trained and message.role == "assistant" for message in read]
    _name_tool_results(messages)
    return messages, trained


def _items_with_roles(items: list[Any]) -> Iterator[Record]:
    """Yield a copy of each message dict with normalised keys, inferring the role where it is missing."""
    reasoning = None
    for number, given in enumerate(items, 1):
        if not isinstance(given, dict):
            raise RowError(f'message {number} is not an object such as {{"role": "user", "content": "..."}}')
        item = normalise_keys(given)
        if not item.keys().isdisjoint(ROLE_KEYS):
            plain = [item]
        elif item.get("type") == "reasoning":
            reasoning = pop_first(item, "content", "summary")
            continue
        else:
            plain = _with_roles(item)
        if reasoning:
            plain[0]["reasoning"], reasoning = reasoning, None
        yield from plain


def _with_roles(item: Record) -> list[Record]:
    """Convert a question-answer pair, or an OpenAI or LangChain item with no role, to message dicts with roles."""
    if keys := next((keys for keys in _EXCHANGES if set(keys) <= set(item)), None):
        said = zip(("system", "user", "assistant"), ("system", *keys), strict=True)
        turns = [{"role": role, "content": item.pop(key, None)} for role, key in said]
        return [*(turns[:2] if turns[0]["content"] else turns[1:2]), turns[2] | item]
    kind = pop_first(item, "type")
    if kind == "function_call":
        return [{"role": "tool_call", "content": item}]
    if kind == "function_call_output":
        result = {"role": "tool", "content": pop_first(item, "output"), "tool_call_id": pop_first(item, "call_id")}
        return [result | item]
    # The rest is LangChain's, whose serialized form names the class: AIMessage.
    if kind == "constructor" and isinstance(item.get("id"), list):
        kind = str(item["id"][-1]).removesuffix("Chunk").removesuffix("Message")
    inner = pop_first(item, "data", "kwargs")
    item = normalise_keys(inner) if isinstance(inner, dict) else item
    more = pop_first(item, "additional_kwargs")
    more = {key: value for key, value in more.items() if not item.get(key)} if isinstance(more, dict) else {}
    return [{"role": kind, **item, **more}]


def _read_role(item: Record, number: int) -> str:
    written = pop_first(item, *ROLE_KEYS)
    if role := ROLES.get(str(written).strip().lower()):
        return role
    problem = "has no role" if written is None else f"has the unknown role {written!r}"
    raise RowError(f"message {number} {problem}; known roles are {', '.join(ROLES)}")


def _is_trained(item: Record, role: str, number: int) -> bool:
    """Pop a message's training flags, such as `weight`, and return whether the message is trained on."""
    is_trained = is_answer = role in ("assistant", "call")
    for name in (*_TRAINED_FLAGS, *_UNTRAINED_FLAGS):
        if name not in item or is_empty(item[name]):
            continue
        flag = _FLAG_VALUES.get(str(item[name]).strip().lower())
        if flag is None:
            raise RowError(f"message {number} has {name} {item[name]!r}; only 0 (not trained) and 1 are supported")
        is_wanted = flag == (name in _TRAINED_FLAGS)
        is_trained &= is_wanted
        del item[name]
        # Only assistant messages are trained on. Leave a field behind, so that the flag is reported as unused.
        if is_wanted and not is_answer:
            item[f"{name} in the {role}'s turn"] = "asks to train what only data.train_on=all trains"
    return is_trained


def _read_message(item: Record, role: str, number: int, leftovers: Leftovers) -> list[Message]:
    """Parse one message dict. Return a message for each tool result inside it, followed by the message itself."""
    if any(map(item.get, _MEDIA_KEYS)):
        raise RowError(f"message {number} holds audio or video; {NO_OTHER_MEDIA}")
    for key in _REFUSED_KEYS.keys() & item.keys():
        if not is_empty(item[key]):
            raise RowError(f"message {number} has {key}, {_REFUSED_KEYS[key]}")
    if not (item.get("tool_calls") or item.get("function_call")) and item.keys().isdisjoint(CONTENT_KEYS):
        raise RowError(f"message {number} has no content")
    content = _read_content(pop_first(item, *CONTENT_KEYS), role, number, leftovers)
    parts: list[Part | str] = [*content.pieces]
    # Ollama lists a message's images beside its text.
    if sources := image_sources(pop_first(item, *USUAL_COLUMNS)):
        parts = [*place_images([Message.of("user", *parts)], sources)[0].parts]
    has_content = any(parts)
    role = "assistant" if role == "call" else role
    if role == "assistant":
        reasoning = content.reasoning or reasoning_in(pop_first(item, *REASONING_KEYS), leftovers)
        listed = as_list(pop_first(item, "tool_calls", "function_call") or [], f"message {number}'s tool call")
        # LangChain keeps Anthropic's parts, and lists the same calls again.
        calls = [_read_call(call, leftovers) for call in listed] or content.calls
        parts = [ReasoningPart(reasoning), *parts, *calls]
    elif content.calls or content.reasoning:
        raise RowError(f"message {number} holds a tool call or reasoning, but is not the assistant's")
    identity = {key: item.pop(key) for key in ("name", "tool_call_id") if isinstance(item.get(key), str)}
    item.pop("type", None)
    leftovers.add(item, "a message")
    if content.results and not has_content:
        return content.results
    return [*content.results, Message.of(role, *parts, **identity)]


def _read_content(value: Any, role: str, number: int, leftovers: Leftovers) -> Content:
    if role == "call":
        thought = LEADING_THINK_BLOCK.match(value) if isinstance(value, str) else None
        calls = as_list(value[thought.end() :] if thought else value, f"message {number}'s tool call")
        reasoning = thought[0].strip().removeprefix("<think>").removesuffix("</think>").strip() if thought else ""
        return Content(reasoning=reasoning, calls=[_read_call(call, leftovers) for call in calls])
    if isinstance(value, dict) and is_part_list([value]) and "type" in value:
        value = [value]
    # A tool's result is often data, which the model is meant to read as JSON.
    holds_results = isinstance(value, list) and any("functionResponse" in p for p in value if isinstance(p, dict))
    if isinstance(value, list) and (role != "tool" or holds_results):
        return _read_parts(value, leftovers)
    if isinstance(value, dict) and role != "tool":
        leftovers.structures.append(("content of a message", value))
    return Content(pieces_of(value, f"message {number}", leftovers))


def _name_tool_results(messages: list[Message]) -> None:
    """Add the called tool's name to each tool result, since some chat templates print it."""
    waiting: list[ToolCall] = []
    for at, message in enumerate(messages):
        if message.role == "assistant":
            waiting = list(message.tool_calls)
        elif message.role == "tool" and waiting:
            by_id = [call for call in waiting if call.id is not None and call.id == message.tool_call_id]
            call = (by_id or waiting)[0]
            waiting.remove(call)
            if message.name is None:
                messages[at] = replace(message, name=call.name)


def is_part_list(value: Any) -> bool:
    """Return whether a value is a list of message content parts, such as [{"type": "text", "text": ...}]."""

    def is_surely_a_part(part: dict[str, Any]) -> bool:
        if "type" not in part:
            return part.keys() == {"text"} and isinstance(part["text"], str)
        is_thinking = part["type"] == "thinking" and "thinking" in part
        return is_thinking or part["type"] in _PART_TYPES["text"] or bool(_MEDIA.search(str(part["type"])))

    def may_be_a_part(part: dict[str, Any]) -> bool:
        return is_surely_a_part(part) or part.get("thought") is True or not _PART_MARKS.isdisjoint(part)

    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return False
    return any(map(is_surely_a_part, value)) and all(map(may_be_a_part, value))


def content_of(value: Any, leftovers: Leftovers) -> Content:
    """Split a message's content into text, images, reasoning, tool calls and tool results."""
    if isinstance(value, Content):
        return value
    return _read_parts(value, leftovers) if is_part_list(value) else Content([as_text(value)])


def pieces_of(value: Any, what: str, leftovers: Leftovers) -> list[str | ImagePart]:
    """Return the texts and images in a column's value. Raise if it holds reasoning, tool calls or tool results."""
    content = content_of(value, leftovers)
    if content.reasoning or content.calls or content.results:
        raise _misplaced_part(content, what)
    return content.pieces


def reasoning_in(value: Any, leftovers: Leftovers) -> str:
    """Return the text of a reasoning field, which may be a string or a list of content parts."""
    content = content_of(None if is_empty(value) else value, leftovers)
    if content.calls or content.results:
        raise _misplaced_part(content, "the reasoning")
    if (text := plain_text(content.pieces)) is None:
        raise RowError(IMAGE_IN_ANSWER)
    return "\n".join(filter(None, [content.reasoning, text]))


def answer_of(value: Any, what: str, leftovers: Leftovers, reasoning: str = "") -> Message:
    """Build an assistant message from the value of a row's answer column and the row's `reasoning` text."""
    content = content_of(value, leftovers)
    if content.results:
        raise _misplaced_part(content, what)
    thoughts = dict.fromkeys(filter(None, [reasoning, content.reasoning]))
    return Message.of("assistant", ReasoningPart("\n".join(thoughts)), *content.pieces, *content.calls)


def _misplaced_part(content: Content, what: str) -> RowError:
    found = "a tool's result" if content.results else "a tool call" if content.calls else "reasoning"
    return RowError(
        f"{what} holds {found} among its parts, which has no place there; remove that part, or write the row as a "
        f"list of messages, with that part in a message of the {'tool' if content.results else 'assistant'}"
    )


def plain_text(pieces: list[str | ImagePart]) -> str | None:
    """Join the strings in `pieces`, or return None if the list contains an image."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(texts) if len(texts) == len(pieces) else None


def _read_parts(parts: list[Any], leftovers: Leftovers) -> Content:
    content = Content()
    for given in parts:
        part = dict(given) if isinstance(given, dict) else {"text": given}
        # Gemini and Bedrock name the type by the key that holds the content.
        keyed = next((key for key in part if key in _PART_KINDS and part[key] is not None), next(iter(part), "text"))
        name = str(pop_first(part, "type") or keyed)
        kind = "reasoning" if part.pop("thought", None) is True else _PART_KINDS.get(name)
        if kind == "image" and _has_image_mime_type(part.get(name)):
            content.pieces += [pop_image(part), as_text(pop_first(part, "text"))]
            leftovers.add(part, "a part")
            continue
        body = next((part.pop(key) for key in (name, "text", "value") if part.get(key) is not None), None)
        if kind == "call":
            # Anthropic's part is the call itself.
            calls = [part] if body is None else as_list(body, "a tool call")
            part = {} if body is None else part
            content.calls += [_read_call(call, leftovers) for call in calls]
        elif kind == "result":
            part = dict(body) if isinstance(body, dict) else {"content": body, **part}
            content.results.append(_read_tool_result(part, leftovers))
        elif kind == "reasoning" and isinstance(thought := _reasoning_text(body), str):
            content.reasoning += thought
        elif kind == "text" and isinstance(body, str):
            content.pieces.append(body)
        else:
            raise RowError(f"the row holds a content part of type {name} with no text; {NO_OTHER_MEDIA}")
        leftovers.add(part, "a part")
    return content


def _has_image_mime_type(body: Any) -> bool:
    """Return whether a media part is an image, going by its MIME type. A missing type counts as an image."""
    # Gemini uses the same type of part for images, audio and video.
    kind = (body.get("mime_type") or body.get("mimeType")) if isinstance(body, dict) else None
    return str(kind or "image").startswith("image")


def _reasoning_text(body: Any) -> Any:
    return (body.get("reasoningText") or {}).get("text") if isinstance(body, dict) else body


def _read_tool_result(part: dict[str, Any], leftovers: Leftovers) -> Message:
    value = pop_first(part, "content", "response")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and value[0].keys() == {"json"}:
        value = value[0]["json"]
    name, call_id = pop_first(part, "name") or None, pop_first(part, "tool_use_id", "toolUseId", "id") or None
    return Message.of("tool", *pieces_of(value, "a tool's result", leftovers), name=name, tool_call_id=call_id)


def read_tools(value: Any) -> Tools:
    """Convert tool definitions from any vendor's format to OpenAI's."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools: list[dict[str, Any]] = []
    for tool in as_list(value, "tools"):
        tool = parse_json(tool, "a tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise RowError("each tool must be an object with a name and parameters")
        # Gemini and Bedrock nest a list of tools in the object.
        inner = pop_first(dict(tool), "functionDeclarations", "function_declarations", "tools")
        if inner:
            tools += read_tools(inner) or []
        else:
            tools.append(tool if "function" in tool else _as_openai_tool(tool))
    return tools or None


def _as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for key, value in (tool.get("toolSpec") or tool).items():
        if key in ("input_schema", "inputSchema") and isinstance(value, dict):
            function["parameters"] = value.get("json", value)
        elif (key, value) != ("type", "function"):
            function[key] = value
    return {"type": "function", "function": function}


def _read_call(call: Any, leftovers: Leftovers) -> ToolCall:
    outer = dict(call) if isinstance(call, dict) else {}
    inner = pop_first(outer, "function")
    function = dict(inner) if isinstance(inner, dict) else outer
    if not isinstance(name := pop_first(function, "name"), str):
        raise RowError("a tool call has no name")
    arguments = pop_first(function, *_ARGUMENTS)
    if isinstance(arguments, str):
        arguments = parse_json(arguments.strip() or "{}", f"the text of the arguments to {name}")
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments to {name} must be an object")
    identity = pop_first(outer, "call_id", "id", "toolUseId")
    rest = {key: value for key, value in (outer | function).items() if key not in ("type", "index", "id")}
    if not arguments and (others := [key for key, value in rest.items() if value and isinstance(value, dict)]):
        raise RowError(f"the call to {name} has no arguments, but has {others[0]}; if those are they, rename that key")
    leftovers.add(rest, "a call")
    return ToolCall(name, arguments or {}, identity if isinstance(identity, str) else None)
