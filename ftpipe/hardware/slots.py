"""Giving each of several trials that run at once its own share of the GPUs and cores."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from ftpipe.hardware.table import ACCELERATORS

# Held for as long as the process lives, since it cannot let go of a GPU that it has used.
_held: list[FileLock] = []


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def take_slot(folder: Path, slots: int, cores: list[int], accelerators: dict[str, int]) -> str:
    """Narrow this process to its share, and say what that is. `accelerators` counts those of each kind."""
    slot = _free_slot(folder, slots)
    own = _share(cores, slot, slots)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(own))
    unit = "core"
    for kind, number in accelerators.items():
        unit, own = ACCELERATORS[kind].noun, _share(list(range(number)), slot, slots)
        ACCELERATORS[kind].show_only(own)
    return f"{unit} {own[0]}" if len(own) == 1 else f"{unit}s {own[0]} to {own[-1]}"


@cache
def _free_slot(folder: Path, slots: int) -> int:
    # A process that joblib is replacing may still hold its slot for a moment.
    while True:
        for slot in range(slots):
            with suppress(Timeout):
                lock = FileLock(folder / f"slot-{slot}.lock", thread_local=False)
                lock.acquire(timeout=0)
                _held.append(lock)
                return slot
        time.sleep(0.1)


def _share(units: list[int], slot: int, slots: int) -> list[int]:
    """Return a slot's share. Shares are equal, so that trials' times can be compared."""
    each = len(units) // slots
    return units[slot * each : (slot + 1) * each] if each else [units[slot % len(units)]]
