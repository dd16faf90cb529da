"""Loading recipes (YAML files of settings) and saved runs' settings, ready to be merged into a config.

A recipe may extend other recipes, define a sweep, or name an earlier recipe whose run it starts from (a chain).
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from ftpipe.config import RECIPES, recipe_lookup, recipe_safety
from ftpipe.config.layer_merge import Layer, MergedLayers, Value
from ftpipe.config.overrides import ParsedOverride, literal, quoted
from ftpipe.config.recipe_lookup import SUFFIXES, Fetched, find_recipe, is_url, without_secrets
from ftpipe.config.recipe_safety import as_typed
from ftpipe.config.schema import GROUPS, LINKS, SETTINGS, SWEEPER, SWEEPERS, flatten, refuse_faults, setting_for
from ftpipe.data.settings import for_any_objective
from ftpipe.data.tokenizer import is_template_file
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.errors import Faults, InputError, did_you_mean
from ftpipe.pipeline.setting_declarations import Condition, flattened, shown, value_of
from ftpipe.pipeline.unused_settings import refusal
from ftpipe.runs.migrations import migrate_recipe
from ftpipe.runs.run import TOKENIZER, Run
from ftpipe.runs.settings import Config
from ftpipe.runs.shared_recipe import PATH_KEYS, escaped

# A server could make up new parents without end.
_MOST_RECIPES, _LONGEST_CHAIN = 32, 14
# A recipe's file, or its URL.
Place = Path | str
PARAMS = "hydra.sweeper.params"
TRIALS = "hydra.sweeper.n_trials"
# Typed once, these hold for every run of a chain.
_OF_THE_MACHINE = ("device", "engine", "cache", "data_cache", "log_level", "trackers", "data.workers")
_OF_THE_WHOLE_CHAIN = (*_OF_THE_MACHINE, "model.trust_remote_code")
_OWN_TOKENS = ("model.special_tokens", "model.added_tokens")
_ROW_FORMAT = ("data.system", "data.template_args", "data.filter", "data.columns", *_OWN_TOKENS)


class EarlierRecipe(NamedTuple):
    """A loaded recipe that must be trained first, because another recipe starts from the resulting model."""

    # Empty for an inline recipe.
    name: str
    layers: list[Layer]
    # The recipes that led to this one, and itself, for detecting a circle.
    later: tuple[Place, ...]
    # The step whose checkpoint is wanted. None for the run's result.
    step: int | None


class Recipes:
    """Loads recipes by name, path or URL. Each URL is fetched once."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self._fetched: dict[str, Fetched] = {}
        self._loaded = 0

    def load(self, wanted: str) -> tuple[str, list[Layer]]:
        """Return a recipe's name and a list of settings: those of each recipe that it extends, then its own."""
        self._loaded = 0
        place = self._named_by(wanted, Layer(""), "")
        return _name_of(place), self._layers(place, ())

    def load_linked(self, key: str, wanted: Any, by: Layer, later: tuple[Place, ...]) -> EarlierRecipe:
        """Load a recipe that must be trained first, given by name or inline in a setting such as model.recipe."""
        # `by` is the config layer that set `key`. If it was downloaded, this recipe is restricted in the same way.
        self._loaded = 0
        # Neither the first recipe nor this one is in `later`.
        if len(later) + 2 > _LONGEST_CHAIN:
            raise InputError(f"{key} ({by.origin}) makes a circle, or a chain of over {_LONGEST_CHAIN} recipes.")
        if isinstance(wanted, dict):
            tree, where = deepcopy(wanted), f"{by.origin.partition(', under ')[0]}, under {key}"
            if (step := tree.pop("step", None)) is not None and (type(step) is not int or step < 1):
                raise InputError(f"step ({where}) must be a whole number above 0.")
            folder = by.folder or (None if by.from_url else Path())
            own = Layer(where, is_recipe=True, folder=folder, from_url=by.from_url, place=by.place)
            return EarlierRecipe("", self._of_tree(tree, own, ()), (*later, where), step)
        if not isinstance(wanted, str):
            raise InputError(f"{key}={shown(wanted)} ({by.origin}) must be a recipe's name or path, or its settings.")
        if (place := self._named_by(wanted, by, key)) in later:
            names = map(_name_of, [*later[later.index(place) :], place])
            raise InputError(f"Recipes depend on each other in a circle: {' → '.join(names)}.")
        return EarlierRecipe(_name_of(place), self._layers(place, (), by.from_url), (*later, place), None)

    def _layers(self, place: Place, extending: tuple[Place, ...], from_url: bool = False) -> list[Layer]:
        chain = (*extending, place)
        if place in extending:
            names = (each.name if isinstance(each, Path) else without_secrets(each) for each in chain)
            raise InputError(f"Recipes extend each other in a circle: {' → '.join(names)}.")
        self._loaded += 1
        if self._loaded - 1 > _MOST_RECIPES:
            raise InputError(f"The recipe {_label(chain[0])} extends over {_MOST_RECIPES} others. Merge some of them.")
        if isinstance(place, str) and place not in self._fetched:
            self._fetched[place] = recipe_lookup.fetch(place)
        content = recipe_lookup.read_recipe(place) if isinstance(place, Path) else self._fetched[place].content
        folder = place.parent if isinstance(place, Path) else None
        from_url = from_url or isinstance(chain[0], str)
        own = Layer(f"in recipe {_label(place)}", is_recipe=True, folder=folder, from_url=from_url, place=place)
        return self._of_tree(recipe_lookup.parse_recipe(content, _label(place)), own, chain)

    def _of_tree(self, tree: dict[Any, Any], own: Layer, chain: tuple[Place, ...]) -> list[Layer]:
        recipe_lookup.checked_about(tree.pop("about", {}), own.origin)
        recipe_safety.refuse_interpolations(tree, own.origin)
        layers: list[Layer] = []
        for group, choice in _defaults(tree.pop("defaults", []), own.origin):
            if group == "recipe":
                layers += self._layers(self._named_by(choice, own, "defaults"), chain, own.from_url)
            elif group == SWEEPER:
                own.sweep[group] = choice
            else:
                own.choices[group] = choice
        fill_layer(own, tree)
        own.values = migrate_recipe(own.values)
        return [*layers, own]

    def _named_by(self, name: str, layer: Layer, key: str) -> Place:
        """Resolve a reference to a recipe into a file or URL, relative to the recipe that contains the reference."""
        if (child := layer.place) is None:
            return name if is_url(name) else find_recipe(name, self.folders)
        if isinstance(child, Path) and not is_url(name):
            # A recipe that extends itself means the bundled one that it adapts.
            is_adapting = name == child.stem and key == "defaults"
            return find_recipe(name, [RECIPES] if is_adapting else [child.parent, *self.folders], child.parent)
        if isinstance(child, str):
            if name in recipe_lookup.recipe_names([RECIPES]):
                return find_recipe(name, [RECIPES])
            file = name if without_secrets(name).endswith(SUFFIXES) or is_url(name) else f"{name}.yaml"
            if linked := recipe_lookup.linked_from(self._fetched[child].url, file):
                return linked
        both = [name, without_secrets(child) if isinstance(child, str) else str(child)]
        typed = as_typed("+recipe", both) if key == "defaults" else as_typed(key, without_secrets(name))
        raise InputError(
            f"{key} (in recipe {_label(child)}) names {without_secrets(name)}, but a recipe may not reach other "
            f"hosts, and one from a URL names no local file. Remove it there, and name it on the command line: {typed}"
        )


