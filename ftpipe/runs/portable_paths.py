"""Short relative names for local files, under which they can all be copied into one folder and stay apart."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from glob import has_magic
from itertools import combinations, count
from pathlib import Path

Parts = tuple[str, ...]


@dataclass(frozen=True, order=True)
class LocalPath:
    """A file, a folder or a glob that a setting names."""

    path: Path
    # How many of the last parts its name keeps at least.
    kept: int = 1
    # How many of the last parts lead to the folder whose other files it reads too, as a glob does.
    reach: int = 0
    # The @STEP of a run.
    step: str = ""
    # Whether the path only stands for a file that is no longer here, so that its folders tell nothing of this machine.
    is_made_up: bool = False

    @classmethod
    def of_data(cls, path: Path, *, has_images_beside_it: bool) -> "LocalPath":
        wild = [at for at, part in enumerate(path.parts) if has_magic(part)]
        if wild and not path.exists():
            return cls(path, kept=len(path.parts) - wild[0], reach=len(path.parts) - wild[0])
        return cls(path, reach=int(has_images_beside_it and not path.is_dir()))


@dataclass
class _Name:
    """A path, cut into the folders that its name leaves out and the parts that it keeps."""

    local: LocalPath
    left_out: Parts
    kept: Parts

    @property
    def claim(self) -> Parts:
        """Return the file or folder, beside the recipe, in which nothing from elsewhere may be put."""
        return self.kept[: len(self.kept) - self.local.reach]

    def lengthen(self) -> None:
        self.left_out, self.kept = self.left_out[:-1], (self.left_out[-1], *self.kept)


def portable_names(paths: Iterable[LocalPath]) -> dict[LocalPath, str]:
    """Name each path by `./` and as few of its last parts as keep it apart. The `./` tells it from a Hub id."""
    names = [_Name(each, each.path.parts[: -each.kept], each.path.parts[-each.kept :]) for each in sorted({*paths})]
    while too_short := {each.local for pair in combinations(names, 2) for each in _too_short(*pair)}:
        for name in names:
            if name.local in too_short:
                name.lengthen()
    # No further folder parts names that differ only in case, which are one name on macOS and Windows.
    folders: dict[int, list[_Name]] = {}
    for name in names:
        free = (at for at in count(1) if not any(_differ_in_case(name, other) for other in folders.get(at, [])))
        folders.setdefault(next(free), []).append(name)
    return {
        name.local: "/".join([".", *([str(at)] if len(folders) > 1 else []), *name.kept])
        for at, own in folders.items()
        for name in own
    }


def _too_short(first: _Name, second: _Name) -> list[_Name]:
    """Return those of two names that need a further folder, lest their files be mixed."""
    # Names that leave out the same folders lie beside the recipe as they lie here.
    if first.left_out == second.left_out or not _overlap(_folded(first.claim), _folded(second.claim)):
        return []
    # Only the anchor is left, as of two drives.
    names = [each for each in (first, second) if len(each.left_out) > 1]
    if made_up := [each for each in names if each.local.is_made_up]:
        return made_up
    if _overlap(first.left_out, second.left_out):
        return sorted(names, key=lambda each: len(each.left_out))[-1:]
    return [each for each in names if len(each.claim) == min(len(other.claim) for other in names)]


def _differ_in_case(first: _Name, second: _Name) -> bool:
    is_one_here = first.left_out == second.left_out and _overlap(first.claim, second.claim)
    return not is_one_here and _overlap(_folded(first.claim), _folded(second.claim))


def _overlap(first: Parts, second: Parts) -> bool:
    """Return whether two paths are equal, or one lies within the other."""
    return first[: len(second)] == second[: len(first)]


def _folded(parts: Parts) -> Parts:
    return tuple(unicodedata.normalize("NFC", part).casefold() for part in parts)
