"""Greedy answers, whatever the model's own generation settings say."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ftpipe.backends.job import Job
from ftpipe.backends.torch.devices.base import is_out_of_memory
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.backend import OnToken


class _Streamer:
    def __init__(self, on_token: OnToken) -> None:
        self._on_token, self._sent, self._made = on_token, 0, 0

    def put(self, tokens: Tensor) -> None:
        # The prompt comes first, as a matrix. A second attempt repeats it, and the tokens that were sent.
        self._made = self._made + 1 if tokens.dim() == 1 else 0
        if self._made > self._sent:
            self._sent += 1
            self._on_token(int(tokens[0]))

    def end(self) -> None:
        """Do nothing. transformers calls this, and no token is held back."""


def greedy(
    model: Any, job: Job, device: torch.device, prompts: Sequence[Sequence[int]], limit: int, on_token: OnToken | None
) -> Tensor:
    """Return the new tokens, padded with stop tokens."""
    stops, width = job.stop_token_ids, max(map(len, prompts))
    ids = [[stops[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or width + limit
    model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
    streamer = _Streamer(on_token) if on_token else None
    generate = partial(
        model.generate,
        input_ids=torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=max(min(limit, context - width), 1),
        # Ranks that share weights must stop together.
        synced_gpus=job.engine.shards_weights,
        streamer=streamer,
    )
    try:
        outputs: Tensor = generate()
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, FtpipeError | OSError):
            raise
        # Some families' caches fail with some settings. Without one, the answers are the same and only come slower.
        outputs = generate(use_cache=False)
    return outputs[:, width:]
