"""Takes local paths and the user's own text out of what cards, pages and trackers show."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from glob import has_magic
from pathlib import Path, PurePath
from typing import Any

from ftpipe.data.rows.records import strings_in
from ftpipe.data.tokenizer import BUNDLED_TEMPLATES, is_template_file
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.setting_declarations import by_key, nested, settings_of
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config
from ftpipe.runs.shared_recipe import PATH_KEYS
from ftpipe.scorers.builtin import Regex

WITHHELD = "(withheld)"
# Text settings that name something of the model, of a dataset or of ftpipe. Any other text is the user's own.
_NAMES = re.compile(
    r"model\.(revision|special_tokens|added_tokens|token_roles)|method\.(targets|modules_to_save)|expect\.\w+"
    r"|data\.(split|subset|revision|encoding|eval_split|turn_end_tokens|template_date)|objective\.teacher_revision"
)
_FUNCTIONS = ("eval.score", "objective.rewards")
_FOLDERS = ("output", "cache", "data_cache", "export.converter")
# The values of a template's reasoning_effort.
_LEVELS = ("none", "minimal", "low", "medium", "high")
_PUBLIC_FIELDS = ("status", "device", "precision", "stages", "training", "data", "versions", "chosen", "before_step")
_PUBLIC_SCORING: tuple[str, ...] = (
    "id",
    "step",
    "rows",
    "base",
    "tuned",
    "metric",
    "is_share",
    "scored_rows",
    "sampled_from",
)
_PUBLIC_SCORING += ("intervals", "cut_off", "calibration")
# The fields of run.json that can name files. Rows are in others, and are shown as they are.
_FIELDS_WITH_PATHS = ("error", "reason", "place", "places", "data", "name")
_ANY_FOLDER = re.compile(r"(?<![\w.:/\\~…<*-])(/|[A-Za-z]:\\)([\w.@+-]+[/\\])+")


def own_texts(value: Any) -> list[str]:
    """Return the pieces of text in a setting's value that may be the user's own."""
    return [text for text in strings_in(value) if text.strip() and text not in (*_LEVELS, "???")]


def texts_of_variables(variables: Mapping[str, Any]) -> list[str]:
    """Return the user's text in data.template_args. The template names its variables, but not the keys within them."""
    return own_texts([[*_keys(each), each] for each in variables.values()])


def public_metric(metric: str) -> str:
    """Return a scorer's name without the user's pattern."""
    return "a pattern" if metric.startswith(Regex.title) else metric


