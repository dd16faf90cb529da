"""Keeping autocast away from the modules whose results it would damage."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


def forwards_outside_autocast(model: Any, device: torch.device) -> dict[nn.Module, Callable[..., Any]]:
    """Return forwards for the model's rotary embeddings and embedding tables that switch autocast off.

    Gaudi's default rules round the inputs of a product to bf16, which holds whole numbers only up to 256, so later
    positions would be wrong. They also copy an embedding table to fp32 for each lookup.
    """
    exempt = [each for each in model.modules() if isinstance(each, nn.Embedding) or "Rotary" in type(each).__name__]
    # peft's wrapper for trained token rows does the lookup itself.
    exempt.append(model.get_input_embeddings())
    return {module: partial(_outside_autocast, module.forward, device.type) for module in exempt}


def _outside_autocast(forward: Callable[..., Any], device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)
