"""Checking every trial of a sweep before the first one runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from ftpipe.config.compose import compose, for_hydra, merge, vars_used
from ftpipe.config.hydra_app import HydraApp, combinations
from ftpipe.config.launcher import Launcher, plan_launcher
from ftpipe.config.overrides import Typed, parse_overrides
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import user_path
from ftpipe.runs.settings import Config

# The usual ones interpolate what only a running job knows.
_UNUSED_FOLDER = "hydra.sweep.dir=.", "hydra.sweep.subdir=."


@dataclass(frozen=True)
class Sweep:
    # The overrides to hand to Hydra.
    lines: list[str]
    # Typed settings that apply to some trials, and so are no mistake in the others.
    excused: set[str]
    swept_keys: list[str]
    size: int
    launcher: Launcher
    # Whether Optuna picks the trials, in place of taking every combination.
    is_search: bool
    # The parent of the trials' folders.
    folder: Path


def plan_sweep(app: HydraApp, lines: Sequence[str]) -> Sweep:
    typed = parse_overrides(lines, app.parser, sweep=True)
    ours = [override for override in typed if not override.is_for_hydra]
    if deletion := next((override for override in ours if override.parsed.is_delete()), None):
        raise InputError(f"{deletion.line} cannot be used in a sweep. Write {deletion.key}=null or another value.")
    _, sweeper = app.plugin_settings([*_UNUSED_FOLDER, *(override.line for override in typed if override.is_for_hydra)])
    is_search = "optuna" in sweeper["_target_"]
    if sweeper.get("params") or sweeper.get("search_space"):
        raise InputError("hydra.sweeper.params has no effect here. Type the values to sweep as overrides.")

    trials = combinations([_extremes(app, override, is_search) for override in ours])
    excused: set[str] = set()
    for trial in trials:
        merged, _ = merge(app, trial)
        idle = {*merged.inapplicable(), *(key for key in merged.values if key.startswith("vars."))}
        excused |= (set(merged.values) - idle) | set(vars_used(merged))
    configs = [compose(app, trial, excused).config for trial in trials]
    swept = [override.key for override in ours if override.parsed.is_sweep_override()]
    if is_search:
        _check_search(sweeper, swept, configs)
    launcher = plan_launcher(app, [o.line for o in typed if o.is_for_hydra], configs)
    parents = {user_path(config.output or "runs") for config in configs}
    folder = parents.pop() if len(parents) == 1 else Path(os.path.commonpath([each.absolute() for each in parents]))
    size = sweeper["n_trials"] if is_search else len(trials)
    handed = [for_hydra(app, override) for override in typed] + launcher.lines
    return Sweep(handed, excused, swept, size, launcher, is_search, folder)


def _extremes(app: HydraApp, override: Typed, is_search: bool) -> Override:
    """Return the override with the values to check, which for a search's range are its ends."""
    parsed, values = override.parsed, override.value
    if parsed.is_interval_sweep() and not is_search:
        raise InputError(
            f"{override.line} is not a list of values. Write them out, use range(start,stop,step), "
            "or let Optuna pick some with hydra/sweeper=search."
        )
    if parsed.is_interval_sweep() or (is_search and parsed.is_range_sweep()):
        end = values.end if parsed.is_interval_sweep() else values.stop
        return app.parser.parse_override(f"{parsed.get_key_element()}={values.start},{end}")
    return parsed


def _check_search(sweeper: dict[Any, Any], swept: list[str], trials: list[Config]) -> None:
    if not swept:
        raise InputError("The search has nothing to vary. Add a range: 'train.lr=tag(log,interval(1e-5,1e-3))'.")
    if any(config.data.eval_rows == 0 or not config.trains for config in trials):
        raise InputError("A search needs each trial's held-out loss. Remove data.eval_rows=0, or until=.")
    if "minimize" not in str(sweeper["direction"]) or isinstance(sweeper["direction"], list):
        raise InputError(
            "hydra.sweeper.direction must be minimize: a search looks for the lowest held-out loss, or with "
            "eval.select_by=score for the highest score."
        )
    if min(sweeper["n_trials"], sweeper["n_jobs"]) < 1:
        raise InputError("hydra.sweeper.n_trials and n_jobs must be at least 1.")
