"""Finding the runs in a folder, and ranking them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import Reporter
from ftpipe.reports.ranking import Ranking
from ftpipe.reports.reading import RunMetrics
from ftpipe.runs.run import FORMAT, RECORD, Run


def rank_runs(folder: Path, reporter: Reporter) -> Ranking:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder} (looked in {Path.cwd()}). Name the one that holds the runs.")
    return Ranking(list(_runs_under(folder, reporter)), folder)


def runs_named(names: Sequence[str], reporter: Reporter) -> list[str]:
    """Return the runs that these names mean. A folder stands for its finished runs."""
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
