"""Merging config layers (presets, recipes, command line). A later layer overrides or drops earlier values."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.config.schema import LINKS, MAPPINGS, SETTINGS
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.unused_settings import Given, drop_note, enforce, unmet_conditions

# Where these are unset, their values follow from other settings once the layers are merged.
_DERIVED = ("eval.score", "export.formats")
# Unless a layer sets these, a rule may choose them later.
_CHOSEN = ("train.early_stopping", "train.eval_every")


@dataclass
class Layer:
    """The settings from one source: a preset, a recipe, a saved run or the command line."""

    # Completes "this was set ...": "in recipe quickstart".
    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    # The preset picked for each config group.
    choices: dict[str, str] = field(default_factory=dict)
    # If this layer is a preset, its config group.
    preset_of: str | None = None
    # The keys of the values that are defaults, and no choice of the user's.
    default_keys: Collection[str] = ()
    is_recipe: bool = False
    # The folder that a recipe's paths are relative to.
    folder: Path | None = None
    # True of a recipe from a URL, and of every recipe and preset that it brings in.
    from_url: bool = False
    # True of a saved run, whose model and data can be moved but not replaced. So a new path drops no setting.
    has_fixed_inputs: bool = False
    # A recipe's file or URL. An inline recipe has the enclosing recipe's.
    place: Path | str | None = None
    # The values of each key that a recipe sweeps, in Hydra's grammar.
    sweep: dict[str, str] = field(default_factory=dict)

    def holding(self, values: dict[str, Any]) -> "Layer":
        """Return a copy of this config layer with only `values`, and without preset choices or sweep."""
        return replace(self, values=values, choices={}, preset_of=None, sweep={})


@dataclass(frozen=True)
class Value:
    """A setting's value and the config layer (preset, recipe or command line) that set it."""

    value: Any
    layer: Layer
    # Higher for a later layer.
    depth: int

    @property
    def origin(self) -> str:
        return self.layer.origin


class MergedLayers:
    """The settings that result from merging presets, recipes and overrides, with notes on dropped values."""

    def __init__(self, layers: list[Layer], result: dict[str, Any] | None = None) -> None:
        self.values: dict[str, Value] = {}
        self.notes: list[str] = []
        self.choices = {group: choice for layer in layers for group, choice in layer.choices.items()}
        for depth, layer in enumerate(layers):
            self._apply(layer, depth)
        # Pointing model.name at an earlier recipe's run is not a change of model, so it drops nothing.
        for key, value in (result or {}).items():
            self.values[key] = Value(value, Layer("by the earlier recipe"), len(layers))

    def get(self, key: str) -> Any:
        return self.values[key].value if key in self.values else SETTINGS[key].default

    def inapplicable(self) -> set[str]:
        """Return the keys that are set but have no effect, given the other settings."""
        return {unmet.given.key for unmet in unmet_conditions(self._given(()), self._known())}

    def drop_inapplicable(self, excused: Collection[str]) -> None:
        """Drop inherited settings that a later override made ineffective, and raise for other ineffective ones."""
        for key, note in enforce(self._given(excused), self._known()).items():
            if self.values.pop(key).value is not None:
                self.notes.append(note)

    def _given(self, excused: Collection[str]) -> list[Given]:
        def yields(key: str, cause: str) -> bool:
            return key in excused or (cause in self.values and self.values[key].depth < self.values[cause].depth)

        return [
            Given(key, held.value, SETTINGS[key], held.origin, partial(yields, key))
            for key, held in self.values.items()
            if key in SETTINGS
        ]

    def _known(self) -> dict[str, Any]:
        """Return the settings whose values are final: not missing, and not still to be interpolated or derived."""
        # Conditions on the other settings are checked by `validate.py`, once their values are filled in.
        values = {key: self.get(key) for key in SETTINGS if key in self.values or key not in _CHOSEN}
        return {
            key: value
            for key, value in values.items()
            if not (value == "???" or "${" in str(value) or (value is None and key in _DERIVED))
        }

    def given(self) -> frozenset[str]:
        """Return the keys of the settings that the user chose."""
        return frozenset(
            key if key in SETTINGS else key.rpartition(".")[0]
            for key, held in self.values.items()
            if key not in held.layer.default_keys
        )

    def older_than_the_data(self) -> dict[str, str]:
        """Return {key: where it was set} for settings that came from a preset or were set before data.path."""
        data = self.values.get("data.path")
        named = {key.rpartition(".")[0] for key in self.values} & {*MAPPINGS}
        return {
            key: held.origin
            for key, held in self.values.items()
            if key not in named and (held.layer.preset_of or (data and held.depth < data.depth))
        }

    def _apply(self, layer: Layer, depth: int) -> None:
        """Add a layer's values, and drop the earlier values that they make obsolete.

        For example, a new model.name drops an earlier model.revision, and train.max_steps drops train.epochs.
        """
        changed = {
            key
            for key, value in layer.values.items()
            if key in SETTINGS and self.get(key) not in (None, "", "???", value)
        }
        changed |= {LINKS[key] for key in LINKS if layer.values.get(key)}
        for key, inherited in list(self.values.items()):
            declared = SETTINGS[key if key in SETTINGS else key.rpartition(".")[0]]
            subject = None if inherited.layer.has_fixed_inputs else declared.rules.describes
            # A recipe that sweeps the model or the data, and names none besides, means its settings for all of them.
            if layer.is_recipe and inherited.origin == layer.origin and subject not in inherited.layer.values:
                subject = None
            if layer.preset_of and inherited.layer.preset_of == layer.preset_of:
                del self.values[key]
            elif subject in changed and key not in layer.values and inherited.value != declared.default:
                self._drop(key, f"{subject} changed")
            elif key == "model.trust_remote_code" and inherited.value and self._moves_the_revision(layer):
                # Anyone can open a pull request, and so put code at a revision of a trusted repository.
                self._drop(key, "a recipe changed model.revision")
        for key, value in layer.values.items():
            rival = SETTINGS[key].rules.excludes if key in SETTINGS else None
            if rival in self.values and value is not None and self.get(rival) is not None:
                if layer.values.get(rival) is not None:
                    raise InputError(f"{key} and {rival} are both set {layer.origin}. Keep one of them.")
                # The user never chose the default model, so dropping it needs no note.
                self._drop(rival, f"{key} replaces it", is_told=key not in LINKS or self.values[rival].depth > 0)
            if key in MAPPINGS:
                self.values = {other: held for other, held in self.values.items() if not other.startswith(f"{key}.")}
            self.values[key] = Value(value, layer, depth)

    def _moves_the_revision(self, layer: Layer) -> bool:
        revision = self.get("model.revision")
        return layer.is_recipe and layer.values.get("model.revision", revision) != revision

    def _drop(self, key: str, why: str, *, is_told: bool = True) -> None:
        dropped = self.values.pop(key)
        if is_told:
            self.notes.append(drop_note(key, dropped.value, dropped.origin, why))
