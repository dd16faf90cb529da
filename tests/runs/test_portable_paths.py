"""The names under which a shared recipe's files lie beside it."""

import random
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import pytest

from ftpipe.runs.portable_paths import LocalPath, portable_names

FOLDERS = [Path("/", *parts) for depth in (1, 2, 3) for parts in product(("a", "A", "data"), repeat=depth)]
FILES = [folder / name for folder in FOLDERS for name in ("rows.jsonl", "Rows.jsonl", "1.png")]


def read_by(local, path, files):
    """The files that a setting reads, by their names from its place."""
    if local.reach:
        return {each.name: each for each in files if each.parent == path.parent and is_taken(local, each.name)}
    return {str(each.relative_to(path)): each for each in files if each.is_relative_to(path)}


def is_taken(local, name):
    return fnmatchcase(name, local.path.name) or ("*" not in local.path.name and name == "1.png")


def test_copied_under_their_names_all_paths_read_what_they_read_before():
    for seed in range(150):
        rng = random.Random(seed)
        kinds = [
            LocalPath(rng.choice(FILES)),
            LocalPath(rng.choice(FOLDERS[3:])),
            LocalPath.of_data(rng.choice(FOLDERS) / "*.jsonl", has_images_beside_it=False),
            LocalPath.of_data(rng.choice(FOLDERS) / "rows.jsonl", has_images_beside_it=True),
            LocalPath(rng.choice(FILES)),
            LocalPath(rng.choice(FOLDERS[3:])),
        ]
        names = portable_names(rng.sample(kinds, rng.randint(2, 6)))
        sent = {}
        for local, name in names.items():
            start = Path(name).parent if local.reach else Path(name)
            for own, file in read_by(local, local.path, FILES).items():
                assert sent.setdefault(start / own, file) == file, seed
        for local, name in names.items():
            found = {own: sent[file] for own, file in read_by(local, Path(name), sent).items()}
            assert found == read_by(local, local.path, FILES), seed
        plain = [(local.path, name.lower()) for local, name in names.items() if not local.reach]
        assert len({name for _, name in plain}) >= len({path for path, _ in plain}), seed


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("/home/me/rows.csv /models/base", "./rows.csv ./base"),
        ("/home/me/a/rows.csv /home/me/b/rows.csv", "./a/rows.csv ./b/rows.csv"),
        ("/home/me/rows.csv /home/me/old/rows.csv", "./rows.csv ./old/rows.csv"),
        ("/home/me/data/*.csv /home/me/models/base", "./data/*.csv ./base"),
        ("/home/me/a/Rows.csv /home/me/b/rows.csv", "./a/Rows.csv ./b/rows.csv"),
        ("/home/me/Rows.csv /home/me/rows.csv", "./1/Rows.csv ./2/rows.csv"),
    ],
)
def test_a_name_tells_no_more_folders_than_it_must(paths, names):
    local = [LocalPath.of_data(Path(each), has_images_beside_it=False) for each in paths.split()]
    assert [portable_names(local)[each] for each in local] == names.split()
