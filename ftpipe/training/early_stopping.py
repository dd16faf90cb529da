"""Which evaluated step is the best so far, and whether to wait for a better one."""

import math
from typing import Any

from ftpipe.training.settings import TrainSettings


def is_evaluated(line: dict[str, Any]) -> bool:
    return "eval_loss" in line or "eval_reward" in line


def standing_of(figures: dict[str, Any], *, by_score: bool) -> tuple[float, float]:
    """Return what is to be lowest. Of equal scores the lower loss wins or, where there is none, the higher reward."""
    cost = figures.get("eval_loss", -figures.get("eval_reward", -math.inf))
    return -figures.get("eval_score", -math.inf) if by_score else cost, cost


def best_step(history: list[dict[str, Any]], *, by_score: bool = False) -> int | None:
    """Return the step whose held-out figures stand best."""
    standings = _standings(history, by_score)
    return min(standings)[-1] if standings else None


def has_stalled(history: list[dict[str, Any]], train: TrainSettings, *, by_score: bool = False) -> bool:
    """Decide on early stopping from the history alone, so that a resumed run stops at the same step."""
    lowest, waited = float("inf"), 0
    for cost, _, _ in _standings(history, by_score):
        lowest, waited = (cost, 0) if cost < lowest - (train.early_stopping_delta or 0) else (lowest, waited + 1)
    return train.early_stopping is not None and waited >= train.early_stopping


def _standings(history: list[dict[str, Any]], by_score: bool) -> list[tuple[float, float, int]]:
    lines = (line for line in history if ("eval_score" in line if by_score else is_evaluated(line)))
    return [(*standing_of(line, by_score=by_score), line["step"]) for line in lines]
