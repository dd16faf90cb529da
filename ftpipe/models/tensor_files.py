"""Writing a safetensors file one tensor at a time. The library's own writer needs them all in memory."""

import ctypes
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TYPE_NAMES = {
    "torch.float32": "F32",
    "torch.bfloat16": "BF16",
    "torch.float16": "F16",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}


def write_tensors(path: Path | None, blanks: dict[str, Any], make: Callable[[str], Any]) -> None:
    """Write tensors one at a time, with the shapes and dtypes of `blanks`. With no path, only make them."""
    # The widest types come first, so that every tensor is aligned.
    names = sorted(blanks, key=lambda name: -blanks[name].element_size())
    if path is None:
        for name in names:
            make(name)
        return
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        blank = blanks[name]
        start, end = end, end + blank.nbytes
        header[name] = {
            "dtype": _TYPE_NAMES[str(blank.dtype)],
            "shape": list(blank.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor = make(name).cpu().contiguous()
            if tensor.numel():
                file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
