"""Writing the recipe that repeats a run on another machine."""

import shlex

from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import nested
from ftpipe.runs.expectations import expectations_of
from ftpipe.runs.recipe import local_files, recipe_of_run, recipe_text
from ftpipe.runs.record import RunRecord
from ftpipe.runs.saved import SavedRun


def share_run(name: str) -> tuple[str, list[str]]:
    """Return the recipe's text, and the local files that must be sent with it."""
    run = SavedRun.open(name)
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
    return _commented(opening) + body + _commented(_lineage(record)), files


def _lineage(record: RunRecord) -> list[str]:
    runs = record.get("lineage") or []
    lines = ["", "It builds on these runs, oldest first. To make one, save its recipe here and run its command."]
    for number, run in enumerate(runs, 1):
        command = shlex.join(["ftpipe", f"+recipe={run['run']}.yaml", f"output={run['run']}"])
        facts = f"{run['method']}, {run['objective']}, {run['steps']:,} steps, then {run['relation']}"
        lines += ["", f"{number}. {run['run']} ({facts}): {command}"]
        lines += [f"  {line}" for line in recipe_text(run["recipe"]).splitlines()]
    return lines if runs else []


def _commented(lines: list[str]) -> str:
    # A name with a line break in it must stay within the comment.
    return "".join(f"# {part}".rstrip() + "\n" for line in lines for part in line.splitlines() or [""])
