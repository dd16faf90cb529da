"""Every way of writing a conversation, brought to one: OpenAI's, with tool arguments as objects."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ftpipe.data.messages import LEADING_THINK_BLOCK, ImagePart, Message, Part, ReasoningPart, ToolCall, Tools
from ftpipe.data.rows.images import IMAGE_IN_ANSWER, USUAL_COLUMNS, image_sources, place_images, take_image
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
    take,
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
# How other tools say that a turn is trained, and that it is not.
_TRAINED_FLAGS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "is_trainable", "learn"),
)
_UNTRAINED_FLAGS = ("masked", "ignore", "no_loss", "skip_loss")
_FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# Each would change what is learnt, in a way that ftpipe cannot follow.
_REFUSED_KEYS = {
    **dict.fromkeys(("replies", "children"), "a tree of turns; write each path through it as a row of its own"),
    **dict.fromkeys(("train_detail", "training_detail"), "labels for parts of a turn; only whole turns can be chosen"),
    "mask": 'which could mean trained or not trained; write "weight": 0 or 1 in its place',
}


@dataclass
class Content:
    """The content of one message or column, sorted by kind."""

    # Text and images, in order.
    pieces: list[str | ImagePart] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    # Anthropic, Bedrock and Gemini put a tool's results into a user's turn. Each becomes a message of its own.
    results: list[Message] = field(default_factory=list)


def read_messages(value: Any, leftovers: Leftovers) -> tuple[list[Message], list[bool]]:
    """Return the messages, and for each whether it is trained."""
    messages: list[Message] = []
    trained: list[bool] = []
    for number, item in enumerate(plain_items(as_list(value, "the conversation")), 1):
        role = _role(item, number)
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


def _role(item: Record, number: int) -> str:
    written = take(item, *ROLE_KEYS)
    if role := ROLES.get(str(written).strip().lower()):
        return role
    problem = "has no role" if written is None else f"has the unknown role {written!r}"
    raise RowError(f"message {number} {problem}; known roles are {', '.join(ROLES)}")


def _is_trained(item: Record, role: str, number: int) -> bool:
    """Read a turn's flags. One that asks to train another role than the assistant's is left, and so gets named."""
    is_trained = is_answer = role in ("assistant", "call")
    for name in [name for name in (*_TRAINED_FLAGS, *_UNTRAINED_FLAGS) if not is_empty(item.get(name))]:
        flag = _FLAG_VALUES.get(str(item[name]).strip().lower())
        if flag is None:
            raise RowError(f"message {number} has {name} {item[name]!r}; only 0 (not trained) and 1 are supported")
        is_wanted = flag == (name in _TRAINED_FLAGS)
        is_trained &= is_wanted
        del item[name]
        if is_wanted and not is_answer:
            item[f"{name} in the {role}'s turn"] = "asks to train what only data.train_on=all trains"
    return is_trained


def _read_message(item: Record, role: str, number: int, leftovers: Leftovers) -> list[Message]:
    """Return the message, after any tool results that it holds."""
    if any(item.get(key) for key in _MEDIA_KEYS):
        raise RowError(f"message {number} holds audio or video; {NO_OTHER_MEDIA}")
    for key in _REFUSED_KEYS.keys() & item.keys():
        if not is_empty(item[key]):
            raise RowError(f"message {number} has {key}, {_REFUSED_KEYS[key]}")
    if not (item.get("tool_calls") or item.get("function_call")) and item.keys().isdisjoint(CONTENT_KEYS):
        raise RowError(f"message {number} has no content")
    content = _content(take(item, *CONTENT_KEYS), role, number, leftovers)
    parts: list[Part | str] = [*content.pieces]
    # Ollama lists a message's images beside its text.
    if sources := image_sources(take(item, *USUAL_COLUMNS)):
        parts = [*place_images([Message.of("user", *parts)], sources)[0].parts]
    has_content = any(parts)
    role = "assistant" if role == "call" else role
    if role == "assistant":
        reasoning = content.reasoning or text_of(take(item, *REASONING_KEYS), leftovers, IMAGE_IN_ANSWER)
        listed = as_list(take(item, "tool_calls", "function_call") or [], f"message {number}'s tool call")
        # LangChain keeps Anthropic's parts, and lists the same calls again.
        calls = [read_call(call, leftovers) for call in listed] or content.calls
        parts = [ReasoningPart(reasoning), *parts, *calls]
    elif content.calls or content.reasoning:
        raise RowError(f"message {number} holds a tool call or reasoning, but is not the assistant's")
    identity = {key: item.pop(key) for key in ("name", "tool_call_id") if isinstance(item.get(key), str)}
    item.pop("type", None)
    leftovers.leave(item, "a message")
    if content.results and not has_content:
        return content.results
    return [*content.results, Message.of(role, *parts, **identity)]


def _content(value: Any, role: str, number: int, leftovers: Leftovers) -> Content:
    if role == "call":
        thought = LEADING_THINK_BLOCK.match(value) if isinstance(value, str) else None
        calls = as_list(value[thought.end() :] if thought else value, f"message {number}'s tool call")
        reasoning = thought[0].strip().removeprefix("<think>").removesuffix("</think>").strip() if thought else ""
        return Content(reasoning=reasoning, calls=[read_call(call, leftovers) for call in calls])
    if isinstance(value, dict) and are_parts([value]) and "type" in value:
        value = [value]
    # A tool's result is often data, which the model is meant to read as JSON.
    holds_results = isinstance(value, list) and any("functionResponse" in p for p in value if isinstance(p, dict))
    if isinstance(value, list) and (role != "tool" or holds_results):
        return read_parts(value, leftovers)
    if isinstance(value, dict) and role != "tool":
        leftovers.structures.append(("content of a message", value))
    return Content(pieces_of(value, leftovers))


def _name_tool_results(messages: list[Message]) -> None:
    """Add the tool's name to each result. Some templates print it, and most data leaves it out."""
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


