"""A sequence as text, cut where its tokens change between trained and not."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any

_SHOWN_TOKENS, _SHOWN_RUNS = 400, 24
_LONGEST_CHARACTER, _SEARCHED_TOKENS = 4, 16


def pieces_of(ids: list[int], labelled: Sequence[bool], decode: Callable[[list[int]], str]) -> list[dict[str, Any]]:
    """Cut a sequence into pieces, each with `text` and `trained`, or the count of tokens `omitted`."""

    def splits_a_character(place: int) -> bool:
        # Some decoders give up on a whole run of bytes if its other end is cut, so every length is tried.
        return 0 < place < len(ids) and all(
            decode(ids[max(place - length, 0) : place]).endswith("\ufffd")
            and decode(ids[place : place + length]).startswith("\ufffd")
            for length in range(1, _LONGEST_CHARACTER + 1)
        )

    def whole(cut: int) -> int:
        """Return the next place that is not inside a character, whose bytes may be spread over tokens."""
        return next((place for place in range(cut, cut + _SEARCHED_TOKENS) if not splits_a_character(place)), cut)

    def text(start: int, stop: int) -> str:
        # Decoded alone, a piece would lose its leading space under SentencePiece.
        context = min(whole(max(start - _SEARCHED_TOKENS, 0)), start)
        return decode(ids[context:stop])[len(decode(ids[context:start])) :]

    cuts = [0]
    for _, run in groupby(labelled):
        cuts.append(cuts[-1] + len(list(run)))
    pieces: list[dict[str, Any]] = []
    for first, last in pairwise(cuts[: _SHOWN_RUNS + 1]):
        start, stop, trained = whole(first), whole(last), bool(labelled[first])
        if stop - start > 1.5 * _SHOWN_TOKENS:
            head, tail = whole(start + _SHOWN_TOKENS // 2), whole(stop - _SHOWN_TOKENS // 2)
            pieces += [{"text": text(start, head), "trained": trained}, {"omitted": tail - head}]
            start = tail
        if stop > start:
            pieces.append({"text": text(start, stop), "trained": trained})
    return pieces + ([{"omitted": len(ids) - cuts[_SHOWN_RUNS]}] if len(cuts) > _SHOWN_RUNS + 1 else [])
