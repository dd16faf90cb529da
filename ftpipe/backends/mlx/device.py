"""Device selection, memory management and array I/O for MLX. The Metal code has not run on Apple hardware."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import cast

import mlx.core as mx
import numpy as np

from ftpipe.hardware.memory import free_main_memory
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.training.backend import Floats

_OUT_OF_MEMORY = ("malloc]", "bad_alloc", "insufficient memory", "outofmemory", "out of memory")
_MOST_CACHED_BYTES = 1 << 30
DTYPES = {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}
Arrays = dict[str, mx.array]


def hardware_name() -> str:
    if _is_metal():
        return str(mx.device_info()["device_name"])
    return f"{platform.machine()} {mx.default_device().type.name}"


def free_bytes() -> int:
    if not _is_metal():
        return free_main_memory()
    return int(mx.device_info()["max_recommended_working_set_size"]) - mx.get_active_memory()


def keep_resident() -> None:
    """Raise Metal's wired memory limit, so that macOS does not page the weights out between steps."""
    if _is_metal():
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def trim_cache() -> None:
    # MLX keeps freed buffers by size, and micro-batches differ in size, so most are never used again.
    if mx.get_cache_memory() > _MOST_CACHED_BYTES:
        mx.clear_cache()


def _is_metal() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def load_arrays(path: Path) -> Arrays:
    """Open a safetensors file lazily: each array is read from disk when it is first evaluated."""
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


def to_host(array: mx.array) -> Floats:
    return np.array(array.astype(mx.float32))