_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"role", "parts"}, {"from", "value"})
ROLE_KEYS = ("role", "from", "author")
# ms-swift, XTuner and others have a question and its answer in one item.
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool")
_RESPONSE_ITEMS = ("function_call", "function_call_output", "reasoning")
_WRITTEN_LIST = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:.*\]\s*""", re.DOTALL)


def is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("type") in _LANGCHAIN_TYPES:
        return "content" in item or "data" in item
    is_vendors = item.get("type") in _RESPONSE_ITEMS and not {"call_id", "summary"}.isdisjoint(item)
    return is_vendors or {"lc", "kwargs"} <= set(item) or any(keys <= set(item) for keys in _MESSAGE_KEYS)


def messages_in(value: Any) -> Any:
    """Return the messages that a column's value holds, or None if it is not a conversation."""
    if isinstance(value, str):
        if not _WRITTEN_LIST.fullmatch(value):
            return None
        try:
            value = parse_structure(value, "a list of messages")
        except RowError:
            # A JSON answer may be cut short, or be no JSON at all. pandas' form is never meant as text.
            if "'" in value[:8]:
                raise
            return None
    if isinstance(value, dict) and not is_message(value):
        # A request, or a chat completion.
        with suppress(KeyError, IndexError, TypeError):
            if (reason := value["choices"][0]["finish_reason"]) in ("length", "content_filter"):
                raise RowError(f"its answer was cut off (finish_reason is {reason}), and would teach stopping there")
        with suppress(KeyError, IndexError, TypeError):
            value = value.get("messages") or value.get("message") or value["choices"][0]["message"]
    return value if is_message(value[0] if isinstance(value, list) and value else value) else None


def plain_items(items: list[Any]) -> Iterator[Record]:
    """Yield each item as a mapping with a role, whose keys the reader may take."""
    reasoning = None
    for number, given in enumerate(items, 1):
        if not isinstance(given, dict):
            raise RowError(f'message {number} is not an object such as {{"role": "user", "content": "..."}}')
        item = normalise_keys(given)
        if not item.keys().isdisjoint(ROLE_KEYS):
            plain = [item]
        elif item.get("type") == "reasoning":
            reasoning = take(item, "content", "summary")
            continue
        else:
            plain = _with_roles(item)
        if reasoning:
            plain[0]["reasoning"], reasoning = reasoning, None
        yield from plain


def _with_roles(item: Record) -> list[Record]:
    if keys := next((keys for keys in _EXCHANGES if set(keys) <= set(item)), None):
        said = zip(("system", "user", "assistant"), ("system", *keys), strict=True)
        turns = [{"role": role, "content": item.pop(key, None)} for role, key in said]
        return [*(turns[:2] if turns[0]["content"] else turns[1:2]), turns[2] | item]
    kind = take(item, "type")
    if kind == "function_call":
        return [{"role": "tool_call", "content": item}]
    if kind == "function_call_output":
        return [{"role": "tool", "content": take(item, "output"), "tool_call_id": take(item, "call_id"), **item}]
    # The rest is LangChain's, whose serialized form names the class: AIMessage.
    if kind == "constructor" and isinstance(item.get("id"), list):
        kind = str(item["id"][-1]).removesuffix("Chunk").removesuffix("Message")
    inner = take(item, "data", "kwargs")
    item = normalise_keys(inner) if isinstance(inner, dict) else item
    more = take(item, "additional_kwargs")
    more = {key: value for key, value in more.items() if not item.get(key)} if isinstance(more, dict) else {}
    return [{"role": kind, **item, **more}]


_TYPES = {
    "text": ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    "image": ("image", "image_url", "input_image", "inline_data", "inlineData"),
    "reasoning": ("thinking", "reasoning", "reasoningContent"),
    "call": ("tool_use", "tool_call", "toolUse", "functionCall", "function_call"),
    "result": ("tool_result", "toolResult", "functionResponse", "function_response"),
}
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names}
_MEDIA = re.compile("image|audio|video|inline_?data|file_?data", re.IGNORECASE)


