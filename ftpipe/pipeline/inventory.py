"""What a cache holds, and removing some of it while commands go on using the rest."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftpipe.pipeline.files import move, read_json, remove
from ftpipe.pipeline.leases import USED, keys_in_use, last_use
from ftpipe.pipeline.store import KEY, MANIFEST

# Stages fill these themselves, without a manifest.
_SHARDS, _STREAMS, _GRAPHS = "shards", "streams", "hpu-graphs"
_DOOMED = ".removing"


@dataclass(frozen=True)
class Item:
    root: Path
    path: Path
    kind: str
    key: str
    bytes: int
    last_used: float
    spec: dict[str, Any]
    # The keys of other items that were used to build it.
    needs: tuple[str, ...]
    # The newest checkpoint's, in a training entry.
    step: int | None
    in_use: bool = False

    @property
    def is_unfinished_training(self) -> bool:
        return self.kind == "train" and self.path.suffix == ".partial" and self.step is not None

    def is_among(self, keys: set[str]) -> bool:
        # These are read without the store's knowledge, so any running command may be using them.
        return bool(keys) if self.kind in (_STREAMS, _GRAPHS) else self.key in keys


def items_in(root: Path) -> list[Item]:
    """Only what ftpipe made and can make again: never the user's files, nor the remembered commits."""
    items = []
    for path in [*root.glob("*/*"), root / _GRAPHS]:
        # A running command may rename it meanwhile.
        with suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink() and (path == root / _GRAPHS or _is_keyed(path)):
                items.append(_item(root, path))
    with keys_in_use(root) as keys:
        return [replace(item, in_use=item.is_among(keys)) for item in items]


def removal_order(items: Sequence[Item], *, unfinished: bool) -> list[list[Item]]:
    """Least recently used first. Shards go together with the entries that refer to them, which would be damaged."""
    groups = [[*_users_of(item, items), item] for item in items]
    free = [
        group
        for group in groups
        if not any(item.in_use or (item.is_unfinished_training and not unfinished) for item in group)
    ]
    return sorted(free, key=lambda group: (max(item.last_used for item in group), len(group)))


def remove_together(group: Sequence[Item]) -> bool:
    """False if a command has used any of them since they were listed."""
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
    """What a killed clean-up left, and the marks of keys that are gone."""
    for path in [*root.glob(f"*/.*{_DOOMED}"), root / f".{_GRAPHS}{_DOOMED}"]:
        if KEY.match(path.name[1:]) or path.parent == root:
            remove(path)
    with keys_in_use(root) as keys:
        present = keys | {path.stem for path in root.glob("*/*") if _is_keyed(path)}
        for mark in (root / USED).glob("*"):
            if KEY.fullmatch(mark.name) and mark.name not in present:
                mark.unlink()


def _users_of(item: Item, items: Sequence[Item]) -> Iterator[Item]:
    if item.kind == _SHARDS:
        yield from (other for other in items if other.root == item.root and item.key in other.needs)


def _is_keyed(path: Path) -> bool:
    if not KEY.fullmatch(path.name.removesuffix(".partial")):
        return False
    return path.suffix == ".partial" or path.parent.name in (_SHARDS, _STREAMS) or (path / MANIFEST).is_file()


def _item(root: Path, path: Path) -> Item:
    manifest = read_json(path / MANIFEST) or {}
    files = []
    for file in path.rglob("*"):
        with suppress(FileNotFoundError):
            if file.is_file():
                files.append(file.lstat())
    steps = [int(match[1]) for each in path.iterdir() if (match := re.fullmatch(r"step-(\d+)", each.name))]
    kind = _GRAPHS if path.parent == root else path.parent.name
    times = [last_use(root, path.stem), *(stat.st_mtime for stat in files)]
    if kind in (_STREAMS, _GRAPHS):
        times += [stat.st_atime for stat in files]
    return Item(
        root,
        path,
        kind,
        path.stem,
        sum(stat.st_size for stat in files),
        max(times) or path.stat().st_mtime,
        manifest.get("task", {}).get("spec", {}),
        tuple(manifest.get("needs", ())),
        max(steps, default=None),
    )
