"""What a rank holds of a tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftpipe.backends.torch.tensors import first_row, local


class Shard(NamedTuple):
    # A run of the whole tensor's numbers. Writing to these changes the tensor.
    values: Tensor
    start: int
    shape: torch.Size
    # Every rank holds this one whole.
    is_replicated: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "Shard":
        """Return this rank's rows if FSDP has sharded the tensor, and else all."""
        if not hasattr(tensor, "to_local"):
            return cls(tensor.detach(), 0, tensor.shape, True)
        return cls(local(tensor.detach()), first_row(tensor) * (tensor.numel() // max(len(tensor), 1)), tensor.shape)


# By checkpoint file, and by name.
Shards = dict[str, dict[str, Shard]]
