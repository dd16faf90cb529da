"""The options for generating, and the completions and progress that a backend returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ftpipe.data.sequences import Prompt

Prompts = Sequence[Prompt]
MOST_NEW_TOKENS = 1_000_000


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 512
    # 0 is greedy.
    temperature: float = 0.0
    # Allowed answers, each ending with a stop token. If there are any, the answer is the likeliest of them.
    choices: tuple[tuple[int, ...], ...] = ()
    # The most answers that one rank works on together. It changes no answer beyond rounding.
    at_once: int = 64

    @property
    def longest(self) -> int:
        return max(map(len, self.choices), default=self.max_new_tokens)


class Completion(NamedTuple):
    # The last token is the stop token, unless the token limit or the model's context length came first.
    tokens: list[int]
    # Each token's log-probability at the sampling temperature, or at 1 for greedy answers and choices.
    log_probs: list[float]


class Advance(NamedTuple):
    """A progress report that generation sends after each decoding step."""

    # The number of answers finished since the call began.
    finished: int
    # The new token of each answer in this step.
    tokens: list[int]


OnAdvance = Callable[[Advance], None]


def shares_of(prompts: Prompts, ranks: int) -> list[list[int]]:
    """Split the prompts' indices evenly among ranks. Equal prompts go to one rank, which prefills them once."""
    samples: dict[Prompt, list[int]] = {}
    for at, prompt in enumerate(prompts):
        samples.setdefault(prompt, []).append(at)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for prompt in sorted(samples, key=len, reverse=True):
        min(shares, key=len).extend(samples[prompt])
    return shares
