"""Writes tiny random models with a byte tokenizer, for `ftpipe doctor`."""

from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.pipeline.atomic_files import read_json, write_json

_HIDDEN, _INNER, _LAYERS, _HEADS, _KEY_HEADS = 64, 128, 2, 4, 2
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_toy_model(folder: Path) -> None:
    """Write a tiny random Llama and its tokenizer, without importing torch."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(letters[:1])
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": letters[0], "chat_template": _CHAT_TEMPLATE},
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "llama",
        "vocab_size": len(letters),
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KEY_HEADS,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    write_json(folder / "config.json", config)
    keys = _HIDDEN * _KEY_HEADS // _HEADS
    block = {
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (keys, _HIDDEN),
        "self_attn.v_proj": (keys, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "mlp.gate_proj": (_INNER, _HIDDEN),
        "mlp.up_proj": (_INNER, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INNER),
        "input_layernorm": (_HIDDEN,),
        "post_attention_layernorm": (_HIDDEN,),
    }
    shapes = {f"layers.{number}.{name}": shape for number in range(_LAYERS) for name, shape in block.items()}
    shapes |= {"embed_tokens": (len(letters), _HIDDEN), "norm": (_HIDDEN,)}
    random = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": (random.normal(0, 0.1, shape) if len(shape) == 2 else np.ones(shape)).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_toy_family(folder: Path, model_type: str, settings: dict[str, Any]) -> None:
    """Write a tiny random model of `model_type`, with the same sizes and tokenizer as `write_toy_model`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    write_toy_model(folder)
    sizes = {**(read_json(folder / "config.json") or {}), "model_type": model_type, "head_dim": _HIDDEN // _HEADS}
    config = AutoConfig.for_model(**sizes, **settings, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
