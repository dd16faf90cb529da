"""What is checked once a run knows its machine and its model, before any weights download."""

from pathlib import Path
from typing import Any

from ftpipe.backends.mlx.architectures import Architecture
from ftpipe.backends.support import check_supported
from ftpipe.distributed.setup import check_engine
from ftpipe.exporters.merged import stored_precision
from ftpipe.exporters.pushing import check_push_possible
from ftpipe.exporters.settings import PATHS
from ftpipe.exporters.sizes import check_room, export_bytes, parameter_count
from ftpipe.hardware.selection import Device, choose_device, require_package, set_environment, set_hpu_environment
from ftpipe.models.files import tokenizer_fingerprint
from ftpipe.models.loading import explain_model_failures
from ftpipe.models.quantized import check_base, quantization_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.pipeline.versions import version_of
from ftpipe.runs.context import Context
from ftpipe.runs.saved import SavedRun
from ftpipe.runs.settings import Config
from ftpipe.training.token_info import TokenInfo


def ready_device(config: Config, reporter: Reporter) -> Device:
    set_environment(config.device)
    device = choose_device(config.device, must_exist=config.trains)
    check_supported(device.kind, config.device, config.engine, config.method, config.train)
    if not config.trains:
        return device
    check_engine(config, device)
    if device.reason:
        reporter.info(f"device=auto picked {device.kind}: {device.reason}.")
    if device.kind == "hpu":
        set_hpu_environment(Path(config.cache or "").expanduser().absolute())
    if device.kind != "mlx":
        for package in ["torch", "peft"] + ["bitsandbytes"] * (config.method.name == "qlora"):
            require_package(package, f"method={config.method.name}")
    if config.train.optimizer != "adamw":
        require_package("bitsandbytes", f"train.optimizer={config.train.optimizer}")
    return device


def check_same_model(context: Context, run: SavedRun) -> None:
    name = context.config.model.name
    if run.chained_from and not any(Path(each).expanduser().exists() for each in (name, name.rsplit("@", 1)[0])):
        raise InputError(f"{run.path} started from the run {name}, which is gone. Add model.name= with its new place.")
    if context.model.weights_digest != run.record["model"]["digest"]:
        raise InputError(
            f"model.name={name} is no longer the model that {run.path} was trained from. "
            "Add model.name= with the original's place."
        )


def check_model(context: Context, device: Device) -> None:
    config = context.config
    check_base(context.model, device.kind, config.method.name, config.method.double_quant)
    if config.engine.shards_weights and quantization_of(context.model.config):
        raise InputError(f"engine={config.engine.name} cannot shard a 4-bit model. Use engine=ddp or zero2.")
    if device.kind == "mlx":
        Architecture.of(config.model.name, context.model.config)


def check_exports_possible(context: Context, device: Device, output_folder: Path) -> None:
    settings = context.config.export
    settings.refuse_idle()
    if settings.hub_repo is not None:
        check_push_possible(settings)
    if "gguf" in settings.wanted:
        from ftpipe.exporters.gguf.export import check_gguf_possible

        check_gguf_possible(context.model, settings, context.config.model.trust_remote_code)
    if "ollama" in settings.wanted:
        from ftpipe.exporters.ollama.export import check_ollama_possible

        check_ollama_possible(context.model, settings)
    is_there = {
        "merged": stored_precision(output_folder / PATHS["merged"]) == (settings.precision or device.precision),
        "gguf": (output_folder / PATHS["gguf"]).exists(),
    }
    if missing := [name for name in is_there if name in settings.wanted and not is_there[name]]:
        for package in ("torch", "accelerate"):
            require_package(package, f"export.formats=[{missing[0]}]")
        question = {"parameters to merge": context.model.weights_digest, "transformers": version_of("transformers")}
        parameters = context.store.memoize(question, lambda: _if_mergeable(context), lambda _: True)["parameters"]
        size = sum(export_bytes(name, parameters, settings, device.precision) for name in missing)
        check_room([(context.store.root, size), (output_folder, size)])


def check_prompts_possible(context: Context, tokens: TokenInfo) -> None:
    """What only the chat template in use can show: whether llama.cpp and Ollama can prompt as training does."""
    config, settings = context.config, context.config.export

    def judge() -> dict[str, Any]:
        from ftpipe.exporters.gguf.architecture import Unsupported
        from ftpipe.exporters.gguf.export import refusal
        from ftpipe.exporters.gguf.prompting import load_prompting
        from ftpipe.exporters.ollama.layout import layout_of

        try:
            prompting = load_prompting(
                tokens.tokenizer_folder, config.model.trust_remote_code, config.data.template_date, settings
            )
        except Unsupported as cause:
            raise refusal(context.model, cause) from None
        if "ollama" in settings.wanted:
            layout_of(prompting)
        return {}

    if "gguf" in settings.wanted and tokens.is_chat:
        tokenizer = tokenizer_fingerprint(tokens.tokenizer_folder, context.store)
        question = ["can be prompted", tokenizer, "ollama" in settings.wanted, bool(settings.converter)]
        context.store.memoize(question, judge, lambda _: True)


def check_same_four_bits(context: Context, device: Device, trained_on: str) -> None:
    """Elsewhere QLoRA would be merged into weights that it never saw, and be checked against those."""
    config = context.config
    was_quantized = config.method.name == "qlora" and not quantization_of(context.model.config)
    if was_quantized and (trained_on == "mlx") != (device.kind == "mlx") and config.export.wanted != ["adapter"]:
        raise InputError(
            f"This QLoRA run was trained on {trained_on}, whose 4-bit format differs from that on {device.kind}, "
            f"so it cannot be merged there. Add device={'mlx' if trained_on == 'mlx' else 'cpu'}."
        )


def _if_mergeable(context: Context) -> dict[str, Any]:
    import torch

    from ftpipe.exporters.weights.base_weights import BaseWeights

    files = context.model
    with explain_model_failures(files.name):
        BaseWeights(files, context.config.model.trust_remote_code, [], torch.float32, context.reporter)
    return {"parameters": parameter_count(files.folder)}
