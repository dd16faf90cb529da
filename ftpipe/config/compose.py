"""Composing one checked config from its layers: the defaults, then the recipes, then the command line."""

import re
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftpipe.config import schema
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.layer_merge import Layer, MergedLayers
from ftpipe.config.overrides import COMMAND_LINE, ParsedOverride, parse_overrides
from ftpipe.config.recipe_layers import (
    EarlierRecipe,
    earlier_overrides,
    fill_layer,
    link_of,
    linked_in,
    open_sweep,
    parent_layer,
    resolve_paths,
    stand_in_for,
    swept_keys,
    var_layers,
)
from ftpipe.config.recipe_safety import VAR, check_filled_in, check_vars_of_recipes, refuse_interpolations
from ftpipe.config.schema import GROUPS, LINKS, MAPPINGS, SECTIONS, SETTINGS
from ftpipe.config.validate import validated, validated_for_inference
from ftpipe.models.settings import HUB_MODEL
from ftpipe.pipeline.errors import Faults, InputError, did_you_mean, first_line
from ftpipe.pipeline.setting_declarations import nested
from ftpipe.pipeline.unused_settings import SELECTORS, refusal
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config
from ftpipe.runs.shared_recipe import PATH_KEYS, escaped

_UNLINKED = EarlierRecipe("run", [], (), None)


@dataclass(frozen=True)
class Composed:
    """A checked config, with a record of where its values came from."""

    config: Config
    # The recipe's name, which names the run folder.
    name: str
    notes: list[str]
    # A shell line that composes the same config.
    command: str
    # The presets that the recipes and the command line picked, by group.
    choices: dict[str, str]
    # The origin of each setting that was made before the data was chosen. It is dropped if the data rules it out.
    inherited: dict[str, str]
    vars_used: set[str]
    # The keys of the settings that the user gave. The others are at their defaults.
    given: frozenset[str]
    # The recipe that must run first. With one, `config` names a stand-in model, for planning but not for training.
    earlier: "Earlier | None" = None
    # The setting that names that recipe, and its value.
    link: tuple[str, Any] | None = None
    # Whether `output` is the parent of the run folder, as for a sweep's trials and a chain's earlier runs.
    is_under_output: bool = False
    # Whether this is a trial of a sweep over the run's length.
    is_length_swept: bool = False


class Earlier(NamedTuple):
    """A recipe that must be trained first, because the current recipe starts from the resulting model."""

    composed: Composed
    # The step whose checkpoint is wanted. None for the run's result.
    step: int | None
    # Takes the earlier run's folder, and returns the later run's config with its real model.
    then: Callable[[str], Composed]


@dataclass(frozen=True)
class _Request:
    """The inputs for composing one recipe's config: mainly the arguments of `compose`."""

    app: HydraApp
    lines: Sequence[str]
    excused: Collection[str] = ()
    base: Layer | None = None
    of_recipe: Collection[str] = ()
    # For an earlier recipe of a chain: its layers, and the vars of the later recipes.
    linked: EarlierRecipe = _UNLINKED
    later_vars: Sequence[Layer] = ()
    complete: Callable[[Config], Config] = validated


class MissingValues(InputError):
    def __init__(self, keys: list[str]) -> None:
        wanted = " ".join(f"{key}=..." for key in keys)
        super().__init__(f"This config needs a value for {' and '.join(keys)}. Add {wanted} to the command.")
        self.keys = keys


def compose(
    app: HydraApp,
    lines: Sequence[str],
    excused: Collection[str] = (),
    base: Layer | None = None,
    of_recipe: Collection[str] = (),
) -> Composed:
    """Build and validate a config from the `key=value` overrides in `lines`.

    `base` holds a saved run's settings to start from. The other two arguments are for a sweep's trials: `excused` lists
    keys to drop, instead of raising, if they have no effect in this trial. `of_recipe` lists the keys that a recipe
    sweeps, whose values are treated as untrusted like the rest of the recipe.
    """
    return _composed(_Request(app, lines, excused, base, of_recipe))


def compose_for_inference(lines: Sequence[str], base: Layer | None = None, *, needs_answers: bool = True) -> Composed:
    """Compose the config of a command that does not train. The `train` settings are not derived or cross-checked."""
    complete = partial(validated_for_inference, needs_answers=needs_answers)
    return _composed(_Request(HydraApp(), lines, base=base, complete=complete))


