"""A Gated DeltaNet layer over packed tokens: projections once, and its two states passed along each row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ftpipe.backends.torch.layout import Layout, Step
from ftpipe.backends.torch.mixers.convolution import causal_convolution, convolution_step
from ftpipe.backends.torch.mixers.delta_rule import delta_rule, delta_rule_step
from ftpipe.backends.torch.mixers.fla import Kernel, with_kernel, working_kernel

_COMMON = {"conv1d", "norm", "out_proj"}
_SEPARATE, _INTERLEAVED = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}, {"in_proj_qkvz", "in_proj_ba"}
_TRIAL_TOKENS, _TRIAL_TOLERANCE = 16, 0.05


def is_delta_net(module: Any) -> bool:
    """Say whether a mixer has this layer's parts, and gives our answer. The self-check looks more closely."""
    if {name for name, _ in module.named_children()} - {"act"} not in (_COMMON | _SEPARATE, _COMMON | _INTERLEAVED):
        return False
    weight = module.conv1d.weight
    try:
        sample = torch.randn(1, _TRIAL_TOKENS, module.hidden_size, generator=torch.Generator().manual_seed(0))
        sample, layout = sample.to(weight), Layout([_TRIAL_TOKENS], [[0]], weight.device, [])
        with torch.no_grad():
            theirs, ours = module(sample).float(), delta_net(module, None, layout, sample).float()
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
    return bool((ours - theirs).norm() <= _TRIAL_TOLERANCE * theirs.norm())


def kernel_for(module: Any, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    return working_kernel(device, dtype, module.num_v_heads, module.head_k_dim, module.head_v_dim)


def delta_net(module: Any, kernel: Kernel | None, layout: Layout, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    mixed, gate, beta, step = _projections(module, hidden_states.squeeze(0))
    log_decay = -module.A_log.float().exp() * functional.softplus(step.float() + module.dt_bias)
    gates = log_decay, functional.logsigmoid(beta.float())
    if isinstance(layout, Step):
        histories, states = layout.states(module)
        convolved = convolution_step(mixed, module.conv1d.weight, module.conv1d.bias, histories)
        outputs = delta_rule_step(*_heads(module, convolved, mixed.dtype), *gates, states)
    else:
        outputs = _along_rows(module, kernel, layout, mixed, gates)
    normalised = module.norm(outputs.flatten(0, 1), gate.reshape(-1, module.head_v_dim))
    projected: Tensor = module.out_proj(normalised.view(1, len(outputs), -1))
    return projected


def _projections(module: Any, inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the convolution's input, the output gate, and beta and the decay's step before their activations."""
    if hasattr(module, "in_proj_qkv"):
        layers = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        return tuple(layer(inputs) for layer in layers)
    both = module.in_proj_qkvz(inputs)[None], module.in_proj_ba(inputs)[None]
    *mixed, gate, beta, step = (each.squeeze(0).flatten(1) for each in module.fix_query_key_value_ordering(*both))
    return torch.cat(mixed, -1), gate, beta, step


def _along_rows(
    module: Any, kernel: Kernel | None, layout: Layout, mixed: Tensor, gates: tuple[Tensor, Tensor]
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


def _convolved(module: Any, layout: Layout, mixed: Tensor, history: Tensor | None) -> tuple[Tensor, ...]:
    convolution: nn.Conv1d = module.conv1d
    outputs, history = causal_convolution(mixed, convolution.weight, convolution.bias, history, layout)
    return *_heads(module, outputs, mixed.dtype), history


def _heads(module: Any, convolved: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values."""
    parts = convolved.split([module.key_dim, module.key_dim, module.value_dim], -1)
    query, key, value = (functional.silu(each).to(dtype) for each in parts)
    query, key = (each.unflatten(1, (-1, module.head_k_dim)) for each in (query, key))
    if (sharing := module.num_v_heads // module.num_k_heads) > 1:
        query, key = (each[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2) for each in (query, key))
    return query, key, value.unflatten(1, (-1, module.head_v_dim))
