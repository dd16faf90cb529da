"""Finds the fixed text that a chat template puts around messages and tools, by rendering placeholders.

Ollama cannot run Jinja, so a Go template is built from these pieces, or one of its built-in renderers is chosen.
"""

import json
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

from ftpipe.data.chat.template import ANSWER, PROBE_TOOL, PROBE_TOOLS, QUESTION, SYSTEM, Renderer
from ftpipe.data.messages import MessageDict
from ftpipe.exporters.gguf.tokenization import ServedPrompt, conversation
from ftpipe.pipeline.errors import InputError

# Stands for the list of tools among an opening's pieces.
TOOLS = "Zq0tools"
PROBED_TOOLS = [*PROBE_TOOLS, {"type": "function", "function": {**PROBE_TOOL, "name": "zq0other"}}]
_NAME, _ARGUMENTS, _RESULT = "zq0called", {"zq0key": "Zq0value"}, "Zq0result"
_CALL = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
INSTRUCTED: MessageDict = {"role": "system", "content": SYSTEM}
ASKED: MessageDict = {"role": "user", "content": QUESTION}
ANSWERED: MessageDict = {"role": "assistant", "content": ANSWER}
_CALLED: MessageDict = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RETURNED: MessageDict = {"role": "tool", "content": _RESULT}
# A conversation with each kind of piece in it.
PROBED_TURNS = [ASKED, {**ANSWERED, "tool_calls": [_CALL] * 2}, _RETURNED, _RETURNED, _CALLED, _RETURNED]


@dataclass(frozen=True)
class SystemPlace:
    before: str
    # Up to the question's text.
    after: str
    # It stands in the last question, as Mistral has it. Otherwise it replaces the opening.
    is_late: bool
    is_trimmed: bool


@dataclass(frozen=True)
class MessageLayout:
    # Up to the first question's text, with any default system prompt.
    opening: str
    # None where the template ignores or refuses a system prompt.
    system: SystemPlace | None
    before_answer: str
    after_answer: str
    # After the last question.
    cue: str

    def render(self, texts: list[str], system: str | None) -> str:
        """Render alternating user and assistant messages as the generated Ollama template will."""
        place, opening, last = self.system, self.opening, texts[-1]
        if system and place and place.is_late:
            last = system + place.after + last
        elif system and place:
            opening = place.before + system + place.after
        history = (text + end for text, end in zip(texts[:-1], cycle([self.before_answer, self.after_answer])))
        return opening + "".join(history) + last + self.cue


def layout_of(served: ServedPrompt) -> MessageLayout:
    renderer = served.renderer
    assert renderer is not None

    def rendered(messages: list[MessageDict]) -> str:
        text = renderer.try_render(messages, prompt=True)
        return text and served.as_sent(text)

    try:
        opening, cue = _split(rendered(conversation(QUESTION)), QUESTION)
        turns = QUESTION, ANSWER, QUESTION
        _, before_answer, after_answer, _ = _split(rendered(conversation(*turns)), *turns)
        place = None
        if SYSTEM in (short := rendered(conversation(QUESTION, system=SYSTEM))):
            before, after, _ = _split(short, SYSTEM, QUESTION)
            long = rendered(conversation(*turns, system=SYSTEM))
            is_trimmed = rendered(conversation(QUESTION, system=f" {SYSTEM}\n")) == short
            place = SystemPlace(before, after, long.find(SYSTEM) > long.find(ANSWER), is_trimmed)
    except ValueError:
        raise _refusal("it does not write out every message of a conversation, in order") from None
    layout = MessageLayout(opening, place, before_answer, after_answer, cue)
    for system in (None, SYSTEM) if place else (None,):
        for length in (1, 3, 5):
            texts = [f'Text {number}: "a" & <b>\nc' for number in range(length)]
            if layout.render(texts, system) != rendered(conversation(*texts, system=system)):
                raise _refusal("what it writes around a message depends on more than the message's role")
    return layout


def ending_of(renderer: Renderer) -> str:
    """Return the text with which the chat template ends an assistant turn."""
    return renderer.try_render(conversation(QUESTION, ANSWER)).partition(ANSWER)[2].strip().partition("\n")[0]


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The chat template cannot be rewritten for Ollama: {cause}. Use export.formats=[gguf] with llama.cpp, which "
        "reads the template as it is, or train with model.chat_template=chatml."
    )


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


