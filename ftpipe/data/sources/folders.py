"""Sorting the files of a folder or a glob: which are data, the split of each, and why the others are not read."""

import glob
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath

from ftpipe.data.sources.cards import Card
from ftpipe.data.sources.file_formats import DOCUMENT_FORMATS, FORMATS, format_of, format_of_content
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import InputError

TRAIN, ALL = "train", "all"
_SPLIT_NAMES = {
    TRAIN: re.compile(r"\btrain(ing)?s?(set|data|daten|split)?\b|\btrainval\b|训练"),
    "validation": re.compile(r"\b(val|valid|validation|dev|devel)(set|data|split)?\b|验证"),
    "test": re.compile(r"\b(dev)?(test|testing|eval|evaluation|(hold|held) ?out)s?(set|data|daten|split)?\b|测试"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\0-\x7f]+")
# As the name of a Markdown page or of its folder, these are far more often a topic than a split.
_TOPICS = ("training", "testing", "evaluation", "dev", "devel")
_ABOUT_THE_DATA = re.compile(r"(readme|license|dataset_infos?|dataset_dict|state)\.\w+", re.IGNORECASE)
_IMAGE = re.compile(r".+\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic)", re.IGNORECASE)
# Files that plainly hold the user's content, where they lie among documents, and wherever they lie.
_DOCUMENT = re.compile(r".+\.(docx?|odt|rtf|pages|pptx?|odp|epub|x?html?|tex|org|ipynb|eml|msg)", re.IGNORECASE)
_TABLE = re.compile(r".+\.((jsonl?|[ct]sv|txt)\.(bz2|xz|zip|7z|lz4)|feather|numbers|xlsb)", re.IGNORECASE)

_IMAGES = "images, which are read only where a row names them"
_WORKBOOKS = "workbooks beside other data"
_LINKS = "links to folders, or to nothing"
_NO_SPLIT = "not part of this split"


class MissingSplit(InputError):
    """A dataset has no split of the name that was asked for."""


@dataclass
class Listing:
    """The files that an item of data.path stands for, and those beside them that are not read."""

    files: list[str]
    split: str = TRAIN
    card: Card = field(default_factory=Card)
    # The files of the other splits. Those of a Hub dataset are not listed.
    other_splits: dict[str, list[str]] = field(default_factory=dict)
    # The other files that are not read, by the reason.
    unread: dict[str, list[str]] = field(default_factory=dict)
    # Those of the unread files that plainly hold content which is read nowhere else, each with the cause and fix.
    lost: dict[str, str] = field(default_factory=dict)
    # Those of `files` that are named like test data, by their split, if nobody has said what becomes of them.
    test_files: dict[str, list[str]] = field(default_factory=dict)
    # Where `files` is just a folder of images: each one's path in it, and its class or "".
    images: list[tuple[str, str]] = field(default_factory=list)

    def leave_out(self, reason: str, files: Iterable[str | Path]) -> None:
        if names := list(map(str, files)):
            self.unread.setdefault(reason, []).extend(names)


@dataclass(frozen=True)
class Contents:
    """What lies in a folder, or matches a glob."""

    # The folder, or the part of the glob before its first wildcard.
    base: Path
    # In the order that enters fingerprints.
    files: list[Path]
    # What is passed over without a look inside, by the reason.
    skipped: dict[str, list[str]]
    is_glob: bool = False

    def listing(self, files: Iterable[str | Path], split: str) -> Listing:
        listing = Listing(list(map(str, files)), split, unread={why: [*names] for why, names in self.skipped.items()})
        for link in map(Path, self.skipped.get(_LINKS, [])):
            if link.is_dir() and not link.resolve().is_relative_to(self.base.resolve()):
                following = shlex.quote(f"data.path={self.base / '**' / '*'}")
                listing.lost[str(link)] = f"is a link to a folder; to follow links, use {following}"
        return listing

    def name_of(self, file: Path) -> PurePath:
        return PurePath(*file.parts[len(self.base.parts) :])


def folder_contents(folder: Path) -> Contents:
    files: list[Path] = []
    skipped: dict[str, list[str]] = {}

    def walk(parent: Path) -> None:
        for path in sorted(parent.iterdir(), key=lambda each: each.name):
            if reason := _reason_to_skip(path):
                skipped.setdefault(reason, []).append(str(path))
            elif path.is_dir():
                walk(path)
            else:
                files.append(path)

    walk(folder)
    return Contents(folder, files, skipped)


def _reason_to_skip(path: Path) -> str | None:
    # Office marks a file that is open with another, whose name begins with ~$.
    if path.name.startswith((".", "~$")):
        return "hidden"
    if path.is_file():
        return None
    if path.is_symlink() or not path.is_dir():
        return _LINKS
    if not os.access(path, os.R_OK | os.X_OK):
        return "folders that may not be opened"
    return "ftpipe's own" if _is_ours(path) else None


def _is_ours(folder: Path) -> bool:
    is_run = "train_key" in (read_json(folder / "run.json") or {})
    return is_run or (read_json(folder / "store.json") or {}).keys() == {"format"}


def glob_contents(pattern: Path) -> Contents | None:
    """Return what a glob matches, or None if that is no file."""
    base, is_ours = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts)), cache(_is_ours)
    # The files' order enters cache keys, and a backslash sorts elsewhere than a slash.
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=Path.as_posix)  # noqa: PTH207
    ours = {up for path in matches for up in path.parents if len(up.parts) > len(base.parts) and is_ours(up)}
    matches = [path for path in matches if ours.isdisjoint(path.parents)]
    files = [path for path in matches if path.is_file()]
    entered = {*files, *ours, *(up for path in files for up in path.parents)}
    skipped = {
        "ftpipe's own": sorted(map(str, ours)),
        "folders, which only ** enters": [str(path) for path in matches if path not in entered],
    }
    return Contents(base, files, {why: names for why, names in skipped.items() if names}, True) if files else None


