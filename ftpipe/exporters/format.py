"""The base class of export formats, and their inputs.

Even a fully cached run imports every format, so formats import torch and transformers inside their methods.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypedDict

from ftpipe.data.chat.exported_template import served_template
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.tokenizer import load_saved_tokenizer
from ftpipe.exporters.logit_check import Check, Reference
from ftpipe.exporters.served_answers import GREEDY, ServedAnswers
from ftpipe.exporters.settings import FORMATS, ExportSettings
from ftpipe.models.experts import may_have_experts
from ftpipe.models.files import ModelFiles, tokenizer_files
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.models.quantization import FourBitFormat, Quantization
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.progress import Reporter
from ftpipe.training.generation_options import Sampling

MODEL_CARD = "README.md"
# Left from an earlier export, such a file would be loaded in place of the new model.
MODEL_FILE = re.compile(r"(adapter_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Exports are checked with this question if the run has no held-out rows.
USUAL_QUESTION = "What can you do?"


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    """The inputs of an export that are known before training: the base model, its prompt format and the settings."""

    base: ModelFiles
    prompt_format: PromptFormat
    settings: ExportSettings

    @property
    def trust_remote_code(self) -> bool:
        return self.prompt_format.trust_remote_code

    def load_tokenizer(self) -> Any:
        return load_saved_tokenizer(self.prompt_format.tokenizer_folder, self.trust_remote_code)

    def prompt_inputs(self) -> dict[str, Any]:
        """Return the tokenizer's digest and the prompt settings, such as the system prompt, for cache keys."""
        own = self.prompt_format
        files = self.base.store.digests.of_each(tokenizer_files(own.tokenizer_folder)[1])
        defaults = [own.is_chat, own.system, own.template_args, own.template_date, own.has_tools_as_text]
        return {"the tokenizer": digest_of(files), "the prompt's defaults": defaults}

    def processor_in(self, folder: Path) -> ProcessorFiles:
        """Return the image processor saved in an export's folder, so that verification tests the exported copy."""
        return ProcessorFiles(folder.name, folder, self.base.config, trust_remote_code=self.trust_remote_code)

    def served_template(self, tokenizer: Any, *, with_system: bool = True) -> Any:
        """Return the chat template to export, with training's system prompt and template arguments built in."""
        own = self.prompt_format
        if not own.is_chat:
            return tokenizer.chat_template
        system = own.system if with_system else None
        return served_template(
            tokenizer, own.template_date, system, own.template_args, has_tools_as_text=own.has_tools_as_text
        )


@dataclass(frozen=True, kw_only=True)
class ExportInputs(ExportRequest):
    """An export request together with the trained weights."""

    precision: str
    weights_file: Path
    adapter_folder: Path | None
    # The device's 4-bit format, if the method quantizes the base.
    four_bit_format: FourBitFormat | None = None
    # How training quantized the base while loading it. None if it did not, or the base was stored so.
    quantization: Quantization | None = None
    # The labels that `predict` holds the answers to, and its limit on new tokens.
    labels: Sequence[str] = ()
    most_new_tokens: int = Sampling.max_new_tokens
    # What servers are asked when an export is checked.
    question: str = USUAL_QUESTION
    # The folder that the run was started in, which an adapter's path to a local base starts from.
    project: Path = Path()

    @cached_property
    def answers(self) -> ServedAnswers:
        return ServedAnswers.of(self.prompt_format, self.labels, self.base.store)

    @property
    def unloadable_base(self) -> str:
        return unloadable_base(self.base, self.quantization, self.trust_remote_code)

    @property
    def has_grown(self) -> bool:
        """Return whether training added rows to the embeddings, for new tokens."""
        return max(self.prompt_format.chat_token_ids, default=0) >= self._text_config.get("vocab_size", 0)

    @property
    def stop_ids(self) -> list[int]:
        """Return the run's stop tokens, and then the EOS in the base's config, with which a model may still end."""
        eos = self._text_config.get("eos_token_id")
        return list(
            dict.fromkeys([*self.prompt_format.stop_token_ids, *([eos] if isinstance(eos, int) else eos or [])])
        )

    def generation_config(self) -> dict[str, Any]:
        """Return the settings under which transformers and vLLM answer as `predict` does."""
        stops, model = self.stop_ids, self._text_config
        config = {
            "bos_token_id": model.get("bos_token_id"),
            "eos_token_id": stops[0] if len(stops) == 1 else stops,
            "pad_token_id": stops[0] if model.get("pad_token_id") in (None, -1) else model["pad_token_id"],
            **GREEDY,
            "sequence_bias": self.answers.sequence_bias() or None,
        }
        return {name: value for name, value in config.items() if value is not None}

    @property
    def _text_config(self) -> dict[str, Any]:
        return {**(self.base.config.get("text_config") or {}), **self.base.config}


