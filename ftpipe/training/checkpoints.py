"""The backend-independent checkpoint format, and saving, pruning and resuming checkpoints during training.

A checkpoint is a folder of JSON files and of safetensors files keyed by parameter name. A sharded engine writes one
part per rank: a safetensors file of flat slices, whose metadata gives each slice's offset and its full tensor's shape.
"""

import json
import math
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ftpipe.models.safetensors_writer import TYPES, header_of
from ftpipe.pipeline.atomic_files import clone, files_under, read_json, remove, replacing, write_json
from ftpipe.pipeline.cache_store import Store, Task, Work
from ftpipe.pipeline.digests import Digests, Watch, digest_of, write_hashed
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.progress import Reporter, duration
from ftpipe.training.backend import Backend
from ftpipe.training.schedule import LossScale
from ftpipe.training.settings import TrainSettings
from ftpipe.training.step_plan import ExecutionOptions

# Lower formats lack only optional files and fields, so one reader takes them all.
FORMAT = 3
STEPS_IN_A_FILE = 1000
WEIGHTS, OPTIMIZER, STATE, HISTORY = "weights.safetensors", "optimizer.safetensors", "state.json", "metrics.jsonl"
ROW_LOSSES = "row_losses.npy"
SLICES = "slices"
# The most of a run's time that it waits for saves, at the default train.save_minutes.
_LARGEST_SHARE = 0.05


def part_name(file: str, rank: int) -> str:
    return f"{Path(file).stem}-{rank:05}.safetensors"


def parts_of(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{path.stem}-*.safetensors"))


class _Stored(NamedTuple):
    # In bytes: the slice's offset in the full tensor, its length, and its offset in the file.
    start: int
    length: int
    offset: int
    path: Path


class SavedTensors:
    """Reads a checkpoint's tensors, from one file or from the parts that several ranks wrote."""

    def __init__(self, path: Path) -> None:
        """Read the safetensors header at `path`, or the headers of the per-rank files if it was saved in shards."""
        self.kinds: dict[str, tuple[str, list[int]]] = {}
        self._path, self._slices = path, dict[str, list[_Stored]]()
        for each in [path] if path.exists() else parts_of(path):
            with each.open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(size))
            places = json.loads((header.pop("__metadata__", None) or {}).get(SLICES, "{}"))
            for name, entry in header.items():
                (shape, start), (first, end) = places.get(name, (entry["shape"], 0)), entry["data_offsets"]
                self.kinds[name] = entry["dtype"], shape
                stored = _Stored(start * self._width(name), end - first, 8 + size + first, each)
                self._slices.setdefault(name, []).append(stored)

    def read_into(self, buffer: memoryview, name: str, start: int) -> None:
        """Fill the buffer with part of the flattened tensor `name`, beginning at element `start`."""
        first, filled = start * self._width(name), 0
        for stored in self._slices[name]:
            low, high = max(first, stored.start), min(first + len(buffer), stored.start + stored.length)
            if low < high:
                with stored.path.open("rb") as file:
                    file.seek(stored.offset + low - stored.start)
                    filled += file.readinto(buffer[low - first : high - first])
        if filled != len(buffer):
            raise FtpipeError(f"The checkpoint {self._path.parent} holds only some of {name}. Delete it to go on.")

    def as_one_file(self) -> Iterator[bytes | bytearray]:
        header, names = header_of(self.kinds, {})
        yield header
        for name in names:
            whole = bytearray(math.prod(self.kinds[name][1]) * self._width(name))
            self.read_into(memoryview(whole), name, 0)
            yield whole

    def _width(self, name: str) -> int:
        return TYPES[self.kinds[name][0]][1]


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
    # For a classifier only: the summed loss of each row that was read, in the order of reading. NaN where unknown.
    row_losses: "array[float] | None" = None

    def for_evaluation(self, key: str | None, scorer: str | None) -> None:
        """Drop logged evaluation metrics that were measured on other held-out rows or with another scorer."""
        for line in self.history:
            if key != self.evaluation_key or line.get("eval_scorer", scorer) != scorer:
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
    losses = array("f", np.load(folder / ROW_LOSSES).tobytes()) if ROW_LOSSES in saved["files"] else None
    return TrainingState(saved["step"], saved["rows_read"], execution, saved["evaluation_key"], history, scale, losses)


def recorded_digests(folder: Path) -> dict[str, str]:
    """Return the digests that state.json records for a checkpoint's files."""
    return dict(json.loads((folder / STATE).read_bytes())["files"])


def digests_as_saved(folder: Path) -> dict[str, str]:
    """Return the hashes that a checkpoint's files had when saved, before any per-rank files were merged."""
    saved = read_json(folder / STATE) or {}
    # Cache keys use these hashes, so merging the files invalidates nothing.
    return dict(saved.get("files_as_saved") or saved.get("files", {}))


def digest_of_parts(folder: Path) -> str | None:
    """Return a combined hash of a checkpoint's per-rank weight files, or None if it was saved as one file."""
    files = digests_as_saved(folder)
    if not files or WEIGHTS in files:
        return None
    return digest_of({name: each for name, each in files.items() if name.startswith("weights-")})


def copy_checkpoint(folder: Path, target: Path) -> None:
    for name in (Path(each).name for each in (*recorded_digests(folder), STATE)):
        clone(folder / name, target / name)


