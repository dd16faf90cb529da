"""How much room exports need, told from the headers of the base's files."""

import math
import shutil
from collections import Counter
from pathlib import Path

from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.files import weight_files
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import size

# How many 4-bit weights a stored element holds.
_PACKED = {"U8": 2, "U32": 8}


def parameter_count(folder: Path) -> int:
    from safetensors import safe_open

    total = 0
    for path in weight_files(folder):
        with safe_open(path, "np") as file:
            for stored in map(file.get_slice, file.keys()):
                total += math.prod(stored.get_shape()) * _PACKED.get(stored.get_dtype(), 1)
    return total


def check_room(needs: list[tuple[Path, int]]) -> None:
    """Folders, which need not exist yet, with the bytes that will be written to each."""
    disks = [(nearest_existing(folder), amount) for folder, amount in needs]
    totals: Counter[int] = Counter()
    for place, amount in disks:
        totals[place.stat().st_dev] += amount
    for place, _ in disks:
        needed, free = totals[place.stat().st_dev], shutil.disk_usage(place).free
        if needed > free:
            raise InputError(
                f"The exports need {size(needed)} on the disk of {place}, which has {size(free)} free. "
                "Free some space, point cache= and output= at a larger disk, or name fewer export.formats."
            )


def nearest_existing(folder: Path) -> Path:
    return next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())


def export_bytes(name: str, parameters: int, settings: ExportSettings, precision: str) -> int:
    if name == "merged":
        return parameters * (4 if (settings.precision or precision) == "fp32" else 2)
    from ftpipe.exporters.gguf.export import gguf_bytes

    return gguf_bytes(parameters, settings)
