"""Builds, verifies and caches exports, and checks that the disk has room for them."""

import math
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ftpipe.exporters.format import ExportInputs, format_named
from ftpipe.exporters.logit_check import FAILED, Check, Reference, is_final
from ftpipe.models.files import ModelFiles
from ftpipe.models.loading import explain_model_failures
from ftpipe.pipeline.cache_store import Entry, Task, Work
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.progress import Reporter, size

VERSION = 7


class Rejected(FtpipeError):
    def __init__(self, name: str, check: Check) -> None:
        super().__init__(f"The {name} export failed its check: {check['reason'].rstrip('.')}.")
        self.name, self.check = name, check


class CachedExports:
    def __init__(self, trained: ExportInputs, weights_key: str, reporter: Reporter) -> None:
        self._trained, self._weights_key, self._reporter = trained, weights_key, reporter
        self._store = trained.base.store

    def is_done(self, name: str) -> bool:
        store, task = self._store, self._task(name)
        return store.peek(task)[0] == "cached" and self._final_check(task, store.recorded(task)) is not None

    def get_or_build(
        self, name: str, reference: Callable[[], Reference], on_rejected: Callable[[Path, Check], None]
    ) -> Entry:
        """Return the cached export in this format, or else write and verify it. Failed exports are not cached."""
        export, task, trained, reporter = format_named(name), self._task(name), self._trained, self._reporter

        def checked(path: Path) -> Check:
            with reporter.progress(f"checking {name}"):
                check = export.check(trained, path, reference(), reporter)
            if check["status"] == FAILED:
                on_rejected(path, check)
                raise Rejected(name, check)
            return check

        def build(work: Work) -> Check:
            with reporter.progress(f"writing {name}"), trained.base.watch.reading():
                export.write(trained, work.folder / export.path, reporter)
            return checked(work.folder / export.path)

        entry = self._store.get_or_build(task, build)
        if entry.status != "cached":
            return entry
        if check := self._final_check(task, entry.result):
            return replace(entry, result=check)
        if is_final(check := checked(entry.folder / export.path)):
            self._store.put(["the check of an export", task.key], check)
        return replace(entry, status="ran", reason="its check had lacked memory", result=check)

    def _final_check(self, task: Task, first: Check) -> Check | None:
        """Return a cached export's verification result, or None if verifying it has always run out of memory."""
        return first if is_final(first) else self._store.get(["the check of an export", task.key])

    def _task(self, name: str) -> Task:
        trained = self._trained
        inputs = {
            "the trained weights": self._weights_key,
            "the generation settings": trained.generation_config(),
            "the tokens that answers may hold": trained.answers.ordinary_tokens,
            **trained.prompt_inputs(),
        }
        return Task("export", VERSION, {"export.formats": name, **format_named(name).spec(trained)}, inputs)


def mergeable_parameters(base: ModelFiles, trust_remote_code: bool, reporter: Reporter) -> int:
    """Return the base model's parameter count. Raise if an adapter cannot be merged into its weight files."""

    def measure() -> dict[str, int]:
        import torch

        from ftpipe.weights.base_weights import BaseWeights

        with explain_model_failures(base.name):
            weights = BaseWeights.of(base, trust_remote_code, [], torch.float32, reporter)
        return {"parameters": sum(map(math.prod, weights.stored.shapes.values()))}

    question = {"parameters to merge": base.weights_digest, "transformers": version_of("transformers")}
    return int(base.store.memoize(question, measure)["parameters"])


def check_disk_space(needs: list[tuple[Path, int]]) -> None:
    """Raise if a disk has less free space than these (folder, bytes) pairs need. The folders need not exist."""
    disks = [(nearest_existing(folder), amount) for folder, amount in needs]
    totals: Counter[int] = Counter()
    for place, amount in disks:
        totals[place.stat().st_dev] += amount
    for place, _ in disks:
        needed, free = totals[place.stat().st_dev], shutil.disk_usage(place).free
        if needed > free:
            raise InputError(
                f"The exports need {size(needed)} on the disk of {place}, which has {size(free)} free. "
                "Free some space, point cache= and output= at a larger disk, or name fewer export.formats."
            )


def nearest_existing(folder: Path) -> Path:
    return next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())
