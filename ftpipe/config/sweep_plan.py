"""Planning a sweep: checking every trial, and the launcher, before the first trial runs."""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Override, RangeSweep

from ftpipe.config.compose import Composed, compose, for_hydra, merge, recipes_in, vars_used
from ftpipe.config.hydra_app import HydraApp, combinations
from ftpipe.config.layer_merge import Layer
from ftpipe.config.overrides import COMMAND_LINE, ParsedOverride, parse_overrides, quoted
from ftpipe.config.recipe_layers import open_sweep, swept_keys
from ftpipe.config.schema import shortened
from ftpipe.hardware.devices import ACCELERATORS
from ftpipe.hardware.selection import choose_device, usable_cores
from ftpipe.hardware.settings import ONE_TRIAL_AT_A_TIME
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.setting_declarations import Condition, value_of
from ftpipe.pipeline.unused_settings import enforce_facts, refusal
from ftpipe.reports.console import Display
from ftpipe.runs.settings import Config

# Hydra's default folders interpolate values that only a running job has.
_UNUSED_FOLDER = "hydra.sweep.dir=.", "hydra.sweep.subdir=."
_MOST_TRIALS, _CHECKED_SILENTLY = 1000, 100
# Parallel trials on a CPU by default. It is low since each holds its own model in main memory.
_ON_A_CPU = 2
_RANK_BY_SCORE = (
    "To rank them by their answers, add eval.select_by=score and a scorer: eval.score=exact or rouge where the rows "
    "have answers, or your own eval.score=FILE.py:NAME."
)
UNEVEN_TOKENS = (
    "The trials differ in their held-out rows or tokens, so their losses cannot be compared. If the rows differ, give "
    f"all the same data.eval_path. {_RANK_BY_SCORE}"
)
_NO_ACCOUNTING = (
    "This cluster's sacct knows no jobs, as submitit will say now and then. Jobs run as usual, but one that is "
    "cancelled or killed goes unnoticed: if squeue lists none and this command still waits, stop it and run it again."
)


@dataclass(frozen=True)
class Launcher:
    """How a sweep's trials are started: one by one, in parallel on this machine, or as Slurm jobs."""

    # Overrides that go after the user's own.
    lines: list[str]
    # Where submitit keeps each job's logs. None under any other launcher.
    logs: Path | None = None
    warning: str = ""
    # How many trials share this machine at a time.
    at_once: int = 1
    # The cores, and the number of accelerators of each kind, to divide among the trials.
    cores: list[int] = field(default_factory=usable_cores)
    accelerators: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Sweep:
    """A checked sweep, ready to hand to Hydra."""

    # The overrides to hand to Hydra.
    lines: list[str]
    # The overrides that configure Hydra itself.
    launcher_lines: list[str]
    # Each trial's overrides. For a search, these are the ends of its ranges.
    trials: list[list[str]]
    # Typed settings that apply to some trials, and so are no mistake in the others.
    excused: set[str]
    # The keys whose values come from a recipe.
    of_recipe: set[str]
    # Each swept key's values, as they were written.
    params: dict[str, str]
    size: int
    launcher: Launcher
    # Whether Optuna picks the trials, in place of taking every combination.
    is_search: bool
    halving: int | None
    # The parent of the trials' folders.
    folder: Path
    caches: set[Path]
    # The held-out figure that a search optimizes. It is "" if the settings allow none, and then `warning` says why.
    figure: str
    warning: str


def holds_a_sweep(app: HydraApp, lines: Sequence[str]) -> bool:
    """Return whether the overrides select a recipe that defines a sweep, and leave at least one key swept."""
    return bool(swept_keys(_recipe_sweeps(app, parse_overrides(lines, app.parser, sweep=False))))


def first_trial(app: HydraApp, lines: Sequence[str]) -> Composed:
    """Compose a single config to display: the first trial's if the recipe defines a sweep."""
    if not holds_a_sweep(app, lines):
        return compose(app, lines)
    sweep = plan_sweep(app, lines)
    composed = compose(app, sweep.trials[0], sweep.excused, of_recipe=sweep.of_recipe)
    return replace(composed, notes=[f"This is the first of the recipe's {sweep.size:,} trials.", *composed.notes])


