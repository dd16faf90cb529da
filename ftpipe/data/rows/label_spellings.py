"""Class labels that differ only in spelling: finding them, and giving a row's label its usual spelling."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

from ftpipe.data.messages import Conversation, ReasoningPart

# A sign at either end of a word means something, as in "A-", "C++" or "-1". Only those between words are separators.
_SEPARATOR = re.compile(r"(?<=[^\W_])(?:[\s_]+|-|\s+-\s+)(?=[^\W_])")
_FINAL_STOP = re.compile(r"(?<=[^\W\d_])\.\Z")
_SPACE_OUTSIDE_NUMBERS = re.compile(r"(?<!\d)\s|\s(?!\d)")
# A label is rare beside one that has this many times its rows.
_RARE_RATIO = 5
# In fewer characters, case or one letter may be the whole point: "mW" and "MW", "type_II" and "type_III".
_SHORTEST_WORD = 3
# "Iran" is no typo for "Iraq".
_SHORTEST_WITH_TYPO = 5


class Misspelling(NamedTuple):
    label: str
    usual: str
    # The two differ by a letter, so they may be two classes after all. Otherwise only case or separators differ.
    is_typo: bool


def label_key(label: str) -> str:
    """Return a label without its case, spacing, separators and final full stop. "1-2" stays apart from "12"."""
    return _SPACE_OUTSIDE_NUMBERS.sub("", _words(label))


def _words(label: str) -> str:
    return _SEPARATOR.sub(" ", _FINAL_STOP.sub("", label.casefold()))


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each `label_key` to its commonest spelling, given each label's number of rows."""
    spellings: dict[str, list[str]] = {}
    # In a tie, lower case wins.
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        spellings.setdefault(label_key(label), []).append(label)
    return {
        key: usual
        for key, (usual, *others) in spellings.items()
        if len(key) >= _SHORTEST_WORD or all(counts[each] * _RARE_RATIO <= counts[usual] for each in others)
    }


def misspellings(counts: Mapping[str, int]) -> Iterator[Misspelling]:
    """Yield the other spellings of each label, and then the rare labels that are one typo away from a common one."""
    spellings, totals = usual_spellings(counts), dict[str, int]()
    for label, rows in counts.items():
        usual = spellings.get(label_key(label), label)
        totals[usual] = totals.get(usual, 0) + rows
        if usual != label:
            yield Misspelling(label, usual, is_typo=False)
    commonest_first = {label: _words(label) for label in sorted(totals, key=lambda label: -totals[label])}
    for label, words in commonest_first.items():
        for usual, usual_words in commonest_first.items():
            if totals[usual] < totals[label] * _RARE_RATIO:
                break
            if _is_typo(words, usual_words):
                yield Misspelling(label, usual, is_typo=True)
                break


def _is_typo(typed: str, meant: str) -> bool:
    """Return whether one letter is added, lost, changed or swapped with the next, inside a word."""
    if abs(len(typed) - len(meant)) > 1 or len(meant) < _SHORTEST_WITH_TYPO:
        return False
    start = commonprefix([typed, meant])  # noqa: RUF071
    typed, meant = typed.removeprefix(start), meant.removeprefix(start)
    end = commonprefix([typed[::-1], meant[::-1]])[::-1]  # noqa: RUF071
    typed, meant = typed.removesuffix(end), meant.removesuffix(end)
    is_one_edit = max(len(typed), len(meant)) == 1 or (len(typed) == 2 and typed == meant[::-1])
    before, after = start.rpartition(" ")[2], end.partition(" ")[0]
    # Few typos are in a word's first letter, and many other words differ there: "typical" and "atypical".
    is_inside_word = before.isalpha() and len(before + after) + min(len(typed), len(meant)) >= _SHORTEST_WORD
    return is_one_edit and (typed + meant).isalpha() and is_inside_word


def as_learned(labels: Iterable[str], learned: Collection[str]) -> list[str]:
    """Return the labels in the spellings that a classifier has learned. Unknown labels stay as they are."""
    spellings = usual_spellings(dict.fromkeys(learned, 1))
    return [each if each in learned else spellings.get(label_key(each), each) for each in labels]


def respelled(conversation: Conversation, spellings: Mapping[str, str]) -> Conversation:
    """Return the conversation with its last answer in the usual spelling. `spellings` is from `usual_spellings`."""
    if not (spellings and conversation.messages and conversation.messages[-1].role == "assistant"):
        return conversation
    *earlier, answer = conversation.messages
    label = answer.without_reasoning().text.strip()
    if (usual := spellings.get(label_key(label), label)) == label:
        return conversation
    before, _, after = answer.text.rpartition(label)
    reasoning = [part for part in answer.parts if isinstance(part, ReasoningPart)]
    answer = answer.with_parts(*reasoning, before + usual + after, *answer.tool_calls)
    return replace(conversation, messages=[*earlier, answer])
