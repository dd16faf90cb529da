"""The Gated DeltaNet layer (Qwen3-Next, Qwen3.5) for packed sequences, with states passed down the prefix tree.

The delta rule runs in flash-linear-attention's (FLA's) kernel where that passes a test, and else in delta_rule.py. The
FLA path was written from that library's source, and has not run on hardware.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from inspect import signature
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ftpipe.backends.torch.forward_overrides import with_globals
from ftpipe.backends.torch.mixers.delta_rule import delta_rule, delta_rule_step
from ftpipe.backends.torch.packed_layout import DecodeLayout, PackedLayout
from ftpipe.backends.torch.tensor_ops import all_close, to_device

_COMMON = {"conv1d", "norm", "out_proj"}
_SEPARATE, _INTERLEAVED = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}, {"in_proj_qkvz", "in_proj_ba"}
_TRIAL_TOKENS = 16
Kernel = Callable[..., tuple[Tensor, Any]]
# bf16 rounds to about 1%, and a state that leaks or is lost is off by far more.
_TOLERANCE = 0.05
_RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"


def is_delta_net(module: Any) -> bool:
    """Return whether a module is a Gated DeltaNet layer whose output the packed implementation reproduces."""
    if {name for name, _ in module.named_children()} - {"act"} not in (_COMMON | _SEPARATE, _COMMON | _INTERLEAVED):
        return False
    weight = module.conv1d.weight
    try:
        sample = torch.randn(1, _TRIAL_TOKENS, module.hidden_size, generator=torch.Generator().manual_seed(0))
        sample, layout = sample.to(weight), PackedLayout([_TRIAL_TOKENS], [[0]], weight.device, [])
        with torch.no_grad():
            theirs, ours = module(sample).float(), delta_net(module, None, layout, sample).float()
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
    return all_close([ours], [theirs], _TOLERANCE)


def kernel_for(module: Any, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    return working_kernel(device, dtype, module.num_v_heads, module.head_k_dim, module.head_v_dim)


def delta_net(
    module: Any, kernel: Kernel | None, layout: PackedLayout, hidden_states: Tensor, *_: Any, **__: Any
) -> Tensor:
    mixed, gate, beta, step = _projections(module, hidden_states.squeeze(0))
    log_decay = -module.A_log.float().exp() * functional.softplus(step.float() + module.dt_bias)
    gates = log_decay, functional.logsigmoid(beta.float())
    if isinstance(layout, DecodeLayout):
        histories, states = layout.states(module)
        convolved = convolution_step(mixed, module.conv1d.weight, module.conv1d.bias, histories)
        outputs = delta_rule_step(*_heads(module, convolved, mixed.dtype), *gates, states)
    else:
        outputs = _along_rows(module, kernel, layout, mixed, gates)
    normalised = module.norm(outputs.flatten(0, 1), gate.reshape(-1, module.head_v_dim))
    projected: Tensor = module.out_proj(normalised.view(1, len(outputs), -1))
    return projected


def _projections(module: Any, inputs: Tensor) -> tuple[Tensor, ...]:
    """Return a Gated DeltaNet layer's input projections: QKV, output gate, raw beta and raw decay step."""
    if hasattr(module, "in_proj_qkv"):
        layers = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        return tuple(layer(inputs) for layer in layers)
    both = module.in_proj_qkvz(inputs)[None], module.in_proj_ba(inputs)[None]
    *mixed, gate, beta, step = (each.squeeze(0).flatten(1) for each in module.fix_query_key_value_ordering(*both))
    return torch.cat(mixed, -1), gate, beta, step


def _along_rows(
    module: Any, kernel: Kernel | None, layout: PackedLayout, mixed: Tensor, gates: tuple[Tensor, Tensor]
) -> Tensor:
    history, state = layout.inherited[-1][module] if layout.inherited else (None, None)
    # Recomputed in the backward pass, which costs less than storing the convolution's output.
    query, key, value, history = checkpoint(
        partial(_convolved, module, layout), mixed, history, use_reentrant=False, preserve_rng_state=False
    )
    # The kernel has no fp32, which the self-check computes its reference in.
    rule = partial(with_kernel, kernel) if kernel and value.dtype != torch.float32 else delta_rule
    outputs, state = rule(query, key, value, *gates, state, layout)
    if layout.kept is not None and state is not None:
        # Gradient checkpointing calls this again, with tensors that are not part of the graph.
        layout.kept.setdefault(module, (history, state))
    return outputs