def plan_sweep(app: HydraApp, lines: Sequence[str]) -> Sweep:
    typed = parse_overrides(lines, app.parser, sweep=True)
    of_recipe = _recipe_sweeps(app, typed)
    typed += parse_overrides([f"{key}={values}" for key, values in of_recipe.items()], app.parser, sweep=True)
    ours = [override for override in typed if not override.is_for_hydra]
    if deletion := next((override for override in ours if override.parsed.is_delete()), None):
        raise InputError(f"{deletion.line} cannot be used in a sweep. Write {deletion.key}=null or another value.")
    for_launcher = [override.line for override in typed if override.is_for_hydra]
    _, sweeper = app.plugin_settings([*_UNUSED_FOLDER, *for_launcher])
    is_search = "optuna" in sweeper["_target_"]
    if sweeper.get("params") or sweeper.get("search_space"):
        raise InputError("hydra.sweeper.params belongs in a recipe. Here, type the values to sweep as overrides.")

    grid = [_extremes(app, override, is_search) for override in ours]
    if sweeper.get("n_trials", 0) > _MOST_TRIALS:
        raise InputError(f"This search has over {_MOST_TRIALS:,} trials. Lower hydra.sweeper.n_trials.")
    if math.prod(map(_size, grid)) > _MOST_TRIALS:
        fix = "" if is_search else ", or hydra/sweeper=search"
        raise InputError(f"This sweep's values combine to over {_MOST_TRIALS:,} trials. Try fewer values{fix}.")
    trials, excused = combinations(grid), set[str]()
    if len(trials) > _CHECKED_SILENTLY:
        Display().info(f"Checking the settings of {len(trials):,} trials.")
    for trial in trials:
        merged = merge(app, trial, of_recipe)
        idle = merged.inapplicable() | {key for key in merged.values if key.startswith("vars.")}
        excused |= (set(merged.values) - idle) | set(vars_used(merged))
    configs = [compose(app, trial, excused, of_recipe=of_recipe).config for trial in trials]
    params = {each.key: each.line.partition("=")[2] for each in ours if each.parsed.is_sweep_override()}
    if is_search:
        _check_search(sweeper, list(params), configs)
    _check_ranking(configs, is_search)
    figure, warning = _common_figure(configs)
    if warning and (is_search or configs[0].sweep.halving):
        raise InputError(warning)
    launcher = _plan_launcher(app, for_launcher, configs)
    parents = {user_path(config.output or "runs") for config in configs}
    folder = parents.pop() if len(parents) == 1 else Path(os.path.commonpath([each.absolute() for each in parents]))
    return Sweep(
        lines=[for_hydra(app, override) for override in typed] + launcher.lines,
        launcher_lines=for_launcher + launcher.lines,
        trials=trials,
        excused=excused,
        of_recipe=set(of_recipe),
        params=params,
        size=sweeper["n_trials"] if is_search else len(trials),
        launcher=launcher,
        is_search=is_search,
        halving=configs[0].sweep.halving,
        folder=folder,
        caches={user_path(config.cache).absolute() for config in configs if config.cache},
        figure=figure,
        warning=warning,
    )


def _common_figure(configs: list[Config]) -> tuple[str, str]:
    """Return the name of a held-out figure whose meaning no trial's objective changes, or else why there is none."""
    metrics = configs[0].objective.build().metrics
    if configs[0].eval.by_score or not configs[0].trains:
        return "score", ""
    for name in filter(None, [metrics.primary.name, metrics.accuracy]):
        first, *others = (metrics.settings_behind(name, vars(config.objective)) for config in configs)
        if not (uneven := [key for key in first if any(each[key] != first[key] for each in others)]):
            return name, ""
    keys = "objective" if "name" in uneven else ", ".join(f"objective.{key}" for key in uneven)
    return "", (
        f"The trials differ in {keys}, which changes what their held-out {metrics.primary.label} means, "
        f"so it cannot rank them. {_RANK_BY_SCORE}"
    )