def split_named(name: str) -> str | None:
    """Return the split that a file's or a folder's name speaks of, or None if it speaks of none or of several."""
    words = " ".join(_WORD.findall(name)).lower()
    found = [split for split, pattern in _SPLIT_NAMES.items() if pattern.search(words)]
    return None if not found or (TRAIN in found and found[1:]) else found[-1]


def usual_split(split: str) -> str | None:
    """Return train, validation or test for a typed split such as `dev`, and None for one such as `train_sft`."""
    return split_named(split) if split.isalpha() and split.islower() else None


def split_of(name: PurePath) -> str | None:
    """Return the split of a data file, from the last part of its path that names one."""
    parts = list(name.parts)
    if format_of(name.name) in DOCUMENT_FORMATS and ".txt" not in name.name.lower():
        parts = [part for part in (*parts[:-1], name.stem) if len(_WORD.findall(part)) == 1]
        parts = [part for part in parts if part.lower() not in _TOPICS]
    return next(filter(None, map(split_named, reversed(parts))), None)


def by_split(contents: Contents, files: list[Path]) -> dict[str | None, list[Path]]:
    groups: dict[str | None, list[Path]] = {}
    for file in files:
        groups.setdefault(split_of(contents.name_of(file)), []).append(file)
    return groups


def is_image(file: PurePath) -> bool:
    return bool(_IMAGE.fullmatch(file.name))


