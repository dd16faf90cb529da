"""Waiting for files that are in use. Windows neither moves nor deletes a file that is open or memory-mapped."""

import gc
import time
from collections.abc import Callable

# Access denied, sharing violation, lock violation and user-mapped file.
_IN_USE = (5, 32, 33, 1224)
_PAUSES = (0, 0.01, 0.05, 0.2, 0.5, 1, 2, 4)


def is_in_use(error: BaseException) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


def once_free(operation: Callable[[], object]) -> None:
    """Repeat the operation for a few seconds while a file is in use, as it is by a virus scanner after each write."""
    for pause in _PAUSES:
        try:
            operation()
            return
        except OSError as error:
            if not is_in_use(error):
                raise
        # A dropped model maps its files until its reference cycles are collected.
        gc.collect()
        time.sleep(pause)
    operation()