def are_parts(value: Any) -> bool:
    """Return whether a value is content parts, and not data that happens to be a list of objects."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        if "type" in part:
            return part["type"] in _TYPES["text"] or bool(_MEDIA.search(str(part["type"])))
        return part.keys() == {"text"} and isinstance(part["text"], str)

    return isinstance(value, list) and any(map(is_part, value)) and all(is_part(p) or _has_type(p) for p in value)


def _has_type(part: Any) -> bool:
    return isinstance(part, dict) and "type" in part


def pieces_of(value: Any, leftovers: Leftovers) -> list[str | ImagePart]:
    """Return the text and images of a list of content parts. Any other value becomes one text."""
    if isinstance(value, Content):
        return value.pieces
    return read_parts(value, leftovers).pieces if are_parts(value) else [as_text(value)]


def text_of(value: Any, leftovers: Leftovers, refusal: str) -> str:
    """Return a value as text, or raise RowError(refusal) if it holds an image."""
    if (text := plain_text(pieces_of(value, leftovers))) is None:
        raise RowError(refusal)
    return text


def plain_text(pieces: list[str | ImagePart]) -> str | None:
    """Join the texts, or return None if there is an image among them."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(texts) if len(texts) == len(pieces) else None


def read_parts(parts: list[Any], leftovers: Leftovers) -> Content:
    content = Content()
    for given in parts:
        part = dict(given) if isinstance(given, dict) else {"text": given}
        # Gemini and Bedrock name the type by the key that holds the content.
        keyed = next((key for key in part if key in _KINDS and part[key] is not None), next(iter(part), "text"))
        name = str(take(part, "type") or keyed)
        kind = "reasoning" if part.pop("thought", None) is True else _KINDS.get(name)
        if kind == "image" and _is_image(part.get(name)):
            content.pieces += [take_image(part), as_text(take(part, "text"))]
            leftovers.leave(part, "a part")
            continue
        body = next((part.pop(key) for key in (name, "text", "value") if part.get(key) is not None), None)
        if kind == "call":
            # Anthropic's part is the call itself.
            calls, part = ([part], {}) if body is None else (as_list(body, "a tool call"), part)
            content.calls += [read_call(call, leftovers) for call in calls]
        elif kind == "result":
            part = dict(body) if isinstance(body, dict) else {"content": body, **part}
            content.results.append(_result(part, leftovers))
        elif kind == "reasoning" and isinstance(thought := _thought(body), str):
            content.reasoning += thought
        elif kind == "text" and isinstance(body, str):
            content.pieces.append(body)
        else:
            raise RowError(f"the row holds a content part of type {name} with no text; {NO_OTHER_MEDIA}")
        leftovers.leave(part, "a part")
    return content


def _is_image(body: Any) -> bool:
    """Gemini has one type of part for all media."""
    kind = (body.get("mime_type") or body.get("mimeType")) if isinstance(body, dict) else None
    return str(kind or "image").startswith("image")


def _thought(body: Any) -> Any:
    return (body.get("reasoningText") or {}).get("text") if isinstance(body, dict) else body


def _result(part: dict[str, Any], leftovers: Leftovers) -> Message:
    value = take(part, "content", "response")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict) and value[0].keys() == {"json"}:
        value = value[0]["json"]
    name, call_id = take(part, "name") or None, take(part, "tool_use_id", "toolUseId", "id") or None
    return Message.of("tool", *pieces_of(value, leftovers), name=name, tool_call_id=call_id)


_ARGUMENTS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any) -> Tools:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools: list[dict[str, Any]] = []
    for tool in as_list(value, "tools"):
        tool = parse_json(tool, "a tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise RowError("each tool must be an object with a name and parameters")
        # Gemini and Bedrock each have a list inside.
        inner = take(dict(tool), "functionDeclarations", "function_declarations", "tools")
        tools += read_tools(inner) or [] if inner else [tool if "function" in tool else _wrapped(tool)]
    return tools or None


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for key, value in (tool.get("toolSpec") or tool).items():
        if key in ("input_schema", "inputSchema") and isinstance(value, dict):
            function["parameters"] = value.get("json", value)
        elif (key, value) != ("type", "function"):
            function[key] = value
    return {"type": "function", "function": function}


def read_call(call: Any, leftovers: Leftovers) -> ToolCall:
    outer = dict(call) if isinstance(call, dict) else {}
    inner = take(outer, "function")
    function = dict(inner) if isinstance(inner, dict) else outer
    if not isinstance(name := take(function, "name"), str):
        raise RowError("a tool call has no name")
    arguments = take(function, *_ARGUMENTS)
    if isinstance(arguments, str):
        arguments = parse_json(arguments.strip() or "{}", f"the text of the arguments to {name}")
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments to {name} must be an object")
    identity = take(outer, "call_id", "id", "toolUseId")
    rest = {key: value for key, value in (outer | function).items() if key not in ("type", "index", "id")}
    if not arguments and (others := [key for key, value in rest.items() if value and isinstance(value, dict)]):
        raise RowError(f"the call to {name} has no arguments, but has {others[0]}; if those are they, rename that key")
    leftovers.leave(rest, "a call")
    return ToolCall(name, arguments or {}, identity if isinstance(identity, str) else None)
