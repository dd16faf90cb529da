"""A base model's stored tensors. Each is read from disk only when it is needed, so QLoRA never holds them all."""

import re
from typing import TypeVar

import mlx.core as mx

from ftpipe.backends.job import Job
from ftpipe.backends.mlx.architectures import Architecture
from ftpipe.backends.mlx.arrays import DTYPES, Arrays, load_arrays
from ftpipe.backends.mlx.layers import Linear
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.files import read_json

Layer = TypeVar("Layer", bound=Linear)
_NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.rotary_emb\.inv_freq$")


class StoredWeights:
    """By the names of a text-only model."""

    def __init__(self, job: Job, architecture: Architecture, dtype: mx.Dtype) -> None:
        self._architecture, self._dtype, self._arithmetic = architecture, dtype, DTYPES[job.device.precision]
        self._left: Arrays = {}
        folder = job.model_folder
        index = None if (folder / "model.safetensors").is_file() else read_json(folder / "model.safetensors.index.json")
        for file in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
            try:
                tensors = load_arrays(folder / file)
            except (RuntimeError, ValueError) as error:
                raise self._unusable(f"cannot be loaded: {first_line(error)}") from error
            self._left |= {_text_name(name): each for name, each in tensors.items() if not _NOT_FOR_TEXT.match(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, shape: tuple[int, ...]) -> mx.array:
        tensor = self._pop(name)
        if tensor.shape != shape:
            raise self._unusable(f"stores {name} as {tensor.shape}, but its config.json implies {shape}.")
        return tensor.astype(self._dtype)

    def take_layer(self, kind: type[Layer], name: str, shape: tuple[int, ...], has_bias: bool) -> Layer:
        bias = self.take(f"{name}.bias", shape[:1]) if has_bias else None
        if f"{name}.scales" not in self._left:
            return kind(self.take(f"{name}.weight", shape), bias, self._arithmetic)
        if f"{name}.biases" not in self._left:
            mode = (self._architecture.quantization or {}).get("mode", "unknown")
            self._architecture.refuse(f"{mode} quantization", "Name an unquantized model, or an affine 4-bit one.")
        layer = kind(mx.zeros(shape), bias, self._arithmetic)
        layer.hold_quantized(*(self._pop(f"{name}.{part}") for part in ("weight", "scales", "biases")))
        return layer

    def check_all_taken(self) -> None:
        if self._left:
            self._architecture.refuse(f"the weight {min(self._left)}")

    def _pop(self, name: str) -> mx.array:
        if name not in self._left:
            raise self._unusable(f"lacks the weight {name}, which a causal language model needs.")
        return self._left.pop(name)

    def _unusable(self, problem: str) -> InputError:
        return InputError(f"model.name={self._architecture.model_name} {problem} Check its files.")


def _text_name(name: str) -> str:
    """Return a weight's name within the language model. Multimodal checkpoints come in two layouts."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
