"""Print a recipe that repeats a run or a sweep on another machine."""

import sys
from typing import Any

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.config.recipe_safety import as_typed
from ftpipe.config.schema import GROUPS, LINKS, SETTINGS
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.setting_declarations import by_key, nested
from ftpipe.pipeline.unused_settings import SELECTORS
from ftpipe.reports.console import Display
from ftpipe.runs.folder_writer import sweep_in
from ftpipe.runs.reproduction_check import expectations_of
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config
from ftpipe.runs.shared_recipe import local_files, recipe_of_run, recipe_text, relocate_files
from ftpipe.scorers.rewards import names_functions, without_folders

Flat = dict[str, Any]


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("share", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run's folder, or a sweep's")
    recipe, files = shared_recipe(parser.parse_args(arguments).run)
    # Bytes, so that a file is UTF-8 whatever the terminal's encoding.
    sys.stdout.buffer.write(recipe.encode())
    if files:
        Display().info(f"Send {' and '.join(files)} with it.")
    return 0


def shared_recipe(name: str) -> tuple[str, list[str]]:
    """Return the text of a recipe that repeats a run or a sweep, and the local files that must be sent with it."""
    if sweep := sweep_in(name):
        runs = [Run.open(str(user_path(name) / each)) for each in sweep["trials"]]
        run, (tree, files) = runs[0], _of_sweep(sweep, runs)
    else:
        run = Run.open(name)
        if "training" not in run.record:
            raise InputError(f"{run.path} has not finished training, so there is no result to expect. Finish it first.")
        if run.export_folder != run.path:
            raise InputError(f"A recipe repeats a whole run, not one step. Share {run.path} itself.")
        recipe, files = _with_lineage(run)
        tree = {**nested(recipe), "expect": expectations_of(run.record)}
    opening = [f"Run this with: ftpipe +recipe=THIS_FILE (ftpipe {version_of('ftpipe')} or later)"]
    if files:
        opening.append(f"It needs these beside it: {', '.join(files)}")
    if names_functions(rewards := run.value("objective.rewards")):
        typed = as_typed("objective.rewards", without_folders(rewards))
        opening.append(f"A recipe cannot name code. Get the rewards' files too and, if you trust them, add {typed}")
    if run.value("model.trust_remote_code"):
        opening.append("The model comes with code of its own. If you trust it, add model.trust_remote_code=true")
    # A name with a line break in it must stay within the comment.
    comments = "".join(f"# {part}".rstrip() + "\n" for line in opening for part in line.splitlines())
    return comments + recipe_text(tree), files


def _with_lineage(run: Run) -> tuple[Flat, list[str]]:
    """Return a recipe that reproduces a run and the runs that it started from, plus the local files needed."""
    lineage = run.record.get("lineage") or []
    recipes = [*(by_key(each["recipe"], Config) for each in lineage), recipe_of_run(run)]
    contents = [*(each.get("data_fingerprint") for each in lineage), run.record["data_fingerprint"]]
    starts_from_a_run = False
    for earlier, recipe in zip(lineage, recipes[1:], strict=True):
        recipe.pop("train.continue_from", None)
        starts_from_a_run |= earlier["relation"] == "chained"
        if starts_from_a_run:
            recipe.pop("model.name", None)
    files = _distinct_files(recipes, contents, [each["run"] for each in lineage])
    for earlier, own, recipe in zip(lineage, recipes, recipes[1:], strict=False):
        link = "model.recipe" if earlier["relation"] == "chained" else "train.continue_recipe"
        recipe[link] = {**nested(own), **({"step": earlier["steps"]} if earlier["is_kept_step"] else {})}
    return recipes[-1], files


def _distinct_files(recipes: list[Flat], contents: list[Any], runs: list[str]) -> list[str]:
    """List the local files that the recipes use, giving clashing data file names a subfolder per run."""
    files: dict[str, Any] = {}
    for recipe, content, run in reversed([*zip(recipes, contents, [*runs, ""], strict=True)]):
        own = local_files({"data.path": recipe.get("data.path")})
        if content and any(files.get(name) not in (None, content) for name in own):
            relocate_files(recipe, run)
        files = {name: content if name in own else None for name in local_files(recipe)} | files
    return list(files)


def _of_sweep(sweep: dict[str, Any], runs: list[Run]) -> tuple[dict[str, Any], list[str]]:
    """Return a sweep's recipe (the swept values and the settings common to all trials) and its local files."""
    recipes, files = zip(*map(_with_lineage, runs), strict=True)
    params: dict[str, Any] = {}
    for key, written in sweep["params"].items():
        selector = next((each for each in SELECTORS if each.startswith(f"{key}.")), key)
        if selector not in SETTINGS or not SETTINGS[selector].rules.in_recipes or key in LINKS:
            raise InputError(
                f"This sweep varies {key}, which a shared recipe cannot hold, since it has the values that result. "
                "Sweep the settings themselves, or share one trial."
            )
        # As the recipes name them: a file without its folder.
        tried = list({str(each[selector]): each[selector] for each in recipes if selector in each}.values())
        is_file = key not in GROUPS and any(local_files({key: each}) for each in tried)
        params[key] = tried if is_file else written
    keys = dict.fromkeys(key for each in recipes for key in each)
    values = {key: [each[key] for each in recipes if key in each] for key in keys}
    common = {key: own[0] for key, own in values.items() if own.count(own[0]) == len(own) and key not in params}
    # One model's revision is not another's.
    common = {
        key: value
        for key, value in common.items()
        if SETTINGS[key].rules.describes not in params or len(values[key]) == len(recipes)
    }
    sweeper = {"params": params, **({"n_trials": sweep["n_trials"]} if sweep["is_search"] else {})}
    tree = {"defaults": [{"override /hydra/sweeper": "search"}]} if sweep["is_search"] else {}
    tree |= nested(common | ({"sweep.halving": sweep["halving"]} if sweep["halving"] else {}))
    return {**tree, "hydra": {"sweeper": sweeper}}, list(dict.fromkeys(name for own in files for name in own))
