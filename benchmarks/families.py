"""ftpipe against TRL with the same adapters, on a random Qwen 3 MoE and Qwen 3.5 of about 100M active parameters."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.comparing import OURS, best_of_trl, compare, matmul_rate, save, table
from benchmarks.measuring import Workload, write_rows
from benchmarks.random_models import random_model, random_rows
from ftpipe.backends.torch.methods.lora import peft_selection
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.library_setup import without_hub_kernels
from ftpipe.models.loading import empty_model, load_config
from ftpipe.models.parameter_counts import ModelStats

_COMMON: dict[str, Any] = {"hidden_size": 768, "vocab_size": 32768, "tie_word_embeddings": True, "head_dim": 128}
_COMMON |= {"num_attention_heads": 6, "num_key_value_heads": 2}
_EXPERTS = {"num_hidden_layers": 14, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
# Three layers of the delta rule to each of attention, as in the published models.
_HYBRID = {"num_hidden_layers": 8, "intermediate_size": 2688, "linear_num_key_heads": 6, "linear_num_value_heads": 6}
FAMILIES = {"Qwen 3 MoE": ("qwen3_moe", _EXPERTS), "Qwen 3.5": ("qwen3_5_text", _HYBRID)}
# In their place where only the benchmark's own code is tried, as on a simulated card.
_TINY = {"hidden_size": 32, "vocab_size": 2304, "head_dim": 16, "intermediate_size": 32, "moe_intermediate_size": 16}
_TINY |= {"num_hidden_layers": 4, "num_experts": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def _same_adapters(folder: str) -> tuple[dict[str, Any], float]:
    """Return what ftpipe adapts by default, in peft's terms, and the least FLOPs that a token needs."""
    model, method = (
        empty_model(folder, load_config(folder, Path(folder), False), False),
        MethodSettings().build_adapter(),
    )
    stats, config = ModelStats.of_model(model, {}), model.config
    targets = method.adapted(list(stats.linear), stats.experts, [])
    idle = stats.stacked_parameters * (1 - stats.experts.active / getattr(config, "num_experts", 1))
    # The head runs on the 59% of tokens that have a label. Attention and the adapters are left out.
    active = stats.parameters - idle - 0.41 * config.vocab_size * config.hidden_size
    return peft_selection(model, method, targets, stats.experts), 4 * active


def _trl_settings(rows: int, on_cpu: bool) -> dict[str, dict[str, Any]]:
    def cut(size: int) -> dict[str, Any]:
        return {"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size}

    grouped = {"train_sampling_strategy": "group_by_length"}
    packed = {"packing": True, "max_length": 1024, "per_device_train_batch_size": round(rows * 224 / 1024)}
    settings: dict[str, dict[str, Any]] = {"packing": packed, "length grouping": grouped}
    if on_cpu:
        settings |= {f"length grouping, batch 2 × {rows // 2}": {**grouped, **cut(2)}, f"batch 1 × {rows}": cut(1)}
    # ftpipe computes no router loss unless asked to.
    return {name: {**each, "router_aux_loss_coef": 0.0} for name, each in settings.items()}


def compare_families(
    folder: Path, device: str, precision: str, rounds: int, names: tuple[str, ...] = tuple(FAMILIES), tiny: bool = False
) -> str:
    on_cpu = device == "cpu"
    rows, warmup, timed = (8, 1, 2) if on_cpu or tiny else (32, 3, 8)
    data = write_rows(folder / "families.jsonl", random_rows(rows * (warmup + timed)))
    everything, flops = {}, {}
    for name in names:
        family, shape = FAMILIES[name]
        model = random_model(folder / family, family, {**_COMMON, **shape, **(_TINY if tiny else {})}, device)
        targets, flops[name] = _same_adapters(model)
        workload = Workload(name, model, data, "lora", device, precision, rows, warmup, targets=targets)
        results = everything[name] = compare(workload, _trl_settings(rows, on_cpu), rounds)
        ours, theirs = (results[each][0]["facts"]["trainable_parameters"] for each in (OURS, best_of_trl(results)))
        assert ours == theirs, f"{name}: ftpipe trains {ours:,} parameters, and TRL {theirs:,}"
    save(f"families_{device}", everything)
    return table(everything, flops, matmul_rate(device, precision, 256 if tiny else 1536 if on_cpu else 8192))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FAMILIES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    names = (options.only,) if options.only else tuple(FAMILIES)
    with tempfile.TemporaryDirectory() as scratch, without_hub_kernels():
        print(compare_families(Path(scratch), "cpu", "fp32", options.rounds, names))


if __name__ == "__main__":
    main()
