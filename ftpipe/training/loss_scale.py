"""fp16's loss scale: as high as the gradients allow, so that small ones do not vanish."""

from dataclasses import dataclass, replace

from ftpipe.training.settings import TrainSettings


@dataclass(frozen=True)
class LossScale:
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
