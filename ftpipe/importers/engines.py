"""Translating DeepSpeed and FSDP settings into `engine`, and per-device batch sizes into a global batch size."""

import re
from math import prod

from ftpipe.importers.key_report import OFF, Keys, Verdict, VerdictRules, read_config
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count

TUNING = "ftpipe sets up the engine itself."
_LEFT_TO_THE_TRAINER = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
_DEEPSPEED: VerdictRules = {
    Verdict.NEEDLESS: {
        f"bf16 fp16 {_LEFT_TO_THE_TRAINER}": "It is left to the trainer's own setting.",
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown steps_per_print compile "
        "activation_checkpointing flops_profiler comms_config monitor_config": TUNING,
    },
    Verdict.CANNOT: {
        "optimizer": "ftpipe's optimizers are all forms of AdamW.",
        "scheduler": "DeepSpeed's schedule replaces the trainer's. Remove it, and set the schedule in the config.",
    },
}
# ZeRO 2 gives the result of ZeRO 1.
_ZERO_ENGINES = {0: "ddp", 1: "zero2", 2: "zero2", 3: "zero3"}
_ONLY_TUNING: VerdictRules = {Verdict.NEEDLESS: {"*": TUNING}}
_TRAINER_BATCH = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
# The files that come with Axolotl and LLaMA-Factory, whose names say all that they set.
_SHIPPED_FILE = re.compile(
    r"(?:^|/)(?:zero|ds_z)([0-3])(?:_bf16|_torch_compile)?(_(?:cpu)?offload\w*?)?(?:_config)?\.json$"
)


def engine(keys: Keys, deepspeed: str = "deepspeed") -> None:
    """Translate the imported config's DeepSpeed or FSDP settings. DeepSpeed wins if both are present."""
    if deepspeed in keys:
        _deepspeed(keys, deepspeed)
    elif keys.tree.get("fsdp") or "fsdp_config" in keys:
        _fsdp(keys)
    keys.needless("fsdp", OFF)
    keys.needless("fsdp_version fsdp_transformer_layer_cls_to_wrap", TUNING)


def _deepspeed(keys: Keys, key: str) -> None:
    if isinstance(keys.tree[key], dict):
        config = keys.inner(key)
    elif not keys.has_file(str(keys.tree[key])) and (shipped := _SHIPPED_FILE.search(str(keys.tree[key]))):
        stage, offloads = shipped.groups()
        offload = {"engine.offload": "parameters" if stage == "3" else "optimizer"} if offloads else {}
        keys.translate(key, {"engine": _ZERO_ENGINES[int(stage)], **offload}, "It comes with the trainer.")
        return
    else:
        try:
            tree, _ = read_config(keys.located(str(keys.tree[key])))
        except InputError as error:
            advice = "Import from the folder that you train in, or set engine=zero2 or zero3 yourself."
            keys.cannot(key, f"{error} {advice}")
            return
        keys.needless(key, "The recipe needs no DeepSpeed file.")
        config = Keys(tree, keys.ledger, f"{key}.")
    zero = config.inner("zero_optimization")
    stage = zero.number("stage")
    zero.translate("stage", {"engine": _ZERO_ENGINES.get(int(stage), "ddp")})
    for name, what in (("offload_optimizer", "optimizer"), ("offload_param", "parameters")):
        place = (zero.get(name, dict) or {}).get("device", "none")
        if stage and place == "cpu":
            zero.translate(name, {"engine.offload": what})
        elif stage and place != "none":
            zero.cannot(name, "ftpipe offloads to main memory only.")
    zero.close(_ONLY_TUNING)
    # transformers refuses a file whose numbers are not the config's own.
    if (config.get("optimizer", dict) or {}).get("type") in ("Adam", "AdamW"):
        config.needless("optimizer", "It is left to the trainer's own setting.")
    config.close(_DEEPSPEED)


def _fsdp(keys: Keys) -> None:
    options = "" if keys.tree.get("fsdp") is True else " ".join(keys.names("fsdp"))
    if isinstance(keys.tree.get("fsdp_config"), str):
        keys.differs("fsdp_config", "That file is not read. For offloading, add engine.offload=parameters.")
        config = Keys({}, keys.ledger)
    else:
        config = keys.inner("fsdp_config")
    keys.translate("fsdp fsdp_config", {"engine": "fsdp"})
    if config.on(offload := config.first("offload_params fsdp_offload_params")):
        config.translate(offload, {"engine.offload": "parameters"})
    elif "offload" in options:
        keys.translate("fsdp", {"engine.offload": "parameters"})
    config.close(_ONLY_TUNING)


