"""Changes to a loaded model's modules: overriding forwards, and gradient checkpointing.

Only this model's instances are changed, never their classes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from ftpipe.models.layers import decoder_of
from ftpipe.training.step_plan import ExecutionOptions

Forward = Callable[..., Any]


def blocks_of(model: Any) -> list[nn.Module]:
    """Return the language model's transformer blocks, in order."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [each for each in decoder_of(model).modules() if isinstance(each, nn.ModuleList) and len(each) == count]
    return list(lists[0]) if lists else []


def set_forwards(forwards: Mapping[nn.Module, Forward | None]) -> None:
    """Override `forward` on these module instances. None restores the class's forward."""
    for module, forward in forwards.items():
        if forward is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = forward


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Forward | None]) -> Iterator[None]:
    """Override `forward` on these module instances until the context exits."""
    previous = {module: vars(module).get("forward") for module in forwards}
    try:
        set_forwards(forwards)
        yield
    finally:
        set_forwards(previous)


def with_globals(function: Any, replaced: dict[str, Any]) -> FunctionType:
    """Copy a function, decorators included, with the global names in `replaced` overridden for the copy only."""
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        inner_copy = CellType(with_globals(inner, replaced))
        closure = tuple(inner_copy if cell.cell_contents is inner else cell for cell in closure)
    else:
        scope = scope | replaced
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return copy


def set_checkpointing(model: Any, execution: ExecutionOptions, device: torch.device) -> None:
    if not execution.gradient_checkpointing:
        model.gradient_checkpointing_disable()
        return
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # Only the reentrant kind needs a gradient for the embeddings' output.
    model.disable_input_require_grads()
    blocks: list[Any] = blocks_of(model)
    # The last blocks are not checkpointed, since the backward frees their activations before it recomputes any.
    for number, block in enumerate(blocks):
        if hasattr(block, "gradient_checkpointing"):
            block.gradient_checkpointing = number < execution.checkpointed_blocks(len(blocks))
            if execution.offloads_activations:
                block._gradient_checkpointing_func = partial(_offloading, block._gradient_checkpointing_func, device)


def _offloading(checkpoint: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    # A checkpointed block saves nothing but its inputs.
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=device.type):
        return checkpoint(*args, **kwargs)
