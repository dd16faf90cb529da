"""Writes to the output folders of runs and sweeps, without overwriting the user's edits."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from ftpipe.data.probe_rows import PROBE_IMAGES
from ftpipe.exporters.format import MODEL_FILE, ExportRecord, format_named
from ftpipe.exporters.settings import FORMATS
from ftpipe.pipeline.atomic_files import (
    SCRATCH_SUFFIX,
    clone,
    files_under,
    move,
    read_json,
    remove_scratch,
    replacing,
    user_path,
    write_json,
    write_text,
)
from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.locks import locked
from ftpipe.pipeline.progress import Reporter
from ftpipe.runs.record import RunRecord
from ftpipe.runs.run import BEST, CHECKPOINT, CONFIG, FORMAT, LOCKS, METRICS, RECORD, REPORT, SPLIT, TOKENIZER, Run

SWEEP, BEST_TRIAL = "sweep.json", "best"
# What people edit: an export's card, configs, template and Modelfile, and the list of doubted labels.
_EDITABLE_SUFFIXES = (".md", ".json", ".jinja", "", ".csv")


class RunWriter(Run):
    """A run folder that is being written to. Results are copied in, so the folder never depends on the cache."""

    def __init__(
        self, path: Path, digests: Digests, reporter: Reporter, record: RunRecord | None = None, step: int | None = None
    ) -> None:
        super().__init__(path, record, step)
        self._digests, self._reporter = digests, reporter

    def working(self) -> AbstractContextManager[None]:
        """Lock the run folder, so that no other command trains or exports into it at the same time."""
        # The lock is in the run folder, so that it also holds against commands that use another cache.
        return locked(self.path / LOCKS / "work", str(self.path), self._reporter, is_reentrant=True)

    def refuse_others(self, train_key: str, differences: Callable[[], str] = str) -> None:
        """Raise if the folder holds another training run, or files that ftpipe did not write."""
        earlier = Run(self.path).record
        if earlier.get("format", FORMAT) != FORMAT and "train_key" in earlier:
            raise InputError(f"{self.path} was written by a newer ftpipe. Upgrade, or choose another output=DIR.")
        if earlier.get("train_key") != train_key and not self._holds_no_result(ours="train_key" in earlier):
            held = "files that ftpipe did not write"
            if "train_key" in earlier:
                held = "another training run" + (f" ({found})" if (found := differences()) else "")
            raise InputError(
                f"The output folder {self.path} holds {held}, and ftpipe never overwrites those. "
                "Choose another output=DIR, leave output unset to get a new folder, or delete this one."
            )

    def claim(self, train_key: str, config: dict[str, Any]) -> None:
        """Mark the folder as holding this training run, and write its config.yaml."""
        self.refuse_others(train_key)
        with self.changing() as record:
            if record.get("train_key") != train_key:
                self.record = record = RunRecord(written=self._remove_unedited(record.get("written", {})))
            record.pop("error", None)
            record.update(RunRecord(format=FORMAT, status="running", train_key=train_key, stages={}))
        remove_scratch(self.path, is_shared=True)
        self.publish_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), CONFIG)
        for stale in ("config_text", "shown_settings", "values", "started_in"):
            vars(self).pop(stale, None)

    def _remove_unedited(self, written: dict[str, str]) -> dict[str, str]:
        """Remove what a run that never took a step wrote, such as its processor. Return the files that stay."""
        for path in files_under(self.path) if written else []:
            if (digest := written.get(path.relative_to(self.path).as_posix())) and self._digests.of(path) == digest:
                path.unlink()
        return {name: digest for name, digest in written.items() if (self.path / name).exists()}

    def write_metrics(self, lines: Iterable[dict[str, Any]]) -> None:
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in lines))

    def append_metrics(self, line: dict[str, Any]) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(line) + "\n")

    def publish(self, source: Path, name: str) -> None:
        """Copy a file or a folder into the run folder. An existing folder keeps any extra files."""
        target = self.path / name
        paths = files_under(source) if source.is_dir() else [source]
        names = [(name / path.relative_to(source)).as_posix() for path in paths]
        if source.is_dir() and not target.is_dir():
            with replacing(target) as scratch:
                copies = [scratch / path.relative_to(source) for path in paths]
                for path, copy in zip(paths, copies, strict=True):
                    clone(path, copy)
                # Reading the copies now, while they are in memory, keeps the next cached run quick.
                self._digests.of_each(copies)
        files = zip(names, self._digests.of_each(paths), paths, strict=True)
        self._write({name: (digest, partial(clone, path)) for name, digest, path in files})

    def publish_text(self, text: str, name: str) -> None:
        content = text.encode()
        self._write({name: (hashlib.sha256(content).hexdigest(), lambda path: path.write_bytes(content))})

    def _write(self, files: dict[str, tuple[str, Callable[[Path], object]]]) -> None:
        """Write files into the run folder and record their digests. `files` maps name to (digest, writer)."""
        written = Run(self.path).record.get("written", {})
        for name, (digest, write) in files.items():
            if place := self._place_for(name, digest, written.get(name)):
                with replacing(place) as scratch:
                    write(scratch)
        if changed := {name: digest for name, (digest, _) in files.items() if written.get(name) != digest}:
            with self.changing() as record:
                record["written"] = {**record.get("written", {}), **changed}

    def _place_for(self, name: str, wanted: str, written: str | None) -> Path | None:
        """Return where to write a file's new content without losing the user's edits, or None to skip it."""
        # `wanted` is the digest of the new content, and `written` the digest of what ftpipe last wrote to the file.
        target, reporter = self.path / name, self._reporter
        found = self._digests.of(target) if target.is_file() else None
        if found == wanted:
            return None
        if found in (None, written):
            return target
        is_relied_on = name.partition("/")[0] in (CONFIG, TOKENIZER, CHECKPOINT, BEST)
        if not is_relied_on and target.suffix in _EDITABLE_SUFFIXES and written and target.stat().st_size:
            if wanted != written:
                reporter.warn(
                    f"{target} was edited, and stays as it is. What would replace it is in {target.name}.new."
                )
                return target.with_name(f"{target.name}.new")
            reporter.info(f"  {target} was edited, and stays as it is, unchecked. Delete it to have it written again.")
            return None
        # ftpipe relies on this file, or has no digest by which to tell an edit from its own writing.
        names = (target.with_name(f"{target.name}.old{number or ''}") for number in count())
        aside = next(each for each in names if not each.exists())
        move(target, aside)
        if written:
            reporter.warn(f"{target} had changed, and is restored. The changed file is kept as {aside.name}.")
        return target

    def publish_export(self, name: str, source: Path, record: ExportRecord) -> None:
        place = format_named(name).path
        self.publish(source, place)
        for path in (self.path / place).glob("*"):
            if MODEL_FILE.fullmatch(path.name) and not (source / path.name).exists():
                path.unlink()
        size = sum(path.stat().st_size for path in (files_under(source) if source.is_dir() else [source]))
        self.record_export(name, {"path": place, "bytes": size, **record})

    def record_export(self, name: str, record: ExportRecord) -> None:
        with self.changing() as run:
            exports = {**run["exports"], name: record}
            run["exports"] = {each: exports[each] for each in FORMATS if each in exports}

    def forget_deleted_exports(self) -> None:
        with self.changing() as run:
            exports = run.get("exports", {}).items()
            run["exports"] = {name: each for name, each in exports if (self.path / format_named(name).path).exists()}

    def _holds_no_result(self, ours: bool) -> bool:
        """Return whether the folder is empty, or holds a run that ended before its first step."""
        if not self.path.is_dir():
            return not self.path.exists()
        paths = [path for path in self.path.iterdir() if not path.name.endswith(SCRATCH_SUFFIX)]
        paths = [path for path in paths if path.name not in (LOCKS, ".gitignore")]
        if not ours:
            return not paths
        return all(
            path.name.partition(".old")[0] in (RECORD, CONFIG, TOKENIZER, PROBE_IMAGES, REPORT, SPLIT)
            or (path.name == METRICS and path.stat().st_size == 0)
            for path in paths
        )


def record_sweep(folder: Path, record: dict[str, Any], best: Path | None, reporter: Reporter) -> Path | None:
    """Write sweep.json, and link `best` to the first trial of the ranking. Return the link, if one was made."""
    write_json(folder / SWEEP, record)
    link, fresh = folder / BEST_TRIAL, folder / f".{BEST_TRIAL}.{os.getpid()}"
    if link.exists() and not link.is_symlink():
        reporter.warn(f"{link} is not ftpipe's, so it stays. The first trial is {best}.")
        return None
    if best is None:
        link.unlink(missing_ok=True)
        return None
    try:
        fresh.symlink_to(os.path.relpath(best.resolve(), folder.resolve()), target_is_directory=True)
        move(fresh, link)
    except OSError as error:
        reporter.warn(f"Could not link {link} ({error.strerror}). The first trial is {best}.")
        return None
    return link


def sweep_in(name: str) -> dict[str, Any] | None:
    """Return sweep.json's content if `name` is a sweep's folder, and otherwise None."""
    folder = user_path(name)
    return None if (folder / RECORD).exists() else read_json(folder / SWEEP)
