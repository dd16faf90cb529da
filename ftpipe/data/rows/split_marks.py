"""Recognising the columns that mark some of a file's rows as test or validation rows."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from ftpipe.data.rows.records import Record, comparable, is_empty

_SPLIT_NAME = re.compile(r"(\w+[_.-])?(split|set|subset|fold|partition)(_(name|type))?")
# Such as is_test, in_test_set? and used_for_training.
_IS, _SET = r"((is|in|for|as|used?)_?)", r"(_?(set|split|data))?\??"
_TEST_FLAG = re.compile(rf"({_IS}*(test(ing)?|h[oe]ld_?out)|{_IS}+(val|validation|eval(uation)?|dev)){_SET}")
_TRAIN_FLAG = re.compile(rf"{_IS}+train(ing)?{_SET}")
# Such as val2014, test-dev, testA and PublicTest.
_SUFFIX = r"([-_][\w-]+|\d+|[ab]| ?(set|data))?"
_TEST = re.compile(
    rf"((public|private|hidden)[-_ ]?)?(test(ing)?|val|valid|validation|dev|eval|evaluation|h[oe]ld[-_ ]?out){_SUFFIX}"
)
_TRAIN = re.compile(rf"train(ing)?(val)?{_SUFFIX}")
# The share of a marking column's values that may be other words, such as "unsure".
_MOST_STRAYS = 0.1
_METADATA = re.compile(r"(\w+_)?(meta(data)?|info)")


def marking_columns(records: list[Record], used: Collection[str] = ()) -> list[str]:
    """Return the columns, other than the `used` ones, whose values in these rows say which split a row is in."""
    names = dict.fromkeys(name for record in records for name in record if name not in used)
    return [name for name in names if _holds_splits(name, [record.get(name) for record in records])]


def _holds_splits(name: str, values: list[Any]) -> bool:
    if any(isinstance(value, dict | list | bytes) for value in values):
        return is_metadata(name) and any(isinstance(each, dict) and "split" in each for each in values)
    words = {_word(value) for value in values if not is_empty(value)}
    splits = set(filter(is_split_word, words))
    if _SPLIT_NAME.fullmatch(name):
        return bool(splits)
    if names_a_flag(name):
        return all(comparable(word) in (0, 1) for word in words - splits)
    # Without training rows beside them, "dev" and "valid" are about something else.
    is_blank_or_test = words == {"test"} and any(map(is_empty, values))
    others = sum(_word(value) not in splits for value in values if not is_empty(value))
    return others <= _MOST_STRAYS * len(values) and (is_blank_or_test or any(map(_TRAIN.fullmatch, words)))


def is_split_word(text: str) -> bool:
    return bool(_TRAIN.fullmatch(word := _word(text)) or _TEST.fullmatch(word))


def is_metadata(name: str) -> bool:
    """Return whether a column's name suggests an object of facts about the row, among which may be its split."""
    return bool(_METADATA.fullmatch(name))


@lru_cache(1024)
def names_a_split(name: str) -> bool:
    return bool(_SPLIT_NAME.fullmatch(name))


@lru_cache(1024)
def names_a_flag(name: str) -> bool:
    """Return whether a column's name suggests that true or false in it marks the test rows, as in `is_test`."""
    return bool(_TEST_FLAG.fullmatch(name) or _TRAIN_FLAG.fullmatch(name))


def marks_a_test_row(name: str, value: Any) -> bool:
    """Return whether this value, in the marking column `name`, says that its row is not for training."""
    return _is_test_word(name, _word(value.get("split") if isinstance(value, dict) else value))


@lru_cache(1024)
def _is_test_word(name: str, word: str) -> bool:
    if _TRAIN_FLAG.fullmatch(name):
        return comparable(word) == 0
    return bool(_TEST.fullmatch(word) or (_TEST_FLAG.fullmatch(name) and comparable(word) == 1))


def _word(value: Any) -> str:
    return str(value)[:40].strip().lower()
