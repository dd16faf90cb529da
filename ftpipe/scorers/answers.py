"""Whether a model's answer counts as the one that the data gives."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_FINAL_NUMBER = r"####\s*\$?(-?[\d,]*\.?\d+)"
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True)
class Scorer:
    kind: str
    pattern: str | None = None

    @classmethod
    def suiting(cls, references: Sequence[str]) -> "Scorer":
        """Return the first scorer that can read every reference."""
        candidates = [cls("regex", _FINAL_NUMBER)]
        if all(each.lstrip()[:1] in "{[" for each in references):
            candidates.append(cls("json"))
        return next((each for each in candidates if None not in map(each.extract, references)), cls("exact"))

    def __str__(self) -> str:
        return {"exact": "exact match", "json": "equal JSON"}.get(self.kind) or f"same group of {self.pattern}"

    def extract(self, text: str) -> str | None:
        """Return what is compared, or None where the text has no such thing."""
        if self.kind == "json":
            try:
                return json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
            except (ValueError, RecursionError):
                return None
        if self.pattern is None:
            return text.strip()
        # The last, since working comes before the result.
        *_, match = None, *re.finditer(self.pattern, text)
        found = match and match[min(match.re.groups, 1)]
        if found is None:
            return None
        return found.strip().replace(",", "") if _GROUPED_NUMBER.fullmatch(found.strip()) else found.strip()

    def is_right(self, answer: str, reference: str) -> bool | None:
        """Score an answer, or return None if the reference itself cannot be read."""
        wanted = self.extract(reference)
        return None if wanted is None else self.extract(answer) == wanted


def _number(text: str) -> Any:
    """Normalize a number: 1.0 is 1, while true stays apart from it, unlike in Python."""
    value = float(text)
    return int(value) if value.is_integer() else value
