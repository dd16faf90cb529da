"""Matches the tensors in a base model's files with its parameters, by transformers' own conversion rules."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ftpipe.models.files import ModelFiles
from ftpipe.models.layers import is_multimodal, is_transposed, token_tables
from ftpipe.models.loading import empty_model, load_config, without_quantization
from ftpipe.models.quantization import four_bit_format
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter
from ftpipe.weights.dequantize import StoredTensors

_TEXT = "language_model."


@dataclass
class TensorGroup:
    """The stored tensors that make one parameter: a single one, or several, such as a layer's experts."""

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


def groups_of(model: Any, stored_names: Iterable[str]) -> list[TensorGroup]:
    """Group the tensor names in the weight files by the model parameter that `from_pretrained` loads them into."""
    rules, known = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: dict[str, TensorGroup] = {}
    for stored in sorted(stored_names, key=dot_natural_key):
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            name, pattern = stored, None
        group = groups.setdefault(name, TensorGroup(model, name, by_pattern[pattern] if pattern else None))
        group.sources[stored] = pattern
    # `as_stored` must undo only the rules that were applied.
    model._weight_conversions = [rule for rule in rules if rule.was_used()]
    return list(groups.values())


class BaseWeights:
    """A model on the meta device, whose parameters can be read one at a time from the base's files."""

    def __init__(
        self,
        name: str,
        folder: Path,
        stored_config: dict[str, Any],
        trust_remote_code: bool,
        token_ids: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        self.stored = StoredTensors(folder, stored_config)
        config = load_config(name, folder, trust_remote_code)
        # MLX's converters drop a multimodal model's towers, or store them in a layout of their own.
        self.is_cut_to_text = four_bit_format(stored_config) == "mlx" and is_multimodal(config)
        self._stored_as = {name: name for name in self.stored.shapes}
        if self.is_cut_to_text:
            config = config.get_text_config()
            self._stored_as = {name.removeprefix(_TEXT): name for name in self._stored_as if name.startswith(_TEXT)}
        self.model = empty_model(name, without_quantization(config), trust_remote_code, dtype=dtype)
        # Make room for the tokens that training added.
        if (needed := max(token_ids, default=0) + 1) > len(self.model.get_input_embeddings().weight):
            self.model.resize_token_embeddings(needed, mean_resizing=False)
        self.tensors: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        # Noted now, since peft later wraps these layers in others.
        self._transposed = {f"{name}.weight" for name, layer in self.model.named_modules() if is_transposed(layer)}
        self.groups = groups_of(self.model, self._stored_as)
        self._group_of = {name: group for group in self.groups for name in self.blanks(group)}
        # For each tensor, all the names that it has.
        self.aliases: dict[str, list[str]] = {}
        self.was_untied = False
        self._find_aliases()
        if misfit := self._first_misfit():
            raise InputError(
                f"model.name={name} cannot be merged: its files do not hold {misfit} as transformers needs it. "
                "Use export.formats=[adapter], or train on the model that it was converted from."
            )

    @classmethod
    def of(
        cls, files: ModelFiles, trust_remote_code: bool, token_ids: list[int], dtype: torch.dtype, reporter: Reporter
    ) -> "BaseWeights":
        return cls(files.name, files.with_weights(reporter), files.config, trust_remote_code, token_ids, dtype)

    def read(self, group: TensorGroup) -> dict[str, Tensor]:
        return self._oriented(group, group.as_loaded(lambda name: self.stored.read(self._stored_as[name])))

    def is_stored(self, name: str) -> bool:
        return name in self._group_of

    def stored_alias(self, name: str) -> str | None:
        """Return the name under which the files store this weight, which may be the name of a tied weight."""
        return next((alias for alias in self.aliases.get(name, []) if alias in self._group_of), None)

    def tensor(self, name: str) -> Tensor:
        return self.read(self._group_of[name])[name]

    def blanks(self, group: TensorGroup) -> dict[str, Tensor]:
        """Return meta tensors for the parameters that these stored tensors load into, without reading any data."""
        blanks = {name: torch.empty(self.stored.shapes[self._stored_as[name]], device="meta") for name in group.sources}
        return self._oriented(group, group.as_loaded(blanks.__getitem__))

    def is_transposed(self, name: str) -> bool:
        return name in self._transposed

    def _oriented(self, group: TensorGroup, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Restore a dequantized weight's layout, since quantized weights are always stored as (outputs, inputs)."""
        if not any(self._stored_as[name] in self.stored.packed for name in group.sources):
            return tensors
        return {name: tensor.T if self.is_transposed(name) else tensor for name, tensor in tensors.items()}

    def _find_aliases(self) -> None:
        """Find the tied weights. As in transformers, weights stored separately with different values are untied."""
        by_tensor: dict[int, list[str]] = {}
        for name, tensor in self.tensors.items():
            by_tensor.setdefault(id(tensor), []).append(name)
        for names in by_tensor.values():
            stored = [name for name in names if name in self._group_of]
            copies = [self.tensor(name) for name in stored] if len(stored) > 1 else []
            is_tied = all(torch.equal(copies[0], copy) for copy in copies[1:])
            self.was_untied |= not is_tied
            self.aliases |= {name: names if is_tied else [name] for name in names}

    def _first_misfit(self) -> str | None:
        """Return the name of the first parameter that is missing from the weight files or has the wrong shape."""
        # The embeddings' row count is not compared, since the vocabulary may have grown.
        tables = token_tables(self.model)
        growing = {each for table in tables for each in table.parameters()}
        for name, parameter in self.model.named_parameters():
            stored = self.stored_alias(name)
            first = 1 if parameter in growing else 0
            if stored is None or self.blanks(self._group_of[stored])[stored].shape[first:] != parameter.shape[first:]:
                return str(name)
        return None