def _composed(request: _Request) -> Composed:
    """Compose a recipe's config and, recursively, the configs of any recipes that must be trained before it."""
    merged, name = _merged(request)
    typed = parse_overrides(request.lines, request.app.parser, sweep=False)
    if not (link := linked_in(merged, typed)):
        return _checked(request, merged, name)
    key, held = link
    linked = request.app.recipes.load_linked(key, held.value, held.layer, request.linked.later)
    lines, shared = earlier_overrides(typed, key)
    later_vars = var_layers(merged)
    shared |= {var for layer in later_vars for var in layer.values}
    shared |= {each.removeprefix(f"{key}.") for each in request.excused if link_of(each)}
    linked = linked._replace(name=linked.name or f"before-{name.removeprefix('before-')}")
    try:
        earlier = _composed(_Request(request.app, lines, excused=shared, linked=linked, later_vars=later_vars))
    except MissingValues as error:
        # A var reaches every recipe of a chain, and a setting only through the link.
        raise MissingValues([each if each.startswith("vars.") else f"{key}.{each}" for each in error.keys]) from None
    request = replace(request, excused={*request.excused, *earlier.vars_used})

    def with_model(values: dict[str, Any], inherited: Layer | None = None) -> Composed:
        """Compose the config with the model or run named in `values` in place of the prerequisite recipe."""
        own = _checked(request, *_merged(request, {**values, key: None}, inherited))
        return replace(own, vars_used={*own.vars_used, *earlier.vars_used})

    def then(folder: str) -> Composed:
        run = folder + (f"@{linked.step}" if linked.step else "")
        base = {"model.name": escaped(Run.open(folder).model_name)} if takes_its_base else {}
        return with_model({**base, LINKS[key]: escaped(run)})

    stand_in = stand_in_for(earlier.config, f"in the recipe {earlier.name}")
    model = {each: stand_in.values.pop(each, None) for each in ("model.name", "model.revision")}
    is_continued = LINKS[key] != "model.name"
    # A run that continues the earlier one has that run's base model, unless a layer above the defaults names one.
    takes_its_base = is_continued and not ("model.name" in merged.values and merged.values["model.name"].depth)
    if not is_continued and merged.get("model.revision"):
        on_the_hub = replace(HUB_MODEL, fix=f"set {key}.model.revision")
        raise refusal("model.revision", on_the_hub, model=f"the result of {key}")
    planned = with_model(model, stand_in) if takes_its_base or not is_continued else with_model({})
    return replace(planned, earlier=Earlier(earlier, linked.step, then), link=(key, held.value))


def _checked(request: _Request, merged: MergedLayers, name: str) -> Composed:
    """Turn merged settings into a validated config, interpolating `${vars.*}` and dropping unused settings."""
    app, lines, excused = request.app, request.lines, request.excused
    # A saved run may hold settings that had no effect in it, and the user cannot remove those.
    saved = [key for key, held in merged.values.items() if request.base and held.origin == request.base.origin]
    merged.drop_inapplicable({*excused, *saved})
    _check_vars(merged, excused)
    check_vars_of_recipes(merged)
    values = _resolve(merged)
    check_filled_in(merged, values)
    values |= {key: _resolve_var_paths(merged, key, values[key]) for key in PATH_KEYS if key in values}
    faults = Faults()
    for key, value in values.items():
        with faults.noting():
            origin = next(held.origin for name, held in merged.values.items() if f"{name}.".startswith(f"{key}."))
            values[key] = schema.checked(SETTINGS[key], value, origin)
    faults.raise_any()
    tree = nested(values)
    sections = {name: kind(**tree.pop(name, {})) for name, kind in get_type_hints(Config).items() if name in SECTIONS}
    # A sweep forces its keys in with ++, and carries settings that only other trials have a use for.
    typed = [line[1:] if line.startswith("++recipe=") else line.removeprefix("++") for line in lines]
    idle = {key for key in excused if key not in merged.values and key in SETTINGS}
    command = ["ftpipe", *app.flags, *(line for line in typed if line.partition("=")[0] not in idle)]
    config = request.complete(Config(**sections, **tree))
    inherited, used = merged.older_than_the_data(), set(vars_used(merged))
    return Composed(config, name, merged.notes, shlex.join(command), merged.choices, inherited, used, merged.given())


def merge(app: HydraApp, lines: Sequence[str], of_recipe: Collection[str] = ()) -> MergedLayers:
    """Merge the config layers (defaults, recipes, overrides) without interpolating or validating the values."""
    return _merged(_Request(app, lines, of_recipe=of_recipe))[0]


def recipes_in(app: HydraApp, typed: Sequence[ParsedOverride]) -> tuple[str | None, list[Layer]]:
    """Load each recipe named by a `+recipe=` override. Return the last recipe's name and all their settings."""
    name, layers = None, []
    for override in typed:
        if override.key == "recipe":
            for wanted in override.value if isinstance(override.value, list) else [override.value]:
                name, found = app.recipes.load(str(wanted))
                layers += found
    return name, layers


