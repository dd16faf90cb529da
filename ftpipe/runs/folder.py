"""The folder that a run's results go to. It holds its own copies and never depends on the cache."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml

from ftpipe.exporters.format import MODEL_FILE, ExportRecord, format_named
from ftpipe.exporters.table import FORMATS
from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import (
    SCRATCH_SUFFIX,
    clone,
    files_under,
    read_json,
    remove_scratch,
    replacing,
    write_json,
    write_text,
)
from ftpipe.runs.record import RunRecord

if TYPE_CHECKING:
    from typing_extensions import Unpack

FORMAT = 1
RECORD, CONFIG, METRICS = "run.json", "config.yaml", "metrics.jsonl"
TOKENIZER, CHECKPOINT, BEST, REPORT = "tokenizer", "checkpoint", "best_checkpoint", "report.html"


def read_record(folder: Path) -> RunRecord:
    """Return a folder's run.json, or an empty record if it has no readable one."""
    return cast(RunRecord, read_json(folder / RECORD) or {})


def parse_config(text: str) -> dict[str, Any]:
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


class RunFolder:
    def __init__(self, path: Path, digests: Digests, record: RunRecord | None = None) -> None:
        self.path = path
        self.record: RunRecord = {} if record is None else record
        self._digests = digests

    def claim(self, train_key: str, config: dict[str, Any]) -> None:
        """Take the folder for this training run, or refuse if that would overwrite anything else."""
        earlier = read_record(self.path)
        same_run = earlier.get("train_key") == train_key
        if earlier.get("format", FORMAT) != FORMAT and "train_key" in earlier:
            raise InputError(f"{self.path} was written by a newer ftpipe. Upgrade, or choose another output=DIR.")
        if not same_run and not self._holds_no_result(ours="train_key" in earlier):
            held = "another training run" if "train_key" in earlier else "files that ftpipe did not write"
            raise InputError(
                f"The output folder {self.path} holds {held}, and ftpipe never overwrites those. "
                "Choose another output=DIR, leave output unset to get a new folder, or delete this one."
            )
        self.record = earlier if same_run else {}
        self.record.pop("error", None)
        self.update(format=FORMAT, status="running", train_key=train_key, stages={})
        remove_scratch(self.path)
        write_text(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def update(self, **fields: "Unpack[RunRecord]") -> None:
        self.record.update(fields)
        write_json(self.path / RECORD, self.record)

    def write_metrics(self, lines: Iterable[dict[str, Any]]) -> None:
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in lines))

    def append_metrics(self, line: dict[str, Any]) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(line) + "\n")

    def publish(self, source: Path, name: str) -> None:
        """Copy a folder in. One that is there already is repaired file by file, which spares the user's additions."""
        target = self.path / name
        files = [path.relative_to(source) for path in files_under(source)]
        if not target.is_dir():
            with replacing(target) as scratch:
                for file in files:
                    clone(source / file, scratch / file)
                copies = [scratch / file for file in files]
                # Reading the copies now, while they are in memory, keeps the next cached run quick.
                self._digests.of_each(copies)
            return
        for file in files:
            self.publish_file(source / file, f"{name}/{file}")

    def publish_file(self, source: Path, name: str) -> None:
        target = self.path / name
        if not target.is_file() or self._digests.of(target) != self._digests.of(source):
            with replacing(target) as scratch:
                clone(source, scratch)

    def publish_export(self, name: str, source: Path, record: ExportRecord) -> None:
        place = format_named(name).path
        (self.publish if source.is_dir() else self.publish_file)(source, place)
        for path in (self.path / place).glob("*"):
            if MODEL_FILE.fullmatch(path.name) and not (source / path.name).exists():
                path.unlink()
        size = sum(path.stat().st_size for path in (files_under(source) if source.is_dir() else [source]))
        self.record_export(name, {"path": place, "bytes": size, **record})

    def record_export(self, name: str, record: ExportRecord) -> None:
        exports = {**self.record["exports"], name: record}
        self.update(exports={each: exports[each] for each in FORMATS if each in exports})

    def forget_deleted_exports(self) -> None:
        exports = self.record.get("exports", {}).items()
        self.update(exports={name: each for name, each in exports if (self.path / format_named(name).path).exists()})

    def _holds_no_result(self, ours: bool) -> bool:
        """Return whether the folder is empty, or holds a run that ended before its first step."""
        if not self.path.exists():
            return True
        if not self.path.is_dir():
            return False
        return all(
            path.name.endswith(SCRATCH_SUFFIX)
            or (
                ours
                and (
                    path.name in (RECORD, CONFIG, TOKENIZER, REPORT)
                    or (path.name == METRICS and path.stat().st_size == 0)
                )
            )
            for path in self.path.iterdir()
        )
