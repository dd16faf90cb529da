"""SmolLM2-360M distilled into 135M, against plain SFT on the same rows of GSM8K. It measures quality, not speed."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import ftpipe
from benchmarks.measuring import GSM8K, read_gsm8k, write_rows
from benchmarks.training import MODEL

_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DISTILL = {"objective": "distill", "objective.teacher": _TEACHER}
_STUDENTS: dict[str, dict[str, Any]] = {
    "SFT": {},
    "Distilled": _DISTILL,
    "Distilled, `sft_weight=1`": {**_DISTILL, "objective.sft_weight": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, default=GSM8K, help="the folder with gsm8k_train.jsonl and _test.jsonl")
    parser.add_argument("--steps", type=int, default=40, help="of 8 rows")
    parser.add_argument("--held-out", type=int, default=48, help="test rows")
    options = parser.parse_args()
    lines = ["| Model | Loss on GSM8K's answers | KL from the teacher |", "|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        test = read_gsm8k(options.gsm8k, "test")[: options.held_out]
        common = {
            "model.name": MODEL,
            "data.path": write_rows(Path(scratch, "train.jsonl"), read_gsm8k(options.gsm8k, "train")),
            "data.eval_path": write_rows(Path(scratch, "test.jsonl"), test),
            "train": {"max_steps": options.steps, "batch_size": 8, "lr": 1e-3},
            "cache": f"{scratch}/cache",
            "until": "train",
        }
        for number, (name, own) in enumerate(_STUDENTS.items()):
            with ftpipe.load(ftpipe.run({**common, **own, "output": f"{scratch}/{number}"})) as model:
                found = model.evaluate(score="none", overrides={**_DISTILL, "objective.sft_weight": 0})
            for label, side in [("Untrained", "base")] * (not number) + [(name, "tuned")]:
                lines.append(f"| {label} | {found[side]['token_loss']:.3f} | {found[side]['loss']:.3f} |")
        with ftpipe.load(_TEACHER, {"cache": common["cache"]}) as teacher:
            lines.append(f"| The teacher | {teacher.evaluate(test, score='none')['base']['loss']:.3f} | 0 |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
