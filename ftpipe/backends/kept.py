"""The base model that a sweep's trials in one process share, so that it is loaded once."""

from collections.abc import Callable, Hashable
from typing import Any

from ftpipe.hardware.memory import release_memory

_kept: dict[Hashable, Any] = {}


def kept_base(key: Hashable, load: Callable[[], Any]) -> Any:
    if key not in _kept:
        forget_base()
        _kept[key] = load()
    return _kept[key]


def forget_base() -> None:
    if _kept:
        _kept.clear()
        release_memory()
