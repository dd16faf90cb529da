"""Finds a dataset's duplicate rows, its prompts with different labels, and its labels with several spellings."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np

from ftpipe.data.class_labels import LONGEST_LABEL, MOST_LABELS, are_labels, label_of
from ftpipe.data.eval_questions import rows_of
from ftpipe.data.messages import Conversation, images_in, without_last_answers
from ftpipe.data.row_digests import prefix_digests
from ftpipe.data.row_order import Indices
from ftpipe.data.rows.column_roles import RowContent
from ftpipe.data.rows.label_spellings import misspellings, usual_spellings
from ftpipe.data.rows.records import RowError, RowFilter, parse_record
from ftpipe.data.rows.row_types import Document, Pair, Pretokenized, PromptOnly, Rated
from ftpipe.data.rows.unused_fields import names_a_class
from ftpipe.data.sources.data_paths import Feed, RawRow
from ftpipe.pipeline.progress import shortened

# These limits keep run.json small. The counts cover everything.
_MOST_LISTED, _MOST_PLACES, _LONGEST_TEXT = 50, 10, 200
_NO_LABEL = -1


class LabelledRows(TypedDict):
    # Empty where the answers are not labels.
    label: str
    rows: int
    # The file and line of the first few.
    places: list[str]


class Finding(TypedDict):
    # The rows' prompt, or the usual spelling of their label.
    text: str
    groups: list[LabelledRows]


class Findings(TypedDict):
    count: int
    # For duplicates, the rows beyond each first one. Otherwise all the rows that are concerned.
    rows: int
    # The first few of `count`.
    listed: list[Finding]


class DataCheck(TypedDict):
    """What the check found, as run.json's `data_check` holds it."""

    checked_rows: int
    # None for a stream.
    total_rows: int | None
    duplicates: Findings
    conflicts: Findings
    # Labels that differ from a commoner one in case, spacing or separators, and those that differ by a letter.
    spellings: Findings
    typos: Findings
    # Whether training reads each label in `spellings` as its usual spelling.
    is_merged: bool


@dataclass
class _Scan:
    """The digests and the label of each readable row."""

    positions: "array[int]" = field(default_factory=lambda: array("q"))
    prompts: "array[int]" = field(default_factory=lambda: array("Q"))
    whole_rows: "array[int]" = field(default_factory=lambda: array("Q"))
    label_numbers: "array[int]" = field(default_factory=lambda: array("q"))
    # Each distinct answer's number. None once the answers are too long or too many to be labels.
    labels: dict[str, int] | None = field(default_factory=dict)

    def add(self, position: int, content: RowContent, folder: str) -> None:
        if not (digests := _digests(content, folder)):
            return
        whole = digests[-1]
        if isinstance(content, Pair):
            whole = hash((whole, *_digests(content.rejected, folder))) % 2**64
        elif isinstance(content, Rated):
            whole ^= content.is_good
        # A chosen or a rated answer is not the only right one.
        label, number = label_of(content) if isinstance(content, Conversation | PromptOnly) else "", _NO_LABEL
        if self.labels is not None and label:
            number = self.labels.setdefault(label, len(self.labels))
            if len(self.labels) > MOST_LABELS or len(label) > LONGEST_LABEL:
                self.labels = None
        self.positions.append(position)
        self.prompts.append(digests[-2] if label and len(digests) > 1 else whole)
        self.whole_rows.append(whole)
        self.label_numbers.append(number)


