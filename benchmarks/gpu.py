"""`make gpu-check`: ftpipe against TRL on a CUDA card, with random models and rows, so that nothing is downloaded."""

import argparse
import importlib.util
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from benchmarks.comparing import compare, flops_per_token, matmul_rate, record, save, table
from benchmarks.families import compare_families
from benchmarks.generation import compare_generation
from benchmarks.grpo import Task, compare_grpo
from benchmarks.measuring import Workload, chat_row, measure, write_rows
from benchmarks.random_models import random_model, random_rows, random_text
from ftpipe.hardware.selection import choose_device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.models.library_setup import without_hub_kernels
from ftpipe.stages.banner import checkpointing_in_words

# The shapes of Llama 3.2 1B and Llama 3.1 8B.
_COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 8192}
_1B = {**_COMMON, "hidden_size": 2048, "num_hidden_layers": 16, "tie_word_embeddings": True}
_8B = {**_COMMON, "hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336}
# In their place where only the benchmark's own code is tried, as on a simulated card.
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY |= {"num_key_value_heads": 1, "vocab_size": 2304}
_ROWS_PER_STEP, _STEPS, _WARMUP_STEPS = 32, 24, 4
_PARTS = ["speed", "generation", "grpo", "families", "memory"]
_BYTES_FOR_8B = 20 * 10**9
# Tokens in a row, rows in a step, steps, and the cap on memory.
_LONG_ROWS = [(2048, 4, 4, None), (2048, 4, 4, 12 * 10**9), (32768, 1, 2, 24 * 10**9)]


def _speed(folder: Path, rounds: int, precision: str, tiny: bool) -> None:
    shape, rows = _TINY if tiny else _1B, random_rows(_ROWS_PER_STEP * (_WARMUP_STEPS + 2 if tiny else _STEPS))
    model, data = random_model(folder / "1b", "llama", shape, "cuda"), write_rows(folder / "rows.jsonl", rows)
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


def _generation(folder: Path, rounds: int, precision: str, tiny: bool) -> None:
    """A random model never stops, so no batch refills here."""
    if not (folder / "1b").exists():
        random_model(folder / "1b", "llama", _TINY if tiny else _1B, "cuda")
    answers, limit = (8, 4) if tiny else (128, 64)
    settings = ["device=cuda", f"device.precision={precision}"]
    print(f"\n{compare_generation(str(folder / '1b'), random_rows(answers), settings, limit, rounds)}", flush=True)


def _grpo(folder: Path, rounds: int, precision: str, tiny: bool) -> None:
    if not (folder / "1b").exists():
        random_model(folder / "1b", "llama", _TINY if tiny else _1B, "cuda")
    prompts, limit, steps = (1, 4, 2) if tiny else (16, 128, 3)
    data = write_rows(folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in random_rows(prompts * steps)])
    task = Task(str(folder / "1b"), data, "", "cuda", precision, prompts, limit, steps)
    settings = {f"micro-batches of {2 * prompts}": {"per_device_train_batch_size": 2 * prompts}}
    print(f"\n{compare_grpo(task, ['noise'], settings, rounds)}", flush=True)


def _memory(folder: Path, precision: str, tiny: bool) -> None:
    generator, total = random.Random(1), torch.cuda.mem_get_info()[1]
    # A small card cannot hold the model unquantized.
    device = "cuda" if torch.cuda.mem_get_info()[0] > _BYTES_FOR_8B else "cpu"
    model = random_model(folder / "8b", "llama", _TINY if tiny else _8B, device)
    print("\n| `llama_qlora`, 8B | Cap, GB | Peak, GB | Tokens/s | Checkpointing |\n|---|---|---|---|---|")
    for length, batch_size, steps, cap in _LONG_ROWS[:1] if tiny else _LONG_ROWS:
        if cap and cap > total:
            continue
        words = 42, (64 if tiny else length) - 48
        rows = [chat_row(*(random_text(generator, each) for each in words)) for _ in range(batch_size * steps)]
        data = write_rows(folder / f"long-{length}-{cap}.jsonl", rows)
        options = {"+recipe": "llama_qlora", "data.max_length": length}
        result = measure(
            "ftpipe", Workload("8B", model, data, "qlora", "cuda", precision, batch_size, 1, None, cap, options)
        )
        record({}, "llama_qlora", "ftpipe", result)
        facts = result["facts"]
        share = facts["checkpointed_share"] * facts["gradient_checkpointing"]
        print(
            f"| Rows of {result['tokens'] // len(rows):,} tokens | {cap // 10**9 if cap else 'none'} | "
            f"{result['peak_mb'] * 2**20 / 1e9:.1f} | {result['tokens_per_second']:,.0f} | "
            f"{checkpointing_in_words(share, facts['offloads_activations'])} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=_PARTS, choices=_PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="toy models, whose figures mean nothing")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA card, and torch finds none.")
    precision = choose_device(DeviceSettings("cuda"), must_exist=True).precision
    # TRL too does without kernels from the Hub.
    with tempfile.TemporaryDirectory() as scratch, without_hub_kernels():
        if "speed" in options.only:
            _speed(Path(scratch), options.rounds, precision, options.tiny)
        if "generation" in options.only:
            _generation(Path(scratch), options.rounds, precision, options.tiny)
        if "grpo" in options.only:
            _grpo(Path(scratch), options.rounds, precision, options.tiny)
        if "families" in options.only:
            print(
                f"\n{compare_families(Path(scratch), 'cuda', precision, options.rounds, tiny=options.tiny)}", flush=True
            )
        if "memory" in options.only:
            _memory(Path(scratch), precision, options.tiny)


if __name__ == "__main__":
    main()
