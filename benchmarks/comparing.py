"""ftpipe against TRL's best settings, in turns, and the table that results."""

import json
import sys
import time
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.measuring import RESULTS, Workload, measure

Results = dict[str, list[dict[str, Any]]]
OURS = "ftpipe"


def compare(workload: Workload, trl_settings: dict[str, dict[str, Any]], rounds: int) -> Results:
    """Every setting of TRL runs in the first round. Later rounds repeat ftpipe and the fastest of them."""
    results: Results = {OURS: [], **{f"TRL, {name}": [] for name in trl_settings}}
    options = {OURS: workload.options, **{f"TRL, {name}": settings for name, settings in trl_settings.items()}}
    for number in range(rounds):
        for name in list(results) if number == 0 else [OURS, best_of_trl(results)]:
            # Training is deterministic enough for one score each.
            turn = replace(workload, options=options[name], held_out=None if number else workload.held_out)
            record(results, workload.name, name, measure("ftpipe" if name == OURS else "trl", turn))
    return results


def record(results: Results, workload: str, name: str, result: dict[str, Any]) -> None:
    outcome = f"failed:\n{result['failed']}" if "failed" in result else f"{result['tokens_per_second']:,.0f} tokens/s"
    print(f"{workload}: {name}: {outcome}", file=sys.stderr, flush=True)
    if "failed" not in result:
        results.setdefault(name, []).append(result)
    elif name.startswith(OURS):
        sys.exit(1)


def typical(runs: list[dict[str, Any]], figure: str) -> float:
    return float(median(run[figure] for run in runs))


def best_of_trl(results: Results) -> str:
    peers = [name for name, runs in results.items() if runs and not name.startswith(OURS)]
    return max(peers, key=lambda name: results[name][0]["tokens_per_second"])


def matmul_rate(device: str, precision: str, size: int = 1536) -> float:
    """The best of many timings, in FLOP/s."""
    import torch

    from ftpipe.backends.torch.devices import cpu
    from ftpipe.backends.torch.tensor_ops import DTYPES

    left, right = torch.randn(2, size, size, device=device).to(DTYPES[precision])
    multiply = cpu.onednn_matmul if device == "cpu" and cpu.onednn_beats_mkl(left.dtype) else torch.mm
    timings = []
    for _ in range(20):
        started = time.perf_counter()
        multiply(left, right)[0, 0].item()
        timings.append(time.perf_counter() - started)
    return 2 * size**3 / min(timings)


def table(everything: dict[str, Results], flops_per_token: dict[str, float], rate: float) -> str:
    lines = [
        "| Workload | Trainer | Tokens/s (range) | Against TRL's best | Peak MB | First step, s | Held-out loss "
        "| Share of matmul rate |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for workload, results in everything.items():
        best = typical(results[best_of_trl(results)], "tokens_per_second")
        for name, runs in ((name, runs) for name, runs in results.items() if runs):
            speeds = [run["tokens_per_second"] for run in runs]
            spread = f" ({min(speeds):,.0f}–{max(speeds):,.0f})" if len(runs) > 1 else ""
            computed = 1 - runs[0]["facts"].get("shared_tokens", 0) / runs[0]["tokens"]
            cells = [
                workload if name == OURS else "",
                name,
                f"{median(speeds):,.0f}{spread}",
                f"{median(speeds) / best:.2f}×",
                f"{typical(runs, 'peak_mb'):,.0f}",
                f"{typical(runs, 'first_step_seconds'):.1f}",
                f"{runs[0]['held_out_loss']:.4f}" if "held_out_loss" in runs[0] else "",
                f"{median(speeds) * computed * flops_per_token[workload] / rate:.0%}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def flops_per_token(config: Any, method: str, labelled_share: float, context: float) -> float:
    """The least arithmetic that training needs: blocks, the head on labelled tokens, attention and adapters."""
    hidden, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    keys = hidden * config.num_key_value_heads // config.num_attention_heads
    weights = layers * hidden * (2 * hidden + 2 * keys + 3 * inner) + labelled_share * hidden * config.vocab_size
    adapters = 0 if method == "full" else layers * 16 * (9 * hidden + 2 * keys + 3 * inner)
    return float((6 if method == "full" else 4) * weights + 6 * adapters + 12 * layers * hidden * context)


def save(name: str, content: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1))
