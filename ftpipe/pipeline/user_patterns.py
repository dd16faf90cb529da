"""Regular expressions that a user or a recipe gives: Python's syntax, with limits on their size and their time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import regex

from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import shortened

_SECONDS = 1.0
_MOST_CHARACTERS = 100_000
# An escape, a set of characters, a count of repeats, or else one character.
_PIECE = re.compile(r"\\N\{.*?\}|\\.|\[\^?\]?(?:\\.|[^\\\]])*\]|\{(?=[\d,])(?P<least>\d*)(?:,\d*)?\}|.", re.DOTALL)


class UserPattern:
    """A compiled pattern. A match that takes too long raises InputError, so it never counts as no match."""

    def __init__(self, text: str, name: str, flags: int = 0) -> None:
        """`name` says in messages where the pattern was given, as in eval.regex=TEXT."""
        self._name = shortened(name, 200)
        try:
            self._compiled = _compiled(text, flags)
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            raise InputError(f"{self._name} is no regular expression that can be used: {error}.") from None

    def last_match(self, text: str) -> regex.Match[str] | None:
        with self._explaining_timeout(text):
            matches = list(self._compiled.finditer(text, timeout=_SECONDS))
        return matches[-1] if matches else None

    def matches_whole(self, text: str) -> bool:
        with self._explaining_timeout(text):
            return bool(self._compiled.fullmatch(text, timeout=_SECONDS))

    @contextmanager
    def _explaining_timeout(self, text: str) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise InputError(
                f"{self._name} takes over the limit of {_SECONDS:g} s to match {shortened(text, 80)!r}. Rewrite it so "
                r"that its repeats cannot match the same text in several ways, as [\s\S]+ in place of (.|\s)+."
            ) from None


@lru_cache(16)
def _compiled(text: str, flags: int) -> regex.Pattern[str]:
    too_long = ValueError(f"with its repeats written out, it is over the limit of {_MOST_CHARACTERS:,} characters")
    if len(text) > _MOST_CHARACTERS:
        raise too_long
    # `regex` is used for its time limit only. Its further syntax would give a mistyped pattern some meaning.
    re.compile(text, flags)
    pieces = list(_PIECE.finditer(text))
    if _written_out_length(pieces) > _MOST_CHARACTERS:
        raise too_long
    # It would take the braces of \\boxed{d} for a fuzzy match.
    return regex.compile("".join(r"\{" if piece[0] == "{" else piece[0] for piece in pieces), flags)


def _written_out_length(pieces: list[re.Match[str]]) -> int:
    """Count the pieces that `regex` compiles, which copies what is repeated. Its time limit does not cover that."""
    # For each group that is open, the lengths of its items so far.
    groups = [[0]]
    for piece in pieces:
        if piece[0] == "(":
            groups.append([1])
        elif piece[0] == ")" and groups[1:]:
            inner = sum(groups.pop())
            groups[-1].append(inner)
        elif piece[0] == "+" or piece["least"]:
            groups[-1][-1] *= int(piece["least"] or 1) + 1
        elif not piece[0].isspace():
            groups[-1].append(1)
    return sum(map(sum, groups))
