"""The folder that a run's results go to. It holds its own copies and never depends on the cache."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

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

FORMAT = 1
RECORD, CONFIG, METRICS = "run.json", "config.yaml", "metrics.jsonl"
TOKENIZER, CHECKPOINT, BEST, REPORT = "tokenizer", "checkpoint", "best_checkpoint", "report.html"


class RunFolder:
    def __init__(self, path: Path, digests: Digests) -> None:
        self.path = path
        self.record: dict[str, Any] = {}
        self._digests = digests

    def claim(self, train_key: str, config: dict[str, Any]) -> None:
        """Take the folder for this training run, or refuse if that would overwrite anything else."""
        earlier = read_json(self.path / RECORD) or {}
        same_run = earlier.get("train_key") == train_key
        if earlier.get("format", FORMAT) != FORMAT and "train_key" in earlier:
            raise InputError(f"{self.path} was written by a newer ftpipe. Upgrade, or choose another output=DIR.")
        if not same_run and not self._holds_no_result(ours="train_key" in earlier):
            held = "another training run" if "train_key" in earlier else "files that ftpipe did not write"
            raise InputError(
                f"The output folder {self.path} holds {held}, and ftpipe never overwrites those. "
                "Choose another output=DIR, leave output unset to get a new folder, or delete this one."
            )
        self.record = {"format": FORMAT, **(earlier if same_run else {})}
        self.record.pop("error", None)
        self.update(status="running", train_key=train_key, stages={})
        remove_scratch(self.path)
        write_text(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def update(self, **facts: Any) -> None:
        self.record.update(facts)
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

    def _holds_no_result(self, ours: bool) -> bool:
        """True of an empty folder, and of a run that ended before its first step."""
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
