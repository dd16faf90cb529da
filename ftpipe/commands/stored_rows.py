"""Rows from Python as a file in the cache, named by its content, which the stages read as any other."""

import filecmp
import hashlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ftpipe.commands.reopen import key_of
from ftpipe.config.compose import settled
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.overrides import literal
from ftpipe.config.python_inputs import json_lines
from ftpipe.pipeline.errors import InputError, explain_write_failures
from ftpipe.pipeline.files import move, user_path
from ftpipe.pipeline.store import default_cache

_KEYS = {"data": "data.path", "eval_data": "data.eval_path"}


def with_rows(app: HydraApp, overrides: Sequence[str], **given: Any) -> list[str]:
    """Return the overrides, and those that name the rows which are `given` as data and eval_data."""
    given, lines = {name: rows for name, rows in given.items() if rows is not None}, list(overrides)
    for name, rows in given.items():
        if _KEYS[name] in map(key_of, overrides):
            raise InputError(f"{name}= and {_KEYS[name]} both name the rows. Keep one of them.")
        cache = user_path(settled(app, overrides, "cache") or default_cache())
        lines.append(f"{_KEYS[name]}={literal(stored(rows, name, cache))}")
    return lines


def stored(rows: Any, what: str, cache: Path) -> Path:
    # Beside the entries, which `cache gc` frees. A run needs these to be evaluated or continued.
    folder, digest = cache / "rows", hashlib.sha256()
    with explain_write_failures(cache):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".") as scratch:
            with (written := Path(scratch, "rows")).open("wb") as file:
                for line in map(str.encode, json_lines(rows, what)):
                    digest.update(line)
                    file.write(line)
            if not written.stat().st_size:
                raise InputError(f"{what} holds no rows.")
            target = folder / f"rows-{digest.hexdigest()[:16]}.jsonl"
            # One that is there may be in use by another run.
            if not target.exists() or not filecmp.cmp(written, target, shallow=False):
                move(written, target)
    return target
