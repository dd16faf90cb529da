"""Counts a model's parameters and layers from its config alone."""

import inspect
import math
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from ftpipe.models.experts import Experts, weights_to_quantize
from ftpipe.models.files import ModelFiles
from ftpipe.models.layers import adaptable_layers, is_transposed, text_modules
from ftpipe.models.loading import empty_model, load_config, without_quantization
from ftpipe.models.quantization import four_bit_format, scaled_format
from ftpipe.models.vision_tower import VisionSizes

_VERSION = 4


@dataclass(frozen=True)
class ModelStats:
    config: dict[str, Any]
    parameters: int
    # The parameters outside a multimodal model's towers, and the parameters that QLoRA stores in 4 bits.
    of_text: int
    quantizable: int
    # Outputs and inputs of each layer that can be adapted.
    linear: dict[str, list[int]]
    # The parameters of each module that has its own. A tied head has the embedding's name among its `ties`.
    modules: dict[str, int]
    ties: dict[str, str]
    can_checkpoint: bool
    experts: Experts
    # transformers defines a load-balancing loss for its routers.
    has_router_loss: bool
    vision: VisionSizes

    @classmethod
    def of(cls, files: ModelFiles, trust_remote_code: bool) -> "ModelStats":
        def measure() -> dict[str, Any]:
            config = without_quantization(load_config(files.name, files.folder, trust_remote_code))
            return asdict(cls.of_model(empty_model(files.name, config, trust_remote_code), files.config))

        question = ["anatomy", _VERSION, files.config, metadata.version("transformers")]
        found = files.store.memoize(question, measure)
        return cls(**{**found, "experts": Experts(**found["experts"]), "vision": VisionSizes(**found["vision"])})

    @classmethod
    def of_model(cls, model: Any, config: dict[str, Any]) -> "ModelStats":
        model.tie_weights()
        text, owners = text_modules(model), dict[Any, str]()
        modules, ties = dict[str, int](), dict[str, str]()
        for name, module in text.items():
            for parameter in module.parameters(recurse=False):
                if owners.setdefault(parameter, name) == name:
                    modules[name] = modules.get(name, 0) + parameter.numel()
                else:
                    ties[name] = owners[parameter]
        shapes = {name: list(text[name].weight.shape) for name in adaptable_layers(model)}
        experts = Experts.of(model)
        return cls(
            config=config,
            parameters=sum(each.numel() for each in model.parameters()),
            of_text=sum(modules.values()),
            quantizable=sum(model.get_parameter(name).numel() for name in weights_to_quantize(model)),
            linear={name: shape[::-1] if is_transposed(text[name]) else shape for name, shape in shapes.items()},
            modules=modules,
            ties=ties,
            can_checkpoint=bool(model.supports_gradient_checkpointing),
            experts=experts,
            has_router_loss=bool(experts.active) and _defines_router_loss(model),
            vision=VisionSizes.of(model),
        )

    @property
    def is_quantized(self) -> bool:
        return four_bit_format(self.config) is not None

    @property
    def stacked_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.experts.stacks.values())

    @property
    def quantizable_outside_stacks(self) -> int:
        """Count the parameters that QLoRA quantizes, excluding MoE experts that are stored as 3-D tensors."""
        return max(self.quantizable - self.stacked_parameters, 0)

    @property
    def file_bytes(self) -> int:
        config = {**(self.config.get("text_config") or {}), **self.config}
        width = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16") else 4
        if scaled := scaled_format(self.config):
            # MXFP4 holds only the experts, with a byte of scale for 32 weights.
            small, bits = (self.quantizable, 8) if scaled == "FP8" else (self.stacked_parameters, 4.25)
            return int((self.parameters - small) * width + small * bits / 8)
        packed = self.quantizable_outside_stacks if self.is_quantized else 0
        return (self.parameters - packed) * width + packed * 9 // 16


def _defines_router_loss(model: Any) -> bool:
    """Return whether transformers implements a load-balancing loss for this model's routers."""
    has_weight = hasattr(model.config.get_text_config(), "router_aux_loss_coef")
    return has_weight or hasattr(inspect.getmodule(type(model)), "load_balancing_loss_func")
