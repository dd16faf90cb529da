"""Saving checkpoints during training: when to save, writing in the background, pruning, and resuming."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import files_under, remove, replacing
from ftpipe.pipeline.reporting import Reporter, duration
from ftpipe.training.checkpoints import (
    HISTORY,
    STEPS_IN_A_FILE,
    TrainingState,
    copy_checkpoint,
    damage_to,
    join_weights,
    read_state,
    write_state,
)
from ftpipe.training.settings import TrainSettings

_LARGEST_SHARE = 0.05


class Saver(Protocol):
    def save(self, folder: Path, in_background: bool = False) -> None:
        """Write a checkpoint's tensors. With `in_background`, return as soon as they are copied."""

    def saved(self, folder: Path, wait: bool) -> dict[str, str] | None:
        """Return None while `save` is still writing, and then the digests of the files that it hashed."""


class _Pending(NamedTuple):
    scratch: Path
    content: dict[str, Any]
    saver: Saver
    spare: int | None
    # Moves the scratch folder into place, or removes it after an error.
    writing: ExitStack


class Checkpoints:
    """The folder of one training's checkpoints, of which the newest `keep` are kept."""

    def __init__(self, folder: Path, keep: int, digests: Digests, reporter: Reporter) -> None:
        self._folder, self._keep, self._digests, self._reporter = folder, keep, digests, reporter
        # The last save's checkpoint, and the digests of its files of older steps.
        self._last: Path | None = None
        self._older: dict[str, str] = {}
        self._pending: _Pending | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08}"

    @property
    def is_saving(self) -> bool:
        return self._pending is not None

    def save(
        self, state: TrainingState, saver: Saver, spare: int | None = None, *, in_background: bool = False
    ) -> None:
        """Save a checkpoint, and prune older ones except for the step `spare`.

        With `in_background`, the checkpoint exists only once `finish` has moved it into place.
        """
        self.finish(wait=True)
        with ExitStack() as writing:
            scratch = writing.enter_context(replacing(self.path(state.step)))
            scratch.mkdir()
            self._write_history(scratch, state.history)
            saver.save(scratch, in_background)
            content = {
                "step": state.step,
                "rows_read": state.rows_read,
                "execution": asdict(state.execution),
                "evaluation_key": state.evaluation_key,
                "loss_scale": state.loss_scale and asdict(state.loss_scale),
            }
            self._pending = _Pending(scratch, content, saver, spare, writing.pop_all())
        self.finish(wait=not in_background)

    def finish(self, *, wait: bool) -> None:
        """Move the checkpoint that is being saved into place, if all its files are written."""
        if (pending := self._pending) is None:
            return
        self._pending = None
        with pending.writing:
            if (written := pending.saver.saved(pending.scratch, wait)) is None:
                self._pending = pending._replace(writing=pending.writing.pop_all())
                return
            for name, digest in written.items():
                self._digests.remember(pending.scratch / name, digest)
            known = written | self._older
            paths = [path for path in files_under(pending.scratch) if path.name not in known]
            files = dict(zip((path.name for path in paths), self._digests.of_each(paths), strict=True))
            write_state(pending.scratch, pending.content, files | known)
        self._last = self.path(pending.content["step"])
        for old in self._all()[: -self._keep]:
            if pending.spare is None or old != self.path(pending.spare):
                remove(old)

    def abandon(self) -> None:
        """Give up a checkpoint that is still being saved."""
        if pending := self._pending:
            self._pending = None
            with suppress(InterruptedError), pending.writing:
                raise InterruptedError

    def newest(self) -> Path | None:
        """Return the newest intact checkpoint. Damaged ones are removed, so that they never displace good ones."""
        for folder in reversed(self._all()):
            damage = damage_to(folder, self._digests)
            if damage is None:
                return folder
            self._reporter.warn(f"The checkpoint {folder} is damaged ({damage}); going back to the one before.")
            remove(folder)
        return None

    def whole(self, step: int) -> Path:
        """Verify a step's checkpoint, join its weights into one file, and return its folder."""
        if damage := damage_to(self.path(step), self._digests):
            raise FtpipeError(
                f"The checkpoint of step {step} is lost ({damage}). Delete {self._folder} to train again."
            )
        return join_weights(self.path(step), self._digests)

    def adopt(self, folder: Path) -> Path | None:
        """Copy in a checkpoint from a run folder if it is intact, so that losing the cache retrains nothing."""
        if damage_to(folder, self._digests):
            return None
        target = self.path(read_state(folder).step)
        with replacing(target) as scratch:
            copy_checkpoint(folder, scratch)
        return target

    def _write_history(self, folder: Path, history: list[dict[str, Any]]) -> None:
        """Write the latest steps' metrics, and hard-link the older files, so that saving never gets slower."""
        for start in range(0, len(history) or 1, STEPS_IN_A_FILE):
            is_older = start + STEPS_IN_A_FILE < len(history)
            path = folder / (f"metrics-{start:09}.jsonl" if is_older else HISTORY)
            if self._last and path.name in self._older:
                # Not every file system has links.
                with suppress(OSError):
                    path.hardlink_to(self._last / path.name)
                    continue
            path.write_bytes("".join(json.dumps(line) + "\n" for line in history[start:][:STEPS_IN_A_FILE]).encode())
            if is_older:
                self._older[path.name] = self._digests.of(path)

    def _all(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"))


class SaveClock:
    """Says when `train.save_minutes` have passed. The default is stretched if saving takes over 5% of the time."""

    def __init__(self, train: TrainSettings, reporter: Reporter, now: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._may_stretch = train.save_minutes * 60, train.save_minutes == TrainSettings.save_minutes
        self._reporter, self._now, self._has_told = reporter, now, False
        # When the last save began, and how long training has waited for it.
        self._began, self._waited = now(), 0.0

    def restart(self) -> None:
        self._began, self._waited = self._now(), 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = self._now()
        yield
        self._waited += self._now() - started

    def is_due(self) -> bool:
        passed = self._now() - self._began
        affordable = self._waited / _LARGEST_SHARE if self._may_stretch else 0.0
        if self._seconds <= passed < affordable and not self._has_told:
            self._has_told = True
            self._reporter.info(
                f"  A checkpoint holds training up for {duration(self._waited)}, so one is saved every "
                f"{duration(affordable)}. Any other train.save_minutes than the default is used as given."
            )
        return passed >= max(self._seconds, affordable)
