"""Full fine-tuning: every weight of the language model trains."""

from typing import ClassVar

from ftpipe.methods.base import Method
from ftpipe.models.stats import ModelStats


class Full(Method):
    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.base:TorchMethod",
        "mlx": "ftpipe.backends.mlx.adapters:AllWeights",
    }

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        return model.of_text, model.parameters - model.of_text
