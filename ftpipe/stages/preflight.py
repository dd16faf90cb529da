"""Preflight: refuse, as early as it can be known, whatever would stop a run later."""

from pathlib import Path

from ftpipe.backends.support import check_base, check_packages, check_supported
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import check_engine
from ftpipe.exporters.export_cache import check_disk_space, mergeable_parameters
from ftpipe.exporters.format import ChatTemplate, refuse_idle_settings, with_implied
from ftpipe.exporters.hub_upload import check_push_possible
from ftpipe.models.stats import ModelStats
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.versions import require_package
from ftpipe.runs.context import Context
from ftpipe.runs.continuing import ContinuedRun
from ftpipe.scorers.settings import AUTO
from ftpipe.stages.images import check_formats_take_images, check_image_settings
from ftpipe.stages.precision import check_precision
from ftpipe.stages.teacher import check_teacher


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
    config = context.config
    if config.train.router_loss and not ModelStats.of(context.model, config.model.trust_remote_code).has_router_loss:
        raise InputError(
            f"train.router_loss has no effect on model.name={config.model.name}: transformers defines no "
            "load-balancing loss for it. It has no routers, or balances them in another way. Remove the setting."
        )


def check_exports(context: Context, output: Path) -> None:
    """Check the formats against the model, the machine and the disks. This reads the headers of the weights."""
    settings, precision = context.config.export, context.device.precision
    trusted = context.config.model.trust_remote_code
    refuse_idle_settings(settings)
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
    train, scoring = context.config.train, context.config.eval
    undoing = {
        "train.eval_every=null": train.eval_every,
        "train.show_answers=0": train.show_answers,
        "eval.score=none": scoring.is_on and scoring.score != AUTO,
    }
    if fix := next((fix for fix, is_set in undoing.items() if is_set), None):
        raise InputError(
            f"{fix.partition('=')[0]} has no effect, since there are no rows to evaluate on. Hold some out with "
            f"data.eval_rows, give data.eval_path, or add {fix}."
        )