def fit_to_engine(keys: Keys, method: str, *, has_images: bool = False) -> None:
    """Fall back to FSDP or plain AdamW where ftpipe does not support the imported engine or optimizer setup."""
    # `method` lists the config's keys that chose the fine-tuning method, for the report.
    settings = keys.settings
    is_zero_3, is_zero = settings.get("engine") == "zero3", settings.get("engine") in ("zero2", "zero3")
    has_kl = settings.get("objective") == "grpo" and settings.get("objective.beta")
    if is_zero_3 and settings.get("method") == "qlora":
        _use_fsdp(keys, f"{method} deepspeed", "shards no 4-bit model")
    elif is_zero_3 and has_images:
        _use_fsdp(keys, "deepspeed", "takes no images")
    elif is_zero and (has_kl or settings.get("objective.on_policy")):
        _use_fsdp(keys, "deepspeed", "holds no second model")
    keeps_fp32 = settings.get("engine") in ("zero2", "zero3") or "engine.offload" in settings
    if keeps_fp32 and settings.get("train.optimizer", "adamw") != "adamw":
        reason = "Under ZeRO or offloading, the moments are in fp32."
        keys.differs(keys.name("train.optimizer"), reason, {"train.optimizer": "adamw"})


def _use_fsdp(keys: Keys, names: str, lack: str) -> None:
    keys.differs(names, f"Here, that ZeRO stage {lack}. FSDP gives the same result.", _as_fsdp(keys))


def _as_fsdp(keys: Keys) -> dict[str, str]:
    # FSDP offloads the optimizer only together with the weights.
    return {"engine": "fsdp"} | ({"engine.offload": "parameters"} if "engine.offload" in keys.settings else {})


def batch(keys: Keys, devices: int | None, factors: dict[str, int] = _TRAINER_BATCH, together: int = 1) -> None:
    """Translate the per-device batch size and gradient accumulation into the global train.batch_size.

    `factors` maps each config key to multiply (batch size, accumulation steps) to its default. `together` is the number
    of devices that share the same rows, as under tensor or context parallelism.
    """
    numbers = [keys.number(key, default) for key, default in factors.items()]
    parts = " × ".join(map(str, numbers))
    groups, rest = divmod(devices or together, together)
    size, names = {"train.batch_size": prod(numbers) * groups}, " ".join(factors)
    unit, shared = ("device", "") if together == 1 else ("group", f" of {together} devices")
    if rest:
        keys.cannot(names, f"--devices must be a multiple of {together}, since so many devices share their rows.")
    elif devices:
        keys.translate(names, size, f"That is {parts} on each of {count(groups, unit)}{shared}.")
    else:
        reason = f"That is {parts} on one {unit}{shared}. If you train on more, import with --devices N."
        keys.differs(names, reason, size)
    default_to_ddp(keys, devices)


def default_to_ddp(keys: Keys, devices: int | None) -> None:
    if (devices or 1) > 1 and "engine" not in keys.settings:
        keys.translate("", {"engine": "ddp"}, "It is how several devices train without DeepSpeed or FSDP.")


def model_parallelism(keys: Keys, names: str) -> int:
    """Translate tensor, context or expert parallelism to weight sharding. Return the parallel sizes' product."""
    degrees = {name: int(keys.number(name)) for name in names.split() if keys.number(name) > 1}
    if degrees:
        is_sharded = keys.settings.get("engine") == "zero3"
        reason = (
            "Weights are sharded, but no row, matrix product or layer of experts is split. The loss is the same, "
            "and each card needs the memory for a whole row and a whole block. ftpipe plan says whether they fit."
        )
        keys.differs(" ".join(degrees), reason, {} if is_sharded else _as_fsdp(keys))
    keys.needless(names, OFF)
    return prod(degrees.values())


def packing(keys: Keys, names: str) -> None:
    """Where the config packs, turn its batch of packed sequences into tokens. Call it after `batch`."""
    settings = keys.settings
    if keys.on(names) and {"train.batch_size", "data.max_length"} <= settings.keys():
        sequences, length = settings.pop("train.batch_size"), settings["data.max_length"]
        reason = f"A step holds {count(sequences, 'packed sequence')} of {length:,} tokens."
        keys.translate(names, {"train.batch_tokens": sequences * length}, reason)
    keys.needless(names, "Rows are always packed, which changes no result.")
