"""How much of task A each method forgets while it learns task B, on SmolLM2-135M-Instruct."""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

import ftpipe
from benchmarks.comparing import save
from benchmarks.measuring import GSM8K, ROOT, Workload, chat_row, read_gsm8k, write_rows
from benchmarks.training import MODEL
from benchmarks.worker import held_out_loss
from ftpipe.hardware.selection import set_environment
from ftpipe.hardware.settings import DeviceSettings

_USUAL_RATES = {"full": 2e-5, "lora": 2e-4, "osft": 2e-5}
# Multiples of each method's usual rate, since the runs are short. B has two, since a higher rate buys learning with
# forgetting, and one point would not show the price.
_PACE_OF_A, _PACES_OF_B = 5, (5, 15)
_BATCH_SIZE, _HELD_OUT_ROWS = 4, 16
# In both tasks, in place of the template's longer one.
_SYSTEM = "Help."


def _write_tasks(gsm8k: Path, folder: Path, training_rows: int, seed: int) -> None:
    """A: a note about a meeting becomes JSON. B: GSM8K's shortest problems."""
    for name, meetings, problems, size in [
        ("train", "train", "train", training_rows),
        ("held_out", "eval", "test", _HELD_OUT_ROWS),
    ]:
        lines = (ROOT / "recipes" / "data" / f"meetings_{meetings}.jsonl").read_text().splitlines()
        notes = [(row["prompt"], row["completion"]) for row in map(json.loads, lines)]
        sums = [(row["question"], row["answer"]) for row in read_gsm8k(gsm8k, problems)]
        sums.sort(key=lambda pair: len("".join(pair)))
        for task, pairs in ("A", notes[:size]), ("B", sums[:size]):
            random.Random(seed).shuffle(pairs)
            rows = [chat_row(question, answer, _SYSTEM) for question, answer in pairs]
            write_rows(folder / f"{task}_{name}.jsonl", rows)


def _train(model: Path, task: str, method: str, lr: float, folder: Path, options: argparse.Namespace) -> Path:
    settings = {
        "model.name": model,
        "data.path": folder / f"{task}_train.jsonl",
        "data.eval_rows": 0,
        "method": method,
        "device": "cpu",
        "device.precision": "fp32",
        "device.threads": options.threads,
        "train.max_steps": options.steps,
        "train.batch_size": _BATCH_SIZE,
        "train.lr": lr,
        "train.keep_final_checkpoint": "false",
        "export.formats": "[merged]",
        "seed": options.seed,
        "cache": folder / "cache",
        "output": folder / f"{method}-{task}-{lr:g}",
    }
    record = ftpipe.run([f"{key}={value}" for key, value in settings.items()])
    # Nine checkpoints would take 10 GB.
    shutil.rmtree(folder / "cache" / "train")
    return Path(record["path"]) / "merged"


def _losses(model: Path, folder: Path) -> dict[str, float]:
    """By plain transformers, on the export."""
    return {
        task: held_out_loss(Workload(task, MODEL, "", "full", held_out=str(folder / f"{task}_held_out.jsonl")), model)
        for task in "AB"
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K)
    parser.add_argument("--steps", type=int, default=6, help="for each task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    set_environment(DeviceSettings(threads=options.threads))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_tasks(options.gsm8k, folder, options.steps * _BATCH_SIZE, options.seed)
        base = _losses(Path(MODEL), folder)
        results = [{"method": "base", **base}]
        lines = [f"| base | | | {base['A']:.3f} | {base['B']:.3f} | |"]
        for method, default in _USUAL_RATES.items():
            lr = default * _PACE_OF_A
            knows_a = _train(Path(MODEL), "A", method, lr, folder, options)
            first = _losses(knows_a, folder)
            results.append({"method": method, "trained": "A", "lr": lr, **first})
            lines.append(f"| {method} | A | {lr:g} | {first['A']:.3f} | {first['B']:.3f} | |")
            for lr in (default * pace for pace in _PACES_OF_B):
                then = _losses(_train(knows_a, "B", method, lr, folder, options), folder)
                forgotten = (then["A"] - first["A"]) / (base["A"] - first["A"])
                results.append({"method": method, "trained": "A, B", "lr": lr, **then, "forgotten": forgotten})
                lines.append(f"| | then B | {lr:g} | {then['A']:.3f} | {then['B']:.3f} | {forgotten:.1%} |")
    save("forgetting", results)
    print("| Method | Trained on | Rate | Loss on A | Loss on B | Share of A's gain forgotten |")
    print("|---|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
