"""Exports in the cache: an entry for each format, which holds it together with its check."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ftpipe.exporters.checking import FAILED, Check, Reference, is_final
from ftpipe.exporters.format import format_named
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import files_under
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.store import Entry, Work

VERSION = 5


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
        return store.peek(task)[0] == "cached" and self._final_check(task, store.result_of(task)[1]) is not None

    def get_or_build(
        self, name: str, reference: Callable[[], Reference], on_rejected: Callable[[Path, Check], None]
    ) -> Entry:
        """Return a format's entry, whose result is its check. One that fails its check is not cached."""
        each, task, trained, reporter = format_named(name), self._task(name), self._trained, self._reporter

        def checked(path: Path) -> Check:
            with reporter.progress(f"checking {name}"):
                check = each.check(trained, path, reference(), reporter)
            if check["status"] == FAILED:
                on_rejected(path, check)
                raise Rejected(name, check)
            return check

        def build(work: Work) -> Check:
            with reporter.progress(f"writing {name}"), trained.base.watch.reading():
                each.write(trained, work.folder / each.path, reporter)
            return checked(work.folder / each.path)

        entry = self._store.get_or_build(task, build)
        if entry.status != "cached":
            return entry
        if check := self._final_check(task, entry.result):
            return replace(entry, result=check)
        if is_final(check := checked(entry.folder / each.path)):
            self._store.put(["the check of an export", task.key], check)
        return replace(entry, status="ran", reason="its check had lacked memory", result=check)

    def _final_check(self, task: Task, first: Check) -> Check | None:
        """Return the check that was made along with a cached export or, if that lacked memory, a later one."""
        return first if is_final(first) else self._store.get(["the check of an export", task.key])

    def _task(self, name: str) -> Task:
        trained = self._trained
        inputs = {
            "the trained weights": self._weights_key,
            "the generation settings": trained.generation_config(),
            "the tokenizer": digest_of(self._store.digests.of_each(files_under(trained.tokenizer_folder))),
            "the prompt's defaults": [trained.system, trained.template_args, trained.has_tools_as_text],
        }
        return Task("export", VERSION, {"export.formats": name, **format_named(name).spec(trained)}, inputs)
