"""What images ask of a run, refused as soon as it is known that its rows have some."""

from ftpipe.backends.support import check_images_supported
from ftpipe.data.settings import IMAGES, VISION_MODEL
from ftpipe.exporters.format import with_implied
from ftpipe.methods.settings import TRAINING_IMAGES
from ftpipe.pipeline.applicability import enforce_facts
from ftpipe.pipeline.errors import InputError
from ftpipe.runs.context import Context
from ftpipe.training.needs import Teacher
from ftpipe.training.objective import need_of


def check_image_settings(context: Context) -> None:
    """Refuse settings for images that the model has no use for, before any row is read."""
    if context.processor:
        _ = context.config.data.max_pixels and context.processor.settings
    enforce_facts(context.config, {VISION_MODEL: lambda: bool(context.processor)}, model=context.config.model.name)


def check_use_of_images(context: Context, *, has_images: bool, trains_on_them: bool = True) -> None:
    config = context.config
    facts = {IMAGES: has_images, TRAINING_IMAGES: has_images and trains_on_them}
    enforce_facts(config, facts, warn=context.reporter.warn)
    if not has_images:
        return
    check_images_supported(context.device, config.device, config.engine)
    if need_of(config.objective.build(), Teacher):
        raise InputError(
            f"objective={config.objective.name} takes no images, since a teacher may need other tokens for them. "
            "Let it write the answers with ftpipe predict, and train on those."
        )
    if config.until == "export":
        check_formats_take_images(context)


def check_formats_take_images(context: Context) -> None:
    for name, each in with_implied(context.config.export.formats).items():
        if not each.takes_images:
            raise InputError(
                f"The {name} export has no vision tower, and this run's rows have images. Use "
                "export.formats=[merged], which llama.cpp's own converter takes, or [adapter]."
            )
