"""The tokenizer's part of a GGUF file."""

import re
from typing import Any

from gguf import GGUFWriter, TokenType

from ftpipe.exporters.gguf.families.family import Family
from ftpipe.exporters.gguf.prompting import Prompting
from ftpipe.exporters.gguf.tokenizer_rules import SPACE, Rules, rules_of

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(writer: GGUFWriter, prompting: Prompting, rows: int, stops: list[int], family: Family) -> None:
    """Write a token for each embedding row. A model can have more or fewer rows than its tokenizer."""
    tokenizer, rules = prompting.tokenizer, rules_of(prompting.tokenizer)
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    tokens = [texts.get(number, f"[unused row {number}]") for number in range(rows)]
    kinds = _kinds(tokenizer, rules, texts)
    kinds |= {number: TokenType.USER_DEFINED for number in kinds if texts[number] in family.shown_tokens}
    fits_own = not rules.pre_tokenizer and rules.spacing == "never" and prompting.adds_bos
    own_model = family.own_tokenizer if fits_own else None
    writer.add_tokenizer_model(own_model or ("gpt2" if rules.pre_tokenizer else "llama"))
    writer.add_tokenizer_pre(own_model or rules.pre_tokenizer or "default")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kinds.get(number, TokenType.UNUSED)) for number in range(rows)])
    # Ollama picks its tokenizer by the family, whatever the file names.
    if rules.pre_tokenizer or family.own_tokenizer:
        writer.add_token_merges([" ".join(pair) for pair in rules.merges])
    if not rules.pre_tokenizer:
        writer.add_token_scores(_scores(tokens, rules))
        writer.add_add_space_prefix(prompting.adds_spaces)
    named = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    # llama.cpp stops on three named tokens, and Ollama's own engine on a list. Each guesses an `eot` if none is named.
    named |= dict(zip(("eos", "eot", "eom"), stops * 2 if len(stops) == 1 else stops, strict=False))
    for name, number in named.items():
        if number is not None and number < rows:
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", number)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)
    # With a family's own tokenizer, llama.cpp adds BOS anyway, and Ollama would add a second to its renderer's.
    writer.add_add_bos_token(prompting.adds_bos and not (own_model and prompting.renderer))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        own = tokenizer.chat_template
        lead = "{{ ' ' }}" if prompting.lead else ""
        templates = own if isinstance(own, dict) else {"default": own}
        writer.add_chat_template([{"name": name, "template": lead + text} for name, text in templates.items()])


def _kinds(tokenizer: Any, rules: Rules, texts: dict[int, str]) -> dict[int, TokenType]:
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    for number, token in tokenizer.added_tokens_decoder.items():
        # Gemma lists runs of blanks as added tokens. Merges make the same ones, and Ollama would match the shortest.
        if rules.pre_tokenizer or token.content.replace(SPACE, "").strip():
            kinds[number] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if not rules.pre_tokenizer:
        kinds |= {number: TokenType.BYTE for number, text in texts.items() if _BYTE.fullmatch(text)}
    return kinds


def _scores(tokens: list[str], rules: Rules) -> list[float]:
    """Score tokens by their merges: llama.cpp takes the highest score first, transformers the earliest merge."""
    ranks: dict[str, int] = {}
    for pair in rules.merges:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]
