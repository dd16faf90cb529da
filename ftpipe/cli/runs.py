"""Rank the runs in a folder by held-out loss, and write a page with their curves overlaid."""

import json
from pathlib import Path

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.commands.runs import runs_under, show_ranking
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.console import Display
from ftpipe.reports.ranking import Ranking


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("runs", __doc__)
    parser.add_argument("folder", nargs="?", default="runs", metavar="DIR", help="searched at any depth (runs)")
    parser.add_argument("--json", action="store_true", help="print each run's record, with its path")
    options = parser.parse_args(arguments)
    folder, display = Path(options.folder).expanduser(), Display()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder} (looked in {Path.cwd()}). Name the one that holds the runs.")
    ranking = Ranking(list(runs_under(folder, display)), folder)
    if options.json:
        print(json.dumps([{**run.record, "path": str(run.path.absolute())} for run in ranking.runs]))
    elif ranking.runs:
        show_ranking(ranking, "runs.html", display)
    else:
        display.info(f"There are no runs in {folder}.")
    return 0
