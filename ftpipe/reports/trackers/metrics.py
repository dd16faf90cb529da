"""What trackers are told, and the note in the run folder of how much each has been told."""

import math
import os
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ftpipe.objectives.table import OBJECTIVES
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.files import read_json, write_json
from ftpipe.reports.reading import Line, RunFiles

Figures = dict[str, float]
_NOTE = "sent.json"
_OF_OBJECTIVES = [each.name for objective in OBJECTIVES.values() for each in objective.metrics.logged]
_NAMES = {
    "loss": "train/loss",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "tokens_per_second": "train/tokens_per_second",
    "peak_memory": "train/peak_memory",
    "loss_scale": "train/loss_scale",
    **{name: f"train/{name}" for name in _OF_OBJECTIVES},
    "eval_loss": "eval/loss",
    "eval_score": "eval/score",
    **{f"eval_{name}": f"eval/{name}" for name in _OF_OBJECTIVES},
}
_DESTINATIONS = {
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    "wandb": ("WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"),
}


@dataclass
class Sent:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Step 0 carries the untrained model's held-out figures.
    step: int = -1
    final: Figures = field(default_factory=dict)
    # The `ending` that the tracker has been told in full.
    ending: str | None = None

    @classmethod
    def read(cls, folder: Path, tracker: str) -> "Sent":
        return cls(**(read_json(folder / tracker / _NOTE) or {}))

    def save(self, folder: Path, tracker: str) -> None:
        write_json(folder / tracker / _NOTE, asdict(self))


def ending(run: RunFiles, tracker: str) -> str:
    """Return a digest that changes whenever there is something new to tell, or somewhere new to tell it."""
    destination = [os.environ.get(name) for name in _DESTINATIONS.get(tracker, ())]
    return digest_of([run.record.get("status"), len(run.metrics), final_figures(run), destination])[:32]


def step_figures(line: Line) -> Figures:
    # The user names the rewards.
    rewards = {key: f"train/{key}" for key in line if key.startswith("rewards/")}
    rewards |= {key: key.replace("_", "/", 1) for key in line if key.startswith("eval_rewards/")}
    return _numbers({name: line.get(key) for key, name in (_NAMES | rewards).items()})


def final_figures(run: RunFiles) -> Figures:
    record = run.record
    figures = {
        f"final/{name}_{when}": value for when in ("before", "after") for name, value in run.held_out(when).items()
    }
    figures |= {f"final/{name}": record.get("training", {}).get(name) for name in ("steps", "tokens", "loss")}
    for name, export in record.get("exports", {}).items():
        figures[f"export/{name}_kl"] = (export.get("check") or {}).get("kl")
    for evaluation in record.get("evaluations", []):
        for model in ("base", "tuned"):
            results = evaluation.get(model) or {}
            figures |= {f"evaluation_{evaluation['id']}/{model}_{name}": value for name, value in results.items()}
    return _numbers(figures)


def _numbers(figures: dict[str, Any]) -> Figures:
    return {name: value for name, value in figures.items() if isinstance(value, int | float) and math.isfinite(value)}
