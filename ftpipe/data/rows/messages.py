"""Every way of writing a conversation, brought to one: OpenAI's, with tool arguments as objects."""

from dataclasses import replace
from typing import Any

from ftpipe.data.messages import LEADING_THINK_BLOCK, Message, Part, ReasoningPart, ToolCall
from ftpipe.data.rows.envelopes import ROLE_KEYS, plain_items
from ftpipe.data.rows.images import IMAGE_IN_ANSWER, USUAL_COLUMNS, image_sources, place_images
from ftpipe.data.rows.leftovers import Leftovers
from ftpipe.data.rows.parts import Content, are_parts, pieces_of, read_parts, text_of
from ftpipe.data.rows.records import NO_OTHER_MEDIA, Record, RowError, as_list, is_empty, take
from ftpipe.data.rows.tools import read_call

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
