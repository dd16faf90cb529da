"""Resolving data.path to data files, and finding their formats, encodings and fingerprints."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ftpipe.data.rows.column_detection import SAMPLE_ROWS, expected_names
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import Payload, RowError, normalise_name, parse_record
from ftpipe.data.settings import HUB_DATASET, DataSettings
from ftpipe.data.sources.cards import Card
from ftpipe.data.sources.dataset_splits import has_card, has_splits, hub_listing, local_listing, saved_listing
from ftpipe.data.sources.file_formats import (
    BINARY_FORMATS,
    FORMATS,
    TYPED_FORMATS,
    Encoding,
    encoding_of,
    format_of,
    format_of_content,
    is_remote,
    open_bytes,
)
from ftpipe.data.sources.folders import (
    ALL,
    TRAIN,
    Contents,
    Listing,
    MissingSplit,
    folder_contents,
    glob_contents,
    is_image,
    plain_listing,
    usual_split,
)
from ftpipe.data.sources.headers import find_header
from ftpipe.data.sources.image_folders import PROMPT, holds_just_images, image_listing, image_rows
from ftpipe.data.sources.pdfs import Extracted, extracted
from ftpipe.data.sources.readers import read_rows
from ftpipe.data.sources.squad import is_squad, squad_rows
from ftpipe.models.hub import explain_hub_failures, is_hub_id
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.digests import Watch, digest_of
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.unused_settings import refusal

_SPLIT = re.compile(r"(\w[\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_TEST_SPLITS = "test", "validation", "valid", "dev", "eval"
_FROM_PYTHON = re.compile(r"rows-[0-9a-f]{16}\.jsonl")
# Messages count the rows of these formats, not their lines.
_WITHOUT_LINES = (*TYPED_FORMATS, "workbook", "squad")


@dataclass(frozen=True)
class Source:
    """One dataset listed in data.path or data.eval_path: its files, and how to read them."""

    name: str
    listing: Listing
    formats: list[str]
    encodings: list[Encoding]
    # The ends of a split's range as typed: rows, or percentages.
    row_range: tuple[str | None, str | None]
    columns: dict[str, str] | None
    weight: float | None
    # A digest of the files' content. It does not depend on the range, the columns or the weight.
    digest: str
    watch: Watch
    # Which sheet of a workbook is read, if the user has named one.
    sheet: str | None
    # PROMPT or LABELLED, if the objective wants that kind of row.
    row_kind: str | None = None
    # The extracted text of each PDF among the files.
    pdf_texts: dict[str, Extracted] = field(default_factory=dict)
    # Where the rows' image paths start, if not in their file's folder.
    images_dir: str | None = None

    @property
    def files(self) -> list[str]:
        return self.listing.files

    @property
    def fingerprint(self) -> str:
        return digest_of([self.digest, self.row_range, self.columns, self.weight, *filter(None, [self.row_kind])])

    def rows(self, number: int) -> Iterator[tuple[int, Payload]]:
        """Yield the starting line number and the content of each row in `self.files[number]`."""
        file, file_format, codec = self.files[number], self.formats[number], self.encodings[number].codec
        card = self.listing.card
        if file_format == "images":
            return image_rows(self.listing)
        if file_format == "pdf":
            return read_rows(self.pdf_texts[file].path, "text", "utf-8", None, ())
        if file_format == "squad":
            return squad_rows(file, codec)
        rows: Iterator[tuple[int, Payload]]
        if card.options:
            rows = card.rows(file, file_format, codec)
        else:
            rows = read_rows(file, file_format, codec, self.sheet, expected_names(self.columns))
        return ((line, card.with_class_names(row)) for line, row in rows) if card.classes else rows

    def place(self, number: int, line: int) -> str:
        """Return a row's location for error messages, such as "data.csv, line 7". `number` indexes `self.files`."""
        if self.listing.images:
            return self.files[number] + self.listing.images[line - 1][0]
        return f"{self.files[number]}, {'row' if self.formats[number] in _WITHOUT_LINES else 'line'} {line}"

    def image_folder(self, file: str) -> str:
        """Return the folder in which the image paths in the rows of `file` start."""
        return self.images_dir or folder_of(file)

    def ranges_in(self, sizes: list[int]) -> list[range]:
        """Split the dataset's selected row range into one range per file, given the files' row counts in `sizes`."""
        total = sum(sizes)
        first, last = (
            None if end is None else round(int(end[:-1]) * total / 100) if end.endswith("%") else int(end)
            for end in self.row_range
        )
        wanted = range(total)[first:last]
        if not wanted:
            raise self.no_rows()
        files = zip(accumulate(sizes, initial=0), sizes, strict=False)
        return [range(max(wanted.start - offset, 0), min(wanted.stop - offset, size)) for offset, size in files]

    def no_rows(self) -> InputError:
        if any(self.row_range):
            first, last = (end or "" for end in self.row_range)
            return InputError(f"{self.name} has no rows in the range [{first}:{last}]. Widen the split's range.")
        return InputError(f"{self.name} holds no rows. Check that it is the right file and was saved in full.")


