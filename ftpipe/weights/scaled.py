"""Weights that are stored as small floats beside their scales: FP8, and MXFP4."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# E2M1: a sign, two bits of exponent and one of mantissa.
_FP4_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_FP4 = [*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)]
_EXPONENT_BIAS = 127


def blocks_of(shape: Sequence[int], grid: Sequence[int], block: Sequence[int]) -> list[int] | None:
    """Return how many values share a scale along each axis, or None where this grid of scales cannot be the weight's.

    The config's `block` comes first, since the last block may be cut short and the grid does not show that.
    """
    if len(grid) > len(shape):
        return list(shape) if math.prod(grid) == 1 else None
    grid = [*grid, *[1] * (len(shape) - len(grid))]
    stated = [*[1] * (len(shape) - len(block)), *block][-len(shape) :]
    if [math.ceil(size / each) for size, each in zip(shape, stated, strict=True)] == grid:
        return stated
    if any(not count or size % count for size, count in zip(shape, grid, strict=True)):
        return None
    return [size // count for size, count in zip(shape, grid, strict=True)]


def unpack_fp8(stored: Tensor, scales: Tensor, blocks: Sequence[int]) -> Tensor:
    """Dequantize to fp32. Some FP8 checkpoints hold their experts as pairs of FP4 values, in bytes."""
    values = stored.float() if stored.is_floating_point() else _fp4_values(stored)
    factors = _factors(scales).reshape([math.ceil(n / each) for n, each in zip(values.shape, blocks, strict=True)])
    for axis in range(1, values.dim()):
        if factors.shape[axis] > 1:
            factors = factors.repeat_interleave(blocks[axis], axis).narrow(axis, 0, values.shape[axis])
    if blocks[0] == 1:
        return values.mul_(factors)
    # Band by band, so that the scales never take as much memory as the weight.
    for band, factor in zip(values.split(blocks[0]), factors, strict=True):
        band.mul_(factor)
    return values


def unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Dequantize gpt-oss's (experts, outputs, blocks, bytes) to (experts, inputs, outputs). bf16 holds it exactly."""
    experts, outputs, count, width = blocks.shape
    weight = torch.empty(experts, count * width * 2, outputs, dtype=torch.bfloat16)
    for expert, packed, exponents in zip(weight, blocks, scales, strict=True):
        expert.copy_(_fp4_values(packed).mul_(_factors(exponents)[..., None]).flatten(1).T)
    return weight


def _fp4_values(packed: Tensor) -> Tensor:
    """Return two values for each byte, its low half first."""
    pairs = torch.tensor([[_FP4[byte & 15], _FP4[byte >> 4]] for byte in range(256)], dtype=torch.float32)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def _factors(scales: Tensor) -> Tensor:
    """Return the scales in fp32. Those in bytes are E8M0, a biased power of two."""
    return scales.float() if scales.is_floating_point() else (scales.float() - _EXPONENT_BIAS).exp2()
