"""A sweep that stands in a recipe, as `hydra.sweeper.params`. Its values have the recipe's limits."""

from collections.abc import Sequence
from typing import Any

from ftpipe.config.layers import Layer
from ftpipe.config.overrides import literal
from ftpipe.config.recipe_limits import refuse_reserved
from ftpipe.config.schema import GROUPS, SETTINGS, setting_for
from ftpipe.pipeline.errors import Faults, InputError
from ftpipe.pipeline.settings import flattened

PARAMS = "hydra.sweeper.params"
SWEEPER, TRIALS = "hydra/sweeper", "hydra.sweeper.n_trials"
SWEEPERS = ("basic", "search")


def take_sweep(layer: Layer, tree: dict[Any, Any], faults: Faults) -> None:
    """Move a recipe's `hydra` section into its layer. Only what describes a sweep is allowed there."""
    hydra = {key: tree.pop(key) for key in list(tree) if str(key).partition(".")[0] == "hydra"}
    for key, value in flattened(hydra).items():
        with faults.noting():
            if key.startswith(f"{PARAMS}."):
                name = key.removeprefix(f"{PARAMS}.").lstrip("+")
                layer.sweep[name] = _values(name, value, layer.origin)
            elif key == TRIALS and type(value) is int:
                layer.sweep[key] = str(value)
            elif (key, value) != ("hydra.mode", "MULTIRUN"):
                refuse_reserved(key, value, layer.origin)


def _values(key: str, value: Any, origin: str) -> str:
    """Return the values in Hydra's grammar. A YAML list holds them one by one."""
    if key not in GROUPS and not setting_for(key, f"under {PARAMS} {origin}").rules.in_recipes:
        refuse_reserved(key, value, origin)
    if value == []:
        raise InputError(f"{key} (under {PARAMS} {origin}) is an empty list. Name at least one value to try.")
    if isinstance(value, list):
        return ",".join(str(each) if key in GROUPS else literal(each, escapes=False) for each in value)
    return value if isinstance(value, str) else literal(value)


def open_sweep(layers: Sequence[Layer]) -> dict[str, tuple[str, Layer]]:
    """Return what these layers sweep, each with its recipe. A later layer that sets a key takes it out of the sweep."""
    swept: dict[str, tuple[str, Layer]] = {}
    for layer in layers:
        for key in (*layer.values, *layer.choices):
            swept.pop(key, None)
            swept.pop(SETTINGS[key].rules.excludes or "" if key in SETTINGS else "", None)
        swept |= {key: (values, layer) for key, values in layer.sweep.items()}
    return swept


def varies(swept: dict[str, Any]) -> list[str]:
    return [key for key in swept if key not in (SWEEPER, TRIALS)]
