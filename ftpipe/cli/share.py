"""Print a recipe that repeats a run or a sweep on another machine."""

import sys
from glob import has_magic
from pathlib import Path
from typing import Any

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.config.recipe_safety import as_typed
from ftpipe.config.schema import GROUPS, LINKS, SETTINGS
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.setting_declarations import nested
from ftpipe.pipeline.unused_settings import SELECTORS
from ftpipe.reports.console import Display
from ftpipe.runs.folder_writer import sweep_in
from ftpipe.runs.reproduction_check import expectations_of
from ftpipe.runs.run import Run
from ftpipe.runs.shared_recipe import PATH_KEYS, Recipe, local_recipes, recipe_text, with_portable_paths
from ftpipe.scorers.rewards import names_functions, without_folders


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("share", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run's folder, or a sweep's")
    name, display = parser.parse_args(arguments).run, Display()
    sweep = sweep_in(name)
    runs = [Run.open(str(user_path(name) / each)) for each in sweep["trials"]] if sweep else [_finished_run(name)]
    # Where the model is swept, each trial has another lineage, so its earlier runs are sent as folders.
    is_inline = not (sweep and sweep["params"].keys() & LINKS.values())
    chains = [_recipes_of(run) if is_inline else local_recipes(run)[-1:] for run in runs]
    portable, files = with_portable_paths([recipe for chain in chains for recipe in chain])
    in_order = iter(portable)
    recipes = [_linked([next(in_order) for _ in chain], run) for chain, run in zip(chains, runs, strict=True)]
    if sweep:
        tree = _of_sweep(sweep, runs, recipes)
    else:
        tree = {**nested(recipes[0]), "expect": expectations_of(runs[0].record)}
    # Bytes, so that a file is UTF-8 whatever the terminal's encoding.
    sys.stdout.buffer.write((_opening(runs, list(files)) + recipe_text(tree)).encode())
    if files:
        display.info(f"Send {' and '.join(_to_send(*each) for each in files.items())} with it.")
    if any(recipe.get("data.system") for recipe in portable):
        display.warn("The recipe holds a system prompt (data.system), which whoever gets it can read.")
    return 0


def _finished_run(name: str) -> Run:
    run = Run.open(name)
    if "training" not in run.record:
        raise InputError(f"{run.path} has not finished training, so there is no result to expect. Finish it first.")
    if run.export_folder != run.path:
        raise InputError(f"A recipe repeats a whole run, not one step. Share {run.path} itself.")
    return run


def _to_send(name: str, path: Path) -> str:
    """Name a file for its sender: also by its place here, unless its name in the recipe leads there."""
    if not (path.exists() or has_magic(name)):
        return f"{name} (as it was in training; it has been replaced or moved since)"
    return name if Path(name).absolute() == path or not path.exists() else f"{path} (as {name})"


def _opening(runs: list[Run], files: list[str]) -> str:
    """Return the comments that tell whoever gets the recipe what else it takes."""
    lines = [f"Run this with: ftpipe +recipe=THIS_FILE (ftpipe {version_of('ftpipe')} or later)"]
    if files:
        lines.append(f"It needs these beside it: {', '.join(files)}")
    if any(run.record.get("rows_with_images") and not run.value("data.images_dir") for run in runs):
        lines.append("The rows' images must lie where the rows say, starting from their file's folder.")
    if names_functions(rewards := runs[0].value("objective.rewards")):
        typed = as_typed("objective.rewards", without_folders(rewards))
        lines.append(f"A recipe cannot name code. Get the rewards' files too and, if you trust them, add {typed}")
    if runs[0].value("model.trust_remote_code"):
        lines.append("The model comes with code of its own. If you trust it, add model.trust_remote_code=true")
    # A name with a line break in it must stay within the comment.
    return "".join(f"# {part}".rstrip() + "\n" for line in lines for part in line.splitlines())


def _recipes_of(run: Run) -> list[Recipe]:
    """Return the recipes of a run's lineage and its own, without the paths by which each names the one before."""
    recipes, starts_from_a_run = local_recipes(run), False
    for earlier, recipe in zip(run.record.get("lineage") or [], recipes[1:], strict=True):
        recipe.pop("train.continue_from", None)
        starts_from_a_run |= earlier["relation"] == "chained"
        if starts_from_a_run:
            recipe.pop("model.name", None)
    return recipes


def _linked(recipes: list[Recipe], run: Run) -> Recipe:
    """Return the last of a run's recipes, in which each holds the one before it inline."""
    for earlier, own, recipe in zip(run.record.get("lineage") or [], recipes, recipes[1:], strict=False):
        link = "model.recipe" if earlier["relation"] == "chained" else "train.continue_recipe"
        recipe[link] = {**nested(own), **({"step": earlier["steps"]} if earlier["is_kept_step"] else {})}
    return recipes[-1]


def _of_sweep(sweep: dict[str, Any], runs: list[Run], recipes: list[Recipe]) -> dict[str, Any]:
    """Return a sweep's recipe: the swept values, and the settings common to all trials."""
    params = {key: _swept_values(key, written, recipes) for key, written in sweep["params"].items()}
    given = {key for run in runs for key in run.record.get("identity", {}).get("given", [])}
    common = {}
    for key in dict.fromkeys(key for each in recipes for key in each if key not in params):
        # A trial to which the setting does not apply has no say.
        trials = zip(recipes, runs, strict=True)
        values = [own.get(key) for own, run in trials if key in own or (key in run.values and run.value(key) is None)]
        # One model's revision is not another's.
        is_of_a_swept_key = SETTINGS[key].rules.describes in params
        if values.count(values[0]) == len(recipes if is_of_a_swept_key else values):
            common[key] = values[0]
        elif key in (*given, *PATH_KEYS, *LINKS) and not (is_of_a_swept_key or _follows_the_sweep(key, params)):
            raise InputError(
                f"The trials differ in {key}, which is not swept itself, and a shared recipe holds one value for it. "
                "Share one trial."
            )
    sweeper = {"params": params, **({"n_trials": sweep["n_trials"]} if sweep["is_search"] else {})}
    tree = {"defaults": [{"override /hydra/sweeper": "search"}]} if sweep["is_search"] else {}
    tree |= nested(common | ({"sweep.halving": sweep["halving"]} if sweep["halving"] else {}))
    return {**tree, "hydra": {"sweeper": sweeper}}


def _follows_the_sweep(key: str, params: dict[str, Any]) -> bool:
    """Return whether the swept values give each trial its own value of a setting again."""
    section = key.partition(".")[0]
    # A run that starts from another inherits the format of its rows.
    return (key in SELECTORS and section in params) or ("model.name" in params and section in ("data", "model"))


def _swept_values(key: str, written: str, recipes: list[Recipe]) -> Any:
    """Return a swept key's values: as they were written, unless they mean something only on this machine."""
    selector = next((each for each in SELECTORS if each.startswith(f"{key}.")), key)
    if selector not in SETTINGS or not SETTINGS[selector].rules.in_recipes or key in LINKS:
        raise InputError(
            f"This sweep varies {key}, which a shared recipe cannot hold, since it has the values that result. "
            "Sweep the settings themselves, or share one trial."
        )
    if SETTINGS[selector].rules.runs_code and ".py:" in written:
        raise InputError(f"This sweep varies {key} among functions, and a recipe cannot name code. Share one trial.")
    if key in GROUPS or not (key in PATH_KEYS or "${" in written):
        return written
    tried = {str(each.get(key)): each.get(key) for each in recipes if key in each or SETTINGS[key].default is None}
    return [tried[text] for text in sorted(tried)]
