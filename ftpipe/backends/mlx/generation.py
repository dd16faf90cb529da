"""Greedy generation with a cache of keys and values."""

from collections.abc import Collection, Iterator, Sequence

import mlx.core as mx

from ftpipe.backends.mlx.library import model_code
from ftpipe.backends.mlx.model import Model

_PROMPT_TOKENS_AT_ONCE = 512


def greedy_tokens(model: Model, prompt: Sequence[int], max_new_tokens: int, stops: Collection[int]) -> Iterator[int]:
    """Yield a greedy answer's tokens, up to and including the stop token."""
    caches = [model_code("cache").KVCache() for _ in model.trunk.layers]
    *known, token = map(int, prompt)
    for start in range(0, len(known), _PROMPT_TOKENS_AT_ONCE):
        mx.eval(model.trunk(mx.array([known[start : start + _PROMPT_TOKENS_AT_ONCE]]), caches))
    room = model.context - len(prompt) if model.context else max_new_tokens
    for _ in range(max(min(max_new_tokens, room), 1)):
        token = model.whole(mx.array([[token]]), caches).argmax().item()
        yield token
        if token in stops:
            return
