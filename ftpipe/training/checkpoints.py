"""Checkpoints in a form that belongs to no backend: safetensors by parameter name, and JSON."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ftpipe.pipeline.digests import Digests, digest_of, write_hashed
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.files import clone, files_under, read_json, remove, replacing, write_json
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.store import Store, Work
from ftpipe.training.batching.plan import ExecutionOptions
from ftpipe.training.loss_scale import LossScale
from ftpipe.training.saved_tensors import SavedTensors, parts_of

# Format 2 holds the history's older steps in files of their own, and format 3 the tensors in a part for each rank,
# or other values than these. A checkpoint has the lowest that describes it.
FORMATS = (1, 2, 3)
_BEFORE_FORMAT_3 = [("checkpointed_share", 1.0), ("offloads_activations", False)]
_STEPS_IN_A_FILE = 1000
WEIGHTS, OPTIMIZER, STATE, HISTORY = "weights.safetensors", "optimizer.safetensors", "state.json", "metrics.jsonl"


@dataclass
class TrainingState:
    step: int
    rows_read: int
    execution: ExecutionOptions
    # Which evaluation rows the history's eval_loss values belong to.
    evaluation_key: str | None
    history: list[dict[str, Any]]
    # In fp16 only.
    loss_scale: LossScale | None = None

    def for_evaluation(self, key: str | None, scorer: str | None) -> None:
        """Forget the held-out figures of other rows, and the scores of another scorer."""
        for line in self.history:
            is_stale = "eval_scorer" in line and line["eval_scorer"] != scorer
            if key != self.evaluation_key or is_stale:
                stale = "eval_" if key != self.evaluation_key else "eval_score"
                for name in [name for name in line if name.startswith(stale)]:
                    del line[name]
        self.evaluation_key = key


def read_state(folder: Path) -> TrainingState:
    saved = json.loads((folder / STATE).read_bytes())
    execution = ExecutionOptions(**{**saved["execution"], "fast_paths": tuple(saved["execution"]["fast_paths"])})
    files = [*sorted(folder.glob("metrics-*.jsonl")), folder / HISTORY]
    history = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    scale = LossScale(**saved["loss_scale"]) if saved.get("loss_scale") else None
    return TrainingState(saved["step"], saved["rows_read"], execution, saved["evaluation_key"], history, scale)


def recorded_digests(folder: Path) -> dict[str, str]:
    """Return the digests of a checkpoint's files, as they were when it was saved."""
    return dict(json.loads((folder / STATE).read_bytes())["files"])


def digests_as_saved(folder: Path) -> dict[str, str]:
    """Return them as they were before any parts were joined. Keys hold these, so that joining changes none."""
    saved = read_json(folder / STATE) or {}
    return dict(saved.get("files_as_saved") or saved.get("files", {}))


def digest_of_parts(folder: Path) -> str | None:
    """Return what stands for the weights' digest, where they were saved in parts."""
    files = digests_as_saved(folder)
    return (
        digest_of({name: each for name, each in files.items() if name.startswith("weights-")})
        if (files and WEIGHTS not in files)
        else None
    )


def copy_checkpoint(folder: Path, target: Path) -> None:
    for name in (Path(each).name for each in (*recorded_digests(folder), STATE)):
        clone(folder / name, target / name)


def damage_to(folder: Path, digests: Digests) -> str | None:
    saved = read_json(folder / STATE) or {}
    if saved.get("digest") != digest_of({name: value for name, value in saved.items() if name != "digest"}):
        return f"{STATE} is unreadable or has changed"
    if saved["format"] not in FORMATS:
        raise InputError(f"The checkpoint {folder} was written by a newer ftpipe. Upgrade to continue from it.")
    return digests.mismatch(folder, saved["files"])


