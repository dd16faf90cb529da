"""Which evaluated step is the best so far, and whether to wait for a better one."""

from typing import Any

from ftpipe.training.settings import TrainSettings


def best_step(history: list[dict[str, Any]], *, by_score: bool = False) -> int | None:
    """Return the step with the lowest held-out loss or the highest score. Of equal scores, the lower loss wins."""
    standings = _standings(history, by_score)
    return min(standings)[-1] if standings else None


def has_stalled(history: list[dict[str, Any]], train: TrainSettings, *, by_score: bool = False) -> bool:
    """Decide on early stopping from the history alone, so that a resumed run stops at the same step."""
    lowest, waited = float("inf"), 0
    for cost, _, _ in _standings(history, by_score):
        lowest, waited = (cost, 0) if cost < lowest - (train.early_stopping_delta or 0) else (lowest, waited + 1)
    return train.early_stopping is not None and waited >= train.early_stopping


def _standings(history: list[dict[str, Any]], by_score: bool) -> list[tuple[float, float, int]]:
    """Return what is to be lowest, the loss and the step, for each step that was evaluated."""
    name, sign = ("eval_score", -1) if by_score else ("eval_loss", 1)
    return [(sign * line[name], line["eval_loss"], line["step"]) for line in history if name in line]
