"""The lines that a run prints once its model is loaded. They tell what was observed, not what was asked for."""

from typing import Any

from ftpipe.hardware.table import ACCELERATORS
from ftpipe.pipeline.reporting import count
from ftpipe.runs.context import Context
from ftpipe.training.batching.plan import ExecutionOptions


def announce(context: Context, info: dict[str, Any], execution: ExecutionOptions, refused: dict[str, str]) -> None:
    config, device, reporter = context.config, context.device, context.reporter
    trainable, total, rows = info["trainable_parameters"], info["parameters"], info["trained_token_rows"]
    lines = {
        "model": f"{config.model.name}, {info['quantization'] or info['weights']} weights",
        "device": f"{info['device']} ({info['hardware']}), {info['arithmetic']} arithmetic",
        "engine": f"{config.engine.name}, {count(execution.ranks, 'rank')}" if config.engine.is_distributed else "",
        "trainable": f"{trainable:,} of {total:,} parameters ({trainable / total:.1%})"
        + (f", with embeddings for {' '.join(rows)}" if rows else ""),
        "batching": f"micro-batches of up to {execution.max_tokens:,} tokens"
        + (" in static shapes" if execution.static_shapes else "")
        + f", gradient checkpointing {'on' if execution.gradient_checkpointing else 'off'}",
        "fast": f"{', '.join(execution.fast_paths)} (checked against the plain model)"
        if execution.fast_paths
        else "none: the plain path",
    }
    reporter.info("\n".join(f"  {label:<9} {text}" for label, text in lines.items() if text))
    if device.count > 1 and not config.engine.is_distributed:
        reporter.info(
            f"  This run uses one of {count(device.count, ACCELERATORS[device.kind].noun)}. "
            "To use them all, add engine=ddp, or engine=fsdp if the model does not fit on one."
        )
    if info.get("unpacks_4_bits_wrongly"):
        reporter.warn(
            "On this CPU, bitsandbytes unpacks this model's 4-bit layers with the wrong scales, since their width "
            "is no multiple of 64. The adapter will not suit the model elsewhere. Use method=lora, or a GPU."
        )
    for reason in dict.fromkeys(refused.values()):
        paths = " and ".join(path for path in refused if refused[path] == reason)
        reporter.warn(f"This model takes the plain path in place of {paths}: {reason}.")