def _name_of(place: Place) -> str:
    return place.stem if isinstance(place, Path) else recipe_lookup.name_in(place) if is_url(place) else "an inline one"


def _label(place: Place) -> str:
    return without_secrets(place) if isinstance(place, str) else place.stem if place.parent == RECIPES else str(place)


def fill_layer(layer: Layer, tree: dict[Any, Any]) -> None:
    """Validate a recipe's parsed YAML, and store the values, preset choices and sweep in `layer`."""
    for group in GROUPS:
        if isinstance(tree.get(group), str):
            layer.choices[group] = tree.pop(group)
    faults = Faults()
    _take_sweep(layer, tree, faults)
    for key, value in flatten(tree, layer.origin, faults):
        with faults.noting():
            recipe_safety.refuse_reserved(key, value, layer.origin)
            if layer.folder is None:
                recipe_safety.refuse_local_files(key, value, layer.origin)
            layer.values[key] = resolve_paths(value, layer.folder) if layer.folder and key in PATH_KEYS else value
    refuse_faults(faults, layer.values, layer.origin)


def _defaults(items: Any, origin: str) -> list[tuple[str, str]]:
    """Parse a recipe's Hydra-style `defaults` list into (group, choice) pairs."""
    if not isinstance(items, list):
        raise InputError(f"defaults ({origin}) must be a list, such as '- override /method: qlora'.")
    if "_self_" in items[:-1]:
        raise InputError(f"_self_ ({origin}) must come last in defaults: a recipe's own values always win.")
    picks = []
    for item in items:
        if isinstance(item, str) and item != "_self_":
            picks.append(("recipe", item.removeprefix("/recipe/")))
        elif item != "_self_":
            name, choice = next(iter(item.items())) if isinstance(item, dict) and len(item) == 1 else (item, None)
            group = str(name).removeprefix("override ").strip().lstrip("/")
            is_known = group in (*GROUPS, "recipe") or (group == SWEEPER and choice in SWEEPERS)
            if not is_known or not isinstance(choice, str):
                raise InputError(
                    f"defaults ({origin}) holds {shown(item)}. Each item names another recipe, or picks a preset "
                    f"of one of: {', '.join(GROUPS)}.{did_you_mean(group, GROUPS)}"
                )
            picks.append((group, choice))
    return picks


