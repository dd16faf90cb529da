"""Translating a LLaMA-Factory config, in the original format or in the v1 format with its own names and defaults."""

from pathlib import PurePosixPath
from typing import Any

from ftpipe.config.other_trainer_names import names_in
from ftpipe.importers import datasets, engines, hf_trainer
from ftpipe.importers.datasets import DETECTED, NO_SOUND, DatasetSource
from ftpipe.importers.hf_trainer import KERNELS, NO_SUCH_LOSS, NO_SUCH_METHOD
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict, VerdictRules, brief, read_config
from ftpipe.pipeline.errors import InputError, did_you_mean

_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": KERNELS,
        "disable_gradient_checkpointing use_reentrant_gc": hf_trainer.RECOMPUTED,
        "overwrite_cache preprocessing_* tokenized_path cache_dir": hf_trainer.CACHED,
        "plot_loss": "Each run has its own log, metrics and report.",
        "resize_vocab": "The embeddings grow only if tokens are added.",
        "use_fast_tokenizer upcast_layernorm upcast_lmhead_output": hf_trainer.OWN_FILES,
        "video_* audio_*": "No dataset has such a column.",
    },
    Verdict.DIFFERS: {
        "image_do_pan_and_scan crop_to_patches": "The model's processor crops images as its own files say.",
        "use_swanlab swanlab_*": "ftpipe has no such tracker.",
        "ray_* resources_per_worker placement_strategy": "ftpipe starts its own ranks, without Ray.",
        "compute_accuracy": "Answers are scored with eval.score.",
    },
    Verdict.CANNOT: {
        "adapter_name_or_path create_new_adapter": hf_trainer.OWN_ADAPTER,
        "freeze_*": hf_trainer.NO_FREEZING,
        "oft_* use_llama_pro mixture_of_depths loraplus_* pissa_* shift_attn": NO_SUCH_METHOD,
        "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon": hf_trainer.ONLY_ADAMW,
        "use_*_loss asft_* eaft_* ppo_* reward_model* dpo_label_smoothing ld_alpha pref_bco_weight": NO_SUCH_LOSS,
        "ref_model*": "The reference is always the starting model.",
        "use_kt kt_*": "ftpipe does not run experts on the CPU beside a GPU, as KTransformers does.",
        "*_parallel_size sequence_parallel use_distributed_optimizer overlap_* *_fusion moe_grouped_gemm "
        "moe_token_dispatcher_type recompute_* use_packed_sequences export_hf_on_finish": (
            "ftpipe does not train through Megatron."
        ),
        "rope_scaling": hf_trainer.AS_SAVED,
        "export_* infer_* vllm_* do_predict predict_with_generate": (
            "A recipe trains. To use a run, see ftpipe export, predict, chat and serve."
        ),
    },
}
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "observation": "tool", "function": "call"}
_ENTRY: VerdictRules = {
    Verdict.NEEDLESS: {"formatting ranking": DETECTED, "ms_hub_url om_hub_url file_sha1": "Another source is named."},
    Verdict.CANNOT: {
        "folder": "data.path takes a whole Hub dataset, or local files. Download the folder, and name it there.",
        "script_url cloud_file_name": "ftpipe reads local files and Hub datasets, and runs no loading script.",
    },
}
_COLUMNS: VerdictRules = {
    Verdict.CANNOT: {"videos audios": NO_SOUND, "kto_tag": "Keep the good rows with data.filter, and use SFT."}
}
_FAMILY = "model_name_or_path template"
V1_NAMES = names_in("llama_factory") | {
    "model.name": "model",
    "method.rank": "r",
    "method.modules_to_save": "modules_to_save",
    **dict.fromkeys(("model.revision", "train.optimizer", "train.early_stopping"), ""),
}
_V1_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "kernel_config": hf_trainer.KERNELS,
        "init_config cp_mode dp_size mp_* dist_timeout": engines.TUNING,
        "enable_activation_checkpointing": hf_trainer.RECOMPUTED,
        "batching_workers": hf_trainer.NO_LOADER,
        "sample_backend max_new_tokens": "Training does not use it.",
    },
    Verdict.CANNOT: {"optim_config": hf_trainer.ONLY_ADAMW, "lr_scheduler_config": hf_trainer.SCHEDULES},
}


