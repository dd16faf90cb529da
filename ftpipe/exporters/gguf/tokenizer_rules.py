"""Matches a transformers tokenizer with the llama.cpp tokenizer that splits text in the same way."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from ftpipe.exporters.gguf.families import Unsupported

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


@dataclass(frozen=True)
class Rules:
    # llama.cpp's pre-tokenizer for byte-level BPE. None for a SentencePiece-style tokenizer.
    pre_tokenizer: str | None
    spacing: Spacing
    merges: list[list[str]]


def rules_of(tokenizer: Any) -> Rules:
    """Return how a tokenizer splits text. Ask the loaded one, since its class can override tokenizer.json."""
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
