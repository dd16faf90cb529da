"""Computes fp32 reference logits on the CPU, holding only one layer's weights in memory at a time."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from ftpipe.data.images import pixel_inputs
from ftpipe.data.probe_rows import ProbeRow
from ftpipe.models.experts import QUANTIZATION_BLOCK, weights_to_quantize
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.models.layers import fixed_rope_length, logits_at, takes
from ftpipe.models.quantization import Quantization
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.dequantize import through_affine, through_nf4

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These rescale every block's weights in place before the first block runs, so they are held whole.
_HELD_WHOLE = ("rwkv",)


class AsTrained:
    """Transforms a base weight as training did: 4-bit rounding for QLoRA, and extra rows for new tokens."""

    def __init__(self, base: BaseWeights, quantization: Quantization | None) -> None:
        self._base, self._quantization = base, quantization
        self._quantized: set[str] = set()
        if quantization:
            self._quantized = weights_to_quantize(base.model, legacy_experts=quantization.legacy_experts)

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if self._quantization and name in self._quantized:
            tensor = self._through_4_bits(name, tensor.to(DTYPES[self._quantization.precision]), self._quantization)
        like = self._base.tensors.get(name, tensor)
        return tensor if tensor.shape == like.shape else _grown(tensor, len(like))

    def _through_4_bits(self, name: str, tensor: Tensor, quantization: Quantization) -> Tensor:
        if tensor.dim() == 3:
            blocks = tensor.reshape(len(tensor), -1, QUANTIZATION_BLOCK)
            return torch.stack([through_nf4(each, quantization.double_quant) for each in blocks]).view(tensor.shape)
        is_transposed = self._base.is_transposed(name)
        weight = tensor.T if is_transposed else tensor
        if quantization.format == "bitsandbytes":
            weight = through_nf4(weight, quantization.double_quant)
        else:
            weight = through_affine(weight)
        return weight.T if is_transposed else weight


def _grown(table: Tensor, rows: int) -> Tensor:
    """Pad an embedding or LM head to `rows` rows with its mean row. A bias is padded with zeros."""
    new = table.mean(0, dtype=torch.float32).to(table.dtype) if table.dim() > 1 else table.new_zeros(())
    return torch.cat([table, new.expand(rows - len(table), *new.shape)])


class StreamedModel:
    """Runs a model with little memory, by reading each layer's weights from disk only when they are needed."""

    def __init__(self, base: BaseWeights, change: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor) -> None:
        self._base, self._change, self.model = base, change, base.model
        if getattr(self.model.config.get_text_config(), "attn_logit_softcapping", None):
            # SDPA has no soft cap.
            self.model.set_attn_implementation("eager")
        self._compute_buffers()
        self._names: dict[Tensor, str] = {}
        made: dict[str, nn.Parameter] = {}
        for name, blank in list(self.model.named_parameters(remove_duplicate=False)):
            stored = base.stored_alias(name) or name
            self._set(name, made.setdefault(stored, nn.Parameter(_hollow(blank), requires_grad=False)))
            self._names[made[stored]] = stored
        parts = [] if self.model.config.model_type in _HELD_WHOLE else _large_parts(self.model)
        # The blocks, the embeddings and the head. Each is read only when it is needed.
        self.parts: list[nn.Module] = [self.model.get_submodule(name) for name in parts]
        # Listed now, since peft later adds parameters of its own.
        self._parameters = {part: list(part.parameters()) for part in self.parts}
        self._part_names, self._filled = parts, set[Tensor]()
        streamed = {each for parameters in self._parameters.values() for each in parameters}
        self._fill([each for each in self._names if each not in streamed])

    def read(self, part: nn.Module) -> None:
        """Load the weights of a block, an embedding or the head now, and keep them."""
        self._fill(self._parameters.get(part, []))

    def read_when_run(self, part: nn.Module, *, keep: bool = False, wrapper: nn.Module | None = None) -> None:
        """Add hooks that load a module's weights before its forward pass and, unless `keep`, free them after."""
        module, parameters = part if wrapper is None else wrapper, self._parameters[part]
        module.register_forward_pre_hook(partial(self._fill, parameters))
        if not keep:
            module.register_forward_hook(partial(self._empty, parameters))

    @torch.no_grad()
    def logits(self, probe: Sequence[ProbeRow], processor: ProcessorFiles | None = None) -> np.ndarray:
        # Hooked only now, since peft wraps some of these modules and then uses their weights without calling them.
        for name, part in zip(self._part_names, self.parts, strict=True):
            self.read_when_run(part, wrapper=self.model.get_submodule(name))
        if fixed_rope_length(self.model.config) is not None:
            return np.concatenate([self._batch_logits([row], processor) for row in probe])
        # One batch, so that each weight is read once.
        return self._batch_logits(probe, processor)

    def _batch_logits(self, probe: Sequence[ProbeRow], processor: ProcessorFiles | None) -> np.ndarray:
        # No token sees the padding that follows it.
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row.ids) for row in probe], batch_first=True)
        inputs: dict[str, Any] = {"input_ids": ids}
        if any(row.first_position for row in probe) and takes(self.model, "position_ids"):
            positions = torch.tensor([[row.first_position] for row in probe]) + torch.arange(ids.shape[1])
            # Padding must not run past the end of a table of positions.
            inputs["position_ids"] = positions.clamp(max=max(row.first_position + len(row.ids) for row in probe) - 1)
        images = pixel_inputs(processor, self.model.forward, ids.numpy(), probe)
        inputs |= {name: torch.as_tensor(each) for name, each in images.items()}
        places = sorted({place for row in probe for place in row.positions})
        logits = logits_at(self.model.eval(), inputs, torch.tensor(places))
        wanted = [[places.index(place) for place in row.positions] for row in probe]
        return torch.cat([each[own] for each, own in zip(logits, wanted, strict=True)]).float().numpy()

    def _fill(self, parameters: Sequence[Tensor], *_: Any) -> None:
        for parameter in parameters:
            if parameter not in self._filled:
                name = self._names[parameter]
                parameter.data = self._change(name, self._base.tensor(name)).float()
                self._filled.add(parameter)

    def _empty(self, parameters: Sequence[Tensor], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = _hollow(parameter)
            self._filled.discard(parameter)

    def _compute_buffers(self) -> None:
        """Compute the buffers that no file holds, such as the rotary frequencies."""
        with init_empty_weights(include_buffers=False):
            computed = type(self.model)._from_config(deepcopy(self.model.config), dtype=torch.float32)
        for name, buffer in computed.named_buffers(remove_duplicate=False):
            stored = self._base.stored_alias(name)
            self._set(name, self._base.tensor(stored).to(buffer.dtype) if stored else buffer)

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, own = name.rpartition(".")
        setattr(self.model.get_submodule(owner), own, tensor)


def _large_parts(model: Any) -> list[str]:
    """Return the names of the model's blocks, embeddings and head."""
    parts: list[str] = []
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        is_block = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList)
        is_large = is_block or isinstance(module, nn.Embedding) or module is head
        if is_large and not isinstance(module, nn.ModuleList) and not (parts and name.startswith(f"{parts[-1]}.")):
            parts.append(name)
    return parts


def _hollow(like: Tensor) -> Tensor:
    """Return a placeholder tensor that takes no memory but, unlike a meta tensor, reports the CPU as its device."""
    # Some model code reads a weight's device to find out where the model is.
    return torch.ones((), dtype=torch.float32).expand(like.shape)
