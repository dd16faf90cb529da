"""Greedy decoding and temperature sampling, written once for torch and MLX arrays."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ftpipe.data.sequences import Prompt
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.objective import Array, ToArray
from ftpipe.training.sampling import Completion


@dataclass(eq=False)
class AnswerState:
    """The state of one answer while it is being generated."""

    prompt: Prompt
    seed: int
    # The most new tokens.
    limit: int
    # The model's next input. With `restarts`, the KV cache first goes back to the end of the prompt.
    token: int = 0
    restarts: bool = False
    is_done: bool = False
    completion: Completion = field(default_factory=lambda: Completion([], []))


class TokenSampler:
    """Picks the next token of each answer in a batch, greedily or at a temperature. `xp` is the array library."""

    def __init__(self, xp: Any, to_array: ToArray, temperature: float, stops: Collection[int]) -> None:
        self._xp, self._to_array = xp, to_array
        self._temperature, self._stops = temperature, stops

    def advance(self, logits: Array, answers: Sequence[AnswerState]) -> None:
        xp, rows = self._xp, self._to_array(np.arange(len(answers)))
        best = logits.argmax(-1)
        shifted = logits - logits[rows, best][:, None]
        weights = xp.exp(shifted if self._temperature in (0, 1) else shifted / self._temperature)
        tokens = self._drawn(weights, rows, answers) if self._temperature else best
        log_probs = _finite(xp.log(weights[rows, tokens] / weights.sum(-1)))
        for answer, token, log_prob in zip(answers, tokens.tolist(), log_probs, strict=True):
            answer.completion.tokens.append(token)
            answer.completion.log_probs.append(log_prob)
            answer.token, answer.is_done = token, token in self._stops or len(answer.completion.tokens) >= answer.limit

    def _drawn(self, weights: Array, rows: Array, answers: Sequence[AnswerState]) -> Array:
        """Sample one token per row of `weights`: first a block of the vocabulary, then a token within it.

        Each draw is an exponential race (the Gumbel-max trick). Rounding changes its winner only in a near tie, but
        would shift all of a cumulative sum. Two small races need so few random numbers that the host draws them, so
        a seed means the same on every device.
        """
        size = weights.shape[1]
        width = 1 << size.bit_length() // 2
        if missing := -size % width:
            weights = self._xp.concatenate([weights, weights[:, :missing] * 0], 1)
        blocks = weights.reshape(len(answers), -1, width)
        generators = (np.random.default_rng([each.seed, len(each.completion.tokens)]) for each in answers)
        uniform = np.array([each.random(width + blocks.shape[1]) for each in generators])
        speeds = self._to_array((-1 / np.log(uniform.clip(math.ulp(0)))).astype(np.float32))
        block = (blocks.sum(-1) * speeds[:, width:]).argmax(-1)
        return block * width + (blocks[rows, block] * speeds[:, :width]).argmax(-1)


def _finite(values: Array) -> Any:
    listed = values.tolist()
    if np.isnan(listed).any():
        raise FtpipeError("The model's logits are not finite, so it cannot answer. Try device.precision=fp32.")
    return listed
