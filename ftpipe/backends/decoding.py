"""The parts of generation that torch and MLX share: sampling, constrained decoding and continuous batching.

The KV cache is divided into slots, one for each answer being generated. When an answer finishes, a waiting answer takes
over its slot.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np

from ftpipe.data.sequences import Prompt, common_prefix
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.training.generation_options import Advance, Completion, OnAdvance, Prompts, Sampling
from ftpipe.training.objective import Array, ToArray
from ftpipe.training.prefix_tree import MIN_SHARED_TOKENS

# All slots are as long as the longest, so prompts run with others of up to twice their length. Up to here, all do.
_SHORT_PROMPT = 511
# One prompt's KV cache after prefill. Only the backend that made it looks inside.
Prefilled = Any
# Takes fp32 logits with one row per answer, and sets each answer's next token or marks it done.
Advancing = Callable[[Array, Sequence["AnswerState"]], None]
Trie = dict[int, "Trie"]


@dataclass(eq=False)
class AnswerState:
    """The state of one completion while it is being generated."""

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
        """Sample one token per row of `weights`, which are unnormalized probabilities."""
        # Draw a block of the vocabulary, then a token in it. That takes so few random numbers that NumPy can make them
        # on the CPU, so a seed gives the same ones on every device. Both draws use the Gumbel-max trick, which rounding
        # changes only in a near tie, whereas rounding errors build up along a cumulative sum.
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


class _Branch(NamedTuple):
    log_prob: float
    completion: Completion
    children: Trie


@dataclass
class _Search:
    current: _Branch
    # The tokens of the current branch that the model has not read yet.
    unread: list[int] = field(default_factory=list)
    open_branches: list[_Branch] = field(default_factory=list)
    best: float = -math.inf


class ConstrainedDecoder:
    """Finds the likeliest of a fixed set of answers, without scoring every one.

    The answers form a trie of tokens. Each added token can only lower the log-probability, so the search prunes any
    branch that scores below the best complete answer so far. The result is exact, and a confident model decodes only
    one answer.
    """

    def __init__(self, xp: Any, to_array: ToArray, choices: Sequence[Sequence[int]]) -> None:
        self._xp = xp
        self._root: Trie = {}
        for choice in choices:
            node = self._root
            for token in choice:
                node = node.setdefault(token, {})
        tokens = sorted({token for choice in choices for token in choice})
        self._tokens, self._columns = to_array(np.array(tokens)), {token: at for at, token in enumerate(tokens)}
        self._searches: dict[AnswerState, _Search] = {}

    def advance(self, logits: Array, answers: Sequence[AnswerState]) -> None:
        table = _finite(logits[:, self._tokens] - self._xp.logsumexp(logits, -1)[:, None])
        for answer, log_probs in zip(answers, table, strict=True):
            search = self._searches.setdefault(answer, _Search(_Branch(0.0, Completion([], []), self._root)))
            if not search.unread:
                self._move_on(answer, search, log_probs)
            if answer.is_done:
                del self._searches[answer]
            else:
                answer.token = search.unread.pop(0)

    def _move_on(self, answer: AnswerState, search: _Search, log_probs: list[float]) -> None:
        """Advance the search over allowed answers by one token, backtracking if this branch cannot be the best."""
        total, (tokens, earlier), children = search.current
        branches = []
        for token, below in children.items():
            own = log_probs[self._columns[token]]
            branch = _Branch(total + own, Completion([*tokens, token], [*earlier, own]), below)
            if below:
                branches.append(branch)
            elif branch.log_prob > search.best or not answer.completion.tokens:
                search.best, answer.completion = branch.log_prob, branch.completion
        if answer.completion.tokens:
            branches = [each for each in branches if each.log_prob > search.best]
            search.open_branches = [each for each in search.open_branches if each.log_prob > search.best]
        others = search.open_branches
        if not (branches or others):
            answer.is_done = True
            return
        search.current = max(branches or others, key=lambda each: each.log_prob)
        search.open_branches = [each for each in (*branches, *others) if each is not search.current]
        answer.restarts = not branches
        search.unread = search.current.completion.tokens[0 if answer.restarts else -1 :]


class Slots(Protocol):
    """The interface to a model and its KV cache, which has a row ("slot") for each of `count` sequences."""

    count: int
    # About how many tokens `prefill` should be given at once.
    prefill_tokens: int

    def prefill(self, prompts: Prompts) -> tuple[Array, Sequence[Prefilled]]:
        """Prefill prompts that continue the cached prefix, and return each one's last logits and KV cache."""

    def place(self, slot: int, prefilled: Prefilled) -> None: ...

    def move(self, source: int, target: int) -> None: ...

    def step(self, tokens: Sequence[int]) -> Array:
        """Feed one token to each active sequence, in KV cache order, and return the next-token logits."""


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
    """Return a callback that picks each sequence's next token from the logits and reports progress."""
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
    """Generate a completion for every prompt by continuous batching, with a batch size of up to `most`."""

    # Long prompts go first, so that running out of memory shows early.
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
        """Replace the batch's finished sequences with waiting ones, and return whether any are left to decode."""
        # The slots in use must stay first, since `Slots.step` decodes only the first ones.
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
        # Replaces the slot's answer, or adds a slot at the end.
        self._active[slot : slot + 1] = [(answer, prefilled)]

    def _has_next(self) -> bool:
        while self._waiting and not self._ready:
            self._prefill()
        return bool(self._ready)

    def _prefill(self) -> None:
        """Prefill a batch of waiting prompts and queue them for decoding."""
        # This may take more prompts than there are free slots, since a large batch is quicker.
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
