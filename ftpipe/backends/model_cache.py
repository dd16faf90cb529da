"""Keeps one loaded base model in memory, so that a sweep's trials in one process load it only once."""

from collections.abc import Callable, Hashable
from typing import Any

from ftpipe.hardware.memory import release_memory

_kept: dict[Hashable, Any] = {}


def cached_base_model(key: Hashable, load: Callable[[], Any]) -> Any:
    if key not in _kept:
        clear_model_cache()
        _kept[key] = load()
    return _kept[key]


def clear_model_cache() -> None:
    if _kept:
        _kept.clear()
        release_memory()
