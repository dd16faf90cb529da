"""ftpipe against TRL's DPOTrainer on a CPU: pairs a second, with the reference's pass, and peak memory."""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.comparing import OURS, save
from benchmarks.measuring import GSM8K, run_worker, write_rows
from benchmarks.training import MODEL

_BATCH, _LR = 8, 5e-5
# With longer pairs, TRL's larger batch can outgrow a small machine's memory.
_LONGEST = 512
_ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": _BATCH}
_TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "batch 1 × 8": _ONE_BY_ONE,
    "batch 1 × 8, reference precomputed": {**_ONE_BY_ONE, "precompute_ref_log_probs": True},
    "batch 2 × 4": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": _BATCH // 2},
}


def _pairs(folder: Path, how_many: int) -> list[dict[str, Any]]:
    """The file's first pairs that neither trainer has to cut, as messages."""
    from transformers import AutoTokenizer

    if not (path := folder / "dpo_en_demo.json").is_file():
        sys.exit(f"{path} is missing. It comes with LLaMA-Factory; pass its folder as --data.")
    tokenizer, roles, pairs = AutoTokenizer.from_pretrained(MODEL), {"human": "user", "gpt": "assistant"}, []
    for row in json.loads(path.read_text()):
        turns = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
        pair = {
            part: [{"role": roles.get(turn["from"], turn["from"]), "content": turn["value"]} for turn in each]
            for part, each in turns.items()
        }
        sides = (tokenizer.apply_chat_template(pair["prompt"] + pair[side]) for side in ("chosen", "rejected"))
        if all(len(side["input_ids"]) <= _LONGEST for side in sides):
            pairs.append(pair)
    return pairs[:how_many]


def _with_ftpipe(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    import ftpipe

    settings = f"objective=dpo device=cpu train.batch_size={_BATCH} train.lr={_LR} train.schedule=constant"
    settings += f" train.epochs=1 train.shuffle=false data.eval_rows=0 until=train device.precision={task['precision']}"
    places = f"data.path={task['data']}", f"cache={folder}/cache", f"output={folder}/run"
    record = ftpipe.run([*places, *settings.split()])
    steps = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    seconds = record["training"]["reference_seconds"] + sum(step["seconds"] for step in steps)
    return {"seconds": seconds, "losses": [step["loss"] for step in steps]}


def _with_trl(task: dict[str, Any], folder: Path) -> dict[str, Any]:
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    moments, losses, reference_seconds = [], [], []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                moments.append(time.perf_counter())
                losses.append(float(logs["loss"]))

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            scored = super()._precompute_ref_logps(*arguments, **options)
            reference_seconds.append(time.perf_counter() - started)
            return scored

    in_bf16 = task["precision"] == "bf16"
    settings = {
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": _LR,
        "lr_scheduler_type": "constant",
        "max_length": _LONGEST,
        "logging_steps": 1,
        "save_strategy": "no",
        **task["options"],
    }
    Timed(
        model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if in_bf16 else torch.float32),
        args=DPOConfig(str(folder / "run"), bf16=in_bf16, use_cpu=True, report_to=[], **settings),
        train_dataset=load_dataset("json", data_files=task["data"], split="train", cache_dir=str(folder / "data")),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return {"seconds": sum(reference_seconds) + moments[-1] - moments[0], "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=GSM8K, help="the folder with dpo_en_demo.json")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("worker", nargs="?", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if folder := options.worker:
        task = json.loads((folder / "task.json").read_text())
        (folder / "result.json").write_text(json.dumps((_with_trl if task["options"] else _with_ftpipe)(task, folder)))
        return
    # In another process, since a child's peak would include what this one has loaded.
    with ProcessPoolExecutor(1) as other:
        pairs = other.submit(_pairs, options.data, options.steps * _BATCH).result()
    contenders = {OURS: {}, **{f"TRL, {name}": settings for name, settings in _TRL_SETTINGS.items()}}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}

    def speeds(name: str) -> list[float]:
        return [len(pairs) / run["seconds"] for run in results[name]]

    def best_of_trl() -> str:
        return max((name for name in results if name != OURS), key=lambda name: speeds(name)[0])

    with tempfile.TemporaryDirectory() as scratch:
        common = {"data": write_rows(Path(scratch, "pairs.jsonl"), pairs), "precision": options.precision}
        for number in range(options.rounds):
            for name in [OURS, best_of_trl()] if number else contenders:
                result = run_worker("benchmarks.dpo", {**common, "options": contenders[name]})
                if "failed" in result:
                    sys.exit(result["failed"])
                results[name].append(result)
                print(f"{name}: {speeds(name)[-1]:.3f} pairs/s", file=sys.stderr, flush=True)
    save("dpo", results)
    print("| Trainer | Pairs/s (range) | Against TRL's best | Peak MB | Losses |\n|---|---|---|---|---|")
    for name, runs in results.items():
        own, losses = speeds(name), ", ".join(f"{loss:.4f}" for loss in runs[0]["losses"])
        spread = f" ({min(own):.3f}–{max(own):.3f})" * (len(own) > 1)
        ratio, peak = median(own) / median(speeds(best_of_trl())), median(run["peak_mb"] for run in runs)
        print(f"| {name} | {median(own):.3f}{spread} | {ratio:.2f}× | {peak:,.0f} | {losses} |")


if __name__ == "__main__":
    main()