def damage_to(folder: Path, digests: Digests) -> str | None:
    """Describe what is wrong with a checkpoint, or return None if it is intact."""
    saved = read_json(folder / STATE) or {}
    recorded = saved.pop("digest", None)
    if recorded != digest_of(saved):
        return f"{STATE} is unreadable or has changed"
    if saved["format"] > FORMAT:
        raise InputError(f"The checkpoint {folder} was written by a newer ftpipe. Upgrade to continue from it.")
    return digests.mismatch(folder, saved["files"])


def check_tensors(folder: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse a checkpoint whose tensor names or shapes differ from the model's trainable weights."""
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
    """Return a checkpoint whose weights are in a single file, making a cached copy if this one is sharded."""
    if WEIGHTS in (recorded := recorded_digests(folder)):
        return folder

    def build(work: Work) -> dict[str, Any]:
        with Watch(files_under(folder)).reading():
            copy_checkpoint(folder, work.folder)
        join_weights(work.folder, store.digests)
        return {}

    return store.get_or_build(Task("joined", 1, {}, {"the checkpoint": recorded}), build, says_why=False).folder


def join_weights(folder: Path, digests: Digests) -> Path:
    """Merge a checkpoint's per-rank weight files into a single file. The optimizer state stays sharded."""
    # Exports read the weights from one file.
    saved, parts = json.loads((folder / STATE).read_bytes()), parts_of(folder / WEIGHTS)
    if WEIGHTS not in saved["files"]:
        with replacing(folder / WEIGHTS) as scratch:
            digest = write_hashed(scratch, SavedTensors(folder / WEIGHTS).as_one_file())
        digests.remember(folder / WEIGHTS, digest)
        saved["files_as_saved"] = saved.pop("files")
        others = {name: each for name, each in saved["files_as_saved"].items() if folder / name not in parts}
        del saved["digest"]
        _write_state(folder, saved, others | {WEIGHTS: digest})
    for part in parts:
        remove(part)
    return folder


def _write_state(folder: Path, content: dict[str, Any], files: dict[str, str]) -> None:
    content = {**content, "format": FORMAT, "files": files}
    write_json(folder / STATE, {**content, "digest": digest_of(content)})


class _Pending(NamedTuple):
    scratch: Path
    content: dict[str, Any]
    backend: Backend
    spare: int | None
    # Moves the scratch folder into place, or removes it after an error.
    writing: ExitStack


class Checkpoints:
    """Manages a training run's checkpoint folder, keeping only the newest `keep` checkpoints."""

    def __init__(self, folder: Path, keep: int, digests: Digests, reporter: Reporter) -> None:
        self._folder, self._keep, self._digests, self._reporter = folder, keep, digests, reporter
        # The last saved checkpoint, and the digests of its finished metrics files, which the next one links to.
        self._last: Path | None = None
        self._older: dict[str, str] = {}
        self._pending: _Pending | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08}"

    @property
    def is_saving(self) -> bool:
        return self._pending is not None

    def save(
        self, state: TrainingState, backend: Backend, spare: int | None = None, *, in_background: bool = False
    ) -> None:
        """Save a checkpoint and delete the oldest ones, but never the checkpoint of step number `spare`."""
        # With `in_background`, the checkpoint exists only once `finish` has moved it into place.
        self.finish(wait=True)
        with ExitStack() as writing:
            scratch = writing.enter_context(replacing(self.path(state.step)))
            scratch.mkdir()
            self._write_history(scratch, state.history)
            if state.row_losses is not None:
                np.save(scratch / ROW_LOSSES, np.array(state.row_losses, np.float32))
            backend.save(scratch, in_background)
            content = {
                "step": state.step,
                "rows_read": state.rows_read,
                # These options affect rounding, so a resumed run needs them.
                "execution": asdict(state.execution),
                "evaluation_key": state.evaluation_key,
                "loss_scale": state.loss_scale and asdict(state.loss_scale),
            }
            self._pending = _Pending(scratch, content, backend, spare, writing.pop_all())
        self.finish(wait=not in_background)

    def finish(self, *, wait: bool) -> None:
        """Complete a pending save by moving its temporary folder into place, if all its files are written."""
        if (pending := self._pending) is None:
            return
        self._pending = None
        with pending.writing:
            if (written := pending.backend.saved(pending.scratch, wait)) is None:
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
        """Return the newest intact checkpoint, deleting any damaged ones found on the way."""
        # A damaged checkpoint that stayed would displace a good one when old ones are pruned.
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
        """Copy an intact checkpoint from a run folder into the cache, so that training resumes after a cache loss."""
        if damage_to(folder, self._digests):
            return None
        target = self.path(read_state(folder).step)
        with replacing(target) as scratch:
            copy_checkpoint(folder, scratch)
        return target

    def _write_history(self, folder: Path, history: list[dict[str, Any]]) -> None:
        """Write the newest metrics file and hard-link the older ones, so that saving does not slow as history grows."""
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
    """A timer that says when a checkpoint is due, every `train.save_minutes`."""

    def __init__(self, train: TrainSettings, reporter: Reporter, now: Callable[[], float] = time.monotonic) -> None:
        # The default interval grows if saving takes over 5% of the time.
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
