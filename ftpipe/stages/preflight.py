"""Checks that reject an invalid run as early as possible, before time is spent on training.

`ftpipe plan` makes the same checks, except for those that need the weights or the machine that will train.
"""

from pathlib import Path

from ftpipe.backends.compatibility import check_base, check_packages, check_supported, check_torch
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.settings import EVAL_ROWS
from ftpipe.distributed.driver import check_engine
from ftpipe.exporters.export_cache import check_disk_space, mergeable_parameters
from ftpipe.exporters.format import ExportRequest, with_implied
from ftpipe.exporters.hub_upload import check_push_possible
from ftpipe.hardware.selection import family_that_overflows_fp16
from ftpipe.images import check_formats_take, check_image_settings, check_sampled_images, check_tokenized_images
from ftpipe.models.files import ModelFiles
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.need_handlers import extra_models, handlers_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import require_package
from ftpipe.pipeline.setting_declarations import shown
from ftpipe.pipeline.unused_settings import enforce_facts
from ftpipe.reports.upload_contents import UploadContents
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.lineage import Continuation, lineage_of
from ftpipe.runs.run import Run
from ftpipe.stages.bound import Bounded
from ftpipe.stages.prepare import Prepared
from ftpipe.stages.run_identity import confirmed_run, folder_for, identity_of, open_keys, train_task
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.settings import ROUTER_LOSS

_DIFFERENCES_NAMED, _LONGEST_SHOWN = 3, 40


def preflight(context: Context) -> None:
    """Check the data files, user code, objective and model, before any row is read or any weights are downloaded."""
    for name in context.config.trackers or []:
        require_package(name, f"trackers={name}", f"'ftpipe[{name}]'")
    # A missing file is reported before anything is downloaded.
    _ = context.data.sources, context.data.eval_sources, context.scorer
    # `plan` estimates the training, whichever stage is the last.
    if context.config.trains or context.is_dry_run:
        for handler in handlers_of(context):
            handler.check()
        check_model(context)
        check_precision(context, context.config.model.name, context.model, trains=True)
        for typed, files in extra_models(context).items():
            check_precision(context, typed, files, trains=True)
    if origin := Continuation.of(context.config):
        origin.check(context)


def check_machine(context: Context) -> None:
    """Refuse a device, engine or method that this machine or its packages cannot run."""
    config, device = context.config, context.hardware
    check_supported(device.kind, config.device, config.engine, config.method, config.train)
    if config.trains and context.is_dry_run:
        check_torch(device, config.engine, config.method)
    elif config.trains:
        check_engine(config, device)
        if device.reason:
            context.reporter.info(f"device=auto picked {device.kind}: {device.reason}.")
        check_packages(device, config.method, config.train)


def check_model(context: Context) -> None:
    """Refuse a model that cannot be trained with these settings, judging by its config files alone."""
    context.model.refuse_pickled()
    check_image_settings(context)
    check_base(context.model, context.device.type, context.config.method, context.config.engine)
    model = context.config.model
    facts = {ROUTER_LOSS: lambda: ModelStats.of(context.model, model.trust_remote_code).has_router_loss}
    enforce_facts(context.config, facts, model=model.name)


def check_precision(context: Context, name: str, model: ModelFiles, *, trains: bool) -> None:
    """Guard against fp16 for models known to overflow in it: raise, warn, or report that fp32 was chosen."""
    if context.hardware.precision != "fp16" or not (family := family_that_overflows_fp16(model.config)):
        return
    if context.device_for(model).precision != "fp16":
        context.reporter.info(
            f"device.precision=auto picked fp32 for {name}: {family} overflows in fp16, and this GPU has no bf16."
        )
    elif trains and context.same_run:
        context.reporter.warn(
            f"{family} can overflow in fp16, but this run was begun in it, so it stays that way. "
            "For a new run, add device.precision=fp32, and change output= if it is set."
        )
    elif trains:
        others = "bf16 or fp32" if context.device.type.find().has_bf16 else "fp32"
        raise InputError(
            f"device.precision=fp16 cannot train with {name}: {family}'s "
            f"activations pass 65,504, the largest number in fp16. Use device.precision={others}, or auto."
        )
    else:
        context.reporter.warn(f"{family} can overflow in fp16. If {name} does, add device.precision=fp32.")


def refuse_occupied(context: Context, folder: RunWriter) -> None:
    folder.refuse_others(train_task(context).key, lambda: _differences(context, folder))