def _merged(
    request: _Request, result: dict[str, Any] | None = None, parent: Layer | None = None
) -> tuple[MergedLayers, str]:
    """Merge the defaults, recipes and overrides. Return the merged settings and the recipe's name.

    If the recipe starts from an earlier run, `result` points to that run and `parent` holds that run's prompt format.
    """
    app, base = request.app, request.base
    typed = [each for each in parse_overrides(request.lines, app.parser, sweep=False) if not link_of(each.key)]
    # A saved run's `expect` section describes that run only.
    inherited = {key: value for key, value in base.values.items() if not key.startswith("expect.")} if base else {}
    name, recipes = recipes_in(app, typed)
    own_groups = [override for override in typed if _is_own_group(app, override)]
    own = [each for each in typed if each.key not in ("recipe", *request.of_recipe) and each not in own_groups]
    layers = [*([replace(base, values=inherited)] if base else []), *request.linked.layers, *recipes]
    layers += [*request.later_vars, _command_line(own)]
    layers[-1:-1] = _trial_layers(layers, [each for each in typed if each.key in request.of_recipe])
    defaults, *layers = _with_presets(app, layers, [override.line for override in own_groups])
    merged = MergedLayers([defaults, *layers], result)
    # A saved run's settings already include the prompt format that it took from its parent.
    if not base and (parent := parent or parent_layer(merged.get("model.name"))):
        # The user's own entries start a new mapping.
        mappings = {key.rpartition(".")[0] for key in merged.values} & {"data.columns", "data.filter"}
        values = {key: value for key, value in parent.values.items() if key not in mappings}
        merged = MergedLayers([defaults, parent.holding(values), *layers], result)
    return merged, name or request.linked.name


def _trial_layers(layers: list[Layer], picks: list[ParsedOverride]) -> list[Layer]:
    """Turn a sweep trial's chosen values (`picks`) into config layers that count as coming from the recipe."""
    swept, picked = open_sweep(layers), []
    for each in picks:
        if each.key in swept:
            layer = swept.pop(each.key)[1].holding({})
            refuse_interpolations(each.value, layer.origin, each.key)
            fill_layer(layer, {each.key: each.value})
            picked.append(layer)
    if keys := swept_keys(swept):
        raise InputError(
            f"{', '.join(keys)} ({swept[keys[0]][1].origin}) is swept, and here one run is needed. "
            "Give it one value or, from Python, call ftpipe.sweep."
        )
    return picked


def compose_setting(app: HydraApp, lines: Sequence[str], key: str) -> Any:
    """Return the value of a setting that recipes cannot set, such as `cache`, without composing the whole config."""
    typed = [each for each in parse_overrides(lines, app.parser, sweep=True) if not each.is_for_hydra]
    # Recipes and swept values are left out: a sweep cannot be merged before a trial is picked.
    merged = merge(app, [each.line for each in typed if each.key != "recipe" and not each.parsed.is_sweep_override()])
    merged.values = {name: held for name, held in merged.values.items() if name == key or name.startswith("vars.")}
    return _resolve(merged).get(key)


def for_hydra(app: HydraApp, override: ParsedOverride) -> str:
    """Return an override in the form that Hydra's own composition accepts."""
    if override.is_for_hydra or _is_own_group(app, override):
        return override.line
    # Hydra sees the presets only, so any other key must be forced in.
    return override.line.lstrip("+") if override.key in GROUPS else f"++{override.line.lstrip('+')}"


def _is_own_group(app: HydraApp, override: ParsedOverride) -> bool:
    """Return whether an override, such as +experiment=a, selects from a Hydra group in the user's --config-dir."""
    if app.config_dir is None or override.key in (*GROUPS, "recipe", *SETTINGS) or override.is_for_hydra:
        return False
    return bool(app.choices(override.key))


def _command_line(typed: list[ParsedOverride]) -> Layer:
    layer, faults = Layer(COMMAND_LINE), Faults()
    for override in typed:
        if override.is_for_hydra:
            raise InputError(
                f"{override.line} has no effect: Hydra's own settings apply to sweeps (-m) only. "
                "To choose the run folder, use output=DIR."
            )
        if override.parsed.is_delete():
            declared = schema.setting_for(override.key, COMMAND_LINE)
            layer.values[override.key] = declared.default if override.key in SETTINGS else None
        elif override.key in GROUPS and not isinstance(override.value, dict):
            layer.choices[override.key] = str(override.value)
        else:
            layer.values.update(schema.flatten({override.key: override.value}, COMMAND_LINE, faults))
    schema.refuse_faults(faults, layer.values, COMMAND_LINE)
    return layer


