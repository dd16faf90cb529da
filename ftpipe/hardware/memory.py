"""Main memory, and giving memory back."""

import ctypes
import gc
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def free_main_memory() -> int:
    available = psutil.virtual_memory().available
    # In a container, psutil sees the host's memory.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def release_memory() -> None:
    """Free the memory of dropped models, which hold reference cycles."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()
    # glibc was told to keep freed memory, and the next model would not fit into the gaps that this one leaves.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def peak_main_memory() -> int:
    """Return this process's peak since it started."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
