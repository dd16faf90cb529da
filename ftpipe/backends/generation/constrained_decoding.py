"""Constrained decoding: find the likeliest of a fixed set of answers, without scoring every one.

The answers form a trie of tokens. A further token can only lower a log-probability, so a branch that has fallen below
the best whole answer is never followed. The result is exact, and a model that is sure of it reads one answer only.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ftpipe.backends.generation.sampler import AnswerState
from ftpipe.training.objective import Array, ToArray
from ftpipe.training.sampling import Completion

Trie = dict[int, "Trie"]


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

    The answers form a trie of tokens. A further token can only lower a log-probability, so a branch that has fallen
    below the best whole answer is never followed. The result is exact, and a model that is sure reads one answer only.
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
        """Take one step of the trie search: follow the likeliest child that can still win, or else backtrack."""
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
