"""`PackedLayout`: where each segment of the prefix tree lies in a packed micro-batch, and which prefixes it follows."""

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

# For each layer, what a prefix passes to its continuations: keys and values, or a recurrent layer's two states.
LayerStates = dict[nn.Module, tuple[Tensor, Tensor]]
# The (start, end) offsets of runs of tokens.
Runs = tuple[tuple[int, int], ...]
Derived = TypeVar("Derived")


class Content(NamedTuple):
    tokens: np.ndarray
    spans: Spans


class AttentionOptions(NamedTuple):
    """The settings of one attention layer that its kernels need."""

    scale: float
    # The sliding window, and the size of the chunks that attention stays within (Llama 4), in tokens.
    window: int | None
    chunk: int | None
    softcap: float | None
    # A learned score for each head, which joins the softmax and has no value (gpt-oss).
    sinks: Tensor | None


class CannotPack(Exception):
    """Raised when a model has a layer that would leak information between packed sequences."""


@dataclass
class PackedLayout:
    """The segments of the prefix tree in one packed micro-batch, with their lengths, positions and prefixes."""

    # Token counts: first of the prefixes from earlier micro-batches, then of this micro-batch's own segments.
    lengths: list[int]
    # For each own segment, the indices in `lengths` of its prefixes, and last of itself.
    paths: list[list[int]]
    device: torch.device
    inherited: list[LayerStates]
    # If later micro-batches continue this one, which then has one segment, the layers store their states here.
    kept: LayerStates | None = None
    # The head sizes for which the flash kernel has passed its trial.
    flash_sizes: frozenset[int] = frozenset()
    # The indices of the packed tokens that predict a label, if the last block may skip the others.
    predicting: Tensor | None = None
    # The own segments' tokens. Not the Segments themselves, whose cyclic links FSDP would follow forever.
    contents: Sequence[Content] = ()
    # By a segment's number, how far spans have moved the rotary position that follows it from its place in the row.
    shifts: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    # For each own segment, the runs of tokens that attend to each other in both directions.
    two_way: list[Runs] = field(default_factory=list)
    layers_seen: set[nn.Module] = field(default_factory=set)
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def own_lengths(self) -> list[int]:
        return self.lengths[len(self.inherited) :]

    @cached_property
    def offsets(self) -> list[int]:
        """Return each segment's start index among the packed tokens, followed by the total token count."""
        return [0, *accumulate(self.own_lengths)]

    @cached_property
    def starts(self) -> list[int]:
        """Return the position of each segment's first token in its sequence, which is the length of its prefixes."""
        return [sum(self.lengths[seen] for seen in path[:-1]) for path in self.paths]

    @cached_property
    def longest(self) -> int:
        return max(start + length for start, length in zip(self.starts, self.own_lengths, strict=True))

    @cached_property
    def positions(self) -> np.ndarray:
        """Return the position id of each packed token."""
        return np.concatenate([at + np.arange(n) for at, n in zip(self.starts, self.own_lengths, strict=True)])

    @cached_property
    def parents(self) -> list[int | None]:
        """Return the index of each segment's parent in this micro-batch, or None if it has no parent here."""
        first = len(self.inherited)
        return [path[-2] - first if len(path) > 1 and path[-2] >= first else None for path in self.paths]

    def once(self, derive: Callable[..., Derived], *options: Hashable) -> Derived:
        """Return `derive(self, *options)`, cached so that all layers of a forward pass share one result."""
        if (key := (derive, *options)) not in self._derived:
            self._derived[key] = derive(self, *options)
        derived: Derived = self._derived[key]
        return derived


class DecodeLayout(PackedLayout, ABC):
    """The layout of one decoding step: each segment is one new token, and its earlier tokens are in the KV cache."""

    @abstractmethod
    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Write the new keys and values to the KV cache, and return the attention output for the new tokens."""

    @abstractmethod
    def states(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """Return a recurrent layer's convolution and recurrent states, one row per sequence, to be updated in place."""
