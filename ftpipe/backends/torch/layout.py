"""Where the segments of a packed micro-batch lie, and which earlier ones each continues."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ftpipe.data.sequences import Spans

# What each layer carries from a prefix to its continuations: keys and values, or a recurrent layer's two states.
LayerStates = dict[nn.Module, tuple[Tensor, Tensor]]
# Each run's first token, and the one after its last.
Runs = tuple[tuple[int, int], ...]
Derived = TypeVar("Derived")


class Content(NamedTuple):
    tokens: np.ndarray
    spans: Spans


class AttentionOptions(NamedTuple):
    """One attention layer's settings."""

    scale: float
    # The sliding window, and the size of the chunks that attention stays within (Llama 4), in tokens.
    window: int | None
    chunk: int | None
    softcap: float | None
    # A learned score for each head, which joins the softmax and has no value (gpt-oss).
    sinks: Tensor | None


class CannotPack(Exception):
    """The model mixes tokens in a way that cannot be kept within a row."""


@dataclass
class PackedLayout:
    # Of the prefixes that earlier micro-batches left, then of this one's own segments.
    lengths: list[int]
    # For each of this micro-batch's segments, the numbers of those that it sees, its own last.
    paths: list[list[int]]
    device: torch.device
    inherited: list[LayerStates]
    # Filled with what this micro-batch carries on, where later ones need it. It then has one segment.
    kept: LayerStates | None = None
    # The head sizes for which the flash kernel has passed its trial.
    flash_sizes: frozenset[int] = frozenset()
    # The packed tokens that a prediction is made from, where the last block may skip the others.
    predicting: Tensor | None = None
    # Of the own segments. FSDP searches a layout's fields, and would follow a Segment's own links for ever.
    contents: Sequence[Content] = ()
    # By a segment's number, how far images have moved the rotary position that follows it from its place in the row.
    shifts: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    # For each own segment, the runs of its tokens that also see the later ones of their run.
    two_way: list[Runs] = field(default_factory=list)
    layers_seen: set[nn.Module] = field(default_factory=set)
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def own_lengths(self) -> list[int]:
        return self.lengths[len(self.inherited) :]

    @cached_property
    def offsets(self) -> list[int]:
        """Return where each own segment begins among the packed tokens, and last their number."""
        return [0, *accumulate(self.own_lengths)]

    @cached_property
    def starts(self) -> list[int]:
        """Return the position of each own segment's first token in its rows."""
        return [sum(self.lengths[seen] for seen in path[:-1]) for path in self.paths]

    @cached_property
    def longest(self) -> int:
        return max(start + length for start, length in zip(self.starts, self.own_lengths, strict=True))

    @cached_property
    def positions(self) -> np.ndarray:
        """Return each packed token's position in its rows."""
        return np.concatenate([at + np.arange(n) for at, n in zip(self.starts, self.own_lengths, strict=True)])

    @cached_property
    def parents(self) -> list[int | None]:
        """Return the own segment that each continues. The others begin a row, or continue the last inherited prefix."""
        first = len(self.inherited)
        return [path[-2] - first if len(path) > 1 and path[-2] >= first else None for path in self.paths]

    def once(self, derive: Callable[..., Derived], *options: Hashable) -> Derived:
        """Return `derive(self, *options)`, which is worked out once for all layers."""
        if (key := (derive, *options)) not in self._derived:
            self._derived[key] = derive(self, *options)
        derived: Derived = self._derived[key]
        return derived


class DecodeLayout(PackedLayout, ABC):
    """While generating: each segment is one token, and all that precedes it is in a cache."""

    @abstractmethod
    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Write the new keys and values to the KV cache, and return the attention output for the new tokens."""

    @abstractmethod
    def states(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """Return a recurrent layer's two states, with a row for each token. They are to be changed in place."""