def _with_presets(app: HydraApp, layers: list[Layer], own_groups: list[str]) -> list[Layer]:
    """Expand preset choices such as method=qlora into config layers, each just before the layer that chose it."""
    origin = f"in {app.config_dir}" if app.config_dir else "by default"
    values = dict(schema.flatten(app.presets(own_groups), origin))
    # What the user picks with --config-name, or from a group of their own as in +experiment=a, is no default.
    plain = dict(schema.flatten(app.presets([]), origin)) if own_groups else values
    unpicked = [key for key in plain if plain[key] == values.get(key) and app.config_name == "config"]
    stacked = [Layer(origin, values, default_keys=unpicked)]
    for layer in layers:
        for group, choice in layer.choices.items():
            known = app.choices(group)
            if choice not in known:
                other = {"model": " For any other model use model.name=.", "data": " For your own data use data.path=."}
                raise InputError(
                    f"There is no {group}={choice} ({layer.origin}).{did_you_mean(choice, known)} "
                    f"The choices are: {', '.join(known)}.{other.get(group, '')}"
                )
            origin = f"by {group}={choice} {layer.origin}" if layer.from_url else f"by {group}={choice}"
            values = dict(schema.flatten(app.preset(group, choice), origin))
            # `method=qlora` gives only the method's name, and the preset's other values are that method's defaults.
            names = [key for key in SELECTORS if key.startswith(f"{group}.") and values.get(key) == choice]
            defaults = values.keys() - names if names else ()
            stacked.append(Layer(origin, values, preset_of=group, from_url=layer.from_url, default_keys=defaults))
        stacked.append(layer)
    return stacked


def _check_vars(merged: MergedLayers, excused: Collection[str]) -> None:
    """Raise if a `vars.*` override is never used, or if a required variable or setting has no value."""
    used = vars_used(merged)
    unused = {key: held for key, held in merged.values.items() if key.startswith("vars.") and key not in used}
    for key, held in unused.items():
        if held.origin == COMMAND_LINE and key not in excused:
            raise InputError(f"{key} ({COMMAND_LINE}) has no effect: no setting uses it.{did_you_mean(key, used)}")
        if held.value == "???":
            del merged.values[key]
    missing = [key for key in used if key not in merged.values or merged.get(key) is None]
    missing += [key for key, held in merged.values.items() if held.value == "???"]
    if missing:
        raise MissingValues(missing)


def vars_used(merged: MergedLayers) -> list[str]:
    """Return the `vars.*` keys that are referenced as `${vars.name}` anywhere in the config."""
    text = str([held.value for held in merged.values.values()])
    return sorted(set(re.findall(r"(?<!\\)\$\{(vars\.\w+)\}", text)))


def _resolve(merged: MergedLayers) -> dict[str, Any]:
    """Return the settings' interpolated values, with keys such as data.columns.prompt gathered into dicts."""
    values = {key: held.value for key, held in merged.values.items() if key in SETTINGS}
    for key, held in merged.values.items():
        owner, _, name = key.rpartition(".")
        if owner in MAPPINGS:
            entries = values.get(owner)
            values[owner] = {**(entries if isinstance(entries, dict) else {}), name: held.value}
            if held.value is None:
                del values[owner][name]
    if "${" not in str(values):
        return values
    try:
        defaults = {key: declared.default for key, declared in SETTINGS.items()}
        tree = OmegaConf.create(nested({**defaults, **values}))
        selected = {key: OmegaConf.select(tree, key) for key in values}
        for key, value in selected.items():
            if OmegaConf.is_config(value):
                values[key] = OmegaConf.to_container(value, resolve=True)
            elif value != values[key]:
                values[key] = _with_setting_type(key, value)
        return values
    except OmegaConfBaseException as error:
        raise InputError(
            f"Cannot fill in {error.full_key}: {first_line(error)}. To keep ${{ as plain text, write \\${{."
        ) from None
    except RecursionError:
        raise InputError("Cannot fill in a setting whose ${...} are nested so deeply. Write its value out.") from None


def _resolve_var_paths(merged: MergedLayers, key: str, value: Any) -> Any:
    """Resolve a path that begins with `${vars.name}` against the folder of the recipe that set the variable."""

    def placed(written: Any, filled: Any) -> Any:
        if isinstance(written, list):
            return list(map(placed, written, filled))
        if isinstance(written, dict):
            return {name: placed(written[name], item) if name == "path" else item for name, item in filled.items()}
        if not (isinstance(written, str) and (var := VAR.match(written))):
            return filled
        held = merged.values[var[1]]
        if isinstance(held.value, str) and VAR.match(held.value):
            return placed(held.value, filled)
        return resolve_paths(filled, held.layer.folder) if held.layer.folder else filled

    return placed(merged.get(key), value)


def _with_setting_type(key: str, value: Any) -> Any:
    """Convert an interpolated value to text or a number, whichever the setting takes, since `vars.*` are untyped."""
    if schema.takes_text(key):
        return str(value) if type(value) in (int, float) else value
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value
