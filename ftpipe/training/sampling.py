"""What a backend is asked to generate, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ftpipe.data.sequences import Prompt

Prompts = Sequence[Prompt]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    # 0 is greedy.
    temperature: float = 0.0
    # If there are any, the answer is the likeliest of these. Each ends with a stop token.
    choices: tuple[tuple[int, ...], ...] = ()
    # The most answers that one rank works on together. It changes no answer beyond rounding.
    at_once: int = 64

    @property
    def longest(self) -> int:
        return max(map(len, self.choices), default=self.max_new_tokens)


class Completion(NamedTuple):
    # Through the stop token, unless the limit or the model's context came first.
    tokens: list[int]
    # Each token's, at the temperature that it was drawn at. Greedy answers and choices have the model's own.
    log_probs: list[float]


class Advance(NamedTuple):
    """What one pass through the model has brought."""

    finished: int
    # One for each answer that is under way.
    tokens: list[int]


OnAdvance = Callable[[Advance], None]


def shares_of(prompts: Prompts, ranks: int) -> list[list[int]]:
    """Return the positions of each rank's prompts. One prompt's samples stay together, so that it is read once."""
    samples: dict[Prompt, list[int]] = {}
    for at, prompt in enumerate(prompts):
        samples.setdefault(prompt, []).append(at)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for prompt in sorted(samples, key=len, reverse=True):
        min(shares, key=len).extend(samples[prompt])
    return shares
