"""Finds a row's "leftovers", the fields that training does not use, and classifies how harmful ignoring each is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ftpipe.data.rows.records import is_empty, normalise_name

# Each leftover's name, with the kinds that it was seen to have.
LeftoverKinds = dict[str, list[str]]

# Names of fields that say whether, or how much, the row's answer should be learnt.
_VERDICTS = re.compile(
    r"labels?|kto_tag|rating|score|reward|rank|feedback|votes?|thumbs?(_up|_down)?|preference|(loss_|sample_)?weight"
    r"|loss|train|helpfulness|correctness|(is_)?(correct|good|bad|desirable|accepted|preferred|(un)?safe)"
)
# Names of fields that a classifier would predict from the row's raw text.
_CLASSES = re.compile(
    r"(\w+_)?(labels?|sentiment)|label_\w+|category|class(_name)?|intent|emotion|target|summary|translation"
)
# Names of fields that hold a class, if their values are short and repeat.
_CLASS_NAMES = re.compile(
    r"(\w+_)?(label|category|class|intent|sentiment|emotion|topic|team|department|queue|priority|severity|rating|stars)"
    r"s?(_(name|text|id))?"
)
# The options of a multiple-choice question matter however short they are.
OPTION = re.compile(r"((option|choice|answer|op)_?)?[a-h]|(option|choice)_?\d")
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?id|idx|index|hash|ur[il]|link|path|file(name)?|source|dataset|split|license|date|time(stamp)?|at"
    r"|lang(uage)?|model|version|author|meta(data)?|kwargs|signature)s?|unnamed.*"
)
# Three words, or a run of a script that has no spaces. The match starts at a word's last letter: trying each of its
# letters takes quadratic time on a long hash or on base64.
_PROSE = re.compile(r"[^\W\d](?:[^\w\s]|\d)*\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
_LONGEST_VERDICT = 24


class Kind:
    """The categories of field that training does not use. They are plain strings so that they can be cached."""

    # A harmless field, prose that goes unused, and a class label beside raw text.
    QUIET, TEXT, CLASS = "quiet", "text", "class"
    # A rating of the answer. The rating's value follows, since a rating that never varies is harmless.
    VERDICT = "verdict "
    # Structures that would be trained as text: objects, a list of plain values, and a Python literal.
    JSON, LIST, LITERAL = "json", "list", "literal"
    # A role beside raw text, which suggests one turn in each row, and a mark that the row belongs to a test split.
    THREAD, TEST_SPLIT = "thread", "test split"


@dataclass
class Leftovers:
    """Collects the unused fields of one row while it is read."""

    unused: list[tuple[str, Any]] = field(default_factory=list)
    # Lists and mappings that were written into the text as JSON.
    structures: list[tuple[str, Any]] = field(default_factory=list)

    def add(self, mapping: dict[str, Any], owner: str = "") -> None:
        """Record a dict's non-empty fields as unused. `owner` says where they are, such as "a message"."""
        suffix = f" of {owner}" if owner else ""
        self.unused += [(name + suffix, value) for name, value in mapping.items() if not is_empty(value)]

    def kinds(self, used_texts: list[str], *, is_raw_text: bool, learns_all: bool) -> Iterator[tuple[str, str]]:
        """Yield each unused field's name and category, such as harmless, prose or a rating of the answer."""
        for name, value in self.structures:
            # A list of plain values is often several answers, and only an answer is usually meant as JSON.
            is_nested = isinstance(value, dict) or any(isinstance(item, dict | list) for item in value)
            yield name, Kind.JSON if is_nested else Kind.LIST
        for name, value in self.unused:
            key = name.partition(" ")[0]
            is_short = not isinstance(value, dict | list) and len(str(value)) <= _LONGEST_VERDICT
            if is_raw_text and key == "role":
                yield name, Kind.THREAD
            elif key == "split" and str(value).lower() in ("test", "validation", "valid", "dev", "eval"):
                yield name, Kind.TEST_SPLIT
            elif not is_raw_text and OPTION.fullmatch(name):
                yield name, Kind.TEXT
            elif is_raw_text and _CLASSES.fullmatch(key):
                yield name, Kind.CLASS
            # A rating matters only if the objective imitates every answer, good or bad.
            elif learns_all and not is_raw_text and is_short and is_verdict(key):
                yield name, Kind.VERDICT + str(value).strip().lower()
            else:
                is_text = not is_bookkeeping(key) and any(_is_new_prose(each, used_texts) for each in _strings(value))
                yield name, Kind.TEXT if is_text else Kind.QUIET


def is_verdict(name: str) -> bool:
    """Return whether a column's name suggests a rating of the answer, such as `score` or `is_correct`."""
    return bool(_VERDICTS.fullmatch(name))


def names_a_class(name: str) -> bool:
    """Return whether a column's name suggests a classifier's labels, such as `category` or `intent`."""
    return bool(_CLASS_NAMES.fullmatch(normalise_name(name)))


def is_bookkeeping(name: str) -> bool:
    """Return whether a column's name suggests metadata, such as an id, a URL or a date."""
    return bool(_BOOKKEEPING.fullmatch(name))


def is_new_leftover(known: LeftoverKinds, name: str, kind: str) -> bool:
    """Return whether an unused field could matter and is not already among those `known` for its file."""
    seen = known.get(name, [])
    varies = kind.startswith(Kind.VERDICT) and sum(each.startswith(Kind.VERDICT) for each in seen) > 1
    return kind != Kind.QUIET and kind not in seen and not varies


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_new_prose(text: str, used_texts: list[str]) -> bool:
    """Return whether `text` is prose that does not just repeat `used_texts`, the texts that are trained on."""
    if not _PROSE.search(text[:2000]) or any(text.strip() in used for used in used_texts):
        return False
    return len(used_texts) < 2 or not all(used.strip() in text for used in used_texts)