class RawRow(NamedTuple):
    payload: Payload
    shape: Shape
    # The folder that the row's image paths are relative to.
    folder: str = ""


class Feed(Protocol):
    """An interface for reading untokenized rows by their position in training order."""

    # The number of rows, or None for a stream.
    length: int | None
    bytes_per_row: float

    def read(self, start: int, stop: int) -> list[RawRow]:
        """Return the rows at positions `start` to `stop`, or fewer if the data ends before that."""

    def place(self, position: int) -> str: ...


class FirstRows(Feed):
    """A view of the first `limit` rows of a dataset."""

    def __init__(self, feed: Feed, limit: int) -> None:
        self._feed, self._limit = feed, limit
        self.length, self.bytes_per_row = min(limit, feed.length or limit), feed.bytes_per_row

    def read(self, start: int, stop: int) -> list[RawRow]:
        return self._feed.read(start, min(stop, self._limit)) if start < self._limit else []

    def place(self, position: int) -> str:
        return self._feed.place(position)


class RemainingRows(Feed):
    """A view of a dataset without the rows at the ascending positions `left_out`."""

    def __init__(self, feed: Feed, left_out: list[int]) -> None:
        self._feed, self._left_out = feed, set(left_out)
        # How many remaining rows precede each one that is left out.
        self._gaps = [position - at for at, position in enumerate(left_out)]
        self.length, self.bytes_per_row = feed.length and feed.length - len(left_out), feed.bytes_per_row

    def read(self, start: int, stop: int) -> list[RawRow]:
        rows = enumerate(self._feed.read(self._original(start), self._original(stop)), self._original(start))
        return [row for position, row in rows if position not in self._left_out]

    def place(self, position: int) -> str:
        return self._feed.place(self._original(position))

    def _original(self, position: int) -> int:
        return position + bisect_right(self._gaps, position)


def read_batches(feed: Feed, start: int, stop: int, size: int) -> Iterator[list[RawRow]]:
    """Yield the rows `start:stop` in batches of `size`, stopping early if the data ends."""
    while start < stop and (rows := feed.read(start, min(start + size, stop))):
        yield rows
        start += len(rows)


def folder_of(file: str) -> str:
    """Return the folder that a data file's image paths are relative to (for in-memory data, the working folder)."""
    folder, name = os.path.split(file)
    return "." if _FROM_PYTHON.fullmatch(name) else folder


def locate_training_data(data: DataSettings, store: Store) -> list[Source]:
    if not data.path:
        raise InputError("There is no data to train on. Add data.path=mine.jsonl, or try ftpipe +recipe=quickstart.")
    shared = {"split": data.split, "subset": data.subset, "revision": data.revision, "columns": data.columns}
    if data.eval_path or data.eval_split:
        # The user has chosen what to evaluate on, so a folder's test files are left out without asking.
        shared["split"] = data.split or TRAIN
    return [_locate("data.path", item, data, store) for item in dataset_items(data.path, shared)]


