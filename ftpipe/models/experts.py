"""Finds the routed experts and the routers of a mixture-of-experts model, by its structure."""

import re
from dataclasses import dataclass, field
from typing import Any

from ftpipe.models.layers import is_linear, quantizable_layers, text_modules

# In the 4-bit format, this many weights share one scale.
QUANTIZATION_BLOCK = 64
_ROUTER_NAME = re.compile(r"(^|expert_|moe_)gate$|(^|_)router$")
_ROUTER_CLASS = re.compile(r"Router|Gating$")
_ACTIVE_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


@dataclass(frozen=True)
class Experts:
    """The names and shapes of a model's experts. A dense model has none."""

    # Each parameter that holds one matrix for every expert, as [experts, outputs, inputs] in peft's reading.
    stacks: dict[str, list[int]] = field(default_factory=dict)
    # The linear layers of routed experts that are modules of their own.
    layers: list[str] = field(default_factory=list)
    # The linear layers in routers. Those of a class of their own cannot be wrapped, since they return several tensors.
    routers: list[str] = field(default_factory=list)
    custom_routers: list[str] = field(default_factory=list)
    # How many experts each token goes through; 0 in a model without routers.
    active: int = 0

    @classmethod
    def of(cls, model: Any) -> "Experts":
        modules, stacks = text_modules(model), {}
        for name, module in stacked_experts(model).items():
            for own, (experts, first, second) in stack_shapes(module).items():
                outputs, inputs = (second, first) if is_stored_transposed(module) else (first, second)
                stacks[f"{name}.{own}"] = [experts, outputs, inputs]
        lists = [name for name, module in modules.items() if _is_list_of_experts(name, module)]
        blocks = {name.rpartition(".")[0] for name in [*stacked_experts(model), *lists]}
        routers = [
            name
            for name, module in modules.items()
            if _ROUTER_CLASS.search(type(module).__name__)
            or (name.rpartition(".")[0] in blocks and _ROUTER_NAME.search(name.rpartition(".")[2]))
        ]
        linear = [name for name, module in modules.items() if is_linear(module)]
        in_routers = _inside(linear, routers)
        return cls(
            stacks=stacks,
            layers=_inside(linear, lists),
            routers=in_routers,
            custom_routers=[name for name in in_routers if _ROUTER_CLASS.search(type(modules[name]).__name__)],
            active=active_experts(model.config.get_text_config().to_dict()) if blocks or routers else 0,
        )


def may_have_experts(config: dict[str, Any]) -> bool:
    """Return whether a config.json mentions experts, as a quick test for a mixture-of-experts model."""
    return any(
        may_have_experts(value) if isinstance(value, dict) else bool(value and re.search("expert|moe", str(key)))
        for key, value in config.items()
    )


def active_experts(config: dict[str, Any]) -> int:
    """Return how many experts each token is routed to, according to the language model's config."""
    parts = config, config.get("ffn_config") or {}
    found = next((part[key] for part in parts for key in _ACTIVE_KEYS if part.get(key)), 1)
    # Some give one number for each layer.
    return int(max(found) if isinstance(found, list) else found)


def stacked_experts(model: Any) -> dict[str, Any]:
    """Return the modules that hold all of a layer's experts in 3-D parameters, by name."""
    return {
        name: module
        for name, module in text_modules(model).items()
        if (hasattr(module, "has_gate") or "Expert" in type(module).__name__) and stack_shapes(module)
    }


def stack_shapes(module: Any) -> dict[str, tuple[int, ...]]:
    """Return the full shapes of a module's own 3-D parameters, even if they are stored in 4 bits or sharded."""
    shapes = {
        name: tuple(each.ds_shape if hasattr(each, "ds_shape") else getattr(each, "four_bit", each).shape)
        for name, each in module.named_parameters(recurse=False)
    }
    return {name: shape for name, shape in shapes.items() if len(shape) == 3}


def is_stored_transposed(module: Any) -> bool:
    """Return whether a module stores its expert weights as (experts, inputs, outputs)."""
    # peft reads the same flag, so this agrees with the layout of its adapters.
    return bool(getattr(module, "is_transposed", False))


def weights_to_quantize(model: Any, *, legacy_experts: bool = False) -> set[str]:
    """List the parameters that QLoRA stores in 4 bits. Routers are left out, since rounding would reroute tokens."""
    layers = quantizable_layers(model)
    if legacy_experts:
        return {f"{name}.weight" for name in layers}
    experts = Experts.of(model)
    stacks = {name for name, (_, rows, columns) in experts.stacks.items() if rows * columns % QUANTIZATION_BLOCK == 0}
    return stacks | {f"{name}.weight" for name in layers.difference(experts.routers)}


def _is_list_of_experts(name: str, module: Any) -> bool:
    own = name.rpartition(".")[2]
    return type(module).__name__ in ("ModuleList", "ModuleDict") and "expert" in own and "shared" not in own


def _inside(names: list[str], parents: list[str]) -> list[str]:
    prefixes = tuple(f"{parent}." for parent in parents)
    return [name for name in names if f"{name}.".startswith(prefixes)]
