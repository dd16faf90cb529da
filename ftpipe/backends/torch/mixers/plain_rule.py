"""Keeping transformers' own Gated DeltaNet layers off a flash-linear-attention that fails its trial.

transformers picks that library's kernels as it imports a model, and has no switch for them. So our model's layers get
a subclass, whose forward is a copy that finds transformers' rules in plain torch under the same names.
"""

import inspect
import sys
from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from ftpipe.backends.torch.mixers.delta_net import kernel_for

_RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"


def avoid_failing_kernel(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    if "fla" not in sys.modules:
        return
    for layer in model.modules():
        kind: Any = type(layer)
        if _rules_of(kind) and kernel_for(layer, device, dtype) is None:
            layer.__class__ = _with_plain_rules(kind)


def _rules_of(kind: Any) -> dict[str, Any]:
    """Return the rules that a class's forward calls, by their names in its module."""
    forward = inspect.unwrap(kind.forward)
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    return {name: forward.__globals__[name] for name in _RULES if name in names}


@cache
def _with_plain_rules(kind: Any) -> Any:
    forward = _with_globals(kind.forward, {name: _in_plain_torch(rule) for name, rule in _rules_of(kind).items()})
    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _in_plain_torch(rule: Any) -> Any:
    if isinstance(rule, nn.Module):
        # The `kernels` package, where it is installed, makes a module of the function.
        rule = inspect.getclosurevars(rule.forward).nonlocals.get("func", rule)
    return inspect.unwrap(rule)


def _with_globals(function: Any, replaced: dict[str, Any]) -> FunctionType:
    """Copy a function, with its decorators around it, so that some of its global names mean something else."""
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        inner_copy = CellType(_with_globals(inner, replaced))
        closure = tuple(inner_copy if cell.cell_contents is inner else cell for cell in closure)
    else:
        scope = scope | replaced
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return copy
