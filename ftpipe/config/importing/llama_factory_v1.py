"""A config in LLaMA-Factory's v1 format, which has other names and defaults than its first one."""

from ftpipe.config.importing import adapters, engines, images, llama_factory, sources, training
from ftpipe.config.importing.files import from_here, located, read_config
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict
from ftpipe.config.importing.sources import Source
from ftpipe.pipeline.errors import InputError

_ADAPTER = adapters.AdapterNames("r", "modules_to_save")
_RULES: Rules = {
    Verdict.NEEDLESS: {
        "kernel_config": training.KERNELS,
        "init_config cp_mode dp_size mp_* dist_timeout": engines.TUNING,
        "enable_activation_checkpointing": training.RECOMPUTED,
        "batching_workers": training.NO_LOADER,
        "sample_backend max_new_tokens": "Training does not use it.",
    },
    Verdict.CANNOT: {"optim_config": training.ONLY_ADAMW, "lr_scheduler_config": training.SCHEDULES},
}


def translate(keys: Keys, devices: int | None) -> None:
    training.model(keys, "model", "")
    if keys.tree.get("model_class") == "llm":
        keys.needless("model_class", training.OWN_FILES)
    _method(keys)
    llama_factory.objective(keys, "dpo" if _data(keys) else "sft")
    images.untold(keys, "model")
    training.optimizer(keys, "", 1e-4)
    # It leaves torch's AdamW as it comes.
    keys.translate("", {"train.schedule": "constant", "train.weight_decay": 0.01})
    training.length(keys, "num_train_epochs", 3)
    training.intervals(keys, "")
    training.precision(keys)
    together = _engine(keys)
    if "global_batch_size" in keys:
        keys.copy_number("global_batch_size", "train.batch_size")
        keys.needless("micro_batch_size", training.MICRO_BATCHES)
        engines.spread(keys, devices)
    else:
        engines.batch(keys, {"micro_batch_size": 1}, devices, together)
    if (keys.get("batching_strategy", str) or "").startswith("dynamic"):
        keys.differs("batching_strategy", engines.PACKED)
    keys.needless("batching_strategy", training.NO_PADDING)
    training.outputs(keys)
    keys.close(_RULES, llama_factory.RULES, training.TRAINER_RULES)


def _method(keys: Keys) -> None:
    peft, quantization = keys.inner("peft_config"), keys.inner("quant_config")
    bits = quantization.number("quantization_bit")
    if peft.tree.get("name", "lora") != "lora":
        peft.cannot("name", training.NO_SUCH_METHOD, {"method.name": MISSING})
    else:
        adapters.method(peft, "name", _ADAPTER, has_adapter=bool(peft.tree), bits=bits)
    if peft.tree.get("name") == "lora":
        adapters.adapter(peft, _ADAPTER, 8, 16, 0.05)
        named = peft.names("target_modules")
        adapters.targets(peft, "target_modules", None if named in ([], ["all"]) else named)
    quantization.needless("name quantization_bit", "The method says how the base is quantized.")
    quantization.close()
    peft.close(llama_factory.RULES)


def _data(keys: Keys) -> bool:
    """Return whether the rows are preference pairs, which is all that the files say about the objective."""
    name, converters = keys.get("train_dataset", str) or "", []
    found: list[Source] = [{"path": from_here(name, keys.ledger.config)}] if name else []
    if name.endswith((".yaml", ".yml")):
        try:
            listed = Keys(read_config(located(name, keys.ledger.config))[0], keys.ledger, "train_dataset.")
        except InputError as error:
            keys.cannot("train_dataset", f"{error} {sources.ELSEWHERE}", {"data.path": MISSING})
            return False
        entries = [listed.inner(each) for each in list(listed.tree)]
        converters = [entry.tree.get("converter") for entry in entries]
        found = [_source(entry) for entry in entries]
        listed.close()
    sources.set_path(keys, "train_dataset", found)
    keys.translate("", {"data.eval_rows": 0, "data.overflow": "truncate"})
    keys.copy_number("cutoff_len", "data.max_length", 2048)
    if "template" in keys:
        keys.differs("template", sources.OWN_TEMPLATE)
    return "pair" in converters


def _source(entry: Keys) -> Source:
    path = entry.get("path", str)
    source: Source = {"path": from_here(path, entry.ledger.config) if path else MISSING}
    source |= sources.texts(entry, {"split": "split"})
    if size := int(entry.number("size")):
        source["split"] = f"{source.get('split', 'train')}[:{size}]"
        entry.differs("size", sources.FIRST_ROWS)
    sources.taken(entry, "path split source")
    entry.needless("converter", sources.DETECTED)
    entry.close()
    return source


def _engine(keys: Keys) -> int:
    """Return how many devices work on the same rows."""
    config = keys.inner("dist_config")
    if config.tree.get("name") == "deepspeed":
        config.needless("name", "The DeepSpeed file gives the engine.")
        engines.engine(config, "config_file")
    elif str(config.tree.get("name")).startswith("fsdp"):
        config.translate("name", {"engine": "fsdp"})
    together = engines.model_parallelism(keys, "cp_size") * engines.model_parallelism(config, "cp_size")
    for each in (keys, config):
        engines.model_parallelism(each, "ep_size")
    config.needless("ep_dispatcher", engines.TUNING)
    engines.fit_to_engine(keys, "quant_config", "")
    config.close()
    return together
