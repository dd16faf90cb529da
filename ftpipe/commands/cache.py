"""Listing a cache's entries, and removing some to free space."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ftpipe.hardware.devices import DEVICES
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.inventory import Item, items_in, removal_order, remove_leftovers, remove_together
from ftpipe.pipeline.reporting import Reporter, count, size
from ftpipe.pipeline.store import Store

_DEVICE_FOLDERS = [each.cache_folder for each in DEVICES.values() if each.cache_folder]


def list_cache(root: Path, reporter: Reporter) -> list[Item]:
    if not (root / "store.json").is_file():
        raise InputError(f"{root} is not a cache of ftpipe's: it has no store.json. Name one with cache=DIR.")
    # Opening the store refuses a format that this release does not know.
    Store(root, reporter)
    return items_in(root, _DEVICE_FOLDERS)


def free_cache(
    root: Path,
    reporter: Reporter,
    on_removed: Callable[[Item], None],
    *,
    older_than: float | None,
    max_size: int | None,
    unfinished: bool,
    dry_run: bool,
) -> None:
    """Remove the entries unused for `older_than` seconds, and the least recently used ones beyond `max_size` bytes."""
    items = list_cache(root, reporter)
    if older_than is None and max_size is None:
        raise InputError("Say how much to free: --older-than 30d, --max-size 20GB, or --max-size 0 for all.")
    left, now = {item.path: item for item in items}, time.time()

    def is_too_large() -> bool:
        return max_size is not None and total_bytes(left.values()) > max_size

    def is_old(item: Item) -> bool:
        return older_than is not None and now - item.last_used >= older_than

    for group in removal_order(items, unfinished=unfinished):
        group = [item for item in group if item.path in left]
        if group and (all(map(is_old, group)) or is_too_large()) and (dry_run or remove_together(group)):
            for item in group:
                on_removed(left.pop(item.path))
    if not dry_run:
        remove_leftovers(root)
    kept = total_bytes(left.values())
    reporter.info(f"{'Would free' if dry_run else 'Freed'} {size(total_bytes(items) - kept)}, leaving {size(kept)}.")
    spared = [item for item in left.values() if is_too_large() or is_old(item)]
    if busy := [item for item in spared if item.in_use]:
        reporter.info(f"Running commands use {size(total_bytes(busy))} of that.")
    if resumable := [item for item in spared if item.is_unfinished_training and not item.in_use]:
        what = f"{count(len(resumable), 'unfinished training')} of {size(total_bytes(resumable))}"
        reporter.info(f"Spared {what}, which the same command would resume. To remove that too, add --unfinished.")


def total_bytes(items: Iterable[Item]) -> int:
    return sum(item.bytes for item in items)
