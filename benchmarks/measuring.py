"""Running one contender in a process of its own, and timing it."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
GSM8K = ROOT.parent / "shared" / "data"


@dataclass(frozen=True)
class Workload:
    """What both contenders must do: one pass over `data`, in file order, at a constant learning rate."""

    name: str
    model: str
    data: str
    method: str = "lora"
    device: str = "cpu"
    precision: str = "fp32"
    batch_size: int = 8
    # Steps left out of the rate.
    warmup_steps: int = 0
    # Rows to score the result on, with plain transformers.
    held_out: str | None = None
    memory_cap: int | None = None
    # The contender's own settings.
    options: dict[str, Any] = field(default_factory=dict)
    # The fields of a LoraConfig with which TRL adapts what ftpipe does.
    targets: dict[str, Any] = field(default_factory=lambda: {"target_modules": "all-linear"})

    @property
    def lr(self) -> float:
        return 2e-5 if self.method == "full" else 2e-4


def run_worker(module: str, task: dict[str, Any]) -> dict[str, Any]:
    """The worker's result, with its wall time and peak resident memory."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "task.json").write_text(json.dumps({**task, "launched": time.time()}))
        with (folder / "log").open("w") as log:
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", module, scratch], cwd=ROOT, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = status
        if status:
            return {"failed": (folder / "log").read_text()[-1500:]}
        measured = {"wall_seconds": time.perf_counter() - started, "peak_mb": usage.ru_maxrss / 1024}
        return {**measured, **json.loads((folder / "result.json").read_text())}


def own_peak_mb() -> float:
    """Return this process's peak resident memory. Linux's ru_maxrss starts at the parent's, which may hold a model."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(contender: str, workload: Workload) -> dict[str, Any]:
    return run_worker("benchmarks.worker", {"contender": contender, "workload": asdict(workload)})


def write_rows(path: Path, rows: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chat_row(question: str, answer: str, system: str | None = None) -> dict[str, Any]:
    opening = [{"role": "system", "content": system}] if system else []
    return {
        "prompt": [*opening, {"role": "user", "content": question}],
        "completion": [{"role": "assistant", "content": answer}],
    }


def read_gsm8k(folder: Path, split: str) -> list[dict[str, str]]:
    path = folder / f"gsm8k_{split}.jsonl"
    if not path.is_file():
        sys.exit(f"{path} is missing. Save GSM8K's {split}.jsonl under that name, and pass its folder as --gsm8k.")
    return [json.loads(line) for line in path.read_text().splitlines()]
