"""The scorers of mathematical answers: `number` for one plain number, and `math` for any expression."""

import re
import threading
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.data.eval_questions import Question
from ftpipe.pipeline.errors import InputError
from ftpipe.scorers.base import Answered, MatchScorer, Scorer, Scores, nearly_all

# A hyphen after a word or a number is no sign. Digits are limited, since Python refuses to convert thousands.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−])?[$€£]?"
    r"(?P<value>(\d{1,3}(,\d{3}){1,99}(?!\d)|\d{1,300})(\.\d{1,300})?([eE][-+]?\d{1,3}(?!\d))?|(?<!\w)\.\d{1,300})"
    r"(/(?P<divisor>[1-9]\d{0,99}))?"
)
_FRACTION = re.compile(
    r"(?P<whole>(?<![\d.])\d{1,99})?\\[dt]?frac"
    r"(?:\{(?P<top>-?\d{1,99})\}|(?P<digit>\d))(?:\{(?P<bottom>[1-9]\d{0,99})\}|(?P<last>[1-9]))"
)
# LaTeX's spacing, and the signs and units around a number.
_DECORATION = re.compile(r"\\[!,;]|\\(?=[$%])|\^\{?\\circ\}?|\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\d)?")
# In Markdown the same marks begin a heading, as in "#### Step 2".
_GSM8K_RESULT = re.compile(r"####\s*(?![\s*]*[^\W\d])(.*)")
_BOXED = re.compile(r"\\boxed\s*\{")
# What shows, before or after a number, that it is part of an expression.
_OPERAND = re.compile(r"([{^_√/]|[(\[]\s*-?[\d./]+\s*,\s*|(\b[a-z]|\}|\^\w+|\\pi|π)\s*[-+*]\s*|\b[xyz]\s*[<>≤≥]\s*)$")
_COEFFICIENT = re.compile(r"[\^}√π]|\\(?![)\]n])|[xyzi]\b|\s*[-+*/]\s*(\\|[xyzi]\b)")
_EXPRESSION = re.compile(r"\\[a-zA-Z]+|[\^√π]|[(\[]\s*-?\d[^()]{0,40},|\d[xyzi]\b|\b[xyz]\s*[-+*/<>]")
# A number alone, or as the result that ends a solution. An address or an id that ends in digits is neither.
_ENDS_IN_A_RESULT = re.compile(
    r"(^|####|\\boxed\{|=|:\s|\bis\s|=.{0,200}\s)[\s*$]*" + _NUMBER.pattern + r"[\s.%*$}\\)\]]*$", re.DOTALL
)
_ENDING, _LONGEST_EXPRESSION = 400, 80
_SECONDS = 5


class Number(MatchScorer):
    """The answer ends in the same number as the reference, however it is written."""

    title = "same number"

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        return nearly_all(map(_ends_in_a_number, references)) and not any(map(_is_an_expression, references))

    def check(self, questions: Sequence[Question]) -> None:
        if found := next((each.reference for each in questions if _is_an_expression(each.reference)), None):
            raise InputError(
                f"number compares plain numbers, and the answer {_result_in(found.content).strip()} is none. "
                "Use math in its place, which compares any expressions."
            )

    def extract(self, reply: Reply) -> Fraction | None:
        """Return the number that is boxed or follows `####`, or else the text's last, unless it is in an expression."""
        text = _FRACTION.sub(_as_plain_fraction, _DECORATION.sub("", reply.content).replace("{,}", ","))
        result = _result_in(text)
        numbers = list(_NUMBER.finditer(result))
        is_boxed = result is not text and bool(_BOXED.search(text))
        if not numbers or (is_boxed and numbers[1:]):
            return None
        # An answer's reasoning comes before its result.
        match = numbers[-1] if result is text else numbers[0]
        before, after = result[max(match.start() - 40, 0) : match.start()], result[match.end() :]
        if _OPERAND.search(before) or _COEFFICIENT.match(after):
            return None
        value = Fraction(match["value"].replace(",", "")) / int(match["divisor"] or 1)
        return -value if match["sign"] else value


class Math(Scorer):
    """The answer's result equals the reference's as mathematics, by math-verify."""

    title = "equal mathematics"

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        are_expressions = list(map(_is_an_expression, references))
        are_results = (
            found or _ends_in_a_number(each) for each, found in zip(references, are_expressions, strict=True)
        )
        return any(are_expressions) and nearly_all(are_results)

    def applies_to(self, question: Question) -> bool:
        return super().applies_to(question) and bool(_parsed(question.reference.content))

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [self._score(each.reply, each.question.reference) for each in answers]

    def _score(self, reply: Reply, reference: Reply) -> float | None:
        from math_verify import verify

        if not (wanted := _parsed(reference.content)):
            return None
        given = [] if reply.is_in_thought else _parsed(reply.content)
        return float(verify(wanted, given, timeout_seconds=_time_limit()))


@lru_cache(4096)
def _parsed(text: str) -> list[Any]:
    """Return what math-verify makes of a text's result."""
    from math_verify import parse

    result = _result_in(text).strip()
    # Outside of delimiters, math-verify reads LaTeX as the first number in it.
    is_bare = len(result) <= _LONGEST_EXPRESSION and not re.search(r"\$|\\[(\[]|(?<![\\{\w])[^\W\d]{3}", result)
    is_marked = result != text.strip() and bool(_BOXED.search(text))
    return list(parse(f"\\boxed{{{result}}}" if is_bare or is_marked else result, parsing_timeout=_time_limit()))


def _time_limit() -> Any:
    # math-verify's limit is a signal, which only the main thread can set.
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


def _result_in(text: str) -> str:
    """Return what the text's last box holds, or the line after its last `####`, or else the text itself."""
    if boxes := list(_BOXED.finditer(text)):
        start, depth = boxes[-1].end(), 1
        for brace in re.compile("[{}]").finditer(text, start):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return text[start : brace.start()]
        return text[start:]
    return next(reversed(_GSM8K_RESULT.findall(text)), text)


def _ends_in_a_number(reply: Reply) -> bool:
    return bool(_ENDS_IN_A_RESULT.search(reply.content.strip()[-_ENDING:]))


def _is_an_expression(reply: Reply) -> bool:
    """Return whether a reference's result is mathematics other than one plain number."""
    result = _result_in(reply.content)
    is_short = len(result) <= _LONGEST_EXPRESSION and "\n" not in result.strip()
    return is_short and bool(_EXPRESSION.search(result)) and Number().extract(reply) is None


def _as_plain_fraction(found: re.Match[str]) -> str:
    top, bottom = int(found["top"] or found["digit"]), int(found["bottom"] or found["last"])
    return f"{int(found['whole'] or 0) * bottom + top}/{bottom}"
