"""Seeded permutations in which any position can be computed on its own, without building the whole permutation."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def permuted(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Return shuffled(range(size))[positions] for this seed, without building the whole permutation."""
    # A Feistel network permutes the next power of four, and is reapplied to values that land outside the range.
    # It uses no library's random generator, so the order is the same in every release.
    half_bits = max(((size - 1).bit_length() + 1) // 2, 2)
    keys = [np.uint64(seed_from(seed, round_number)) for round_number in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], half_bits, keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], half_bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_scramble(right + key) & mask)
    return (left << shift) | right


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    # SplitMix64's constants.
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
