"""What becomes of fp16 for the model families that overflow in it."""

from dataclasses import replace

from ftpipe.hardware.selection import family_that_overflows_fp16
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import user_path
from ftpipe.runs.context import Context
from ftpipe.runs.run import Run
from ftpipe.stages.train import train_task


def check_precision(context: Context) -> None:
    """Refuse fp16 before the data is read, unless the command may mean a run that was begun in it."""
    if (models := _overflowing_models(context)) and not _runs_in_fp16(context):
        for model in models:
            _refuse_fp16(model)


def with_training_precision(context: Context) -> Context:
    """Keep a run in fp16 if an earlier release began it so. For any other, refuse fp16, or say why it is not picked."""
    if not (context.config.trains and (models := _overflowing_models(context))):
        return context
    in_fp16 = replace(context, config=replace(context.config, device=replace(context.config.device, precision="fp16")))
    if train_task(in_fp16).key in _runs_in_fp16(context):
        context.reporter.warn(
            f"{_overflowing_family(models[0])} can overflow in fp16, but this run was begun in it, so it stays that "
            "way. For a new run, add device.precision=fp32, and change output= if it is set."
        )
        return in_fp16
    for model in models:
        _refuse_fp16(model)
        explain_precision(model)
    return context


def explain_precision(context: Context) -> None:
    """Say why `auto` passed fp16 over for the context's model, or warn where fp16 is asked for."""
    if not (family := _overflowing_family(context)):
        return
    name = context.config.model.name
    if context.device.precision == "fp16":
        context.reporter.warn(f"{family} can overflow in fp16. If {name} does, add device.precision=fp32.")
    else:
        context.reporter.info(
            f"device.precision=auto picked fp32 for {name}: {family} overflows in fp16, and this GPU has no bf16."
        )


def _refuse_fp16(context: Context) -> None:
    if context.device.precision == "fp16":
        others = "bf16 or fp32" if context.device.type.find().has_bf16 else "fp32"
        raise InputError(
            f"device.precision=fp16 cannot train with {context.config.model.name}: {_overflowing_family(context)}'s "
            f"activations pass 65,504, the largest number in fp16. Use device.precision={others}, or auto."
        )


def _overflowing_family(context: Context) -> str | None:
    """Return the model's family if other models would get fp16 here, and it overflows in that."""
    return family_that_overflows_fp16(context.model.config) if context.hardware.precision == "fp16" else None


def _overflowing_models(context: Context) -> list[Context]:
    return [each for each in (context, context.teacher) if each and _overflowing_family(each)]


def _runs_in_fp16(context: Context) -> set[str]:
    """Return the train keys of the fp16 runs in and under `output` that are finished, or can go on."""
    output = user_path(context.config.output or "runs")
    records = [Run(folder).record for folder in (output, *output.glob("*/"))]
    return {
        record["train_key"]
        for record in records
        if record.get("precision") == "fp16"
        and ("training" in record or ("planned_steps" in record and record.get("status") != "failed"))
    }
