"""The engine, from DeepSpeed's and FSDP's settings, and the batch of a whole step."""

from math import prod

from ftpipe.config.importing.files import located, read_config
from ftpipe.config.importing.ledger import Keys, Rules, Verdict
from ftpipe.pipeline.errors import InputError

TUNING = "ftpipe sets up the engine itself."
_DEEPSPEED: Rules = {
    Verdict.NEEDLESS: {
        "bf16 fp16 train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping": (
            "It is left to the trainer's own setting."
        ),
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown steps_per_print compile "
        "activation_checkpointing flops_profiler comms_config monitor_config": TUNING,
    },
    Verdict.DIFFERS: {"optimizer scheduler": "The trainer's own settings are translated, and not these."},
}
_ONLY_TUNING: Rules = {Verdict.NEEDLESS: {"*": TUNING}}
PACKED = (
    "There, a batch counts packed sequences. Here it counts rows, so a step holds fewer tokens. "
    "To match, multiply train.batch_size by the rows that fit into one sequence."
)
_SHARDING = ("zero2", "zero3", "fsdp")


def engine(keys: Keys, deepspeed: str = "deepspeed") -> None:
    """Translate the engine. The method and the optimizer must have been translated."""
    if deepspeed in keys:
        _deepspeed(keys, deepspeed)
    elif keys.tree.get("fsdp") or "fsdp_config" in keys:
        _fsdp(keys)
    keys.needless("fsdp", "Switched off.")
    keys.needless("fsdp_version fsdp_transformer_layer_cls_to_wrap", TUNING)


def _deepspeed(keys: Keys, key: str) -> None:
    if isinstance(keys.tree[key], dict):
        config = keys.inner(key)
    else:
        name = str(keys.tree[key])
        try:
            tree, _ = read_config(located(name, keys.ledger.config))
        except InputError as error:
            keys.cannot(
                key, f"{error} Import from the folder that you train in, or set engine=zero2 or zero3 yourself."
            )
            return
        keys.needless(key, "The recipe needs no DeepSpeed file.")
        config = Keys(tree, keys.ledger, f"{key}.")
    zero = config.inner("zero_optimization")
    stage = zero.number("stage")
    if stage == 1:
        zero.differs("stage", "ZeRO 2 shards the gradients too. The result is the same.", {"engine": "zero2"})
    else:
        zero.translate("stage", {"engine": {2: "zero2", 3: "zero3"}.get(int(stage), "ddp")})
    for name, what in (("offload_optimizer", "optimizer"), ("offload_param", "parameters")):
        place = (zero.get(name, dict) or {}).get("device", "none")
        if stage and place == "cpu":
            zero.translate(name, {"engine.offload": what})
        elif stage and place != "none":
            zero.cannot(name, "ftpipe offloads to main memory only.")
    zero.close(_ONLY_TUNING)
    for name in (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ):
        if name in config and config.tree[name] != "auto":
            config.differs(name, "The trainer's own settings are translated, and not these.")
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


def fit_to_engine(keys: Keys, method: str, optimizer: str) -> None:
    """Deal with what the engine cannot be combined with. The arguments name the keys that asked for it."""
    settings = keys.ledger.settings
    if settings.get("engine") in ("zero3", "fsdp") and settings.get("method") == "qlora":
        settings.pop("engine.offload", None)
        reason = "A 4-bit model is not sharded. The result is the same, but each card must hold the whole model."
        keys.differs(f"{method} fsdp fsdp_config deepspeed", reason, {"engine": "ddp"})
    if settings.get("engine") in _SHARDING and settings.get("train.optimizer", "adamw") != "adamw":
        keys.differs(optimizer, "A sharded optimizer keeps its moments in fp32.", {"train.optimizer": "adamw"})


def batch(keys: Keys, factors: dict[str, int], devices: int | None) -> None:
    """`factors` has the keys whose product is one device's rows in a step, each with the trainer's default."""
    rows = prod(keys.number(key, default) for key, default in factors.items())
    parts = " × ".join(f"{keys.number(key, default)}" for key, default in factors.items())
    size, names = {"train.batch_size": rows * (devices or 1)}, " ".join(factors)
    if devices:
        keys.translate(names, size, f"That is {parts} on each of {devices} {'devices' if devices > 1 else 'device'}.")
    else:
        keys.differs(names, f"That is {parts} on one device. If you train on more, import with --devices N.", size)
    spread(keys, devices)


def spread(keys: Keys, devices: int | None) -> None:
    if (devices or 1) > 1 and "engine" not in keys.ledger.settings:
        keys.translate("", {"engine": "ddp"}, "It is how several devices train without DeepSpeed or FSDP.")


def model_parallelism(keys: Keys, names: str) -> None:
    for name in names.split():
        if keys.number(name) > 1:
            keys.cannot(name, "ftpipe splits rows and weights over devices, but no single row or matrix product.")
    keys.needless(names, "Switched off.")


def packing(keys: Keys, names: str) -> None:
    if any(keys.on(name) for name in names.split()):
        keys.differs(names, PACKED)
    keys.needless(names, "Rows are always packed, which changes no result.")
