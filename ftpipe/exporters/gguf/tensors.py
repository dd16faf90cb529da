"""The merged language model's tensors, named and laid out as llama.cpp expects them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ftpipe.exporters.gguf.architecture import Architecture, Unsupported
from ftpipe.exporters.weights.merged_tensors import MergedTensors
from ftpipe.models.layers import text_modules

EMBEDDING = "token_embd.weight"
_LAYERS_OF_THE_LARGEST_GEMMA = 62


@dataclass(frozen=True)
class Planned:
    shape: tuple[int, ...]
    # In fp32.
    make: Callable[[], Tensor]


def plan_tensors(merged: MergedTensors, architecture: Architecture) -> dict[str, Planned]:
    base, config = merged.base, architecture.config
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names, modules = gguf.get_tensor_name_map(family, config.num_hidden_layers), text_modules(base.model)
    planned = {}
    for group in base.groups:
        # A tied head goes by the embedding's name, which comes first. llama.cpp then uses that for both.
        parameter = base.aliases.get(group.first_parameter, [""])[0]
        if not parameter or parameter.rpartition(".")[0] not in modules:
            continue
        name = names.get_name(parameter.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))
        if name is None:
            raise Unsupported(f"llama.cpp has no place for its {parameter}")
        [stored] = group.sources
        planned[name] = Planned(tuple(merged.blanks[stored].shape), partial(_made, merged, stored, name, architecture))
    if config.rope_parameters.get("rope_type") == "llama3":
        planned["rope_freqs.weight"] = Planned((architecture.head_size // 2,), partial(_rope_divisors, architecture))
    return planned


def _made(merged: MergedTensors, stored: str, name: str, architecture: Architecture) -> Tensor:
    tensor, part = merged[stored].detach().float(), name.split(".")[-2]
    if architecture.name == "llama" and part in ("attn_q", "attn_k"):
        # transformers rotates each row of a head's first half with one of its second; llama.cpp rotates neighbours.
        return tensor.unflatten(0, (-1, 2, architecture.head_size // 2)).transpose(1, 2).reshape(tensor.shape)
    if architecture.name == "gemma3" and part.endswith("norm"):
        # Gemma stores a norm's weight less one.
        return (tensor + 1) * (_query_scale(architecture) if part == "attn_q_norm" else 1)
    return tensor


def _query_scale(architecture: Architecture) -> float:
    """Return the factor that corrects Gemma's attention scale, which llama.cpp infers from the model's size."""
    config = architecture.config
    is_largest = config.num_hidden_layers == _LAYERS_OF_THE_LARGEST_GEMMA
    assumed = config.hidden_size // config.num_attention_heads if is_largest else architecture.head_size
    return float((assumed / config.query_pre_attn_scalar) ** 0.5)


def _rope_divisors(architecture: Architecture) -> Tensor:
    size, config = architecture.head_size, architecture.config
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors: Tensor = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size) / scaled
    return divisors