def locate_evaluation_data(data: DataSettings, store: Store) -> list[Source]:
    if data.eval_rows == 0 or not (data.eval_path or data.eval_split):
        return []
    if data.eval_path and data.eval_path != data.path:
        key, items = (
            "data.eval_path",
            dataset_items(data.eval_path, {"split": data.eval_split, "columns": data.columns}),
        )
    else:
        shared = {"subset": data.subset, "revision": data.revision, "columns": data.columns}
        key = "data.path"
        items = [{**item, "split": data.eval_split, "weight": None} for item in dataset_items(data.path, shared)]
    return [_locate(key, item, replace(data, streaming=False), store) for item in items]


def with_test_split(item: dict[str, Any], data: DataSettings, store: Store) -> dict[str, Any]:
    """Return an item of data.path with its test split, or else its validation split, if it has one and names none."""
    shared = {"subset": data.subset, "revision": data.revision}
    for split in () if item.get("split") else _TEST_SPLITS:
        with suppress(MissingSplit):
            _listing("data.path", shared | item, split, data.streaming, store)
            return item | {"split": split}
    return item


def dataset_items(paths: Any, shared: dict[str, Any]) -> list[dict[str, Any]]:
    """Normalise data.path to one dict per dataset, with the `shared` settings as defaults."""
    items = [paths] if isinstance(paths, str) else paths
    return [{**shared, **({"path": item} if isinstance(item, str) else item)} for item in items]


def _locate(key: str, item: dict[str, Any], data: DataSettings, store: Store) -> Source:
    name, columns = item["path"], item.get("columns")
    split = _SPLIT.fullmatch(item.get("split") or TRAIN)
    if not split:
        raise InputError(f"Cannot read the split {item['split']}. Write train, train[:1000] or train[10%:20%].")
    listing = _listing(key, item, split[1], data.streaming, store)
    row_range, weight, files = (split[2], split[3]), item.get("weight"), listing.files
    if listing.images:
        if data.images_dir and key == "data.path" and isinstance(data.path, str):
            raise InputError(f"data.images_dir has no effect on {name}, which is a folder of images. Remove it.")
        # The images' bytes enter the keys when their rows are tokenized, as they do for any row that names one.
        digest = digest_of(["images", PROMPT, listing.images])
        columns = columns and {"images": "image"} | columns
        return Source(name, listing, ["images"], [Encoding()], row_range, columns, weight, digest, Watch(), None)
    watch = Watch([Path(file) for file in files if not is_remote(file)])
    formats = [_format(file) for file in files]
    if formats == ["text"] and user_path(name).is_file():
        formats = [_format_of_text(files[0], columns)]
    sheet = item.get("subset") if set(formats) == {"workbook"} else None
    # A remote file's address holds its commit.
    digests = files if is_remote(files[0]) else store.digests.of_each([Path(file) for file in files])
    digest = digest_of([formats, digests, sheet] if sheet else [formats, digests])
    pdfs = [(file, own) for file, own, kind in zip(files, digests, formats, strict=True) if kind == "pdf"]
    texts = {file: extracted(file, own, watch, store) for file, own in pdfs}
    source = Source(name, listing, formats, [], row_range, columns, weight, digest, watch, sheet, pdf_texts=texts)
    return replace(_examined(source, data, store), images_dir=data.images_dir and str(user_path(data.images_dir)))


def _listing(key: str, item: dict[str, Any], split: str, streaming: bool, store: Store) -> Listing:
    name, subset, revision = item["path"], item.get("subset"), item.get("revision")
    path = user_path(name)
    contents = folder_contents(path) if path.is_dir() else None if path.exists() else glob_contents(path)
    if not (contents or path.exists()):
        if is_hub_id(name):
            return hub_listing(key, name, subset, revision, split, streaming, store)
        nearby = [str(other) for other in path.parent.glob("*")] if path.parent.is_dir() else []
        hint = did_you_mean(name, nearby)
        raise InputError(f"{key}={name}: no such file or folder (looked from {Path.cwd()}).{hint}")
    if revision:
        raise refusal("data.revision", HUB_DATASET, name=name)
    if (path / "dataset_dict.json").is_file():
        return saved_listing(path, split)
    if contents and not contents.is_glob:
        is_own_split = split != ALL and usual_split(split) is None
        if subset or is_own_split or has_card(path) or has_splits(contents):
            return local_listing(key, contents, subset, split, store)
    if subset and any(format_of(file.name) != "workbook" for file in (contents.files if contents else [path])):
        raise InputError(
            f"{name} has no subset {subset}: only datasets and workbooks have any. Name the file you want."
        )
    if is_image(path) and not contents:
        contents = Contents(path.parent, [path], {})
    if contents and holds_just_images(contents):
        return image_listing(contents, f"{key}={name}", split)
    if contents:
        return plain_listing(contents, f"{key}={name}", split, is_split_chosen=bool(item.get("split")))
    if split not in (TRAIN, ALL):
        raise MissingSplit(f"{name} has no split {split}: a plain file is one split, train. Name the file you want.")
    return Listing([str(path)])


