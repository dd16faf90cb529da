"""Finding a model's token mixers by their structure."""

import inspect
from typing import Any

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from ftpipe.backends.torch.compiling import blocks_of
from ftpipe.models.layers import decoder_of

# Whatever mixes tokens must remember them while generating, so its forward takes one of these.
_MEMORIES = {"cache", "cache_params", "past_key_values", "past_key_value", "layer_past", "state"}


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def replaceable_attention(model: Any) -> list[nn.Module]:
    """Return the layers that ours can serve. One that picks its keys or adds a bias keeps the model's own for all."""
    layers = [module for module in decoder_of(model).modules() if uses_attention_interface(module)]
    return [] if any(map(_works_on_pairs, layers)) else layers


def token_mixers(model: Any) -> list[nn.Module]:
    """Return the outermost parts of blocks that mix tokens, other than through our attention."""
    blocks, ours, found = set(blocks_of(model)), set(replaceable_attention(model)), []

    def search(module: nn.Module) -> None:
        is_block = module in blocks or isinstance(module, GradientCheckpointingLayer | PreTrainedModel)
        if not is_block and _has_memory(module) and ours.isdisjoint(module.modules()):
            found.append(module)
        else:
            for child in module.children():
                search(child)

    search(decoder_of(model))
    return list(dict.fromkeys(found))


def _works_on_pairs(layer: nn.Module) -> bool:
    makes_bias = "position_bias" in inspect.unwrap(type(layer).forward).__code__.co_varnames
    indexers = (part for part in layer.children() if _has_memory(part))
    return makes_bias or any("attention_mask" in inspect.signature(part.forward).parameters for part in indexers)


def _has_memory(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    takes_one = not _MEMORIES.isdisjoint(inspect.signature(type(module).forward).parameters)
    return takes_one or any(isinstance(child, nn.Conv1d) for child in module.children())
