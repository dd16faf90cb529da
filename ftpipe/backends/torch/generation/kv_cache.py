"""The KV cache, prefill and decoding steps for continuous batching with torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.mixers.packing import replaceable_attention
from ftpipe.backends.torch.packed_layout import Content, DecodeLayout, HeldPrefix, LayerStates, PackedLayout
from ftpipe.backends.torch.tensor_ops import to_device
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.training.generation_options import Prompts
from ftpipe.training.micro_batch_planner import bucket
from ftpipe.training.prefix_tree import Ids, build_forest

_SMALLEST_GROWTH = 64
# Of the free memory. The cache is held twice while it grows, and prompts that wait for a slot have their own.
_SHARE_FOR_THE_CACHE = 0.4
_STATIC_SPACING = 64
# Takes packed tokens and their layout, and returns the logits that follow the tokens at some places.
PackedForward = Callable[[Ids, PackedLayout, Ids], Tensor]
# A layer, and which of the two tensors that it carries.
_Part = tuple[nn.Module, int]


class Prefilled(NamedTuple):
    """One prompt's KV cache and recurrent states after prefill."""

    length: int
    # One for each of the cache's stacks.
    stacks: list[Tensor]
    # How far the prompt's spans have moved the rotary positions that follow it.
    shift: int


