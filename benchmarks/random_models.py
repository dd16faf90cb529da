"""Random models and rows, so that a benchmark downloads nothing."""

import random
import string
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.measuring import chat_row

_WORDS = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=3), 2000)]
_TEMPLATE = (
    "{% for message in messages %}<|start|> {{ message.role }} {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|> assistant{% endif %}"
)


def random_model(folder: Path, family: str, shape: dict[str, Any], device: str = "cpu") -> str:
    """Save a model with random bf16 weights, made on `device`, and return its folder."""
    # Each word is one token, with the space before it.
    whole = [f"Ġ{word}" for word in ("system", "user", "assistant", *_WORDS)]
    words = ["<|end|>", "<|start|>", "<|pad|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *whole]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(words[:3])
    tokens = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "chat_template": _TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    config = AutoConfig.for_model(family, **shape, max_position_embeddings=32768, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    del model
    torch.cuda.empty_cache()
    return str(folder)


def random_text(generator: random.Random, words: float) -> str:
    return " ".join(generator.choices(_WORDS, k=max(round(words), 1)))


def random_rows(count: int) -> list[dict[str, Any]]:
    """Return rows of about GSM8K's lengths: 224 tokens a row, 59% of them labelled."""
    generator = random.Random(0)
    return [
        chat_row(*(random_text(generator, mean * generator.lognormvariate(-0.08, 0.4)) for mean in (86, 132)))
        for _ in range(count)
    ]
