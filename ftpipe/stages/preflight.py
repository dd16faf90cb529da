"""Preflight: refuse, as early as it can be known, whatever would stop a run later."""

from pathlib import Path

from ftpipe.backends.support import check_base, check_packages, check_supported
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.settings import EVAL_ROWS
from ftpipe.distributed.driver import check_engine
from ftpipe.exporters.export_cache import check_disk_space, mergeable_parameters
from ftpipe.exporters.format import ChatTemplate, with_implied
from ftpipe.exporters.hub_upload import check_push_possible
from ftpipe.models.stats import ModelStats
from ftpipe.pipeline.applicability import enforce_facts
from ftpipe.pipeline.versions import require_package
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.stages.images import check_formats_take_images, check_image_settings
from ftpipe.stages.precision import check_precision
from ftpipe.stages.teacher import check_teacher
from ftpipe.training.settings import ROUTER_LOSS


def preflight(context: Context) -> None:
    """Check all else that can be checked before the data is read and the weights are downloaded."""
    for name in context.config.trackers or []:
        require_package(name, f"trackers={name}", f"'ftpipe[{name}]'")
    # A missing file is reported before anything is downloaded.
    _ = context.data.sources, context.data.eval_sources, context.scorer
    if context.config.trains:
        check_objective(context)
        check_model(context)
        check_precision(context)
    if origin := ContinuedRun.of(context.config):
        origin.check(context)


def check_objective(context: Context) -> None:
    _ = context.rewards
    check_teacher(context)


def check_machine(context: Context) -> None:
    config, device = context.config, context.hardware
    check_supported(device.kind, config.device, config.engine, config.method, config.train)
    if config.trains:
        check_engine(config, device)
        if device.reason:
            context.reporter.info(f"device=auto picked {device.kind}: {device.reason}.")
        check_packages(device, config.method, config.train)


def check_model(context: Context) -> None:
    context.model.refuse_pickled()
    check_image_settings(context)
    check_base(context.model, context.device.type, context.config.method, context.config.engine)
    model = context.config.model
    facts = {ROUTER_LOSS: lambda: ModelStats.of(context.model, model.trust_remote_code).has_router_loss}
    enforce_facts(context.config, facts, model=model.name)


def check_exports(context: Context, output: Path) -> None:
    """Check the formats against the model, the machine and the disks. This reads the headers of the weights."""
    settings, precision = context.config.export, context.device.precision
    trusted = context.config.model.trust_remote_code
    if settings.hub_repo is not None:
        check_push_possible(settings)
    merging = {}
    for name, each in with_implied(settings.formats).items():
        each.preflight(context.model, settings, trusted)
        if not each.is_adapter and not each.is_present(output / each.path, settings, precision):
            merging[name] = each
    if merging:
        for package in ("torch", "accelerate"):
            require_package(package, f"export.formats=[{next(iter(merging))}]")
        parameters = mergeable_parameters(context.model, trusted, context.reporter)
        size = sum(each.size(parameters, settings, precision) for each in merging.values())
        check_disk_space([(context.store.root, size), (output, size)])


def check_template(context: Context, tokens: PromptFormat) -> None:
    """Check that each format can prompt as training does, which only the tokenize stage's template shows."""
    config = context.config
    if tokens.has_images:
        check_formats_take_images(context)
    template = ChatTemplate(
        context.model, config.model.trust_remote_code, tokens.tokenizer_folder, config.data.template_date, config.export
    )
    for each in with_implied(config.export.formats).values() if tokens.is_chat else ():
        each.preflight_template(template)


def refuse_idle_evaluation_settings(context: Context) -> None:
    enforce_facts(context.config, {EVAL_ROWS: False})
