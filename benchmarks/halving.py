"""A sweep of nine trials with successive halving against the whole grid: the time, and the winner of each."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.comparing import save
from benchmarks.measuring import GSM8K
from benchmarks.training import MODEL

_GRID = ["train.lr=1e-4,1e-3,1e-2", "method.rank=4,16,64"]
_TASKS = {
    "banking77": ("banking77_train.csv", "data.columns={prompt:text,answer:category}", "data.eval_rows=32"),
    "GSM8K": ("gsm8k_train.jsonl", "train.batch_size=4", "data.eval_rows=16"),
}


def _sweep(settings: list[str]) -> dict[str, Any]:
    """Run the command on an empty cache. Return its seconds, and its trials' values and losses, best first."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "ftpipe", "-m", *_GRID, *settings, f"cache={scratch}", f"output={scratch}/out"]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds, folder = time.perf_counter() - started, Path(scratch, "out")
        names = json.loads((folder / "sweep.json").read_text())["trials"]
        records = [json.loads((folder / name / "run.json").read_text()) for name in names]
    trials = [{"key": each["train_key"], "loss": each.get("eval_loss", {}).get("after")} for each in records]
    return {"seconds": seconds, "trials": trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=GSM8K, help="the folder with both tasks' files")
    parser.add_argument("--steps", type=int, default=27)
    options = parser.parse_args()
    print("| Task | Grid | Halving | Share | Its winner's place in the grid | Its loss | The grid's best |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for task, (file, *own) in _TASKS.items():
        settings = [f"model.name={MODEL}", f"data.path={options.data / file}", f"train.max_steps={options.steps}", *own]
        halved, grid = _sweep([*settings, "sweep.halving=3"]), _sweep(settings)
        save(f"halving, {task}", {"grid": grid, "halving": halved})
        winner = halved["trials"][0]
        place = [each["key"] for each in grid["trials"]].index(winner["key"]) + 1
        times = f"{grid['seconds']:.0f} s | {halved['seconds']:.0f} s | {halved['seconds'] / grid['seconds']:.0%}"
        print(f"| {task} | {times} | {place} | {winner['loss']:.4f} | {grid['trials'][0]['loss']:.4f} |", flush=True)


if __name__ == "__main__":
    main()
