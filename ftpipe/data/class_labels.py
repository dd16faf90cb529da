"""Finds a classifier's labels among the data's answers, and tells them from short free answers such as names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

from ftpipe.data.messages import Conversation
from ftpipe.data.rows.column_roles import RowContent
from ftpipe.data.rows.records import RowError, RowFilter, parse_record
from ftpipe.data.rows.unused_fields import names_a_class
from ftpipe.data.sources.data_paths import RawRow

MOST_LABELS, LONGEST_LABEL = 1000, 200
# The share of rows whose answer occurs once estimates how often a new row's answer is not among them (Good-Turing).
# More is allowed where a column's name or the answers' form says that they are labels.
_UNSEEN, _UNSEEN_IF_MARKED = 0.05, 0.4
_ROWS_FOR_A_LABEL, _MOST_WORDS = 3, 6
# Many capitalized answers are more likely names of places or people, unless each is common.
_MANY_NAMES, _ROWS_FOR_A_NAME = 20, 10
# Up to this many different numbers are a scale or class ids. More are quantities.
_POINTS_OF_A_SCALE = 5
# An answer that is copied from its prompt this often is extracted, and the next prompt may hold a new one.
_COPIED = 2 / 3
_IDENTIFIER = re.compile(r"[^\W\d_]\w*_\w+\??")
_QUANTITY = re.compile(r"[-−$€£]*[\d.,/]+%?")
_THOUGHT = re.compile(r"\s*<think>(?!\s*</think>)")
_JSON = re.compile(r'\{.*\}|\[\s*([\["{\d-].*)?\]', re.DOTALL)


@dataclass(frozen=True)
class KnownLabels:
    """The distinct answers of a model's training rows. There are none if they are many, long or seldom repeated."""

    names: list[str] = field(default_factory=list)
    commonest: str | None = None
    # Whether the answers to new rows can be expected among them, which makes the model a classifier.
    are_classes: bool = False


def label_of(content: RowContent) -> str:
    """Return a row's last answer without its reasoning, or "" if the row has none."""
    answers = [each for each in getattr(content, "messages", []) if each.role == "assistant"]
    return answers[-1].without_reasoning().text.strip() if answers else ""


def are_labels(counts: Mapping[str, int], *, is_class_column: bool = False) -> bool:
    """Judge by the number of rows that have each answer whether the answers are a closed set of classes."""
    if not 1 < len(counts) <= MOST_LABELS or max(map(len, counts)) > LONGEST_LABEL or _mostly(_JSON, counts):
        return False
    rows = sum(counts.values())
    unseen = sum(each == 1 for each in counts.values()) / rows
    if is_class_column or _mostly(_IDENTIFIER, counts):
        return unseen <= _UNSEEN_IF_MARKED
    if len(counts) > _POINTS_OF_A_SCALE and _mostly(_QUANTITY, counts):
        return False
    may_be_names = sum(each[0].isupper() for each in counts) > _MANY_NAMES
    are_repeated = rows / len(counts) >= (_ROWS_FOR_A_NAME if may_be_names else _ROWS_FOR_A_LABEL)
    return are_repeated and unseen <= _UNSEEN and median(len(each.split()) for each in counts) <= _MOST_WORDS


def _mostly(pattern: re.Pattern[str], answers: Collection[str]) -> bool:
    return 2 * sum(bool(pattern.fullmatch(each)) for each in answers) > len(answers)


def find_labels(rows: Iterable[RawRow], keep: RowFilter) -> KnownLabels:
    """Collect the rows' answers, and stop reading as soon as they cannot be labels."""
    counts, copied, other_label, last_label = Counter[str](), 0, "", ""
    is_class_column, say_more = True, 0
    for row in rows:
        with suppress(RowError):
            if not keep.keeps(record := parse_record(row.payload)):
                continue
            if not isinstance(content := row.shape.read(record), Conversation):
                return KnownLabels()
            say_more += _says_more_than_a_label(content)
            if not (label := label_of(content)):
                continue
            counts[label] += 1
            if len(counts) > MOST_LABELS or len(label) > LONGEST_LABEL:
                return KnownLabels()
            is_class_column &= names_a_class(row.shape.columns.get("answer", ""))
            if label != last_label:
                other_label, last_label = last_label, label
            # A prompt that lists the labels holds the other rows' labels too.
            prompt = " ".join(each.text for each in content.messages if each.role == "user").lower()
            copied += label.lower() in prompt and other_label.lower() not in prompt
    if not counts:
        return KnownLabels()
    is_extraction = copied > _COPIED * counts.total() and not is_class_column
    are_whole_answers = say_more <= _UNSEEN * counts.total()
    are_classes = are_whole_answers and not is_extraction and are_labels(counts, is_class_column=is_class_column)
    if not (are_classes or 1 < len(counts) <= counts.total() / _ROWS_FOR_A_LABEL):
        return KnownLabels()
    names = sorted(counts)
    return KnownLabels(names, max(names, key=counts.__getitem__), are_classes)


def _says_more_than_a_label(conversation: Conversation) -> bool:
    """Return whether the row also teaches reasoning, a tool call or a sentence in an earlier turn."""
    answers = [each for each, is_trained in zip(conversation.messages, conversation.trained, strict=True) if is_trained]
    has_more_parts = any(each.tool_calls or each.reasoning or _THOUGHT.match(each.text) for each in answers)
    return has_more_parts or any(len(each.text.split()) > _MOST_WORDS for each in answers[:-1])
