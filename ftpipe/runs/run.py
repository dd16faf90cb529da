"""The `Run` class, for reading a run's output folder."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from glob import has_magic
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml
from filelock import FileLock

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.methods.settings import four_bit_format_of
from ftpipe.models.files import ModelFiles, tokenizer_files
from ftpipe.models.hub import is_hub_id
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.models.quantization import FourBitFormat
from ftpipe.pipeline.atomic_files import read_json, user_path, write_json
from ftpipe.pipeline.digests import Watch
from ftpipe.pipeline.errors import InputError, did_you_mean, first_line
from ftpipe.pipeline.setting_declarations import by_key, nested
from ftpipe.runs.migrations import has_history_of, migrate_record, migrate_settings
from ftpipe.runs.record import (
    RunRecord,
)
from ftpipe.runs.settings import Config
from ftpipe.training.checkpoints import HISTORY, STATE
from ftpipe.training.evaluation import fair_limit
from ftpipe.training.generation_options import Sampling

if TYPE_CHECKING:
    from typing_extensions import Unpack

FORMAT = 1
RECORD, CONFIG, METRICS = "run.json", "config.yaml", "metrics.jsonl"
TOKENIZER, CHECKPOINT, BEST, REPORT = "tokenizer", "checkpoint", "best_checkpoint", "report.html"
LOCKS, ROW_FIGURES = ".locks", "evaluations/held-out-rows.json"
# The numbers of the held-out rows, and digests of the rows that the run and those before it trained on.
SPLIT = "split.npz"
_STEP_FOLDER = re.compile(r"step-(\d+)")


class Run:
    """A training run's output folder, optionally pinned to one checkpoint step.

    Several commands may use one folder at the same time.
    """

    def __init__(self, path: Path, record: RunRecord | None = None, step: int | None = None) -> None:
        """Load the folder's run.json unless `record` is passed. A missing or unreadable file gives {}."""
        self.path = path
        self.record = _read_record(path) if record is None else record
        # None stands for the step that the run exported.
        self.step = step
        # Once a command has opened the run's model: notices if the files that make up that model change.
        self.watch = Watch()

    @classmethod
    def open(cls, name: str) -> "Run":
        """Open a run by a name from the user: RUN, RUN@STEP, or a subfolder of a run folder."""
        folder, step = _split(name)
        path = user_path(folder)
        # A run's summary names the exported model's folder, so users may pass that.
        candidates = [path, Path("runs") / path, *([path.parent] if path.is_dir() else [])]
        for candidate in candidates:
            if "train_key" in (record := _read_record(candidate)):
                if record.get("format") != FORMAT:
                    raise InputError(f"{candidate} was written by a newer ftpipe. Upgrade to use it.")
                return cls(candidate, record, _step_in(path) if step is None and candidate == path.parent else step)
        nearby = [
            str(each.parent) for parent in (path.parent, path, Path("runs")) for each in parent.glob(f"*/{RECORD}")
        ]
        raise InputError(f"{folder} is not a run folder: it has no readable {RECORD}.{did_you_mean(folder, nearby)}")

    @classmethod
    def exists(cls, name: str) -> bool:
        try:
            return bool(cls.open(name))
        except InputError:
            return False

    @classmethod
    def as_model(cls, name: str) -> "Run | None":
        """Open the run that model.name refers to, or return None for an ordinary model folder or Hub id."""
        folder, step = _split(name)
        path = user_path(folder)
        if (path / "config.json").is_file() and step is None:
            return None
        is_part = (path / "adapter_config.json").is_file() or _step_in(path) is not None
        # A mistyped run has the form of a Hub id.
        is_meant = step is not None or (path.parent == Path("runs") and path.parent.is_dir() and not path.exists())
        is_run = (path / RECORD).is_file() or (is_part and (path.parent / RECORD).is_file())
        return cls.open(name) if is_run or is_meant else None

    @property
    def folder_name(self) -> str:
        return self.path.resolve().name

    @property
    def name(self) -> str:
        """Return the run's absolute path, with @STEP if a step was named."""
        return str(self.path.resolve()) + ("" if self.step is None else f"@{self.step}")

    @property
    def result_step(self) -> int | None:
        """Return the step whose weights to use: the STEP of RUN@STEP, or else the exported step, if any."""
        return self._exported_step if self.step is None else self.step

    @property
    def export_folder(self) -> Path:
        return self.path if self.result_step == self._exported_step else self.path / f"step-{self.step}"

    @property
    def _exported_step(self) -> int | None:
        step: int | None = self.record.get("training", {}).get("exported_step")
        return step

    @property
    def chained_from(self) -> dict[str, Any] | None:
        """Return run.json's description of the earlier run that served as this run's base model, or None."""
        return next((each for each in reversed(self.record.get("lineage", [])) if each["relation"] == "chained"), None)

    @property
    def parent(self) -> "Run | None":
        """Find the earlier run that served as this run's base model, or return None."""
        if not (entry := self.chained_from):
            return None
        folder, step = _split(self.relocated(self.record["model"]["name"]))
        places = Path(folder), self.path.resolve().parent / Path(folder).name
        runs = (Run(place, step=step) for place in places)
        return next((run for run in runs if run.record.get("train_key") == entry["train_key"]), None)

    @property
    def model_name(self) -> str:
        """Return the base model's Hub id or its current path."""
        if parent := self.parent:
            return parent.name
        model = self.record["model"]
        return model["name"] if model["revision"] else self.relocated(model["name"])

    @property
    def held_labels(self) -> list[str]:
        """Return the labels that answers are held to: a classifier's, unless its score is that of free answers."""
        scoring = self.record.get("scoring")
        return self.record.get("labels", []) if not scoring or scoring.get("ranks_labels", False) else []

    @property
    def most_new_tokens(self) -> int:
        """Return a limit on new tokens that leaves room for any answer that the run was trained on or scored with."""
        if not (tokens := self.record["tokens"])["is_chat"]:
            return Sampling.max_new_tokens
        given = [self.value(key) or 0 for key in ("objective.max_new_tokens", "eval.max_new_tokens")]
        return max(Sampling.max_new_tokens, fair_limit(tokens["longest"]), *given)

    @property
    def four_bit_format(self) -> FourBitFormat | None:
        return four_bit_format_of(self.value("method.name"), self.record["device"])

    @cached_property
    def started_in(self) -> Path:
        """Return the working directory that the run was started in, or its new path if the project has been moved."""
        then, here = Path(self.record.get("started_in", ".")), self.path.resolve()
        output = then / (self.settings.get("output") or "runs")
        if output.is_relative_to(then) and ".." not in (parts := output.relative_to(then).parts):
            # A sweep's trials, and runs without `output`, lie one level down.
            for folder in (here, here.parent) if self.settings.get("output") else (here.parent,):
                if parts and folder.parts[-len(parts) :] == parts:
                    return folder.parents[len(parts) - 1]
        return then

    def relocated(self, name: str) -> str:
        """Return the current path of a file that the run used, given that the project may have moved."""
        then = Path(self.record.get("started_in", "."))
        if not (path := then / name).is_relative_to(then):
            return name
        moved = self.started_in / path.relative_to(then)
        if self.started_in != then and (Path(_split(str(moved))[0]).exists() or has_magic(name)):
            return str(moved)
        return str(path) if path.exists() or not is_hub_id(name) else name

    @property
    def cache(self) -> Path | None:
        cache = self.settings.get("cache")
        return user_path(self.relocated(str(user_path(cache)))) if cache else None

    @cached_property
    def values(self) -> dict[str, Any]:
        """Return the settings that the run was trained with, by dotted key.

        Settings that had no effect are left out.
        """
        self._refuse_edits(CONFIG)
        try:
            tree = _parse_config((self.path / CONFIG).read_text(encoding="utf-8"))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read {self.path / CONFIG}: {first_line(error)}.") from None
        return migrate_settings(by_key(tree, Config), self.record)

    @property
    def settings(self) -> dict[str, Any]:
        """Return the run's training settings as a nested dict."""
        return nested(self.values)

    @cached_property
    def config_text(self) -> str:
        path = self.path / CONFIG
        return path.read_bytes().decode(errors="replace") if path.exists() else ""

    @cached_property
    def shown_settings(self) -> dict[str, Any]:
        """Return config.yaml's content for display, even if the user has edited it, or {} if it is unreadable."""
        with suppress(yaml.YAMLError, TypeError, ValueError):
            return _parse_config(self.config_text)
        return {}

    @cached_property
    def tokenizer_folder(self) -> Path:
        if not (self.path / TOKENIZER / "tokenizer.json").is_file():
            raise InputError(f"{self.path} has lost its {TOKENIZER}/ folder. Run its command again to restore it.")
        self._refuse_edits(TOKENIZER)
        written = {self.path / name for name in self.record.get("written", {}) if name.startswith(f"{TOKENIZER}/")}
        for path in sorted(written):
            if not path.is_file():
                raise InputError(f"{self.path} has lost {path}. Run its command again to restore it.")
        for path in tokenizer_files(self.path / TOKENIZER)[1] if written else ():
            if path not in written:
                raise InputError(f"{path} was added after training, and may change the run's prompts. Move it away.")
        return self.path.resolve() / TOKENIZER

    def saved_processor(self, base: ModelFiles) -> ProcessorFiles | None:
        """Return the image processor that the run was trained with, or None if its rows had no images."""
        if not self.record.get("rows_with_images"):
            return None
        return ProcessorFiles.saved_in(self.tokenizer_folder, base, self.value("data.max_pixels"))

    def _refuse_edits(self, part: str) -> None:
        """Raise if the user has edited this file or folder since ftpipe wrote it."""
        for name, digest in self.record.get("written", {}).items():
            is_wanted = name.partition("/")[0] == part and (self.path / name).is_file()
            if is_wanted and _sha256(self.path / name) != digest:
                raise InputError(
                    f"{self.path / name} was edited, so it no longer says how the run was trained. Undo the edit, or "
                    "run the run's command again, which restores it. To use other settings, type them as overrides."
                )

    def value(self, key: str) -> Any:
        """Return a saved setting by its dotted key, or None if the setting did not apply to this run."""
        return self.values.get(key)

    @cached_property
    def prompt_format(self) -> PromptFormat:
        return PromptFormat.from_run(self.tokenizer_folder, self.record, self.settings)

    def checkpoints(self) -> dict[int, Path]:
        """Map each step to its checkpoint folder, looking in both the run folder and the cache."""
        cached = (self.cache / "train").glob(f"{self.record['train_key']}*/step-*") if self.cache else ()
        for name in filter(self.has_foreign_checkpoint, (BEST, CHECKPOINT)):
            raise InputError(
                f"The checkpoint {self.path / name} is damaged, or is another run's. Move it away, and run this run's "
                "command again, which restores its own."
            )
        folders = [*cached, self.path / BEST, self.path / CHECKPOINT]
        return {state["step"]: each for each in folders if (state := read_json(each / STATE))}

    def has_foreign_checkpoint(self, name: str) -> bool:
        """Return whether the folder `name` holds a checkpoint that this run did not write there."""
        if not read_json(state := self.path / name / STATE):
            return False
        # state.json has the digests of the checkpoint's other files.
        if written := self.record.get("written", {}).get(f"{name}/{STATE}"):
            return _sha256(state) != written
        return not has_history_of(self.path / METRICS, self.path / name / HISTORY)

    def checkpoint(self, step: int | None = None) -> Path:
        """Return the checkpoint folder for a step, by default the step named in RUN@STEP or the exported step."""
        kept, step = self.checkpoints(), step or self.result_step
        if step in kept:
            return kept[step]
        if not kept:
            raise InputError(
                f"{self.path} has no checkpoint, and its cache keeps none. Run its command again, "
                "without until= or train.keep_final_checkpoint=false."
            )
        missing = f"keeps no checkpoint of step {step}" if step is not None else "has not finished training"
        raise InputError(
            f"{self.path} {missing}. Name one that it keeps, as in {self.path}@{max(kept)}: "
            f"{', '.join(map(str, sorted(kept)))}. train.save_every and train.keep_checkpoints decide which are kept."
        )

    @contextmanager
    def changing(self) -> Iterator[RunRecord]:
        """Lock run.json, yield the record as it is on disk now, and write it back after the block."""
        self.watch.check()
        (self.path / LOCKS).mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCKS / "record"):
            self.record = _read_record(self.path) or self.record
            yield self.record
            write_json(self.path / RECORD, self.record)

    def update(self, **fields: "Unpack[RunRecord]") -> None:
        with self.changing() as record:
            record.update(fields)

    def mark_pruned(self) -> None:
        """Mark this trial as pruned by successive halving, unless it has already been trained to the end."""
        with self.changing() as record:
            if record["status"] != "done":
                record["status"] = "pruned"


def _read_record(folder: Path) -> RunRecord:
    record = read_json(folder / RECORD) or {}
    return cast(RunRecord, migrate_record(record) if record.get("format") == FORMAT else record)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _parse_config(text: str) -> dict[str, Any]:
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def _split(name: str) -> tuple[str, int | None]:
    folder, at, step = name.rpartition("@")
    return (folder, int(step)) if at and step.isdecimal() and not Path(name).exists() else (name, None)


def _step_in(part: Path) -> int | None:
    """Return the training step of a checkpoint folder or a per-step export folder, or None for other folders."""
    if match := _STEP_FOLDER.fullmatch(part.name):
        return int(match[1])
    return (read_json(part / STATE) or {}).get("step")
