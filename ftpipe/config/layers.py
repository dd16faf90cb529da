"""Merging layers of settings so that the later one really wins."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftpipe.config.schema import LINKS, MAPPINGS, SELECTORS, SETTINGS, shown
from ftpipe.exporters.format import missing_format, with_implied
from ftpipe.methods.settings import METHODS
from ftpipe.pipeline.errors import InputError


@dataclass
class Layer:
    # Completes "this was set ...": "in recipe quickstart".
    origin: str
    values: dict[str, Any] = field(default_factory=dict)
    # The preset picked for each config group.
    choices: dict[str, str] = field(default_factory=dict)
    # The config group, where this layer is one of its presets.
    preset_of: str | None = None
    is_recipe: bool = False
    # What a recipe's paths are relative to.
    folder: Path | None = None
    # True of a recipe from a URL, and of every recipe and preset that it brings in.
    from_url: bool = False
    # Its model and data cannot be replaced, only moved, so what describes them goes on applying.
    has_fixed_inputs: bool = False
    # A recipe's file or URL. An inline one has that of the recipe around it.
    place: Path | str | None = None
    # What a recipe sweeps: each key's values, in Hydra's grammar.
    sweep: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Value:
    value: Any
    layer: Layer
    depth: int

    @property
    def origin(self) -> str:
        return self.layer.origin


@dataclass(frozen=True)
class Idle:
    """Why a setting has no effect: the setting that makes it so, and what that one would have to be."""

    cause: str
    needed: str


class Merged:
    def __init__(self, layers: list[Layer], result: dict[str, Any] | None = None) -> None:
        self.values: dict[str, Value] = {}
        self.notes: list[str] = []
        self.choices = {group: choice for layer in layers for group, choice in layer.choices.items()}
        for depth, layer in enumerate(layers):
            self._apply(layer, depth)
        # What an earlier recipe's run gives is no change of mind, so it drops nothing.
        for key, value in (result or {}).items():
            self.values[key] = Value(value, Layer("by the earlier recipe"), len(layers))

    def get(self, key: str) -> Any:
        return self.values[key].value if key in self.values else SETTINGS[key].default

    def inapplicable(self) -> dict[str, Idle]:
        idle = {
            key: Idle(other, " or ".join(map(shown, values)))
            for key in self.values
            if key in SETTINGS
            for other, values in reversed(SETTINGS[key].rules.needs.items())
            if self.get(other) not in values
        }
        if self.get("data.eval_rows") == 0:
            for key in filter(self.get, ("train.eval_every", "train.show_answers")):
                idle[key] = Idle("data.eval_rows", "1 or more")
            if self.get("eval.score") not in (None, "none"):
                idle["eval.score"] = Idle("data.eval_rows", "1 or more")
        if self.get("eval.max_new_tokens") and self.get("eval.score") in ("none", "choice"):
            idle["eval.max_new_tokens"] = Idle("eval.score", "auto")
        if self.get("eval.select_by") == "score" and self.get("eval.score") == "none":
            idle["eval.select_by"] = Idle("eval.score", "auto")
        if self.get("train.shuffle") is False and "data.shuffle_buffer" in self.values:
            idle.setdefault("data.shuffle_buffer", Idle("train.shuffle", "true"))
        formats = self.get("export.formats")
        names = formats if isinstance(formats, list) else [formats]
        with_adapter = [name for name, each in METHODS.items() if each.has_adapter]
        if (
            any(each.is_adapter for each in with_implied(names).values())
            and self.get("method.name") not in with_adapter
        ):
            idle["export.formats"] = Idle("method.name", with_adapter[0])
        if self.get("export.precision") and formats and (needed := missing_format("export.precision", names)):
            idle["export.precision"] = Idle("export.formats", f"[{needed}]")
        return idle

    def drop_inapplicable(self, excused: Collection[str]) -> None:
        """Drop what a later layer made pointless. Anything else without an effect is the user's mistake."""
        for key, idle in self.inapplicable().items():
            cause = f"{_as_typed(idle.cause)}={shown(self.get(idle.cause))}"
            if key in excused or self._is_older(key, than=idle.cause):
                self._drop(key, f"it does not apply with {cause}", is_told=self.values[key].value is not None)
            elif key == "export.formats":
                raise InputError(
                    f"{key} ({self.values[key].origin}) asks for an adapter, but {cause} trains none. "
                    "Use export.formats=[merged]."
                )
            else:
                raise InputError(
                    f"{key} ({self.values[key].origin}) has no effect with {cause}. "
                    f"Remove it, or use {_as_typed(idle.cause)}={idle.needed}."
                )

    def older_than_the_data(self) -> dict[str, str]:
        """Return the origin of each value that a preset gave, or a layer under the one that names the data."""
        data = self.values.get("data.path")
        named = {key.rpartition(".")[0] for key in self.values} & {*MAPPINGS}
        return {
            key: held.origin
            for key, held in self.values.items()
            if key not in named and (held.layer.preset_of or (data and held.depth < data.depth))
        }

    def _apply(self, layer: Layer, depth: int) -> None:
        changed = {
            key
            for key, value in layer.values.items()
            if key in SETTINGS and self.get(key) not in (None, "", "???", value)
        }
        changed |= {LINKS[key] for key in LINKS if layer.values.get(key)}
        for key, inherited in list(self.values.items()):
            declared = SETTINGS[key if key in SETTINGS else key.rpartition(".")[0]]
            subject = None if inherited.layer.has_fixed_inputs else declared.rules.describes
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
                # The default model is no choice of the user's.
                self._drop(rival, f"{key} replaces it", is_told=key not in LINKS or self.values[rival].depth > 0)
            self._set(key, Value(value, layer, depth))

    def _moves_the_revision(self, layer: Layer) -> bool:
        revision = self.get("model.revision")
        return layer.is_recipe and layer.values.get("model.revision", revision) != revision

    def _set(self, key: str, value: Value) -> None:
        if key in MAPPINGS:
            self.values = {other: held for other, held in self.values.items() if not other.startswith(f"{key}.")}
        self.values[key] = value

    def _is_older(self, key: str, than: str) -> bool:
        return than in self.values and self.values[key].depth < self.values[than].depth

    def _drop(self, key: str, why: str, *, is_told: bool = True) -> None:
        dropped = self.values.pop(key)
        value = "" if key in LINKS and isinstance(dropped.value, dict) else f"={shown(dropped.value)}"
        self.notes += [f"Dropped {key}{value} (set {dropped.origin}): {why}."] * is_told


def _as_typed(key: str) -> str:
    return key.partition(".")[0] if key in SELECTORS else key
