"""Generating through transformers' `generate`, which knows every family's cache. A batch runs until all of it ends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ftpipe.backends.generation.picking import Answer
from ftpipe.backends.generation.scheduling import Advancing
from ftpipe.data.images.media import has_media


class _Forcing:
    """Hands the logits to our picker, and leaves `generate` the picked token as its only choice."""

    def __init__(self, answers: Sequence[Answer], advance: Advancing, stop: int) -> None:
        self._answers, self._advance, self._stop = answers, advance, stop
        self._running, self._is_first = list(range(len(answers))), True

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        # An answer that starts again has its first token already.
        rows = [row for row in self._running if not self._answers[row].restarts]
        for answer in self._answers if self._is_first else ():
            answer.restarts = False
        if rows:
            self._advance(logits[rows].float(), [self._answers[row] for row in rows])
        self._running = [
            row for row in self._running if not (self._answers[row].is_done or self._answers[row].restarts)
        ]
        self._is_first, tokens = False, [self._stop] * len(logits)
        for row in self._running:
            tokens[row] = self._answers[row].token
        picked = torch.tensor(tokens, device=logits.device)[:, None]
        return torch.full_like(logits, -torch.inf).scatter_(1, picked, 0.0)


def next_batch(answers: Sequence[Answer], most: int, *, may_pad: bool) -> list[Answer]:
    """Return unfinished answers with long prompts. Their limits are equal, so that none outgrows the context."""
    waiting = sorted((each for each in answers if not each.is_done), key=lambda each: -len(each.prompt))
    if pictured := [each for each in waiting if has_media(each.prompt)]:
        # Each family has its own way of batching pixels.
        return pictured[:1]
    alike = (a for a in waiting if a.limit == waiting[0].limit and (may_pad or len(a.prompt) == len(waiting[0].prompt)))
    return list(alike)[:most]


def run_batch(
    model: Any, answers: Sequence[Answer], advance: Advancing, stop: int, device: Any, **options: Any
) -> None:
    """Advance the answers until each is done or must start again."""
    width = max(len(each.prompt) for each in answers)
    ids = [[stop] * (width - len(each.prompt)) + list(each.prompt) for each in answers]
    mask = [[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in answers]
    # Whatever the model's own settings say.
    model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=stop)
    # A prompt with images comes with its own.
    if "input_ids" not in options:
        options["input_ids"] = torch.tensor(ids, device=device)
    model.generate(
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=answers[0].limit,
        logits_processor=LogitsProcessorList([_Forcing(answers, advance, stop)]),
        **options,
    )
