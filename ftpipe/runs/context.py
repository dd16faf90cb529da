"""The immutable inputs of a run: `DataRequest` for reading and tokenizing data, and `Context` for the rest.

Files, devices and user code are looked up on first use and then kept. To change a field, use `dataclasses.replace`.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from ftpipe.data.images import ImageSetup
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.rows.column_detection import SPECIAL_KINDS
from ftpipe.data.rows.records import MAX_ROW_BYTES
from ftpipe.data.settings import CHUNK_LENGTH, DataSettings
from ftpipe.data.sources.data_paths import Source, locate_evaluation_data, locate_training_data
from ftpipe.data.tokenizer import chosen_template
from ftpipe.exporters.merged import MergedFormat
from ftpipe.hardware.selection import Device, choose_device, family_that_overflows_fp16, set_environment
from ftpipe.methods.settings import four_bit_format_of
from ftpipe.models.files import ModelFiles
from ftpipe.models.image_processor import ProcessorFiles, with_saved_processor
from ftpipe.models.library_setup import fewer_collections, quiet_libraries
from ftpipe.models.quantization import FourBitFormat
from ftpipe.models.settings import ModelSettings
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.cache_store import Entry, Store, Task, Work
from ftpipe.pipeline.errors import explain_write_failures
from ftpipe.pipeline.progress import Reporter
from ftpipe.pipeline.setting_declarations import spec_of
from ftpipe.runs.chaining import model_of
from ftpipe.runs.record import ChosenSetting
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config
from ftpipe.scorers.base import Scorer
from ftpipe.training.settings import TrainSettings

Found = TypeVar("Found")
LENGTH_SETTINGS = ("train.max_steps", "train.batch_size", "train.length_groups")


@dataclass(frozen=True)
class _DataSections:
    """The config sections that determine the cache keys for reading and tokenizing data."""

    model: ModelSettings
    data: DataSettings
    # data.shuffle_buffer applies only with train.shuffle. This is no field, so it enters no key.
    train: ClassVar = TrainSettings(shuffle=True)


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    """Everything that is needed to read, split and tokenize a dataset."""

    data: DataSettings
    model_settings: ModelSettings
    store: Store
    data_store: Store
    reporter: Reporter
    # Decides the kind of row that is read, and how long a sequence can grow.
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    # Shuffles the rows. None keeps the files' order.
    seed: int | None = None
    # How many usable rows to tokenize. None means all.
    max_rows: int | None = None
    # The settings that `max_rows` follows from. Keys hold these in its place, so that a rerun can name its cause.
    length_settings: Mapping[str, Any] | None = None
    # Used in place of the files that `model_settings` names, such as for a run's own tokenizer.
    model_files: ModelFiles | None = None
    # Whether all held-out rows are evaluated, however few rows are trained on.
    evaluates_all: bool = False
    # The run that is repeated or continued, whose held-out rows are kept.
    resumed_run: Run | None = None
    # The finished run that is evaluated. Its held-out rows are kept too, and no row that it trained on is scored.
    scored_run: Run | None = None
    # The run whose model the command has opened. Its files are watched, and its image processor is used.
    opened_run: Run | None = None
    # False where the rows are only evaluated.
    is_for_training: bool = True
    # Whether data.max_length holds for raw text only. What a run could not train on must still count in its score.
    keeps_long_rows: bool = False

    def spec(self, stage: str) -> dict[str, Any]:
        """Return the model and data settings that go into a stage's cache key."""
        return spec_of(_DataSections(self.model_settings, self.data), stage)

    @cached_property
    def sources(self) -> list[Source]:
        return self._with_row_kind(locate_training_data(self.data, self.store))

    @cached_property
    def eval_sources(self) -> list[Source]:
        return self._with_row_kind(locate_evaluation_data(self.data, self.store))

    @property
    def fingerprints(self) -> list[str]:
        return [source.fingerprint for source in self.sources]

    @property
    def eval_fingerprints(self) -> list[str]:
        return [source.fingerprint for source in self.eval_sources]

    @cached_property
    def model(self) -> ModelFiles:
        if self.model_files:
            return self.model_files
        base = model_of(self.model_settings, self.store)
        if not (run := self.opened_run):
            return base
        base = replace(base, watch=run.watch | base.watch)
        return with_saved_processor(base, run.saved_processor(base), self.data.max_pixels)

    @cached_property
    def earlier_run(self) -> Run | None:
        """Return the latest run whose training went into the weights, so that its rows must not be evaluated on."""
        name, path = self.model_settings.name, user_path(self.model_settings.name)
        # A run's merged/ folder is an ordinary model, but has learnt the same rows.
        is_export = path.name == MergedFormat.path and "train_key" in Run(path.parent).record
        return self.scored_run or (Run.open(name) if is_export else Run.as_model(name))

    @cached_property
    def chat_template(self) -> str | None:
        """Return the text of model.chat_template, read only once so that it always matches the cache keys."""
        return chosen_template(self.model_settings.chat_template)

    @property
    def max_length(self) -> int:
        own = None if self.keeps_long_rows else self.data.max_length
        return own or self.model.context_length or MAX_ROW_BYTES

    @property
    def chunk_length(self) -> int:
        """Return the length limit of raw text. Splitting loses none of it, so it need not be the model's limit."""
        return self.data.max_length or self.model.within_context(CHUNK_LENGTH)

    @property
    def processor(self) -> ProcessorFiles | None:
        return ProcessorFiles.of(self.model, self.data.max_pixels, self.model_settings.trust_remote_code)

    @cached_property
    def images(self) -> ImageSetup:
        return ImageSetup.of(self.processor, self.data_store, may_fetch=self.data.fetch_images)

    def configured(self, prompt_format: PromptFormat) -> PromptFormat:
        """Return a copy of `prompt_format` with this request's template variables, date and image settings."""
        return replace(
            prompt_format,
            template_args=prompt_format.template_args | (self.data.template_args or {}),
            template_date=self.data.template_date,
            control_tokens=self.data.control_tokens or prompt_format.control_tokens,
            trust_remote_code=self.model_settings.trust_remote_code,
            images=self.images,
            store=self.store,
        )

    def _with_row_kind(self, sources: list[Source]) -> list[Source]:
        kind = self.objective.build().row_kind
        return [replace(each, row_kind=kind) for each in sources] if kind in SPECIAL_KINDS else sources


