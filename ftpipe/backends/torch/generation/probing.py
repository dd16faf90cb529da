"""A few fixed answers, whose logits show whether a way of generating agrees with the plain model."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from torch import Tensor

from ftpipe.backends.generation.picking import Answer
from ftpipe.backends.self_check import with_image
from ftpipe.data.images.media import as_prompt
from ftpipe.data.tokens.sequence import TokenSequence
from ftpipe.training.batching.prefix_tree import MIN_SHARED_TOKENS, Ids
from ftpipe.training.device_probe import Floats

_NEW_TOKENS = 3


class Probe:
    """Prompts of two lengths that share a prefix, which reaches past the attention window if there is one."""

    def __init__(self, tokens: Ids, window: int, stops: Collection[int], images: Sequence[TokenSequence] = ()) -> None:
        shared = window + window // 8 + MIN_SHARED_TOKENS
        pool = np.resize([each for each in tokens.tolist() if each not in stops] or [0], shared + 16).tolist()
        self._rows = [pool[: shared + 9], pool[:shared] + pool[-1:-6:-1]]
        pictured = (with_image(np.array(pool[:shared]), each, np.array(pool[-9:])) for each in images)
        self._rows += [as_prompt(row.ids.tolist(), row.media) for row in pictured]
        self._seen: dict[Answer, list[Floats]] = {}

    def answers(self) -> list[Answer]:
        answers = [Answer(tuple(row[: 1 - _NEW_TOKENS]), at, _NEW_TOKENS) for at, row in enumerate(self._rows)]
        self._seen = {answer: [] for answer in answers}
        return answers

    def advance(self, logits: Tensor, answers: Sequence[Answer]) -> None:
        for answer, own in zip(answers, logits.cpu().numpy(), strict=True):
            (seen := self._seen[answer]).append(own)
            answer.is_done = len(seen) == _NEW_TOKENS
            answer.token = self._rows[answer.seed][len(seen) - _NEW_TOKENS]

    def expected(self, logits: Callable[[Sequence[int], Sequence[int]], Floats]) -> Floats:
        return np.concatenate([logits(row, range(len(row) - _NEW_TOKENS, len(row))) for row in self._rows])

    def error(self, expected: Floats) -> float:
        """Return the largest relative difference of the last answers' logits. Some models rule tokens out."""
        is_possible = expected.min(0) > -1e4
        both = (each[:, is_possible] for each in (np.concatenate(list(self._seen.values())), expected))
        ours, plain = (each - each.mean(1, keepdims=True) for each in both)
        return float((np.linalg.norm(ours - plain, axis=1) / (np.linalg.norm(plain, axis=1) + 1e-12)).max())
