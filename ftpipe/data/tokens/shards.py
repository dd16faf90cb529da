"""Tokens on disk: safetensors files that each hold a run of source rows, read through memory maps."""

import hashlib
import json
import mmap
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.drop_counts import EncodedRow, Tokens
from ftpipe.data.sequences import Row, TokenSequence, spans_from_json
from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.files import replacing

_TYPES = {"I32": np.int32, "I64": np.int64, "U16": np.uint16, "U8": np.uint8, "BOOL": np.bool_}
# Each map holds a file open, and macOS allows a process 256.
_OPEN_SHARDS = 64


class ImageNote(NamedTuple):
    """What a shard holds of one source row's images."""

    # For each sequence, each image's first token, the one after its last, and its digest.
    spans: list[list[tuple[int, int, str]]]
    # The digest of each file and address that was read for it, also where the row was then dropped.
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
    flags: NDArray[np.uint16]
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
        texts = [json.dumps(each.details, default=str).encode() for each in outcomes if each.rows and each.details]
        has_images = any(any(each.spans) or each.outside for each in outcomes)
        notes = [_note(each) for each in outcomes if has_images]
        return cls(
            np.concatenate([np.empty(0, np.int32), *(ids for ids, _ in sequences)]),
            np.concatenate([np.empty(0, np.bool_), *(labelled for _, labelled in sequences)]),
            np.cumsum([0, *(len(ids) for ids, _ in sequences)], dtype=np.int64),
            np.cumsum([0, *map(len, rows)], dtype=np.int64),
            np.cumsum([0, *(len(outcome.rows) for outcome in outcomes)], dtype=np.int64),
            np.array([outcome.flags for outcome in outcomes], np.uint16),
            *_joined(texts),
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
        """Write the shard under a name that gives its source rows and its digest."""
        from safetensors.numpy import save

        content = save({name: array for name, array in vars(self).items() if array is not None})
        name = f"{start:010}-{start + len(self.flags):010}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
        return name

    def __len__(self) -> int:
        return len(self.row_bounds) - 1

    def row(self, number: int) -> list[Tokens]:
        bounds = self.sequence_bounds[self.row_bounds[number] : self.row_bounds[number + 1] + 1].tolist()
        return [(self.ids[a:b], self.labelled[a:b]) for a, b in pairwise(bounds)]

    def sequences(self, number: int, copies: Path | None = None) -> Row:
        """Return a row with its details. They are copies, so that rows which are kept do not keep their files open."""
        details = {}
        if self.details is not None and self.detail_bounds is not None:
            details = json.loads(self.details[slice(*self.detail_bounds[number : number + 2])].tobytes())
        row = self.row(number)
        noted = self.images is not None and self._image_note(bisect_right(self.source_bounds, number) - 1).spans
        media = [spans_from_json(own, copies) for own in noted or [[]] * len(row)]
        pairs = zip(row, media, strict=True)
        return [
            TokenSequence(ids.copy(), labelled.copy(), spans=own, details=details) for (ids, labelled), own in pairs
        ]

    def image_notes(self) -> list[ImageNote]:
        """Return one for each source row, or none at all in a shard of text."""
        return [] if self.images is None else list(map(self._image_note, range(len(self.flags))))

    def _image_note(self, source: int) -> ImageNote:
        assert self.images is not None and self.image_bounds is not None
        return ImageNote(*json.loads(self.images[slice(*self.image_bounds[source : source + 2])].tobytes()))

    def head(self, rows: int | None) -> "Shard":
        """Return the first rows, and only the source rows that had to be read for them."""
        if rows is None or rows > len(self):
            return self
        sources = int(np.searchsorted(self.source_bounds, rows))
        sequences = int(self.row_bounds[rows])
        tokens = int(self.sequence_bounds[sequences])
        return Shard(
            self.ids[:tokens],
            self.labelled[:tokens],
            self.sequence_bounds[: sequences + 1],
            self.row_bounds[: rows + 1],
            np.minimum(self.source_bounds[: sources + 1], rows),
            self.flags[:sources],
            self.details,
            self.detail_bounds,
            self.images,
            self.image_bounds,
        )


def _note(row: EncodedRow) -> bytes:
    media = [[each.to_json() for each in own] for own in row.spans] if any(row.spans) else []
    return json.dumps([media, row.outside]).encode()


def _joined(texts: list[bytes]) -> tuple[Any, Any]:
    if not texts:
        return None, None
    return np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)], dtype=np.int64)


def is_intact(path: Path, digests: Digests) -> bool:
    return path.is_file() and digests.of(path)[:16] == path.stem.rpartition("-")[2]


class ShardRows:
    """The usable rows of a chain of shards, by position."""

    def __init__(
        self, folder: Path, shards: Sequence[tuple[str, int]], longest: int, copies: Path | None = None
    ) -> None:
        """Chain the shards. `shards` gives each file's name and how many of its rows are used; `copies` has images."""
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
        """Return a digest of the rows' tokens, labels and images, however they are cut into shards."""
        digests, images = [hashlib.sha256() for _ in range(4)], list[bytes]()
        for shard in self._shards():
            parts = shard.ids, shard.labelled, np.diff(shard.sequence_bounds), np.diff(shard.row_bounds)
            for digest, part in zip(digests, parts, strict=True):
                digest.update(part.data)
            images += [each[2].encode() for note in shard.image_notes() for own in note.spans for each in own]
        return hashlib.sha256(b"".join([*(digest.digest() for digest in digests), *images])).hexdigest()

    def occurring(self, ids: Collection[int]) -> set[int]:
        """Return those of these tokens that some row holds."""
        missing = set(ids)
        for shard in self._shards():
            if not missing:
                break
            missing -= set(shard.ids[np.isin(shard.ids, list(missing))].tolist())
        return set(ids) - missing

    def _shards(self) -> Iterator[Shard]:
        for number, path in enumerate(self._paths):
            yield Shard.open(path).head(self._starts[number + 1] - self._starts[number])