class SlotCache:
    """The KV cache and recurrent states of all the sequences being decoded, one per slot, updated in place.

    Tensors of equal shape are stacked across layers, so that filling a slot takes one or two copies instead of two per
    layer. Keys and values are (layers, slots, heads, tokens, size), and a recurrent state is (layers, slots, ...).
    """

    def __init__(self, attention_layers: set[nn.Module], prefix: LayerStates, *, has_static_shapes: bool) -> None:
        self._attention_layers, self._has_static_shapes = attention_layers, has_static_shapes
        # Held once for all slots, as (heads, tokens, size).
        self.prefix: LayerStates = {
            module: (keys.transpose(0, 1).contiguous(), values.transpose(0, 1).contiguous())
            for module, (keys, values) in prefix.items()
            if module in attention_layers
        }
        # Each layer's views of the stacks.
        self.layers: LayerStates = {}
        self.lengths: list[int] = []
        self.shifts: list[int] = []
        # For each stack: whether it has a dimension for tokens, and the layers' tensors that it holds.
        self._groups: list[tuple[bool, list[_Part]]] = []
        self._stacks: list[Tensor] = []
        self._capacity = self._longest = 0

    def cut(self, kept: LayerStates, tokens: Sequence[Ids]) -> list[list[Tensor]]:
        """Split the KV cache of a packed prefill into one per prompt, given each prompt's indices in `tokens`."""
        self._groups = self._groups or self._grouped(kept)
        stacks = [torch.stack([kept[module][which] for module, which in parts]) for _, parts in self._groups]

        def own(places: Tensor) -> list[Tensor]:
            pairs = zip(self._groups, stacks, strict=True)
            return [each.index_select(1, places).transpose(1, 2) if has else each for (has, _), each in pairs]

        return [own(to_device(each, stacks[0].device)) for each in tokens]

    def bytes_per_slot(self, example: Prefilled, tokens: int) -> int:
        pairs = zip(self._groups, example.stacks, strict=True)
        return sum(each.nbytes // each.shape[2] * tokens if has else each.nbytes for (has, _), each in pairs)

    def open(self, count: int, example: Prefilled, longest: int) -> None:
        self.lengths, self.shifts, self._longest = [0] * count, [0] * count, longest
        for (has_tokens, _), each in zip(self._groups, example.stacks, strict=True):
            blank = each[:, :, :0] if has_tokens else each
            self._stacks.append(each.new_zeros(len(each), count, *blank.shape[1:]))

    def place(self, slot: int, prefilled: Prefilled) -> None:
        for at, ((has_tokens, _), own) in enumerate(zip(self._groups, prefilled.stacks, strict=True)):
            if has_tokens:
                self.make_room(own.shape[2])
            stack = self._stacks[at]
            if self._has_static_shapes:
                # A Gaudi compiles a graph for each size and offset of a view. So whole slots are copied, by index.
                padded = functional.pad(own, (0, 0, 0, self._capacity - own.shape[2])) if has_tokens else own
                stack.index_copy_(1, _as_index(slot, stack), padded[:, None])
            elif has_tokens:
                stack[:, slot, :, : own.shape[2]] = own
            else:
                stack[:, slot] = own
        self.lengths[slot], self.shifts[slot] = prefilled.length, prefilled.shift

    def move(self, source: int, target: int) -> None:
        length, pairs = self.lengths[source], zip(self._groups, self._stacks, strict=True)
        if self._has_static_shapes:
            stacks = [each.index_select(1, _as_index(source, each))[:, 0] for each in self._stacks]
        else:
            stacks = [each[:, source, :, :length] if has else each[:, source] for (has, _), each in pairs]
        self.place(target, Prefilled(length, stacks, self.shifts[source]))

    def make_room(self, tokens: int) -> None:
        """Grow the KV cache to hold at least `tokens` tokens per sequence."""
        # By doubling, since most answers end long before their limit.
        if tokens <= self._capacity:
            return
        more = max(min(2 * tokens + _SMALLEST_GROWTH, self._longest), tokens) - self._capacity
        self._capacity += more
        self.layers.clear()
        views: dict[_Part, Tensor] = {}
        for at, (has_tokens, parts) in enumerate(self._groups):
            if has_tokens:
                # Masked positions must hold finite numbers.
                self._stacks[at] = functional.pad(self._stacks[at], (0, 0, 0, more)).contiguous()
            views.update(zip(parts, self._stacks[at].unbind(), strict=True))
        self.layers.update({module: (views[module, 0], views[module, 1]) for module, _ in views})

    def _grouped(self, example: LayerStates) -> list[tuple[bool, list[_Part]]]:
        groups: dict[tuple[bool, torch.Size, torch.dtype], list[_Part]] = {}
        for module, pair in example.items():
            has_tokens = module in self._attention_layers
            for which, each in enumerate(pair):
                shape = each.shape[1:] if has_tokens else each.shape
                groups.setdefault((has_tokens, shape, each.dtype), []).append((module, which))
        return [(has_tokens, parts) for (has_tokens, _, _), parts in groups.items()]


def _as_index(slot: int, stack: Tensor) -> Tensor:
    return to_device(np.array([slot]), stack.device)


class TorchSlots:
    """Continuous batching for a torch model. Prompts are packed for prefill, with shared prefixes computed once."""

    def __init__(
        self, engine: Engine, forward: PackedForward, reads_one_by_one: bool, prefix: Prompt, most: int, longest: int
    ) -> None:
        self._forward, self._reads_one_by_one, self._known = forward, reads_one_by_one, len(prefix)
        self._device, self._free_bytes = engine.hardware.device, engine.free_bytes
        self._has_static_shapes = engine.job.has_static_shapes
        self.count, self._longest = most, self._padded(longest)
        self.prefill_tokens = engine.job.settings.max_tokens or engine.job.device.type.enough_tokens
        self._held: list[HeldPrefix] = []
        states: LayerStates = {}
        if prefix:
            content = Content(np.array(prefix.ids), prefix.spans)
            layout = PackedLayout([len(prefix)], [[0]], self._device, [], states, contents=[content])
            forward(content.tokens, layout, np.array([0]))
            self._held = [HeldPrefix(len(prefix), states, layout.shifts[0])]
        attention_layers = set(replaceable_attention(engine.root.model))
        self._cache = SlotCache(attention_layers, states, has_static_shapes=self._has_static_shapes)

    def prefill(self, prompts: Prompts) -> tuple[Tensor, list[Prefilled]]:
        batches = [[each] for each in prompts] if self._reads_one_by_one else [prompts]
        parts = [self._prefill(batch) for batch in batches]
        return torch.cat([logits for logits, _ in parts]), [each for _, own in parts for each in own]

    def place(self, slot: int, prefilled: Prefilled) -> None:
        self._cache.place(slot, prefilled)

    def move(self, source: int, target: int) -> None:
        self._cache.move(source, target)

    def step(self, tokens: Sequence[int]) -> Tensor:
        cache, used = self._cache, len(tokens)
        idle = self._padded_slots(used) - used
        lengths = cache.lengths[:used] + [0] * idle
        width = self._padded(max(lengths) + 1)
        cache.make_room(width)
        cache.lengths[:used] = [length + 1 for length in lengths[:used]]
        step = DecodeLayout(cache.layers, cache.prefix, lengths, width, self._known, self._device)
        step.positions += cache.shifts[: len(lengths)]
        return self._forward(np.pad(tokens, (0, idle)), step, np.arange(len(lengths)))[:used]

    def _prefill(self, prompts: Prompts) -> tuple[Tensor, list[Prefilled]]:
        # As rows whose one label follows the prompt.
        padded = [(np.pad(each.ids, (0, self._padded(len(each)) + 1 - len(each))), each.spans) for each in prompts]
        rows = [TokenSequence(ids, np.arange(len(ids)) == len(ids) - 1, spans=own) for ids, own in padded]
        forest = build_forest(rows, share=True, owners=[(row, 0) for row in range(len(rows))])
        segments = [segment for tree in forest for segment in tree.with_descendants()]
        kept: LayerStates = {}
        layout, held = PackedLayout.of(segments, self._held, self._device, kept), len(self._held)
        last_segments = {row: at for at, segment in enumerate(segments) for row in segment.owners[0].tolist()}
        paths = [layout.paths[last_segments[row]] for row in range(len(rows))]
        places = [np.concatenate([layout.places_of(at - held) for at in path[held:]]) for path in paths]
        last = np.array([own[len(prompt) - 1] for own, prompt in zip(places, prompts, strict=True)])
        logits = self._forward(np.concatenate([each.tokens for each in segments]), layout, last)
        parts = zip(prompts, self._cache.cut(kept, places), paths, strict=True)
        prefilled = [Prefilled(len(prompt), stacks, layout.shifts[path[-1]]) for prompt, stacks, path in parts]
        if not self._cache.lengths:
            self._open_cache(prefilled[0])
        return logits, prefilled

    def _open_cache(self, example: Prefilled) -> None:
        """Allocate the KV cache for as many sequences as fit in memory, estimating their size from `example`."""
        room = self._free_bytes() * _SHARE_FOR_THE_CACHE // self._cache.bytes_per_slot(example, self._longest)
        self.count = max(min(self.count, int(room)), 1)
        if self._padded_slots(self.count) > max(room, 1):
            self.count = self._padded_slots(self.count) // 2
        self._cache.open(self._padded_slots(self.count), example, self._longest)

    def _padded(self, length: int) -> int:
        return bucket(-(-length // _STATIC_SPACING) * _STATIC_SPACING) if self._has_static_shapes else length

    def _padded_slots(self, count: int) -> int:
        """Round a decoding batch size up to a power of two if the run uses static shapes."""
        return 1 << (count - 1).bit_length() if self._has_static_shapes else count
