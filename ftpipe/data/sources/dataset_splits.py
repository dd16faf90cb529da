"""Finding the files of a dataset's split: on the Hub, or in a folder with a card or with train and test files."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

from ftpipe.data.sources.cards import Card, card_of
from ftpipe.data.sources.file_formats import DOCUMENT_FORMATS, format_of, is_remote
from ftpipe.data.sources.folders import (
    ALL,
    TRAIN,
    Contents,
    Listing,
    MissingSplit,
    account_for_the_rest,
    by_split,
    data_files,
    is_image,
    split_of,
)
from ftpipe.data.sources.image_folders import image_listing
from ftpipe.models.hub import explain_hub_failures
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError, first_line

# The names that `datasets` takes for a split's. It would put Test.csv or testset.csv into `train`.
_SPLIT_IN_NAME = re.compile(r"(^|[-._ /0-9])(train(ing)?|test(ing)?|val|valid|validation|dev|eval(uation)?)[-._ /0-9]")
_CARD = re.compile(rb"---\s.*?(^configs:|class_label:)", re.DOTALL | re.MULTILINE)
# A Hub dataset's commit, in a downloaded file's path or in a streamed one's address.
COMMIT = re.compile(r"(?:/datasets--[^/]+/snapshots/|^hf://datasets/[^@]+@)([0-9a-f]{40})/")


def has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(_CARD.match(card.read_bytes()))


def has_splits(contents: Contents) -> bool:
    """Return whether a folder has training files and others, in a format and under names that `datasets` knows."""
    groups = by_split(contents, data_files(contents))
    rest, named = groups.pop(None, []), [file for own in groups.values() for file in own]
    formats = {format_of(file.name) for file in named}
    if TRAIN not in groups or len(groups) < 2 or len(formats) > 1 or formats & {"workbook", "pdf"}:
        return False
    # Among many documents, train_travel.txt and blood_test.txt are no splits.
    is_mostly_splits = formats.isdisjoint(DOCUMENT_FORMATS) or len(rest) <= len(named)
    return is_mostly_splits and all(_SPLIT_IN_NAME.search(contents.name_of(file).as_posix()) for file in named)


def saved_listing(folder: Path, split: str) -> Listing:
    """List the files of a dataset that `save_to_disk` wrote."""
    names = (read_json(folder / "dataset_dict.json") or {}).get("splits", [])
    splits = {name: [str(path) for path in sorted((folder / name).glob("data-*.arrow"))] for name in names}
    files = _files_of(splits, split, str(folder))
    return Listing(files, split, other_splits={name: own for name, own in splits.items() if split not in (name, ALL)})


def _files_of(splits: dict[str, list[str]], split: str, name: str) -> list[str]:
    if split == ALL and split not in splits:
        return [file for own in splits.values() for file in own]
    if not splits.get(split):
        raise MissingSplit(f"{name} has no split {split}. Its splits are: {', '.join(splits)}.")
    return splits[split]


def local_listing(key: str, contents: Contents, subset: str | None, split: str, store: Store) -> Listing:
    """List a split of a dataset in a folder, as the `datasets` library resolves it."""
    folder, is_described = contents.base.resolve(), has_card(contents.base)
    layout = [[str(path), store.digests.of(path) if path.name == "README.md" else None] for path in contents.files]

    def ask() -> dict[str, Any]:
        splits, card = _ask_datasets(key, str(folder), subset, None)
        return {"splits": splits if is_described else _with_tests_apart(splits, folder), "card": asdict(card)}

    found = store.memoize(["local dataset", str(folder), subset, digest_of(layout)], ask)
    splits = {name: [_as_typed(file, folder, contents.base) for file in own] for name, own in found["splits"].items()}
    files, card = _files_of(splits, split, str(contents.base)), Card(**found["card"])
    if not is_described and not any(split_of(PurePath(PurePath(file).name)) for file in files):
        # Without a card, train/ and test/ hold documents, which would lose their context if cut into lines.
        card = replace(card, options={}) if "sample_by" in card.options else card
    listing = replace(contents.listing(files, split), card=card)
    listing.other_splits = {name: own for name, own in splits.items() if split not in (name, ALL)}
    account_for_the_rest(listing, contents)
    # A card says itself which files count.
    listing.lost = {} if is_described else listing.lost
    return _with_images(listing, contents.base, str(contents.base))


def _as_typed(file: str, folder: Path, typed: Path) -> str:
    return str(typed / Path(file).relative_to(folder)) if Path(file).is_relative_to(folder) else file


def hub_listing(
    key: str, name: str, subset: str | None, revision: str | None, split: str, streaming: bool, store: Store
) -> Listing:
    """List a split of a Hub dataset, and download its files unless they are streamed."""
    question = ["dataset", name, subset, revision, split, streaming, digest_of([])]

    def ask() -> dict[str, Any]:
        # A branch is resolved only once for each cache, also if the answer has to be found again.
        earlier = COMMIT.search((store.get(question) or {"files": [""]})["files"][0].replace(os.sep, "/"))
        splits, card = _ask_datasets(key, name, subset, earlier[1] if earlier else revision)
        splits = _with_tests_apart(splits, None) if list(splits) == [TRAIN] else splits
        files = _files_of(splits, split, name)
        if streaming and any(is_image(PurePath(file)) or format_of(file) == "pdf" for file in files):
            raise InputError(f"{name} is a folder of images or PDFs, which cannot be streamed. Remove data.streaming.")
        others = [each for each in splits if split not in (each, ALL)]
        return {"files": files if streaming else _downloaded(key, name, files), "card": asdict(card), "others": others}

    def is_whole(found: dict[str, Any]) -> bool:
        return "card" in found and all(is_remote(file) or Path(file).is_file() for file in found["files"])

    found = store.memoize(question, ask, is_whole)
    listing = Listing(found["files"], split, Card(**found["card"]), {each: [] for each in found["others"]})
    snapshot = COMMIT.search(first := Path(listing.files[0]).as_posix())
    return _with_images(listing, Path(first[: snapshot.end()]), name) if snapshot else listing


def _with_images(listing: Listing, folder: Path, name: str) -> Listing:
    """Turn the files of an `imagefolder` dataset into its metadata files or, without any, into rows of images."""
    images = [Path(file) for file in listing.files if is_image(PurePath(file))]
    if not images:
        return listing
    if tables := [file for file in listing.files if format_of(file) not in (None, *DOCUMENT_FORMATS)]:
        return replace(listing, files=tables)
    found = image_listing(Contents(folder, images, {}), name, ALL)
    return replace(listing, files=found.files, images=found.images)


def _with_tests_apart(splits: dict[str, list[str]], folder: Path | None) -> dict[str, list[str]]:
    """Move test files out of `train`, where `datasets` puts training_data/test.csv, or Test.csv."""
    training, moved = list[str](), dict[str, list[str]]()
    for file in splits.get(TRAIN, []):
        name = Path(file).relative_to(folder) if folder else PurePath(COMMIT.split(file)[-1])
        split = split_of(name) if format_of(file) else None
        (training if split in (TRAIN, None) else moved.setdefault(str(split), [])).append(file)
    if not training:
        return splits
    return splits | {TRAIN: training} | {split: splits.get(split, []) + own for split, own in moved.items()}


def _ask_datasets(key: str, name: str, subset: str | None, revision: str | None) -> tuple[dict[str, list[str]], Card]:
    # ftpipe reads the files itself, so that JSON never passes through Arrow's type inference.
    import datasets

    try:
        with explain_hub_failures(key, name), _torch_unmarked():
            builder = datasets.load_dataset_builder(name, subset, revision=revision)
    except (ValueError, TypeError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"Cannot open {key}={name}: {' '.join(str(error).split()) or first_line(error)} "
            "(A dataset's config is chosen with data.subset.)"
        ) from None
    splits = {str(split): list(map(str, files)) for split, files in (builder.config.data_files or {}).items()}
    # A dataset card on the Hub could otherwise have this machine's files read.
    is_on_hub = not Path(name).is_dir()
    for file in (file for files in splits.values() for file in files):
        if ("://" in file or is_on_hub) and not is_remote(file):
            raise InputError(
                f"The dataset card of {name} points outside the dataset, to {file}. Download it and name the file."
            )
    return splits, card_of(builder, name)


@contextmanager
def _torch_unmarked() -> Iterator[None]:
    """Lift the mark with which a command that only tokenizes keeps torch out. `datasets` takes it for an import."""
    is_marked = "torch" in sys.modules and sys.modules["torch"] is None
    if is_marked:
        del sys.modules["torch"]
    try:
        yield
    finally:
        if is_marked:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _downloaded(key: str, name: str, files: list[str]) -> list[str]:
    from huggingface_hub import HfFileSystem, hf_hub_download

    with explain_hub_failures(key, name):
        parts: list[Any] = [HfFileSystem().resolve_path(file) for file in files]
        return [hf_hub_download(p.repo_id, p.path_in_repo, repo_type="dataset", revision=p.revision) for p in parts]