def _recipe_sweeps(app: HydraApp, typed: list[ParsedOverride]) -> dict[str, str]:
    """Return the values of each key that the recipes sweep, except keys that are set on the command line."""
    _, layers = recipes_in(app, [each for each in typed if not each.parsed.is_sweep_override()])
    layers.append(Layer(COMMAND_LINE, dict.fromkeys(each.key for each in typed)))
    return {key: values for key, (values, _) in open_sweep(layers).items()}


def _size(override: Override) -> int:
    if not override.is_sweep_override():
        return 1
    # Hydra lists a whole range in order to shuffle it.
    values = cast(RangeSweep, override.value()).range() if override.is_range_sweep() else override.sweep_iterator()
    if not (size := sum(1 for _ in islice(values, _MOST_TRIALS + 1))):
        raise InputError(f"{override.input_line} gives no value to try. Check its ends and its step, or its pattern.")
    return size


def _check_ranking(trials: list[Config], is_search: bool) -> None:
    is_ranked = is_search or any(config.sweep.halving for config in trials)
    for key in ("sweep.halving", "eval.select_by"):
        if is_ranked and len({value_of(config, key) for config in trials}) > 1:
            raise InputError(f"{key} says how the trials are compared, so it must be the same for all. Give one value.")
    if not trials[0].sweep.halving:
        return
    if is_search:
        raise InputError("sweep.halving needs all trials at the start, and a search picks them one by one. Use a grid.")
    if len(trials) == 1:
        raise refusal("sweep.halving", Condition("several trials", "on one trial", "add values to try"))
    _require_held_out_loss("sweep.halving", trials)


def _require_held_out_loss(subject: str, trials: list[Config]) -> None:
    if any(config.data.eval_rows == 0 or not config.trains for config in trials):
        raise InputError(f"{subject} needs each trial's held-out loss. Remove data.eval_rows=0, or until=.")


def _extremes(app: HydraApp, override: ParsedOverride, is_search: bool) -> Override:
    """Replace a hyperparameter search's range with its two endpoints, so that only those need validating."""
    parsed, values = override.parsed, override.value
    if parsed.is_range_sweep() and not (values.step and all(map(_is_finite, (values.start, values.stop, values.step)))):
        raise InputError(
            f"{shortened(override.line)} has no end. A range takes finite numbers, and a step other than 0."
        )
    if parsed.is_interval_sweep() and not is_search:
        raise InputError(
            f"{override.line} is not a list of values. Write them out, use range(start,stop,step), "
            "or let Optuna pick some with hydra/sweeper=search."
        )
    # A search picks from a shuffled range as from a list.
    if parsed.is_interval_sweep() or (is_search and parsed.is_range_sweep() and not values.shuffle):
        end = values.end if parsed.is_interval_sweep() else values.stop
        if values.start > end:
            raise InputError(f"{shortened(override.line)} gives no value to try. Put the lower end first.")
        return app.parser.parse_override(f"{parsed.get_key_element()}={values.start},{end}")
    return parsed


def _is_finite(number: float) -> bool:
    # math.isfinite fails on an integer that no float can hold.
    return abs(number) <= sys.float_info.max


def _check_search(sweeper: dict[Any, Any], swept: list[str], trials: list[Config]) -> None:
    if not swept:
        raise InputError("The search has nothing to vary. Add a range: 'train.lr=tag(log,interval(1e-5,1e-3))'.")
    _require_held_out_loss("A search", trials)
    if "minimize" not in str(sweeper["direction"]) or isinstance(sweeper["direction"], list):
        raise InputError(
            "hydra.sweeper.direction must be minimize: a search looks for the lowest held-out loss, or with "
            "eval.select_by=score for the highest score."
        )
    if sweeper["storage"] and version("optuna").startswith("2.") and not version("sqlalchemy").startswith("1."):
        raise InputError(
            "hydra.sweeper.storage cannot be used: Hydra's sweeper needs Optuna 2, whose storage needs SQLAlchemy 1. "
            "Remove it, since the same command finds its earlier trials in the cache, or pip install 'sqlalchemy<2'."
        )
    if min(sweeper["n_trials"], sweeper["n_jobs"]) < 1:
        raise InputError("hydra.sweeper.n_trials and n_jobs must be at least 1.")


