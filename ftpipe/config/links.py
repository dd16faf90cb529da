"""Recipes that depend on recipes: the settings that link them, and what an earlier one is told by a later one."""

from collections.abc import Sequence
from dataclasses import replace

from ftpipe.config.layers import Layer, Merged, Value
from ftpipe.config.overrides import Typed
from ftpipe.config.schema import LINKS
from ftpipe.data.settings import for_any_objective
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import value_of
from ftpipe.runs.recipe import escaped
from ftpipe.runs.settings import Config

# Typed once, these hold for every run of a chain.
_OF_THE_MACHINE = (
    "device",
    "engine",
    "cache",
    "data_cache",
    "log_level",
    "trackers",
    "data.workers",
    "model.trust_remote_code",
)
_ROW_FORMAT = ("data.system", "data.template_args", "data.filter", "data.columns", "model.special_tokens")


def link_of(key: str) -> str | None:
    """Return the link through which a typed key such as model.recipe.train.lr reaches an earlier recipe."""
    return next((link for link in LINKS if key.startswith(f"{link}.")), None)


def linked_in(merged: Merged, typed: Sequence[Typed]) -> tuple[str, Value] | None:
    """Return the setting that names an earlier recipe, if any does."""
    links = [link for link in LINKS if merged.get(link) not in (None, "???")]
    if links[1:]:
        raise InputError(f"{' and '.join(links)} are both set. A continued run has its model already: keep the second.")
    for each in typed:
        if (link := link_of(each.key)) and link not in links:
            raise InputError(f"{each.key} has no effect, since {link} names no recipe. Set that, or remove it.")
    return (links[0], merged.values[links[0]]) if links else None


def handed_down(typed: Sequence[Typed], link: str) -> tuple[list[str], set[str]]:
    """Return the overrides for the earlier recipe, and those of their keys that were not meant for it alone."""
    machine = [each for each in typed if f"{each.key}.".startswith(tuple(f"{key}." for key in _OF_THE_MACHINE))]
    own = [each.line.replace(f"{link}.", "", 1) for each in typed if link_of(each.key)]
    return [*(each.line for each in machine), *own], {each.key for each in machine}


def vars_of(merged: Merged) -> list[Layer]:
    """Return a later recipe's vars for an earlier one. Each keeps its origin, and so is trusted no more there."""
    held = {key: each for key, each in merged.values.items() if key.startswith("vars.") and each.value != "???"}
    return [
        replace(each.layer, values={key: each.value}, choices={}, preset_of=None, sweep={})
        for key, each in held.items()
    ]


def stand_in_for(earlier: Config, origin: str) -> Layer:
    """Return what is known of a run's result before it has run: its base's sizes and tokenizer, and its format."""
    keys = ("model.name", "model.revision", "model.chat_template", *_ROW_FORMAT)
    values = {key: value_of(earlier, key) for key in keys} | {"data.columns": for_any_objective(earlier.data.columns)}
    return Layer(origin, {key: escaped(value) for key, value in values.items() if value}, has_fixed_inputs=True)
