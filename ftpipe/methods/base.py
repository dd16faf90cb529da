"""The base class of fine-tuning methods, and the two simplest: full fine-tuning and a frozen model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ftpipe.models.parameter_counts import ModelStats


@dataclass(frozen=True)
class Method(ABC):
    """A fine-tuning method. Each subclass is a frozen dataclass whose fields are its `method.*` settings."""

    # For each framework that it runs on, the `module:Class` that makes a loaded model trainable.
    implementations: ClassVar[Mapping[str, str]]
    # It freezes the base and trains a PEFT adapter.
    has_adapter: ClassVar[bool] = False
    # It quantizes the base to 4 bits while loading it.
    quantizes_base: ClassVar[bool] = False
    # Its adapter has DoRA's magnitude vectors.
    has_magnitudes: ClassVar[bool] = False
    checkpoints_frozen_weights: ClassVar[bool] = False
    # The kind of cache entry for what it computes from the base's weights, such as OSFT's SVDs. Empty for none.
    cached_kind: ClassVar[str] = ""
    works_with_deepspeed: ClassVar[bool] = True

    @property
    def effective_alpha(self) -> float | None:
        """Return the adapter's scale times its rank, or None without an adapter."""
        return None

    @property
    def trains_whole_layers(self) -> bool:
        """Return whether some layers train in full beside an adapter."""
        return False

    @abstractmethod
    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        """Return how many parameters train, and how many stay frozen."""

    def cached_bytes(self, model: ModelStats) -> int:
        return 0


@dataclass(frozen=True)
class Frozen(Method):
    """No fine-tuning, for a teacher or a model used only for inference. Users cannot select it with `method=`."""

    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.base:TorchFrozen",
        "mlx": "ftpipe.backends.mlx.methods:MlxFrozen",
    }

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        return 0, model.parameters


@dataclass(frozen=True)
class Full(Method):
    """Full fine-tuning: every weight of the language model trains."""

    vision: str = "frozen"

    implementations: ClassVar = {
        "torch": "ftpipe.backends.torch.methods.base:TorchMethod",
        "mlx": "ftpipe.backends.mlx.methods:MlxFull",
    }

    def count_parameters(self, model: ModelStats) -> tuple[int, int]:
        vision = model.vision.trained(self.vision)
        trained = model.of_text + vision.projector + vision.tower
        return trained, model.parameters - trained
