"""Triton versions of the gated activation, rotary embedding and cross-entropy in kernels.py."""

import torch
import triton
from torch import Tensor
from triton import language as tl

from ftpipe.backends.torch import kernels as plain

_COLUMNS_AT_ONCE, _LOGITS_AT_ONCE = 1024, 8192


@triton.jit
def _activation(x: tl.tensor, is_silu: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return SiLU or tanh-approximated GELU, and its derivative. Both have the form x * sigmoid(f(x))."""
    if is_silu:
        inner, inner_slope = x, x * 0 + 1
    else:
        inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        inner_slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
    share = tl.sigmoid(inner)
    return x * share, share + x * share * (1 - share) * inner_slope


@triton.jit
def _gate(
    gates: tl.tensor, values: tl.tensor, output: tl.tensor, size: tl.tensor, is_silu: tl.constexpr, block: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    activated, _ = _activation(tl.load(gates + at, at < size).to(tl.float32), is_silu)
    tl.store(output + at, activated * tl.load(values + at, at < size).to(tl.float32), at < size)


@triton.jit
def _gate_backward(
    grad: tl.tensor,
    gates: tl.tensor,
    values: tl.tensor,
    grad_gates: tl.tensor,
    grad_values: tl.tensor,
    output: tl.tensor,
    size: tl.tensor,
    is_silu: tl.constexpr,
    with_output: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    activated, slope = _activation(tl.load(gates + at, at < size).to(tl.float32), is_silu)
    outer, value = tl.load(grad + at, at < size).to(tl.float32), tl.load(values + at, at < size).to(tl.float32)
    tl.store(grad_gates + at, outer * slope * value, at < size)
    tl.store(grad_values + at, outer * activated, at < size)
    if with_output:
        tl.store(output + at, activated * value, at < size)


@triton.jit
def _rotate(
    inputs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    outputs: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
    most_heads: tl.constexpr,
    widest: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    token, head, column = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, most_heads)[:, None],
        tl.arange(0, widest)[None, :],
    )
    at, inside = (token * heads + head) * 2 * half + column, (head < heads) & (column < half)
    first, second = tl.load(inputs + at, inside).to(tl.float32), tl.load(inputs + at + half, inside).to(tl.float32)
    angle, known = token * 2 * half + column, column < half
    upper, lower = -tl.load(sin + angle, known).to(tl.float32), tl.load(sin + angle + half, known).to(tl.float32)
    if transposed:
        from_second, from_first = second * lower, first * upper
    else:
        from_second, from_first = second * upper, first * lower
    tl.store(outputs + at, first * tl.load(cos + angle, known).to(tl.float32) + from_second, inside)
    tl.store(outputs + at + half, second * tl.load(cos + angle + half, known).to(tl.float32) + from_first, inside)


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    scale: tl.tensor,
    width: tl.constexpr,
    with_gradient: tl.constexpr,
    block: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row, target = logits + number * width, tl.load(targets + number)
    peak, total = float("-inf"), 0.0
    for first in range(0, width, block):
        at = first + tl.arange(0, block)
        scores = tl.load(row + at, at < width, other=float("-inf")).to(tl.float32) * scale
        higher = tl.maximum(peak, tl.max(scores))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        peak = higher
    log_sum = peak + tl.log(total)
    tl.store(losses + number, log_sum - tl.load(row + target).to(tl.float32) * scale)
    if with_gradient:
        # The target's logit must be read before any thread overwrites it.
        tl.debug_barrier()
        for first in range(0, width, block):
            at = first + tl.arange(0, block)
            share = tl.exp(tl.load(row + at, at < width).to(tl.float32) * scale - log_sum)
            tl.store(row + at, tl.where(at == target, share - 1, share), at < width)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    if not _are_dense(gates, values):
        return plain.gate(gates, values, activation)
    output, size = torch.empty_like(gates), gates.numel()
    _gate[(triton.cdiv(size, _COLUMNS_AT_ONCE),)](gates, values, output, size, activation == "silu", _COLUMNS_AT_ONCE)
    return output


def gate_backward(
    grad: Tensor, gates: Tensor, values: Tensor, activation: str, with_output: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    if not _are_dense(grad, gates, values):
        return plain.gate_backward(grad, gates, values, activation, with_output)
    found, size = [torch.empty_like(gates) for _ in range(3 if with_output else 2)], gates.numel()
    _gate_backward[(triton.cdiv(size, _COLUMNS_AT_ONCE),)](
        grad, gates, values, found[0], found[1], found[-1], size, activation == "silu", with_output, _COLUMNS_AT_ONCE
    )
    return found[0], found[1], found[2] if with_output else None


def rotate(inputs: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    by_token = inputs.transpose(1, 2)
    if len(inputs) > 1 or not _are_dense(by_token, cos, sin):
        return plain.rotate(inputs, cos, sin, transposed)
    outputs, (_, tokens, heads, size) = by_token.new_empty(by_token.shape), by_token.shape
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
    _rotate[(tokens,)](by_token, cos, sin, outputs, heads, size // 2, *blocks, transposed)
    return outputs.transpose(1, 2)


def cross_entropy(
    logits: Tensor, targets: Tensor, softcap: float | None, temperature: float, with_gradient: bool
) -> Tensor:
    if softcap or not _are_dense(logits, targets):
        return plain.cross_entropy(logits, targets, softcap, temperature, with_gradient)
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    _cross_entropy[(len(logits),)](
        logits, targets, losses, 1 / temperature, logits.shape[1], with_gradient, _LOGITS_AT_ONCE, num_warps=16
    )
    return losses


def _are_dense(*tensors: Tensor) -> bool:
    return all(each.is_contiguous() and each.numel() for each in tensors)


KERNELS = plain.Kernels(gate=gate, gate_backward=gate_backward, rotate=rotate, cross_entropy=cross_entropy)