class ExportRecord(TypedDict, total=False):
    """What run.json records about one exported format."""

    # None if it failed its check.
    path: str | None
    bytes: int
    check: Check
    # The special tokens that it marks as ordinary, since answers may hold them.
    ordinary_tokens: list[int]
    # For an adapter: its features that vLLM cannot load.
    vllm_obstacles: list[str]
    # For a merged model: its float format, the checkpoint that it came from, and its files' digests.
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
    # The other formats that this one needs.
    implies: tuple[str, ...] = ()
    # It holds only what was trained. Any other format is built from the merged weights.
    is_adapter = False
    # It can answer prompts with images, since it or the base that it is used with has the vision tower.
    takes_images = False

    def preflight(self, base: ModelFiles, settings: ExportSettings, trust_remote_code: bool) -> None:  # noqa: B027
        """Refuse, before any training, a model or a machine for which this format cannot be exported."""

    def preflight_template(self, request: ExportRequest) -> None:  # noqa: B027
        """Refuse, before any training, a chat template that this format cannot reproduce."""

    def size(self, parameters: int, settings: ExportSettings, precision: str) -> int:
        """Return the peak disk space, in bytes, for exporting a model with this many parameters."""
        return 0

    def is_present(self, path: Path, settings: ExportSettings, precision: str) -> bool:
        """Return whether `path` already holds an export with these settings, so that no more disk space is needed."""
        return path.exists()

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        """Return the format-specific values that go into the export's cache key."""
        # The weights and the tokenizer are already in the key.
        return {}

    @abstractmethod
    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None: ...

    @abstractmethod
    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        """Read the export back, and compare it with the trained model."""

    def details(self, trained: ExportInputs, path: Path) -> ExportRecord:
        """Return extra format-specific information to record in run.json."""
        return {}

    def usage(self, trained: ExportInputs, path: Path) -> str:
        """Return the model card's example code for generating an answer with the export at `path`, as Markdown."""
        return ""

    def failure_advice(self, trained: ExportInputs) -> str:
        """Return a sentence that tells the user what to try after this format has failed its check."""
        return ""

    def note(self, exports: dict[str, ExportRecord], wanted: list[str], folder: Path, command: str) -> str:
        """Return a note to print after exporting, or "". `command` is the command that exports the run again."""
        return ""

    def publish(self, settings: ExportSettings, run_folder: Path, reporter: Reporter) -> str:
        """Register the export with another program, such as Ollama, if asked to. Return a summary of that."""
        return ""


def unloadable_base(base: ModelFiles, quantization: Quantization | None, trust_remote_code: bool) -> str:
    """Describe the 4-bit base that an adapter is trained on, if transformers cannot load it so. Else return ""."""
    if quantization and quantization.format == "mlx":
        return "a base in MLX's 4 bits"
    if quantization and not quantization.legacy_experts and may_have_experts(base.config):
        return "experts in 4 bits" if ModelStats.of(base, trust_remote_code).experts.active else ""
    return ""


def format_named(name: str) -> Format:
    found: Format = resolve_name(FORMATS[name])()
    return found


def with_implied(names: Iterable[str] | None) -> dict[str, Format]:
    """Return the named formats plus the ones they need (`ollama` needs `gguf`), in the order of writing."""
    named = [name for name in FORMATS if name in list(names or [])]
    implied = [other for name in named for other in format_named(name).implies]
    return {name: format_named(name) for name in FORMATS if name in named + implied}


def notes_on(exports: dict[str, ExportRecord], settings: ExportSettings, folder: Path, command: str) -> list[str]:
    wanted = with_implied(settings.formats)
    return [note for each in wanted.values() if (note := each.note(exports, list(wanted), folder, command))]
