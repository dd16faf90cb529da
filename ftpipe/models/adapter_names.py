"""Naming an adapter's tensors so that peft finds them again.

On loading, peft applies transformers' renamings for old checkpoints. A few also match the current names, so that
`shared_experts.up_proj` becomes `shared_experts..up_proj`, and peft then drops the tensor without an error.
"""

from collections.abc import Iterable
from typing import Any


def loadable_names(model: Any, names: Iterable[str]) -> dict[str, str | None]:
    """Return the name under which each tensor must be saved: its own, an older one, or None if no name survives."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

    def loaded_as(name: str) -> str:
        return str(rename_source_key(name, rules, [])[0])

    def loadable(name: str) -> str | None:
        # peft itself undoes a renaming that only takes a prefix away.
        if ".lora_" not in name or name.endswith(loaded_as(name)):
            return name
        undone = [rule.reverse_transform() for rule in reversed(rules)]
        older = (rename_source_key(name, each, [])[0] for each in [*([rule] for rule in undone), undone])
        return next((each for each in older if loaded_as(each) == name), None)

    return {name: loadable(name) for name in names}


def lost_layers(model: Any, layers: Iterable[str]) -> set[str]:
    """Return the layers whose adapters peft could not load under any name."""
    tensors = {f"base_model.model.{layer}.lora_A.weight": layer for layer in layers}
    return {tensors[name] for name, saved in loadable_names(model, tensors).items() if saved is None}
