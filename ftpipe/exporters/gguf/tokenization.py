"""Makes llama.cpp and Ollama tokenize prompts exactly as training did, including BOS and leading spaces."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from ftpipe.data.chat.template import ANSWER, QUESTION, Renderer
from ftpipe.data.messages import MessageDict, Tools
from ftpipe.data.tokenizer import any_of, leading_ids
from ftpipe.exporters.format import ExportRequest
from ftpipe.exporters.gguf.families import Family, Unsupported, family_of

SPACE = "▁"
# Where a SentencePiece-style tokenizer adds a space: before `every` stretch of text between added tokens, before each
# that has none (`always`), or only at a text's very start, if it has none (`first`).
Spacing = Literal["never", "every", "always", "first"]

# These must equal the patterns in the models' tokenizer.json.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER, _BEFORE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _BLANKS])
QWEN_2 = "|".join([_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _BLANKS])
QWEN_3_5 = QWEN_2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(_SIGNS, r" ?[^\s\p{L}\p{M}\p{N}]+")
TEKKEN = "|".join(
    [f"{_BEFORE}{_UPPER}*{_LOWER}+", f"{_BEFORE}{_UPPER}+{_LOWER}*", r"\p{N}", _SIGNS + r"[\r\n/]*", _BLANKS]
)
# llama.cpp's names, by the steps that split a text and by whether a word in the vocabulary is taken whole.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((LLAMA_3, "bytes"), True): "llama-bpe",
    ((LLAMA_3, "bytes"), False): "smaug-bpe",
    ((QWEN_2, "bytes"), False): "qwen2",
    ((QWEN_3_5, "bytes"), False): "qwen35",
    ((TEKKEN, "bytes"), True): "tekken",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_ADD_SPACE = {"type": "Prepend", "prepend": SPACE}
# Text on which tokenizers tend to differ.
AWKWARD_TEXT = (
    "I'm 12345.6 km away: café, Ærø, 你好世界, こんにちは 🙂\n\ndef f(x):\n\tif x:\n        return {'a': [x]}"
)


@dataclass(frozen=True)
class Rules:
    # llama.cpp's pre-tokenizer for byte-level BPE. None for a SentencePiece-style tokenizer.
    pre_tokenizer: str | None
    spacing: Spacing
    merges: list[list[str]]


def rules_of(tokenizer: Any) -> Rules:
    """Describe a tokenizer in llama.cpp's terms: its pre-tokenizer, leading-space rule and BPE merges."""
    # The loaded tokenizer is read, because its class can override tokenizer.json.
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    model = rules["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise Unsupported(f"its tokenizer ({model['type']}) is neither byte-level nor SentencePiece-style BPE")
    normalizers, splitters = _steps(rules["normalizer"], "normalizers"), _steps(rules["pre_tokenizer"], "pretokenizers")
    if not any(step["type"] == "ByteLevel" for step in splitters):
        if not model["byte_fallback"] or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
            raise Unsupported("its tokenizer lacks a token for each byte")
        return Rules(None, _spacing(normalizers, splitters), model["merges"])
    name = _PRE_TOKENIZERS.get((tuple(map(_splitting, splitters)), model["ignore_merges"]))
    # llama.cpp never normalizes. Nearly all text is in NFC already.
    if name is None or any(step["type"] != "NFC" for step in normalizers):
        raise _unmatched(normalizers, splitters)
    return Rules(name, "never", model["merges"])


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [inner for each in step[key] for inner in _steps(each, key)] if step["type"] == "Sequence" else [step]


def _splitting(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return str(step["pattern"].get("Regex"))
    return "unknown"


def _spacing(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> Spacing:
    # Once spaces are marked, there are none to split at.
    if all(step["type"] == "Split" and step["pattern"] == {"String": " "} for step in splitters):
        if normalizers == [_MARK_SPACES]:
            return "never"
        if normalizers == [_ADD_SPACE, _MARK_SPACES]:
            return "every"
    kinds = [(step["type"], step.get("replacement"), step.get("split")) for step in splitters]
    if not normalizers and kinds == [("Metaspace", SPACE, False)]:
        spacing: Spacing = splitters[0]["prepend_scheme"]
        return spacing
    raise _unmatched(normalizers, splitters)


def _unmatched(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> Unsupported:
    steps = ", ".join(step["type"] for step in [*normalizers, *splitters])
    return Unsupported(f"ftpipe knows no llama.cpp tokenizer that splits text as this model's does ({steps})")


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
        """Render messages with the exported template. Without a chat template, return the last message's text."""
        return self.renderer.render(messages, tools, prompt=True) if self.renderer else str(messages[-1]["content"])

    def token_count(self, text: str) -> int:
        """Count a rendered prompt's tokens as training would tokenize it."""
        leading = [] if self.renderer else leading_ids(self.tokenizer)
        return len(leading) + len(self.tokenizer.encode(text, add_special_tokens=False))

    def as_sent(self, text: str) -> str:
        """Adjust a rendered prompt's BOS and leading space, so that llama.cpp tokenizes it as training did."""
        return self.lead + (text.removeprefix(self.tokenizer.bos_token) if self.adds_bos else text)


def served_prompt_of(request: ExportRequest) -> ServedPrompt:
    """Work out whether llama.cpp must add a BOS token or spaces to tokenize prompts as training did."""
    tokenizer, own, family = request.load_tokenizer(), request.prompt_format, family_of(request.base.config)
    with_system = request.served_template(tokenizer)
    # The renderer must not insert the run's default system prompt.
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


def _gets_space(stretch: str, spacing: Spacing, *, is_first: bool) -> bool:
    applies = spacing == "always" or (spacing == "first" and is_first)
    return spacing == "every" or (applies and not stretch.startswith(" "))
