"""Which evaluated step is the best so far, and whether to wait for a better one."""

from typing import Any

from ftpipe.training.settings import TrainSettings


def best_step(history: list[dict[str, Any]]) -> int | None:
    evaluated = [line for line in history if "eval_loss" in line]
    return min(evaluated, key=lambda line: line["eval_loss"])["step"] if evaluated else None


def has_stalled(history: list[dict[str, Any]], train: TrainSettings) -> bool:
    """Decide on early stopping from the history alone, so that a resumed run stops at the same step."""
    lowest, waited = float("inf"), 0
    for loss in (line["eval_loss"] for line in history if "eval_loss" in line):
        lowest, waited = (loss, 0) if loss < lowest - (train.early_stopping_delta or 0) else (lowest, waited + 1)
    return train.early_stopping is not None and waited >= train.early_stopping