def translate(keys: Keys, devices: int | None) -> None:
    hf_trainer.model(keys)
    _method(keys)
    _objective(keys, keys.get("stage", str) or "sft")
    if keys.settings.get("objective") in ("dpo", "kto"):
        hf_trainer.without_dropout(keys)
    _data(keys)
    _images(keys)
    hf_trainer.optimizer(keys, lr=5e-5)
    hf_trainer.length(keys, epochs=3)
    hf_trainer.schedule(keys, "linear")
    hf_trainer.intervals(keys)
    keys.copy("train.router_loss")
    hf_trainer.precision(keys, "bf16 pure_bf16")
    hf_trainer.offloading(keys)
    engines.engine(keys)
    engines.fit_to_engine(keys, "quantization_bit", has_images=_has_images(keys))
    if keys.on("pure_bf16") and keys.settings.get("train.optimizer", "adamw") == "adamw":
        keys.translate("pure_bf16", {"device.master_weights": False})
    split = ("tensor_model", "pipeline_model", "expert_model", "context")
    degrees = [f"{name}_parallel_size" for name in split]
    keys.needless(" ".join(name for name in degrees if keys.number(name) <= 1), OFF)
    engines.batch(keys, devices or int(keys.number("ray_num_workers")))
    if keys.tree.get("stage") == "pt" and "packing" not in keys:
        # Pretraining packs by default.
        keys.differs("", engines.PACKED)
    engines.packing(keys, "packing neat_packing")
    hf_trainer.outputs(keys)
    keys.close(_RULES, hf_trainer.TRAINER_RULES)


def _method(keys: Keys) -> None:
    kind, bits = keys.get("finetuning_type", str) or "lora", keys.number("quantization_bit")
    if kind in ("lora", "full"):
        hf_trainer.method(keys, "finetuning_type quantization_bit", has_adapter=kind == "lora", bits=bits)
    else:
        reason = hf_trainer.NO_FREEZING if kind == "freeze" else NO_SUCH_METHOD
        keys.cannot("finetuning_type quantization_bit", reason, {"method.name": MISSING})
    quantization = "quantization_method quantization_type double_quantization"
    if keys.settings.get("method") == "qlora":
        keys.copy("method.double_quant")
        is_bitsandbytes = keys.tree.get("quantization_method") in (None, "bnb", "bitsandbytes")
        if not is_bitsandbytes or keys.tree.get("quantization_type") == "fp4":
            keys.differs("quantization_method quantization_type", hf_trainer.NF4)
        keys.needless(quantization, hf_trainer.NF4)
    keys.needless(quantization, "The base is not quantized.")
    if kind == "lora":
        hf_trainer.adapter(keys, rank=8, alpha=2 * keys.number(keys.name("method.rank"), 8))
        _targets(keys, keys.name("method.targets"))
    adapter = [f"method.{name}" for name in ("rank", "alpha", "dropout", "targets", "rslora", "modules_to_save")]
    keys.needless(keys.all_names(*adapter, "dora"), "No adapter is trained.")


def _targets(keys: Keys, key: str) -> None:
    named = keys.names(key)
    hf_trainer.targets(keys, key, None if named in ([], ["all"]) else named)


def _objective(keys: Keys, stage: str) -> None:
    loss = keys.get("pref_loss", str) or "sigmoid"
    if stage in ("sft", "pt"):
        keys.translate("stage", {"objective": "sft"})
    elif stage == "dpo" and loss in ("sigmoid", "orpo", "simpo"):
        keys.translate("stage pref_loss", {"objective": "dpo", "objective.loss": loss})
        keys.copy("objective.beta", 0.1)
        if loss == "simpo":
            keys.copy("objective.gamma")
        if weight := keys.number("pref_ftx"):
            # ORPO's loss already includes the SFT loss of the chosen answer, with a weight of 1.
            keys.translate("pref_ftx", {"objective.sft_weight": weight + 1 if loss == "orpo" else weight})
    elif stage == "kto":
        hf_trainer.kto(keys, "stage")
        keys.copy("objective.beta", 0.1)
        if keys.number("pref_ftx"):
            keys.cannot("pref_ftx", "objective=kto adds no SFT loss.")
    else:
        reason = hf_trainer.NO_REWARD_MODELS if stage == "rm" else hf_trainer.OBJECTIVES
        keys.cannot("stage pref_loss pref_beta pref_ftx", reason, {"objective.name": MISSING})
    terms = [f"objective.{name}" for name in ("loss", "beta", "sft_weight", "gamma")]
    keys.needless(keys.all_names(*terms, *hf_trainer.KTO_WEIGHTS), "This loss does not use it.")


