"""Turns a run into a portable YAML config (a recipe) with which someone else can reproduce it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ftpipe.data.tokenizer import is_template_file
from ftpipe.exporters.format import with_implied
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import RUNTIME, by_key, settings_of, values_in_effect
from ftpipe.runs.portable_paths import LocalPath, portable_names
from ftpipe.runs.record import RunRecord
from ftpipe.runs.run import CONFIG, Run
from ftpipe.runs.settings import Config
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.rewards import names_functions

# Settings by dotted key.
Recipe = dict[str, Any]

_DATA = ("data.path", "data.eval_path", "data.images_dir")
PATH_KEYS = (*_DATA, "model.name", "model.chat_template", "train.continue_from", "objective.teacher")
# What a run and the run that it continues are known to have in common.
_CONTINUED_WITH = ("data.path", "data.images_dir", "model.name", "objective.teacher")


def recipe_of(config: Config, record: RunRecord) -> Recipe:
    """Return every setting needed to reproduce the run, by dotted key, with local paths as `./name`."""
    # Settings at their defaults are included. A `${` in text is not yet escaped.
    return with_portable_paths([_shareable(values_in_effect(config), record, str)])[0][0]


def recipe_of_run(run: Run) -> Recipe:
    """Return every setting needed to reproduce a stored run, by dotted key, with local paths as `./name`."""
    return with_portable_paths([_local_recipe(run)])[0][0]


def portable_recipes(run: Run) -> list[Recipe]:
    """Return the recipes of a run's lineage, oldest first, and its own. No two of their files have one name."""
    return with_portable_paths(local_recipes(run))[0]


def with_portable_paths(recipes: Sequence[Recipe]) -> tuple[list[Recipe], dict[str, Path]]:
    """Give each `LocalPath` in the recipes its name beside them. Also return the files to send, by those names."""
    paths = [each for recipe in recipes for each in _local_paths(recipe)]
    names = portable_names(paths)

    def named(path: Any) -> Any:
        return names[path] + path.step if isinstance(path, LocalPath) else path

    return [_with_paths(recipe, named) for recipe in recipes], {names[each]: each.path for each in paths}


def local_recipes(run: Run) -> list[Recipe]:
    """Return the recipes of a run's lineage, oldest first, and its own, with each local path as a `LocalPath`."""
    recipes, later = [_local_recipe(run)], run
    contents = dict.fromkeys(_local_paths(recipes[0], "data.path"), run.record.get("data_fingerprint"))
    for entry in reversed(run.record.get("lineage") or []):
        # The lineage has only the files' short names, which do not tell whether a later run read the same files.
        recipe = apart = _in_a_folder_of_its_own(entry)
        known = {key: recipes[0].get(key) for key in _CONTINUED_WITH if entry["relation"] == "continued"}
        began = 0.0
        with suppress(InputError):
            later = _earlier_run(later, entry)
            known, began = _local_recipe(later), (later.path / CONFIG).stat().st_mtime
        recipe = recipe | {key: known[key] for key in PATH_KEYS if recipe.get(key) and known.get(key)}
        content, data = entry.get("data_fingerprint"), list(_local_paths(recipe, "data.path"))
        differing = [each.path for each in data if content and contents.setdefault(each, content) != content]
        # A fingerprint also differs where one file is read with other columns, or for another objective.
        if not all(path.is_file() and path.stat().st_ctime < began for path in differing):
            recipe |= {key: apart[key] for key in _DATA if key in apart}
        recipes.insert(0, recipe)
    return recipes


def _earlier_run(later: Run, entry: dict[str, Any]) -> Run:
    named = later.relocated(later.value("train.continue_from") or later.record["model"]["name"])
    for name in (named, str(later.path.resolve().parent / entry["run"])):
        if Run.exists(name) and (run := Run.open(name)).record["train_key"] == entry["train_key"]:
            return run
    raise InputError(f"The run {entry['run']} is gone.")


def _in_a_folder_of_its_own(entry: dict[str, Any]) -> Recipe:
    """Return an earlier run's recipe, with its files in a folder that is named after the run."""

    def placed(name: str) -> Any:
        if not name.startswith("./"):
            return name
        path, step = _without_step(Path("/", entry["train_key"][:8], entry["run"], name))
        return LocalPath(path, kept=len(path.parts) - 2, step=step, is_made_up=True)

    return _with_paths(by_key(entry["recipe"], Config), placed)


def _local_recipe(run: Run) -> Recipe:
    return _shareable(run.values, run.record, run.relocated)


def _local_paths(recipe: Recipe, *keys: str) -> Iterator[LocalPath]:
    items = (item["path"] for key in keys or PATH_KEYS for item in _items(recipe.get(key)))
    return (each for each in items if isinstance(each, LocalPath))


def _with_paths(recipe: Recipe, change: Callable[[Any], Any]) -> Recipe:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return {**value, "path": change(value["path"])} if isinstance(value, dict) else change(value)

    return recipe | {key: changed(recipe[key]) for key in PATH_KEYS if recipe.get(key)}


