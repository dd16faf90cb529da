"""LoRA, and its variants QLoRA and DoRA."""

from dataclasses import dataclass
from typing import ClassVar

from ftpipe.methods.base import Method
from ftpipe.methods.trainable import saved_modules, target_layers
from ftpipe.models.stats import ModelStats


@dataclass(frozen=True)
class Lora(Method):
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: list[str] | None
    modules_to_save: list[str] | None

    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.adapter:Adapter",
        "mlx": "ftpipe.backends.mlx.adapters:Adapter",
    }
    has_adapter = True

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        targets = target_layers(list(model.linear), self.targets)
        saved = saved_modules([*model.modules, *model.ties], self.modules_to_save)
        whole = {model.ties.get(name, name) for name in saved}
        shapes = [model.linear[name] for name in targets if name not in whole]
        adapters = sum(self.rank * (outputs + inputs) for outputs, inputs in shapes)
        magnitudes = sum(outputs for outputs, _ in shapes) if self.has_magnitudes else 0
        return adapters + magnitudes + sum(model.modules[name] for name in whole), model.parameters


@dataclass(frozen=True)
class QLora(Lora):
    double_quant: bool

    quantizes_base = True


class Dora(Lora):
    has_magnitudes = True
