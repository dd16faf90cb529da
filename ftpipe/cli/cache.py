"""Show what is using space in the cache, or free some of it. Finished runs do not need the cache."""

import json
import re
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftpipe.cli.arguments import byte_count, subcommand_parser
from ftpipe.hardware.devices import DEVICES
from ftpipe.pipeline.atomic_files import move, read_json, remove, user_path
from ftpipe.pipeline.cache_store import KEY, MANIFEST, Store, default_cache
from ftpipe.pipeline.errors import InputError, explain_write_failures
from ftpipe.pipeline.locks import PAUSED_TRIALS, USED, keys_in_use, last_use
from ftpipe.pipeline.progress import Reporter, count, size
from ftpipe.reports.console import Display, printable

# Stages fill these themselves, without a manifest.
_WITHOUT_MANIFEST = "shards", "streams", "images", "features"
_DOOMED = ".removing"
_DEVICE_FOLDERS = [each.cache_folder for each in DEVICES.values() if each.cache_folder]
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LARGEST = 10


@dataclass(frozen=True)
class CacheItem:
    """A folder in the cache that can be removed."""

    root: Path
    path: Path
    kind: str
    key: str
    bytes: int
    last_used: float
    spec: dict[str, Any]
    # The keys of other items that were used to build it.
    needs: tuple[str, ...]
    # In a training entry, the step of the newest checkpoint.
    step: int | None
    in_use: bool = False

    @property
    def is_unfinished_training(self) -> bool:
        return self.kind == "train" and self.path.suffix == ".partial" and self.step is not None

    def is_among(self, keys: set[str]) -> bool:
        """Return whether a running command may be using this cache folder, given the cache keys in use."""
        may_be_a_trial = self.kind == "train" and PAUSED_TRIALS in keys
        # A trial that stopped early within a round is a finished entry.
        if may_be_a_trial and (self.is_unfinished_training or self.last_used >= last_use(self.root, PAUSED_TRIALS)):
            return True
        return bool(keys) if _is_unleased(self.root, self.path) else self.key in keys


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("cache", __doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("ls", help="show the space by kind, and the largest entries")
    listing.add_argument("--json", action="store_true", help="print every entry")
    freeing = actions.add_parser("gc", help="remove entries, the least recently used first")
    freeing.add_argument("--older-than", type=_age, metavar="AGE", help="those unused for so long: 12h, 30d, 2w")
    freeing.add_argument("--max-size", type=byte_count, metavar="SIZE", help="until this much is left: 20GB, 0")
    freeing.add_argument("--unfinished", action="store_true", help="also checkpoints that a run could resume from")
    freeing.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    for each in (listing, freeing):
        each.add_argument("cache", nargs="?", metavar="cache=DIR", help="unset: $FTPIPE_CACHE, else .ftpipe")
    options = parser.parse_args(arguments or ["ls"])
    root = user_path((options.cache or default_cache()).removeprefix("cache="))
    display = Display()
    if not (root.exists() or options.cache):
        display.info(f"There is no cache in {root}. To name another, add cache=DIR.")
        if options.action == "ls" and options.json:
            print("[]")
        return 0
    with explain_write_failures(root):
        if options.action == "ls":
            _list(root, list_cache(root, display), options.json)
        else:
            _free(root, display, options)
    return 0


def _list(root: Path, items: list[CacheItem], as_json: bool) -> None:
    items.sort(key=lambda item: -item.bytes)
    if as_json:
        fields = ("kind", "key", "bytes", "last_used", "in_use", "is_unfinished_training", "spec")
        entries = [{"path": str(item.path), **{name: getattr(item, name) for name in fields}} for item in items]
        print(json.dumps(entries))
        return
    print(printable(f"{root} holds {size(total_bytes(items))}.\n"))
    kinds = {item.kind: [other for other in items if other.kind == item.kind] for item in items}
    for kind, members in sorted(kinds.items(), key=lambda each: -total_bytes(each[1])):
        print(f"{size(total_bytes(members)):>10}  {kind} ({len(members):,})")
    print("\nThe largest:" if items else "", *(_line(item) for item in items[:_LARGEST]), sep="\n")


def _line(item: CacheItem) -> str:
    idle = max(time.time() - item.last_used, 0)
    unit = next((unit for unit in "dh" if idle >= _SECONDS[unit]), "m")
    notes = [str(item.spec[key]) for key in ("method.name", "export.formats") if key in item.spec]
    if item.step is not None:
        notes.append(f"unfinished, at step {item.step:,}" if item.is_unfinished_training else f"step {item.step:,}")
    used = "in use" if item.in_use else f"used {idle // _SECONDS[unit]:.0f}{unit} ago"
    return printable(f"{size(item.bytes):>10}  {item.kind:<9} {item.key[:8]}  {used:<13} {', '.join(notes)}".rstrip())


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text)):
        raise ArgumentTypeError(f"{text} is not an age such as 90m, 12h, 30d or 2w")
    return float(match[1]) * _SECONDS[match[2]]


