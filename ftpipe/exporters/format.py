"""The export seam. Cached runs import every format, so each imports its heavy libraries late."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypedDict

from ftpipe.exporters.checking import Check, Reference
from ftpipe.exporters.inputs import ChatTemplate, ExportInputs
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.table import FORMATS
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter

MODEL_CARD = "README.md"
# Left from an earlier export, such a file would be loaded in place of the new model.
MODEL_FILE = re.compile(r"(adapter_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class ExportRecord(TypedDict, total=False):
    """A format's entry in run.json."""

    # None if it failed its check.
    path: str | None
    bytes: int
    check: Check
    # An adapter's.
    vllm_obstacles: list[str]
    # A merged model's.
    precision: str
    source: str
    files: dict[str, str]


class Format(ABC):
    # Its file or folder in a run folder, and its model card's.
    path: str
    card_path: str | None = None
    # The Hub's name for the library that loads it. Of several, the highest priority is at the repository's root.
    library: str | None = None
    hub_priority = 0
    # The formats that it needs beside it, and the settings that have no effect without it.
    implies: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    # It holds only what was trained. Any other format is built from the merged weights.
    is_adapter = False
    # It has the vision tower, or is used with a base that has.
    takes_images = False

    def preflight(self, base: ModelFiles, settings: ExportSettings, trust_remote_code: bool) -> None:  # noqa: B027
        """Refuse, before any training, a model or a machine that cannot give this format."""

    def preflight_template(self, template: ChatTemplate) -> None:  # noqa: B027
        """Refuse, before any training, a chat template that this format cannot follow."""

    def size(self, parameters: int, settings: ExportSettings, precision: str) -> int:
        """Return the most bytes that writing it takes, for a model of so many parameters."""
        return 0

    def is_present(self, path: Path, settings: ExportSettings, precision: str) -> bool:
        """Return whether `path` already holds such an export, so that it needs no more disk space."""
        return path.exists()

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        """Return what enters its cache key, beside the weights and the tokenizer."""
        return {}

    @abstractmethod
    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None: ...

    @abstractmethod
    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        """Read the export back, and compare it with the trained model."""

    def details(self, trained: ExportInputs, path: Path) -> ExportRecord:
        """Return the fields that it adds to its entry in run.json."""
        return {}

    def usage(self, *, is_chat: bool) -> str:
        """Return the model card's code for getting an answer, as Markdown."""
        return ""

    def usage_with_images(self) -> str:
        return ""

    def failure_advice(self, trained: ExportInputs) -> str:
        """Return what to try after a failed check."""
        return ""

    def note(self, exports: dict[str, ExportRecord], wanted: list[str], folder: Path, command: str) -> str:
        """Return what the user should know about this export. `command` exports the run again."""
        return ""

    def publish(self, settings: ExportSettings, run_folder: Path, reporter: Reporter) -> str:
        """Hand the export to another program if the settings ask for it, and say what was done."""
        return ""


def format_named(name: str) -> Format:
    found: Format = resolve_name(FORMATS[name])()
    return found


def with_implied(names: Iterable[str] | None) -> dict[str, Format]:
    """Return these formats and those that they imply, in the order of writing. Unknown names are left out."""
    named = [name for name in FORMATS if name in list(names or [])]
    implied = [other for name in named for other in format_named(name).implies]
    return {name: format_named(name) for name in FORMATS if name in named + implied}


def missing_format(key: str, names: Iterable[str] | None) -> str | None:
    """Return the format that this setting belongs to, unless these formats include it."""
    owners = [name for name in FORMATS if key in format_named(name).settings]
    return owners[0] if owners and not with_implied(names).keys() & owners else None


def refuse_idle_settings(settings: ExportSettings) -> None:
    for name, value in vars(settings).items():
        if value != getattr(ExportSettings, name) and (needed := missing_format(f"export.{name}", settings.formats)):
            raise InputError(f"export.{name} has no effect without {needed}. Add that to export.formats.")
    if settings.hub_public and settings.hub_repo is None:
        raise InputError("export.hub_public has no effect without export.hub_repo. Add that, or remove it.")


def notes_on(exports: dict[str, ExportRecord], settings: ExportSettings, folder: Path, command: str) -> list[str]:
    wanted = with_implied(settings.formats)
    return [note for each in wanted.values() if (note := each.note(exports, list(wanted), folder, command))]
