"""The base model's stored tensors, matched with the parameters of the model that was trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftpipe.models.files import ModelFiles
from ftpipe.models.layers import is_multimodal, is_transposed, token_tables
from ftpipe.models.loading import empty_model, load_config
from ftpipe.models.quantized import QUANTIZATION_KEYS, four_bit_format
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.weights.dequantize import StoredTensors
from ftpipe.weights.weight_mapping import Group, groups_of

_TEXT = "language_model."


class BaseWeights:
    def __init__(
        self,
        name: str,
        folder: Path,
        stored_config: dict[str, Any],
        trust_remote_code: bool,
        token_ids: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        self._stored = StoredTensors(folder, stored_config)
        config = load_config(name, folder, trust_remote_code)
        # MLX's converters drop a multimodal model's towers, or store them in a layout of their own.
        self.is_cut_to_text = four_bit_format(stored_config) == "mlx" and is_multimodal(config)
        self._stored_as = {name: name for name in self._stored.shapes}
        if self.is_cut_to_text:
            config = config.get_text_config()
            self._stored_as = {name.removeprefix(_TEXT): name for name in self._stored_as if name.startswith(_TEXT)}
        # Without weights, unquantized, and with room for the tokens that training added.
        self.model = _empty_model(name, config, trust_remote_code, token_ids, dtype)
        self.tensors: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        # Noted now, since peft later wraps these layers in others.
        self._transposed = {f"{name}.weight" for name, layer in self.model.named_modules() if is_transposed(layer)}
        self.groups = groups_of(self.model, self._stored_as)
        self._homes = {name: group for group in self.groups for name in self.blanks(group)}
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

    def read(self, group: Group) -> dict[str, Tensor]:
        return self._oriented(group, group.as_loaded(lambda name: self._stored.read(self._stored_as[name])))

    def is_stored(self, name: str) -> bool:
        return name in self._homes

    def stored_alias(self, name: str) -> str | None:
        """Return the first of a tensor's names under which the files hold it."""
        return next((alias for alias in self.aliases.get(name, []) if alias in self._homes), None)

    def tensor(self, name: str) -> Tensor:
        return self.read(self._homes[name])[name]

    def blanks(self, group: Group) -> dict[str, Tensor]:
        """Return what `read` would, but as shapes without data."""
        blanks = {
            name: torch.empty(self._stored.shapes[self._stored_as[name]], device="meta") for name in group.sources
        }
        return self._oriented(group, group.as_loaded(blanks.__getitem__))

    def is_transposed(self, name: str) -> bool:
        return name in self._transposed

    def _oriented(self, group: Group, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Transpose dequantized weights back where needed, since quantizing stores all as (outputs, inputs)."""
        if not any(self._stored_as[name] in self._stored.packed for name in group.sources):
            return tensors
        return {name: tensor.T if self.is_transposed(name) else tensor for name, tensor in tensors.items()}

    def _find_aliases(self) -> None:
        """Find the tied weights. transformers unties those that are stored apart and differ."""
        by_tensor: dict[int, list[str]] = {}
        for name, tensor in self.tensors.items():
            by_tensor.setdefault(id(tensor), []).append(name)
        for names in by_tensor.values():
            stored = [name for name in names if name in self._homes]
            copies = [self.tensor(name) for name in stored] if len(stored) > 1 else []
            is_tied = all(torch.equal(copies[0], copy) for copy in copies[1:])
            self.was_untied |= not is_tied
            self.aliases |= {name: names if is_tied else [name] for name in names}

    def _first_misfit(self) -> str | None:
        """Return a parameter that the files lack, or hold in another shape. Only the vocabulary may have grown."""
        tables = token_tables(self.model)
        growing = {each for table in tables for each in table.parameters()}
        for name, parameter in self.model.named_parameters():
            home = self.stored_alias(name)
            first = int(parameter in growing)
            if home is None or self.blanks(self._homes[home])[home].shape[first:] != parameter.shape[first:]:
                return str(name)
        return None


def _empty_model(name: str, config: Any, trust_remote_code: bool, token_ids: Sequence[int], dtype: torch.dtype) -> Any:
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    model = empty_model(name, config, trust_remote_code, dtype=dtype)
    if (needed := max(token_ids, default=0) + 1) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(needed, mean_resizing=False)
    return model
