"""The learning-rate schedule, and fp16's dynamic loss scale."""

import math
from dataclasses import dataclass, replace

from ftpipe.training.settings import TrainSettings


def learning_rate(train: TrainSettings, step: int, total_steps: int) -> float:
    """Return the learning rate of a step, counted from 1. It is never zero, even in warm-up or at the last step."""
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


@dataclass(frozen=True)
class LossScale:
    """The factor on an fp16 loss. It stays as high as the gradients allow, so that small ones do not underflow."""

    value: float
    # Steps in a row that did not overflow since the scale last changed, and steps in a row that did.
    clean: int = 0
    skipped: int = 0

    @classmethod
    def start(cls, train: TrainSettings) -> "LossScale":
        return cls(train.loss_scale_start if train.loss_scale == "dynamic" else train.loss_scale)

    def after(self, overflowed: bool, train: TrainSettings) -> "LossScale":
        if train.loss_scale != "dynamic":
            return replace(self, skipped=self.skipped + 1 if overflowed else 0)
        if overflowed:
            return LossScale(max(self.value / train.loss_scale_factor, train.loss_scale_min), 0, self.skipped + 1)
        if self.clean + 1 >= train.loss_scale_window:
            return LossScale(min(self.value * train.loss_scale_factor, train.loss_scale_max))
        return LossScale(self.value, self.clean + 1)


def overflow_advice(train: TrainSettings) -> str:
    lower = "train.loss_scale_start" if train.loss_scale == "dynamic" else "train.loss_scale"
    return (
        "Use device.precision=bf16, or fp32 on a GPU without bf16, since many models that were trained in bf16 do not "
        f"fit fp16's range. Or, with device.precision=fp16, lower {lower} or train.lr."
    )
