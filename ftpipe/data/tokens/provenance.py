"""Which code made a folder of shards. Keys hold no versions, so after an upgrade the tokens are compared instead.

Equal tokens keep their key, and so all that was trained on them. Others give way to a folder under a new key.
"""

from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from ftpipe.data.sources.source import Feed
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.data.tokens.shards import Shard, is_intact
from ftpipe.pipeline.digests import Digests, digest_of
from ftpipe.pipeline.files import read_json, write_json
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.versions import version_of

# Raised when a correction changes the tokens or labels of some rows.
_RULES = 2
_FILE = "made_by.json"


@cache
def _makers() -> dict[str, Any]:
    return {"ftpipe's rules": _RULES, **{name: version_of(name) for name in ("transformers", "tokenizers", "jinja2")}}


def note_makers(folder: Path) -> None:
    if not (folder / _FILE).exists():
        write_json(folder / _FILE, _makers())


def successor(root: Path, key: str) -> str:
    """Return the key itself, or the one that has replaced it."""
    while later := (read_json(root / key / _FILE) or {}).get("replaced_by"):
        key = later
    return key


def retire_for_images(folder: Path) -> None:
    write_json(folder / _FILE, {"replaced_by": digest_of([folder.name, "images"])[:32], "images": "changed"})


def is_retired_for_images(folder: Path) -> bool:
    return "images" in (read_json(folder / _FILE) or {})


def is_unchecked(folder: Path) -> bool:
    return read_json(folder / _FILE) != _makers() and any(folder.glob("*.safetensors"))


def recheck(folder: Path, encoder: Encoder, feed: Feed, digests: Digests, reporter: Reporter) -> str | None:
    """Tokenize the shards' rows again. If they differ, retire the folder and return what has changed."""
    earlier = read_json(folder / _FILE) or {"ftpipe's rules": 1}
    changed = [name for name in _makers().keys() & earlier.keys() if earlier[name] != _makers()[name]]
    paths = [path for path in sorted(folder.glob("*.safetensors")) if is_intact(path, digests)]
    # A library treats all rows alike, and a correction may concern a single one.
    paths = paths if "ftpipe's rules" in changed else paths[:1]
    with reporter.progress("checking the cached tokens after an upgrade"):
        is_same = all(_is_reproduced(path, encoder, feed) for path in paths)
    write_json(folder / _FILE, _makers() if is_same else {"replaced_by": digest_of([folder.name, _makers()])[:32]})
    return None if is_same else f"an earlier version of {' and '.join(sorted(changed)) or 'ftpipe'}"


def _is_reproduced(path: Path, encoder: Encoder, feed: Feed) -> bool:
    from ftpipe.data.tokens.shard_writer import encode_range

    def tokens(shard: Shard) -> list[list[bytes]]:
        return [[array.tobytes() for each in shard.row(at) for array in each] for at in range(len(shard))]

    start, stop = map(int, path.name.split("-")[:2])
    with closing(encode_range(encoder, feed, start, stop, workers=1)) as shards:
        return [row for shard in shards for row in tokens(shard)] == tokens(Shard.open(path))
