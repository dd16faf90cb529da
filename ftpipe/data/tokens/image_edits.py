"""Noticing that an image has changed since its row was tokenized. The data file's fingerprint cannot show that."""

import os
from collections.abc import Iterator
from pathlib import Path

from ftpipe.data.images import NOT_ALLOWED, UNREADABLE, ImageSetup, content_digest, file_content, is_address, path_of
from ftpipe.data.rows.records import RowError
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.source import Feed
from ftpipe.data.tokens.shards import Shard, is_intact
from ftpipe.pipeline.digests import Watch, digest_of
from ftpipe.pipeline.files import read_json, write_json
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.store import Store

_RETIRED = "retired.json"


def successor(root: Path, key: str) -> str:
    """Return the key of the shard folder in use: `key` itself, unless its folder was retired."""
    while later := (read_json(root / key / _RETIRED) or {}).get("replaced_by"):
        key = later
    return key


def retire_edited_shards(
    original: Path, feed: Feed, target: int | None, images: ImageSetup, data: DataSettings, store: Store, log: Reporter
) -> None:
    """Give a feed's shards a new key if an image of its first `target` rows has changed since they were written."""
    root = original.parent
    # After `cache gc`, the folder that takes a retired one's place can be one from an earlier edit.
    while images.folder and _holds_images(folder := root / successor(root, original.name), store):
        with store.lock(folder.name, "the same rows"), log.progress("looking for edited images"):
            if not _has_other_images(folder, feed, target, images.folder, data, store):
                return
            write_json(folder / _RETIRED, {"replaced_by": digest_of([folder.name, "images"])[:32]})


def _holds_images(folder: Path, store: Store) -> bool:
    return any(shard.images is not None for _, shard in _used_shards(folder, None, store))


def _has_other_images(
    folder: Path, feed: Feed, target: int | None, copies: Path, settings: DataSettings, store: Store
) -> bool:
    for start, shard in _used_shards(folder, target, store):
        notes = shard.image_notes()
        if not all((copies / digest).is_file() for note in notes for own in note.spans for *_, digest in own):
            return True
        outside = [(at, *each) for at, note in enumerate(notes) for each in note.outside.items()]
        # Skipped rows stay skipped, so that a dead link cannot change a run that is under way.
        retried = (NOT_ALLOWED, UNREADABLE) if settings.broken_rows == "stop" else (NOT_ALLOWED,)
        if settings.fetch_images and any(is_address(name) and digest in retried for _, name, digest in outside):
            return True
        files = [each for each in outside if not is_address(each[1])]
        rows = feed.read(start, start + len(notes)) if files else []
        if not _are_unchanged([(path_of(name, rows[at].folder), digest) for at, name, digest in files], store):
            return True
    return False


def _used_shards(folder: Path, target: int | None, store: Store) -> Iterator[tuple[int, Shard]]:
    read = usable = 0
    for path in sorted(folder.glob("*.safetensors")):
        if usable == target or not path.name.startswith(f"{read:010}-") or not is_intact(path, store.digests):
            return
        shard = Shard.open(path).head(None if target is None else target - usable)
        yield read, shard
        read, usable = read + len(shard.flags), usable + len(shard)


def _are_unchanged(files: list[tuple[Path, str]], store: Store) -> bool:
    """Return whether the files still have these digests. They are read only if a size or a time is new."""
    if not files:
        return True
    # Unlike Path's, this is false for a name that is too long.
    watch = Watch([path for path, _ in files if os.path.isfile(path)])  # noqa: PTH113
    question = ["images unchanged", watch.digest, digest_of([[str(path), digest] for path, digest in files])]
    if store.get(question):
        return True
    if is_same := all(_digest(path) == digest for path, digest in dict.fromkeys(files)):
        store.put(question, {"is_same": True})
    return is_same


def _digest(path: Path) -> str:
    try:
        return content_digest(file_content(path))
    except RowError:
        return UNREADABLE
