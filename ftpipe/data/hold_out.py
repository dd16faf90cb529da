"""Choosing the held-out rows by their content, so that no twin of one is trained on.

A row is described by the digests of its prefixes (`row_digests.py`). Its group is the first of them, that of its first
prompt, and a group is held out whole or not at all. A prefix that most rows share, such as an opening "Hi", tells no
rows apart, so it is called common and the next prefix is taken.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.row_digests import prefix_digests
from ftpipe.data.rows.records import RowError, RowFilter, parse_record
from ftpipe.data.rows.row_types import Document
from ftpipe.data.sources.data_paths import RawRow

MOST_HELD_OUT = 1000
_SHARE = 0.1
_FEWEST_ROWS, _FEWEST_DOCUMENTS = 10, 5
_FEWEST_EVALUATED = 64
# In a handful of rows, a prompt that repeats is no sign of a template.
_FEWEST_FOR_COMMON = 9
_ROWS_FOR_COMMON = 100_000
# Any odd number would do. It makes a group's lot, which must not change between releases.
_LOT_FACTOR = np.uint64(0x9E3779B97F4AF0CD)


def hold_out_size(rows: int, unseen: int, drawn: int, *, is_text: bool) -> int:
    """Return how many of `rows` rows to hold out by default.

    No earlier run trained on `unseen` of them, and the lots of `drawn` of those fall in the lowest tenth.
    """
    fewest = _FEWEST_DOCUMENTS if is_text else _FEWEST_ROWS
    if rows < fewest:
        return 0
    # Holding out just what is drawn keeps each row on its side as the data grows. Small data may draw too few or many.
    at_least = max(unseen // 20, 1) if unseen >= fewest else 0
    return min(max(drawn, at_least), rows // 5, MOST_HELD_OUT)


def evaluated_rows(training_rows: int | None) -> int:
    """Return how many held-out rows a run evaluates at most, if it trains on `training_rows` (None for all)."""
    in_proportion = MOST_HELD_OUT if training_rows is None else int(training_rows * _SHARE)
    return min(max(in_proportion, _FEWEST_EVALUATED), MOST_HELD_OUT)


@dataclass(frozen=True)
class Candidate:
    """A row that could be held out."""

    number: int
    digests: list[int]
    # Of raw text only: its length, and whether its document goes on in the next row.
    characters: int = 0
    continues: bool = False
    # The column that marks it as a test row, if one does.
    mark: str | None = None


def candidates_among(rows: Iterable[tuple[int, RawRow]], keep: RowFilter) -> list[Candidate]:
    """Digest numbered rows. Those that are broken, empty or filtered out are left to training, which reports them."""
    found = []
    for number, row in rows:
        with suppress(RowError):
            record = parse_record(row.payload)
            if keep.keeps(record) and (digests := prefix_digests(content := row.shape.read(record), row.folder)):
                text = (len(content.text), not content.ends) if isinstance(content, Document) else (0, False)
                found.append(Candidate(number, digests, *text, row.shape.test_mark(record)))
    return found


def group_of(digests: Sequence[int], common: Collection[int]) -> int:
    for digest in digests:
        if digest not in common:
            return digest
    return digests[-1]


def common_prefixes(rows: Sequence[Sequence[int]]) -> set[int]:
    """Return the prefixes that over a quarter of the rows share, as long as such prefixes cover most rows."""
    common: set[int] = set()
    while True:
        sizes = Counter(group_of(digests, common) for digests in rows)
        large = {group for group, size in sizes.items() if 4 * size > len(rows) and size >= _FEWEST_FOR_COMMON}
        if large <= common or 2 * sum(sizes[group] for group in large) <= len(rows):
            return common
        common |= large


@dataclass(frozen=True)
class TrainedRows:
    """What one or more runs were trained on."""

    # Every prefix of every row, sorted.
    digests: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    common: frozenset[int] = frozenset()
    # The names of the runs whose rows could not be found.
    unknown: tuple[str, ...] = ()

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> "TrainedRows":
        """Collect rows' digests. The first rows are enough to tell which prefixes are common."""
        remaining = filter(None, rows)
        first = list(islice(remaining, _ROWS_FOR_COMMON))
        digests = np.fromiter(chain.from_iterable(chain(first, remaining)), np.uint64)
        return cls(np.unique(digests), frozenset(common_prefixes(first)))

    def __or__(self, other: "TrainedRows") -> "TrainedRows":
        digests = np.union1d(self.digests, other.digests)
        return TrainedRows(digests, self.common | other.common, self.unknown + other.unknown)

    def has_twins_of(self, rows: Iterable[Sequence[int]], common: Collection[int] = ()) -> NDArray[np.bool_]:
        """Return for each row whether a row of its group was trained on. `common` adds the rows' common prefixes."""
        common = self.common.union(common)
        groups = np.array([group_of(digests, common) if digests else 0 for digests in rows], np.uint64)
        return np.isin(groups, self.digests)


