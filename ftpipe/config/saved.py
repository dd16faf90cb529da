"""A run folder's settings as the layer under a new command."""

from collections.abc import Callable

from ftpipe.config.layers import Layer
from ftpipe.config.recipe_limits import PATH_KEYS
from ftpipe.config.recipes import anchored
from ftpipe.config.schema import SETTINGS, flatten
from ftpipe.runs.folder import TOKENIZER
from ftpipe.runs.recipe import escaped
from ftpipe.runs.saved import SavedRun


def saved_layer(run: SavedRun, wanted: Callable[[str], bool]) -> Layer:
    """Return a run's settings. Its folder may come from someone else, so it is trusted no more than a recipe."""
    origin = f"in the run {run.path}"
    values = {
        key: anchored(escaped(value), run.started_in) if key in PATH_KEYS else escaped(value)
        for key, value in flatten({name: each for name, each in run.settings.items() if name != "vars"}, origin)
        if wanted(key) and SETTINGS[key].rules.in_recipes
    }
    values |= {"model.name": escaped(run.model_name), "model.revision": escaped(run.record["model"]["revision"])}
    if values.get("model.chat_template") not in (None, "chatml"):
        values["model.chat_template"] = escaped(str(run.path.resolve() / TOKENIZER / "chat_template.jinja"))
    trained_in = run.record.get("device"), run.record.get("precision")
    if values.get("device.precision") == "auto" and trained_in == ("cuda", "fp32"):
        # `auto` gave a T4 or V100 fp32 when format 1 was released, and would give it fp16 now.
        values["device.precision"] = "fp32"
    if (cache := run.cache) and (cache / "store.json").is_file():
        values["cache"] = escaped(str(cache))
    return Layer(origin, values)
