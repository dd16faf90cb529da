"""Helpers that all importers share for translating dataset settings."""

from collections.abc import Mapping
from string import Formatter
from typing import Any

from ftpipe.data.rows.column_roles import columns_named_in
from ftpipe.data.rows.message_formats import CONTENT_KEYS, ROLE_KEYS, ROLES
from ftpipe.data.rows.records import normalise_name
from ftpipe.importers.key_report import MISSING, Keys, brief
from ftpipe.models.hub import is_hub_id

# One item of data.path.
DatasetSource = dict[str, Any]
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
DETECTED = "It is detected in the rows."
FIRST_ROWS = "It draws rows at random, and repeats some. To take the first ones, give the split a range: train[:1000]."
ELSEWHERE = "Import from the folder that you train in, or fill in data.path yourself."
WHOLE_DATASETS = "data.path takes a whole Hub dataset, or local files. List the files there."


def set_path(keys: Keys, names: str, sources: list[DatasetSource], ours: str = "data.path") -> None:
    """Set data.path (or the setting `ours`) to the translated datasets, or report that the user must fill it in."""
    items = [each["path"] if len(each) == 1 else each for each in sources]
    if not items or any(each["path"] == MISSING for each in sources):
        cause = "a dataset could not be translated" if items else "the config names no data"
        keys.cannot(names, f"Fill in {ours}: {cause}.", {ours: MISSING})
    else:
        keys.translate(names, {ours: items[0] if len(items) == 1 and isinstance(items[0], str) else items})


def taken(keys: Keys, names: str) -> None:
    """Record in the import report that the config keys in `names` were folded into data.path."""
    if keys.has_any(names):
        keys.translate(names, {}, "Part of the data's path, below.")


def take(keys: Keys, names: dict[str, str]) -> dict[str, str]:
    """Rename a dataset's options using the mapping `names`, record them as translated, and return them."""
    taken(keys, " ".join(names))
    return {ours: str(keys.tree[key]) for key, ours in names.items() if key in keys}


def path_of(item: Keys) -> str:
    """Return a dataset's path, from `path` and `data_files` as `datasets.load_dataset` takes them."""
    path, files = item.get("path", str), item.names("data_files")
    if not path:
        item.cannot("path", "A dataset needs a path.")
        return MISSING
    if not files:
        return item.path(path)
    is_remote = path not in _BUILDERS and is_hub_id(path) and not item.has_file(path)
    if is_remote or files[1:]:
        item.cannot("data_files", WHOLE_DATASETS)
        return MISSING
    taken(item, "data_files")
    return item.path(files[0] if path in _BUILDERS or item.has_file(files[0]) else f"{path}/{files[0]}")


def plain_source(item: Keys, names: dict[str, str]) -> DatasetSource:
    """Convert a dataset in the imported config to a data.path entry, renaming its options by `names`."""
    path = path_of(item)
    taken(item, "path")
    return {"path": path, **take(item, names)}


def optional(part: str, otherwise: str = "") -> str:
    """Return a part of a column template that is left out, or replaced, in a row where its columns are empty."""
    return f"[?{part}?:{otherwise}?]" if otherwise else f"[?{part}?]"


def filled_in(keys: Keys, key: str, default: str, columns: Mapping[str, str]) -> str:
    """Translate a Python format string over the fields in `columns` to a column template."""
    pattern = keys.get(key, str) or default
    taken(keys, key)
    try:
        used = {normalise_name(columns[field]) for _, field, _, _ in Formatter().parse(pattern) if field is not None}
        template = pattern.format(**{field: f"{{{name}}}" for field, name in columns.items()})
        if set(columns_named_in(template)) == used and not any(sign in template for sign in ("[?", "?:", "?]")):
            return template
    except (KeyError, ValueError):
        pass
    keys.cannot(key, f"{brief(pattern)} cannot be written as a template over columns. Apply it to the rows beforehand.")
    return default


def read_rows_as_they_are(keys: Keys) -> None:
    """Switch off what ftpipe would change in the rows, or refuse them for, and no other trainer does."""
    settings = {"merge_labels": False, "check_fields": False, "test_rows": "train", "control_tokens": "tokens"}
    keys.translate("", {f"data.{name}": value for name, value in settings.items()}, "Rows are trained as they are.")


def hold_out(keys: Keys, key: str = "") -> None:
    """Translate the number of held-out rows (0 by default), unless the config names separate evaluation data."""
    key = key or keys.name("data.eval_rows")
    settings, size = keys.settings, keys.number(key)
    if "data.eval_path" in settings or "data.eval_split" in settings:
        keys.needless(key, "The evaluation data is named.")
    elif settings.get("data.streaming") and 0 < size < 1:
        keys.cannot(key, "A stream has no length to take a share of. Give a number of rows.")
    else:
        keys.translate(key, {"data.eval_rows": size})


def message_fields(keys: Keys, role_key: str, content_key: str) -> None:
    """Check that ftpipe auto-detects the role and content field names that the imported config specifies."""
    for key, field, known in ((role_key, "role", ROLE_KEYS), (content_key, "content", CONTENT_KEYS)):
        if key in keys and keys.tree[key] not in known:
            reason = f"ftpipe does not find a message's {field} under that name. Rename it to {field} in the data."
            keys.cannot(key, reason)
        keys.needless(key, DETECTED)


def role_names(keys: Keys, key: str, role: str) -> None:
    """Check that ftpipe recognizes the imported config's role aliases, such as `human` for the user."""
    if any(ROLES.get(name.lower()) != role for name in keys.names(key)):
        keys.cannot(key, "ftpipe does not know that role by this name. Rename it in the data, as docs/data.md lists.")
    keys.needless(key, DETECTED)
