"""Llama and Mistral, which are one family to llama.cpp."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ftpipe.exporters.gguf.families.common import head_size_of, rope_values, sizes, within_window
from ftpipe.exporters.gguf.families.family import Family, Values, require

if TYPE_CHECKING:
    from torch import Tensor


def _values(config: Any) -> Values:
    require(config, "hidden_act", "silu")
    return sizes(config, config.intermediate_size) | rope_values(config.rope_parameters, ("linear", "yarn", "llama3"))


def _arranged(config: Any, kind: str, tensor: "Tensor") -> "Tensor":
    if kind not in ("attn_q", "attn_k"):
        return tensor
    # transformers rotates each row of a head's first half with one of its second; llama.cpp rotates neighbours.
    return tensor.unflatten(0, (-1, 2, head_size_of(config) // 2)).transpose(1, 2).reshape(tensor.shape)


def _rope_divisors(config: Any) -> "Tensor | None":
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    size = head_size_of(config)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors: Tensor = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size) / scaled
    return divisors


LLAMA = Family("llama", _values, _arranged, _rope_divisors)
MISTRAL = replace(LLAMA, values=lambda config: _values(config) | within_window(config))
