"""`make gpu-check`: ftpipe against TRL on a CUDA card, with random models and rows, so that nothing is downloaded."""

import argparse
import importlib.util
import random
import string
import sys
import tempfile
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.comparing import compare, flops_per_token, matmul_rate, record, save, table
from benchmarks.measuring import Workload, chat_row, measure, write_rows
from ftpipe.hardware.selection import choose_device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.hub_kernels import without_hub_kernels

# The shapes of Llama 3.2 1B and Llama 3.1 8B.
_COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 8192}
_1B = {**_COMMON, "hidden_size": 2048, "num_hidden_layers": 16, "tie_word_embeddings": True}
_8B = {**_COMMON, "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336}
# In their place where only the benchmark's own code is tried, as on a simulated card.
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY |= {"num_key_value_heads": 1, "vocab_size": 2304}
_WORDS = ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=3), 2000)]
_TEMPLATE = (
    "{% for message in messages %}<|start|> {{ message.role }} {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|> assistant{% endif %}"
)
_ROWS_PER_STEP, _STEPS, _WARMUP_STEPS = 32, 24, 4
_MEMORY_CAP, _BYTES_FOR_8B = 12 * 10**9, 20 * 10**9


def random_model(folder: Path, shape: dict[str, Any]) -> str:
    # Each word is one token, with the space before it.
    whole = [f"Ġ{word}" for word in ("system", "user", "assistant", *_WORDS)]
    words = ["<|end|>", "<|start|>", "<|pad|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *whole]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(words[:3])
    tokens = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "chat_template": _TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    config = LlamaConfig(**shape, max_position_embeddings=8192, bos_token_id=None, eos_token_id=0)
    # A small card cannot hold the larger model unquantized.
    fits = torch.cuda.mem_get_info()[0] > _BYTES_FOR_8B or shape is not _8B
    with torch.device("cuda" if fits else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    del model
    torch.cuda.empty_cache()
    return str(folder)


def _text(generator: random.Random, words: float) -> str:
    return " ".join(generator.choices(_WORDS, k=max(round(words), 1)))


def _speed(folder: Path, rounds: int, precision: str, tiny: bool) -> None:
    generator, shape = random.Random(0), _TINY if tiny else _1B
    # About GSM8K's lengths: 224 tokens a row, 59% of them labelled.
    rows = [
        chat_row(*(_text(generator, mean * generator.lognormvariate(-0.08, 0.4)) for mean in (86, 132)))
        for _ in range(_ROWS_PER_STEP * (_WARMUP_STEPS + 2 if tiny else _STEPS))
    ]
    model, data = random_model(folder / "1b", shape), write_rows(folder / "rows.jsonl", rows)
    name = f"LoRA, 1B, {_ROWS_PER_STEP} rows a step"
    workload = Workload(name, model, data, "lora", "cuda", precision, _ROWS_PER_STEP, _WARMUP_STEPS)
    grouped = {"train_sampling_strategy": "group_by_length"}
    packed = {"packing": True, "max_length": 1024, "per_device_train_batch_size": _ROWS_PER_STEP * 224 // 1024}
    settings: dict[str, dict[str, Any]] = {"defaults": {"gradient_checkpointing": True}, "packing": packed}
    if importlib.util.find_spec("liger_kernel"):
        settings["length grouping, Liger"] = {**grouped, "use_liger_kernel": True}
        settings["packing, Liger"] = {**packed, "use_liger_kernel": True}
    else:
        settings["length grouping"] = grouped
    results = compare(workload, settings, rounds)
    compiled = measure("ftpipe", replace(workload, options={"device.compile": "true"}))
    record(results, name, "ftpipe, `device.compile=true`", compiled)
    rate = matmul_rate("cuda", precision, 256 if tiny else 8192)
    print(
        f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, {precision} matmul {rate / 1e12:.0f} TFLOP/s\n"
    )
    print(table({name: results}, {name: flops_per_token(LlamaConfig(**shape), "lora", 0.59, 125)}, rate), flush=True)
    save("gpu", results)


def _memory(folder: Path, precision: str, tiny: bool) -> None:
    generator = random.Random(1)
    rows = [chat_row(_text(generator, 42), _text(generator, 2000)) for _ in range(12)]
    model, data = random_model(folder / "8b", _TINY if tiny else _8B), write_rows(folder / "long.jsonl", rows)
    options = {"+recipe": "llama_qlora"}
    result = measure(
        "ftpipe", Workload("8B", model, data, "qlora", "cuda", precision, 4, 1, None, _MEMORY_CAP, options)
    )
    record({}, "llama_qlora", "ftpipe", result)
    print(
        f"\nllama_qlora, 8B, rows of {result['tokens'] // len(rows):,} tokens, capped at {_MEMORY_CAP / 1e9:.0f} GB: "
        f"peak {result['peak_mb'] * 2**20 / 1e9:.1f} GB, {result['tokens_per_second']:,.0f} tokens/s, {result['facts']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="toy models, whose figures mean nothing")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA card, and torch finds none.")
    precision = choose_device(DeviceSettings("cuda"), must_exist=True).precision
    # TRL too does without kernels from the Hub.
    with tempfile.TemporaryDirectory() as scratch, without_hub_kernels():
        if options.only != "memory":
            _speed(Path(scratch), options.rounds, precision, options.tiny)
        if options.only != "speed":
            _memory(Path(scratch), precision, options.tiny)


if __name__ == "__main__":
    main()
