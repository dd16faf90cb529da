"""Reading a run folder that a user names, as RUN or RUN@STEP."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ftpipe.methods.table import four_bit_format_of
from ftpipe.models.quantized import FourBitFormat
from ftpipe.pipeline.errors import InputError, did_you_mean, first_line
from ftpipe.pipeline.files import read_json
from ftpipe.runs.folder import BEST, CHECKPOINT, CONFIG, FORMAT, RECORD, parse_config, read_record
from ftpipe.runs.record import RunRecord

_STEP_FOLDER = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class SavedRun:
    path: Path
    record: RunRecord
    # None for the checkpoint that the run exported.
    step: int | None = None

    @classmethod
    def open(cls, name: str) -> "SavedRun":
        folder, step = _split(name)
        path = Path(folder).expanduser()
        # The last lines of a run name the model's own folder, which is inside.
        candidates = [path, Path("runs") / path, path.parent][: 3 if path.is_dir() else 2]
        for candidate in candidates:
            if "train_key" in (record := read_record(candidate)):
                if record.get("format") != FORMAT:
                    raise InputError(f"{candidate} was written by a newer ftpipe. Upgrade to use it.")
                return cls(candidate, record, _step_in(path) if step is None and candidate == path.parent else step)
        nearby = [
            str(each.parent) for parent in (path.parent, path, Path("runs")) for each in parent.glob(f"*/{RECORD}")
        ]
        raise InputError(f"{folder} is not a run folder: it has no readable {RECORD}.{did_you_mean(folder, nearby)}")

    @classmethod
    def as_model(cls, name: str) -> "SavedRun | None":
        """Return the run that model.name means, or None where it means a model."""
        folder, step = _split(name)
        path = Path(folder).expanduser()
        if (path / "config.json").is_file() and step is None:
            return None
        is_part = (path / "adapter_config.json").is_file() or _step_in(path) is not None
        # A mistyped run has the form of a Hub id.
        is_meant = step is not None or (path.parent == Path("runs") and path.parent.is_dir() and not path.exists())
        is_run = (path / RECORD).is_file() or (is_part and (path.parent / RECORD).is_file())
        return cls.open(name) if is_run or is_meant else None

    @property
    def name(self) -> str:
        """Return a name that opens it from any folder."""
        return str(self.path.resolve()) + ("" if self.step is None else f"@{self.step}")

    @property
    def result_step(self) -> int | None:
        """Return the step that is meant, or None for an unfinished run that is named without one."""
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
        """Return the lineage's entry for the run whose result is this one's model."""
        return next((each for each in reversed(self.record.get("lineage", [])) if each["relation"] == "chained"), None)

    @property
    def model_name(self) -> str:
        """Return where its base is now. A run that it was chained from may have moved along with it."""
        name = str(self.record["model"]["name"])
        if parent := self.chained_from:
            beside = self.path.resolve().parent / Path(name).name
            for place in (name, str(beside)):
                if read_record(Path(_split(place)[0])).get("train_key") == parent["train_key"]:
                    return place
        return name

    @property
    def four_bit_format(self) -> FourBitFormat | None:
        return four_bit_format_of(self.value("method.name"), self.record["device"])

    @property
    def started_in(self) -> Path:
        """Return the folder that the settings' relative paths refer to."""
        return Path(self.record.get("started_in", "."))

    @property
    def cache(self) -> Path | None:
        cache = self.settings.get("cache")
        return self.started_in / Path(cache).expanduser() if cache else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        try:
            return parse_config((self.path / CONFIG).read_text(encoding="utf-8"))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read {self.path / CONFIG}: {first_line(error)}.") from None

    def value(self, key: str) -> Any:
        """Return a saved setting by its dotted key, or None where it had no effect."""
        value: Any = self.settings
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints by step: the folder's own, and those that its cache still keeps."""
        cached = (self.cache / "train").glob(f"{self.record['train_key']}*/step-*") if self.cache else ()
        folders = [*cached, self.path / BEST, self.path / CHECKPOINT]
        return {state["step"]: each for each in folders if (state := read_json(each / "state.json"))}

    def checkpoint(self) -> Path:
        kept, step = self.checkpoints(), self.result_step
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


def _split(name: str) -> tuple[str, int | None]:
    folder, at, step = name.rpartition("@")
    return (folder, int(step)) if at and step.isdecimal() and not Path(name).exists() else (name, None)


def _step_in(part: Path) -> int | None:
    """Return the step of a checkpoint in a run folder, or of another step's exports."""
    if match := _STEP_FOLDER.fullmatch(part.name):
        return int(match[1])
    return (read_json(part / "state.json") or {}).get("step")