def with_numbered_folders(recipes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace the folders that tell files of one name apart by numbers, in recipes by dotted key."""
    numbers: dict[tuple[str, ...], int] = {}

    def numbered(name: str) -> str:
        parts = name.split("/")
        # A glob's own folders are part of it.
        first_kept = next((at for at, part in enumerate(parts) if has_magic(part)), len(parts) - 1)
        if parts[0] != "." or first_kept < 2:
            return name
        number = numbers.setdefault(tuple(parts[:first_kept]), len(numbers) + 1)
        return "/".join([".", str(number), *parts[first_kept:]])

    return [each | {key: _with_paths(each[key], numbered) for key in PATH_KEYS if key in each} for each in recipes]


def public_settings(settings: Mapping[str, Any], withheld: str = WITHHELD) -> dict[str, Any]:
    """Return settings by dotted key, with `withheld` for the user's text, and no folder outside the project."""
    flat = by_key(nested(dict(settings)), Config)
    return {key: withheld if _is_private(key, value) else _with_names(key, value) for key, value in flat.items()}


def public_config(run: Run) -> dict[str, Any]:
    """Return a run's settings by dotted key, without the user's text, and with only the names of local files."""
    started_in = Path(run.record.get("started_in", ""))

    def short(name: str) -> str:
        # Unlike Path.exists, this takes a text of any length.
        is_on_hub = is_hub_id(name) and not os.path.exists(started_in / name)  # noqa: PTH110
        return name if is_on_hub or name in BUNDLED_TEMPLATES or "{%" in name else f"./{PurePath(name).name}"

    settings = {key: value for key, value in by_key(run.shown_settings, Config).items() if key not in _FOLDERS}
    return public_settings(settings | {key: _with_paths(settings[key], short) for key in settings.keys() & PATH_KEYS})


def public_lineage(run: Run) -> list[dict[str, Any]]:
    lineage = run.record.get("lineage") or []
    recipes = with_numbered_folders([public_settings(each.get("recipe", {})) for each in lineage])
    return [{**each, "recipe": nested(recipe)} for each, recipe in zip(lineage, recipes, strict=True)]


def public_record(run: Run) -> dict[str, Any]:
    """Return the parts of run.json that hold no row, answer, label, prompt or folder."""
    record: dict[str, Any] = dict(run.record)
    exports = record.get("exports", {}).items()
    return _only(record, _PUBLIC_FIELDS) | {
        "verdict": _only(record.get("verdict", {}), ("outcome", "text")),
        "model": _only(record.get("model", {}), ("revision",)),
        "scoring": _public_scoring(record.get("scoring", {})),
        "evaluations": [
            _public_scoring(each) | {"data": file_names(each["data"])} for each in record.get("evaluations", [])
        ],
        # A check's reason may quote a prompt.
        "exports": {name: {**each, "check": {**each["check"], "reason": None}} for name, each in exports},
        "lineage": public_lineage(run),
    }


def file_names(data: str) -> str:
    """Take the folders out of an evaluation's description of its rows, such as "a sample of /a/b.csv, c/d.csv"."""
    opening, files = _files_in(data)
    return opening + ", ".join(PurePath(name).name for name in files)


class PathShortener:
    """Writes the paths in a run's record relative to its project's folder, and any others as `…/NAME`."""

    def __init__(self, run: Run) -> None:
        record, settings = run.record, by_key(run.shown_settings, Config)
        self._project = record.get("started_in", "")
        paths = [self._project, str(run.path.absolute()), *_command_paths(record.get("command", ""))]
        paths += strings_in([settings.get(key) for key in (*PATH_KEYS, *_FUNCTIONS, *_FOLDERS)])
        paths += [name for each in record.get("evaluations", []) for name in _files_in(each.get("data", ""))[1]]
        # Folders are looked for as they are spelled, since their names may hold spaces.
        folders = {str(each) for path in filter(_is_outside, paths) for each in PurePath(path).parents if each.parts}
        known = "|".join(re.escape(each) for each in sorted(folders - {os.sep}, key=len, reverse=True)) or "(?!)"
        project = re.escape(self._project) if self._project.strip(os.sep) else "(?!)"
        self._folder = re.compile(
            rf"(?<![\w./\\~-])(?:(?P<project>{project})(?:[/\\]|(?P<alone>(?![\w-]|\.\w| [^\s=]*/)))"
            rf"|(?:{known})[/\\](?:[\w.@+-]+[/\\])*)"
        )

    def text(self, text: str) -> str:
        return self._folder.sub(lambda found: "…/" if not found["project"] else "." * (found["alone"] == ""), text)

    def settings(self, tree: dict[str, Any]) -> dict[str, Any]:
        return dict(_mapped(tree, lambda field, text: text if field == "system" else self.text(text)))

    def record(self, record: Mapping[str, Any]) -> dict[str, Any]:
        def short(field: str, text: str) -> str:
            if field in _FIELDS_WITH_PATHS:
                return _ANY_FOLDER.sub("…/", self.text(text))
            return self.text(text) if field in ("command", "path", "eval_path") else text

        return dict(_mapped(dict(record), short))


def _public_scoring(scoring: Mapping[str, Any]) -> dict[str, Any]:
    metric = {"metric": public_metric(scoring["metric"])} if scoring.get("metric") else {}
    return _only(scoring, _PUBLIC_SCORING) | metric


def _only(fields: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def _is_private(key: str, value: Any) -> bool:
    if key == "model.chat_template":
        return bool(value) and not is_template_file(value) and value not in BUNDLED_TEMPLATES
    if key == "data.template_args" and isinstance(value, dict):
        return bool(texts_of_variables(value))
    if key == "data.columns":
        return any("{" in text for text in strings_in(value))
    if key in PATH_KEYS:
        sources = [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
        return any(_is_private("data.columns", each.get("columns")) for each in sources)
    takes_text = re.search(r"\b(str|Any)\b", str(settings_of(Config)[key].type))
    return bool(takes_text and key not in _FUNCTIONS and not _NAMES.fullmatch(key) and own_texts(value))


def _with_names(key: str, value: Any) -> Any:
    if key in _FUNCTIONS:
        return _with_paths(value, lambda name: PurePath(name).name)
    if key in PATH_KEYS:
        return _with_paths(value, lambda name: f"./{PurePath(name).name}" if _is_outside(name) else name)
    return value


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    return _mapped(value, lambda field, text: change(text) if field in ("", "path") else text)


def _is_outside(path: str) -> bool:
    return bool(PurePath(path).anchor) or path.startswith(("~", ".."))


def _command_paths(command: str) -> list[str]:
    """Return the values in a command that name a recipe, a folder of presets or a run, which no setting records."""
    try:
        words = shlex.split(command)
    except ValueError:
        return []
    return [word.rpartition("=")[2].strip("'\"") for word in words if not word.lstrip("+").startswith("data.")]


def _files_in(data: str) -> tuple[str, list[str]]:
    opening = next((each for each in ("the start of ", "a sample of ") if data.startswith(each)), "")
    files: list[str] = []
    for piece in data.removeprefix(opening).split(", "):
        # The comma may be part of a folder's name.
        if files and _is_outside(files[-1]) and not PurePath(files[-1]).suffix and not _is_outside(piece):
            files[-1] += f", {piece}"
        else:
            files.append(piece)
    return opening, files


def _keys(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _keys(each)


def _mapped(value: Any, change: Callable[[str, str], str], field: str = "") -> Any:
    """Apply `change` to each text in nested data, with the name of the field that holds it."""
    if isinstance(value, dict):
        return {name: _mapped(each, change, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_mapped(each, change, field) for each in value]
    return change(field, value) if isinstance(value, str) else value
