"""Both answers end in the same number, however it is written."""

import re
from fractions import Fraction

from ftpipe.data.chat.replies import Reply
from ftpipe.scorers.base import Comparing

# A hyphen after a word or a number is no sign. Digits are limited, since Python refuses to convert thousands.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−])?[$€£]?"
    r"(?P<value>(\d{1,3}(,\d{3}){1,99}(?!\d)|\d{1,300})(\.\d{1,300})?([eE][-+]?\d{1,3}(?!\d))?|(?<!\w)\.\d{1,300})"
    r"(/(?P<divisor>[1-9]\d{0,99}))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_RESULT_MARKER = re.compile(r"####|\\boxed\b")


class Number(Comparing):
    def __str__(self) -> str:
        return "same number"

    def extract(self, reply: Reply) -> Fraction | None:
        """Return the number that follows the last marker of a result, or else the last number."""
        text = _LATEX_FRACTION.sub(r"\1/\2", reply.content).replace("{,}", ",")
        *before, rest = _RESULT_MARKER.split(text)
        *_, last = None, *_NUMBER.finditer(text)
        if not (match := (_NUMBER.search(rest) if before else None) or last):
            return None
        value = Fraction(match["value"].replace(",", "")) / int(match["divisor"] or 1)
        return -value if match["sign"] else value
