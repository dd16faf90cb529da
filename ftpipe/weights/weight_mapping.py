"""How a model's stored tensors become its parameters, and back, by transformers' own conversion rules."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass
class Group:
    """Stored tensors that are loaded together: one that is at most renamed, or several, such as a layer's experts."""

    model: Any
    first_parameter: str
    converter: Any = None
    # Each stored name, with the converter's pattern that it matched.
    sources: dict[str, str | None] = field(default_factory=dict)

    def as_loaded(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.first_parameter: read(next(iter(self.sources)))}
        converter = deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.first_parameter, name, pattern, read(name))
        tensors = converter.convert(self.first_parameter, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in tensors.items()}

    def as_stored(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return dict.fromkeys(self.sources, parameters[self.first_parameter])
        tensors: dict[str, Tensor] = revert_weight_conversion(self.model, parameters)
        return tensors


def groups_of(model: Any, stored_names: Iterable[str]) -> list[Group]:
    """Map stored names to parameters as `from_pretrained` does. An unused tensor gets a group of its own."""
    rules, known = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: dict[str, Group] = {}
    for stored in sorted(stored_names, key=dot_natural_key):
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            name, pattern = stored, None
        groups.setdefault(name, Group(model, name, by_pattern[pattern] if pattern else None)).sources[stored] = pattern
    # The way back undoes only the rules that applied.
    model._weight_conversions = [rule for rule in rules if rule.was_used()]
    return list(groups.values())