def list_cache(root: Path, reporter: Reporter) -> list[CacheItem]:
    """List the cache's entries, including the folders of compiled accelerator code."""
    if not (root / "store.json").is_file():
        raise InputError(f"{root} is not a cache of ftpipe's: it has no store.json. Name one with cache=DIR.")
    # Opening the store refuses a format that this release does not know.
    Store(root, reporter)
    items = []
    for path in [*root.glob("*/*"), *(root / name for name in _DEVICE_FOLDERS)]:
        # A running command may rename it meanwhile.
        with suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink() and (path.parent == root or _is_keyed(path)):
                items.append(_item(root, path))
    with keys_in_use(root) as keys:
        return [replace(item, in_use=item.is_among(keys)) for item in items]


def removal_order(items: Sequence[CacheItem], *, unfinished: bool) -> list[list[CacheItem]]:
    """Return the deletable cache folders, least recently used first, in groups that must be deleted together."""
    # A folder of token shards is grouped with the cache entries that need it.
    groups = [[*_users_of(item, items), item] for item in items]
    free = [
        group
        for group in groups
        if not any(item.in_use or (item.is_unfinished_training and not unfinished) for item in group)
    ]
    return sorted(free, key=lambda group: (max(item.last_used for item in group), len(group)))


def remove_together(group: Sequence[CacheItem]) -> bool:
    """Delete these cache folders and return True. If any was used since being listed, keep all and return False."""
    root = group[0].root
    with keys_in_use(root) as keys:
        if any(item.is_among(keys) or last_use(root, item.key) > item.last_used for item in group):
            return False
        doomed = {item.path: item.path.with_name(f".{item.path.name}{_DOOMED}") for item in group if item.path.exists()}
        for path, hidden in doomed.items():
            move(path, hidden)
    for path in doomed.values():
        remove(path)
    return True


def remove_leftovers(root: Path) -> None:
    """Clean up half-deleted folders from an interrupted `cache gc`, and last-used markers of deleted entries."""
    for path in [*root.glob(f"*/.*{_DOOMED}"), *root.glob(f".*{_DOOMED}")]:
        if KEY.match(path.name[1:]) or path.parent == root:
            remove(path)
    with keys_in_use(root) as keys:
        present = keys | {path.stem for path in root.glob("*/*") if _is_keyed(path)}
        for mark in (root / USED).glob("*"):
            if KEY.fullmatch(mark.name) and mark.name not in present:
                mark.unlink()


def _users_of(item: CacheItem, items: Sequence[CacheItem]) -> list[CacheItem]:
    return [other for other in items if item.key in other.needs] if item.kind == "shards" else []


def _is_unleased(root: Path, path: Path) -> bool:
    """Return whether use of this cache folder is untracked, so that any running command may be using it."""
    return path.parent in (root, root / "streams")


def _is_keyed(path: Path) -> bool:
    if not KEY.fullmatch(path.name.removesuffix(".partial")):
        return False
    return path.suffix == ".partial" or path.parent.name in _WITHOUT_MANIFEST or (path / MANIFEST).is_file()


def _item(root: Path, path: Path) -> CacheItem:
    manifest = read_json(path / MANIFEST) or {}
    files = []
    for file in path.rglob("*"):
        with suppress(FileNotFoundError):
            if file.is_file():
                files.append(file.lstat())
    steps = [int(match[1]) for each in path.iterdir() if (match := re.fullmatch(r"step-(\d+)", each.name))]
    times = [last_use(root, path.stem), *(stat.st_mtime for stat in files)]
    if _is_unleased(root, path):
        times += [stat.st_atime for stat in files]
    return CacheItem(
        root=root,
        path=path,
        kind=path.name if path.parent == root else path.parent.name,
        key=path.stem,
        bytes=sum(stat.st_size for stat in files),
        last_used=max(times) or path.stat().st_mtime,
        spec=manifest.get("task", {}).get("spec", {}),
        needs=tuple(manifest.get("needs", ())),
        step=max(steps, default=None),
    )


def _free(root: Path, reporter: Reporter, options: Namespace) -> None:
    """Delete cache entries unused for longer than --older-than, then the least recently used down to --max-size."""
    older_than, max_size, dry_run = options.older_than, options.max_size, options.dry_run
    items = list_cache(root, reporter)
    if older_than is None and max_size is None:
        raise InputError("Say how much to free: --older-than 30d, --max-size 20GB, or --max-size 0 for all.")
    left, now = {item.path: item for item in items}, time.time()

    def is_too_large() -> bool:
        return max_size is not None and total_bytes(left.values()) > max_size

    def is_old(item: CacheItem) -> bool:
        return older_than is not None and now - item.last_used >= older_than

    for group in removal_order(items, unfinished=options.unfinished):
        group = [item for item in group if item.path in left]
        if group and (all(map(is_old, group)) or is_too_large()) and (dry_run or remove_together(group)):
            for item in group:
                print(_line(left.pop(item.path)))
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


def total_bytes(items: Iterable[CacheItem]) -> int:
    return sum(item.bytes for item in items)
