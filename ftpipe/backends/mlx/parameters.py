"""Trainable weights by their checkpoint names, which are those of transformers and peft."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from ftpipe.backends.job import Job
from ftpipe.backends.mlx.arrays import Arrays


def trainable_dtype(job: Job) -> mx.Dtype:
    return mx.float32 if job.settings.master_weights else mx.bfloat16


class Parameters:
    def __init__(self) -> None:
        # The module that holds each, and its key there.
        self._places: dict[str, tuple[Any, str]] = {}

    def add(self, name: str, module: Any, key: str) -> None:
        self._places[name] = module, key

    def read(self, prefix: str = "") -> Arrays:
        return {name: module[key] for name, (module, key) in self._places.items() if name.startswith(prefix)}

    def write(self, values: Arrays) -> None:
        for name, value in values.items():
            module, key = self._places[name]
            module[key] = value

    @contextmanager
    def replaced(self, values: Arrays) -> Iterator[None]:
        before = {name: module[key] for name in values for module, key in [self._places[name]]}
        self.write(values)
        try:
            yield
        finally:
            self.write(before)

    def as_argument(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function with weights as its first argument, since MLX differentiates by arguments only."""

        def with_weights(values: Arrays, *arguments: Any) -> Any:
            with self.replaced(values):
                return function(*arguments)

        return with_weights
