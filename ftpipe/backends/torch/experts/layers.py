"""Forwards for the frozen, stacked experts of our own model. No class is changed."""

from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftpipe.backends.torch.experts.routed import has_usual_interface, routed_forward
from ftpipe.backends.torch.experts.stacks import Stack
from ftpipe.backends.torch.tensors import ComputeDtype
from ftpipe.models.experts import stack_shapes, stacked_experts


class ExpertLayer:
    """Takes the place of the forward of one layer's experts, and of the wrappers that peft put around them."""

    def __init__(self, experts: Any, wrappers: list[Any], dtype: ComputeDtype) -> None:
        self._experts, self._dtype = experts, dtype
        by_name = {each.parameter_name: each for each in wrappers}
        self._stacks = {name: Stack(experts, name, by_name.get(name)) for name in stack_shapes(experts)}
        self._outermost = wrappers[0] if wrappers else experts
        self._is_changed = bool(wrappers) or any(hasattr(each, "four_bit") for each in experts.parameters())

    def configure(self, *, fused: bool) -> None:
        if fused and has_usual_interface(self._experts, self._stacks):
            vars(self._outermost)["forward"] = self._routed
        elif self._is_changed:
            vars(self._outermost)["forward"] = self._plain
        else:
            vars(self._outermost).pop("forward", None)

    def _routed(self, *args: Any, **kwargs: Any) -> Tensor:
        return routed_forward(self._experts, self._stacks, self._dtype(), *args, **kwargs)

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._with_merged_weights(*args, **kwargs)
        # Recomputed in the backward pass, since every layer's merged weights would be a second model.
        return checkpoint(self._with_merged_weights, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    def _with_merged_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's own forward on what the adapter would merge into."""
        held = self._experts._parameters
        stored = {name: held[name] for name in self._stacks}
        try:
            held.update({name: stack.merged(self._dtype()) for name, stack in self._stacks.items()})
            return type(self._experts).forward(self._experts, *args, **kwargs)
        finally:
            held.update(stored)


def expert_layers(model: Any, dtype: ComputeDtype) -> list[ExpertLayer]:
    """Return a layer for each module of stacked experts whose own weights do not train."""
    wrappers: dict[Any, list[Any]] = {}
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            wrappers.setdefault(module.get_base_layer(), []).append(module)
    return [
        ExpertLayer(experts, wrappers.get(experts, []), dtype)
        for experts in stacked_experts(model).values()
        if not any(each.requires_grad for each in experts.parameters(recurse=False))
    ]
