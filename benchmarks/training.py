"""`make bench`: ftpipe against TRL's SFTTrainer on a CPU, with SmolLM2."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.comparing import OURS, Results, best_of_trl, compare, flops_per_token, matmul_rate, save, table, typical
from benchmarks.measuring import GSM8K, RESULTS, Workload, chat_row, read_gsm8k, write_rows
from ftpipe.hardware.devices import Cpu

MODEL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_WORKLOADS = ["lora", "prompt", "360m", "qlora", "full", "text"]
_HELD_OUT_ROWS = 8


def _workloads(gsm8k: Path, folder: Path, steps: int, tokenizer: Any) -> dict[str, tuple[Workload, float, float]]:
    """Each with its labelled share, and the mean number of tokens that a computed token attends to."""
    train, test = read_gsm8k(gsm8k, "train"), read_gsm8k(gsm8k, "test")
    prose = tokenizer.encode("\n\n".join(f"{row['question']}\n{row['answer']}" for row in train[-50 * steps - 9 :]))
    system = tokenizer.decode(prose[:550])

    def chats(name: str, rows: list[dict[str, str]], system: str | None = None) -> str:
        return write_rows(folder / name, [chat_row(row["question"], row["answer"], system) for row in rows])

    # The first step warms the allocator and the kernels up, on rows without the long prompt, and is not timed.
    rows, held_out = chats("rows.jsonl", train[: 8 * (steps + 1)]), chats("held_out.jsonl", test[:_HELD_OUT_ROWS])
    prompted = [chat_row(row["question"], row["answer"], system) for row in train[8 : 8 * (steps + 1)]]
    prompted = [chat_row(row["question"], row["answer"]) for row in train[:8]] + prompted
    documents = [{"text": tokenizer.decode(prose[at * 2040 : (at + 1) * 2040])} for at in range(steps + 1)]
    common: dict[str, Any] = {"model": MODEL, "warmup_steps": 1, "held_out": held_out}
    return {
        "lora": (Workload("LoRA", data=rows, **common), 0.59, 115),
        "prompt": (Workload("LoRA, shared prompt", data=write_rows(folder / "p.jsonl", prompted), **common), 0.45, 550),
        "360m": (Workload("LoRA, 360M", data=rows, **{**common, "model": LARGER}), 0.59, 115),
        "qlora": (Workload("QLoRA", data=rows, method="qlora", **common), 0.59, 115),
        "full": (Workload("Full", data=rows, method="full", **common), 0.59, 115),
        "text": (
            Workload(
                "Full, raw text", MODEL, write_rows(folder / "t.jsonl", documents), "full", batch_size=1, warmup_steps=1
            ),
            1.0,
            1024,
        ),
    }


def _trl_settings(workload: Workload, every_setting: bool) -> dict[str, dict[str, Any]]:
    single = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": workload.batch_size}
    settings: dict[str, dict[str, Any]] = {f"batch 1 × {workload.batch_size}": single}
    if every_setting:
        settings["length grouping, batch 2 × 4"] = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4,
            "train_sampling_strategy": "group_by_length",
        }
        settings["packing to 1,024"] = {**single, "packing": True, "max_length": 1024, "gradient_accumulation_steps": 2}
        settings["defaults"] = {"gradient_checkpointing": True, "train_sampling_strategy": "random"}
    return settings


def chart(everything: dict[str, Results], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.7 * len(everything) + 0.9), layout="constrained")
    axes = figure.subplots()
    ours = [typical(results[OURS], "tokens_per_second") for results in everything.values()]
    theirs = [typical(results[best_of_trl(results)], "tokens_per_second") for results in everything.values()]
    rows = range(len(everything))
    bars = axes.barh([row - 0.2 for row in rows], ours, 0.38, color="#1f6fb2", label="ftpipe")
    axes.bar_label(bars, [f"{a / b:.1f}×" for a, b in zip(ours, theirs, strict=True)], padding=4)
    axes.barh([row + 0.2 for row in rows], theirs, 0.38, color="#a9b1b9", label="TRL at its best")
    axes.set(yticks=rows, yticklabels=list(everything), xlabel="useful tokens per second", xlim=(0, max(ours) * 1.12))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ftpipe"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="the folder with gsm8k_train.jsonl and its test set")
    parser.add_argument("--only", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    parser.add_argument("--precisions", nargs="+", choices=["bf16", "fp32"], help="unset: both, where the CPU has bf16")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every-setting", nargs="*", default=["lora"], help="workloads to try all TRL's settings on")
    options = parser.parse_args()

    from transformers import AutoConfig, AutoTokenizer

    charted: dict[str, Results] = {}
    with tempfile.TemporaryDirectory() as scratch:
        workloads = _workloads(options.gsm8k, Path(scratch), options.steps, AutoTokenizer.from_pretrained(MODEL))
        for precision in options.precisions or ["bf16"] * Cpu().find().has_bf16 + ["fp32"]:
            everything: dict[str, Results] = {}
            flops, rates = {}, [matmul_rate("cpu", precision)]
            for key in options.only:
                workload, labelled, context = workloads[key]
                settings = _trl_settings(workload, key in options.every_setting)
                if key != "text" and key not in options.every_setting and "LoRA" in everything:
                    best = best_of_trl(everything["LoRA"]).removeprefix("TRL, ")
                    settings[best] = _trl_settings(workload, True)[best]
                everything[workload.name] = compare(replace(workload, precision=precision), settings, options.rounds)
                config = AutoConfig.from_pretrained(workload.model)
                flops[workload.name] = flops_per_token(config, workload.method, labelled, context)
                rates.append(matmul_rate("cpu", precision))
                save(f"training-{precision}", {"results": everything, "flops_per_token": flops, "matmul_rates": rates})
            print(f"{precision} matmul: {min(rates) / 1e9:.0f}–{max(rates) / 1e9:.0f} GFLOP/s\n")
            print(table(everything, flops, max(rates)) + "\n", flush=True)
            charted |= {f"{name}, {precision}": results for name, results in everything.items()}
    chart(charted, RESULTS / "performance.svg")


if __name__ == "__main__":
    main()
