"""Continuous batching: each answer has a slot in the KV cache, which the next one takes as soon as it is free."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from ftpipe.backends.generation.constrained_decoding import ConstrainedDecoder
from ftpipe.backends.generation.sampler import AnswerState, TokenSampler
from ftpipe.data.sequences import Prompt, common_prefix
from ftpipe.training.objective import Array, ToArray
from ftpipe.training.prefix_tree import MIN_SHARED_TOKENS
from ftpipe.training.sampling import Advance, OnAdvance, Prompts, Sampling

# All slots are as long as the longest, so prompts run with others of up to twice their length. Up to here, all do.
_SHORT_PROMPT = 511
# One prompt's KV cache after prefill. Only the backend that made it looks inside.
Prefilled = Any
# Takes fp32 logits with one row per answer, and sets each answer's next token or marks it done.
Advancing = Callable[[Array, Sequence[AnswerState]], None]


class Slots(Protocol):
    """A model with a KV cache of `count` slots, in which the prompts' common prefix is already computed."""

    count: int
    # About how many tokens `prefill` should be given at once.
    prefill_tokens: int

    def prefill(self, prompts: Prompts) -> tuple[Array, Sequence[Prefilled]]:
        """Run the prompts' tokens after the common prefix. Return each prompt's last logits and its KV cache."""

    def place(self, slot: int, prefilled: Prefilled) -> None: ...

    def move(self, source: int, target: int) -> None: ...

    def step(self, tokens: Sequence[int]) -> Array:
        """Decode one token in each of the first `len(tokens)` slots, and return their next-token logits."""


# Takes the common prefix, the most slots needed, and the most tokens that a slot holds after the prefix.
OpenSlots = Callable[[Prompt, int, int], Slots]


def answers_for(prompts: Prompts, sampling: Sampling, seeds: Sequence[int], context: int | None) -> list[AnswerState]:
    limit = sampling.longest
    return [
        AnswerState(prompt, seed, max(min(limit, context - len(prompt)), 1) if context else limit)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]


def decoding_step(
    sampling: Sampling, xp: Any, to_array: ToArray, stops: Collection[int], on_advance: OnAdvance
) -> Advancing:
    """Return the function that picks each answer's next token from a step's logits, and reports the progress."""
    picker: TokenSampler | ConstrainedDecoder = TokenSampler(xp, to_array, sampling.temperature, stops)
    if sampling.choices:
        picker = ConstrainedDecoder(xp, to_array, sampling.choices)
    finished = 0

    def advance(logits: Array, answers: Sequence[AnswerState]) -> None:
        nonlocal finished
        picker.advance(logits, answers)
        finished += sum(each.is_done for each in answers)
        on_advance(Advance(finished, [each.token for each in answers]))

    return advance


def complete(
    answers: Sequence[AnswerState],
    open_slots: OpenSlots,
    most: int,
    advance: Advancing,
    to_array: ToArray,
    shortest_prefix: int = MIN_SHARED_TOKENS,
) -> None:
    """Generate all the answers, `most` at a time. Long prompts go first, so that a lack of memory shows early."""

    def length_class(answer: AnswerState) -> int:
        return -max(len(answer.prompt), _SHORT_PROMPT).bit_length()

    # In this order, prompts that begin alike are neighbours.
    ordered = sorted(answers, key=lambda each: (length_class(each), each.prompt.identity))
    for _, members in groupby(ordered, length_class):
        group = list(members)
        prefix = common_prefix([each.prompt for each in group])
        prefix = prefix if len(group) > 1 and len(prefix) >= shortest_prefix else Prompt(())
        longest = max(len(each.prompt) + each.limit for each in group) - len(prefix)
        _Batch(open_slots(prefix, min(len(group), most), longest), group, len(prefix), advance, to_array).run()


class _Batch:
    def __init__(
        self, slots: Slots, answers: list[AnswerState], known: int, advance: Advancing, to_array: ToArray
    ) -> None:
        self._slots, self._advance, self._to_array = slots, advance, to_array
        # Each prompt once, with its samples.
        self._waiting = deque((prompt[known:], list(each)) for prompt, each in groupby(answers, lambda a: a.prompt))
        self._ready: deque[tuple[AnswerState, Prefilled]] = deque()
        self._active: list[tuple[AnswerState, Prefilled]] = []

    def run(self) -> None:
        while self._refill():
            answers = [answer for answer, _ in self._active]
            self._advance(self._slots.step([each.token for each in answers]), answers)

    def _refill(self) -> bool:
        """Give finished answers' slots to waiting ones, and keep the used slots first. Return whether any is used."""
        active = self._active
        for slot in reversed(range(len(active))):
            answer, prefilled = active[slot]
            if answer.restarts:
                self._place(slot, answer, prefilled)
            elif answer.is_done and self._has_next():
                self._place(slot, *self._ready.popleft())
            elif answer.is_done:
                last = active.pop()
                if slot < len(active):
                    self._slots.move(len(active), slot)
                    active[slot] = last
        while len(active) < self._slots.count and self._has_next():
            self._place(len(active), *self._ready.popleft())
        return bool(active)

    def _place(self, slot: int, answer: AnswerState, prefilled: Prefilled) -> None:
        self._slots.place(slot, prefilled)
        answer.restarts = False
        self._active[slot : slot + 1] = [(answer, prefilled)]

    def _has_next(self) -> bool:
        while self._waiting and not self._ready:
            self._prefill()
        return bool(self._ready)

    def _prefill(self) -> None:
        """Prefill the next prompts, more of them than there are free slots, since a large batch is quicker."""
        prompts: list[Prompt] = []
        samples: list[tuple[AnswerState, int]] = []
        size, tokens = self._slots.count, 0
        while self._waiting and tokens < self._slots.prefill_tokens and len(samples) < size:
            prompt, answers = self._waiting.popleft()
            samples += [(answer, len(prompts)) for answer in answers]
            prompts.append(prompt)
            tokens += len(prompt)
        logits, prefilled = self._slots.prefill(prompts)
        for first in range(0, len(samples), size):
            part, rows = zip(*samples[first : first + size], strict=True)
            self._advance(logits[self._to_array(np.array(rows))], part)
        self._ready += [(answer, prefilled[row]) for answer, row in samples if not answer.is_done]
