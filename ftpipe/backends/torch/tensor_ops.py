"""Small tensor operations: moving between host and device, comparing, and accessing sharded tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftpipe.hardware.devices import DEVICES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Returns the dtype to compute in. The self-check switches it to fp32 for a moment.
ComputeDtype = Callable[[], torch.dtype]


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy a NumPy array to the device, asynchronously through pinned memory where the device supports that."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if DEVICES[device.type].pins_memory else tensor.to(device)


def to_host(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def concatenated(pieces: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors like `torch.cat`, but skip the copy if there is only one."""
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def all_close(found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> bool:
    """Return whether each tensor's error is within `tolerance` times the norm of its expected tensor."""
    pairs = list(zip(found, expected, strict=True))
    return all((each - exact).float().norm() <= tolerance * exact.float().norm() for each, exact in pairs)


def dense_weight(layer: Any) -> Tensor:
    """Return a linear layer's weight as (outputs, inputs), unpacked if it is in 4 bits."""
    weight: Tensor = layer.weight
    if state := getattr(weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return cast(Tensor, dequantize_4bit(weight.data, state))
    # GPT-2's kind of layer.
    return weight.T if hasattr(layer, "nf") else weight


def full_shape(parameter: Tensor) -> torch.Size:
    """Return a parameter's unsharded shape, even while ZeRO-3 has partitioned it."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def full_tensor(tensor: Any) -> Tensor:
    """Return the whole tensor, gathered from all ranks if FSDP has sharded it."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's shard of an FSDP tensor, or an unsharded tensor as it is."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own


def first_row(sharded: Any) -> int:
    """Return the index of the first row of an FSDP tensor that belongs to this rank's shard."""
    mesh, rows = sharded.device_mesh, len(sharded)
    return int(min(-(-rows // mesh.size()) * mesh.get_local_rank(), rows))


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Copy a full tensor into `target`, or only this rank's rows of it if FSDP has sharded `target`."""
    own = local_shard(target)
    own.copy_(value[first_row(target) :][: len(own)] if hasattr(target, "to_local") else value)


class StartingWeights:
    """A copy of the initial trainable weights, swapped in temporarily to serve as the reference model."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._pairs = [(each, local_shard(each.detach()).clone()) for each in parameters]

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
            own = local_shard(parameter).clone()
            local_shard(parameter).copy_(other)
            other.copy_(own)