def _data(keys: Keys) -> None:
    is_raw = keys.tree.get("stage") == "pt"
    if "dataset" in keys or "eval_dataset" in keys:
        _datasets(keys, is_raw)
    else:
        datasets.set_path(keys, "dataset", [])
    if keys.on("streaming"):
        keys.translate("streaming", {"data.streaming": True})
        keys.copy("data.shuffle_buffer", key="buffer_size")
    keys.needless("streaming buffer_size", "Nothing is streamed.")
    datasets.hold_out(keys)
    keys.copy("data.max_length", 2048)
    keys.switch("disable_shuffling", {"train.shuffle": False})
    if added := keys.names("add_special_tokens") + keys.names("add_tokens"):
        keys.translate("add_special_tokens add_tokens", {"model.special_tokens": added})
    if is_raw:
        chat = keys.all_names("model.chat_template", "data.system", "data.train_on", "data.template_args")
        keys.needless(chat, "Raw text has no turns.")
    else:
        _conversations(keys)


def _datasets(keys: Keys, is_raw: bool) -> None:
    folder = keys.get("dataset_dir", str) or "data"
    try:
        registry = _registry(keys, folder)
    except InputError as error:
        keys.cannot("dataset eval_dataset dataset_dir max_samples", str(error), {"data.path": MISSING})
        return
    most = int(keys.number("max_samples"))
    found = {
        key: [_source(keys, key, name, registry, folder, most, is_raw) for name in keys.names(key)]
        for key in ("dataset", "eval_dataset")
    }
    strategy = keys.get("mix_strategy", str) or "concat"
    if strategy != "concat" and found["dataset"][1:]:
        _add_weights(keys, found["dataset"], strategy)
    datasets.set_path(keys, "dataset dataset_dir max_samples", found["dataset"])
    if found["eval_dataset"]:
        datasets.set_path(keys, "eval_dataset", found["eval_dataset"], "data.eval_path")
    keys.needless("mix_strategy interleave_probs", "The datasets form one shuffled pool.")


def _registry(keys: Keys, folder: str) -> dict[str, Any]:
    """Return dataset_info.json, in which LLaMA-Factory looks datasets up by name."""
    if folder == "ONLINE":
        return {name: {"hf_hub_url": name} for name in keys.names("dataset") + keys.names("eval_dataset")}
    if folder.startswith("REMOTE:"):
        raise InputError("ftpipe import fetches nothing. Download that repository, and name its folder in dataset_dir.")
    if not keys.has_file(file := f"{folder}/dataset_info.json"):
        missing = f"There is no {brief(folder)}/dataset_info.json here, or above the config."
        raise InputError(f"{missing} {datasets.ELSEWHERE}")
    return read_config(keys.located(file))[0]


def _source(
    keys: Keys, key: str, name: str, registry: dict[str, Any], folder: str, most: int, is_raw: bool
) -> DatasetSource:
    if not isinstance(registry.get(name), dict):
        keys.cannot(key, f"dataset_info.json has no entry {brief(name)}.{did_you_mean(name, registry)}")
        return {"path": MISSING}
    entry = Keys(registry[name], keys.ledger, f"dataset_info.{name}.")
    source: DatasetSource = {"path": entry.get("hf_hub_url", str) or MISSING}
    if source["path"] == MISSING and (file := entry.get("file_name", str)):
        source["path"] = keys.path(str(PurePosixPath(folder, file)))
    elif source["path"] == MISSING:
        entry.cannot("ms_hub_url om_hub_url", f"{brief(name)} is neither a local file nor on the Hugging Face Hub.")
    datasets.taken(entry, "hf_hub_url file_name")
    source |= datasets.take(entry, {"subset": "subset", "split": "split"})
    if sampled := int(entry.number("num_samples")):
        entry.differs("num_samples", datasets.FIRST_ROWS)
    if limit := min(filter(None, (most, sampled)), default=0):
        if "[" in source.get("split", ""):
            keys.cannot("max_samples", f"The split of {brief(name)} has a range already. Join the two by hand.")
        else:
            source["split"] = f"{source.get('split', 'train')}[:{limit}]"
    if columns := _columns(entry, is_raw):
        source["columns"] = columns
    tags = entry.inner("tags")
    datasets.message_fields(tags, "role_tag", "content_tag")
    for tag, role in _ROLES.items():
        datasets.role_names(tags, f"{tag}_tag", role)
    tags.close()
    entry.close(_ENTRY)
    return source


