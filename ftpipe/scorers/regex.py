"""A regular expression finds the same thing in both answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ftpipe.data.chat.replies import Reply
from ftpipe.scorers.base import Comparing

_AS_IN_GSM8K = r"####\s*\$?(-?[\d,]*\.?\d+)"
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True)
class Regex(Comparing):
    regex: str | None = None

    def __str__(self) -> str:
        return f"same group of {self.regex or _AS_IN_GSM8K}"

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        return None not in map(Regex().extract, references)

    def extract(self, reply: Reply) -> str | None:
        # The last, since working comes before the result.
        *_, match = None, *re.finditer(self.regex or _AS_IN_GSM8K, reply.content)
        found = match and match[min(match.re.groups, 1)]
        if found is None:
            return None
        return found.strip().replace(",", "") if _GROUPED_NUMBER.fullmatch(found.strip()) else found.strip()
