"""Finds a vision model's tower, and the projector that feeds the tower's output to the language model."""

import re
from dataclasses import dataclass, field
from typing import Any

from ftpipe.models.layers import is_linear, other_modules

_PROJECTOR = re.compile(r"(.*\.)?(\w*(connector|projector|merger)|embed_vision|\w*merger_list\.\d+)")
_TOWER = re.compile(r"(.*\.)?(vision_(tower|model|encoder)|visual)")


@dataclass(frozen=True)
class VisionSizes:
    """The parameter counts of the vision tower and the projector."""

    tower: int = 0
    projector: int = 0
    # Outputs and inputs of each of the tower's layers that gets an adapter.
    layers: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any) -> "VisionSizes":
        def size(modules: dict[str, Any]) -> int:
            return sum(each.numel() for module in modules.values() for each in module.parameters(recurse=False))

        shapes = {name: list(model.get_submodule(name).weight.shape) for name in _tower_layers(model)}
        return cls(size(_tower_modules(model)), size(_within(model, projectors(model))), shapes)

    def trained(self, vision: str) -> "VisionSizes":
        """Return the parameter counts of the vision parts that the `method.vision` setting leaves trainable."""
        return {"frozen": VisionSizes(), "projector": VisionSizes(projector=self.projector), "tower": self}[vision]


def projectors(model: Any) -> list[str]:
    """Return the projectors' module names: the main one first, then Qwen 3 VL's deepstack mergers."""
    return _outermost([name for name in other_modules(model) if _PROJECTOR.fullmatch(name) and "audio" not in name])


def lora_modules(model: Any, vision: str) -> tuple[list[str], list[str]]:
    """Return the vision layers that get LoRA adapters, and the projectors that are trained in full."""
    return _tower_layers(model) if vision == "tower" else [], [] if vision == "frozen" else projectors(model)


def trained_modules(model: Any, vision: str) -> dict[str, Any]:
    """Return the vision modules that full fine-tuning trains under this value of `method.vision`."""
    own = {} if vision == "frozen" else _within(model, projectors(model))
    return own | (_tower_modules(model) if vision == "tower" else {})


def _tower_layers(model: Any) -> list[str]:
    return [name for name, module in _tower_modules(model).items() if is_linear(module) and re.search(r"\.\d+\.", name)]


def _tower_modules(model: Any) -> dict[str, Any]:
    # Qwen's projector lies inside its tower.
    towers, apart = _outermost(list(filter(_TOWER.fullmatch, other_modules(model)))), _within(model, projectors(model))
    return {name: module for name, module in _within(model, towers).items() if name not in apart}


def _within(model: Any, roots: list[str]) -> dict[str, Any]:
    return {name: module for root in roots for name, module in model.get_submodule(root).named_modules(prefix=root)}


def _outermost(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(tuple(f"{each}." for each in names))]
