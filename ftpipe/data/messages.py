"""Chat messages, whose content is a list of parts: text, images, reasoning and tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

# A message as a dict in OpenAI's format, which chat templates, servers and reward functions take.
MessageDict = dict[str, Any]
# Tool definitions in OpenAI's format, or None for no tools.
Tools = list[dict[str, Any]] | None

# What many datasets write where an image belongs. Reward and scorer functions see it in place of each image.
IMAGE_TAG = "<image>"
LEADING_THINK_BLOCK = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class TextPart:
    text: str


@dataclass(frozen=True)
class ImagePart:
    # A file's path, a web address, or a data URL with the image's bytes.
    source: str


@dataclass(frozen=True)
class ReasoningPart:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None

    def as_dict(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call if self.id is None else {"id": self.id, **call}


Part = TextPart | ImagePart | ReasoningPart | ToolCall


@dataclass(frozen=True)
class Message:
    """A chat message: a role with text, images, reasoning and tool calls. Build it with `Message.of`."""

    # system, user, assistant or tool.
    role: str
    parts: tuple[Part, ...]
    # The speaker's name or, in a tool's result, the tool's.
    name: str | None = None
    # In a tool's result, the id of the call that it answers.
    tool_call_id: str | None = None

    @classmethod
    def of(cls, role: str, *parts: Part | str, name: str | None = None, tool_call_id: str | None = None) -> "Message":
        """Build a message from parts or strings, joining adjacent texts and leaving out empty ones."""
        joined: list[Part] = []
        for given in parts:
            part = TextPart(given) if isinstance(given, str) else given
            if isinstance(part, TextPart | ReasoningPart) and not part.text:
                continue
            if isinstance(part, TextPart) and joined and isinstance(previous := joined[-1], TextPart):
                joined[-1] = TextPart(previous.text + part.text)
            else:
                joined.append(part)
        return cls(role, tuple(joined), name, tool_call_id)

    @property
    def content(self) -> list[TextPart | ImagePart]:
        """The text and image parts in order, without reasoning and tool calls."""
        return [part for part in self.parts if isinstance(part, TextPart | ImagePart)]

    @cached_property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, TextPart)])

    @cached_property
    def reasoning(self) -> str:
        return "\n".join([part.text for part in self.parts if isinstance(part, ReasoningPart)])

    @cached_property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def text_with_tags(self) -> str:
        """The text with <image> in place of each image, for display and for reward functions."""
        # It is never parsed back, since a literal <image> in the text would look the same.
        if not self.images:
            return self.text
        return "".join(part.text if isinstance(part, TextPart) else IMAGE_TAG for part in self.content)

    @property
    def is_blank(self) -> bool:
        """Whether the message has no image, no tool call, and no text but white space."""
        return not (self.text.strip() or self.images or self.tool_calls)

    def with_parts(self, *parts: Part | str) -> "Message":
        """Return a copy of the message with all its parts replaced by `parts`."""
        return Message.of(self.role, *parts, name=self.name, tool_call_id=self.tool_call_id)

    def texts(self) -> list[str]:
        return [self.text, self.reasoning, *(str(call.arguments) for call in self.tool_calls)]

    def with_texts(self, change: Callable[[str], str]) -> "Message":
        """Return a copy with `change` applied to its text, its reasoning and the strings in its calls' arguments."""

        def changed(value: Any) -> Any:
            if isinstance(value, TextPart | ReasoningPart):
                return replace(value, text=change(value.text))
            if isinstance(value, ToolCall):
                return replace(value, arguments=changed(value.arguments))
            if isinstance(value, dict):
                return {changed(key): changed(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(changed, value))
            return change(value) if isinstance(value, str) else value

        return self.with_parts(*map(changed, self.parts))

    def without_reasoning(self) -> "Message":
        """Remove an assistant message's reasoning parts, and a <think> block at the start of its text."""
        if self.role != "assistant":
            return self
        block = LEADING_THINK_BLOCK.match(self.text)
        return self.with_parts(self.text[block.end() :] if block else self.text, *self.tool_calls)

    def as_dict(self) -> MessageDict:
        """Convert the message to OpenAI's format, with an <image> tag in the text for each image."""
        message: MessageDict = {"role": self.role, "content": self.text_with_tags}
        if self.name is not None:
            message["name"] = self.name
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    # For each message, whether the model is trained to write it.
    trained: list[bool]
    tools: Tools = None
    # The row's variables for the chat template, such as `documents` or `enable_thinking`.
    variables: dict[str, Any] = field(default_factory=dict)


def without_last_answers(messages: list[Message]) -> list[Message]:
    """Drop the assistant messages at the end of a list of messages."""
    return messages[: max((at for at, each in enumerate(messages, 1) if each.role != "assistant"), default=0)]


def images_in(messages: list[Message]) -> tuple[ImagePart, ...]:
    return tuple(image for message in messages for image in message.images)
