"""Measures free and peak host memory, and releases the memory of unloaded models."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups v2 and v1: the file with the limit, and the memory.stat field for memory that cannot be reclaimed.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_main_memory() -> int:
    # In a container or a Slurm job, psutil sees the host's memory.
    return min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the bytes left under the memory limit of each of this process's cgroups, counting page cache as free."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        (limit, used), own = _CGROUP_FILES[controllers], Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):
                figures = (folder / "memory.stat").read_text().split()
                yield int((folder / limit).read_text()) - int(figures[figures.index(used) + 1])


def release_memory() -> None:
    """Collect garbage, empty torch's and MLX's device caches, and return freed host memory to the system."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()
    # glibc was told to keep freed memory, and the next model would not fit into the gaps that this one leaves.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def peak_main_memory() -> int:
    """Return this process's peak resident memory in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
