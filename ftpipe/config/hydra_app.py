"""Calling Hydra's internals for presets, sweeps, help and completion, since its entry point exits on any error."""

import logging
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftpipe.config import CONF
from ftpipe.config.overrides import requoted
from ftpipe.config.recipe_layers import Recipes
from ftpipe.config.recipe_lookup import recipe_folders, recipe_names
from ftpipe.config.schema import SETTINGS
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import nested
from ftpipe.pipeline.unused_settings import SELECTORS

T = TypeVar("T")
_EVERY_KEY = "ftpipe_every_key"
_OVER_DEFAULTS = "ftpipe_own_config_over_defaults"
_PLUGINS = {
    "launcher/submitit_": "hydra-submitit-launcher",
    "launcher/joblib": "hydra-joblib-launcher",
    "sweeper/optuna": "hydra-optuna-sweeper",
}

# The bundled presets do not change while a process lives.
_bundled_compositions: dict[tuple[str, ...], dict[Any, Any]] = {}


class _Presets(ConfigRepository):
    """A Hydra config repository that strips default values from ftpipe's presets, so they do not look user-set."""

    def load_config(self, config_path: str) -> ConfigResult | None:
        found = super().load_config(config_path)
        if found and found.provider == "main" and isinstance(found.config, DictConfig):
            self._refuse_hidden_preset(config_path, found)
            group = config_path.partition("/")[0]
            for name, value in found.config.items_ex(resolve=False):
                key = f"{group}.{name!s}"
                if key in SETTINGS and key not in SELECTORS and value == SETTINGS[key].default:
                    del found.config[name]
        return found

    def _refuse_hidden_preset(self, config_path: str, bundled: ConfigResult) -> None:
        """Refuse a user's preset that has a bundled preset's name, since Hydra would silently load the bundled one."""
        group = config_path.rpartition("/")[0]
        for source in self.get_sources():
            is_users = group and source.provider == "command-line" and source.is_config(config_path)
            if is_users and source.load_config(config_path).config != bundled.config:
                raise InputError(
                    f"{source.path}/{config_path.removesuffix('.yaml')}.yaml has no effect, since one of ftpipe's own "
                    f"presets has that name. Rename it, such as to mine.yaml, and pick it with {group}=mine."
                )


