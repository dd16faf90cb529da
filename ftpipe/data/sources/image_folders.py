"""Reading a folder of images as rows. Where it has a folder for each class, their names are the answers."""

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from os.path import commonprefix
from pathlib import PurePath

from ftpipe.data.sources.folders import (
    ALL,
    TRAIN,
    Contents,
    Listing,
    MissingSplit,
    data_files,
    is_image,
    split_named,
    usual_split,
)

# It lists no classes, so that a folder without any is asked the same in `predict`. Changing it changes fingerprints.
PROMPT = "What is the class of this image?"
_NOTES = re.compile(r"(readme|licen[cs]e|notice|citation|classes|class_?names|labels).*\.(txt|md|pdf)", re.IGNORECASE)


def holds_just_images(contents: Contents) -> bool:
    return any(map(is_image, contents.files)) and all(_NOTES.fullmatch(file.name) for file in data_files(contents))


def image_listing(contents: Contents, name: str, split: str) -> Listing:
    """List the images of a split with their classes. Their folder counts as the one data file."""
    paths = [contents.name_of(file) for file in contents.files if is_image(file)]
    splits = _by_split(paths)
    wanted = usual_split(split) or split
    if wanted == TRAIN and len(splits) == 1:
        wanted = next(iter(splits))
    if wanted not in (ALL, *splits):
        raise MissingSplit(f"{name} has no split {split}. Its splits are: {', '.join(splits)}.")
    # With the closing separator, the folder is also the one in which the rows' image paths start.
    listing = contents.listing([f"{contents.base}{os.sep}"], wanted)
    listing.images = [image for key, own in splits.items() if wanted in (key, ALL) for image in own]
    listing.other_splits = {key: [] for key in splits if wanted not in (key, ALL)}
    listing.leave_out("not images", (file for file in contents.files if not is_image(file)))
    return listing


def _by_split(paths: list[PurePath]) -> dict[str, list[tuple[str, str]]]:
    """Sort images into their splits, each with its class."""
    folders = {path.parent.parts for path in paths}
    # Among bus/ and car/, train/ is a class, and so is "test tube". But test/ holds images without one.
    innermost = {parts[-1].lower() for parts in folders if parts}
    has_splits = (
        any(split_named(part) for parts in folders for part in parts[:-1])
        or all(map(split_named, innermost))
        or any(usual_split(name) not in (None, TRAIN) for name in innermost)
    )
    places: dict[tuple[str, ...], tuple[str, tuple[str, ...]]] = {}
    for parts in folders:
        at = next((at for at, part in enumerate(parts) if has_splits and split_named(part)), len(parts))
        # An archive often unpacks to seg_test/seg_test/.
        rest = tuple(part for part in parts if part not in parts[at : at + 1])
        places[parts] = split_named("".join(parts[at : at + 1])) or TRAIN, rest
    classes = _class_names({rest for _, rest in places.values()})
    splits: dict[str, list[tuple[str, str]]] = {}
    for path in paths:
        split, rest = places[path.parent.parts]
        splits.setdefault(split, []).append((path.as_posix(), classes[rest]))
    return splits


def _class_names(folders: set[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Name each folder's class: its own name, unless such folders only subdivide the classes, as in cat/2024/."""
    nested = sorted(filter(None, folders))
    is_inside_another = any(inner[: len(outer)] == outer for outer, inner in pairwise(nested))
    shared = len(commonprefix(nested))  # noqa: RUF071
    names = {(parts[shared : shared + 1], parts[-1]) for parts in nested}
    if not is_inside_another and len({name for _, name in names}) == len(names):
        return {parts: "".join(parts[-1:]) for parts in folders}
    return {parts: "".join(parts[shared : shared + 1]) for parts in folders}


def classes_of(listing: Listing) -> list[str]:
    return sorted({label for _, label in listing.images} - {""})


def image_rows(listing: Listing) -> Iterator[tuple[int, bytes]]:
    has_classes = bool(classes_of(listing))
    for number, (path, label) in enumerate(listing.images, 1):
        row = {"image": path, "prompt": PROMPT} | ({"answer": label} if has_classes else {})
        yield number, json.dumps(row, ensure_ascii=False).encode(errors="surrogateescape")