def _columns(entry: Keys, is_raw: bool) -> dict[str, str]:
    columns = entry.inner("columns")
    is_ranked, is_chat = entry.on("ranking"), entry.tree.get("formatting") in ("sharegpt", "openai")
    roles = {"system": "system", "tools": "tools", "images": "images"}
    if entry.settings.get("objective") == "kto":
        roles |= {"kto_tag": "label"}
    if is_raw:
        roles = {"prompt": "text"}
    elif is_chat:
        roles |= {"messages": "prompt" if is_ranked else "messages"}
    else:
        roles |= {"prompt": "prompt", "query": "context", "history": "history"}
        roles |= {} if is_ranked else {"response": "answer"}
    roles |= {"chosen": "chosen", "rejected": "rejected"} if is_ranked and not is_raw else {}
    named = datasets.take(columns, roles)
    known = "prompt query response history messages system tools chosen rejected images"
    columns.needless(known, "This stage does not read it.")
    columns.close(_COLUMNS)
    return named


def _add_weights(keys: Keys, mixed: list[DatasetSource], strategy: str) -> None:
    try:
        weights = [float(each) for each in keys.names("interleave_probs")] or [1.0] * len(mixed)
        for source, weight in zip(mixed, weights, strict=True):
            source["weight"] = weight
    except ValueError:
        keys.cannot("mix_strategy interleave_probs", "interleave_probs must hold one number for each dataset.")
        return
    if strategy == "interleave_over":
        keys.translate("mix_strategy interleave_probs", {}, "Into the datasets' weights.")
    else:
        keys.differs("mix_strategy interleave_probs", "An epoch lasts until every row has come once, so some repeat.")


def _conversations(keys: Keys) -> None:
    template = keys.get("template", str)
    if template == "chatml":
        keys.copy("model.chat_template")
    elif template == "alpaca":
        keys.differs("template", datasets.ALPACA, {"model.chat_template": "alpaca"})
    elif template:
        keys.differs("template", datasets.OWN_TEMPLATE)
    keys.copy("data.system")
    if keys.get("enable_thinking", bool) is False:
        keys.translate("enable_thinking", {"data.reasoning": "strip"})
    keys.needless("enable_thinking", "Reasoning is trained by default.")
    train_on = {"data.train_on": "last" if keys.on("mask_history") else "all"}
    keys.switch(keys.all_names("data.train_on"), train_on, "Every answer, and nothing else, is trained by default.")
    keys.differs("", "A long row is cut at its end. There, the prompt is shortened too.", {"data.overflow": "truncate"})


def _has_images(keys: Keys) -> bool:
    """Return whether any dataset translated so far has an image column."""
    # LLaMA-Factory reads no images without one.
    sources = keys.settings.get("data.path", [])
    return any(isinstance(each, dict) and "images" in each.get("columns", {}) for each in sources)


def _images(keys: Keys) -> None:
    if not _has_images(keys):
        names = keys.all_names("data.max_pixels", "method.vision")
        keys.needless(f"{names} image_min_pixels media_dir", "No dataset has a column of images.")
        return
    datasets.check_vision_family(keys, "template", _FAMILY)
    pixels = int(keys.number("image_max_pixels", 768 * 768))
    datasets.limit_pixels(keys, pixels, _FAMILY, f"There, an image is first shrunk to {pixels} pixels.")
    if "image_min_pixels" in keys:
        keys.differs("image_min_pixels", "Only the model's processor enlarges a small image.")
    keys.differs("media_dir", "An image's path starts at its data file's folder. There, at media_dir or dataset_dir.")
    _trained_vision_parts(keys)


