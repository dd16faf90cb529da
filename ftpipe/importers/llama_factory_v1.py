"""Translating a config in LLaMA-Factory's v1 format, which has its own names, defaults and rendering."""

from ftpipe.config.other_trainer_names import names_in
from ftpipe.importers import datasets, engines, hf_trainer
from ftpipe.importers.datasets import DatasetSource, optional
from ftpipe.importers.key_report import MISSING, Keys, Verdict, VerdictRules, read_config
from ftpipe.importers.llama_factory import RULES, objective, targets
from ftpipe.pipeline.errors import InputError

NAMES = names_in("llama_factory") | {
    "model.name": "model",
    "method.rank": "r",
    "method.modules_to_save": "modules_to_save",
    **dict.fromkeys(("model.revision", "train.optimizer", "train.early_stopping"), ""),
}
_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "kernel_config": hf_trainer.KERNELS,
        "init_config cp_mode dp_size mp_* dist_timeout": engines.TUNING,
        "enable_activation_checkpointing": hf_trainer.RECOMPUTED,
        "batching_workers": hf_trainer.NO_LOADER,
        "sample_backend max_new_tokens": "Training does not use it.",
    },
    Verdict.CANNOT: {"optim_config": hf_trainer.ONLY_ADAMW, "lr_scheduler_config": hf_trainer.SCHEDULES},
}
_CONVERTERS = "v1 makes a row of each turn. Only a list of datasets with the converter alpaca or pair is translated."
_COLUMNS = {
    "alpaca": {"prompt": "{instruction}" + optional("{input}"), "answer": "output", "system": optional("system")},
    "pair": {"chosen": "chosen", "rejected": "rejected"},
}


def translate(keys: Keys, devices: int | None) -> None:
    hf_trainer.model(keys)
    if keys.tree.get("model_class") == "llm":
        keys.needless("model_class", hf_trainer.OWN_FILES)
    _method(keys)
    objective(keys, "dpo" if _data(keys) else "sft")
    hf_trainer.optimizer(keys, lr=1e-4)
    # v1 uses torch's AdamW with its defaults, and no schedule.
    keys.translate("", {"train.schedule": "constant", "train.weight_decay": 0.01})
    hf_trainer.length(keys, epochs=3)
    hf_trainer.intervals(keys)
    hf_trainer.precision(keys)
    together = _engine(keys)
    if "global_batch_size" in keys:
        keys.copy("train.batch_size", key="global_batch_size")
        keys.needless("micro_batch_size", hf_trainer.MICRO_BATCHES)
        engines.default_to_ddp(keys, devices)
    else:
        engines.batch(keys, devices, {"micro_batch_size": 1}, together)
    if (keys.get("batching_strategy", str) or "").startswith("dynamic"):
        keys.cannot(
            "batching_strategy", "It fills a batch by tokens in a way of its own. Write normal or padding_free."
        )
    keys.needless("batching_strategy", hf_trainer.NO_PADDING)
    hf_trainer.outputs(keys)
    keys.close(_RULES, RULES, hf_trainer.TRAINER_RULES)


def _method(keys: Keys) -> None:
    peft, quantization = keys.inner("peft_config"), keys.inner("quant_config")
    bits = quantization.number("quantization_bit")
    if peft.tree.get("name", "lora") != "lora":
        peft.cannot("name", hf_trainer.NO_SUCH_METHOD, {"method.name": MISSING})
    else:
        hf_trainer.method(peft, "name", has_adapter=bool(peft.tree), bits=bits)
    if peft.tree.get("name") == "lora":
        hf_trainer.adapter(peft, rank=8, alpha=16, dropout=0.05)
        targets(peft, "target_modules")
    quantization.needless("name quantization_bit", "The method says how the base is quantized.")
    quantization.close()
    peft.close(RULES)


def _data(keys: Keys) -> bool:
    """Translate a LLaMA-Factory v1 config's datasets, and return whether they hold preference pairs."""
    # This decides the objective, which a v1 config states nowhere else.
    name, converters = keys.get("train_dataset", str) or "", []
    found: list[DatasetSource] = []
    if name.endswith((".yaml", ".yml")):
        try:
            listed = Keys(read_config(keys.located(name))[0], keys.ledger, "train_dataset.")
        except InputError as error:
            keys.cannot("train_dataset", f"{error} {datasets.ELSEWHERE}", {"data.path": MISSING})
            return False
        entries = [listed.inner(each) for each in list(listed.tree)]
        converters = [entry.tree.get("converter") for entry in entries]
        found = [_source(entry) for entry in entries]
        listed.close()
    elif name:
        keys.cannot("train_dataset", _CONVERTERS)
    datasets.set_path(keys, "train_dataset", found)
    keys.translate("", {"data.eval_rows": 0, "data.overflow": "truncate", "data.labelling": "turns"})
    keys.translate("", {"data.merge_labels": False, "data.test_rows": "train"})
    reason = "v1 renders an answer that has no reasoning so. Remove it if the model's template has no such variable."
    keys.translate("", {"data.template_args": {"enable_thinking": False}}, reason)
    keys.copy("data.max_length", 2048)
    keys.copy("model.chat_template", key="custom_chat_template")
    return "pair" in converters


def _source(entry: Keys) -> DatasetSource:
    source = datasets.plain_source(entry, {"split": "split"})
    if "size" in entry:
        entry.cannot("size", datasets.FIRST_ROWS)
    datasets.taken(entry, "source converter")
    if columns := _COLUMNS.get(entry.get("converter", str) or ""):
        source["columns"] = columns
    else:
        entry.cannot("converter", _CONVERTERS)
    entry.close()
    return source


def _engine(keys: Keys) -> int:
    """Translate a LLaMA-Factory v1 config's distributed settings, and return the context-parallel size."""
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
    engines.fit_to_engine(keys, "quant_config")
    config.close()
    return together
