"""The fixed texts that a chat template puts around tools, calls and results, where it writes those as plain JSON."""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ftpipe.data.chat.dialect import ANSWERED, ASKED, INSTRUCTED, PROBE_TOOL, PROBE_TOOLS
from ftpipe.data.chat.rendering import ANSWER, QUESTION, SYSTEM
from ftpipe.data.rows.records import Message
from ftpipe.exporters.gguf.prompting import Prompting
from ftpipe.exporters.ollama.layout import Layout

# Stands for the list of tools among an opening's pieces.
TOOLS = "Zq0tools"
PROBED_TOOLS = [*PROBE_TOOLS, {"type": "function", "function": {**PROBE_TOOL, "name": "zq0other"}}]
_NAME, _ARGUMENTS, _RESULT = "zq0called", {"zq0key": "Zq0value"}, "Zq0result"
_CALL = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RETURNED: Message = {"role": "tool", "content": _RESULT}
# A conversation with each kind of piece in it.
PROBED_TURNS = [ASKED, {**ANSWERED, "tool_calls": [_CALL] * 2}, _RETURNED, _RETURNED, _CALLED, _RETURNED]


@dataclass(frozen=True)
class ToolLayout:
    # All before the first question's text, with SYSTEM and TOOLS standing for themselves.
    opening: list[str]
    # None where the template has no place for a system prompt.
    opening_with_system: list[str] | None
    between_tools: str
    # Each leads to a call's name: from the start of a turn, from its text, and from the call before.
    before_calls: str
    after_text: str
    between_calls: str
    before_arguments: str
    after_calls: str
    between_results: str
    # After the last result: up to the next answer, and at the very end.
    after_results: str
    cue: str


def tool_layout_of(prompting: Prompting, layout: Layout) -> ToolLayout | None:
    """Return None where the template shows no tools, or shows them in a way that a Go template cannot follow."""
    try:
        return _probed(prompting, layout)
    except ValueError:
        return None


def _probed(prompting: Prompting, layout: Layout) -> ToolLayout:
    def rendered(*messages: Message) -> str:
        assert prompting.renderer is not None
        return prompting.as_sent(prompting.renderer.attempt(list(messages), PROBED_TOOLS, prompt=True))

    first, second = map(_json, PROBED_TOOLS)
    _, between_tools, _ = _split(rendered(ASKED), first, second)
    listing = first + between_tools + second

    def opening(*system: Message) -> list[str]:
        text = _split(rendered(*system, ASKED).replace(listing, TOOLS), QUESTION)[0]
        names = sorted([TOOLS, *([SYSTEM] if system else [])], key=text.index)
        *pieces, last = _split(text, *names)
        return [*(each for pair in zip(pieces, names, strict=True) for each in pair), last]

    call = _NAME, _json(_ARGUMENTS)
    _, to_text, after_text, before_arguments, between_calls, _, after_calls, between_results, *_, cue = _split(
        rendered(*PROBED_TURNS), QUESTION, ANSWER, *call, *call, _RESULT, _RESULT, *call, _RESULT
    )
    _, to_call, _, _, after_results, *_ = _split(
        rendered(ASKED, _CALLED, _RETURNED, ANSWERED, ASKED), QUESTION, *call, _RESULT, ANSWER, QUESTION
    )
    found = ToolLayout(
        opening(),
        opening(INSTRUCTED) if layout.system else None,
        between_tools,
        to_call.removeprefix(to_text),
        after_text,
        between_calls,
        before_arguments,
        after_calls,
        between_results,
        after_results,
        cue,
    )
    start = "".join(found.opening).replace(TOOLS, listing)
    for turns in (
        [ASKED],
        PROBED_TURNS,
        [*PROBED_TURNS, ANSWERED, ASKED],
        [ASKED, ANSWERED, ASKED, _CALLED, _RETURNED],
    ):
        if rendered(*turns) != start + _as_go_would(turns, layout, found):
            raise ValueError
    return found


def _as_go_would(turns: list[Message], layout: Layout, tools: ToolLayout) -> str:
    text = ""
    for message, following in pairwise([*turns, {"role": None}]):
        text += message["content"]
        if calls := message.get("tool_calls"):
            written = (_NAME + tools.before_arguments + _json(_ARGUMENTS) for _ in calls)
            text += tools.after_text if message["content"] else tools.before_calls
            text += tools.between_calls.join(written) + tools.after_calls
        elif message["role"] == "tool":
            text += {None: tools.cue, "tool": tools.between_results}.get(following["role"], tools.after_results)
        elif message["role"] == "user":
            text += layout.before_answer if following["role"] else layout.cue
        else:
            text += layout.after_answer
    return text


def _split(text: str, *stand_ins: str) -> list[str]:
    pieces = []
    for stand_in in stand_ins:
        piece, text = text.split(stand_in, 1)
        pieces.append(piece)
    return [*pieces, text]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
