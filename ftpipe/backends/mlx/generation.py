"""The KV cache and decoding steps for continuous batching on MLX."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ftpipe.backends.mlx import device
from ftpipe.backends.mlx.architectures import model_code
from ftpipe.backends.mlx.loading import Model
from ftpipe.data.sequences import Prompt
from ftpipe.training.generation_options import Prompts

_PROMPT_TOKENS_AT_ONCE, _SMALLEST_GROWTH = 512, 64
_SHARE_FOR_THE_CACHE = 0.4
# Each layer's keys and values, as (heads, tokens, size).
_Prefilled = list[tuple[mx.array, mx.array]]


class _LayerCache:
    """One layer's KV cache for batched decoding, shaped (sequences, heads, tokens, head size)."""

    # mlx-lm's layers use `offset`, `make_mask` and `update_and_fetch`, so those names are fixed.
    def __init__(self, slots: int, example: tuple[mx.array, mx.array]) -> None:
        self.pair = [mx.zeros((slots, len(each), 0, each.shape[2]), each.dtype) for each in example]
        # The length of each slot in use, and the longest length after the current decoding step.
        self.offset, self.width = mx.array([]), 0

    def make_room(self, tokens: int) -> None:
        if tokens > (capacity := self.pair[0].shape[2]):
            more = max(tokens + _SMALLEST_GROWTH, capacity * 3 // 2) - capacity
            self.pair = [mx.pad(each, [(0, 0), (0, 0), (0, more), (0, 0)]) for each in self.pair]

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        behind = self.offset[:, None, None, None] - mx.arange(self.width)
        return (behind >= 0) & (behind < (window_size or self.width))

    def update_and_fetch(self, *new: mx.array) -> list[mx.array]:
        for held, own in zip(self.pair, new, strict=True):
            held[mx.arange(len(own)), :, self.offset] = own[:, :, 0]
        return [each[: len(self.offset), :, : self.width] for each in self.pair]


class MlxSlots:
    """Prefills and decodes a batch of sequences on MLX, computing their common prefix only once."""

    prefill_tokens = _PROMPT_TOKENS_AT_ONCE

    def __init__(self, model: Model, prefix: Prompt, most: int, longest: int) -> None:
        self._model, self.count, self._longest = model, most, len(prefix) + longest
        self._prefix = self._prefill_one(prefix.ids, [])[1] if prefix else []
        self._layers: list[_LayerCache] = []
        self._lengths = [0] * most

    def prefill(self, prompts: Prompts) -> tuple[mx.array, Sequence[_Prefilled]]:
        logits, prefilled = zip(*(self._prefill_one(prompt.ids, self._prefix) for prompt in prompts), strict=True)
        if not self._layers:
            per_token = sum(each.nbytes // each.shape[1] for pair in prefilled[0] for each in pair)
            room = device.free_bytes() * _SHARE_FOR_THE_CACHE // (per_token * self._longest)
            self.count = max(min(self.count, int(room)), 1)
            self._layers = [_LayerCache(self.count, pair) for pair in prefilled[0]]
        return mx.concatenate(list(logits)), prefilled

    def place(self, slot: int, prefilled: _Prefilled) -> None:
        length = self._lengths[slot] = prefilled[0][0].shape[1]
        for layer, pair in zip(self._layers, prefilled, strict=True):
            layer.make_room(length)
            for held, own in zip(layer.pair, pair, strict=True):
                held[slot, :, :length] = own

    def move(self, source: int, target: int) -> None:
        length = self._lengths[source]
        pairs = (layer.pair for layer in self._layers)
        self.place(target, [(keys[source, :, :length], values[source, :, :length]) for keys, values in pairs])

    def step(self, tokens: Sequence[int]) -> mx.array:
        lengths = self._lengths[: len(tokens)]
        self._lengths[: len(tokens)] = [length + 1 for length in lengths]
        for layer in self._layers:
            layer.offset, layer.width = mx.array(lengths), max(lengths) + 1
            layer.make_room(layer.width)
        return self._logits(tokens, self._layers)

    def _prefill_one(self, tokens: Sequence[int], before: _Prefilled) -> tuple[mx.array, _Prefilled]:
        caches = [model_code("cache").KVCache() for _ in self._model.trunk.layers]
        for cache, (keys, values) in zip(caches, before, strict=False):
            cache.update_and_fetch(keys[None], values[None])
        # The last token goes alone, so that the output layer computes one row.
        for start in range(0, len(tokens) - 1, _PROMPT_TOKENS_AT_ONCE):
            mx.eval(self._model.trunk(mx.array([list(tokens[:-1][start : start + _PROMPT_TOKENS_AT_ONCE])]), caches))
        logits = self._logits(tokens[-1:], caches)
        return logits, [(each.keys[0, :, : each.offset], each.values[0, :, : each.offset]) for each in caches]

    def _logits(self, tokens: Sequence[int], caches: Sequence[Any]) -> mx.array:
        return self._model.whole(mx.array(list(tokens))[:, None], caches)[:, 0].astype(mx.float32)
