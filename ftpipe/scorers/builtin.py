"""The built-in scorers, and the table of their names."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.pipeline.package_versions import require_package
from ftpipe.pipeline.user_patterns import UserPattern
from ftpipe.scorers.base import Answered, MatchScorer, Scorer, Scores, nearly_all
from ftpipe.scorers.mathematics import Math, Number

_AS_IN_GSM8K = r"####\s*\$?(-?[\d,]*\.?\d+)"
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_FENCED = re.compile(r"\s*```(?:json)?[ \t]*\n(.*?)```\s*", re.DOTALL | re.IGNORECASE)
_MOST_FIELDS = 40
# rouge-score's own tokenizer drops all but ASCII. In scripts without spaces, each character counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])(?:[^\W_]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]))+")


class Exact(MatchScorer):
    """The answer equals the reference, ignoring surrounding whitespace."""

    title = "exact match"
    compares_labels = True

    def extract(self, reply: Reply) -> str:
        return reply.content.strip()


class Choice(Exact):
    """Exact match, where the model's answer is the class label to which it gives the highest likelihood.

    This way the model cannot invent a label, and an untrained model is scored fairly.
    """

    title = "the likeliest label"
    ranks_labels = True


@dataclass(frozen=True)
class Regex(MatchScorer):
    """A regular expression captures the same text in the answer as in the reference."""

    regex: str | None = None

    title = "same group of"

    def __str__(self) -> str:
        return f"{self.title} {self.regex or _AS_IN_GSM8K}"

    def extract(self, reply: Reply) -> str | None:
        text = self.regex or _AS_IN_GSM8K
        match = UserPattern(text, f"The pattern {text}").last_match(reply.content)
        found = match[min(match.re.groups, 1)] if match else None
        if found is None:
            return None
        return found.strip().replace(",", "") if _GROUPED_NUMBER.fullmatch(found.strip()) else found.strip()


class JsonValue(MatchScorer):
    """The answer is the same JSON value as the reference. Each field's accuracy is a sub-score."""

    title = "equal JSON"

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        return nearly_all(each.content.lstrip()[:1] in "{[" and JsonValue().extract(each) for each in references)

    def extract(self, reply: Reply) -> str | None:
        fenced = _FENCED.fullmatch(reply.content)
        return _canonical(fenced[1] if fenced else reply.content)

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        pairs = [(wanted, given) for wanted, given in self._extracted(answers) if wanted is not None]
        fields: dict[str, list[bool]] = {}
        for wanted, given in pairs:
            found = dict(_fields(json.loads(given or "null")))
            for name, value in _fields(json.loads(wanted)):
                fields.setdefault(f"field {name}", []).append(found.get(name) == value)
        commonest = sorted(fields.items(), key=lambda field: -len(field[1]))[:_MOST_FIELDS]
        fenced = [bool(_FENCED.fullmatch(each.reply.content)) for each in answers]
        parts = {"valid JSON": [given is not None for _, given in pairs], "fenced": fenced if any(fenced) else []}
        return _shares(parts | dict(commonest))


def _canonical(text: str) -> str | None:
    """Serialize JSON text again so that equal values give equal strings. Return None for invalid JSON."""
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> Any:
    """Parse a JSON float, turning 1.0 into 1 so that both serialize alike."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and JSON text of each leaf of nested objects. A list counts as one leaf."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _fields(item, f"{path}.{name}" if path else name)
    elif path:
        yield path, json.dumps(value)


class ToolCall(MatchScorer):
    """The answer calls the same tools with the same arguments as the reference, in any order."""

    title = "same tool calls"
    prefers_calls = True

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        return 2 * sum(bool(each.calls) for each in references) >= len(references)

    def extract(self, reply: Reply) -> list[tuple[str, str]]:
        return sorted((call["name"], str(_canonical(json.dumps(call["arguments"])))) for call in reply.calls)

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        pairs = self._extracted(answers)
        calls = [(wanted, given) for wanted, given in pairs if wanted]
        return _shares(
            {
                "right names": [[n for n, _ in wanted] == [n for n, _ in given] for wanted, given in calls],
                "right names and arguments": [wanted == given for wanted, given in calls],
                "no call where none is due": [not given for wanted, given in pairs if not wanted],
            }
        )


class Rouge(Scorer):
    """ROUGE-L's F-measure, from Google's rouge-score."""

    title = "ROUGE-L"

    def __init__(self) -> None:
        require_package("rouge_score", "eval.score=rouge", "'ftpipe[rouge]'")

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [*_measured("rougeL", answers)]

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        return {f"ROUGE-{n}": fmean(_measured(f"rouge{n}", answers)) for n in (1, 2)}


def _measured(kind: str, answers: Sequence[Answered]) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower())))
    return [float(scorer.score(each.question.reference.content, each.reply.content)[kind].fmeasure) for each in answers]


def _shares(outcomes: dict[str, list[bool]]) -> dict[str, float]:
    return {name: fmean(each) for name, each in outcomes.items() if each}


# Unless the user names one, or the answers are labels, the first that suits the data's answers is taken.
SCORERS: dict[str, type[Scorer]] = {
    "exact": Exact,
    "tool_call": ToolCall,
    "json": JsonValue,
    "number": Number,
    "math": Math,
    "regex": Regex,
    "choice": Choice,
    "rouge": Rouge,
}


def scorer_suiting(references: Sequence[Reply]) -> Scorer | None:
    return next((each() for each in SCORERS.values() if each.suits(references)), None)