def _examined(source: Source, data: DataSettings, store: Store) -> Source:
    """Add what only the files' content tells: their encodings, which are SQuAD's, and whether the card matters."""
    card, is_streamed = source.listing.card, is_remote(source.files[0])
    chosen = data.encoding or card.encoding

    def with_findings(found: dict[str, Any]) -> Source:
        return replace(source, formats=found["formats"], encodings=[Encoding(**each) for each in found["encodings"]])

    def examine() -> dict[str, Any]:
        found: dict[str, Any] = {"formats": [], "encodings": []}
        # A stream from the Hub can have thousands of files, so the first stands for all.
        files, repeats = (source.files[:1], len(source.files)) if is_streamed else (source.files, 1)
        with source.watch.reading(), explain_hub_failures("data.path", source.name) if is_streamed else nullcontext():
            for file, kind in zip(files, source.formats, strict=False):
                encoding = Encoding() if kind in BINARY_FORMATS else encoding_of(file, chosen, head_only=data.streaming)
                found["encodings"] += [asdict(encoding)] * repeats
                found["formats"] += [_closer_format(file, kind, card)] * repeats
            return found | {"card_matters": _card_matters(with_findings(found))}

    found = store.memoize(["examined", source.digest, chosen, data.streaming, asdict(card)], examine)
    examined, digest = with_findings(found), source.digest
    if any(each.is_keyed for each in examined.encodings) or (card.encoding and chosen == card.encoding):
        digest = digest_of([digest, [each.codec for each in examined.encodings]])
    if found["card_matters"]:
        return replace(examined, digest=digest_of([digest, card.options, card.classes]))
    return replace(examined, digest=digest, listing=replace(source.listing, card=replace(card, options={})))


def _closer_format(file: str, file_format: str, card: Card) -> str:
    if file_format == "text" and card.options:
        return "lines"
    return "squad" if file_format == "json" and is_squad(file) else file_format


def _card_matters(source: Source) -> bool:
    """Return whether a dataset's card changes its rows. Only then does it enter the fingerprint, which runs store."""
    card = source.listing.card
    if not (card.options or card.classes):
        return False
    if card.options.keys() - {"sep"}:
        return True
    # A separator may be the one that is detected anyway, and a Parquet file may know its classes itself.
    try:
        with_card, without = (
            [parse_record(row) for _, row in islice(each.rows(0), SAMPLE_ROWS)]
            for each in (source, replace(source, listing=Listing(source.files)))
        )
    except (InputError, RowError):
        return True
    return with_card != without


def _format(file: str) -> str:
    if known := format_of(file) or format_of_content(file):
        return known
    raise InputError(f"{file} is not in a format that ftpipe reads: {', '.join(FORMATS)}, also as .gz or .zst.")


def _format_of_text(file: str, columns: dict[str, str] | None) -> str:
    """Tell from its first line whether a .txt file is JSON Lines, a delimited table or prose."""
    # Excel's "Unicode text" format saves a table as a .txt file.
    with open_bytes(file) as content:
        # Only ASCII names are looked for, and UTF-16 spells those with zero bytes between.
        head = content.read(1 << 16).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    line, names = head.splitlines()[0].decode(errors="replace") if head else "", expected_names(columns)
    keys = re.findall(r'"([^"]+)"\s*:', line)
    if line.startswith(("{", "[{")) and any(normalise_name(key) in names for key in keys):
        return "json"
    return "csv" if sum(normalise_name(cell) in names for cell in find_header(line, names).cells) > 1 else "text"
