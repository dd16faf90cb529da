"""A message's content as a list of parts: text, images, reasoning, calls and results, in each vendor's spelling."""

import re
from dataclasses import dataclass, field
from typing import Any

from ftpipe.data.messages import ImagePart, Message, ToolCall
from ftpipe.data.rows.images import take_image
from ftpipe.data.rows.leftovers import Leftovers
from ftpipe.data.rows.records import NO_OTHER_MEDIA, RowError, as_list, as_text, take
from ftpipe.data.rows.tools import read_call

_TYPES = {
    "text": ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    "image": ("image", "image_url", "input_image", "inline_data", "inlineData"),
    "reasoning": ("thinking", "reasoning", "reasoningContent"),
    "call": ("tool_use", "tool_call", "toolUse", "functionCall", "function_call"),
    "result": ("tool_result", "toolResult", "functionResponse", "function_response"),
}
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names}
_MEDIA = re.compile("image|audio|video|inline_?data|file_?data", re.IGNORECASE)


@dataclass
class Content:
    """The content of one message or column, sorted by kind."""

    # Text and images, in order.
    pieces: list[str | ImagePart] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    # Anthropic, Bedrock and Gemini put a tool's results into a user's turn. Each becomes a message of its own.
    results: list[Message] = field(default_factory=list)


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