def tool_layout_of(served: ServedPrompt, layout: MessageLayout) -> ToolLayout | None:
    """Work out how the chat template formats tools, or return None if an Ollama template cannot do the same."""
    try:
        return _probed(served, layout)
    except ValueError:
        return None


def _probed(served: ServedPrompt, layout: MessageLayout) -> ToolLayout | None:
    def rendered(*messages: MessageDict) -> str:
        assert served.renderer is not None
        return served.as_sent(served.renderer.try_render(list(messages), PROBED_TOOLS, prompt=True))

    first, second = map(_json, PROBED_TOOLS)
    _, between_tools, _ = _split(rendered(ASKED), first, second)
    listing = first + between_tools + second

    def opening(*system: MessageDict) -> list[str]:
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
        opening=opening(),
        opening_with_system=opening(INSTRUCTED) if layout.system else None,
        between_tools=between_tools,
        before_calls=to_call.removeprefix(to_text),
        after_text=after_text,
        between_calls=between_calls,
        before_arguments=before_arguments,
        after_calls=after_calls,
        between_results=between_results,
        after_results=after_results,
        cue=cue,
    )
    start = "".join(found.opening).replace(TOOLS, listing)
    chats = [ASKED], PROBED_TURNS, [*PROBED_TURNS, ANSWERED, ASKED], [ASKED, ANSWERED, ASKED, _CALLED, _RETURNED]
    is_exact = all(rendered(*turns) == start + _as_go_would(turns, layout, found) for turns in chats)
    return found if is_exact else None


def _as_go_would(turns: list[MessageDict], layout: MessageLayout, tools: ToolLayout) -> str:
    """Render a conversation with tool calls as the generated Ollama template will, minus the preamble."""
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
    """Return the pieces of text around these placeholders. Raise ValueError if one is missing."""
    pieces = []
    for stand_in in stand_ins:
        piece, text = text.split(stand_in, 1)
        pieces.append(piece)
    return [*pieces, text]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class BuiltInRenderer:
    renderer: str
    # The parser also decides whether the renderer asks the model to think.
    parser: str
    # The first version of Ollama that has this renderer.
    since: tuple[int, ...]
    bos: str
    # After BOS.
    layout: MessageLayout


def _gemma4(renderer: str, since: tuple[int, ...], *, thinks: bool = False, prefill: str = "") -> BuiltInRenderer:
    asks, answers, end = "<|turn>user\n", "<|turn>model\n", "<turn|>\n"
    instructs = "<|turn>system\n" + ("<|think|>\n" if thinks else "")
    system = SystemPlace(instructs, end + asks, is_late=False, is_trimmed=True)
    layout = MessageLayout(
        instructs + end + asks if thinks else asks, system, end + answers, end + asks, end + answers + prefill
    )
    return BuiltInRenderer(renderer, "gemma4" if thinks else "gemma4-no-thinking", since, "<bos>", layout)


# By llama.cpp's name for the family.
_BUILT_IN = {
    "gemma4": [
        _gemma4("gemma4", (0, 20, 7)),
        _gemma4("gemma4", (0, 20, 7), thinks=True),
        # The larger models' template begins an answer with an empty thought.
        _gemma4("gemma4-large", (0, 21, 0), prefill="<|channel>thought\n<channel|>"),
    ]
}


def ignores_templates(served: ServedPrompt) -> bool:
    return served.family is not None and served.family.name in _BUILT_IN


def built_in_for(served: ServedPrompt) -> BuiltInRenderer | None:
    """Return Ollama's built-in renderer for this model, or None if Ollama uses the Modelfile's template."""
    if served.family is None or not ignores_templates(served):
        return None
    layout, sample = layout_of(served), served.text(conversation(QUESTION))
    for each in _BUILT_IN[served.family.name]:
        if each.layout == layout and sample.startswith(each.bos):
            return each
    raise InputError(
        f"Ollama prompts every {served.family.name} model in its own way, which this chat template does not follow. "
        "Train with the instruct model's template, or use export.formats=[gguf] with llama.cpp."
    )