def _trained_vision_parts(keys: Keys) -> None:
    frozen = keys.all_names("method.vision")
    tower, projector = (keys.get(key, bool) is False for key in frozen.split())
    if keys.settings.get("method") != "full":
        # The projector gets no adapter in LLaMA-Factory, unless lora_target names its layers.
        if tower:
            keys.differs(frozen, datasets.PROJECTOR_IN_FULL, {"method.vision": "tower"})
        elif projector and keys.names("lora_target") not in ([], ["all"]):
            keys.differs(frozen, "The projector gets no adapter. method.vision=projector trains it in full.")
        else:
            keys.translate(frozen, {"method.vision": "frozen"})
    elif tower and not projector:
        keys.differs(frozen, "The projector trains whenever the tower does.", {"method.vision": "tower"})
    else:
        keys.translate(frozen, {"method.vision": "tower" if tower else "projector" if projector else "frozen"})


def translate_v1(keys: Keys, devices: int | None) -> None:
    hf_trainer.model(keys)
    if keys.tree.get("model_class") == "llm":
        keys.needless("model_class", hf_trainer.OWN_FILES)
    _v1_method(keys)
    _objective(keys, "dpo" if _v1_data(keys) else "sft")
    datasets.note_possible_images(keys)
    hf_trainer.optimizer(keys, lr=1e-4)
    # v1 uses torch's AdamW with its defaults, and no schedule.
    keys.translate("", {"train.schedule": "constant", "train.weight_decay": 0.01})
    hf_trainer.length(keys, epochs=3)
    hf_trainer.intervals(keys)
    hf_trainer.precision(keys)
    together = _v1_engine(keys)
    if "global_batch_size" in keys:
        keys.copy("train.batch_size", key="global_batch_size")
        keys.needless("micro_batch_size", hf_trainer.MICRO_BATCHES)
        engines.default_to_ddp(keys, devices)
    else:
        engines.batch(keys, devices, {"micro_batch_size": 1}, together)
    if (keys.get("batching_strategy", str) or "").startswith("dynamic"):
        keys.differs("batching_strategy", engines.PACKED)
    keys.needless("batching_strategy", hf_trainer.NO_PADDING)
    hf_trainer.outputs(keys)
    keys.close(_V1_RULES, _RULES, hf_trainer.TRAINER_RULES)


def _v1_method(keys: Keys) -> None:
    peft, quantization = keys.inner("peft_config"), keys.inner("quant_config")
    bits = quantization.number("quantization_bit")
    if peft.tree.get("name", "lora") != "lora":
        peft.cannot("name", hf_trainer.NO_SUCH_METHOD, {"method.name": MISSING})
    else:
        hf_trainer.method(peft, "name", has_adapter=bool(peft.tree), bits=bits)
    if peft.tree.get("name") == "lora":
        hf_trainer.adapter(peft, rank=8, alpha=16, dropout=0.05)
        _targets(peft, "target_modules")
    quantization.needless("name quantization_bit", "The method says how the base is quantized.")
    quantization.close()
    peft.close(_RULES)


def _v1_data(keys: Keys) -> bool:
    """Translate a LLaMA-Factory v1 config's datasets, and return whether they hold preference pairs."""
    # This decides the objective, which a v1 config states nowhere else.
    name, converters = keys.get("train_dataset", str) or "", []
    found: list[DatasetSource] = [{"path": keys.path(name)}] if name else []
    if name.endswith((".yaml", ".yml")):
        try:
            listed = Keys(read_config(keys.located(name))[0], keys.ledger, "train_dataset.")
        except InputError as error:
            keys.cannot("train_dataset", f"{error} {datasets.ELSEWHERE}", {"data.path": MISSING})
            return False
        entries = [listed.inner(each) for each in list(listed.tree)]
        converters = [entry.tree.get("converter") for entry in entries]
        found = [_v1_source(entry) for entry in entries]
        listed.close()
    datasets.set_path(keys, "train_dataset", found)
    keys.translate("", {"data.eval_rows": 0, "data.overflow": "truncate"})
    keys.copy("data.max_length", 2048)
    if "template" in keys:
        keys.differs("template", datasets.OWN_TEMPLATE)
    return "pair" in converters


def _v1_source(entry: Keys) -> DatasetSource:
    source = datasets.plain_source(entry, {"split": "split"})
    if size := int(entry.number("size")):
        source["split"] = f"{source.get('split', 'train')}[:{size}]"
        entry.differs("size", datasets.FIRST_ROWS)
    datasets.taken(entry, "source")
    entry.needless("converter", datasets.DETECTED)
    entry.close()
    return source


def _v1_engine(keys: Keys) -> int:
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
