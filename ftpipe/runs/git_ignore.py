"""Keeps run folders and sweep folders out of git.

Their files are listed by name, since the user may have made such a folder, or may keep notes in it.
"""

from pathlib import Path

from ftpipe.data.probe_rows import PROBE_IMAGES
from ftpipe.exporters.format import format_named
from ftpipe.exporters.settings import FORMATS
from ftpipe.pipeline.atomic_files import SCRATCH_SUFFIX
from ftpipe.pipeline.git_ignore import keep_out_of_git
from ftpipe.runs.chaining import FOR_CHAINING
from ftpipe.runs.folder_writer import BEST_TRIAL, SWEEP
from ftpipe.runs.run import BEST, CHECKPOINT, CONFIG, LOCKS, METRICS, RECORD, REPORT, SPLIT, TOKENIZER, Run

SUMMARY, SERVER_LOG, SERVER_KEY = "summary.html", "serve.log", "serve.key"
_FOLDERS = (TOKENIZER, CHECKPOINT, BEST, PROBE_IMAGES, LOCKS, "evaluations", FOR_CHAINING, "step-[0-9]*")
_TRACKERS = ("tensorboard", "mlflow", "wandb")
_EDITED = (CONFIG, SPLIT, "doubted_labels.csv")
_JOBS = "jobs/multirun.yaml"
_BESIDE_RUNS = (SWEEP, BEST_TRIAL, "sweep.html", "runs.html", _JOBS, "jobs/[0-9]*/")


def ignore_run(folder: Path) -> None:
    """Keep a run out of git, and the runs that it lies among."""
    _ignore_own_files(folder)
    ignore_runs(folder.absolute().parent)
    if folder.absolute().is_relative_to(usual := Path("runs").absolute()):
        ignore_runs(usual)


def ignore_runs(folder: Path) -> None:
    """Keep `runs/` or a sweep's folder out of git, with the runs in it that no command has opened since."""
    holds_runs = folder.name == "runs" or (folder / SWEEP).is_file() or (folder / _JOBS).is_file()
    if holds_runs and keep_out_of_git(folder, [f"/{name}" for name in _BESIDE_RUNS]):
        for each in (path for path in folder.iterdir() if path.is_dir() and not path.is_symlink()):
            if "train_key" in Run(each).record:
                _ignore_own_files(each)
            else:
                ignore_runs(each)


def _ignore_own_files(folder: Path) -> None:
    exports = [place for each in map(format_named, FORMATS) for place in (each.path, each.card_path) if place]
    edited = [*_EDITED, *(place for place in exports if "/" not in place)]
    names = [RECORD, METRICS, REPORT, SUMMARY, SERVER_LOG, SERVER_KEY]
    names += [f"{name}/" for name in (*_FOLDERS, *_TRACKERS)]
    names += [name + ending for name in edited for ending in ("", ".new", ".old*")]
    keep_out_of_git(folder, [f"/{name}" for name in (*names, f".*{SCRATCH_SUFFIX}")])