class RowChecker:
    """Reads a feed's rows once, and then tells what is wrong with them."""

    def __init__(self, feed: Feed, keep: RowFilter) -> None:
        scan, self._feed, self.checked_rows, answer_columns = _Scan(), feed, 0, set()
        for position, row in enumerate(rows_of(feed)):
            self.checked_rows += 1
            answer_columns.add(row.shape.columns.get("answer", ""))
            # Tokenizing reports the broken rows.
            with suppress(RowError):
                if keep.keeps(record := parse_record(row.payload)):
                    scan.add(position, row.shape.read(record), row.folder)
        self._scan, self._numbers, self._labels = scan, np.array(scan.label_numbers), list(scan.labels or ())
        self._counts = Counter(self._labels[at] for at in scan.label_numbers if self._labels and at != _NO_LABEL)
        self.spellings, self._misspelt = usual_spellings(self._counts), list(misspellings(self._counts))
        self._usual = {each.label: each.usual for each in self._misspelt if not each.is_typo}
        # Misspellings are rare answers, which would make labels look like free text.
        corrected = Counter(self._counts)
        for each in self._misspelt:
            corrected[each.usual] += corrected.pop(each.label)
        if not are_labels(corrected, is_class_column=all(map(names_a_class, answer_columns))):
            self._labels, self.spellings, self._misspelt = [], {}, []

    def findings(self) -> dict[str, Findings]:
        found = {"duplicates": self._duplicates(), "conflicts": self._conflicts()}
        return found | {"spellings": self._spellings(are_typos=False), "typos": self._spellings(are_typos=True)}

    def _duplicates(self) -> Findings:
        repeated = sorted(_repeated(self._scan.whole_rows), key=lambda rows: (-len(rows), rows[0]))
        listed = [Finding(text=self._text(rows[0]), groups=[self._group(rows)]) for rows in repeated[:_MOST_LISTED]]
        return Findings(count=len(repeated), rows=sum(len(rows) - 1 for rows in repeated), listed=listed)

    def _conflicts(self) -> Findings:
        # Different free-text answers to one prompt are no conflict.
        split = (self._by_label(rows) for rows in _repeated(self._scan.prompts)) if self._labels else ()
        conflicts = sorted((groups for groups in split if len(groups) > 1), key=lambda groups: groups[0][0])
        listed = [
            Finding(text=self._text(groups[0][0]), groups=[self._group(rows) for rows in groups[:_MOST_PLACES]])
            for groups in conflicts[:_MOST_LISTED]
        ]
        return Findings(count=len(conflicts), rows=sum(len(rows) for each in conflicts for rows in each), listed=listed)

    def _spellings(self, *, are_typos: bool) -> Findings:
        found = [each for each in self._misspelt if each.is_typo == are_typos]
        listed = [
            Finding(text=usual, groups=[self._group(np.flatnonzero(self._numbers == self._labels.index(label)))])
            for label, usual, _ in found[:_MOST_LISTED]
        ]
        return Findings(count=len(found), rows=sum(self._counts[each.label] for each in found), listed=listed)

    def _by_label(self, rows: Indices) -> list[list[int]]:
        groups: dict[str, list[int]] = {}
        for row in rows.tolist():
            if label := self._label(row):
                groups.setdefault(self._usual.get(label, label), []).append(row)
        return list(groups.values())

    def _label(self, row: int) -> str:
        return str(self._labels[self._numbers[row]]) if self._labels and self._numbers[row] != _NO_LABEL else ""

    def _group(self, rows: Sequence[int] | Indices) -> LabelledRows:
        places = [self._feed.place(self._scan.positions[row]) for row in rows[:_MOST_PLACES]]
        return LabelledRows(label=self._label(rows[0]), rows=len(rows), places=places)

    def _text(self, row: int) -> str:
        position = self._scan.positions[row]
        return prompt_text(self._feed.read(position, position + 1)[0])


def _digests(content: RowContent, folder: str) -> list[int]:
    """Return the digests of a row's prefixes. An image counts by its name, so that no file is read."""
    images = images_in(getattr(content, "messages", []))
    return prefix_digests(content, folder, {each.source: f"{folder}/{each.source}" for each in images})


def _repeated(digests: "array[int]") -> Iterator[Indices]:
    """For each digest that occurs more than once, yield its indices in rising order."""
    order = np.argsort(digests, kind="stable")
    _, starts, sizes = np.unique(np.array(digests)[order], return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        yield order[start : start + size]


def prompt_text(row: RawRow) -> str:
    """Return the text by which a user recognizes a row: its last prompt, shortened."""
    content = row.shape.read(parse_record(row.payload))
    if isinstance(content, Pretokenized):
        return shortened(str(content.ids), _LONGEST_TEXT)
    if isinstance(content, Document):
        return shortened(content.text, _LONGEST_TEXT)
    prompt = without_last_answers(content.messages)[-1]
    text = prompt.text_with_tags
    files = [each.source for each in prompt.images if len(each.source) <= _LONGEST_TEXT]
    return shortened(" ".join([*files, text]), _LONGEST_TEXT)
