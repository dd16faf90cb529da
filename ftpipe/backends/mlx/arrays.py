"""Reading, writing and timing MLX arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import mlx.core as mx

from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings

DTYPES = {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}
Arrays = dict[str, mx.array]


def load_arrays(path: Path) -> Arrays:
    """Open a file's arrays. Each is read when it is first needed."""
    return cast(Arrays, mx.load(str(path)))


def save_arrays(path: Path, arrays: Arrays) -> None:
    # Through Python's file, so that a full disk is an OSError.
    with path.open("wb") as file:
        mx.save_safetensors(file, arrays, {"format": "pt"})


def matmul(size: int, device: Device, settings: DeviceSettings) -> Callable[[], object]:
    matrix = mx.ones((size, size), DTYPES[device.precision])
    return lambda: mx.eval(matrix @ matrix)


def number(scalar: mx.array) -> float:
    return cast(float, scalar.item())
