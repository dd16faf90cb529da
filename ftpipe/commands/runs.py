"""Finding the runs in a folder, and showing how they rank."""

import os
from collections.abc import Iterator
from pathlib import Path

from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.files import read_json
from ftpipe.reports.console import Display, printable
from ftpipe.reports.ranking import Ranking
from ftpipe.reports.reading import RunFiles
from ftpipe.runs.folder import FORMAT, RECORD


def show_ranking(ranking: Ranking, page: str, display: Display) -> None:
    print(printable(ranking.table()), flush=True)
    if ranking.caution:
        display.warn(ranking.caution)
    try:
        display.info(f"The curves are in {ranking.write_page(page)}.")
    except OSError as error:
        display.warn(f"Could not write {page}: {first_line(error)}.")


def runs_under(folder: Path, display: Display) -> Iterator[RunFiles]:
    for place, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # Links are followed only to runs, so that none leads in a circle.
        linked = [path for name in folders if (path := Path(place, name)).is_symlink() and (path / RECORD).exists()]
        for path in [Path(place)] if RECORD in files else linked:
            record = read_json(path / RECORD)
            if record is None or ("train_key" in record and record.get("format") != FORMAT):
                display.warn(f"{path} is left out: its {RECORD} is damaged, or from a newer ftpipe.")
            elif "train_key" in record:
                yield RunFiles.read(path)
