"""Fused forwards for the modules of our own model. No class is changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ftpipe.backends.torch.compiling import blocks_of
from ftpipe.backends.torch.fused.linear import adapted_linear
from ftpipe.backends.torch.fused.mlp import gated_mlp
from ftpipe.backends.torch.fused.norm import gated_rms_norm, rms_norm
from ftpipe.backends.torch.fused.positions import in_tiles, where_needed
from ftpipe.backends.torch.fused.self_attention import self_attention
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.mixers.finding import replaceable_attention
from ftpipe.backends.torch.tensors import ComputeDtype
from ftpipe.models.layers import text_modules


def fused_layers(
    model: nn.Module,
    dtype: ComputeDtype,
    kernels: Kernels,
    tile: Callable[[], int],
    predicting: Callable[[], Tensor | None],
) -> dict[nn.Module, Callable[..., Any]]:
    """Return the forwards. They ask for the size of a `tile`, and for the positions that are `predicting` a label."""
    modules, attentions = list(text_modules(model).values()), replaceable_attention(model)
    mlps = {each: partial(in_tiles, own, tile) for each in modules if (own := gated_mlp(each, dtype, kernels))}
    found: dict[nn.Module, Callable[..., Any]] = {
        each: forward
        for each in modules
        if (forward := adapted_linear(each, dtype, kernels) or rms_norm(each, kernels) or gated_rms_norm(each, kernels))
    }
    found |= mlps
    for layer in attentions:
        found |= self_attention(layer, dtype, kernels)
    for block in blocks_of(model)[-1:]:
        children = list(block.children())
        # A router's loss depends on every token, and so does the mask that dropout draws.
        needs_all = (
            "expert" in name or (isinstance(each, nn.Dropout) and each.p) for name, each in block.named_modules()
        )
        if mlps.keys().isdisjoint(children) or any(needs_all):
            continue
        outputs = [getattr(each, "o_proj", None) for each in children if each in attentions]
        for layer in [*(mlps.keys() & children), *filter(None, outputs)]:
            found[layer] = partial(where_needed, found.get(layer) or partial(type(layer).forward, layer), predicting)
    return found
