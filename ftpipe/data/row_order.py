"""The order of the training rows, independently of how long a run trains, and holding rows out by position."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ftpipe.pipeline.seeded_shuffle import permuted, seed_from

Indices = NDArray[np.int64]

_MIXTURE_PERIOD = 10_000


def size_by_position(sizes: Sequence[int], *, is_stream: bool) -> int:
    """Return how many rows data.hold_out_by=position holds out by default, of datasets with these `sizes`."""
    # Each stream gives an equal share, so the shortest one sets the size.
    rows = min(sizes) * len(sizes) if is_stream else sum(sizes)
    return min(rows // 10, 64) if rows >= 20 else 0


def rows_for(amount: float, total: int) -> int:
    """Return `amount` as a number of rows. A value between 0 and 1 is a fraction of `total`."""
    return max(round(amount * total), 1) if 0 < amount < 1 else int(amount)


def held_out_rows(total: int, size: int) -> Indices:
    """Pick `size` indices at random, the same for every seed so that runs are comparable."""
    return permuted(np.arange(size), total, seed_from("held out"))


class Mixture:
    """Interleaves several datasets evenly, in proportion to their weights, in a repeating pattern."""

    def __init__(self, weights: Sequence[float]) -> None:
        counts = [max(round(weight / sum(weights) * _MIXTURE_PERIOD), 1) for weight in weights]
        sources = np.repeat(np.arange(len(counts)), counts)
        draws = np.concatenate([np.arange(each) for each in counts])
        self._counts = np.array(counts)
        order = np.argsort((draws + 0.5) / self._counts[sources], kind="stable")
        self._sources, self._draws = sources[order], draws[order]

    def at(self, positions: Indices) -> tuple[Indices, Indices]:
        """For each position in the mix, return which dataset supplies the row, and how many it has supplied before."""
        cycles, slots = np.divmod(positions, len(self._sources))
        sources = self._sources[slots]
        return sources, cycles * self._counts[sources] + self._draws[slots]

    def length_to_see_all(self, sizes: Sequence[int]) -> int:
        ends = [0]
        for source, size in enumerate(sizes):
            cycles, draw = divmod(size - 1, int(self._counts[source]))
            ends.append(cycles * len(self._sources) + int(np.flatnonzero(self._sources == source)[draw]) + 1)
        return max(ends)


class Order:
    """The order of the training rows in the first epoch, after holding out, shuffling and mixing by weight.

    Without weights, the datasets are shuffled as one pool. With weights, the epoch lasts until every row is seen.
    """

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float] | None, held_out: Indices, seed: int | None
    ) -> None:
        held_out = np.sort(held_out)
        # How many training rows precede each held-out one, which turns a training row's rank into its index.
        self._gaps = held_out - np.arange(len(held_out))
        bounds = np.cumsum([0, *sizes] if weights else [0, sum(sizes)])
        ranks = bounds - np.searchsorted(held_out, bounds)
        pools = [pool for pool in range(len(ranks) - 1) if ranks[pool + 1] > ranks[pool]]
        self._firsts, self._sizes = ranks[pools], np.diff(ranks)[pools]
        self._mixture = Mixture([weights[pool] if weights else 1 for pool in pools])
        self._seed = seed

    def __len__(self) -> int:
        return self._mixture.length_to_see_all(self._sizes.tolist())

    def rows(self, start: int, stop: int) -> Indices:
        pools, draws = self._mixture.at(np.arange(start, min(stop, len(self))))
        rounds, ranks = np.divmod(draws, self._sizes[pools])
        if self._seed is not None:
            for pool, round_number in set(zip(pools.tolist(), rounds.tolist(), strict=True)):
                chosen = (pools == pool) & (rounds == round_number)
                seed = seed_from("order", self._seed, pool, round_number)
                ranks[chosen] = permuted(ranks[chosen], int(self._sizes[pool]), seed)
        ranks += self._firsts[pools]
        return ranks + np.searchsorted(self._gaps, ranks, side="right")
