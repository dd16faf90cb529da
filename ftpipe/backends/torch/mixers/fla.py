"""The gated delta rule through flash-linear-attention's kernels. Written from its source, and not run on hardware."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ftpipe.backends.torch.layout import Layout
from ftpipe.backends.torch.mixers.delta_rule import delta_rule
from ftpipe.backends.torch.tensors import to_device

Kernel = Callable[..., tuple[Tensor, Any]]
# bf16 rounds to about 1%, and a state that leaks or is lost is off by far more.
_TOLERANCE = 0.05


@dataclass(frozen=True)
class _Level:
    """Segments that have equally many ancestors in the micro-batch. One call takes them all."""

    tokens: Tensor
    ends: Tensor
    ends_on_host: Tensor
    # Each one's parent, counted within the level before.
    parents: Tensor


@cache
def working_kernel(device: torch.device, dtype: torch.dtype, heads: int, key_size: int, size: int) -> Kernel | None:
    """Return the kernel if it is installed, and agrees with our own rule on this GPU, forward and backward."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    generator = torch.Generator().manual_seed(0)
    *vectors, grad = (torch.randn(96, heads, each, generator=generator) for each in (key_size, key_size, size, size))
    gates = -torch.rand(2, 96, heads, generator=generator)

    def results(rule: Callable[..., tuple[Tensor, Any]], *kernel: Kernel) -> list[Tensor]:
        inputs = [*(each.to(device, dtype) for each in vectors), (gates[0] / 16).to(device), gates[1].to(device)]
        layout = Layout([70, 9, 8, 9], [[0], [0, 1], [0, 2], [3]], device, [])
        outputs, _ = rule(*kernel, *(each.requires_grad_() for each in inputs), None, layout)
        return [outputs, *torch.autograd.grad(outputs, inputs, grad.to(outputs))]

    try:
        kernel: Kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        with torch.enable_grad():
            pairs = zip(results(with_kernel, kernel), results(delta_rule), strict=True)
    except Exception:
        # Besides a missing package, Triton has errors of its own for a GPU or a head size that it cannot serve.
        return None
    agrees = all((theirs - ours).float().norm() <= _TOLERANCE * ours.float().norm() for theirs, ours in pairs)
    return kernel if agrees else None


def with_kernel(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    log_beta: Tensor,
    state: Tensor | None,
    layout: Layout,
) -> tuple[Tensor, Tensor | None]:
    """Do what `delta_rule` does, in one call, and one more for each level of shared prefixes."""
    levels, places = layout.once(_levels)
    inputs, outputs = (query, key, value, log_decay, log_beta.exp().to(value.dtype)), []
    states = None if state is None else state[None]
    for level in levels:
        q, k, v, g, beta = ((each.index_select(0, level.tokens) if levels[1:] else each)[None] for each in inputs)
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
    joined = torch.cat(outputs).index_select(0, places) if levels[1:] else outputs[0]
    return joined, None if states is None else states[0]


@cache
def _takes_ends_on_host(kernel: Kernel) -> bool:
    """Without them, the kernel waits for the GPU to read the ends back."""
    return "cu_seqlens_cpu" in signature(kernel).parameters


def _levels(layout: Layout) -> tuple[list[_Level], Tensor]:
    """Return the levels, and each packed token's place among their tokens."""
    depths = np.array([len(path) for path in layout.paths])
    levels, order = [], []
    ranks: dict[int | None, int] = {None: 0}
    for depth in np.unique(depths):
        members = np.flatnonzero(depths == depth).tolist()
        ranks.update({segment: rank for rank, segment in enumerate(members)})
        order.append(np.concatenate([np.arange(*layout.offsets[at : at + 2]) for at in members]))
        ends = np.cumsum([0, *(layout.own_lengths[at] for at in members)])
        parents = np.array([ranks[layout.parents[at]] for at in members])
        tokens, ends_on_device, parents_on_device = (to_device(x, layout.device) for x in (order[-1], ends, parents))
        levels.append(_Level(tokens, ends_on_device, torch.from_numpy(ends), parents_on_device))
    return levels, to_device(np.argsort(np.concatenate(order)), layout.device)
