"""The fixed texts that a chat template puts around messages, found by rendering placeholders."""

from dataclasses import dataclass

from ftpipe.data.chat.rendering import ANSWER, QUESTION, SYSTEM, Renderer
from ftpipe.data.rows.records import Message
from ftpipe.exporters.gguf.prompting import Prompting, conversation
from ftpipe.pipeline.errors import InputError


@dataclass(frozen=True)
class SystemPlace:
    before: str
    # Up to the question's text.
    after: str
    # It stands in the last question, as Mistral has it. Otherwise it replaces the opening.
    is_late: bool
    is_trimmed: bool


@dataclass(frozen=True)
class Layout:
    # Up to the first question's text, with any default system prompt.
    opening: str
    # None where the template ignores or refuses a system prompt.
    system: SystemPlace | None
    before_answer: str
    after_answer: str
    # After the last question.
    cue: str

    def render(self, texts: list[str], system: str | None) -> str:
        """Return what the Go template makes of these questions and answers."""
        place, opening, last = self.system, self.opening, texts[-1]
        if system and place and place.is_late:
            last = system + place.after + last
        elif system and place:
            opening = place.before + system + place.after
        history = (text + (self.before_answer, self.after_answer)[n % 2] for n, text in enumerate(texts[:-1]))
        return opening + "".join(history) + last + self.cue


def layout_of(prompting: Prompting) -> Layout:
    renderer = prompting.renderer
    assert renderer is not None

    def rendered(messages: list[Message]) -> str:
        text = renderer.attempt(messages, prompt=True)
        return text and prompting.as_sent(text)

    opening, cue = _around(rendered(conversation(QUESTION)), QUESTION)
    _, before_answer, after_answer, _ = _around(
        rendered(conversation(QUESTION, ANSWER, QUESTION)), QUESTION, ANSWER, QUESTION
    )
    place = None
    if SYSTEM in (short := rendered(conversation(QUESTION, system=SYSTEM))):
        before, after, _ = _around(short, SYSTEM, QUESTION)
        long = rendered(conversation(QUESTION, ANSWER, QUESTION, system=SYSTEM))
        is_trimmed = rendered(conversation(QUESTION, system=f" {SYSTEM}\n")) == short
        place = SystemPlace(before, after, long.find(SYSTEM) > long.find(ANSWER), is_trimmed)
    layout = Layout(opening, place, before_answer, after_answer, cue)
    for system in (None, SYSTEM) if place else (None,):
        for length in (1, 3, 5):
            texts = [f'Text {number}: "a" & <b>\nc' for number in range(length)]
            if layout.render(texts, system) != rendered(conversation(*texts, system=system)):
                raise _refusal("what it writes around a message depends on more than the message's role")
    return layout


def ending_of(renderer: Renderer) -> str:
    """Return the line that follows an answer."""
    return renderer.attempt(conversation(QUESTION, ANSWER)).partition(ANSWER)[2].strip().partition("\n")[0]


def _around(text: str, *stand_ins: str) -> list[str]:
    pieces = []
    for stand_in in stand_ins:
        piece, found, text = text.partition(stand_in)
        if not found:
            raise _refusal("it does not write out every message of a conversation, in order")
        pieces.append(piece)
    return [*pieces, text]


def _refusal(cause: str) -> InputError:
    return InputError(
        f"The chat template cannot be rewritten for Ollama: {cause}. Use export.formats=[gguf] with llama.cpp, which "
        "reads the template as it is, or train with model.chat_template=chatml."
    )
