"""A stored run's settings as the lowest layer of a new command's config."""

from collections.abc import Callable
from typing import Any

from ftpipe.config.layers import Layer
from ftpipe.config.recipe_limits import PATH_KEYS, map_paths
from ftpipe.config.schema import LINKS, SETTINGS
from ftpipe.data.settings import for_any_objective
from ftpipe.data.tokenizer import BUNDLED_TEMPLATES
from ftpipe.runs.recipe import escaped
from ftpipe.runs.run import TOKENIZER, Run


def saved_layer(run: Run, wanted: Callable[[str], bool], *, asks_for_code: bool = True) -> Layer:
    """Return a run's `wanted` settings. Its folder may be someone else's, so it is trusted no more than a recipe."""
    origin = f"in the run {run.path}"
    values = {
        # Code that it names must be named again.
        key: escaped(map_paths(value, run.relocated) if key in PATH_KEYS else value)
        if SETTINGS[key].rules.allows_in_recipes(value)
        else "???"
        for key, value in run.values.items()
        if wanted(key) and key not in (*LINKS, "sweep.halving", "vars") and SETTINGS[key].rules.in_recipes
    }
    values = {key: value for key, value in values.items() if asks_for_code or value != "???"}
    if (teacher := run.record.get("teacher")) and "objective.teacher" in values:
        values["objective.teacher_revision"] = escaped(teacher["revision"])
    values |= {"model.name": escaped(run.model_name), "model.revision": escaped(run.record["model"]["revision"])}
    if values.get("model.chat_template") not in (None, *BUNDLED_TEMPLATES):
        values["model.chat_template"] = escaped(str(run.path.resolve() / TOKENIZER / "chat_template.jinja"))
    if (cache := run.cache) and (cache / "store.json").is_file():
        values["cache"] = escaped(str(cache))
    return Layer(origin, values)


def parent_layer(model_name: Any) -> Layer | None:
    """If model.name names a run, return a layer with the system prompt, columns and tokens that it trained with."""
    if not isinstance(model_name, str) or "${" in model_name or not (run := Run.as_model(model_name)):
        return None
    row_settings = run.prompt_format.row_settings if "tokens" in run.record else {}
    taken = {**row_settings, "model.special_tokens": run.value("model.special_tokens")}
    taken["data.columns"] = for_any_objective(taken.get("data.columns"))
    values = {key: escaped(value) for key, value in taken.items() if value}
    return Layer(f"in the run {run.path}", values, has_fixed_inputs=True)
