"""The settings that a backend needs to load a model, as plain values that can be sent to every rank."""

from dataclasses import dataclass, field
from pathlib import Path

from ftpipe.backends.settings import EngineSettings
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import FROZEN, MethodSettings
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.objectives.sft import Sft
from ftpipe.training.objective import Objective
from ftpipe.training.objective_needs import ReferenceWeights
from ftpipe.training.prefix_tree import Ids
from ftpipe.training.settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings that determine memory use, which `ftpipe plan` estimates without loading the model."""

    device: Device
    settings: DeviceSettings
    # The longest sequence, in tokens.
    longest: int
    engine: EngineSettings = field(default_factory=EngineSettings)
    method: MethodSettings = FROZEN
    # None for inference, which has no optimizer and restores only a checkpoint's weights.
    training: TrainSettings | None = None
    # The loss that the self-check computes.
    objective: Objective = field(default_factory=Sft)

    @property
    def trains(self) -> bool:
        return self.training is not None

    @property
    def train(self) -> TrainSettings:
        assert self.training
        return self.training

    @property
    def compute_width(self) -> int:
        """Return the size of the compute dtype in bytes."""
        return 4 if self.device.precision == "fp32" else 2

    @property
    def has_static_shapes(self) -> bool:
        return self.settings.static_shapes or self.device.type.needs_static_shapes


def may_offload_activations(settings: DeviceSettings, device: Device) -> bool:
    """Return whether activations that do not fit on the device may be offloaded to CPU memory."""
    return settings.offload_activations == "auto" and "device.offload_activations" in device.type.settings


@dataclass(frozen=True, kw_only=True)
class Job(Setup):
    """Everything that a backend needs to load a model, for training or for inference."""

    model_name: str
    model_folder: Path
    trust_remote_code: bool
    tokenizer_folder: Path
    stop_token_ids: list[int]
    chat_token_ids: list[int]
    # The template is not the model's own, so the model has not seen its tokens in these roles.
    template_is_foreign: bool
    # Some real tokens for the self-check's probe.
    sample_tokens: Ids
    seed: int = 0
    # The base's digest, if it is to stay in memory for a sweep's next trial.
    kept_as: str | None = None
    # A folder for the method's precomputed data, such as OSFT's SVD. The first rank fills it if it is empty.
    method_cache: Path | None = None
    # Ranks hold a teacher beside the model that they train.
    is_teacher: bool = False
    # Whether the rows to train or score have images. Prompts to answer can have images in either case.
    has_images: bool = False
    processor: ProcessorFiles | None = None
    # A folder for the frozen vision tower's outputs.
    features: Path | None = None

    @property
    def keeps_starting_weights(self) -> bool:
        return self.trains and ReferenceWeights() in self.objective.needs