@dataclass(frozen=True)
class Context:
    """A run's config, with lazy access to its caches, device, model files and scorer."""

    config: Config
    reporter: Reporter
    # A dry run loads no model, so its device need not exist. It leaves no stage finished in the cache.
    is_dry_run: bool = False
    # The start of the run folder's name, and the command line for run.json.
    name: str = ""
    command: str = ""
    # Whether `output` is the parent of the run folder, as in a sweep or a chain.
    is_under_output: bool = False
    # The keys of the settings that the user gave, as against those left to their defaults.
    given: frozenset[str] = frozenset()
    # The stored run that the command means, as it was before the command. See `stages/run_identity.py`.
    same_run: Run | None = None
    # The run whose model the command has opened, to answer with, evaluate or export.
    opened_run: Run | None = None
    # Whether this is a trial of a sweep over the run's length.
    is_length_swept: bool = False
    # The command's `train` settings, until rules have filled in the open ones. See `stages/chosen_settings.py`.
    unresolved_train: TrainSettings | None = None
    chosen: Mapping[str, ChosenSetting] = field(default_factory=dict)

    def with_train_settings(self, train: TrainSettings, chosen: Mapping[str, ChosenSetting]) -> "Context":
        """Return a copy with these final `train` settings. It shares the files, device and code already looked up."""
        resolved = replace(self, config=replace(self.config, train=train), unresolved_train=None, chosen=chosen)
        vars(resolved).update(vars(self) | vars(resolved))
        return resolved

    @cached_property
    def store(self) -> Store:
        return Store(_absolute(self.config.cache), self.reporter)

    @cached_property
    def data(self) -> DataRequest:
        """Return the inputs for reading and tokenizing this run's training and evaluation data."""
        config, train = self.config, self.config.train
        data_store = _DryRunStore if self.is_dry_run else Store
        # Length groups are cut from all the rows, so any row can come first.
        is_bounded = not train.length_groups
        length = {key: value for key, value in spec_of(config, "bound").items() if key in LENGTH_SETTINGS}
        continued = Run.open(train.continue_from) if train.continue_from and Run.exists(train.continue_from) else None
        return DataRequest(
            resumed_run=self.same_run or continued,
            opened_run=self.opened_run,
            # Trials can be ranked only on the same rows.
            evaluates_all=self.is_length_swept,
            data=config.data,
            model_settings=config.model,
            store=self.store,
            data_store=data_store(_absolute(config.data_cache), self.reporter),
            reporter=self.reporter,
            objective=config.objective,
            seed=config.seed if train.shuffle else None,
            max_rows=train.max_steps * train.batch_size if train.max_steps and is_bounded else None,
            # A run by epochs reads all the rows, whatever its length and batch size turn out to be.
            length_settings=length if train.max_steps else None,
        )

    @property
    def has_keyed_folder(self) -> bool:
        """Return whether the run gets an auto-named folder (NAME-HASH), instead of writing to `output` itself."""
        return self.is_under_output or not self.config.output

    @property
    def model(self) -> ModelFiles:
        return self.data.model

    @property
    def max_length(self) -> int:
        return self.data.max_length

    @cached_property
    def hardware(self) -> Device:
        """Return the device with its default precision, before any adjustment for the model."""
        # Unlike `device`, this reads no model files.
        is_used = self.config.trains and not self.is_dry_run
        set_environment(self.config.device)
        device = choose_device(self.config.device, must_exist=is_used)
        if is_used:
            device.type.set_environment(_absolute(self.config.cache))
        return device

    @cached_property
    def device(self) -> Device:
        return self.device_for(self.model)

    def device_for(self, model: ModelFiles) -> Device:
        """Return the device, with the precision to use for this model. An existing run keeps its recorded precision."""
        if self.same_run and model is self.model:
            return replace(self.hardware, precision=cast(Any, self.same_run.record["precision"]))
        is_picked = self.config.device.precision == "auto" and self.hardware.precision == "fp16"
        if is_picked and family_that_overflows_fp16(model.config):
            return replace(self.hardware, precision="fp32")
        return self.hardware

    @property
    def four_bit_format(self) -> FourBitFormat | None:
        return four_bit_format_of(self.config.method.name, self.device.kind)

    @cached_property
    def scorer(self) -> Scorer | None:
        """Return the scorer for held-out answers, loaded once so that its code always matches the cache keys."""
        return self.config.eval.build()

    def once(self, name: str, look_up: Callable[[], Found]) -> Found:
        """Call `look_up` the first time that `name` is asked for, and return the same result from then on."""
        if name not in self._found:
            self._found[name] = look_up()
        return cast(Found, self._found[name])

    @cached_property
    def _found(self) -> dict[str, Any]:
        return {}


class _DryRunStore(Store):
    """A cache for dry runs, which computes the data's format and train/evaluation split without storing them.

    Other entries, such as the index of the rows, are stored as usual.
    """

    def get_or_build(self, task: Task, build: Callable[[Work], dict[str, Any]], **options: Any) -> Entry:
        state, reason = self.peek(task)
        if state == "cached" or task.kind not in ("prepare", "bound"):
            return super().get_or_build(task, build, **options)
        return Entry(task.key, self.root, json.loads(json.dumps(build(Work(self.root)))), "ran", reason, 0)


@contextmanager
def command_scope(config: Config, output: Path) -> Iterator[None]:
    """While a command runs, silence library logging and turn disk write failures into clear errors."""
    quiet = quiet_libraries(verbose=config.log_level == "debug")
    with quiet, explain_write_failures(Path(config.cache or ""), output), fewer_collections():
        yield


def _absolute(cache: str | None) -> Path:
    assert cache
    return user_path(cache).absolute()
