from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Returns the dtype to compute in. The self-check switches it to fp32 for a moment.
ComputeDtype = Callable[[], torch.dtype]


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy from ordinary memory would make the host wait for the card."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def full_shape(parameter: Tensor) -> torch.Size:
    """ZeRO-3 empties a parameter between uses."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def whole(tensor: Any) -> Tensor:
    """Gathered from all ranks, if FSDP has sharded it."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def local(tensor: Any) -> Tensor:
    """This rank's rows, if FSDP has sharded it."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """`value` is whole, whether or not `target` is."""
    if hasattr(target, "to_local"):
        rows = -(-len(value) // target.device_mesh.size())
        value = value[rows * target.device_mesh.get_local_rank() :][:rows]
    local(target).copy_(value)
