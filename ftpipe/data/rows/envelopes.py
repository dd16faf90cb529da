"""Unwrapping what other tools put around messages: requests, responses, and their own kinds of item."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ftpipe.data.rows.records import Record, RowError, normalise_keys, parse_structure, take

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
