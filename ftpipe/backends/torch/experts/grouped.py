"""Matrix products in which each run of rows has a matrix of its own: one for each expert."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ftpipe.backends.torch.tensors import to_device

# Returns the matrices of a run of experts, as (experts, inputs, outputs).
Matrices = Callable[[slice], Tensor]
# The grouped kernel wants rows of a multiple of 16 bytes.
ALIGNMENT = 8
_TOLERANCE = 0.05


class Groups:
    """Loops over the experts that have rows. That reads the counts once, and touches no other expert's weights."""

    def __init__(self, counts: Tensor) -> None:
        self._counts = counts

    @cached_property
    def _counts_on_host(self) -> list[int]:
        return self._counts.tolist()

    @cached_property
    def _rows(self) -> dict[int, slice]:
        ends = pairwise(accumulate(self._counts_on_host, initial=0))
        return {expert: slice(first, last) for expert, (first, last) in enumerate(ends) if last > first}

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Return each row times its expert's matrix of an adapter."""
        return self._looped(rows, matrices.__getitem__, None, len(matrices))

    def multiply_frozen(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        """Do the same with the weights, of which `at_once` may be unpacked. Add to `total` if there is one."""
        return self._looped(rows, matrices, total, 1)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right` over each expert's rows."""
        total = left.new_zeros(len(self._counts), left.shape[1], right.shape[1])
        for expert, own in self._rows.items():
            total[expert].addmm_(left[own].T, right[own])
        return total

    def padded(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Lay an adapter's matrices out as the products need them."""
        return down, up.contiguous()

    def _looped(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        is_fresh = total is None
        for first, experts in groupby(self._rows, lambda expert: expert - expert % at_once):
            run = matrices(slice(first, first + at_once))
            if total is None:
                total = rows.new_empty(len(rows), run.shape[2])
            for expert in experts:
                own = self._rows[expert]
                total[own].addmm_(rows[own], run[expert - first], beta=0 if is_fresh else 1)
            # Before the next run is unpacked.
            del run
        assert total is not None
        return total


class _Tiles(NamedTuple):
    height: int
    # Each tile's expert.
    experts: Tensor
    # Each row's place in the tiles, laid end to end.
    places: Tensor


class TiledGroups(Groups):
    """For a GPU without the grouped kernel: an adapter's product is one `bmm` over tiles of equally many rows.

    A busy expert gets several tiles, so padding adds about half at most, however skewed the routing is. The frozen
    weights are too large to copy for each tile. They keep the loop, but many are unpacked at once.
    """

    @cached_property
    def _tiles(self) -> _Tiles:
        counts = np.array(self._counts_on_host)
        height = max(int(counts.mean()) // 2 // ALIGNMENT, 1) * ALIGNMENT
        tiles = -(-counts // height)
        padding = tiles * height - counts
        places = np.arange(counts.sum()) + np.repeat(np.cumsum(padding) - padding, counts)
        experts = np.repeat(np.arange(len(counts)), tiles)
        return _Tiles(height, to_device(experts, self._counts.device), to_device(places, self._counts.device))

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        products = torch.bmm(self._tiled(rows), matrices.index_select(0, self._tiles.experts))
        return products.flatten(0, 1).index_select(0, self._tiles.places)

    def multiply_frozen(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        return self._looped(rows, matrices, total, at_once)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        products = torch.bmm(self._tiled(left).mT, self._tiled(right))
        # A product adds up each expert's tiles in fp32 and in a fixed order, which `index_add_` does not on a GPU.
        owns_tile = torch.arange(len(self._counts), device=left.device)[:, None] == self._tiles.experts
        return (owns_tile.to(left.dtype) @ products.flatten(1)).unflatten(1, products.shape[1:])

    def padded(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        missing = -up.shape[-1] % ALIGNMENT
        return functional.pad(down, (0, 0, 0, missing)), functional.pad(up, (0, missing)).contiguous()

    def _tiled(self, rows: Tensor) -> Tensor:
        height, experts, places = self._tiles
        tiled = rows.new_zeros(len(experts) * height, rows.shape[1]).index_copy_(0, places, rows)
        return tiled.view(len(experts), height, -1)


class KernelGroups(TiledGroups):
    """One kernel for all experts, so that the host neither waits for the counts nor launches thousands."""

    @cached_property
    def _ends(self) -> Tensor:
        return self._counts.cumsum(0, dtype=torch.int32)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        product: Tensor = torch._grouped_mm(rows, matrices, offs=self._ends)
        return product

    def multiply_frozen(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        if at_once < len(self._counts):
            return super().multiply_frozen(rows, matrices, total, at_once)
        product = self.multiply(rows, matrices(slice(None)))
        return product if total is None else total.add_(product)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        product: Tensor = torch._grouped_mm(left.T, right, offs=self._ends)
        # The kernel may leave the matrix of an expert without rows unwritten.
        return product.masked_fill_(self._counts[:, None, None] == 0, 0)


@cache
def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether `grouped_mm` is one kernel here, and right. Elsewhere it waits for the counts and loops."""
    is_nvidias = device.type == "cuda" and not torch.version.hip
    is_native = is_nvidias and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_native and kernel_is_right(device, dtype)


def kernel_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Try torch's grouped kernel against the loop. Which GPUs and dtypes it takes differs from release to release."""
    generator = torch.Generator().manual_seed(0)
    rows, other, weights = (
        torch.randn(*shape, generator=generator).to(device, dtype) for shape in ((21, 16), (21, 8), (3, 16, 16))
    )
    counts = torch.tensor([13, 0, 8], device=device)

    def results(groups: Groups) -> list[Tensor]:
        products = [groups.multiply(rows, each) for each in (weights, weights.mT)]
        return [*products, groups.outer(rows, other), groups.outer(other, rows)]

    try:
        pairs = list(zip(results(KernelGroups(counts)), results(Groups(counts)), strict=True))
    except (RuntimeError, AttributeError):
        return False
    return all((ours - plain).float().norm() <= _TOLERANCE * plain.float().norm() for ours, plain in pairs)
