"""The subcommands that rank, share, export and continue finished runs, and the ranking that ends a sweep."""

import json
import shlex
import sys

from ftpipe.cli.arguments import run_parser, subcommand_parser
from ftpipe.commands.finished_runs import continue_run, rank_runs
from ftpipe.commands.finished_runs import share as recipe_for
from ftpipe.open_model import open_run
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.files import user_path
from ftpipe.reports.console import Display, printable
from ftpipe.reports.ranking import Ranking


def runs(arguments: list[str]) -> int:
    parser = subcommand_parser("runs", "Rank the runs in a folder by held-out loss or score, and draw their curves.")
    parser.add_argument("folder", nargs="?", default="runs", metavar="DIR", help="searched at any depth (runs)")
    parser.add_argument("--json", action="store_true", help="print each run's record, with its path")
    options = parser.parse_args(arguments)
    folder, display = user_path(options.folder), Display()
    ranking = rank_runs(folder, display)
    if options.json:
        print(json.dumps([{**run.record, "path": str(run.path.absolute())} for run in ranking.runs]))
    elif ranking.runs:
        show_ranking(ranking, "runs.html", display)
    else:
        display.info(f"There are no runs in {folder}.")
    return 0


def share(arguments: list[str]) -> int:
    parser = subcommand_parser("share", "Print a recipe that repeats a run or a sweep on another machine.")
    parser.add_argument("run", metavar="RUN", help="a finished run's folder, or a sweep's")
    recipe, files = recipe_for(parser.parse_args(arguments).run)
    # Bytes, so that a file is UTF-8 whatever the terminal's encoding.
    sys.stdout.buffer.write(recipe.encode())
    if files:
        Display().info(f"Send {' and '.join(files)} with it.")
    return 0


def export(arguments: list[str]) -> int:
    about = "Export a run, or one of its kept checkpoints, again. It needs neither the data nor the cache."
    options = run_parser("export", about, "export.formats=[gguf]").parse_intermixed_args(arguments)
    with open_run(options.run, ["device.fast_paths=false", *options.overrides], ["export"]) as run:
        run.export()
    return 0


def continue_(arguments: list[str]) -> int:
    about = "Train a finished run further, into a new run folder. train.max_steps and train.epochs give the new total."
    options = run_parser("continue", about, "train.max_steps=300").parse_intermixed_args(arguments)
    continue_run(options.run, options.overrides, shlex.join(["ftpipe", "continue", *arguments]))
    return 0


def show_ranking(ranking: Ranking, page: str, display: Display) -> None:
    print(printable(ranking.table()), flush=True)
    if ranking.caution:
        display.warn(ranking.caution)
    try:
        display.info(f"The curves are in {ranking.write_page(page)}.")
    except OSError as error:
        display.warn(f"Could not write {page}: {first_line(error)}.")
