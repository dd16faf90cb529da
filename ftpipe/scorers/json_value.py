"""Both answers are the same JSON value. Each field's share of right values is given too."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ftpipe.data.chat.replies import Reply
from ftpipe.scorers.base import Answered, Comparing, shares

_MOST_FIELDS = 40


class JsonValue(Comparing):
    def __str__(self) -> str:
        return "equal JSON"

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        return all(each.content.lstrip()[:1] in "{[" and JsonValue().extract(each) for each in references)

    def extract(self, reply: Reply) -> str | None:
        return canonical(reply.content)

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        pairs = [(wanted, given) for wanted, given in self._extracted(answers) if wanted is not None]
        fields: dict[str, list[bool]] = {}
        for wanted, given in pairs:
            found = dict(_fields(json.loads(given or "null")))
            for name, value in _fields(json.loads(wanted)):
                fields.setdefault(f"field {name}", []).append(found.get(name) == value)
        commonest = sorted(fields.items(), key=lambda field: -len(field[1]))[:_MOST_FIELDS]
        return shares({"valid JSON": [given is not None for _, given in pairs], **dict(commonest)})


def canonical(text: str) -> str | None:
    """Return one spelling for each JSON value, or None for a text that is not JSON."""
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> Any:
    """Normalize a number: 1.0 is 1, while true stays apart from it, unlike in Python."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the values in nested objects by their dotted names. A list is one value."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _fields(item, f"{path}.{name}" if path else name)
    elif path:
        yield path, json.dumps(value)
