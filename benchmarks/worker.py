"""One training run by one contender. Started by measuring.py, with a folder that holds its task."""

import json
import sys
import threading
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.measuring import Workload, own_peak_mb
from ftpipe.models.library_setup import without_hub_kernels


@dataclass
class Measurement:
    # When the first step began, then each step's tokens and seconds.
    began: float
    steps: list[tuple[int, float]]
    model_folder: Path
    facts: dict[str, Any]


def with_ftpipe(workload: Workload, folder: Path) -> Measurement:
    import ftpipe

    metrics = folder / "run" / "metrics.jsonl"
    first_line: list[float] = []

    def watch() -> None:
        while not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        first_line.append(time.time())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    settings = {
        "model.name": workload.model,
        "data.path": workload.data,
        "method": workload.method,
        "device": workload.device,
        "device.precision": workload.precision,
        "train.batch_size": workload.batch_size,
        "train.lr": workload.lr,
        "train.epochs": 1,
        "train.schedule": "constant",
        "train.shuffle": "false",
        "train.keep_final_checkpoint": "false",
        "data.eval_rows": 0,
        "until": "export" if workload.held_out else "train",
        "cache": folder / "cache",
        "output": folder / "run",
        **workload.options,
    }
    record = ftpipe.run([f"{key}={value}" for key, value in settings.items()])
    watcher.join()
    steps = [(line["tokens"], line["seconds"]) for line in map(json.loads, metrics.read_text().splitlines())]
    result = folder / "run" / ("merged" if workload.method == "full" else "adapter")
    return Measurement(first_line[0] - steps[0][1], steps, result, record["training"])


def with_trl(workload: Workload, folder: Path) -> Measurement:
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    moments: list[tuple[float, int]] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            moments.append((time.time(), 0))

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                moments.append((time.time(), int(logs["num_tokens"])))

    settings = {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": workload.batch_size,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": workload.lr,
        "lr_scheduler_type": "constant",
        "max_length": 2048,
        "bf16": workload.precision == "bf16",
        "fp16": workload.precision == "fp16",
        "use_cpu": workload.device == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        **workload.options,
    }
    adapter = LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM", **workload.targets)
    halves = {"bf16": torch.bfloat16, "fp16": torch.float16} if workload.method != "full" else {}
    dtype = halves.get(workload.precision, torch.float32)
    trainer = SFTTrainer(
        model=_load(workload, workload.model, dtype),
        args=SFTConfig(**settings),
        train_dataset=load_dataset("json", data_files=workload.data, split="train", cache_dir=str(folder / "data")),
        peft_config=None if workload.method == "full" else adapter,
        callbacks=[Clock()],
    )
    trainer.train()
    if workload.held_out:
        trainer.save_model(str(folder / "model"))
    steps = [(now[1] - then[1], now[0] - then[0]) for then, now in pairwise(moments)]
    trainable = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    return Measurement(moments[0][0], steps, folder / "model", {"trainable_parameters": trainable})


def _load(workload: Workload, name: str, dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options: dict[str, Any] = {"dtype": dtype, "device_map": workload.device}
    if workload.method == "qlora":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return AutoModelForCausalLM.from_pretrained(name, **options)


def held_out_loss(workload: Workload, result: Path) -> float:
    """The same plain scorer for both contenders: the mean over each answer's tokens, through its stop token."""
    import torch
    from peft import PeftModel
    from transformers import AutoTokenizer

    assert workload.held_out
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    model = _load(workload, str(result) if workload.method == "full" else workload.model, torch.float32)
    model = model if workload.method == "full" else PeftModel.from_pretrained(model, result)
    total, count = 0.0, 0
    for row in map(json.loads, Path(workload.held_out).read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
        ids = torch.tensor([whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1]], device=workload.device)
        labels = ids.clone()
        labels[0, : len(prompt)] = -100
        with torch.no_grad():
            total += model(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - len(prompt))
        count += ids.shape[1] - len(prompt)
    return total / count


def main(folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    workload = Workload(**task["workload"])
    if workload.memory_cap:
        import torch

        from ftpipe.hardware.selection import set_environment
        from ftpipe.hardware.settings import DeviceSettings

        set_environment(DeviceSettings())
        torch.cuda.set_per_process_memory_fraction(min(workload.memory_cap / torch.cuda.mem_get_info()[1], 1.0))
    # Under TRL too, or transformers would ask the Hub for kernels as soon as it sees a GPU.
    with without_hub_kernels():
        outcome = {"ftpipe": with_ftpipe, "trl": with_trl}[task["contender"]](workload, folder)
    timed = outcome.steps[workload.warmup_steps :]
    result = {
        "tokens_per_second": sum(tokens for tokens, _ in timed) / sum(seconds for _, seconds in timed),
        "tokens": sum(tokens for tokens, _ in outcome.steps),
        "first_step_seconds": outcome.began - task["launched"],
        "peak_mb": own_peak_mb(),
        "facts": outcome.facts,
    }
    if workload.device == "cuda":
        import torch

        result["peak_mb"] = torch.cuda.max_memory_allocated() / 2**20
    if workload.held_out:
        result["held_out_loss"] = held_out_loss(workload, outcome.model_folder)
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
