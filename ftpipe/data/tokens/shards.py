"""Token shards: memory-mapped safetensors files that each hold the tokens of consecutive data rows."""

import hashlib
import json
import mmap
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.dropped_rows import EncodedRow
from ftpipe.data.sequences import Row, Spans, TokenSequence, spans_from_json
from ftpipe.pipeline.atomic_files import replacing
from ftpipe.pipeline.digests import Digests, digest_of

_TYPES = {"I32": np.int32, "I64": np.int64, "U64": np.uint64, "U32": np.uint32, "U8": np.uint8, "BOOL": np.bool_}
# Each map holds a file open, and macOS allows a process 256.
_OPEN_SHARDS = 64


class ImageNote(NamedTuple):
    """The positions and digests of one data row's images, as a shard stores them."""

    # For each sequence, each span's start, stop and digest.
    spans: list[list[tuple[int, int, str]]]
    # The digest of each file and address that was read for the row, also where the row was then dropped.
    outside: dict[str, str]


@dataclass(frozen=True)
class Shard:
    ids: NDArray[np.int32]
    labelled: NDArray[np.bool_]
    # Each level's boundaries in the level below: sequences in tokens, rows in sequences, source rows in rows.
    sequence_bounds: NDArray[np.int64]
    row_bounds: NDArray[np.int64]
    source_bounds: NDArray[np.int64]
    # One for each source row.
    flags: NDArray[np.uint32]
    # The digests of each source row's prefixes, and their boundaries. A dropped row has none.
    digests: NDArray[np.uint64]
    digest_bounds: NDArray[np.int64]
    # Each row's details as JSON, and their boundaries. Most kinds of row have none.
    details: NDArray[np.uint8] | None = None
    detail_bounds: NDArray[np.int64] | None = None
    # Each source row's ImageNote as JSON, and their boundaries, if any row has images.
    images: NDArray[np.uint8] | None = None
    image_bounds: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, outcomes: Sequence[EncodedRow]) -> "Shard":
        rows = [row for outcome in outcomes for row in outcome.rows]
        sequences = [sequence for row in rows for sequence in row]
        details = [json.dumps(row[0].details, default=str).encode() for row in rows if row[0].details]
        has_images = any(each.spans for each in sequences) or any(each.outside for each in outcomes)
        notes = [_image_note(each) for each in outcomes if has_images]
        return cls(
            np.concatenate([np.empty(0, np.int32), *(each.ids for each in sequences)]),
            np.concatenate([np.empty(0, np.bool_), *(each.loss_mask for each in sequences)]),
            np.cumsum([0, *map(len, sequences)], dtype=np.int64),
            np.cumsum([0, *map(len, rows)], dtype=np.int64),
            np.cumsum([0, *(len(outcome.rows) for outcome in outcomes)], dtype=np.int64),
            np.array([outcome.flags for outcome in outcomes], np.uint32),
            np.array([digest for outcome in outcomes for digest in outcome.digests], np.uint64),
            np.cumsum([0, *(len(outcome.digests) for outcome in outcomes)], dtype=np.int64),
            *_joined(details),
            *_joined(notes),
        )

    @classmethod
    def open(cls, path: Path) -> "Shard":
        # The library's NumPy reader copies whole tensors, where training wants one row at a time.
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        body = 8 + int.from_bytes(content[:8], "little")
        arrays: dict[str, Any] = {
            name: np.frombuffer(content, _TYPES[tensor["dtype"]], tensor["shape"][0], body + tensor["data_offsets"][0])
            for name, tensor in json.loads(content[8:body]).items()
        }
        return cls(**arrays)

    def save(self, folder: Path, start: int) -> str:
        """Write the shard into `folder` and return its file name. `start` is the position of its first data row."""
        from safetensors.numpy import save

        content = save({name: array for name, array in vars(self).items() if array is not None})
        name = f"{start:010}-{start + len(self.flags):010}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
        return name

    def __len__(self) -> int:
        return len(self.row_bounds) - 1

    def sequences(self, number: int, span_contents: Path | None = None) -> Row:
        """Return a row's token sequences, copied so that they do not keep the memory-mapped file open."""
        bounds = self.sequence_bounds[self.row_bounds[number] : self.row_bounds[number + 1] + 1].tolist()
        details = _json_at(self.details, self.detail_bounds, number) or {}
        spans: list[Spans] = []
        if self.images is not None:
            note = _json_at(self.images, self.image_bounds, bisect_right(self.source_bounds, number) - 1)
            spans = [spans_from_json(each, span_contents) for each in ImageNote(*note).spans]
        return [
            TokenSequence(self.ids[start:stop].copy(), self.labelled[start:stop].copy(), spans=own, details=details)
            for (start, stop), own in zip(pairwise(bounds), spans or repeat(()), strict=False)
        ]

    def image_notes(self) -> list[ImageNote]:
        """Return the positions and digests of each data row's images, or [] if the shard has no images."""
        if self.images is None:
            return []
        return [ImageNote(*_json_at(self.images, self.image_bounds, at)) for at in range(len(self.flags))]

    def head(self, rows: int | None) -> "Shard":
        """Return the shard cut to its first `rows` usable rows."""
        if rows is None or rows > len(self):
            return self
        sources = int(np.searchsorted(self.source_bounds, rows))
        sequences = int(self.row_bounds[rows])
        tokens = int(self.sequence_bounds[sequences])
        return replace(
            self,
            ids=self.ids[:tokens],
            labelled=self.labelled[:tokens],
            sequence_bounds=self.sequence_bounds[: sequences + 1],
            row_bounds=self.row_bounds[: rows + 1],
            source_bounds=np.minimum(self.source_bounds[: sources + 1], rows),
            flags=self.flags[:sources],
        )


