"""Which keeps more of what QLoRA learned: merging into the original weights, or into the dequantized ones."""

import argparse
import json
import tempfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import ftpipe
from benchmarks.comparing import save
from benchmarks.measuring import GSM8K, ROOT, chat_row, read_gsm8k, write_rows
from benchmarks.training import MODEL
from ftpipe.hardware.selection import set_environment
from ftpipe.hardware.settings import DeviceSettings

Rows = list[dict[str, Any]]
_BATCH_SIZE = 4
# In place of the template's longer system prompt.
_SYSTEM = "Help."
_TRAINED = "4-bit base with the adapter, as trained"


def _tasks(gsm8k: Path) -> dict[str, list[Rows]]:
    """Each with its training rows and its held-out ones."""

    def meetings(split: str) -> Rows:
        lines = (ROOT / "recipes" / "data" / f"meetings_{split}.jsonl").read_text().splitlines()
        return [chat_row(row["prompt"], row["completion"], _SYSTEM) for row in map(json.loads, lines)]

    def sums(split: str) -> Rows:
        return [chat_row(row["question"], row["answer"], _SYSTEM) for row in read_gsm8k(gsm8k, split)]

    return {"Meetings": [meetings("train"), meetings("eval")], "GSM8K": [sums("train"), sums("test")]}


def _train(folder: Path, name: str, rows: Rows, options: argparse.Namespace) -> Path:
    settings = {
        "model.name": options.model,
        "data.path": write_rows(folder / f"{name}.jsonl", rows[: options.steps * _BATCH_SIZE]),
        "data.eval_rows": 0,
        "method": "qlora",
        "device": "cpu",
        "device.precision": "fp32",
        "device.threads": options.threads,
        "train.max_steps": options.steps,
        "train.batch_size": _BATCH_SIZE,
        "train.lr": options.lr,
        "seed": options.seed,
        "cache": folder / "cache",
        "output": folder / name,
    }
    return Path(ftpipe.run([f"{key}={value}" for key, value in settings.items()])["path"]) / "adapter"


def _bases(name: str) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM

    from ftpipe.models.layers import quantizable_layers
    from ftpipe.weights.dequantize import through_nf4

    original: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    dequantized = deepcopy(original)
    for layer in map(dequantized.get_submodule, quantizable_layers(dequantized)):
        layer.weight.data = through_nf4(layer.weight.data, double_quant=True)
    return {"dequantized": dequantized, "original": original}


def _measure(bases: dict[str, Any], adapter: Path, held_out: Rows) -> dict[str, dict[str, float]]:
    """By plain transformers and peft. Merged weights are rounded to bf16; the arithmetic is fp32."""
    import torch
    from peft import PeftModel
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(adapter), []
    for row in held_out:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        # Without the newline after the terminator.
        rows.append((tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:-1], len(prompt)))
    answers = torch.tensor([token for ids, start in rows for token in ids[start:]])

    @torch.no_grad()
    def predictions(model: Any) -> Any:
        logits = [model(torch.tensor([ids[:-1]]), logits_to_keep=len(ids) - start).logits[0] for ids, start in rows]
        return torch.cat(logits).log_softmax(-1)

    def scores(found: Any) -> dict[str, float]:
        return {
            "loss": torch.nn.functional.nll_loss(found, answers).item(),
            "right": (found.argmax(-1) == answers).float().mean().item(),
            "kl": (trained.exp() * (trained - found)).sum(-1).mean().item(),
        }

    results: dict[str, dict[str, float]] = {}
    for name, base in bases.items():
        model = PeftModel.from_pretrained(deepcopy(base), adapter).merge_and_unload()
        if name == "dequantized":
            trained = predictions(model)
            results |= {"4-bit base": scores(predictions(base)), _TRAINED: scores(trained)}
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
        results[f"merged into the {name} weights"] = scores(predictions(model))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="the folder with gsm8k_train.jsonl and _test.jsonl")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--held-out", type=int, default=12)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    set_environment(DeviceSettings(threads=options.threads))
    tasks = _tasks(options.gsm8k)
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {task: _train(Path(scratch), task, rows, options) for task, (rows, _) in tasks.items()}
        bases = _bases(options.model)
        results = {task: _measure(bases, adapters[task], rows[: options.held_out]) for task, (_, rows) in tasks.items()}
    save("qlora_merge", results)
    print("| Task | Model | Held-out loss | Tokens right | KL from the trained model |\n|---|---|---|---|---|")
    for task, models in results.items():
        for model, each in models.items():
            print(f"| {task} | {model} | {each['loss']:.4f} | {each['right']:.1%} | {each['kl']:.2g} |")


if __name__ == "__main__":
    main()