@dataclass(frozen=True)
class Split:
    """The rows that are held out of some data."""

    # Their numbers, in the order in which they are evaluated.
    held_out: list[int] = field(default_factory=list)
    common: list[int] = field(default_factory=list)
    # Their groups, if only a sample of the data was read. Training then drops the groups' other rows as it meets them.
    open_groups: list[int] = field(default_factory=list)
    # The column by which the data itself marks held-out rows, if it does.
    mark: str = ""

    def save(self, path: Path, trained: TrainedRows) -> None:
        """Write the split and the digests of what was trained on into one file, as a run folder keeps them."""
        np.savez(
            path,
            held_out=np.array(self.held_out, np.int64),
            common=np.array(self.common, np.uint64),
            open_groups=np.array(self.open_groups, np.uint64),
            mark=np.array(self.mark),
            trained=trained.digests,
            trained_common=np.array(sorted(trained.common.union(self.common)), np.uint64),
        )

    @classmethod
    def load(cls, path: Path) -> "Split":
        with np.load(path) as file:
            held_out, common, open_groups = (file[name].tolist() for name in ("held_out", "common", "open_groups"))
            return cls(held_out, common, open_groups, str(file.get("mark", "")))


def load_trained_rows(path: Path, unknown: Sequence[str]) -> TrainedRows:
    with np.load(path) as file:
        return TrainedRows(file["trained"], frozenset(file["trained_common"].tolist()), tuple(unknown))


def choose_split(rows: list[Candidate], asked: int | None, trained: TrainedRows, *, is_sample: bool) -> Split:
    """Hold out the groups with the lowest lots, up to `asked` rows or the default number, and none that is `trained`.

    A lot follows from the group's digest alone, so neither the rows' order nor the seed changes the split.
    """
    if not rows:
        return Split()
    digests = [row.digests for row in rows]
    common = common_prefixes(digests)
    groups, group_of_row, sizes = np.unique(_groups(rows, common), return_inverse=True, return_counts=True)
    is_seen = np.bincount(group_of_row, trained.has_twins_of(digests, common)) > 0

    # One large group would be most of what is evaluated, or much of what there is to learn.
    is_free = ~is_seen & (sizes <= max((asked or min(len(rows) * _SHARE, MOST_HELD_OUT)) / 2, 2 * np.median(sizes)))
    characters = np.bincount(group_of_row, [row.characters for row in rows])
    if asked is None:
        is_free &= 3 * characters <= characters.sum() if characters.all() else 3 * sizes <= len(rows)
    if is_sample:
        # The rest of a document that the sample cuts off would be trained on.
        is_free[group_of_row[-1]] &= not rows[-1].continues

    lots = groups * _LOT_FACTOR / 2**64
    order = np.flatnonzero(is_free)[np.argsort(lots[is_free], kind="stable")]
    if asked is None:
        unseen, drawn = int(sizes[~is_seen].sum()), int(sizes[is_free & (lots < _SHARE)].sum())
        asked = hold_out_size(len(rows), unseen, drawn, is_text=bool(characters.all()))
    rows_before = np.cumsum(sizes[order]) - sizes[order]
    chosen = order[rows_before < asked][: len(groups) - 1]

    held = np.flatnonzero(np.isin(group_of_row, chosen)).tolist()
    held.sort(key=lambda at: (lots[group_of_row[at]], digests[at][-1]))
    # The groups take turns, so that the first rows, which a short run evaluates, are of as many groups as possible.
    turns, taken = {}, Counter[int]()
    for at in held:
        turns[at] = taken[group_of_row[at]]
        taken[group_of_row[at]] += 1
    held.sort(key=turns.__getitem__)
    open_groups = {group_of(digests[at], common) for at in held} if is_sample else set()
    return Split([rows[at].number for at in held], sorted(common), sorted(open_groups))


def marked_split(marked: list[Candidate], further: Split) -> Split:
    """Hold out the rows that the data marks as test rows, and after them those of `further`."""
    # A short run evaluates the first ones, which must not follow the order of a sorted file.
    numbers = [row.number for row in sorted(marked, key=lambda row: row.digests[-1])]
    return replace(further, held_out=numbers + further.held_out, mark=marked[0].mark or "")


def _groups(rows: list[Candidate], common: set[int]) -> NDArray[np.uint64]:
    """Return each row's group. The pieces of a long text file are in the group of its first piece."""
    groups = [group_of(row.digests, common) for row in rows]
    # Of one or two documents, none can be spared whole.
    if sum(not row.continues for row in rows) > 2:
        for at, row in enumerate(rows[:-1]):
            if row.continues:
                groups[at + 1] = groups[at]
    return np.array(groups, np.uint64)
