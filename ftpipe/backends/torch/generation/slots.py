"""A torch model with a cache of slots. Prompts are read as training reads rows: packed, and shared prefixes once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ftpipe.backends.torch.generation.cache import Prefilled, SlotCache
from ftpipe.backends.torch.generation.step import SlotStep
from ftpipe.backends.torch.layout import Content, LayerStates, PackedLayout
from ftpipe.data.images.media import split_prompt
from ftpipe.data.tokens.sequence import TokenSequence
from ftpipe.training.batching.micro_batches import bucket
from ftpipe.training.batching.prefix_tree import MIN_SHARED_TOKENS, Ids, build_forest
from ftpipe.training.sampling import Prompts

# Of the free memory. The cache is held twice while it grows, and prompts that wait for a slot have their own.
_SHARE_FOR_THE_CACHE = 0.4
_STATIC_SPACING = _PREFIX_WORTH_HOLDING_APART = 64
# What a prompt leaves in the cache, and its positions' shift.
Shifted = tuple[Prefilled, int]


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
        """A recurrent layer keeps the state of one segment only."""
        return self.is_recurrent or self.has_static_shapes

    @property
    def shortest_prefix(self) -> int:
        """Packed prompts share a short prefix anyway, and with a copy in each slot one kernel does the attention."""
        return MIN_SHARED_TOKENS if self.reads_one_by_one else _PREFIX_WORTH_HOLDING_APART


class TorchSlots:
    def __init__(self, model: SlotModel, prefix: Sequence[int], most: int, longest: int) -> None:
        self._model, self._known = model, len(prefix)
        self._longest = self._padded(longest)
        self.count, self.prefill_tokens = most, model.prefill_tokens
        self._prefix: LayerStates = {}
        # How far images have shifted the rotary positions: after the prefix, and in each slot.
        self._shift, self._shifts = 0, [0] * self._padded_slots(most)
        if prefix:
            ids, media = split_prompt(prefix)
            content = Content(np.array(ids), media)
            layout = PackedLayout([len(prefix)], [[0]], model.device, [], self._prefix, contents=[content])
            model.forward(content.tokens, layout, np.array([0]))
            self._shift = layout.shifts[0]
        self._opened: SlotCache | None = None

    def prefill(self, prompts: Prompts) -> tuple[Tensor, list[Shifted]]:
        parts = [
            self._prefill(part)
            for part in ([[each] for each in prompts] if self._model.reads_one_by_one else [prompts])
        ]
        return torch.cat([logits for logits, _ in parts]), [each for _, own in parts for each in own]

    def place(self, slot: int, prefilled: Shifted) -> None:
        self._cache.place(slot, prefilled[0])
        self._shifts[slot] = prefilled[1]

    def move(self, source: int, target: int) -> None:
        self._cache.move(source, target)
        self._shifts[target] = self._shifts[source]

    def step(self, tokens: Sequence[int]) -> Tensor:
        cache, used = self._cache, len(tokens)
        idle = self._padded_slots(used) - used
        lengths = cache.lengths[:used] + [0] * idle
        cache.make_room(width := self._padded(max(lengths) + 1))
        cache.lengths[:used] = [length + 1 for length in lengths[:used]]
        step = SlotStep(cache, lengths, width, self._known, self._model.device)
        step.positions += self._shifts[: len(lengths)]
        return self._model.forward(np.pad(tokens, (0, idle)), step, np.arange(len(lengths)))[:used]

    @property
    def _cache(self) -> SlotCache:
        assert self._opened
        return self._opened

    def _prefill(self, prompts: Prompts) -> tuple[Tensor, list[Shifted]]:
        # As rows whose one label follows the prompt.
        padded = [
            (np.pad(ids, (0, self._padded(len(ids)) + 1 - len(ids))), own) for ids, own in map(split_prompt, prompts)
        ]
        rows = [TokenSequence(ids, np.arange(len(ids)) == len(ids) - 1, media=own) for ids, own in padded]
        forest = build_forest(rows, share=True, owners=[(row, 0) for row in range(len(rows))])
        segments = [segment for tree in forest for segment in tree.with_descendants()]
        inherited, lengths = [self._prefix] if self._known else [], [len(each.tokens) for each in segments]
        numbers = {segment: at for at, segment in enumerate(segments)}
        paths = [[0] * len(inherited) + [numbers[each] + len(inherited) for each in own.path()] for own in segments]
        kept: LayerStates = {}
        layout = PackedLayout([self._known] * len(inherited) + lengths, paths, self._model.device, inherited, kept)
        layout.contents, layout.shifts[0] = [Content(each.tokens, each.media) for each in segments], self._shift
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
        return logits, list(zip(prefilled, shifts, strict=True))

    def _padded(self, length: int) -> int:
        return bucket(-(-length // _STATIC_SPACING) * _STATIC_SPACING) if self._model.has_static_shapes else length

    def _padded_slots(self, count: int) -> int:
        """Round a number of slots up to a power of two, where shapes are static."""
        return 1 << (count - 1).bit_length() if self._model.has_static_shapes else count