def _shareable(values: Recipe, record: RunRecord, relocated: Callable[[str], str]) -> Recipe:
    values = {**values, **_places(values, record, relocated)}
    # Paging moves the optimizer's state and leaves its arithmetic alone.
    values["train.optimizer"] = values.get("train.optimizer", "adamw").removeprefix("paged_")
    if names_a_function(values.get("eval.score")):
        # A recipe cannot name code. Where the result depends on it, the recipe asks for it.
        is_needed = values.get("eval.select_by") == "score"
        values |= {"eval.score": "???"} if is_needed else dict.fromkeys(("eval.score", "eval.max_new_tokens"))
    if names_functions(values.get("objective.rewards")):
        values["objective.rewards"] = "???"
    # A chained run states these even as null, or it would inherit its parent's values.
    is_chained = any(run["relation"] == "chained" for run in record.get("lineage") or [])
    stated = ("data.system", "data.template_args", "data.columns", "data.filter") if is_chained else ()
    return {
        key: values.get(key)
        for key in settings_of(Config)
        if (values.get(key) is not None or key in stated) and _shapes_the_result(key, values)
    }


def _shapes_the_result(key: str, values: dict[str, Any]) -> bool:
    declared = settings_of(Config)
    special = {
        # Their values have been substituted already.
        "vars": False,
        # Without it, the rows would be refused.
        "data.check_fields": values.get("data.check_fields") is False,
        "train.eval_every": bool(values.get("train.early_stopping")) or values.get("train.result") == "best",
        **dict.fromkeys(("eval.score", "eval.regex", "eval.labels", "eval.max_new_tokens"), True),
        "eval.select_by": values.get("eval.select_by") == "score",
        "data.shuffle_buffer": bool(values.get("train.shuffle")),
        "export.quantization": "gguf" in with_implied(values.get("export.formats")),
    }
    rules = declared[key].rules
    # Such as the loss scale, which only fp16 has.
    needs_a_device = any(
        each.subject.startswith("device.") and not each.holds(declared[each.subject].default) for each in rules.needs
    )
    is_of_this_machine = key.startswith("device.") or needs_a_device or not rules.in_recipes
    return special.get(key, not is_of_this_machine and RUNTIME not in rules.shapes)


def _places(values: Recipe, record: RunRecord, relocated: Callable[[str], str]) -> Recipe:
    """Return the data and model paths: Hub repositories pinned to commits, and local ones as a `LocalPath`."""
    model, commits = record.get("model"), record.get("data_commits") or {}
    started_in = Path(record.get("started_in", "."))
    has_images_beside_it = bool(record.get("rows_with_images")) and not values.get("data.images_dir")

    def absolute(name: str) -> Path:
        path = (started_in / relocated(str(Path(name).expanduser()))).absolute()
        # After a link, `..` leads elsewhere than it seems to. Other links keep their names, which tell the format.
        up = max((at + 1 for at, part in enumerate(path.parts) if part == ".."), default=1)
        return Path(*path.parts[:up]).resolve().joinpath(*path.parts[up:])

    def local(name: str) -> LocalPath:
        path, step = _without_step(absolute(name))
        return LocalPath(path, step=step)

    def is_local(name: str) -> bool:
        if name in commits:
            return commits[name] is None
        return name == values.get("data.images_dir") or not is_hub_id(name) or absolute(name).exists()

    def pinned_item(item: dict[str, Any]) -> dict[str, Any]:
        if is_local(name := item["path"]):
            return {**item, "path": LocalPath.of_data(absolute(name), has_images_beside_it=has_images_beside_it)}
        return {**item, "revision": commits[name]} if commits.get(name) else item

    places: Recipe = {}
    for key in _DATA:
        items = [pinned_item(item) for item in _items(values.get(key))]
        if isinstance(values.get(key), str) and key == "data.path":
            places[key] = items[0]["path"]
            places["data.revision"] = items[0].get("revision", values.get("data.revision"))
        elif items:
            plain = [item["path"] if len(item) == 1 else item for item in items]
            places[key] = plain[0] if isinstance(values[key], str) and len(items[0]) == 1 else plain
    if values.get("data.eval_path") and values["data.eval_path"] == values.get("data.path"):
        # The two paths share a subset and a revision only while they are equal.
        places["data.eval_path"] = places["data.path"]

    name = values.get("model.name", "")
    if model and model.get("revision") and model.get("name") == name:
        places["model.revision"] = model["revision"]
    elif model or not is_hub_id(name) or absolute(name).exists():
        places["model.name"] = local(name)
    if teacher := record.get("teacher"):
        key = "objective.teacher_revision" if teacher["revision"] else "objective.teacher"
        places[key] = teacher["revision"] or local(teacher["name"])
    if (template := values.get("model.chat_template")) and is_template_file(template):
        places["model.chat_template"] = local(template)
    if earlier := values.get("train.continue_from"):
        places["train.continue_from"] = local(earlier)
    return places


def _without_step(path: Path) -> tuple[Path, str]:
    """Split RUN@STEP into the run's folder and the rest."""
    found = None if path.exists() else re.fullmatch(r"(.+)(@\d+)", path.name)
    return (path.with_name(found[1]), found[2]) if found else (path, "")


def _items(paths: Any) -> list[dict[str, Any]]:
    listed = paths if isinstance(paths, list) else [paths] if paths else []
    return [item if isinstance(item, dict) else {"path": item} for item in listed]


def recipe_text(settings: dict[str, Any]) -> str:
    """Format settings as YAML that loads back to exactly the same values."""
    return yaml.dump(escaped(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def escaped(value: Any) -> Any:
    """Escape each `${` in a value's text, so that it is not read as an interpolation."""
    if isinstance(value, dict):
        return {name: escaped(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # The recipe parser reads more strings as numbers than PyYAML would quote, such as 1e5.
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if data[:1] in "+-0123456789" else None)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)
