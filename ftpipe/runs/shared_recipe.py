"""Turns a run into a portable YAML config (a recipe) with which someone else can reproduce it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from ftpipe.data.tokenizer import is_template_file
from ftpipe.exporters.format import with_implied
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.setting_declarations import RUNTIME, settings_of, values_in_effect
from ftpipe.runs.run import Run, RunRecord
from ftpipe.runs.settings import Config
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.rewards import names_functions

_DATA = ("data.path", "data.eval_path", "data.images_dir")


def recipe_of(config: Config, record: RunRecord) -> dict[str, Any]:
    """Return every setting needed to reproduce the run, by dotted key, with local paths as `./name`."""
    # Settings at their defaults are included. A `${` in text is not yet escaped.
    return _shareable(values_in_effect(config), record)


def recipe_of_run(run: Run) -> dict[str, Any]:
    """Return every setting needed to reproduce a stored run, by dotted key, with local paths as `./name`."""
    return _shareable(run.values, run.record)


def local_files(recipe: dict[str, Any]) -> list[str]:
    """Return the local files that a shareable recipe names, which must be placed next to the recipe."""
    names = [item["path"] for key in _DATA for item in _items(recipe.get(key))]
    others = "model.name", "model.chat_template", "train.continue_from", "objective.teacher"
    names += [recipe.get(key, "") for key in others]
    return [name for name in dict.fromkeys(names) if name.startswith("./")]


def relocate_files(recipe: dict[str, Any], folder: str) -> None:
    """Rewrite a recipe's local data paths to point into a subfolder beside the recipe."""

    def moved(item: Any) -> Any:
        if isinstance(item, dict):
            return {**item, "path": moved(item["path"])}
        return f"./{folder}/{item[2:]}" if item.startswith("./") else item

    for key in recipe.keys() & _DATA:
        recipe[key] = list(map(moved, recipe[key])) if isinstance(recipe[key], list) else moved(recipe[key])


def _shareable(values: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    values = {**values, **_places(values, record)}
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


def _places(values: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    """Return the data and model paths in portable form: Hub repositories pinned to commits, local files as `./name`."""
    model, commits = record.get("model"), record.get("data_commits") or {}
    started_in = Path(record.get("started_in", "."))

    def absolute(name: str) -> Path:
        return Path(os.path.normpath((started_in / Path(name).expanduser()).absolute()))

    def is_local(name: str) -> bool:
        if name in commits:
            return commits[name] is None
        return name == values.get("data.images_dir") or not is_hub_id(name) or absolute(name).exists()

    def pinned_item(item: dict[str, Any]) -> dict[str, Any]:
        if is_local(item["path"]):
            return {**item, "path": short[absolute(item["path"])]}
        commit = commits.get(item["path"])
        return {**item, "revision": commit} if commit else item

    names = [item["path"] for key in _DATA for item in _items(values.get(key))]
    short = _short_names({absolute(name) for name in names if is_local(name)})
    places: dict[str, Any] = {}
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
        places["model.name"] = f"./{absolute(name).name}"
    if teacher := record.get("teacher"):
        local = {"objective.teacher": f"./{absolute(teacher['name']).name}"}
        places |= {"objective.teacher_revision": teacher["revision"]} if teacher["revision"] else local
    if (template := values.get("model.chat_template")) and is_template_file(template):
        places["model.chat_template"] = f"./{absolute(template).name}"
    if earlier := values.get("train.continue_from"):
        places["train.continue_from"] = f"./{absolute(earlier).name}"
    return places


def _items(paths: Any) -> list[dict[str, Any]]:
    listed = [paths] if isinstance(paths, str) else paths or []
    return [{"path": item} if isinstance(item, str) else item for item in listed]


def _short_names(paths: set[Path]) -> dict[Path, str]:
    """Shorten each path to `./` plus its shortest unique suffix. The `./` tells it apart from a Hub id."""

    def own_parts(path: Path) -> int:
        """Count the trailing path components to keep: the file name, or a glob's parts from its first wildcard."""
        wild = (number for number, part in enumerate(path.parts) if set(part) & set("*?[") and not path.exists())
        return len(path.parts) - next(wild, len(path.parts) - 1)

    folders = {path.parts[: -own_parts(path)] for path in paths}
    names = {}
    for path in paths:
        length = own_parts(path)
        # Without its folder, a glob would match the other files too.
        if len(folders) > 1 and set("".join(path.parts[-length:])) & set("*?["):
            length += 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        names[path] = "/".join([".", *path.parts[1:][-length:]])
    return names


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
