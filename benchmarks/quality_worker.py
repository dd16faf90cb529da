"""The quality benchmark's parts that need no ftpipe: TRL's training, and the judge of every contender's model."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.quality_tasks import SUM_TOKENS, TASKS, Row, Task
from ftpipe.hardware.devices import Cpu
from ftpipe.models.library_setup import without_hub_kernels

_BETA, _BATCH = 0.1, 8


def _ends_in(text: str, number: str) -> bool:
    return re.findall(r"\d+", text)[-1:] == [number]


def _right_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(_ends_in(each[0]["content"], right)) for each, right in zip(completions, answer, strict=True)]


def train_with_trl(task: Task, rows: list[Row], tokenizer: Any, output: str) -> None:
    """Train with TRL's defaults, which train all weights. Only settings for the device and for files are given."""
    import trl
    from datasets import Dataset

    # TRL's default of bf16 is many times slower on a CPU that must emulate it.
    settings: dict[str, Any] = {"use_cpu": True, "bf16": Cpu().find().has_bf16}
    settings |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    common = {"model": AutoModelForCausalLM.from_pretrained(task.model, dtype="float32"), "processing_class": tokenizer}
    data = Dataset.from_list(rows, on_mixed_types="use_json")
    trainer: Any
    if task.objective == "grpo":
        data = Dataset.from_list([{"prompt": row["prompt"], "answer": row["completion"][0]["content"]} for row in rows])
        config = trl.GRPOConfig(output, max_completion_length=SUM_TOKENS, **settings)
        trainer = trl.GRPOTrainer(args=config, train_dataset=data, reward_funcs=_right_number, **common)
    elif task.objective == "dpo":
        # The default step of 8 pairs takes over 18 GB when they are padded and passed at once.
        settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
        config = trl.DPOConfig(output, precompute_ref_log_probs=True, **settings)
        trainer = trl.DPOTrainer(args=config, train_dataset=data, **common)
    else:
        trainer = trl.SFTTrainer(args=trl.SFTConfig(output, **settings), train_dataset=data, **common)
    trainer.train()
    trainer.save_model(output)


def _prompt_ids(tokenizer: Any, row: Row) -> list[int]:
    return tokenizer.apply_chat_template(row["prompt"], tools=row.get("tools"), add_generation_prompt=True)["input_ids"]


def _sequence(tokenizer: Any, row: Row, answer: str) -> tuple[list[int], int]:
    """Return a row's token ids through the answer's stop token, and where the answer begins."""
    if "text" in row:
        return tokenizer(row["text"])["input_ids"], 1
    start = len(_prompt_ids(tokenizer, row))
    ids = tokenizer.apply_chat_template(row["prompt"] + row[answer], tools=row.get("tools"))["input_ids"]
    return ids[: ids.index(tokenizer.eos_token_id, start) + 1], start


def _read_answers(model: Any, sequences: list[tuple[list[int], int]]) -> list[dict[str, float]]:
    """Return each answer's log-probability, its length, and whether greedy decoding would write exactly it."""
    found: dict[int, dict[str, float]] = {}
    order = sorted(range(len(sequences)), key=lambda at: len(sequences[at][0]))
    for first in range(0, len(order), _BATCH):
        batch = order[first : first + _BATCH]
        # Padding on the right needs no mask, since attention is causal.
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sequences[at][0]) for at in batch], batch_first=True)
        for at, states in zip(batch, model.model(ids).last_hidden_state, strict=True):
            tokens, start = sequences[at]
            logits, wanted = model.lm_head(states[start - 1 : len(tokens) - 1]), torch.tensor(tokens[start:])
            log_prob = -torch.nn.functional.cross_entropy(logits, wanted, reduction="sum").item()
            found[at] = {"log_prob": log_prob, "tokens": len(wanted), "exact": logits.argmax(-1).equal(wanted)}
    return [found[at] for at in range(len(sequences))]


def _share_of_right_numbers(model: Any, tokenizer: Any, rows: list[Row]) -> float:
    prompts = tokenizer.pad({"input_ids": [_prompt_ids(tokenizer, row) for row in rows]}, padding_side="left")
    inputs = {name: torch.tensor(values) for name, values in prompts.items()}
    written = model.generate(**inputs, do_sample=False, max_new_tokens=SUM_TOKENS)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    return sum(_ends_in(text, row["completion"][0]["content"]) for text, row in zip(texts, rows, strict=True)) / len(
        rows
    )


@torch.inference_mode()
def judge(task: Task, rows: list[Row], tokenizer: Any, weights: str, base: dict[str, Any] | None) -> dict[str, Any]:
    """Return the task's figure on the test rows, by plain transformers. `base` is this result for the base model."""
    is_adapter = Path(weights, "adapter_config.json").exists()
    model = AutoModelForCausalLM.from_pretrained(task.model if is_adapter else weights, dtype="float32")
    if is_adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, weights).merge_and_unload()
    if task.figure == "number":
        return {"figure": _share_of_right_numbers(model, tokenizer, rows)}
    if task.figure == "dpo loss":
        chosen, rejected = (
            torch.tensor(
                [each["log_prob"] for each in _read_answers(model, [_sequence(tokenizer, row, side) for row in rows])]
            )
            for side in ("chosen", "rejected")
        )
        gaps = chosen - rejected
        margins = _BETA * (gaps - (torch.tensor(base["gaps"]) if base else gaps))
        return {"figure": -torch.nn.functional.logsigmoid(margins).mean().item(), "gaps": gaps.tolist()}
    answers = _read_answers(model, [_sequence(tokenizer, row, "completion") for row in rows])
    loss = -sum(each["log_prob"] for each in answers) / sum(each["tokens"] for each in answers)
    return {"figure": sum(each["exact"] for each in answers) / len(rows) if task.is_scored else loss, "loss": loss}


def main(folder: Path) -> None:
    job = json.loads((folder / "task.json").read_text())
    task, tokenizer = TASKS[job["task"]], AutoTokenizer.from_pretrained(job["tokenizer"])
    result = {}
    with without_hub_kernels():
        if "output" in job:
            train_with_trl(task, job["rows"], tokenizer, job["output"])
        else:
            result = judge(task, job["rows"], tokenizer, job["weights"], job["base"])
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
