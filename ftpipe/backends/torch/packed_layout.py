"""Describes which tokens of a packed batch belong to which sequence, for training and for decoding.

Rows are stored as a prefix tree. A segment is one node of that tree: a run of tokens that one or more rows share.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.tensor_ops import to_device
from ftpipe.data.sequences import Spans
from ftpipe.training.prefix_tree import Ids, Segment

# For each layer, what a prefix passes to its continuations: keys and values, or a recurrent layer's two states.
LayerStates = dict[nn.Module, tuple[Tensor, Tensor]]
# The (start, end) offsets of runs of tokens.
Runs = tuple[tuple[int, int], ...]
Derived = TypeVar("Derived")


class Content(NamedTuple):
    tokens: np.ndarray
    spans: Spans


class HeldPrefix(NamedTuple):
    """The keys, values and recurrent states of a shared prefix, computed in an earlier micro-batch."""

    length: int
    states: LayerStates
    position_shift: int


class AttentionOptions(NamedTuple):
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
    """Describes a packed micro-batch as runs of tokens ("segments"), each with the prefixes that it attends to."""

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

    @staticmethod
    def of(
        segments: Sequence[Segment], held: Sequence[HeldPrefix], device: torch.device, kept: LayerStates | None
    ) -> "PackedLayout":
        """Build a packed micro-batch's layout from its token runs and the already computed prefixes in `held`."""
        # `held` is one chain of prefixes, root first.
        numbers = {segment: at for at, segment in enumerate(segments, len(held))}
        paths = [[*range(len(held)), *(numbers[seen] for seen in each.path() if seen in numbers)] for each in segments]
        lengths = [prefix.length for prefix in held] + [len(each.tokens) for each in segments]
        layout = PackedLayout(lengths, paths, device, [prefix.states for prefix in held], kept)
        layout.contents = [Content(each.tokens, each.spans) for each in segments]
        layout.shifts.update(enumerate(prefix.position_shift for prefix in held))
        return layout

    def places_of(self, segment: int) -> Ids:
        """Return the indices in the packed batch of the token run numbered `segment`."""
        return np.arange(self.offsets[segment], self.offsets[segment + 1])

    @cached_property
    def own_lengths(self) -> list[int]:
        return self.lengths[len(self.inherited) :]

    @cached_property
    def offsets(self) -> list[int]:
        """Return where each run of tokens starts in the packed batch, followed by the total token count."""
        return [0, *accumulate(self.own_lengths)]

    @cached_property
    def starts(self) -> list[int]:
        """Return the position id at which each run of tokens starts, which is the total length of its prefixes."""
        return [sum(self.lengths[seen] for seen in path[:-1]) for path in self.paths]

    @cached_property
    def longest(self) -> int:
        return max(start + length for start, length in zip(self.starts, self.own_lengths, strict=True))

    @cached_property
    def positions(self) -> np.ndarray:
        return np.concatenate([at + np.arange(n) for at, n in zip(self.starts, self.own_lengths, strict=True)])

    @cached_property
    def parents(self) -> list[int | None]:
        """Return the index of each token run's immediate prefix, or None if it has none in this micro-batch."""
        first = len(self.inherited)
        return [path[-2] - first if len(path) > 1 and path[-2] >= first else None for path in self.paths]

    def once(self, derive: Callable[..., Derived], *options: Hashable) -> Derived:
        """Return `derive(self, *options)`, cached so that all layers of a forward pass share one result."""
        if (key := (derive, *options)) not in self._derived:
            self._derived[key] = derive(self, *options)
        derived: Derived = self._derived[key]
        return derived


class DecodeLayout(PackedLayout):
    """Describes one decoding step, in which each sequence has one new token that attends to its KV cache."""

    def __init__(
        self, cache: LayerStates, prefix: LayerStates, lengths: list[int], width: int, known: int, device: torch.device
    ) -> None:
        """Describe a decoding step for sequences that share a cached `prefix` of `known` tokens."""
        # Each sequence has `lengths[slot]` more tokens in `cache`. Attention reads the first `width` positions there.
        super().__init__([1] * len(lengths), [[slot] for slot in range(len(lengths))], device, [])
        self.starts = [known + length for length in lengths]
        self._cache, self._prefix, self._width, self._known = cache, prefix, width, known
        self._places = np.array(lengths)

    def states(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """Return a recurrent layer's convolution and recurrent states, one row per sequence, to be updated in place."""
        first, second = self._cache[module]
        return first[: len(self.starts)], second[: len(self.starts)]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Write the new keys and values to the KV cache, and return the attention output for the new tokens."""
        scale, window, chunk, softcap, sinks = options
        (keys, values), slots = self._cache[module], len(self.starts)
        for cached, new in ((keys, key), (values, value)):
            # On a Gaudi, assigning by index or to a strided view would copy the layer's whole cache.
            _, heads, capacity, size = cached.shape
            rows = self.once(DecodeLayout._new_rows, heads, capacity)
            cached.view(-1, size).index_copy_(0, rows, new.reshape(-1, size))
        keys, values = keys[:slots, :, : self._width], values[:slots, :, : self._width]
        # The heads that share a key head stand in place of tokens, so no key is repeated.
        query = query.reshape(slots, keys.shape[1], -1, query.shape[-1])
        mask = self.once(DecodeLayout._mask, window, chunk, query.dtype)
        if not (self._known or softcap or sinks is not None):
            output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return output.reshape(slots, -1, output.shape[-1])
        query = query * scale
        # In this order the product is a third quicker on a CPU.
        scores = (keys @ query.mT).mT
        if self._known:
            # All slots meet the prefix in one product.
            prefix_keys, prefix_values = self._prefix[module]
            scores = torch.cat([_by_slot(_by_head(query) @ prefix_keys.mT, slots), scores], -1)
        scores = (torch.tanh(scores.float() / softcap) * softcap if softcap else scores.float()).add_(mask)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, *query.shape[1:3], 1).expand(slots, -1, -1, -1)], -1)
        weights = scores.softmax(-1).to(values.dtype)
        output = weights[..., self._known : self._known + self._width] @ values
        if self._known:
            output += _by_slot(_by_head(weights[..., : self._known]) @ prefix_values, slots)
        return output.reshape(slots, -1, output.shape[-1])

    def _new_rows(self, heads: int, capacity: int) -> Tensor:
        """Return the row indices at which to write the new tokens into a layer's flattened KV cache."""
        firsts = np.arange(len(self._places) * heads) * capacity
        return to_device(firsts + self._places.repeat(heads), self.device)

    def _mask(self, window: int | None, chunk: int | None, dtype: torch.dtype) -> Tensor:
        own, seen = np.array(self.starts)[:, None], np.arange(self._known + self._width)
        first = np.maximum(own - window + 1 if window else 0, own - own % chunk if chunk else 0)
        mask = np.where((first <= seen) & (seen <= own), 0, -np.inf).astype(np.float32)
        return to_device(mask[:, None, None], self.device).to(dtype)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _by_slot(tensor: Tensor, slots: int) -> Tensor:
    return tensor.unflatten(1, (slots, -1)).transpose(0, 1)
