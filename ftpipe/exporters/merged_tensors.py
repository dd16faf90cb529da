"""Merges a checkpoint into its base model one tensor at a time, and makes the result's shards and config."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftpipe.exporters.format import ExportInputs
from ftpipe.models.experts import is_stored_transposed, stack_shapes, stacked_experts
from ftpipe.models.layers import stays_in_fp32
from ftpipe.models.quantization import unquantized
from ftpipe.models.safetensors_writer import write_tensors
from ftpipe.pipeline.atomic_files import read_json, write_json
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.progress import Reporter
from ftpipe.weights.base_weights import BaseWeights, TensorGroup
from ftpipe.weights.dequantize import TensorFiles
from ftpipe.weights.streamed_model import DTYPES, AsTrained

_WHOLE, _ROWS = "whole", "token_adapter.trainable_tokens_delta"
_DOWN, _UP, _MAGNITUDES = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector.weight"
_FACTORS = [f"{factor}_{part}" for part in ("high", "low") for factor in "usv"]
_COMPLETE = [{_WHOLE}, {_ROWS}, {_DOWN, _UP}, {_DOWN, _UP, _MAGNITUDES}, {*_FACTORS}]
_PART_OF_A_WEIGHT = re.compile(rf"(.+)\.({'|'.join(map(re.escape, [_ROWS, _DOWN, _UP, _MAGNITUDES, *_FACTORS]))})")


class CheckpointDeltas:
    """A checkpoint's changes to each base parameter: LoRA matrices, embedding rows or full replacements."""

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
        """Return whether the checkpoint holds the whole parameter, so that the base's need not be read."""
        return bool(self.changes.get(parameter, {}).keys() & {_WHOLE, *_FACTORS})

    def applied(self, parameter: str, base: Tensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
        """Return `base` with the checkpoint's changes applied, computed in fp32 and then rounded to `dtype`.

        `is_transposed` means that `base` is stored as (inputs, outputs).
        """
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
        """Map each peft wrapper's module name to the stacked MoE expert weight that it adapts."""
        endings = tuple(f".{each}" for each in self._adapter.get("target_parameters") or [])
        stacks: dict[str, str] = {}
        for name, module in self._experts.items():
            adapted = [f"{name}.{own}" for own in stack_shapes(module) if f".{name}.{own}".endswith(endings)]
            # peft nests the wrappers, with the last one outermost.
            stacks |= {name + ".base_layer" * depth: stack for depth, stack in enumerate(reversed(adapted))}
        return stacks


class MergedTensors:
    """The merged model's tensors, computed on access and named as in the base's files.

    Reading in order reads each of the base's tensors once.
    A QLoRA adapter is merged into the dequantized weights that it was trained on, not the original ones.
    """

    def __init__(self, trained: ExportInputs, reporter: Reporter, precision: str | None = None) -> None:
        self.dtype = DTYPES[precision or trained.precision]
        chat_tokens = trained.prompt_format.chat_token_ids
        self.base = BaseWeights.of(trained.base, trained.trust_remote_code, chat_tokens, self.dtype, reporter)
        self._learned = CheckpointDeltas(trained, self.base)
        self._as_trained = AsTrained(self.base, trained.quantization)
        # Each tensor's shape and dtype, on the meta device.
        self.blanks: dict[str, Tensor] = {}
        self._groups: dict[str, TensorGroup] = {}
        self._made: dict[str, Tensor] = {}
        self._untied = self._shared_but_adapted()
        # transformers has one switch for all ties, so untying one pair of weights unties all.
        self.is_untied = self.base.was_untied or bool(self._untied)
        # The tied weights that the base's files lack and the export must hold, each with its stored twin's name.
        self._copies: dict[str, str] = {}
        for name in self.base.aliases if self._untied else ():
            if (stored := self.base.stored_alias(name)) and not self.base.is_stored(name):
                self._copies[name], self.blanks[name] = stored, self._blank(name, self.base.tensors[name])
        unmatched = set(self._learned.changes).difference(self._copies)
        for group in self.base.groups:
            blanks = {name: self._blank(name, stored) for name, stored in self.base.blanks(group).items()}
            unmatched -= {self._changed_as(name) for name in blanks if name in self.base.tensors}
            blanks = group.as_stored(blanks)
            self.blanks |= blanks
            self._groups |= dict.fromkeys(blanks, group)
        if unmatched:
            raise FtpipeError(
                f"{trained.weights_file} changes {min(unmatched)}, which {trained.base.name} does not have."
            )

    def __getitem__(self, name: str) -> Tensor:
        if name in self._copies:
            return self._merged(name, self.base.tensor(self._copies[name]))
        if name not in self._made:
            self._made.clear()
            group = self._groups[name]
            tensors = self.base.blanks(group)
            if not all(self._learned.replaces(self._changed_as(each)) for each in tensors):
                tensors = self.base.read(group)
            self._made = group.as_stored({each: self._merged(each, tensors.pop(each)) for each in list(tensors)})
        return self._made.pop(name)

    def _merged(self, name: str, tensor: Tensor) -> Tensor:
        blank, is_transposed = self._blank(name, tensor), self.base.is_transposed(name)
        tensor = self._as_trained(name, tensor)
        if (changed := self._changed_as(name)) in self._learned.changes:
            tensor = self._learned.applied(changed, tensor, is_transposed, blank.dtype)
        if tensor.shape != blank.shape:
            raise FtpipeError(f"The trained {name} has the shape {[*tensor.shape]}, and the model's {[*blank.shape]}.")
        tensor = tensor.to(blank.dtype)
        if blank.dtype == torch.float16 and tensor.isinf().any():
            raise FtpipeError(
                f"The merged {name} is too large for fp16. Use export.precision=bf16 or fp32; "
                "for GGUF, set device.precision to one of those."
            )
        return tensor

    def _blank(self, name: str, stored: Tensor) -> Tensor:
        """Return a meta tensor with the shape and dtype that this weight will have after merging."""
        # Tensors that the model does not use, such as a draft head, keep their stored shape.
        like = self.base.tensors.get(name)
        dtype = self.dtype if like is None else like.dtype
        if dtype.is_floating_point and stays_in_fp32(self.base.model, name, self.dtype):
            dtype = torch.float32
        return torch.empty((stored if like is None else like).shape, dtype=dtype, device="meta")

    def _shared_but_adapted(self) -> set[str]:
        """Return the names of weights that layers share (as in Zamba) but that have per-layer LoRA adapters."""
        table, changes = self.base.model.get_input_embeddings().weight, self._learned.changes
        shared = [name for name in changes if len(self.base.aliases.get(name, [])) > 1]
        adapted = [name for name in shared if self.base.tensors[name] is not table and not self._learned.replaces(name)]
        return {alias for name in adapted for alias in self.base.aliases[name]}

    def _changed_as(self, name: str) -> str:
        """Return the name under which the checkpoint stores this weight, which may be a tied weight's name."""
        if name in self._untied:
            return name
        return next((alias for alias in self.base.aliases.get(name, []) if alias in self._learned.changes), name)


def merged_config(trained: ExportInputs, tensors: MergedTensors) -> dict[str, Any]:
    """Return the merged model's config.json, changed as little as possible from the base's for compatibility."""
    model, dtype = tensors.base.model, str(tensors.dtype).removeprefix("torch.")
    stored = model.config.to_diff_dict() if tensors.base.is_cut_to_text else trained.base.config
    config: dict[str, Any] = unquantized(stored, dtype) | {"dtype": dtype, "architectures": [type(model).__name__]}
    text = config.get("text_config") or config
    # Some embeddings have rows beyond the vocabulary, for tokens that are never predicted.
    text["vocab_size"] = min(len(each.weight) for each in (model.get_input_embeddings(), model.get_output_embeddings()))
    if "vocab_size_per_layer_input" in text:
        # Gemma 4's embeddings for each block grow with the vocabulary.
        text["vocab_size_per_layer_input"] = model.config.get_text_config().vocab_size_per_layer_input
    if text is not config:
        # transformers 4 goes by the language model's value, and 5 by the whole model's.
        text["tie_word_embeddings"] = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for part in (config, text):
        part["eos_token_id"] = trained.generation_config()["eos_token_id"]
        if "vocab_size" in part:
            part["vocab_size"] = text["vocab_size"]
        if tensors.is_untied:
            part["tie_word_embeddings"] = False
    return config


def write_shards(tensors: MergedTensors, folder: Path, shard_bytes: int = 5 * 10**9) -> None:
    """Write the tensors as safetensors files of at most `shard_bytes`, with an index if there are several."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, blank in tensors.blanks.items():
        if not shards or blank.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = blank
        room -= blank.nbytes
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors(folder / file, shard, tensors.__getitem__)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        size = sum(blank.nbytes for blank in tensors.blanks.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})
