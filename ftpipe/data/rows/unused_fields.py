"""Finds a row's "leftovers", the fields that training does not use, and classifies how harmful ignoring each is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ftpipe.data.rows.records import comparable, is_empty, normalise_name, strings_in

# Each leftover's name, with the kinds that it was seen to have.
LeftoverKinds = dict[str, list[str]]

# Names of fields that say whether, or how much, the row's answer should be learnt.
_VERDICTS = re.compile(
    r"labels?|kto_tag|rating|score|reward|rank|feedback|votes?|thumbs?(_up|_down)?|preference|(loss_|sample_)?weight"
    r"|loss|train|helpfulness|correctness|(is_)?(correct|valid|good|bad|desirable|accepted|preferred|(un)?safe)"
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
# A template of just one column's numbers, such as {stars:.0f}.
_FORMATTED = re.compile(r"^\{(.*):\.\df\}$")
# The options of a multiple-choice question matter however short they are.
OPTION = re.compile(r"((option|choice|answer|op)_?)?[a-h]|(option|choice)_?\d")
# Names of fields that hold what a prompt asks about, and of those that hold a chain of thought.
_EVIDENCE = re.compile(
    r"(?!original_|raw_)(\w+_)?(context|passage|paragraph|article|document|story|table|schema|evidence|premise"
    r"|hypothesis|background|transcript)s?(_?(text|\d))?|input|(input|source)_text|body"
)
THOUGHT = re.compile(r"(\w+_)?(cot|reasoning|thinking|thoughts?|rationale)(_(content|text|trace|process|trajectory))?")
# The column in which predict marks the answers that reached the token limit.
_CUT_OFF = re.compile(r"(\w+_)?cut_off")
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?id|idx|index|hash|ur[il]|link|path|file(name)?|source|dataset|split|license|date|time(stamp)?|at"
    r"|lang(uage)?|model|version|author|meta(data)?|kwargs|signature)s?|unnamed.*"
)
# Three words, or a run of a script that has no spaces. The match starts at a word's last letter: trying each of its
# letters takes quadratic time on a long hash or on base64.
_PROSE = re.compile(r"[^\W\d](?:[^\w\s]|\d)*\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
# In a script that has no spaces, each character counts as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+")
_LONGEST_VERDICT = 24


class Kind:
    """The categories of field that training does not use. They are plain strings so that they can be cached."""

    # A harmless field, prose that goes unused, and a class label beside raw text.
    QUIET, TEXT, CLASS = "quiet", "text", "class"
    # A rating of the answer. The rating's value follows, since a rating that never varies is harmless.
    VERDICT = "verdict "
    # Structures that would be trained as text: objects, a list of plain values, and a Python literal.
    JSON, LIST, LITERAL = "json", "list", "literal"
    # A role beside raw text, which suggests one turn in each row.
    THREAD = "thread"
    # A mark that the row's answer is not whole.
    CUT_OFF = "cut off"
    # What the prompt lacks: an option to choose, what it asks about, and what differs between rows with one prompt.
    OPTION, EVIDENCE, TELLS_APART = "option", "evidence", "tells apart"
    # A chain of thought under a name that is not read, and an image's name or address in a column that is not.
    THOUGHT, IMAGE = "thought", "image"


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
            elif not is_raw_text and _CUT_OFF.fullmatch(name) and is_short and comparable(value) == 1:
                yield name, Kind.CUT_OFF
            elif not is_raw_text and OPTION.fullmatch(name):
                yield name, Kind.QUIET if _is_among(str(value), used_texts) else Kind.OPTION
            elif not is_raw_text and name in ("choices", "options"):
                yield (
                    name,
                    Kind.QUIET if all(_is_among(each, used_texts) for each in strings_in(value)) else Kind.EVIDENCE,
                )
            elif is_raw_text and _CLASSES.fullmatch(key):
                yield name, Kind.CLASS
            # A rating matters only if the objective imitates every answer, good or bad.
            elif learns_all and not is_raw_text and is_short and is_verdict(key):
                yield name, Kind.VERDICT + str(value).strip().lower()
            elif is_bookkeeping(key) or not any(_is_new_prose(each, used_texts) for each in strings_in(value)):
                yield name, Kind.QUIET
            elif not is_raw_text and _EVIDENCE.fullmatch(key) and _is_mostly_new(value, used_texts):
                yield name, Kind.EVIDENCE
            elif learns_all and not is_raw_text and THOUGHT.fullmatch(name) and _is_mostly_new(value, used_texts):
                yield name, Kind.THOUGHT
            else:
                yield name, Kind.TEXT


def is_verdict(name: str) -> bool:
    """Return whether a column's name suggests a rating of the answer, such as `score` or `is_correct`."""
    return bool(_VERDICTS.fullmatch(name))


def names_a_class(name: str) -> bool:
    """Return whether a column's name suggests a classifier's labels, such as `category` or `intent`."""
    return bool(_CLASS_NAMES.fullmatch(normalise_name(_FORMATTED.sub(r"\1", name))))


def is_bookkeeping(name: str) -> bool:
    """Return whether a column's name suggests metadata, such as an id, a URL or a date."""
    return bool(_BOOKKEEPING.fullmatch(name))


def is_new_leftover(known: LeftoverKinds, name: str, kind: str) -> bool:
    """Return whether an unused field could matter and is not already among those `known` for its file."""
    seen = known.get(name, [])
    varies = kind.startswith(Kind.VERDICT) and sum(each.startswith(Kind.VERDICT) for each in seen) > 1
    return kind != Kind.QUIET and kind not in seen and not varies


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(text[:2000]))


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _is_among(text: str, used_texts: list[str]) -> bool:
    return any(text.strip() in used for used in used_texts)


def _is_mostly_new(value: Any, used_texts: list[str]) -> bool:
    """Return whether a field is more than a copy of trained text that was tidied or shortened a little."""
    words = words_in(" ".join(strings_in(value)))
    return 4 * len(words - words_in(" ".join(used_texts))) > len(words)


def _is_new_prose(text: str, used_texts: list[str]) -> bool:
    """Return whether `text` is prose that does not just repeat `used_texts`, the texts that are trained on."""
    if not is_prose(text) or _is_among(text, used_texts):
        return False
    return len(used_texts) < 2 or not all(used.strip() in text for used in used_texts)
