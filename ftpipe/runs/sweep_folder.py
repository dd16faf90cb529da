"""What a sweep leaves beside its trials: sweep.json, and the link to the winner."""

import os
from pathlib import Path
from typing import Any

from ftpipe.pipeline.files import move, read_json, user_path, write_json
from ftpipe.pipeline.reporting import Reporter
from ftpipe.runs.run import RECORD

SWEEP, BEST_TRIAL = "sweep.json", "best"


def record_sweep(folder: Path, record: dict[str, Any], best: Path | None, reporter: Reporter) -> Path | None:
    """Write the latest sweep's record, and return the link to its winner if there is one."""
    write_json(folder / SWEEP, record)
    link, fresh = folder / BEST_TRIAL, folder / f".{BEST_TRIAL}.{os.getpid()}"
    if link.exists() and not link.is_symlink():
        reporter.warn(f"{link} is not ftpipe's, so it stays. The best trial is {best}.")
        return None
    if best is None:
        link.unlink(missing_ok=True)
        return None
    try:
        fresh.symlink_to(os.path.relpath(best.resolve(), folder.resolve()), target_is_directory=True)
        move(fresh, link)
    except OSError as error:
        reporter.warn(f"Could not link {link} ({error.strerror}). The best trial is {best}.")
        return None
    return link


def sweep_in(name: str) -> dict[str, Any] | None:
    """Return the record of the sweep whose folder this is."""
    folder = user_path(name)
    return None if (folder / RECORD).exists() else read_json(folder / SWEEP)
