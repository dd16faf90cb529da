"""The torch side of continuous batching: a KV cache of slots, packed prefill, and attention for decoding steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.torch.layout import AttentionOptions, Content, DecodeLayout, LayerStates, PackedLayout
from ftpipe.backends.torch.tensors import to_device
from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.training.planner import bucket
from ftpipe.training.prefix_tree import MIN_SHARED_TOKENS, Ids, build_forest
from ftpipe.training.sampling import Prompts

_SMALLEST_GROWTH = 64
# Of the free memory. The cache is held twice while it grows, and prompts that wait for a slot have their own.
_SHARE_FOR_THE_CACHE = 0.4
_STATIC_SPACING = _PREFIX_WORTH_HOLDING_APART = 64
# A layer, and which of the two tensors that it carries.
_Part = tuple[nn.Module, int]


class Prefilled(NamedTuple):
    """One prompt's KV cache and recurrent states after prefill."""

    length: int
    # One for each of the cache's stacks.
    stacks: list[Tensor]
    # How far the prompt's spans have moved the rotary positions that follow it.
    shift: int = 0


class SlotCache:
    """The KV cache and recurrent states of all slots, written in place.

    Layers' tensors of equal shape are stacked, so that filling a slot takes a copy or two, not two for each layer.
    Keys and values are (layers, slots, heads, tokens, size), and a recurrent state is (layers, slots, ...).
    """

    def __init__(
        self, example: LayerStates, attention_layers: set[nn.Module], prefix: LayerStates, *, has_static_shapes: bool
    ) -> None:
        self._has_static_shapes = has_static_shapes
        groups: dict[tuple[bool, torch.Size, torch.dtype], list[_Part]] = {}
        for module, pair in example.items():
            for which, each in enumerate(pair):
                has_tokens = module in attention_layers
                shape = each.shape[1:] if has_tokens else each.shape
                groups.setdefault((has_tokens, shape, each.dtype), []).append((module, which))
        self._groups = [(has_tokens, parts) for (has_tokens, _, _), parts in groups.items()]
        # Held once for all slots, as (heads, tokens, size).
        self.prefix = {
            module: [each.transpose(0, 1).contiguous() for each in pair]
            for module, pair in prefix.items()
            if module in attention_layers
        }
        self.lengths: list[int] = []
        self._stacks: list[Tensor] = []
        self._views: dict[_Part, Tensor] = {}
        self._capacity = self._longest = 0

    def __getitem__(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        return self._views[module, 0], self._views[module, 1]

    def cut(self, kept: LayerStates, tokens: Sequence[np.ndarray], lengths: Sequence[int]) -> list[Prefilled]:
        """Split a packed prefill's KV cache into one entry per prompt. `tokens` has each prompt's packed indices."""
        stacks = [torch.stack([kept[module][which] for module, which in parts]) for _, parts in self._groups]

        def own(places: Tensor) -> list[Tensor]:
            pairs = zip(self._groups, stacks, strict=True)
            return [each.index_select(1, places).transpose(1, 2) if has else each for (has, _), each in pairs]

        device = stacks[0].device
        return [Prefilled(length, own(to_device(each, device))) for each, length in zip(tokens, lengths, strict=True)]

    def bytes_per_slot(self, example: Prefilled, tokens: int) -> int:
        pairs = zip(self._groups, example.stacks, strict=True)
        return sum(each.nbytes // each.shape[2] * tokens if has else each.nbytes for (has, _), each in pairs)

    def open(self, count: int, example: Prefilled, longest: int) -> None:
        self.lengths, self._longest = [0] * count, longest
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
        self.lengths[slot] = prefilled.length

    def move(self, source: int, target: int) -> None:
        length, pairs = self.lengths[source], zip(self._groups, self._stacks, strict=True)
        if self._has_static_shapes:
            stacks = [each.index_select(1, _as_index(source, each))[:, 0] for each in self._stacks]
        else:
            stacks = [each[:, source, :, :length] if has else each[:, source] for (has, _), each in pairs]
        self.place(target, Prefilled(length, stacks))

    def make_room(self, tokens: int) -> None:
        """Grow each slot's KV cache to hold `tokens`, by doubling, since most answers end long before their limit."""
        if tokens <= self._capacity:
            return
        more = max(min(2 * tokens + _SMALLEST_GROWTH, self._longest), tokens) - self._capacity
        self._capacity += more
        self._views.clear()
        for at, (has_tokens, parts) in enumerate(self._groups):
            if has_tokens:
                # Masked positions must hold finite numbers.
                self._stacks[at] = functional.pad(self._stacks[at], (0, 0, 0, more)).contiguous()
            self._views.update(zip(parts, self._stacks[at].unbind(), strict=True))


def _as_index(slot: int, stack: Tensor) -> Tensor:
    return to_device(np.array([slot]), stack.device)


class SlotDecodeLayout(DecodeLayout):
    """The layout of one decoding step: one new token in each slot, which attends to that slot's cache."""

    def __init__(self, cache: SlotCache, lengths: list[int], width: int, known: int, device: torch.device) -> None:
        """A slot has `lengths[slot]` tokens after the `known` shared ones. Attention reads `width` of them."""
        super().__init__([1] * len(lengths), [[slot] for slot in range(len(lengths))], device, [])
        self.starts = [known + length for length in lengths]
        self._cache, self._width, self._known = cache, width, known
        self._places = np.array(lengths)

    def states(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        first, second = self._cache[module]
        return first[: len(self.starts)], second[: len(self.starts)]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        scale, window, chunk, softcap, sinks = options
        (keys, values), slots = self._cache[module], len(self.starts)
        for cached, new in ((keys, key), (values, value)):
            # A Gaudi writes in place only so. Assigning by index, or to a strided view, copies the layer's whole cache.
            _, heads, capacity, size = cached.shape
            cached.view(-1, size).index_copy_(
                0, self.once(SlotDecodeLayout._new_rows, heads, capacity), new.reshape(-1, size)
            )
        keys, values = keys[:slots, :, : self._width], values[:slots, :, : self._width]
        # The heads that share a key head stand in place of tokens, so no key is repeated.
        query = query.reshape(slots, keys.shape[1], -1, query.shape[-1])
        mask = self.once(SlotDecodeLayout._mask, window, chunk, query.dtype)
        if not (self._known or softcap or sinks is not None):
            output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return output.reshape(slots, -1, output.shape[-1])
        query = query * scale
        # In this order the product is a third quicker on a CPU.
        scores = (keys @ query.mT).mT
        if self._known:
            # All slots meet the prefix in one product.
            prefix_keys, prefix_values = self._cache.prefix[module]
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
        """Return the new tokens' rows in a layer's cache, viewed as (slots * heads * capacity, size)."""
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


@dataclass(frozen=True)
class SlotModel:
    # Takes packed tokens and their layout, and returns the logits that follow those at some places.
    forward: Callable[[Ids, PackedLayout, Ids], Tensor]
    device: torch.device
    attention_layers: set[nn.Module]
    is_recurrent: bool
    has_static_shapes: bool
    prefill_tokens: int
    free_bytes: Callable[[], int]

    @property
    def reads_one_by_one(self) -> bool:
        """Whether each prompt is prefilled alone, as recurrent layers and static shapes require."""
        return self.is_recurrent or self.has_static_shapes

    @property
    def shortest_prefix(self) -> int:
        """The shortest common prefix that is cached apart from the slots. A shorter one is quicker copied into each."""
        return MIN_SHARED_TOKENS if self.reads_one_by_one else _PREFIX_WORTH_HOLDING_APART


class TorchSlots:
    """The scheduler's `Slots` for a torch model. Prompts are prefilled packed, with shared prefixes computed once."""

    def __init__(self, model: SlotModel, prefix: Prompt, most: int, longest: int) -> None:
        self._model, self._known = model, len(prefix)
        self._longest = self._padded(longest)
        self.count, self.prefill_tokens = most, model.prefill_tokens
        self._prefix: LayerStates = {}
        # How far spans have shifted the rotary positions: after the prefix, and in each slot.
        self._shift, self._shifts = 0, [0] * self._padded_slots(most)
        if prefix:
            content = Content(np.array(prefix.ids), prefix.spans)
            layout = PackedLayout([len(prefix)], [[0]], model.device, [], self._prefix, contents=[content])
            model.forward(content.tokens, layout, np.array([0]))
            self._shift = layout.shifts[0]
        self._opened: SlotCache | None = None

    def prefill(self, prompts: Prompts) -> tuple[Tensor, list[Prefilled]]:
        batches = [[each] for each in prompts] if self._model.reads_one_by_one else [prompts]
        parts = [self._prefill(batch) for batch in batches]
        return torch.cat([logits for logits, _ in parts]), [each for _, own in parts for each in own]

    def place(self, slot: int, prefilled: Prefilled) -> None:
        self._cache.place(slot, prefilled)
        self._shifts[slot] = prefilled.shift

    def move(self, source: int, target: int) -> None:
        self._cache.move(source, target)
        self._shifts[target] = self._shifts[source]

    def step(self, tokens: Sequence[int]) -> Tensor:
        cache, used = self._cache, len(tokens)
        idle = self._padded_slots(used) - used
        lengths = cache.lengths[:used] + [0] * idle
        cache.make_room(width := self._padded(max(lengths) + 1))
        cache.lengths[:used] = [length + 1 for length in lengths[:used]]
        step = SlotDecodeLayout(cache, lengths, width, self._known, self._model.device)
        step.positions += self._shifts[: len(lengths)]
        return self._model.forward(np.pad(tokens, (0, idle)), step, np.arange(len(lengths)))[:used]

    @property
    def _cache(self) -> SlotCache:
        assert self._opened
        return self._opened

    def _prefill(self, prompts: Prompts) -> tuple[Tensor, list[Prefilled]]:
        # As rows whose one label follows the prompt.
        padded = [(np.pad(each.ids, (0, self._padded(len(each)) + 1 - len(each))), each.spans) for each in prompts]
        rows = [TokenSequence(ids, np.arange(len(ids)) == len(ids) - 1, spans=own) for ids, own in padded]
        forest = build_forest(rows, share=True, owners=[(row, 0) for row in range(len(rows))])
        segments = [segment for tree in forest for segment in tree.with_descendants()]
        inherited, lengths = [self._prefix] if self._known else [], [len(each.tokens) for each in segments]
        numbers = {segment: at for at, segment in enumerate(segments)}
        paths = [[0] * len(inherited) + [numbers[each] + len(inherited) for each in own.path()] for own in segments]
        kept: LayerStates = {}
        layout = PackedLayout([self._known] * len(inherited) + lengths, paths, self._model.device, inherited, kept)
        layout.contents, layout.shifts[0] = [Content(each.tokens, each.spans) for each in segments], self._shift
        owners = {row: segment for segment in segments for row in segment.owners[0].tolist()}
        places = [
            np.concatenate([np.arange(*layout.offsets[numbers[each] :][:2]) for each in owners[row].path()])
            for row in range(len(rows))
        ]
        last = np.array([own[len(prompt) - 1] for own, prompt in zip(places, prompts, strict=True)])
        logits = self._model.forward(np.concatenate([each.tokens for each in segments]), layout, last)
        cache = self._opened or SlotCache(
            kept, self._model.attention_layers, self._prefix, has_static_shapes=self._model.has_static_shapes
        )
        prefilled = cache.cut(kept, places, list(map(len, prompts)))
        if not self._opened:
            room = self._model.free_bytes() * _SHARE_FOR_THE_CACHE // cache.bytes_per_slot(prefilled[0], self._longest)
            self.count = max(min(self.count, int(room)), 1)
            if self._padded_slots(self.count) > max(room, 1):
                self.count = self._padded_slots(self.count) // 2
            cache.open(self._padded_slots(self.count), prefilled[0], self._longest)
            self._opened = cache
        shifts = (layout.shifts[numbers[owners[row]] + len(inherited)] for row in range(len(rows)))
        return logits, [each._replace(shift=shift) for each, shift in zip(prefilled, shifts, strict=True)]

    def _padded(self, length: int) -> int:
        return bucket(-(-length // _STATIC_SPACING) * _STATIC_SPACING) if self._model.has_static_shapes else length

    def _padded_slots(self, count: int) -> int:
        """Round a number of slots up to a power of two, where shapes are static."""
        return 1 << (count - 1).bit_length() if self._model.has_static_shapes else count
