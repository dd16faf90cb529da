"""Matrix products in which each run of rows has a matrix of its own: one for each expert."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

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
    def _rows(self) -> dict[int, slice]:
        ends = pairwise(accumulate(self._counts.tolist(), initial=0))
        return {expert: slice(first, last) for expert, (first, last) in enumerate(ends) if last > first}

    def multiply(self, rows: Tensor, matrices: Matrices, total: Tensor | None = None, at_once: int = 0) -> Tensor:
        """Return each row times its expert's matrix, added to `total` if there is one."""
        is_fresh = total is None
        for expert, own in self._rows.items():
            matrix = matrices(slice(expert, expert + 1))[0]
            if total is None:
                total = rows.new_empty(len(rows), matrix.shape[1])
            total[own].addmm_(rows[own], matrix, beta=0 if is_fresh else 1)
        assert total is not None
        return total

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right` over each expert's rows."""
        total = left.new_zeros(len(self._counts), left.shape[1], right.shape[1])
        for expert, own in self._rows.items():
            total[expert].addmm_(left[own].T, right[own])
        return total

    def padded(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Lay an adapter's matrices out as the products need them."""
        return down, up.contiguous()


class KernelGroups(Groups):
    """One kernel for all experts, so that the host neither waits for the counts nor launches thousands."""

    @cached_property
    def _ends(self) -> Tensor:
        return self._counts.cumsum(0, dtype=torch.int32)

    def multiply(self, rows: Tensor, matrices: Matrices, total: Tensor | None = None, at_once: int = 0) -> Tensor:
        if 0 < at_once < len(self._counts):
            return super().multiply(rows, matrices, total)
        product: Tensor = torch._grouped_mm(rows, matrices(slice(None)), offs=self._ends)
        return product if total is None else total.add_(product)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        product: Tensor = torch._grouped_mm(left.T, right, offs=self._ends)
        # The kernel may leave the matrix of an expert without rows unwritten.
        return product.masked_fill_(self._counts[:, None, None] == 0, 0)

    def padded(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        missing = -up.shape[-1] % ALIGNMENT
        return functional.pad(down, (0, 0, 0, missing)), functional.pad(up, (0, missing)).contiguous()


@cache
def kernel_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Try torch's grouped kernel against the loop. Which GPUs and dtypes it takes differs from release to release."""
    generator = torch.Generator().manual_seed(0)
    rows, other, weights = (
        torch.randn(*shape, generator=generator).to(device, dtype) for shape in ((21, 16), (21, 8), (3, 16, 16))
    )
    counts = torch.tensor([13, 0, 8], device=device)

    def results(groups: Groups) -> list[Tensor]:
        products = [groups.multiply(rows, each.__getitem__) for each in (weights, weights.mT)]
        return [*products, groups.outer(rows, other), groups.outer(other, rows)]

    try:
        pairs = list(zip(results(KernelGroups(counts)), results(Groups(counts)), strict=True))
    except (RuntimeError, AttributeError):
        return False
    return all((ours - plain).float().norm() <= _TOLERANCE * plain.float().norm() for ours, plain in pairs)
