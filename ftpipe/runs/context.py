"""What every stage of one run is given. Each part is looked up when it is first needed."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ftpipe.data.images.expanding import ImageSetup
from ftpipe.data.images.reading import ImageReader
from ftpipe.data.rows.kinds import SPECIAL_KINDS
from ftpipe.data.settings import DEFAULT_MAX_LENGTH
from ftpipe.data.sources.locating import Source, locate_evaluation_data, locate_training_data
from ftpipe.data.tokenizer import chosen_template
from ftpipe.hardware.selection import Device, choose_device, family_that_overflows_fp16, set_environment
from ftpipe.methods.settings import MethodSettings
from ftpipe.methods.table import four_bit_format_of
from ftpipe.models.files import ModelFiles
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.models.quantization import FourBitFormat
from ftpipe.models.settings import ModelSettings
from ftpipe.objectives.settings import ObjectiveSettings
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import user_path
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.store import Store
from ftpipe.runs.chaining import model_of
from ftpipe.runs.settings import Config
from ftpipe.scorers.base import Scorer
from ftpipe.scorers.rewards import RewardScorers
from ftpipe.training.needs import Rewards, Teacher
from ftpipe.training.objective import need_of


class Context:
    def __init__(self, config: Config, reporter: Reporter, *, dry_run: bool = False) -> None:
        # A dry run loads no model, so its device need not exist.
        self.config, self.reporter, self.is_dry_run = config, reporter, dry_run
        self._uses_device = config.trains and not dry_run

    @cached_property
    def store(self) -> Store:
        return Store(_absolute(self.config.cache), self.reporter)

    @cached_property
    def data_store(self) -> Store:
        return Store(_absolute(self.config.data_cache), self.reporter)

    @cached_property
    def hardware(self) -> Device:
        """Return the device with the precision that suits most models. Unlike `device`, it downloads nothing."""
        set_environment(self.config.device)
        device = choose_device(self.config.device, must_exist=self._uses_device)
        if self._uses_device:
            device.type.set_environment(_absolute(self.config.cache))
        return device

    @cached_property
    def device(self) -> Device:
        """Return the device with the precision that this model computes in."""
        is_picked = self.config.device.precision == "auto" and self.hardware.precision == "fp16"
        if is_picked and family_that_overflows_fp16(self.model.config):
            return replace(self.hardware, precision="fp32")
        return self.hardware

    @cached_property
    def sources(self) -> list[Source]:
        return self._for_the_objective(locate_training_data(self.config.data, self.store))

    @cached_property
    def eval_sources(self) -> list[Source]:
        return self._for_the_objective(locate_evaluation_data(self.config.data, self.store))

    @cached_property
    def model(self) -> ModelFiles:
        return model_of(self.config.model, self.store)

    @cached_property
    def chat_template(self) -> str | None:
        """Read model.chat_template once, so that the text that is used is the text that is in the keys."""
        return chosen_template(self.config.model.chat_template)

    @cached_property
    def scorer(self) -> Scorer | None:
        """Read a scorer's file once, for the same reason."""
        return self.config.eval.build()

    @cached_property
    def rewards(self) -> RewardScorers | None:
        need = need_of(self.config.objective.build(), Rewards)
        return RewardScorers.of(need) if need else None

    @cached_property
    def teacher(self) -> "Context | None":
        """Return the teacher as the base of a run that never trains. It is on the same device, and never quantized."""
        config, objective = self.config, self.config.objective
        if not (need_of(objective.build(), Teacher) and objective.teacher):
            return None
        model = ModelSettings(
            objective.teacher, revision=objective.teacher_revision, trust_remote_code=config.model.trust_remote_code
        )
        # An adapter that is never trained changes nothing, and keeps the weights frozen and in the run's precision.
        own = replace(config, model=model, method=MethodSettings(rank=1), objective=ObjectiveSettings())
        teacher = Context(own, self.reporter, dry_run=self.is_dry_run)
        try:
            _ = teacher.model
        except InputError as error:
            raise as_the_teachers(error) from None
        return teacher

    @property
    def processor(self) -> ProcessorFiles | None:
        return ProcessorFiles.of(self.model, self.config.data.max_pixels, self.config.model.trust_remote_code)

    @cached_property
    def image_copies(self) -> Path:
        """Return the one folder for the images of all data, so that further rows never copy the earlier ones again."""
        return self.data_store.open_folder("images", "by content")

    def image_setup(self, *, keeps_copies: bool) -> ImageSetup:
        if not self.processor:
            return ImageSetup()
        reader = ImageReader(self.config.data.fetch_images, self.image_copies)
        return ImageSetup(self.processor, reader, self.image_copies if keeps_copies else None)

    @property
    def max_length(self) -> int:
        return self.config.data.max_length or min(DEFAULT_MAX_LENGTH, self.model.context_length or DEFAULT_MAX_LENGTH)

    @property
    def four_bit_format(self) -> FourBitFormat | None:
        return four_bit_format_of(self.config.method.name, self.device.kind)

    def _for_the_objective(self, sources: list[Source]) -> list[Source]:
        kind = self.config.objective.build().row_kind
        return [replace(each, row_kind=kind) for each in sources] if kind in SPECIAL_KINDS else sources


def as_the_teachers(error: InputError) -> InputError:
    """Return an error about a model with the names of the teacher's settings."""
    text = str(error).replace("model.name", "objective.teacher")
    return InputError(text.replace("model.revision", "objective.teacher_revision"))


def _absolute(cache: str | None) -> Path:
    assert cache
    return user_path(cache).absolute()
