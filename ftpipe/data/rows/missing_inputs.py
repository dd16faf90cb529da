"""Finds the unused columns that a file's answers depend on, so that training without them would teach guessing."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ftpipe.data.messages import Message, without_last_answers
from ftpipe.data.rows.records import Record, is_empty
from ftpipe.data.rows.unused_fields import Kind, is_bookkeeping, is_prose, is_verdict, words_in

# The share of a column's rows whose prompt must have another answer too. Most data has a few such rows.
_REPEATED_SHARE = 0.2
_ID_NAME = re.compile(r"(.*_)?([gu]?u?id|idx|index|hash)s?|unnamed.*")
# Names under which values with digits count, time or measure the rows.
_COUNTER_NAME = re.compile(
    r"(.*_)?(no|nr|#|key|pk|ref|row|seq|sample|attempt|run|seed|temperature|top_[pk]|created|updated|ts|count|length"
    r"|len|tokens|ms|score|rating|reward|logprobs?)s?|(row|line|sample|serial)_num(ber)?|(n|num|score)_.*"
)
# Names for who or what wrote an answer. Several answers to one prompt differ in that.
_WRITER_NAME = re.compile(r"(.*_)?(model|author|annotator|generator|writer|worker|rater|user|by)(_?name)?s?")
_STAMP = re.compile(r"[0-9a-f-]{16,}|\d{4}-\d\d-\d\d([T ][\d:.+Z -]+)?|\d\d?[./]\d\d?[./]\d{4}|https?://\S+", re.I)
# Names of fields that restate or discuss the answer, and so share its words without being its source.
_ABOUT_THE_ANSWER = re.compile(
    "answer|solution|response|output|completion|reply|target|label|truth|gold|reference|generat|chosen|rejected|messages"
    "|conversation|explanation|rationale|reason|critique|feedback|comment|caption|summary|translation|original|raw"
)
_DRAWN_SHARE = 0.6


class _Row(NamedTuple):
    """A sampled row, with its value in the column that is being judged."""

    prompt: list[Message]
    prompt_hash: int
    answer: str
    value: Any


def missing_inputs(rows: list[tuple[Record, list[Message]]], unused: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each unused column that the answers depend on, with the kind of sign for that."""
    answered = []
    for record, messages in rows:
        prompt = without_last_answers(messages)
        if answers := messages[len(prompt) :]:
            answer = "".join(each.text + str(each.tool_calls or "") for each in answers)
            answered.append((record, (prompt, hash(repr(prompt)), answer)))
    for name in unused:
        filled = [_Row(*said, record[name]) for record, said in answered if not is_empty(record.get(name))]
        if not filled or is_verdict(name):
            continue
        if _tells_answers_apart(name, filled):
            yield name, Kind.TELLS_APART
        elif not _ABOUT_THE_ANSWER.search(name) and 2 * sum(map(_is_source_of_answer, filled)) > len(filled):
            yield name, Kind.EVIDENCE


def _tells_answers_apart(name: str, rows: list[_Row]) -> bool:
    """Return whether many rows with one prompt have different answers, and differ in this column."""
    by_prompt: dict[int, set[tuple[str, str]]] = {}
    for row in rows:
        value = str(row.value).strip()
        by_prompt.setdefault(row.prompt_hash, set()).add(("" if _restates(value, row) else value, row.answer))
    groups = [group for group in by_prompt.values() if all(len(set(each)) > 1 for each in zip(*group, strict=True))]
    size = sum(map(len, groups))
    if size < _REPEATED_SHARE * sum(map(len, by_prompt.values())):
        return False
    values = [value for group in groups for value, _ in group]
    if all(_is_an_id(name, row.value) for row in rows):
        return False
    if _WRITER_NAME.fullmatch(name) and 2 * len(set(values)) <= size and not any(map(is_prose, values)):
        return False
    # A column such as `source` that has a few values, each with many answers, only says where rows came from.
    return not is_bookkeeping(name) or 2 * sum(len({value for value, _ in group}) for group in groups) > size


def _restates(value: str, row: _Row) -> bool:
    answer = row.answer.strip()
    return value == answer or (answer in value and all(each.text.strip() in value for each in row.prompt[-1:]))


def _is_an_id(name: str, value: Any) -> bool:
    """Return whether a value only identifies or dates its row, going by its form and its column's name."""
    if isinstance(value, dict):
        return is_bookkeeping(name) or all(_is_an_id(str(key), each) for key, each in value.items())
    text = str(value).strip()
    if _STAMP.fullmatch(text) or (_ID_NAME.fullmatch(name) and " " not in text):
        return True
    is_named_so = is_bookkeeping(name) or _COUNTER_NAME.fullmatch(name) or _WRITER_NAME.fullmatch(name)
    # A date may name its day, its month and its time zone. A sentence has more words.
    return bool(is_named_so and re.search(r"\d", text) and sum(map(str.isalpha, text.replace(",", " ").split())) <= 3)


def _is_source_of_answer(row: _Row) -> bool:
    """Return whether most of what an answer adds to its prompt stands in this column's longer text."""
    if not (isinstance(row.value, str) and is_prose(row.value) and len(row.value) > 2 * len(row.answer)):
        return False
    added = words_in(row.answer) - words_in(" ".join(message.text for message in row.prompt))
    return len(added & words_in(row.value)) > _DRAWN_SHARE * len(added) and not _restates(row.value, row)
