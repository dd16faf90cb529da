"""Converting the Python API's arguments: settings into overrides, and rows into JSON lines."""

import filecmp
import hashlib
import json
import operator
import re
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_origin

from ftpipe.config.compose import compose_setting
from ftpipe.config.hydra_app import HydraApp, add_config_flags
from ftpipe.config.overrides import key_of, literal
from ftpipe.config.schema import MAPPINGS, SECTIONS, SETTINGS, alternatives
from ftpipe.data.images import as_file
from ftpipe.data.rows.records import NO_OTHER_MEDIA, stringify
from ftpipe.pipeline.atomic_files import move, user_path
from ftpipe.pipeline.cache_store import default_cache
from ftpipe.pipeline.errors import InputError, explain_write_failures

Settings = Sequence[str] | Mapping[str, Any]


def as_overrides(settings: Settings, *, sweeps: bool = False) -> list[str]:
    """Convert settings to `key=value` overrides. If `sweeps` is true, a list value becomes a sweep over its items."""
    if isinstance(settings, Mapping):
        return [_line(key, value, sweeps) for key, value in _flat(settings)]
    if not isinstance(lines := as_builtin(settings), list) or not all(isinstance(each, str) for each in lines):
        raise InputError(
            'ftpipe takes a list of overrides, such as ["+recipe=quickstart", "train.lr=1e-4"], '
            'or a mapping, such as {"recipe": "quickstart", "train.lr": 1e-4}.'
        )
    return lines


def as_builtin(value: Any) -> Any:
    """Turn NumPy's scalars into Python's, and arrays, Series, tuples, sets and generators into lists, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value.as_py() if hasattr(value, "as_py") else value
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return value
    # A set's own order differs from one process to the next.
    return list(map(as_builtin, sorted(value, key=str) if isinstance(value, set | frozenset) else value))


def as_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}.") from None


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and (key in (*SECTIONS, *MAPPINGS) or key.startswith("hydra")):
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


def _line(key: str, value: Any, sweeps: bool) -> str:
    value = as_builtin(value)
    if callable(value) or (isinstance(value, list) and any(map(callable, value))):
        raise InputError(
            f"{key} cannot be a function, since a run's settings are stored. Put it into a file and write "
            '"FILE.py:NAME", or score afterwards with ftpipe.load(run).evaluate(rows, score=function).'
        )
    takes_a_list = key in SETTINGS and any(get_origin(each) is list for each in alternatives(SETTINGS[key].type))
    is_swept = sweeps and isinstance(value, list) and (not takes_a_list or all(isinstance(x, list) for x in value))
    if value == [] and is_swept:
        raise InputError(f"{key} is an empty list. Name at least one value to try.")
    return f"{'+recipe' if key == 'recipe' else key}={','.join(map(_written, value if is_swept else [value]))}"


def _written(value: Any) -> str:
    """Format a value for a Hydra override, leaving simple names unquoted because Hydra rejects a quoted preset."""
    is_name = isinstance(value, str) and re.fullmatch(r"[a-z][a-z0-9_]*", value)
    return value if is_name and value not in ("null", "true", "false", "inf", "nan") else literal(value)


def json_lines(rows: Any, what: str) -> Iterator[str]:
    """Yield one JSON line per row of a list, Dataset or DataFrame. The text is the same for all three types."""
    if hasattr(rows, "with_format") and hasattr(rows, "features"):
        rows = _of_dataset(rows)
    elif hasattr(rows, "to_dicts"):
        # Polars.
        rows = rows.iter_rows(named=True)
    elif hasattr(rows, "itertuples"):
        if rows.columns.has_duplicates:
            raise InputError(f"Two columns of {what} have the same name. Rename one.")
        rows = rows.astype(object).where(rows.notna(), None).rename(columns=str).to_dict("records")
    elif isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"{what} must be a list of dicts, a Dataset or a DataFrame, not {type(rows).__name__}. "
            "Name a file with data.path, and of a DatasetDict pass one split."
        )
    for number, row in enumerate(rows, 1):
        # A conversation may be a tuple or an array of messages.
        if isinstance(turns := as_builtin(row), list) and all(isinstance(each, Mapping) for each in turns):
            row = turns
        if not isinstance(row, Mapping | list):
            raise InputError(f"Row {number:,} of {what} is {type(row).__name__}, and must be a dict of its columns.")
        try:
            yield json.dumps(row, default=_plain) + "\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"Row {number:,} of {what} cannot be stored: {error}. Remove that column.") from None


def _of_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield a Hugging Face Dataset's rows, with class ids turned into names and Arrow's filler nulls removed."""
    # The rows must be the same as those read from the dataset's saved files.
    from ftpipe.data.sources.arrow import records

    metadata = dataset.features.arrow_schema.metadata if dataset.features else None
    for batch in dataset.with_format("arrow").iter(1024):
        yield from records(batch.replace_schema_metadata(metadata))


def _plain(value: Any) -> Any:
    """Convert a value that JSON cannot hold, such as an array, an image or a date."""
    if hasattr(value, "tolist") or isinstance(value, Mapping):
        return dict(value) if isinstance(value, Mapping) else value.tolist()
    if isinstance(value, bytes):
        return stringify(value)
    if type(value).__module__.startswith("PIL."):
        return stringify(as_file(value))
    # pandas' marks for a blank cell.
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__module__.partition(".")[0] in ("datetime", "decimal", "pandas", "uuid", "pathlib"):
        return str(value)
    raise TypeError(f"it holds {type(value).__name__}, and {NO_OTHER_MEDIA}")


def without_flags(lines: list[str]) -> tuple[list[str], Namespace]:
    """Split --config-dir and --config-name off a list of overrides."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_config_flags(parser)
    try:
        flags, rest = parser.parse_known_args(lines)
    except ArgumentError as error:
        raise InputError(f"{error}.") from None
    return rest, flags


def with_rows(app: HydraApp, overrides: Sequence[str], data: Any, eval_data: Any) -> list[str]:
    """Save in-memory `data` and `eval_data` to files, and return the overrides with those files' paths added."""
    lines = list(overrides)
    for name, key, rows in (("data", "data.path", data), ("eval_data", "data.eval_path", eval_data)):
        if rows is None:
            continue
        if key in map(key_of, overrides):
            raise InputError(f"{name}= and {key} both name the rows. Keep one of them.")
        cache = user_path(compose_setting(app, overrides, "cache") or default_cache())
        lines.append(f"{key}={literal(store_rows(rows, name, cache))}")
    return lines


def store_rows(rows: Any, what: str, cache: Path) -> Path:
    """Write in-memory rows to a JSONL file in the cache, named by its content's hash, and return the path."""
    # Outside the entries that `cache gc` frees, since a run needs these rows to be evaluated or continued.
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
