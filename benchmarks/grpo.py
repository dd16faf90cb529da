"""ftpipe against TRL's GRPOTrainer: whole steps a second, with sampling and rewards, and peak memory."""

import argparse
import json
import re
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.comparing import OURS, save
from benchmarks.measuring import GSM8K, own_peak_mb, read_gsm8k, run_worker, write_rows
from benchmarks.training import MODEL
from ftpipe.models.library_setup import without_hub_kernels

_SAMPLES, _LR = 8, 1e-5
Settings = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Task:
    model: str
    data: str
    reward: str
    device: str
    precision: str
    prompts: int
    max_new_tokens: int
    # The first step is not timed.
    steps: int


def right_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """GSM8K's usual reward. A small model is mostly wrong, so many groups are equal."""
    found = (re.findall(r"\d+", each[0]["content"].replace(",", "")) for each in completions)
    return [float(own[-1:] == [right]) for own, right in zip(found, answer, strict=True)]


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that nothing can be skipped."""
    return [float(sum(each) % 1000) for each in completion_ids]


def _with_ftpipe(task: Task, folder: Path) -> list[dict[str, Any]]:
    import ftpipe

    lines: list[dict[str, Any]] = []
    objective = {"rewards": [f"{__file__}:{task.reward}"], "samples": _SAMPLES, "max_new_tokens": task.max_new_tokens}
    train = {"batch_size": task.prompts, "max_steps": task.steps, "lr": _LR, "schedule": "constant", "shuffle": False}
    settings: dict[str, Any] = {"objective": "grpo", "device": task.device, "device.precision": task.precision}
    settings |= {"train": train}
    settings |= {f"objective.{name}": value for name, value in objective.items()}
    places = {"model.name": task.model, "data.path": task.data, "cache": f"{folder}/cache", "output": f"{folder}/run"}
    ftpipe.run(settings | places | {"data.eval_rows": 0, "until": "train"}, on_step=lines.append)
    return [{name: line[name] for name in ("seconds", "completion_length", "equal_groups")} for line in lines]


def _with_trl(task: Task, options: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from ftpipe.backends.torch.tensor_ops import DTYPES

    moments, lines = [], []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                moments.append(time.perf_counter())
                length, equal = logs["completions/mean_length"], logs["frac_reward_zero_std"]
                lines.append({"completion_length": float(length), "equal_groups": float(equal)})

    settings = {
        "gradient_accumulation_steps": task.prompts * _SAMPLES // options["per_device_train_batch_size"],
        "gradient_checkpointing": False,
        "num_generations": _SAMPLES,
        "max_completion_length": task.max_new_tokens,
        "max_steps": task.steps,
        "learning_rate": _LR,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": task.precision == "bf16",
        "use_cpu": task.device == "cpu",
        **options,
    }
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(task.model, dtype=DTYPES[task.precision]).to(task.device),
        reward_funcs=globals()[task.reward],
        args=GRPOConfig(str(folder / "run"), report_to=[], **settings),
        train_dataset=Dataset.from_list(list(map(json.loads, Path(task.data).read_text().splitlines()))),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return [{**line, "seconds": now - then} for line, (then, now) in zip(lines, pairwise(moments), strict=True)]


def _work(folder: Path) -> None:
    given = json.loads((folder / "task.json").read_text())
    task, options = Task(**given["task"]), given["options"]
    with without_hub_kernels():
        lines = (_with_trl(task, options, folder) if options else _with_ftpipe(task, folder))[1:]
    result = {name: fmean(line[name] for line in lines) for name in lines[0]} | {"peak_mb": own_peak_mb()}
    if task.device == "cuda":
        import torch

        result["peak_mb"] = torch.cuda.max_memory_allocated() / 2**20
    (folder / "result.json").write_text(json.dumps(result))


def compare_grpo(task: Task, rewards: list[str], trl_settings: Settings, rounds: int) -> str:
    """All of TRL's settings run in the first round of the first reward. After that, only its fastest does."""
    contenders = {OURS: {}, **{f"TRL, {name}": each for name, each in trl_settings.items()}}
    lines = [
        "| Reward | Trainer | Seconds a step (range) | Against TRL's best | Peak MB | Mean length | Equal groups |",
        "|---|---|---|---|---|---|---|",
    ]
    for reward in rewards:
        results: dict[str, list[dict[str, Any]]] = {}
        for _ in range(rounds):
            for name, options in contenders.items():
                result = run_worker(
                    "benchmarks.grpo", {"task": asdict(replace(task, reward=reward)), "options": options}
                )
                print(f"{reward}, {name}: {result.get('failed') or result}", file=sys.stderr, flush=True)
                if "failed" not in result:
                    results.setdefault(name, []).append(result)
                elif name == OURS:
                    sys.exit(1)
            best = min(results.keys() - {OURS}, key=lambda name: results[name][0]["seconds"])
            contenders = {name: contenders[name] for name in (OURS, best)}
        save(f"grpo, {task.device}, {reward}", results)
        for name, runs in results.items():
            seconds, typical = (
                [run["seconds"] for run in runs],
                {key: median(run[key] for run in runs) for key in runs[0]},
            )
            spread = f" ({min(seconds):.3g}–{max(seconds):.3g})" * (len(runs) > 1)
            ratio = median(run["seconds"] for run in results[best]) / typical["seconds"]
            lines.append(
                f"| {reward * (name == OURS)} | {name} | {typical['seconds']:.3g}{spread} | {ratio:.2f}× "
                f"| {typical['peak_mb']:,.0f} | {typical['completion_length']:.0f} | {typical['equal_groups']:.0%} |"
            )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="the folder with gsm8k_train.jsonl")
    parser.add_argument("--rewards", nargs="+", choices=["right_number", "noise"], default=["right_number", "noise"])
    parser.add_argument("--prompts", type=int, default=4, help="in a step")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trl", default="", help="only those of TRL's settings whose names end so, such as 8")
    parser.add_argument("worker", nargs="?", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        _work(options.worker)
        return
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"].split()[-1].replace(",", "")}
        for row in read_gsm8k(options.gsm8k, "train")[: options.prompts * (options.steps + 1)]
    ]
    settings: Settings = {f"micro-batches of {size}": {"per_device_train_batch_size": size} for size in (2, 8)}
    paged = {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 64},
    }
    settings["continuous batching"] = {"per_device_train_batch_size": 2, **paged}
    settings = {name: each for name, each in settings.items() if name.endswith(options.trl)}
    with tempfile.TemporaryDirectory() as scratch:
        data, sizes = write_rows(Path(scratch, "rows.jsonl"), rows), (options.prompts, options.max_new_tokens)
        task = Task(MODEL, data, "", "cpu", options.precision, *sizes, options.steps + 1)
        print(compare_grpo(task, options.rewards, settings, options.rounds))


if __name__ == "__main__":
    main()
