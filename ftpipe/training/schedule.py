"""The learning rate as a function of the step alone, so that resuming has nothing to restore."""

import math

from ftpipe.training.settings import TrainSettings


def learning_rate(train: TrainSettings, step: int, total_steps: int) -> float:
    """Return the rate of a step, counted from 1. It is never zero: not in warm-up, nor at the end."""
    assert train.lr is not None
    warmup = train.warmup_steps
    if warmup is None:
        warmup = math.ceil(round((train.warmup_ratio or 0) * total_steps, 9))
    if step <= warmup:
        return train.lr * step / warmup
    if train.schedule == "constant":
        return train.lr
    decay_steps = total_steps - warmup
    if train.schedule == "wsd":
        decay_steps = min(decay_steps, max(round(train.decay_ratio * total_steps), 1) + 1)
    progress = max(1 - (total_steps - step + 1) / decay_steps, 0)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if train.schedule == "cosine" else 1 - progress
    return train.min_lr + (train.lr - train.min_lr) * remaining
