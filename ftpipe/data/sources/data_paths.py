"""Resolving data.path to data files, and finding their formats, encodings and fingerprints."""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from ftpipe.data.rows.column_detection import expected_names
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import Payload, normalise_name
from ftpipe.data.settings import HUB_DATASET, DataSettings
from ftpipe.data.sources.file_formats import (
    BINARY_FORMATS,
    FORMATS,
    Encoding,
    encoding_of,
    format_of,
    is_remote,
    open_bytes,
)
from ftpipe.data.sources.readers import find_header, read_rows
from ftpipe.models.hub import explain_hub_failures, is_hub_id
from ftpipe.pipeline.atomic_files import files_under, read_json, user_path
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.digests import Watch, digest_of
from ftpipe.pipeline.errors import InputError, did_you_mean, first_line
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.unused_settings import refusal

File = TypeVar("File", str, Path)
_SPLIT = re.compile(r"(\w[\w.-]*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_SPLIT_IN_NAME = re.compile(r"(^|[-._ /0-9])(test|testing|validation|valid|dev|val|eval|evaluation)([-._ /0-9]|$)")
_TEST_SPLITS = "test", "validation", "valid", "dev", "eval"
_FROM_PYTHON = re.compile(r"rows-[0-9a-f]{16}\.jsonl")
_NOT_DATA = re.compile(r"(readme|license|dataset_infos?|dataset_dict|state)\.\w+", re.IGNORECASE)


class MissingSplit(InputError):
    """A dataset has no split of the name that was asked for."""


@dataclass(frozen=True)
class Source:
    """One dataset listed in data.path or data.eval_path: its files, and how to read them."""

    name: str
    files: list[str]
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

    @property
    def fingerprint(self) -> str:
        return digest_of([self.digest, self.row_range, self.columns, self.weight, *filter(None, [self.row_kind])])

    def rows(self, number: int, *, as_written: bool = False) -> Iterator[tuple[int, Payload]]:
        """Yield the starting line number and the content of each row in `self.files[number]`."""
        file, file_format, codec = self.files[number], self.formats[number], self.encodings[number].codec
        return read_rows(file, file_format, codec, self.sheet, expected_names(self.columns), as_written)

    def place(self, number: int, line: int) -> str:
        """Return a row's location for error messages, such as "data.csv, line 7". `number` indexes `self.files`."""
        return f"{self.files[number]}, {'row' if self.formats[number] in BINARY_FORMATS else 'line'} {line}"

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

    def encoding_warnings(self) -> list[str]:
        """Return a warning, with a sample of the decoded text, for each text encoding that may be wrong."""
        doubtful: dict[str, list[tuple[str, str]]] = {}
        for file, encoding in zip(self.files, self.encodings, strict=True):
            if encoding.warning:
                doubtful.setdefault(encoding.codec, []).append((file, encoding.warning))
        return [
            f"{file}, like {count(len(others), 'other file')}, {warning}" if others else f"{file} {warning}"
            for (file, warning), *others in doubtful.values()
        ]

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
    return [
        _locate("data.path", item, data.encoding, data.streaming, store) for item in dataset_items(data.path, shared)
    ]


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
    return [_locate(key, item, data.encoding, False, store) for item in items]


def with_test_split(item: dict[str, Any], data: DataSettings, store: Store) -> dict[str, Any]:
    """Return an item of data.path with its test split, or else its validation split, if it has one and names none."""
    path = user_path(item["path"])
    if path.is_dir():
        has_splits = (path / "dataset_dict.json").is_file() or _has_splits(path)
    else:
        has_splits = not path.exists() and is_hub_id(item["path"]) and not glob.has_magic(item["path"])
    shared = {"subset": data.subset, "revision": data.revision, "columns": data.columns}
    for split in _TEST_SPLITS if has_splits and not item.get("split") else ():
        with suppress(MissingSplit):
            _locate("data.path", shared | item | {"split": split}, data.encoding, data.streaming, store)
            return item | {"split": split}
    return item


def dataset_items(paths: Any, shared: dict[str, Any]) -> list[dict[str, Any]]:
    """Normalise data.path to one dict per dataset, with the `shared` settings as defaults."""
    items = [paths] if isinstance(paths, str) else paths
    return [{**shared, **({"path": item} if isinstance(item, str) else item)} for item in items]


def _locate(key: str, item: dict[str, Any], encoding: str | None, streaming: bool, store: Store) -> Source:
    name, subset, revision = item["path"], item.get("subset"), item.get("revision")
    split = _SPLIT.fullmatch(item.get("split") or "train")
    if not split:
        raise InputError(f"Cannot read the split {item['split']}. Write train, train[:1000] or train[10%:20%].")
    path = user_path(name)
    matches = [] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    matches = _without_own_files(matches, Path(*takewhile(lambda part: not glob.has_magic(part), path.parts)))
    # The files' order enters cache keys, and a backslash sorts elsewhere than a slash.
    matches.sort(key=lambda match: match.replace(os.sep, "/"))
    is_local = path.exists() or bool(matches)
    sheet = None
    if is_local and not path.is_dir() and all(format_of(file) == "workbook" for file in matches or [name]):
        sheet, subset = subset, None
    if is_local and revision:
        raise refusal("data.revision", HUB_DATASET, name=name)
    if path.is_dir() and (path / "dataset_dict.json").is_file():
        files = _saved_split(path, split[1])
    elif path.is_dir() and (subset or split[1] != "train" or _has_splits(path)):
        files = _dataset_files(key, str(path.resolve()), subset, None, split[1], streaming, store)
    elif is_local:
        if subset or split[1] != "train":
            wanted = f"subset {subset}" if subset else f"split {split[1]}"
            raise InputError(f"{name} has no {wanted}: plain files form one split, train. Name the file you want.")
        matched = [match for match in matches if Path(match).is_file()]
        files = _data_files(path, key) if path.is_dir() else matched or [str(path)]
    elif is_hub_id(name):
        files = _dataset_files(key, name, subset, revision, split[1], streaming, store)
    else:
        nearby = [str(other) for other in path.parent.glob("*")] if path.parent.is_dir() else []
        hint = did_you_mean(name, nearby)
        raise InputError(f"{key}={name}: no such file or folder (looked from {Path.cwd()}).{hint}")
    watch = Watch([Path(file) for file in files if not is_remote(file)])
    formats = [_format(file) for file in files]
    if formats == ["text"] and path.is_file():
        formats = [_format_of_text(files[0], item.get("columns"))]
    # A remote file's address holds its commit.
    digests = files if is_remote(files[0]) else store.digests.of_each([Path(file) for file in files])
    digest = digest_of([formats, digests, sheet] if sheet else [formats, digests])

    def detect() -> dict[str, Any]:
        with watch.reading():
            return {"files": [asdict(each) for each in _encodings(name, files, formats, encoding, streaming)]}

    found = store.memoize(["encodings", digest, encoding, streaming], detect)
    encodings = [Encoding(**each) for each in found["files"]]
    if any(each.is_keyed for each in encodings):
        digest = digest_of([digest, [each.codec for each in encodings]])
    row_range, columns, weight = (split[2], split[3]), item.get("columns"), item.get("weight")
    return Source(name, files, formats, encodings, row_range, columns, weight, digest, watch, sheet)


def _encodings(name: str, files: list[str], formats: list[str], chosen: str | None, streaming: bool) -> list[Encoding]:
    def of(file: str, file_format: str) -> Encoding:
        return Encoding() if file_format in BINARY_FORMATS else encoding_of(file, chosen, head_only=streaming)

    if not is_remote(files[0]):
        return list(map(of, files, formats))
    # A stream from the Hub can have thousands of files, so the first stands for all.
    with explain_hub_failures("data.path", name):
        return [of(files[0], formats[0])] * len(files)


def _visible_files(folder: Path) -> list[Path]:
    paths = [path for path in files_under(folder) if not any(p.startswith(".") for p in path.relative_to(folder).parts)]
    return _without_own_files(paths, folder)


def _without_own_files(files: list[File], named: Path) -> list[File]:
    """Leave out the files that lie in an ftpipe run folder or cache inside the data folder `named`."""

    @cache
    def is_ours(folder: Path) -> bool:
        is_run = "train_key" in (read_json(folder / "run.json") or {})
        return is_run or (read_json(folder / "store.json") or {}).keys() == {"format"}

    depth = len(named.parts)
    return [file for file in files if not any(is_ours(up) for up in Path(file).parents if len(up.parts) > depth)]


def _data_files(folder: Path, key: str) -> list[str]:
    paths = [path for path in _visible_files(folder) if format_of(path.name)]
    # A workbook beside other data files is usually the original that they were exported from.
    paths = [path for path in paths if format_of(path.name) != "workbook"] or paths
    tables = [path for path in paths if format_of(path.name) != "text" and not _NOT_DATA.fullmatch(path.name)]
    if tables:
        paths = [path for path in paths if not _NOT_DATA.fullmatch(path.name)]
    if not paths:
        raise InputError(f"{key}={folder} holds no data files ({', '.join(FORMATS)}).")
    return [str(path) for path in paths]


def _has_splits(folder: Path) -> bool:
    """Return whether a folder is laid out as a dataset with splits, such as train and test."""
    # Such a folder is not read whole, or its test files would be trained on.
    card = folder / "README.md"
    if card.is_file() and re.match(rb"---\s.*?^configs:", card.read_bytes(), re.DOTALL | re.MULTILINE):
        return True
    names = [path.relative_to(folder).as_posix().lower() for path in _visible_files(folder) if format_of(path.name)]
    return any(_SPLIT_IN_NAME.search(name) for name in names) and any("train" in name for name in names)


def _saved_split(folder: Path, split: str) -> list[str]:
    """Return the files of a dataset that `save_to_disk` wrote."""
    splits = (read_json(folder / "dataset_dict.json") or {}).get("splits", [])
    if split not in splits:
        raise MissingSplit(f"{folder} has no split {split}. Set data.split to one of: {', '.join(splits)}.")
    return [str(path) for path in sorted((folder / split).glob("data-*.arrow"))]


def _dataset_files(
    key: str, name: str, subset: str | None, revision: str | None, split: str, streaming: bool, store: Store
) -> list[str]:
    """Return the files that make up a dataset's split, as the `datasets` library resolves them."""
    # ftpipe reads the files itself, so that JSON never passes through Arrow's type inference.
    layout: list[Any] = []
    if Path(name).is_dir():
        paths = _visible_files(Path(name))
        layout = [[str(path), store.digests.of(path) if path.name == "README.md" else None] for path in paths]
    found = store.memoize(
        ["dataset", name, subset, revision, split, streaming, digest_of(layout)],
        lambda: {"files": _ask_datasets(key, name, subset, revision, split, streaming)},
        lambda found: all(is_remote(file) or Path(file).is_file() for file in found["files"]),
    )
    return list(found["files"])


def _ask_datasets(key: str, name: str, subset: str | None, revision: str | None, split: str, stream: bool) -> list[str]:
    import datasets
    from huggingface_hub import HfFileSystem, hf_hub_download

    try:
        with explain_hub_failures(key, name):
            splits = datasets.load_dataset_builder(name, subset, revision=revision).config.data_files or {}
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot open {key}={name}: {' '.join(str(error).split()) or first_line(error)} "
            "(A dataset's config is chosen with data.subset.)"
        ) from None
    if not splits.get(split):
        raise MissingSplit(f"{name} has no split {split}. Its splits are: {', '.join(map(str, splits))}.")
    files = [str(file) for file in splits[split]]
    # A dataset card on the Hub could otherwise have this machine's files read.
    is_on_hub = not Path(name).is_dir()
    if elsewhere := next((file for file in files if ("://" in file or is_on_hub) and not is_remote(file)), None):
        raise InputError(
            f"The dataset card of {name} points outside the dataset, to {elsewhere}. Download it and name the file."
        )
    if stream or not is_remote(files[0]):
        return files
    with explain_hub_failures(key, name):
        parts: list[Any] = [HfFileSystem().resolve_path(file) for file in files]
        return [hf_hub_download(p.repo_id, p.path_in_repo, repo_type="dataset", revision=p.revision) for p in parts]


def _format(file: str) -> str:
    if known := format_of(file):
        return known
    if Path(file).is_file():
        with open_bytes(file) as content:
            if content.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
                return "json"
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