def _convolved(module: Any, layout: PackedLayout, mixed: Tensor, history: Tensor | None) -> tuple[Tensor, ...]:
    convolution: nn.Conv1d = module.conv1d
    outputs, history = causal_convolution(mixed, convolution.weight, convolution.bias, history, layout)
    return *_heads(module, outputs, mixed.dtype), history


def _heads(module: Any, convolved: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Split the convolution's output into SiLU-activated queries, keys and values, each (tokens, heads, head size)."""
    parts = convolved.split([module.key_dim, module.key_dim, module.value_dim], -1)
    query, key, value = (functional.silu(each).to(dtype) for each in parts)
    query, key = (each.unflatten(1, (-1, module.head_k_dim)) for each in (query, key))
    if (sharing := module.num_v_heads // module.num_k_heads) > 1:
        query, key = (each[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for each in (query, key))
    return query, key, value.unflatten(1, (-1, module.head_v_dim))


class _Seams:
    """Token indices for correcting a causal convolution at the boundaries between packed sequences."""

    def __init__(self, layout: PackedLayout, width: int) -> None:
        reach = width - 1
        tokens: list[int] = []
        windows: list[int] = []
        # The last tokens up to each segment's end. Negative numbers count back into the history.
        tails: list[list[int]] = []
        for offset, length, parent in zip(layout.offsets, layout.own_lengths, layout.parents, strict=False):
            before, own = [*range(-reach, 0)] if parent is None else tails[parent], range(offset, offset + length)
            line = [*before, *own[:reach]]
            tokens += own[:reach]
            windows += [token for at in range(len(own[:reach])) for token in line[at : at + width]]
            tails.append([*before, *own[-reach:]][-reach:])
        sources, places = np.unique([*range(-reach, 0), *windows, *tails[-1]], return_inverse=True)
        self.tokens = to_device(np.array(tokens), layout.device)
        # The packed tokens that those windows and the tail read. `windows` and `tail` index the history plus these.
        self.sources = to_device(sources[reach:], layout.device)
        self.windows = to_device(places[reach:-reach], layout.device)
        self.tail = to_device(places[-reach:], layout.device)


def causal_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, layout: PackedLayout
) -> tuple[Tensor, Tensor]:
    """Apply a depthwise causal convolution to packed (tokens, channels). Return the output and the final state."""
    channels, _, width = weight.shape
    seams = layout.once(_Seams, width)
    # As an image with its channels last, the tokens need no transposing.
    image = inputs[None, None].permute(0, 3, 1, 2)
    outputs = functional.conv2d(image, weight[:, :, None], bias, padding=(0, width - 1), groups=channels)
    outputs = outputs.permute(0, 2, 3, 1).reshape(-1, channels)[: len(inputs)]
    history = inputs.new_zeros(width - 1, channels) if history is None else history
    known = torch.cat([history, inputs.index_select(0, seams.sources)])
    windows = known.index_select(0, seams.windows).view(-1, width, channels)
    mended = (windows.float() * weight.squeeze(1).T).sum(1) + (0 if bias is None else bias)
    return outputs.index_copy(0, seams.tokens, mended.to(outputs.dtype)), known.index_select(0, seams.tail)


def convolution_step(inputs: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor) -> Tensor:
    """Apply the causal convolution to one new token per sequence, and update each sequence's history in place."""
    windows = torch.cat([histories, inputs[:, None]], 1)
    histories.copy_(windows[:, 1:])
    return (windows.float() * weight.squeeze(1).T).sum(1) + (0 if bias is None else bias)


@dataclass(frozen=True)
class _Level:
    """The token runs at one depth of the shared-prefix tree, which one delta rule kernel call processes."""

    tokens: Tensor
    ends: Tensor
    ends_on_host: Tensor
    # The index of each segment's parent within the previous level.
    parents: Tensor


@cache
def working_kernel(device: torch.device, dtype: torch.dtype, heads: int, key_size: int, size: int) -> Kernel | None:
    """Return FLA's gated delta rule kernel if it is installed and matches `delta_rule` on this GPU, or else None."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    generator = torch.Generator().manual_seed(0)
    *vectors, grad = (torch.randn(96, heads, each, generator=generator) for each in (key_size, key_size, size, size))
    gates = -torch.rand(2, 96, heads, generator=generator)

    def results(rule: Callable[..., tuple[Tensor, Any]], *kernel: Kernel) -> list[Tensor]:
        inputs = [*(each.to(device, dtype) for each in vectors), (gates[0] / 16).to(device), gates[1].to(device)]
        layout = PackedLayout([70, 9, 8, 9], [[0], [0, 1], [0, 2], [3]], device, [])
        outputs, _ = rule(*kernel, *(each.requires_grad_() for each in inputs), None, layout)
        return [outputs, *torch.autograd.grad(outputs, inputs, grad.to(outputs))]

    try:
        kernel: Kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        with torch.enable_grad():
            agrees = all_close(results(with_kernel, kernel), results(delta_rule), _TOLERANCE)
    except Exception:
        # Besides a missing package, Triton has errors of its own for a GPU or a head size that it cannot serve.
        return None
    return kernel if agrees else None


def with_kernel(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    log_beta: Tensor,
    state: Tensor | None,
    layout: PackedLayout,
) -> tuple[Tensor, Tensor | None]:
    """Compute the gated delta rule for packed sequences with flash-linear-attention's kernel."""
    levels, places = layout.once(_levels)
    inputs, outputs = (query, key, value, log_decay, log_beta.exp().to(value.dtype)), []
    states = None if state is None else state[None]
    for level in levels:
        q, k, v, g, beta = ((each.index_select(0, level.tokens) if len(levels) > 1 else each)[None] for each in inputs)
        # By name, since the order differs between releases.
        output, states = kernel(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            initial_state=None if states is None else states.index_select(0, level.parents),
            output_final_state=level is not levels[-1] or layout.kept is not None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=level.ends,
            **({"cu_seqlens_cpu": level.ends_on_host} if _takes_ends_on_host(kernel) else {}),
        )
        outputs.append(output.squeeze(0))
    joined = torch.cat(outputs).index_select(0, places) if len(levels) > 1 else outputs[0]
    return joined, None if states is None else states[0]


@cache
def _takes_ends_on_host(kernel: Kernel) -> bool:
    """Return whether the FLA kernel accepts `cu_seqlens_cpu`, which saves it a GPU-to-host sync."""
    return "cu_seqlens_cpu" in signature(kernel).parameters


def _levels(layout: PackedLayout) -> tuple[list[_Level], Tensor]:
    """Group token runs by depth in the shared-prefix tree, and also return the index that restores their order."""
    depths = np.array([len(path) for path in layout.paths])
    levels, order = [], []
    ranks: dict[int | None, int] = {None: 0}
    for depth in np.unique(depths):
        members = np.flatnonzero(depths == depth).tolist()
        ranks.update({segment: rank for rank, segment in enumerate(members)})
        order.append(np.concatenate([layout.places_of(at) for at in members]))
        ends = np.cumsum([0, *(layout.own_lengths[at] for at in members)])
        parents = np.array([ranks[layout.parents[at]] for at in members])
        tokens, ends_on_device, parents_on_device = (to_device(x, layout.device) for x in (order[-1], ends, parents))
        levels.append(_Level(tokens, ends_on_device, torch.from_numpy(ends), parents_on_device))
    return levels, to_device(np.argsort(np.concatenate(order)), layout.device)


def avoid_failing_kernel(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Make transformers' Gated DeltaNet layers use plain torch if the installed FLA kernel fails its test.

    transformers picks FLA's kernels as it imports a model, and has no switch for them. So this model's layers get a
    subclass, whose forward is a copy that finds transformers' torch functions under the same names.
    """
    if "fla" not in sys.modules:
        return
    for layer in model.modules():
        kind: Any = type(layer)
        if _rules_of(kind) and kernel_for(layer, device, dtype) is None:
            layer.__class__ = _with_plain_rules(kind)


def _rules_of(kind: Any) -> dict[str, Any]:
    """Return the delta rule functions that a layer class's forward calls, by their global names."""
    forward = inspect.unwrap(kind.forward)
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    return {name: forward.__globals__[name] for name in _RULES if name in names}


@cache
def _with_plain_rules(kind: Any) -> Any:
    forward = with_globals(kind.forward, {name: _in_plain_torch(rule) for name, rule in _rules_of(kind).items()})
    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _in_plain_torch(rule: Any) -> Any:
    if isinstance(rule, nn.Module):
        # The `kernels` package, where it is installed, makes a module of the function.
        rule = inspect.getclosurevars(rule.forward).nonlocals.get("func", rule)
    return inspect.unwrap(rule)
