"""The reference model for text that is new in each step: the same model, with its starting weights put back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ftpipe.backends.torch.tensors import local


class StartingWeights:
    """A copy of the weights that train, or of this rank's shards. With an adapter, that is small."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._pairs = [(each, local(each.detach()).clone()) for each in parameters]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        # Copies and no arithmetic, so the trained weights come back bit for bit.
        for parameter, other in self._pairs:
            own = local(parameter).clone()
            local(parameter).copy_(other)
            other.copy_(own)
