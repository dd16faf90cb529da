"""Translating a LLaMA-Factory config."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from ftpipe.importers import datasets, engines, hf_trainer
from ftpipe.importers.datasets import DETECTED, DatasetSource, optional
from ftpipe.importers.hf_trainer import KERNELS, NO_SUCH_LOSS, NO_SUCH_METHOD
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict, VerdictRules, brief, read_config
from ftpipe.importers.wordings import CHATML, GEMMA, LLAMA_3, Wording
from ftpipe.pipeline.errors import InputError, did_you_mean

RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": KERNELS,
        "disable_gradient_checkpointing use_reentrant_gc": hf_trainer.RECOMPUTED,
        "overwrite_cache preprocessing_* tokenized_path cache_dir data_shared_file_system": hf_trainer.CACHED,
        "plot_loss print_param_status enable_torch_profiler": "Each run has its own log, metrics and report.",
        "resize_vocab": "The embeddings grow only if tokens are added.",
        "use_fast_tokenizer upcast_* use_kv_cache quantization_device_map": hf_trainer.OWN_FILES,
        "ignore_pad_token_for_loss": "Rows are never padded.",
        "infer_backend infer_dtype vllm_*": "Training does not use it.",
        "create_new_adapter": "A run's adapter is always new.",
        "video_* audio_* use_audio_in_video tool_format": "No dataset has such a column.",
        "do_sample temperature top_p top_k *num_beams max_length max_new_tokens *_penalty skip_special_tokens sglang_* "
        "generation_* eval_on_each_dataset preserve_thinking": "Training does not use it.",
    },
    Verdict.DIFFERS: {
        "ray_* resources_per_worker placement_strategy": "ftpipe starts its own ranks, without Ray.",
        "compute_accuracy": "Answers are scored with eval.score.",
    },
    Verdict.CANNOT: {
        "image_do_pan_and_scan crop_to_patches": "The model's processor crops images as its own files say.",
        "adapter_name_or_path": hf_trainer.OWN_ADAPTER,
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
        "split_special_tokens": "Remove it, and add data.control_tokens=text to the command.",
        "visual_inputs": "LLaMA-Factory no longer has it. Remove it: a column of images is enough.",
        "rope_scaling": hf_trainer.AS_SAVED,
        "export_* do_predict predict_with_generate": (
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
    Verdict.CANNOT: {
        "videos audios": "ftpipe trains on text and images, and not on audio or video.",
        "kto_tag": "Keep the good rows with data.filter, and use SFT.",
        "tools": "LLaMA-Factory writes tools in a wording of its own. Remove this column to import the rest, and "
        "use the model's own template for them.",
    }
}
# The columns that an entry without `columns` has.
_DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_QWEN_VL = replace(CHATML, image="<|vision_start|><|image_pad|><|vision_end|>")
# LLaMA-Factory tokenizes the parts of a prompt apart. In these formats that changes no token.
_TEMPLATES = {
    "chatml": replace(CHATML, tokens=("<|im_end|>", "<|im_start|>")),
    "qwen": replace(CHATML, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen3": replace(CHATML, thinks=True),
    "qwen2_vl": replace(_QWEN_VL, default_system="You are a helpful assistant."),
    "smollm2": replace(CHATML, default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "llama3": LLAMA_3,
    **dict.fromkeys(("qwen3_nothink", "smollm"), CHATML),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_6"), replace(_QWEN_VL, thinks=True)),
    **dict.fromkeys(("qwen3_vl_nothink", "qwen3_5_nothink"), _QWEN_VL),
    **dict.fromkeys(("gemma", "gemma3"), GEMMA),
}


def translate(keys: Keys, devices: int | None) -> None:
    hf_trainer.model(keys)
    _method(keys)
    objective(keys, keys.get("stage", str) or "sft")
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
    engines.packing(keys, "packing neat_packing" if keys.tree.get("stage") in (None, "sft") else "")
    keys.needless("packing neat_packing", "This stage does not pack.")
    hf_trainer.outputs(keys)
    keys.close(RULES, hf_trainer.TRAINER_RULES)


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
        targets(keys, keys.name("method.targets"))
    adapter = [f"method.{name}" for name in ("rank", "alpha", "dropout", "targets", "rslora", "modules_to_save")]
    keys.needless(keys.all_names(*adapter, "dora"), "No adapter is trained.")


def targets(keys: Keys, key: str) -> None:
    named = keys.names(key)
    hf_trainer.targets(keys, key, None if named in ([], ["all"]) else named, reaches_experts=False)


def objective(keys: Keys, stage: str) -> None:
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
    # Packing keeps one place for padding.
    packs = keys.on("packing neat_packing")
    keys.translate("cutoff_len", {"data.max_length": keys.number("cutoff_len", 2048) - packs})
    keys.switch("disable_shuffling", {"train.shuffle": False})
    wording = _wording(keys)
    _tokens(keys, wording)
    if is_raw:
        _raw_text(keys, wording)
    else:
        _conversations(keys, wording)
    datasets.read_rows_as_they_are(keys)


def _wording(keys: Keys) -> Wording | None:
    name = keys.get("template", str)
    if name and name not in _TEMPLATES:
        known = f"ftpipe has LLaMA-Factory's wording of {', '.join(sorted(_TEMPLATES))}, and not of {brief(name)}."
        keys.cannot("template", f"{known} Remove this key to use the model's own template.")
    return _TEMPLATES.get(name or "")


def _tokens(keys: Keys, wording: Wording | None) -> None:
    ordinary, special = keys.names("add_tokens"), keys.names("add_special_tokens")
    if ordinary:
        keys.translate("add_tokens", {"model.added_tokens": ordinary})
    if special or wording:
        keys.translate(
            "add_special_tokens", {"model.special_tokens": special + list(wording.tokens if wording else ())}
        )
    is_resized = ordinary or special or keys.on("resize_vocab")
    if is_resized and keys.settings.get("method") in ("lora", "qlora", "dora") and "additional_target" not in keys:
        keys.translate("resize_vocab", {"method.modules_to_save": list(hf_trainer.OUTSIDE_BLOCKS)})


def _raw_text(keys: Keys, wording: Wording | None) -> None:
    if keys.tree.get("packing") is not False:
        keys.cannot("packing", "Pretraining joins all documents and cuts them anywhere. Write packing: false.")
    # Whether LLaMA-Factory puts BOS first depends on the tokenizer's class. ChatML's models have none.
    if wording and wording.header == CHATML.header and keys.tree["template"] not in ("smollm", "smollm2"):
        keys.translate("template", {"model.token_roles": {"eos_token": wording.tokens[0]}, "data.overflow": "truncate"})
    elif wording or "template" not in keys:
        reason = (
            "The template decides a document's first and last token, and these are known only for Qwen's and chatml."
        )
        keys.cannot("template stage", f"{reason} Write template: chatml, or use the recipe with the model's own.")
    chat = keys.all_names("data.system", "data.train_on", "data.template_args")
    keys.needless(chat, "Raw text has no turns.")


def _datasets(keys: Keys, is_raw: bool) -> None:
    folder = keys.get("dataset_dir", str) or "data"
    try:
        registry = _registry(keys, folder)
    except InputError as error:
        keys.cannot("dataset eval_dataset dataset_dir max_samples", str(error), {"data.path": MISSING})
        return
    most = int(keys.number("max_samples"))
    # A dataset that is named twice is read once.
    found = {
        key: [_source(keys, key, name, registry, folder, most, is_raw) for name in dict.fromkeys(keys.names(key))]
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
    if "num_samples" in entry:
        entry.cannot("num_samples", datasets.FIRST_ROWS)
    if most:
        if "[" in source.get("split", ""):
            keys.cannot("max_samples", f"The split of {brief(name)} has a range already. Join the two by hand.")
        else:
            source["split"] = f"{source.get('split', 'train')}[:{most}]"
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
    given = (
        {key: str(value) for key, value in columns.tree.items() if value} if "columns" in entry else _DEFAULT_COLUMNS
    )
    is_ranked, is_chat = entry.on("ranking"), entry.tree.get("formatting") in ("sharegpt", "openai")
    roles = {"system": "system", "images": "images"}
    roles |= {"kto_tag": "label"} if entry.settings.get("objective") == "kto" else {}
    if is_raw:
        roles = {"prompt": "text", "query": "context"}
    elif is_chat:
        roles |= {"messages": "prompt" if is_ranked else "messages"}
    else:
        roles |= {"prompt": "prompt", "query": "context", "history": "history"}
        roles |= {} if is_ranked else {"response": "answer"}
    roles |= {"chosen": "chosen", "rejected": "rejected"} if is_ranked and not is_raw else {}
    datasets.taken(columns, " ".join(roles))
    columns.needless(
        "prompt query response history messages system chosen rejected images", "This stage does not read it."
    )
    columns.close(_COLUMNS)
    named = {role: given[key] for key, role in roles.items() if key in given}
    first, query = "text" if is_raw else "prompt", named.pop("context", None)
    if query and first in named:
        both = f"{{{named[first]}}}", f"{{{query}}}"
        named[first] = optional("\n".join(both), "".join(both))
    elif query:
        named[first] = query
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
        reason = "Here an epoch lasts until every row has come once, as under interleave_over. Write that, or concat."
        keys.cannot("mix_strategy interleave_probs", reason)


def _conversations(keys: Keys, wording: Wording | None) -> None:
    is_thinking, is_supervised = keys.get("enable_thinking", bool) is not False, keys.settings.get("objective") == "sft"
    if wording:
        template = wording.jinja(is_thinking=is_thinking, has_images=_has_images(keys))
        keys.translate("template", {"model.chat_template": template})
    if system := (keys.tree.get("default_system") is None and wording and wording.default_system):
        keys.translate("", {"data.system": system})
    keys.copy("data.system")
    if wording and wording.thinks:
        _thoughts(keys, is_thinking=is_thinking, labels_last_only=keys.on("mask_history") or not is_supervised)
    elif not wording and not is_thinking:
        keys.cannot("enable_thinking", "What it does depends on the template. Name one, such as template: qwen3.")
    keys.needless("enable_thinking", "This template has no thoughts.")
    keys.translate("", {"data.labelling": "pieces", "data.overflow": "shorten"})
    if is_supervised and keys.on("mask_history"):
        reason = "A row over the limit stops the run. LLaMA-Factory would keep its last turns."
        keys.differs("mask_history", reason, {"data.train_on": "last", "data.overflow": "stop"})
    elif is_supervised:
        keys.switch("train_on_prompt", {"data.train_on": "all"})
    keys.needless("mask_history train_on_prompt", "Only answers are trained.")


def _thoughts(keys: Keys, *, is_thinking: bool, labels_last_only: bool) -> None:
    if labels_last_only or ("enable_thinking" in keys.tree and "enable_thinking" not in keys):
        reason = "With pairs, ratings, mask_history or a null enable_thinking, only some turns get a thought."
        keys.cannot("template", f"{reason} Use the template's _nothink form.")
    elif not is_thinking:
        keys.translate("enable_thinking", {"data.reasoning": "strip"}, "The empty thought is part of the prompt.")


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
    if not _TEMPLATES.get(keys.get("template", str) or "", CHATML).image:
        keys.cannot("template", "LLaMA-Factory's sizing of images is known only for Qwen's vision templates.")
    reason = "LLaMA-Factory shrinks a larger image before the processor does, so a side may get one patch more or less."
    keys.differs("image_max_pixels", reason, {"data.max_pixels": int(keys.number("image_max_pixels", 768 * 768))})
    keys.only({"image_min_pixels": (32 * 32,)}, "Only the model's processor enlarges a small image.")
    folder = keys.get(keys.first("media_dir dataset_dir"), str) or "data"
    keys.translate("media_dir", {"data.images_dir": keys.path(folder)})
    _trained_vision_parts(keys)


def _trained_vision_parts(keys: Keys) -> None:
    frozen = keys.all_names("method.vision")
    tower, projector = (keys.get(key, bool) is False for key in frozen.split())
    is_full = keys.settings.get("method") == "full"
    if tower and not (is_full and projector):
        reason = "Here the projector trains in full whenever the tower trains. Freeze the tower, or train both in full."
        keys.cannot(frozen, reason, {"method.vision": "tower"})
    elif projector and not is_full and keys.names("lora_target") not in ([], ["all"]):
        keys.cannot(frozen, "The projector gets no adapter. Freeze it, or write lora_target: all.")
    else:
        # With lora_target: all, the projector gets no adapter in LLaMA-Factory either.
        keys.translate(
            frozen, {"method.vision": "tower" if tower else "projector" if projector and is_full else "frozen"}
        )