def _plan_launcher(app: HydraApp, lines: Sequence[str], trials: Sequence[Config]) -> Launcher:
    # The nodes read their work from this folder, so it goes beside the results, which they must reach anyway.
    folder = user_path(trials[0].output or "runs").absolute() / "jobs"
    lasting = [f"hydra.sweep.dir={quoted(str(folder))}", "hydra.sweep.subdir=."]
    settings, _ = app.plugin_settings([*lasting, *lines])
    if "joblib" in settings["_target_"]:
        return _parallel_launcher(settings["n_jobs"], trials)
    if "submitit_folder" not in settings:
        return Launcher([])
    tasks = settings["nodes"] * settings["tasks_per_node"]
    if tasks > 1 and not all(config.engine.is_distributed for config in trials):
        raise InputError(
            f"hydra.launcher.nodes and tasks_per_node ask for {tasks} tasks, but engine=single uses one. "
            "Add engine=ddp, or ask for one task."
        )
    if settings.get("signal_delay_s", 0) >= settings["timeout_min"] * 60:
        raise InputError(
            f"hydra.launcher.timeout_min={settings['timeout_min']} leaves no time to train, since a job stops "
            f"signal_delay_s={settings['signal_delay_s']} seconds early. Raise the first or lower the second."
        )
    is_slurm = settings["_target_"].endswith("SlurmLauncher")
    if is_slurm and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError(
            "Slurm's sbatch and srun are not on the PATH. Run this on the cluster's login node, "
            "or try it here with hydra/launcher=submitit_local."
        )
    unset = [line for line in lasting if not any(own.startswith(line.partition("=")[0]) for own in lines)]
    logs = Path(settings["submitit_folder"].replace("%j", "JOB_ID"))
    return Launcher(unset, logs, _NO_ACCOUNTING if is_slurm and _lacks_accounting() else "")


def _lacks_accounting() -> bool:
    """Return whether Slurm's sacct cannot report on jobs, which submitit relies on."""
    if not shutil.which("sacct"):
        return True
    return b"storage is disabled" in subprocess.run(["sacct", "--jobs=1"], capture_output=True).stderr


def _parallel_launcher(asked: int, trials: Sequence[Config]) -> Launcher:
    """Decide how many trials can run at once on this machine, each with its own cores or accelerators."""
    for config in trials:
        enforce_facts(config, {ONE_TRIAL_AT_A_TIME: False})
    if any(config.engine.nodes > 1 for config in trials):
        raise InputError("Parallel trials share one machine. For several nodes, use hydra/launcher=slurm.")
    devices = [choose_device(settings, must_exist=False) for settings in {config.device for config in trials}]
    found = {device.kind: device.count for device in devices if device.count}
    shared = ((ACCELERATORS[kind].noun, number) for kind, number in found.items())
    unit, units = next(shared, ("core", len(usable_cores())))
    most = max(units // max(config.engine.processes_per_node or 1 for config in trials), 1)
    if asked == 0 or asked > most:
        raise InputError(
            f"hydra.launcher.n_jobs={asked} must be from 1 to {most}, since trials share no {unit} and this machine "
            f"has {count(units, unit)}."
        )
    at_once = asked if asked > 0 else most if found else min(most, _ON_A_CPU)
    # After some cached trials, joblib would hand one process several at a time.
    lines = [f"hydra.launcher.n_jobs={at_once}", "hydra.launcher.batch_size=1"]
    return Launcher(lines, at_once=at_once, accelerators=found)