def _image_note(outcome: EncodedRow) -> bytes:
    spans = [[span.to_json() for span in sequence.spans] for row in outcome.rows for sequence in row]
    return json.dumps([spans if any(spans) else [], outcome.outside]).encode()


def _json_at(texts: Any, bounds: Any, number: int) -> Any:
    return None if texts is None else json.loads(texts[bounds[number] : bounds[number + 1]].tobytes())


def _joined(texts: list[bytes]) -> tuple[Any, Any]:
    """Concatenate byte strings into one array, and return it with the offsets at which they begin and end."""
    if not texts:
        return None, None
    return np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)], dtype=np.int64)


def is_intact(path: Path, digests: Digests) -> bool:
    return path.is_file() and digests.of(path)[:16] == path.stem.rpartition("-")[2]


class ShardRows:
    """Random access to the tokenized rows in a list of shard files."""

    def __init__(
        self, folder: Path, shards: Sequence[tuple[str, int]], longest: int, copies: Path | None = None
    ) -> None:
        """`shards` lists each file's name and how many of its rows to use. `copies` is the image cache folder."""
        self.shards, self.longest, self._copies = shards, longest, copies
        self._paths = [folder / name for name, _ in shards]
        self._starts = [0, *accumulate(rows for _, rows in shards)]
        self._open = lru_cache(_OPEN_SHARDS)(Shard.open)

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, position: int) -> Row:
        if not 0 <= position < len(self):
            raise IndexError(position)
        number = bisect_right(self._starts, position) - 1
        return self._open(self._paths[number]).sequences(position - self._starts[number], self._copies)

    def head(self, rows: int) -> "ShardRows":
        used = [(name, min(size, rows - start)) for (name, size), start in zip(self.shards, self._starts, strict=False)]
        return ShardRows(self._paths[0].parent, [each for each in used if each[1] > 0], self.longest, self._copies)

    def lengths(self) -> NDArray[np.int64]:
        """Return each row's token count."""
        return np.concatenate([np.diff(shard.sequence_bounds[shard.row_bounds]) for shard in self._shards()])

    def fingerprint(self) -> str:
        """Return a digest of the rows' tokens, loss masks and images that does not depend on shard boundaries."""
        digests, images = [hashlib.sha256() for _ in range(4)], list[bytes]()
        for shard in self._shards():
            parts = shard.ids, shard.labelled, np.diff(shard.sequence_bounds), np.diff(shard.row_bounds)
            for digest, part in zip(digests, parts, strict=True):
                digest.update(part.data)
            images += [each[2].encode() for note in shard.image_notes() for own in note.spans for each in own]
        return hashlib.sha256(b"".join([*(digest.digest() for digest in digests), *images])).hexdigest()

    def occurring(self, ids: Collection[int]) -> set[int]:
        """Return the token ids among `ids` that occur in at least one row."""
        missing = set(ids)
        for shard in self._shards():
            if not missing:
                break
            missing -= set(shard.ids[np.isin(shard.ids, list(missing))].tolist())
        return set(ids) - missing

    def source_digests(self) -> Iterator[list[int]]:
        """Yield the digests of each data row's prefixes, in the order in which the rows were read."""
        for shard in self._shards():
            digests, bounds = shard.digests.tolist(), shard.digest_bounds[: len(shard.flags) + 1].tolist()
            yield from (digests[start:stop] for start, stop in pairwise(bounds))

    def without(self, positions: list[int]) -> "ShardRows":
        """Return a view without the rows that were made of the data rows at `positions`."""
        return _SelectedRows(self, np.flatnonzero(~np.isin(self.source_positions(), positions)))

    def source_positions(self) -> NDArray[np.int64]:
        """Return for each row the position of the data row that it was made of."""
        rows_made = np.concatenate([np.diff(shard.source_bounds) for shard in self._shards()])
        return np.repeat(np.arange(len(rows_made)), rows_made)

    def _shards(self) -> Iterator[Shard]:
        for number, path in enumerate(self._paths):
            yield Shard.open(path).head(self._starts[number + 1] - self._starts[number])


class _SelectedRows(ShardRows):
    """A view of the tokenized rows with the given numbers."""

    def __init__(self, rows: ShardRows, numbers: NDArray[np.intp]) -> None:
        vars(self).update(vars(rows))
        self._whole, self._numbers = rows, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def row(self, position: int) -> Row:
        return self._whole.row(int(self._numbers[position]))

    def head(self, rows: int) -> ShardRows:
        return _SelectedRows(self._whole, self._numbers[:rows])

    def lengths(self) -> NDArray[np.int64]:
        return self._whole.lengths()[self._numbers]

    def source_positions(self) -> NDArray[np.int64]:
        return self._whole.source_positions()[self._numbers]

    def fingerprint(self) -> str:
        return digest_of([self._whole.fingerprint(), self._numbers.tolist()])
