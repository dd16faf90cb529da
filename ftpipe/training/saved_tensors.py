"""A checkpoint's tensors, from one file or from the parts that several ranks wrote.

A part is a safetensors file of flat slices. Its metadata gives each one's whole shape, and where in that it starts.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ftpipe.models.safetensors_writer import TYPES, header_of
from ftpipe.pipeline.errors import FtpipeError

SLICES = "slices"


def part_name(file: str, rank: int) -> str:
    return f"{Path(file).stem}-{rank:05}.safetensors"


def parts_of(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{path.stem}-*.safetensors"))


class _Stored(NamedTuple):
    # In bytes: where it lies in the whole tensor, how long it is, and where it lies in its file.
    start: int
    length: int
    offset: int
    path: Path


class SavedTensors:
    def __init__(self, path: Path) -> None:
        """Read the headers of this file, or else those of its parts."""
        self.kinds: dict[str, tuple[str, list[int]]] = {}
        self._path, self._slices = path, dict[str, list[_Stored]]()
        for each in [path] if path.exists() else parts_of(path):
            with each.open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(size))
            places = json.loads((header.pop("__metadata__", None) or {}).get(SLICES, "{}"))
            for name, entry in header.items():
                (shape, start), (first, end) = places.get(name, (entry["shape"], 0)), entry["data_offsets"]
                self.kinds[name] = entry["dtype"], shape
                stored = _Stored(start * self._width(name), end - first, 8 + size + first, each)
                self._slices.setdefault(name, []).append(stored)

    def read_into(self, buffer: memoryview, name: str, start: int) -> None:
        """Fill the buffer with a tensor's numbers from the `start`-th on. No other byte is read."""
        first, filled = start * self._width(name), 0
        for stored in self._slices[name]:
            low, high = max(first, stored.start), min(first + len(buffer), stored.start + stored.length)
            if low < high:
                with stored.path.open("rb") as file:
                    file.seek(stored.offset + low - stored.start)
                    filled += file.readinto(buffer[low - first : high - first])
        if filled != len(buffer):
            raise FtpipeError(f"The checkpoint {self._path.parent} holds only some of {name}. Delete it to go on.")

    def as_one_file(self) -> Iterator[bytes | bytearray]:
        header, names = header_of(self.kinds, {})
        yield header
        for name in names:
            whole = bytearray(math.prod(self.kinds[name][1]) * self._width(name))
            self.read_into(memoryview(whole), name, 0)
            yield whole

    def _width(self, name: str) -> int:
        return TYPES[self.kinds[name][0]][1]
