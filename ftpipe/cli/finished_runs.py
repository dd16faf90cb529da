"""The subcommands that rank, export and continue stored runs, and the ranking that ends a sweep."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ftpipe.cli.arguments import run_parser, subcommand_parser
from ftpipe.commands.run import run_composed
from ftpipe.config.compose import Composed, MissingValues, compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.layer_merge import Layer
from ftpipe.config.recipe_layers import saved_layer
from ftpipe.config.recipe_safety import as_typed
from ftpipe.open_model import check_overrides, open_run
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.progress import Reporter
from ftpipe.reports.console import Display, printable
from ftpipe.reports.ranking import Ranking
from ftpipe.reports.run_metrics import RunMetrics
from ftpipe.runs.run import FORMAT, RECORD, Run
from ftpipe.runs.shared_recipe import escaped

_STOPPING = {"train.early_stopping", "train.result", "train.best_tolerance"}


def runs(arguments: list[str]) -> int:
    parser = subcommand_parser("runs", "Rank the runs in a folder by held-out loss or score, and draw their curves.")
    parser.add_argument("folder", nargs="?", default="runs", metavar="DIR", help="searched at any depth (runs)")
    parser.add_argument("--json", action="store_true", help="print each run's record, with its path")
    options = parser.parse_args(arguments)
    folder, display = user_path(options.folder), Display()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder} (looked in {Path.cwd()}). Name the one that holds the runs.")
    ranking = Ranking(list(_runs_under(folder, display)), folder)
    if options.json:
        print(json.dumps([{**run.record, "path": str(run.path.absolute())} for run in ranking.runs]))
    elif ranking.runs:
        show_ranking(ranking, "runs.html", display)
    else:
        display.info(f"There are no runs in {folder}.")
    return 0


def show_ranking(ranking: Ranking, page: str, display: Display) -> None:
    print(printable(ranking.table()), flush=True)
    if ranking.conclusion:
        display.info(ranking.conclusion)
    if ranking.caution:
        display.warn(ranking.caution)
    try:
        display.info(f"The curves are in {ranking.write_page(page)}.")
    except OSError as error:
        display.warn(f"Could not write {page}: {first_line(error)}.")


def runs_named(names: Sequence[str], reporter: Reporter) -> list[str]:
    """Expand names into runs. A folder that is not itself a run expands to the finished runs under it."""
    found = []
    for name in names:
        if Run.exists(name) or not user_path(name).is_dir():
            # Any that is missing is reported before the first is evaluated.
            Run.open(name).checkpoint()
            found.append(name)
        elif runs := [run for run in _runs_under(user_path(name), reporter) if "training" in run.record]:
            found += {run.path.resolve(): str(run.path) for run in reversed(runs)}.values()
        else:
            raise InputError(f"{name} is not a run folder, and holds no finished run.")
    return list(dict.fromkeys(found))


def _runs_under(folder: Path, reporter: Reporter) -> Iterator[RunMetrics]:
    for place, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # Links are followed only to runs, so that none leads in a circle.
        linked = [path for name in folders if (path := Path(place, name)).is_symlink() and (path / RECORD).exists()]
        # A sweep's `best` is one of the runs beside it.
        linked = [path for path in linked if not path.resolve().is_relative_to(folder.resolve())]
        for path in [Path(place)] if RECORD in files else linked:
            run = RunMetrics(path)
            if not run.record or ("train_key" in run.record and run.record.get("format") != FORMAT):
                reporter.warn(f"{path} is left out: its {RECORD} is damaged, or from a newer ftpipe.")
            elif "train_key" in run.record:
                yield run


def export(arguments: list[str]) -> int:
    about = "Export a run, or one of its kept checkpoints, again. It needs neither the data nor the cache."
    options = run_parser("export", about, "export.formats=[gguf]").parse_intermixed_args(arguments)
    with open_run(options.run, ["device.fast_paths=false", *options.overrides], ["export"]) as run:
        run.export()
    return 0


def continue_(arguments: list[str]) -> int:
    about = "Train a finished run further, into a new run folder. train.max_steps and train.epochs give the new total."
    options = run_parser("continue", about, "train.max_steps=300").parse_intermixed_args(arguments)
    run, command = Run.open(options.run), shlex.join(["ftpipe", "continue", *arguments])
    is_stopped_trial = run.record.get("status") in ("pruned", "paused") and run.step is None
    composed = _finishing(run, options.overrides) if is_stopped_trial else _continuing(run, options.overrides)
    run_composed(replace(composed, command=command))
    return 0


def _continuing(run: Run, overrides: Sequence[str]) -> Composed:
    """Return the config that continues training from a run's last checkpoint, in a new run folder."""
    # A result that followed from early stopping must follow from it again.
    usual_result = "best" if run.value("train.early_stopping") else "last"
    left_behind = ["until", "train.result"] if run.value("train.result") == usual_result else ["until"]
    # The continued run is given a length, so it does not take over the stopping that was chosen along with one.
    left_behind += run.record.get("chosen", {}).keys() & _STOPPING
    earlier = saved_layer(run, lambda key: key not in left_behind)
    earlier.values["train.continue_from"] = escaped(run.name)
    return replace(_composed(run, overrides, earlier), name=re.sub(r"-[0-9a-f]{8}$", "", run.folder_name))


def _finishing(run: Run, overrides: Sequence[str]) -> Composed:
    """Return the config that resumes a sweep trial that was stopped early, and trains it to its planned end."""
    reads = "engine", "export", "eval.score", "objective.rewards", "until"
    check_overrides(overrides, reads, "a pruned trial, which is finished as planned,")
    layer = saved_layer(run, lambda key: True)
    layer.values["output"] = escaped(str(run.path))
    return _composed(run, overrides, layer)


def _composed(run: Run, overrides: Sequence[str], layer: Layer) -> Composed:
    """Apply overrides to a run's saved settings. Any custom code that the run used must be among the overrides."""
    try:
        return compose(HydraApp(), overrides, base=replace(layer, has_fixed_inputs=True))
    except MissingValues as error:
        own = " ".join(as_typed(key, run.value(key)) for key in error.keys)
        raise InputError(f"{error} A run's folder cannot name code. This run had: {own}") from None
