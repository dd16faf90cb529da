"""Writes a safetensors file one tensor at a time. The library's own writer needs all tensors in memory."""

import ctypes
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

# Each type's name in torch, and its width in bytes.
TYPES = {
    "F32": ("float32", 4),
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
_TYPE_NAMES = {f"torch.{in_torch}": name for name, (in_torch, _) in TYPES.items()}


def write_tensors(path: Path, blanks: Mapping[str, Any], make: Callable[[str], Any]) -> None:
    """Write a safetensors file, calling `make(name)` for one tensor at a time. `blanks` gives shapes and dtypes."""
    with path.open("wb") as file:
        file.writelines(file_content(blanks, make, {}))


def file_content(blanks: Mapping[str, Any], make: Callable[[str], Any], metadata: dict[str, str]) -> Iterator[Any]:
    """Yield a safetensors file's bytes in chunks. Each chunk is valid only until the next is requested."""
    kinds = {name: (_TYPE_NAMES[str(each.dtype)], each.shape) for name, each in blanks.items()}
    header, names = header_of(kinds, metadata)
    yield header
    for name in names:
        tensor = make(name).cpu().contiguous()
        if tensor.numel():
            yield memory_of(tensor)


def header_of(kinds: Mapping[str, tuple[str, Sequence[int]]], metadata: dict[str, str]) -> tuple[bytes, list[str]]:
    """Return the safetensors header for these dtypes and shapes, and the order in which to write the tensors."""
    # The widest types come first, so that every tensor is aligned.
    names = sorted(kinds, key=lambda name: -TYPES[kinds[name][0]][1])
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        kind, shape = kinds[name]
        start, end = end, end + math.prod(shape) * TYPES[kind][1]
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, names


def memory_of(tensor: Any) -> memoryview:
    """Return the bytes of a contiguous tensor in main memory, without a copy."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
