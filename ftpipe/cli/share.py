"""Print a recipe that repeats a run on another machine, and checks that it did."""

import shlex
import sys
from typing import Any

from ftpipe.cli.arguments import subcommand_parser
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import nested
from ftpipe.reports.console import Display
from ftpipe.runs.expectations import expectations_of
from ftpipe.runs.recipe import local_files, recipe_of_run
from ftpipe.runs.recipe_yaml import recipe_text
from ftpipe.runs.saved import SavedRun


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("share", __doc__)
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    run = SavedRun.open(parser.parse_args(arguments).run)
    if "training" not in run.record:
        raise InputError(f"{run.path} has not finished training, so there is no result to expect. Finish it first.")
    if run.export_folder != run.path:
        raise InputError(f"A recipe repeats a whole run, not one step. Share {run.path} itself.")
    recipe, record = recipe_of_run(run), run.record
    opening = [f"Run this with: ftpipe +recipe=THIS_FILE (ftpipe {record['versions']['ftpipe']} or later)"]
    if files := local_files(recipe):
        opening.append(f"It needs these beside it: {', '.join(files)}")
    if run.value("model.trust_remote_code"):
        opening.append("The model comes with code of its own. If you trust it, add model.trust_remote_code=true")
    body = recipe_text({**nested(recipe), "expect": expectations_of(record)})
    # Bytes, so that a file is UTF-8 whatever the terminal's encoding.
    sys.stdout.buffer.write((_commented(opening) + body + _commented(_lineage(record))).encode())
    if files:
        Display().info(f"Send {' and '.join(files)} with it.")
    return 0


def _lineage(record: dict[str, Any]) -> list[str]:
    runs = record.get("lineage") or []
    lines = ["", "It builds on these runs, oldest first. To make one, save its recipe here and run its command."]
    for number, run in enumerate(runs, 1):
        command = shlex.join(["ftpipe", f"+recipe={run['run']}.yaml", f"output={run['run']}"])
        facts = f"{run['method']}, {run['objective']}, {run['steps']:,} steps, then {run['relation']}"
        lines += ["", f"{number}. {run['run']} ({facts}): {command}"]
        lines += [f"  {line}" for line in recipe_text(run["recipe"]).splitlines()]
    return lines if runs else []


def _commented(lines: list[str]) -> str:
    """A name with a line break in it stays within the comment."""
    return "".join(f"# {part}".rstrip() + "\n" for line in lines for part in line.splitlines() or [""])