def resolve_paths(value: Any, folder: Path) -> Any:
    """Resolve a recipe's relative paths against its folder. Hub ids and bundled templates' names stay unchanged."""

    def resolve(path: str) -> str:
        if path in ("", "???") or path.startswith("${") or (is_hub_id(path) and not (folder / path).exists()):
            return path
        return str(Path(str(folder).replace("${", "\\${")) / path)

    return recipe_safety.map_paths(value, resolve)


def _take_sweep(layer: Layer, tree: dict[Any, Any], faults: Faults) -> None:
    """Move a recipe's `hydra` section into `layer.sweep`. Only sweep settings are allowed in that section."""
    hydra = {key: tree.pop(key) for key in list(tree) if str(key).partition(".")[0] == "hydra"}
    for key, value in flattened(hydra).items():
        with faults.noting():
            if key.startswith(f"{PARAMS}."):
                name = key.removeprefix(f"{PARAMS}.").lstrip("+")
                layer.sweep[name] = _values(name, value, layer.origin)
            elif key == TRIALS and type(value) is int:
                layer.sweep[key] = str(value)
            elif (key, value) != ("hydra.mode", "MULTIRUN"):
                recipe_safety.refuse_reserved(key, value, layer.origin)


def _values(key: str, value: Any, origin: str) -> str:
    """Convert the values to sweep over, given as a YAML list or as text, to Hydra's sweep syntax."""
    if key not in GROUPS and not setting_for(key, f"under {PARAMS} {origin}").rules.in_recipes:
        recipe_safety.refuse_reserved(key, value, origin)
    if value == []:
        raise InputError(f"{key} (under {PARAMS} {origin}) is an empty list. Name at least one value to try.")
    if isinstance(value, list):
        return ",".join(str(each) if key in GROUPS else literal(each, quoted) for each in value)
    return value if isinstance(value, str) else literal(value)


def open_sweep(layers: Sequence[Layer]) -> dict[str, tuple[str, Layer]]:
    """Return {key: (values, config layer)} for each swept key, unless a later layer sets it to a single value."""
    swept: dict[str, tuple[str, Layer]] = {}
    for layer in layers:
        for key in (*layer.values, *layer.choices):
            swept.pop(key, None)
            if key in SETTINGS and (rival := SETTINGS[key].rules.excludes):
                swept.pop(rival, None)
        swept |= {key: (values, layer) for key, values in layer.sweep.items()}
    return swept


def swept_keys(swept: dict[str, Any]) -> list[str]:
    """Return the swept keys, without the sweeper's own settings."""
    return [key for key in swept if key not in (SWEEPER, TRIALS)]


