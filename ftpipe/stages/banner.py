"""Prints a summary of the loaded model before training, based on the model itself and not on the settings."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from ftpipe.backends.self_check import NO_SHARED_STATE
from ftpipe.hardware.devices import ACCELERATORS
from ftpipe.inference.loader import ModelLoader
from ftpipe.methods.settings import MethodSettings
from ftpipe.pipeline.progress import count
from ftpipe.runs.record import ChosenSetting
from ftpipe.stages.chosen_settings import describe_chosen

_IMAGES = {
    "frozen": "the vision tower and the projector are frozen, so each image is encoded once",
    "projector": "the projector trains in full, and the vision tower is frozen",
    "tower": "the vision tower and the projector train",
}


def print_banner(chosen: Mapping[str, ChosenSetting], loader: ModelLoader) -> None:
    """Print the model, device, trainable parameters, fast paths and chosen settings. Warn of layers that stay idle."""
    spec, info, execution = loader.spec, loader.info(), loader.backend.execution
    device, reporter = spec.device, spec.reporter
    trainable, total, rows = info["trainable_parameters"], info["parameters"], info["trained_token_rows"]
    refused = info["refused_fast_paths"]
    lines = {
        "model": f"{spec.name}, {info['quantization'] or info['weights']} weights" + _four_bit_share(info),
        "device": f"{info['device']} ({info['hardware']}), {info['arithmetic']} arithmetic",
        "engine": f"{spec.engine.name}, {count(execution.ranks, 'rank')}" if spec.engine.is_distributed else "",
        "trainable": f"{trainable:,} of {total:,} parameters ({trainable / total:.1%})"
        + (f", with embeddings for {' '.join(rows)}" if rows else ""),
        "adapters": _adapters(info, has_dropout=bool(spec.method.dropout)),
        "images": _IMAGES.get(info.get("vision", ""), ""),
        "batching": f"micro-batches of up to {execution.max_tokens:,} tokens"
        + (" in static shapes" if execution.static_shapes else "")
        + f", gradient checkpointing {checkpointing_in_words(*execution.recomputation)}",
        "fast": f"{', '.join(execution.fast_paths)} (checked against the plain model)"
        if execution.fast_paths
        else "none: the plain path",
        "kernels": _refused_kernels(info.get("refused_kernels") or {}),
        "checked": _device_check(info),
        "chosen": describe_chosen(chosen, indent=12),
    }
    reporter.info("\n".join(f"  {label:<9} {text}" for label, text in lines.items() if text))
    if device.count > 1 and not spec.engine.is_distributed:
        reporter.info(
            f"  This run uses one of {count(device.count, ACCELERATORS[device.kind].noun)}. "
            "To use them all, add engine=ddp, or engine=fsdp if the model does not fit on one."
        )
    if _has_frozen_experts(info) and not spec.method.targets:
        reporter.warn(f"This model's routed experts get no adapter: {_why_experts_are_frozen(spec.method)}")
    if info.get("stacks_in_4_bits"):
        reporter.info(
            "  transformers cannot load these experts in 4 bits, so outside ftpipe the adapter meets other weights "
            "than it trains on. export.formats=[merged] gives the trained model."
        )
    if idle := info.get("layers_without_gradient"):
        reporter.warn(
            f"Text gives no gradient to {count(len(idle), 'adapted layer')}, such as {idle[0]}. "
            "They stay as they are in the base; method.targets can leave them out."
        )
    for reason in dict.fromkeys(refused.values()):
        paths = " and ".join(path for path in refused if refused[path] == reason)
        if reason == NO_SHARED_STATE:
            reporter.info(f"  This model trains without {paths}: {reason}.")
        else:
            reporter.warn(f"This model takes the plain path in place of {paths}: {reason}.")


def checkpointing_in_words(share: float, offloads: bool) -> str:
    if offloads:
        return "on, with activations in main memory"
    return "off" if not share else "on" if share == 1 else f"in {share:.0%} of the blocks"


def _refused_kernels(reasons: dict[str, str]) -> str:
    names = {reason: [name for name in reasons if reasons[name] == reason] for reason in reasons.values()}
    return "; ".join(f"plain torch for {', '.join(names[reason])} ({reason})" for reason in names)


def _device_check(info: dict[str, Any]) -> str:
    if not (longest := info["device_checked_up_to"]):
        return ""
    return f"{info['device']} in {info['arithmetic']} agrees with the CPU in fp32, on rows of up to {longest:,} tokens"


def _four_bit_share(info: dict[str, Any]) -> str:
    if not (in_4_bits := info.get("four_bit_parameters")):
        return ""
    return f" ({in_4_bits / (info['parameters'] - info['trainable_parameters']):.1%} of them in 4 bits)"


def _adapters(info: dict[str, Any], *, has_dropout: bool) -> str:
    """Describe where the adapters are, as in "q_proj, v_proj in layers 0-15"."""
    if not (blocks := info.get("adapted_blocks")):
        return ""
    names, ranks = list(info["adapted_layers"]), info.get("expert_ranks")
    if ranks:
        stacks = info["adapted_stacks"]
        which = f"experts' {stacks[0]}" if len(stacks) == 1 else "experts"
        dropout = ", no dropout" if has_dropout and stacks else ""
        names.append(f"{which} (rank {' and '.join(map(str, ranks))} each{dropout})")
    runs = [[number for _, number in run] for _, run in groupby(enumerate(blocks), lambda pair: pair[1] - pair[0])]
    where = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{', '.join(names)} in {'layers' if len(blocks) > 1 else 'layer'} {where}" + (
        "; the experts are frozen" if _has_frozen_experts(info) else ""
    )


def _has_frozen_experts(info: dict[str, Any]) -> bool:
    return info.get("expert_ranks") == [] and not info["stacks_train_in_full"]


def _why_experts_are_frozen(method: MethodSettings) -> str:
    if method.legacy_experts:
        return "method.legacy_experts=true trains it as an earlier release did."
    if method.build().has_magnitudes:
        return "peft has no DoRA for stacked experts. method=lora trains them."
    if method.modules_to_save:
        return "method.modules_to_save trains them in full, or they are stored in a way that peft cannot adapt."
    unquantized = " They are not quantized either." if method.build().quantizes_base else ""
    return f"they are stored in a way that peft cannot adapt.{unquantized}"
