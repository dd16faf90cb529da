"""What llama.cpp and Ollama must add to a prompt's text, so that the model sees the tokens that it was trained on."""

from dataclasses import dataclass
from typing import Any

from ftpipe.data.chat.template import ANSWER, QUESTION, Renderer
from ftpipe.data.messages import MessageDict, Tools
from ftpipe.data.tokenizer import any_of, leading_ids
from ftpipe.exporters.format import ExportInputs, ExportRequest
from ftpipe.exporters.gguf.families import Family, Unsupported, family_of
from ftpipe.exporters.gguf.tokenizer_rules import Spacing, rules_of

# Text on which tokenizers tend to differ.
AWKWARD_TEXT = (
    "I'm 12345.6 km away: café, Ærø, 你好世界, こんにちは 🙂\n\ndef f(x):\n\tif x:\n        return {'a': [x]}"
)


@dataclass(frozen=True)
class ServedPrompt:
    """The exported chat template, and the BOS and spaces that llama.cpp adds to the text that it renders."""

    tokenizer: Any
    # None where the model was trained on raw text.
    renderer: Renderer | None
    # llama.cpp adds BOS, so a template must not.
    adds_bos: bool
    # llama.cpp adds a space before every stretch of text between added tokens.
    adds_spaces: bool
    # A space that transformers adds only at the start of the text. It becomes part of the template.
    lead: str
    # None for a model that only a converter knows.
    family: Family | None

    def text(self, messages: list[MessageDict], tools: Tools = None) -> str:
        """Render messages with the exported template. For a model of raw text, return the last message's text."""
        return self.renderer.render(messages, tools, prompt=True) if self.renderer else str(messages[-1]["content"])

    def token_count(self, text: str) -> int:
        """Count the tokens that training makes of a rendered prompt."""
        leading = [] if self.renderer else leading_ids(self.tokenizer)
        return len(leading) + len(self.tokenizer.encode(text, add_special_tokens=False))

    def as_sent(self, text: str) -> str:
        """Adjust a rendered prompt's BOS and leading space, so that llama.cpp tokenizes it as training did."""
        return self.lead + (text.removeprefix(self.tokenizer.bos_token) if self.adds_bos else text)


def served_prompt_of(request: ExportRequest) -> ServedPrompt:
    """Work out what llama.cpp must add to prompts. The result's renderer leaves out the run's system prompt."""
    tokenizer, own, family = request.load_tokenizer(), request.prompt_format, family_of(request.base.config)
    with_system = request.served_template(tokenizer)
    tokenizer.chat_template = request.served_template(tokenizer, with_system=False)
    renderer = Renderer(tokenizer, own.template_date) if own.is_chat else None
    tokenizer.chat_template = with_system
    # A converter decides for itself about spaces.
    spacing = "never" if request.settings.converter else rules_of(tokenizer).spacing
    adds_bos = leading_ids(tokenizer) == [tokenizer.bos_token_id]
    if renderer is None:
        return ServedPrompt(tokenizer, None, adds_bos, spacing != "never", "", family)
    turns = conversation(QUESTION, ANSWER, QUESTION)
    sample = renderer.try_render(turns, prompt=True) or renderer.render(turns[:1], prompt=True)
    # Gemma 4's tokenizer can leave BOS to the template.
    adds_bos |= bool(family and family.own_tokenizer and tokenizer.bos_token)
    adds_bos = adds_bos and sample.startswith(tokenizer.bos_token)
    first, *later = any_of(tokenizer.get_added_vocab()).split(sample)
    spaces_first = bool(first) and _gets_space(first, spacing, is_first=True)
    spaces_later = {_gets_space(stretch, spacing, is_first=False) for stretch in later if stretch}
    if True not in spaces_later:
        return ServedPrompt(tokenizer, renderer, adds_bos, False, " " if spaces_first else "", family)
    if False in spaces_later or (first and not spaces_first):
        raise Unsupported("its tokenizer adds a space after some of the template's tokens and not after others")
    return ServedPrompt(tokenizer, renderer, adds_bos, True, "", family)


def conversation(*texts: str, system: str | None = None) -> list[MessageDict]:
    turns: list[MessageDict] = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def stop_ids(trained: ExportInputs) -> list[int]:
    stops = trained.generation_config()["eos_token_id"]
    return [stops] if isinstance(stops, int) else list(stops)


def _gets_space(stretch: str, spacing: Spacing, *, is_first: bool) -> bool:
    applies = spacing == "always" or (spacing == "first" and is_first)
    return spacing == "every" or (applies and not stretch.startswith(" "))
