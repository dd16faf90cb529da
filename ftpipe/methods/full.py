"""Full fine-tuning: every weight of the language model trains."""

from dataclasses import dataclass
from typing import ClassVar

from ftpipe.methods.base import Method
from ftpipe.models.stats import ModelStats


@dataclass(frozen=True)
class Full(Method):
    vision: str = "frozen"

    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.base:TorchMethod",
        "mlx": "ftpipe.backends.mlx.methods:MlxFull",
    }

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        trained = model.of_text + model.vision.projector * (self.vision != "frozen")
        trained += model.vision.tower * (self.vision == "tower")
        return trained, model.parameters - trained