def link_of(key: str) -> str | None:
    """Return a key's nested-recipe prefix (model.recipe for model.recipe.train.lr), or None if it has none."""
    return next((link for link in LINKS if key.startswith(f"{link}.")), None)


def linked_in(merged: MergedLayers, typed: Sequence[ParsedOverride]) -> tuple[str, Value] | None:
    """Return the key and value of the setting, such as model.recipe, that names a recipe to train first, if any."""
    links = [link for link in LINKS if merged.get(link) not in (None, "???")]
    if links[1:]:
        raise InputError(f"{' and '.join(links)} are both set. A continued run has its model already: keep the second.")
    for each in typed:
        if (link := link_of(each.key)) and link not in links:
            raise refusal(each.key, Condition(link, f"where {link} names no recipe", "set that"))
    return (links[0], merged.values[links[0]]) if links else None


def earlier_overrides(typed: Sequence[ParsedOverride], link: str) -> tuple[list[str], set[str]]:
    """Return the overrides to forward to the recipe that is trained first, and the keys that both recipes share."""
    shared = [each for each in typed if f"{each.key}.".startswith(tuple(f"{key}." for key in _OF_THE_WHOLE_CHAIN))]
    own = [each.line.replace(f"{link}.", "", 1) for each in typed if link_of(each.key)]
    return [*(each.line for each in shared), *own], {each.key for each in shared}


def var_layers(merged: MergedLayers) -> list[Layer]:
    """Return the `vars.*` values to forward to the recipe that is trained first, as one config layer each."""
    # Separate layers keep each value's source, which decides how far the value is trusted.
    held = {key: each for key, each in merged.values.items() if key.startswith("vars.") and each.value != "???"}
    return [each.layer.holding({key: each.value}) for key, each in held.items()]


def stand_in_for(earlier: Config, origin: str) -> Layer:
    """Return placeholder settings for a parent run that is not trained yet: its base model and prompt format."""
    keys = ("model.name", "model.revision", "model.chat_template", *_ROW_FORMAT)
    values = {key: value_of(earlier, key) for key in keys} | {"data.columns": for_any_objective(earlier.data.columns)}
    return Layer(origin, {key: escaped(value) for key, value in values.items() if value}, has_fixed_inputs=True)


def saved_layer(run: Run, wanted: Callable[[str], bool], *, asks_for_code: bool = True) -> Layer:
    """Return a saved run's settings as a config layer, keeping the keys for which `wanted(key)` is true."""
    # The run folder may be someone else's, so it is trusted no more than a recipe.
    values = {}
    for key, value in run.values.items():
        if not wanted(key) or key in (*LINKS, "sweep.halving", "vars") or not SETTINGS[key].rules.in_recipes:
            continue
        if SETTINGS[key].rules.allows_in_recipes(value):
            values[key] = escaped(recipe_safety.map_paths(value, run.relocated) if key in PATH_KEYS else value)
        elif asks_for_code:
            # Code that the run names must be named again.
            values[key] = "???"
    if (teacher := run.record.get("teacher")) and "objective.teacher" in values:
        values["objective.teacher_revision"] = escaped(teacher["revision"])
    values |= {"model.name": escaped(run.model_name), "model.revision": escaped(run.record["model"]["revision"])}
    if (template := values.get("model.chat_template")) and is_template_file(template):
        values["model.chat_template"] = escaped(str(run.path.resolve() / TOKENIZER / "chat_template.jinja"))
    if (cache := run.cache) and (cache / "store.json").is_file():
        values["cache"] = escaped(str(cache))
    return Layer(f"in the run {run.path}", values)


def parent_layer(model_name: Any) -> Layer | None:
    """If model.name is an earlier run, return the system prompt, columns and special tokens to inherit from it."""
    if not isinstance(model_name, str) or "${" in model_name or not (run := Run.as_model(model_name)):
        return None
    row_settings = run.prompt_format.row_settings if "tokens" in run.record else {}
    taken = row_settings | {key: run.value(key) for key in _OWN_TOKENS}
    taken["data.columns"] = for_any_objective(taken.get("data.columns"))
    values = {key: escaped(value) for key, value in taken.items() if value}
    return Layer(f"in the run {run.path}", values, has_fixed_inputs=True)
