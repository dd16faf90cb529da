"""What a checkpoint holds, as changes to the base model's parameters."""

import math
import re

import torch
from torch import Tensor

from ftpipe.exporters.inputs import ExportInputs
from ftpipe.models.experts import is_stored_transposed, stack_shapes, stacked_experts
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import read_json
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.dequantize import TensorFiles

_WHOLE, _ROWS = "whole", "token_adapter.trainable_tokens_delta"
_DOWN, _UP, _MAGNITUDES = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector.weight"
_FACTORS = [f"{factor}_{part}" for part in ("high", "low") for factor in "usv"]
_COMPLETE = [{_WHOLE}, {_ROWS}, {_DOWN, _UP}, {_DOWN, _UP, _MAGNITUDES}, {*_FACTORS}]
_PART_OF_A_WEIGHT = re.compile(rf"(.+)\.({'|'.join(map(re.escape, [_ROWS, _DOWN, _UP, _MAGNITUDES, *_FACTORS]))})")


class AdapterDeltas:
    def __init__(self, trained: ExportInputs, base: BaseWeights) -> None:
        self._file = TensorFiles([trained.weights_file])
        self._adapter = (trained.adapter_folder and read_json(trained.adapter_folder / "adapter_config.json")) or {}
        self._experts = stacked_experts(base.model)
        stacks = self._adapted_stacks()
        # For each changed parameter, the checkpoint's names for its parts.
        self.changes: dict[str, dict[str, str]] = {}
        for name in self._file.shapes:
            match = _PART_OF_A_WEIGHT.fullmatch(name)
            parameter = stacks.get(match[1], f"{match[1]}.weight") if match else name.replace(".modules_to_save.", ".")
            parameter = parameter.replace(".language_model.", ".", 1) if base.is_cut_to_text else parameter
            self.changes.setdefault(parameter, {})[match[2] if match else _WHOLE] = name
        for parameter, parts in self.changes.items():
            if {*parts} not in _COMPLETE:
                raise FtpipeError(f"{trained.weights_file} is incomplete: {parameter} has only {', '.join(parts)}.")

    def replaces(self, parameter: str) -> bool:
        """Return whether the result owes nothing to the base's weight."""
        return bool(self.changes.get(parameter, {}).keys() & {_WHOLE, *_FACTORS})

    def applied(self, parameter: str, base: Tensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
        """Return the trained weight, summed in fp32 and only then rounded. A transposed one is (inputs, outputs)."""
        names = self.changes[parameter]
        parts = {part: self._file.read(name).float() for part, name in names.items()}
        if _WHOLE in parts:
            return parts[_WHOLE].to(dtype)
        if self.replaces(parameter):
            high, low = ((parts[f"u_{part}"] * parts[f"s_{part}"]) @ parts[f"v_{part}"] for part in ("high", "low"))
            return high.add_(low).to(dtype)
        if _ROWS in parts:
            rows = self._adapter["trainable_token_indices"][names[_ROWS].removesuffix(f".{_ROWS}")]
            return base.to(dtype, copy=True).index_copy_(0, torch.tensor(rows), parts[_ROWS].to(dtype))
        weight = base.to(torch.float32, copy=True)
        if weight.dim() == 3:
            down = parts[_DOWN].unflatten(0, (len(weight), -1))
            up = parts[_UP].unflatten(1, (-1, len(weight))).permute(2, 0, 1)
            by_output = weight.mT if is_stored_transposed(self._experts[parameter.rpartition(".")[0]]) else weight
            by_output.baddbmm_(up, down, alpha=self._scale(parameter, down.shape[1]))
            return weight.to(dtype)
        scale = self._scale(parameter.removesuffix(".weight"), len(parts[_DOWN]))
        by_output = weight.T if is_transposed else weight
        by_output.addmm_(parts[_UP], parts[_DOWN], alpha=scale)
        if _MAGNITUDES in parts:
            by_output.mul_((parts[_MAGNITUDES] / by_output.norm(dim=1))[:, None])
        return weight.to(dtype)

    def _scale(self, name: str, rank: int) -> float:
        own = (self._adapter.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", name))
        alpha: float = next(matching, self._adapter["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._adapter.get("use_rslora") else rank)

    def _adapted_stacks(self) -> dict[str, str]:
        """Map peft's wrappers to their stacks. It wraps the experts once for each, so the last stack's is outermost."""
        endings = tuple(f".{each}" for each in self._adapter.get("target_parameters") or [])
        stacks: dict[str, str] = {}
        for name, module in self._experts.items():
            adapted = [f"{name}.{own}" for own in stack_shapes(module) if f".{name}.{own}".endswith(endings)]
            stacks |= {name + ".base_layer" * depth: stack for depth, stack in enumerate(reversed(adapted))}
        return stacks
