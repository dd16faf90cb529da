"""Gradient checkpointing of a model's first blocks, whose inputs may wait in main memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ftpipe.backends.torch.compiling import blocks_of
from ftpipe.training.batching.plan import ExecutionOptions


def set_checkpointing(model: Any, execution: ExecutionOptions, device: torch.device) -> None:
    if not execution.gradient_checkpointing:
        model.gradient_checkpointing_disable()
        return
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # Only the reentrant kind needs a gradient for the embeddings' output.
    model.disable_input_require_grads()
    blocks: list[Any] = blocks_of(model)
    # The last blocks are spared, since the backward frees their activations before it recomputes any.
    for number, block in enumerate(blocks):
        if hasattr(block, "gradient_checkpointing"):
            block.gradient_checkpointing = number < execution.checkpointed_blocks(len(blocks))
            if execution.offloads_activations:
                block._gradient_checkpointing_func = partial(_offloading, block._gradient_checkpointing_func, device)


def _offloading(checkpoint: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    # A checkpointed block saves nothing but its inputs.
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=device.type):
        return checkpoint(*args, **kwargs)
