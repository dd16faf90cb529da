"""Showing a workbook's number or date as its cell does: 007, 15%, $1,200.50 or 31.01.2026."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import Any

# The formats that a workbook names by number only. Those that follow the reader's country, such as 14, are left out.
BUILT_IN = {
    **dict(enumerate(("0", "0.00", "#,##0", "#,##0.00"), 1)),
    **dict(enumerate(("0%", "0.00%"), 9)),
    **dict(enumerate(("d-mmm-yy", "d-mmm", "mmm-yy", "h:mm AM/PM", "h:mm:ss AM/PM", "h:mm", "h:mm:ss"), 15)),
    **dict(enumerate(("#,##0 ;(#,##0)", "#,##0 ;(#,##0)", "#,##0.00;(#,##0.00)", "#,##0.00;(#,##0.00)"), 37)),
    **dict(enumerate(("mm:ss", "[h]:mm:ss"), 45)),
}
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
# Conditions, other scripts' numerals, and the marks of the reader's own date and time formats.
_NOT_SHOWN = re.compile(r"\[([<>=]|dbnum|natnum|\$-(f800|f400|x-sys))", re.IGNORECASE)
_DIGITS = ("0", "#", "?")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def shown(value: Any, code: str | None = None) -> str:
    """Return a cell's text. Without a format `code`, or with one that is not understood, that is its plain value."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections(code) if code else None
    if isinstance(value, int | float):
        # A spreadsheet keeps 15 digits, and stores 5 as 5.0.
        plain = f"{value:.15g}"
        return (sections and _number(Decimal(plain), sections)) or plain
    if isinstance(value, timedelta):
        return _duration(value, sections[0] if sections else [])
    moment = value if isinstance(value, datetime) else _as_moment(value)
    return (sections and _moment(moment, sections[0])) or str(value.isoformat())


@lru_cache(256)
def _sections(code: str) -> list[list[str]] | None:
    """Split a format into tokens, in a section each for positive numbers, negative ones and zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return None if _NOT_SHOWN.search(code) else sections


def _literal(token: str) -> str:
    if token.startswith("["):
        # A currency, as in [$€-407], or else a colour.
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: Decimal, sections: list[list[str]]) -> str | None:
    has_own_sign = value < 0 and len(sections) > 1
    tokens = sections[1 if has_own_sign else 2 if not value and len(sections) > 2 else 0]
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if not value.is_finite() or {"e", "E", "/", "@"}.intersection(tokens):
        return None
    if not places:
        plain = str(abs(value) if has_own_sign else value)
        return "".join(plain if token.lower() == "general" else _literal(token) for token in tokens).strip()
    point = tokens.index(".") if "." in tokens[: places[-1]] else places[-1] + 1
    whole_places, decimal_places = [at for at in places if at < point], [at for at in places if at > point]
    # A comma after the digits stands for thousands.
    scale = 2 * tokens.count("%") - 3 * tokens[places[-1] :].count(",")
    rounded = _EXACT.quantize(abs(value).scaleb(scale), Decimal(1).scaleb(-len(decimal_places)))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(tokens[:point].count("0"))
    pieces = ["" if token in (*_DIGITS, ",") else _literal(token) for token in tokens]
    if decimal_places:
        pieces[point] += decimals.rstrip("0").ljust(tokens[point : places[-1] + 1].count("0"), "0")
    if "," in tokens[places[0] : point]:
        pieces[places[0]] = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    else:
        # Digits fill their places from the right, as in 000-0000, and the first place takes what is left.
        for at in reversed(whole_places[1:]):
            pieces[at], whole = whole[-1:], whole[:-1]
        first = min(places[0], point)
        pieces[first] = whole + pieces[first]
    return ("-" if value < 0 and rounded and not has_own_sign else "") + "".join(pieces).strip()


def _as_moment(value: date | time) -> datetime:
    return datetime.combine(value, time()) if isinstance(value, date) else datetime.combine(date(1899, 12, 31), value)


def _moment(moment: datetime, tokens: list[str]) -> str | None:
    codes = [token.lower() for token in tokens]
    is_foreign = any(re.fullmatch(r"\[\$-(?!(\w*09|en\b.*)\]).*", code) for code in codes)
    has_names = any(code.startswith(("mmm", "ddd")) for code in codes)
    if (is_foreign and has_names) or {"0", "a", "b", "e", "g"}.intersection(codes):
        return None
    hour = (moment.hour + 11) % 12 + 1 if "am/pm" in codes else moment.hour
    numbers = {"y": moment.year % 100, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    names = {"yyy": "%Y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    fields = [at for at, code in enumerate(codes) if code[0] in numbers]
    letters = "".join(codes[at][0] for at in fields)
    pieces = [
        moment.strftime(names[code]) if code in names else _literal(token)
        for token, code in zip(tokens, codes, strict=True)
    ]
    for number, at in enumerate(fields):
        if codes[at] not in names:
            # The letter m is the minute beside an hour or a second, and otherwise the month.
            is_minute = letters[: number + 1].endswith("hm") or letters[number:].startswith("ms")
            pieces[at] = f"{moment.minute if is_minute else numbers[letters[number]]:0{min(len(codes[at]), 2)}}"
    return "".join(pieces).strip()


def _duration(value: timedelta, tokens: list[str]) -> str:
    minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
    text = f"{'-' if value < timedelta() else ''}{minutes // 60}:{minutes % 60:02}"
    return (
        text if tokens and not any(token.lower().strip("[")[:1] == "s" for token in tokens) else f"{text}:{seconds:02}"
    )