class HydraApp:
    """Hydra, set up with the bundled presets and the user's --config-dir and --config-name."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_dir = user_path(config_dir).resolve() if config_dir else None
        self.config_name = self._given_name = config_name or "config"
        self.flags = [f"--config-dir={config_dir}"] if config_dir else []
        if self.config_name != "config":
            self.flags.append(f"--config-name={config_name}")
        search_path = create_config_search_path(f"file://{CONF}")
        if self.config_dir:
            if not self.config_dir.is_dir():
                raise InputError(f"--config-dir {config_dir} is not a folder.")
            search_path.prepend("command-line", f"file://{self.config_dir}", SearchPathQuery(provider="schema"))
        version.setbase("1.3")
        loader = ConfigLoaderImpl(search_path)
        self._files = loader.repository = _Presets(search_path)
        self.hydra = Hydra(task_name="ftpipe", config_loader=loader)
        self.parser = OverridesParser.create(self.hydra.config_loader)
        # A sweep composes many times, and must not meet another version of a recipe on the way.
        self.recipes = Recipes(recipe_folders(self.config_dir))
        self._composed = {} if self.flags else _bundled_compositions
        if self.config_name != "config" and not self._picks_its_own_groups(self.config_name):
            ConfigStore.instance().store(_OVER_DEFAULTS, {"defaults": ["config", self.config_name, "_self_"]})
            self.config_name = _OVER_DEFAULTS

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the constructor's arguments, so that a launcher's worker process builds a fresh app."""
        return HydraApp, (self.config_dir and str(self.config_dir), self._given_name)

    def choices(self, group: str) -> list[str]:
        # The config loader would first make a deep copy of all its sources.
        return self._files.get_group_options(group)

    def presets(self, picks: Sequence[str]) -> dict[Any, Any]:
        """Compose Hydra's primary config with the `group=choice` overrides in `picks`, without interpolating."""
        return self._compose(self.config_name, *picks)

    def preset(self, group: str, choice: str) -> dict[Any, Any]:
        """Return the values of one preset, including those of the presets that it extends."""
        with _as_input_errors():
            found = self._files.load_config(f"{group}/{choice}")
        assert found is not None
        tree = OmegaConf.to_container(found.config)
        # Composing takes tens of milliseconds, which a cached run would notice.
        if isinstance(tree, dict) and not found.defaults_list and not found.header["package"]:
            return {group: tree}
        return self._compose(f"{group}/{choice}")

    def _compose(self, name: str, *picks: str) -> dict[Any, Any]:
        if (name, *picks) not in self._composed:
            with _as_input_errors():
                composed = self.hydra.compose_config(name, list(picks), RunMode.RUN)
            ours = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            self._composed[(name, *picks)] = _plain(ours)
        return deepcopy(self._composed[(name, *picks)])

    def _picks_its_own_groups(self, name: str) -> bool:
        """Return whether the user's --config-name file has its own Hydra `defaults` list."""
        with _as_input_errors():
            found = self._files.load_config(name)
        if found is None:
            folder = self.config_dir or CONF
            raise InputError(f"There is no config {name} in {folder}. Name its folder with --config-dir.")
        return any(not item.is_self() and not item.is_override() for item in found.defaults_list or [])

    def hydra_settings(self, lines: Sequence[str], *, resolve: bool) -> dict[Any, Any]:
        """Return the `hydra` node of the config, as `--cfg hydra` shows it."""
        with _as_input_errors():
            composed = self.hydra.compose_config(self.config_name, list(lines), RunMode.RUN)
            HydraConfig.instance().set_config(composed)
            OmegaConf.set_readonly(composed.hydra, None)
            if resolve:
                OmegaConf.resolve(composed.hydra)
            return _plain(self.hydra.get_sanitized_hydra_cfg(composed).hydra, enum_to_str=True)

    def plugin_settings(self, lines: Sequence[str]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Return the settings of a sweep's launcher and of its sweeper."""
        with _as_input_errors():
            hydra = self.hydra.compose_config(self.config_name, list(lines), RunMode.MULTIRUN).hydra
            return _plain(hydra.launcher, resolve=True), _plain(hydra.sweeper, resolve=True)

    def show_info(self, topic: str, lines: Sequence[str]) -> None:
        with _as_input_errors(), _root_logger_restored():
            self.hydra.show_info(topic, self.config_name, list(lines))

    def show_help(self, parser: ArgumentParser, options: Namespace) -> None:
        with _as_input_errors(), _root_logger_restored():
            self.hydra.hydra_help(self.config_name, parser, options)

    def sweep(self, lines: Sequence[str], trial: Callable[[int, list[str]], T]) -> list[T]:
        """Run a Hydra multirun, which calls `trial(number, overrides)` for each trial.

        Return the trials' results, or an empty list under Optuna's sweeper, which does not return them.
        """
        # Hydra insists on a folder for its own files. `lines` may name a lasting one.
        with tempfile.TemporaryDirectory() as scratch:
            own = [f"hydra.sweep.dir='{scratch}'", "hydra.mode=MULTIRUN"]
            try:
                batches = self.hydra.multirun(
                    self.config_name, partial(_call, trial), [*own, *lines], with_log_configuration=False
                )
            except HydraException as error:
                raise InputError(f"Cannot start the sweep: {error}") from None
        return [job.return_value for batch in batches or [] for job in batch]

    def complete(self, arguments: Sequence[str]) -> None:
        """Run Hydra's shell tab completion, offering every setting and every recipe name."""
        store = ConfigStore.instance()
        defaults = nested({key: declared.default for key, declared in SETTINGS.items()})
        store.store(_EVERY_KEY, {"defaults": ["_self_", self.config_name], **defaults})
        for name in recipe_names(self.recipes.folders):
            store.store(name, {}, group="recipe", package="_global_")
        try:
            self.hydra.shell_completion(_EVERY_KEY, list(arguments))
        except ValueError as error:
            raise InputError(f'{error}. For bash, run: eval "$(ftpipe -sc install=bash)"') from None
        finally:
            store.repo.pop("recipe", None)


def add_config_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own presets and recipes")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="your own top-level config in that folder")


def combinations(overrides: list[Override]) -> list[list[str]]:
    """Expand a grid sweep into one list of overrides per trial."""
    (trials,) = BasicSweeper.split_arguments(overrides, None)
    return [list(map(requoted, trial)) for trial in trials]


def _call(trial: Callable[[int, list[str]], T], _: DictConfig) -> T:
    hydra = HydraConfig.get()
    return trial(hydra.job.num, list(map(requoted, _plain(hydra.overrides)["task"])))


def _plain(node: Any, **options: Any) -> dict[Any, Any]:
    return cast(dict[Any, Any], OmegaConf.to_container(node, **options))


@contextmanager
def _root_logger_restored() -> Iterator[None]:
    """Remove the logging handler that Hydra adds on each call, which would repeat its output."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


@contextmanager
def _as_input_errors() -> Iterator[None]:
    """Turn errors from Hydra, OmegaConf and YAML into InputError."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        missing = str(error.missing_cfg_file) if isinstance(error, MissingConfigException) else ""
        if package := next((package for name, package in _PLUGINS.items() if name in missing), None):
            raise InputError(
                f"This sweep needs the package {package}, which is missing. Run: pip install {package}"
            ) from None
        cause = str(error).partition("Config search path:")[0].strip()
        raise InputError(f"Cannot compose the config: {cause}") from None