def check_tensors(folder: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse a checkpoint whose weights have other names or shapes than those that the model trains."""
    saved = {name: shape for name, (_, shape) in SavedTensors(folder / WEIGHTS).kinds.items()}
    own = {name: list(shape) for name, shape in shapes.items()}
    for name in sorted(saved.keys() | own.keys()):
        if saved.get(name) != own.get(name):
            raise InputError(
                f"The checkpoint {folder} does not fit the model as it is set up now: {name} is "
                f"{saved.get(name, 'missing')} there, and {own.get(name, 'not trained')} here. "
                "Use the model, the method and the chat template that it was trained with."
            )


def with_joined_weights(folder: Path, store: Store) -> Path:
    """Return a checkpoint with its weights in one file. One that has them in parts is joined in a cached copy."""
    if WEIGHTS in (recorded := recorded_digests(folder)):
        return folder

    def build(work: Work) -> dict[str, Any]:
        copy_checkpoint(folder, work.folder)
        _join_weights(work.folder, store.digests)
        return {}

    return store.get_or_build(Task("joined", 1, {}, {"the checkpoint": recorded}), build, says_why=False).folder


def _join_weights(folder: Path, digests: Digests) -> Path:
    """Put the weights' parts into the one file that exports read. The optimizer's stay as they are."""
    saved, parts = json.loads((folder / STATE).read_bytes()), parts_of(folder / WEIGHTS)
    if WEIGHTS not in saved["files"]:
        with replacing(folder / WEIGHTS) as scratch:
            digest = write_hashed(scratch, SavedTensors(folder / WEIGHTS).as_one_file())
        digests.remember(folder / WEIGHTS, digest)
        saved["files_as_saved"] = saved.pop("files")
        others = {name: each for name, each in saved["files_as_saved"].items() if folder / name not in parts}
        _write_state(
            folder, {name: each for name, each in saved.items() if name != "digest"}, others | {WEIGHTS: digest}
        )
    for part in parts:
        remove(part)
    return folder


def _write_state(folder: Path, content: dict[str, Any], files: dict[str, str]) -> None:
    execution = {name: each for name, each in content["execution"].items() if (name, each) not in _BEFORE_FORMAT_3}
    is_third = OPTIMIZER not in files or any(name in execution for name, _ in _BEFORE_FORMAT_3)
    version = 3 if is_third else 2 if any(name.startswith("metrics-") for name in files) else 1
    content = {**content, "execution": execution, "format": version, "files": files}
    write_json(folder / STATE, {**content, "digest": digest_of(content)})


class Saver(Protocol):
    def save(self, folder: Path, in_background: bool = False) -> None:
        """Write a checkpoint's tensors. `in_background`, it may return as soon as it has a copy of them."""

    def saved(self, folder: Path, wait: bool) -> dict[str, str] | None:
        """Return None while that goes on, and then the digests of those files that were hashed as they were written."""


class _Pending(NamedTuple):
    scratch: Path
    content: dict[str, Any]
    saver: Saver
    spare: int | None
    # Moves the scratch folder into place, or removes it after an error.
    writing: ExitStack


class Checkpoints:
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
        """Save a checkpoint, and prune older ones except for the step to `spare`.

        One that is written `in_background` counts only once `finish` has found it whole.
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
        """Put the checkpoint that is being saved in its place, if all its files are written."""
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
            _write_state(pending.scratch, pending.content, files | known)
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
        """Return the newest whole checkpoint. Damaged ones are removed, so that they never push out good ones."""
        for folder in reversed(self._all()):
            damage = damage_to(folder, self._digests)
            if damage is None:
                return folder
            self._reporter.warn(f"The checkpoint {folder} is damaged ({damage}); going back to the one before.")
            remove(folder)
        return None

    def whole(self, step: int) -> Path:
        """Return a checkpoint that is to be evaluated or exported."""
        if damage := damage_to(self.path(step), self._digests):
            raise FtpipeError(
                f"The checkpoint of step {step} is lost ({damage}). Delete {self._folder} to train again."
            )
        return _join_weights(self.path(step), self._digests)

    def adopt(self, folder: Path) -> Path | None:
        """Take over a run folder's final checkpoint if it is whole, so that losing the cache retrains nothing."""
        if damage_to(folder, self._digests):
            return None
        target = self.path(read_state(folder).step)
        with replacing(target) as scratch:
            copy_checkpoint(folder, scratch)
        return target

    def _write_history(self, folder: Path, history: list[dict[str, Any]]) -> None:
        """Write the latest steps, and link the older ones, so that a save takes no longer as the run goes on."""
        for start in range(0, len(history) or 1, _STEPS_IN_A_FILE):
            is_older = start + _STEPS_IN_A_FILE < len(history)
            path = folder / (f"metrics-{start:09}.jsonl" if is_older else HISTORY)
            if self._last and path.name in self._older:
                # Not every file system has links.
                with suppress(OSError):
                    path.hardlink_to(self._last / path.name)
                    continue
            path.write_bytes("".join(json.dumps(line) + "\n" for line in history[start:][:_STEPS_IN_A_FILE]).encode())
            if is_older:
                self._older[path.name] = self._digests.of(path)

    def _all(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"))