def _differences(context: Context, run: Run) -> str:
    """Name the first settings and inputs in which a stored run differs from this command."""
    if not (then := run.record.get("identity")):
        return ""
    now = identity_of(context)
    # A rule has yet to choose these, and chooses by the other settings.
    still_open = open_keys(context) - set(then["given"]) if context.unresolved_train else set()
    changed = [
        key
        for key, value in then["settings"].items()
        if key in now["settings"].keys() - still_open and shown(value) != shown(now["settings"][key])
    ]
    # What a user typed comes before the defaults that follow from it.
    changed.sort(key=lambda key: key not in (*then["given"], *now["given"]))
    found = [_change(key, shown(then["settings"][key]), shown(now["settings"][key])) for key in changed]
    inputs = [name for name in then["inputs"] | now["inputs"] if then["inputs"].get(name) != now["inputs"].get(name)]
    found = [*(f"{name} changed" for name in inputs if name.startswith("the ")), *found]
    return "; ".join(found[:_DIFFERENCES_NAMED]) + ("; and more" if found[_DIFFERENCES_NAMED:] else "")


def _change(key: str, there: str, here: str) -> str:
    is_short = max(len(there), len(here)) <= _LONGEST_SHOWN
    return f"{key} is {there} there and {here} here" if is_short else f"{key} changed"


def check_output(context: Context) -> None:
    """Raise if the output folder holds another run, or if a text-only model cannot be exported as requested."""
    path = folder_for(context)
    # The key may also hold images, or settings that follow from the rows. Whether a folder with the same data has this
    # very run is then known only after tokenizing.
    is_key_final = not (context.data.processor or context.unresolved_train)
    if is_key_final or Run(path).record.get("data_fingerprint") != context.data.fingerprints:
        refuse_occupied(context, RunWriter(path, context.store.digests, context.reporter))
    if context.config.until == "export" and not context.data.processor:
        check_exports(context, path)


def check_exports(context: Context, output: Path) -> None:
    """Check that the model, machine and free disk space allow the export formats. This reads the weights' headers."""
    settings, precision = context.config.export, context.device.precision
    trusted = context.config.model.trust_remote_code
    if settings.hub_repo is not None:
        check_push_possible(settings)
    merging = {}
    for name, each in with_implied(settings.formats).items():
        each.preflight(context.model, settings, trusted)
        if not each.is_adapter and not each.is_present(output / each.path, settings, precision):
            merging[name] = each
    if merging and not context.is_dry_run:
        for package in ("torch", "accelerate"):
            require_package(package, f"export.formats=[{next(iter(merging))}]")
        parameters = mergeable_parameters(context.model, trusted, context.reporter)
        size = sum(each.size(parameters, settings, precision) for each in merging.values())
        check_disk_space([(context.store.root, size), (output, size)])


def check_prepared(context: Context, prepared: Prepared) -> None:
    """Check a vision model's settings and export formats, once it is known whether the data has images."""
    # Images are checked first, since no other fix helps a format that cannot take them.
    check_sampled_images(context, prepared.shapes)
    if context.config.until == "export" and context.data.processor:
        check_exports(context, folder_for(context))


def check_bounded(context: Context, bounded: Bounded) -> None:
    enforce_facts(context.config, {EVAL_ROWS: bounded.evaluation is not None})


def check_tokenized(context: Context, tokenized: Tokenized, halving_share: float | None) -> None:
    config = context.config
    enforce_facts(config, {EVAL_ROWS: tokenized.evaluation is not None})
    if context.same_run and not (context.is_dry_run or confirmed_run(context)):
        context.reporter.warn(
            f"These rows came out differently when {context.same_run.path} was trained, so this is another run. "
            "An image has been edited since, or ftpipe or a library has been upgraded."
        )
    if halving_share and not tokenized.evaluation:
        raise InputError("sweep.halving needs held-out rows, and this data has too few. Set data.eval_rows.")
    check_tokenized_images(context, tokenized.entry.result, is_sample=bool(tokenized.sampled_rows))
    if config.until == "export":
        check_template(context, tokenized.prompt_format)


def check_upload(context: Context, prompt_format: PromptFormat) -> None:
    """Refuse an upload that would send a prompt unasked, or replace another model. This needs the final train key."""
    if context.config.until == "export" and context.config.export.hub_repo:
        contents = UploadContents(context, folder_for(context), prompt_format, lineage_of(context))
        contents.check_early(train_task(context).key)


def check_template(context: Context, prompt_format: PromptFormat) -> None:
    """Raise if an export format cannot reproduce the prompts that training uses."""
    config = context.config
    check_formats_take(context, has_images=prompt_format.has_images)
    request = ExportRequest(base=context.model, prompt_format=prompt_format, settings=config.export)
    if prompt_format.is_chat:
        for each in with_implied(config.export.formats).values():
            each.preflight_template(request)