def data_files(contents: Contents) -> list[Path]:
    """Return the files that hold data, of any split."""
    if contents.is_glob:
        others = (file for file in contents.files if not is_image(file))
        return [file for file in others if format_of(file.name) or format_of_content(str(file))]
    formats = {file: file_format for file in contents.files if (file_format := format_of(file.name))}
    proper = {file: each for file, each in formats.items() if not _ABOUT_THE_DATA.fullmatch(file.name)}
    # A workbook or a PDF beside other data files is often the original that they were made from.
    if set(proper.values()) - {"workbook", "pdf"}:
        stems = {_stem(file) for file, each in proper.items() if each != "pdf"}
        originals = [
            file for file, each in proper.items() if each == "workbook" or (each == "pdf" and _stem(file) in stems)
        ]
        for file in originals:
            del formats[file], proper[file]
    return list(proper if set(proper.values()) - set(DOCUMENT_FORMATS) else formats)


def _stem(file: PurePath) -> str:
    """Return a file's name without its endings, which its copies in other formats share."""
    return re.sub(r"(\.(jsonl?|[ct]sv|txt|pdf))?\.\w+$", "", file.name.lower())


def plain_listing(contents: Contents, name: str, split: str, is_split_chosen: bool) -> Listing:
    """List the data files of a split by their names alone. Test files stay in `train` until a split is chosen."""
    files = data_files(contents)
    if not files:
        raise InputError(f"{name} holds no data files ({', '.join(FORMATS)}) and no images.{_instead(contents)}")
    groups = by_split(contents, files)
    tests = {key: list(map(str, own)) for key, own in groups.items() if key not in (TRAIN, None)}
    training = groups.get(TRAIN) or groups.get(None)
    if split == ALL or (split == TRAIN and not (tests and training and is_split_chosen)):
        listing = contents.listing(files, split)
        listing.test_files = tests if split == TRAIN and training else {}
    else:
        splits = ({TRAIN: list(map(str, training))} if training else {}) | tests
        if (wanted := usual_split(split)) not in splits:
            raise MissingSplit(f"{name} has no split {split}. Its splits are: {', '.join(splits)}.")
        listing = contents.listing(splits.pop(wanted), wanted)
        listing.other_splits = splits
    account_for_the_rest(listing, contents)
    return listing


def _instead(contents: Contents) -> str:
    endings = sorted({file.suffix for file in contents.files} - {""})
    return f" Convert its files ({', '.join(endings[:10])}) to one of those." if endings else ""


def account_for_the_rest(listing: Listing, contents: Contents) -> None:
    """Give a reason for each file that is in no split of the listing, and note those whose content would be lost."""
    known = [PurePath(file) for own in (listing.files, *listing.other_splits.values()) for file in own]
    seen, stems, data = set(known), set(map(_stem, known)), set(data_files(contents))
    has_documents = any(format_of(file.name) in DOCUMENT_FORMATS for file in known)
    for file in (file for file in contents.files if file not in seen):
        listing.leave_out(reason := _NO_SPLIT if file in data else _reason_unread(file), [file])
        if reason == _IMAGES or _stem(file) in stems:
            continue
        if reason == _WORKBOOKS or (reason == _NO_SPLIT and split_of(contents.name_of(file)) == listing.split):
            listing.lost[str(file)] = "has another format than the other data; list it too: data.path=[FOLDER,FILE]"
        elif _TABLE.fullmatch(file.name) or (has_documents and _DOCUMENT.fullmatch(file.name)):
            listing.lost[str(file)] = "is in a format that is not read; convert or unpack it"
    images = listing.unread.get(_IMAGES, [])
    if len(images) >= len(known) and all(file.suffix.lower() == ".txt" for file in known):
        alone = shlex.quote(f"data.path={contents.base / '**' / f'*{PurePath(images[0]).suffix}'}")
        listing.lost[images[0]] = (
            f"and the other images lie among plain text, which names none; list them with their texts in a "
            f"metadata.csv or, if their folders are their classes, use {alone}"
        )


def _reason_unread(file: PurePath) -> str:
    if _ABOUT_THE_DATA.fullmatch(file.name):
        return "about the data"
    reasons = {"workbook": _WORKBOOKS, "pdf": "PDFs beside a file of the same name"}
    return _IMAGES if is_image(file) else reasons.get(format_of(file.name) or "", "in a format that is not read")
