"""Translating an Axolotl config."""

import re
from math import prod

from ftpipe.data.rows.message_formats import REASONING_KEYS
from ftpipe.importers import datasets, engines, hf_trainer
from ftpipe.importers.datasets import DETECTED, DatasetSource
from ftpipe.importers.hf_trainer import KERNELS, MORE_MEMORY, NO_PADDING, NO_REWARD_MODELS, NO_SUCH_LOSS, NO_SUCH_METHOD
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict, VerdictRules, brief
from ftpipe.importers.trl import OWN_SAMPLER, SAMPLER_RULES, grpo_batch, grpo_objective
from ftpipe.models.hub import is_hub_id

# These plugins change only how fast a run is, or what it reports.
_HARMLESS_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "SwanLabPlugin", "ExpertParallelPlugin")
_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "flash_attention flash_attn_* flash_optimum sdp_attention xformers_attention flex_attention eager_attention "
        "flex_attn_* liger_* lora_*_kernel cut_cross_entropy chunked_cross_entropy* use_kernels use_scattermoe "
        "use_sonicmoe experts_implementation fused_attn_kernel gemma4_hybrid_attn_impl use_*_kernels "
        "unsloth_*": KERNELS,
        "tokenizer_type tokenizer_use_fast tokenizer_legacy tokenizer_use_mistral_common is_*_derived_model "
        "lora_fan_in_fan_out llama4_linearized_experts base_model_ignore_patterns torch_dtype "
        "cls_model_config": hf_trainer.OWN_FILES,
        "pad_to_sequence_len eval_sample_packing sample_packing_* max_packed_sequence_len pretrain_multipack_attn "
        "streaming_multipack_buffer_size total_num_tokens": "Rows are always packed, and never attend to each other.",
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory": hf_trainer.CACHED,
        "auto_resume_from_checkpoints": "The same command resumes, and no run is overwritten.",
        "experimental_skip_move_to_device dp_shard_size dp_replicate_size expert_parallel_backend "
        "expert_parallel_num_* expert_parallel_fallback_*": engines.TUNING,
        "tiled_mlp*": "A long row passes each MLP in tiles by itself.",
        "resize_token_embeddings_to_32x": "The embeddings grow only if tokens are added.",
        "quantize_moe_experts": "method=qlora quantizes the experts too.",
        "hf_use_auth_token": "Your Hugging Face login is always used.",
        "strict save_first_step gc_steps": "It tunes Axolotl itself.",
        # Axolotl's own examples hold these keys, so users copy them.
        "adam_eps eta_min full_finetune test_value": "Axolotl has no such setting, and ignores it.",
    },
    Verdict.DIFFERS: {
        "wandb_* mlflow_*": "A tracker takes its settings from its environment variables: see docs/report.md.",
        "use_swanlab swanlab_* trackio_* use_comet comet_* use_otel_metrics otel_*": "ftpipe has no such tracker.",
        "loss_watchdog_*": "A run stops if its loss is not finite, but not because it is high.",
        "embeddings_skip_upcast": MORE_MEMORY,
        "eval_table_size eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics": (
            "Answers are scored with eval.score, and shown with train.show_answers."
        ),
        "use_ray ray_*": "ftpipe starts its own ranks, without Ray.",
        "dataset_exact_deduplication": "Repeated rows are trained as often as they stand in the data.",
    },
    Verdict.CANNOT: {
        "skip_prepare_dataset": "Without processor_type, that leaves the rows to code of your own.",
        "unfrozen_parameters": hf_trainer.NO_FREEZING,
        "lora_model_dir": hf_trainer.OWN_ADAPTER,
        "qat": "ftpipe has no quantization-aware training.",
        "gptq gptq_* model_quantization_config* dsv4_* nvfp4_* use_onebitllms": (
            "ftpipe does not train in this quantized format. See docs/models.md for those that it reads."
        ),
        "relora* jagged_restart_* lisa_* peft peft_* loraplus_* llmcompressor spectrum_*": NO_SUCH_METHOD,
        "reinit_weights": "ftpipe starts from a model's weights. Save a random model, and name it in model.name.",
        "reward_model process_reward_model num_labels center_rewards_coefficient": NO_REWARD_MODELS,
        "ebft vllm diffusion use_eaft eaft_* dpo_label_smoothing dpo_use_weighting": NO_SUCH_LOSS,
        "kd_*": "ftpipe reads no stored or served log-probabilities. objective=distill runs the teacher itself.",
        "tokenizer_config base_model_config model_config overrides_of_model_config": hf_trainer.AS_SAVED,
        "cosine_constant_lr_ratio lr_quadratic_warmup embedding_lr* lr_groups": "ftpipe has no such schedule.",
        "min_sample_len": "ftpipe drops no row for being short.",
        "expert_parallel_token_capacity": "ftpipe drops no tokens from an expert that gets many.",
    },
}
_RAW = ("completion", "pretrain")
_ALPACA = ("alpaca", "alpaca:instruct")
# Shapes of rows that ftpipe detects, with a prompt format of Axolotl's own.
_OWN_PROMPTS = ("alpaca:", "alpaca_chat", "alpaca_instruct", "gpteacher", "sharegpt", "chatml.", "llama3.", "zephyr.")
# The role of each `field_NAME` in a dataset whose type is a mapping.
_MAPPED_FIELDS = {
    "system": "system", "instruction": "prompt", "prompt": "prompt", "input": "context", "output": "answer",
    "chosen": "chosen", "rejected": "rejected", "completion": "answer", "label": "label",
}  # fmt: skip
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_DATASET: VerdictRules = {
    Verdict.NEEDLESS: {
        "ds_type trust_remote_code preprocess_shards": "The files' format is detected, and no code runs."
    },
    Verdict.DIFFERS: {
        "chat_template chat_template_jinja": "One chat template serves for all datasets.",
        "split_thinking template_thinking_key": "Reasoning is passed to the chat template in the way that it reads.",
    },
    Verdict.CANNOT: {
        "drop_system_message": "ftpipe keeps a row's system message. Remove it from the data.",
        "shards shards_idx skip": "Take a part of the rows with a range, such as split: train[:10%].",
    },
}
_FAMILY = "base_model processor_type chat_template"
_OF_THE_LANGUAGE_MODEL = re.compile(r"\^?(model\\?\.)?(language|text)_model")


def translate(keys: Keys, devices: int | None) -> None:
    _model(keys)
    _method(keys)
    trl = keys.inner("trl")
    _objective(keys, trl)
    _data(keys)
    _images(keys)
    hf_trainer.optimizer(keys, lr=None)
    if "train.lr" not in keys.settings:
        keys.differs("learning_rate", "Axolotl has no default for it. ftpipe chooses one from the model and the steps.")
    hf_trainer.length(keys, epochs=1)
    hf_trainer.schedule(keys, "cosine", warmup=0.03)
    if keys.settings.get("train.schedule") == "cosine" and (ratio := keys.number("cosine_min_lr_ratio")):
        lowest = hf_trainer.rounded(ratio * keys.settings.get("train.lr", 0))
        keys.translate("cosine_min_lr_ratio", {"train.min_lr": lowest})
    keys.needless("cosine_min_lr_ratio", "It applies to the cosine schedule only.")
    hf_trainer.intervals(keys, ("evals_per_epoch", "saves_per_epoch"))
    hf_trainer.precision(keys, "bf16 bfloat16", "fp16 float16")
    hf_trainer.offloading(keys)
    if isinstance(keys.tree.get("gradient_checkpointing"), str):
        hf_trainer.offloading(keys, "gradient_checkpointing")
    _engine_and_batch(keys, devices)
    if keys.settings.get("objective") == "grpo":
        grpo_batch(trl, keys.number("gradient_accumulation_steps", 1), devices)
        trl.close(SAMPLER_RULES)
    trl.close({Verdict.CANNOT: {"*": NO_SUCH_LOSS}})
    engines.packing(keys, "sample_packing")
    trackers = {f"use_{name}": name for name in ("tensorboard", "mlflow")}
    hf_trainer.outputs(keys, {"use_wandb": "wandb", "wandb_project": "wandb", **trackers})
    if others := [name for name in keys.names("plugins") if not name.endswith(_HARMLESS_PLUGINS)]:
        keys.cannot("plugins", f"ftpipe runs no plugins, and has nothing like {brief(others[0].rpartition('.')[2])}.")
    keys.needless("plugins", KERNELS)
    keys.close(_RULES, hf_trainer.TRAINER_RULES)


def _engine_and_batch(keys: Keys, devices: int | None) -> None:
    engines.engine(keys)
    # sequence_parallel_degree is the older name.
    context = keys.first("context_parallel_size sequence_parallel_degree")
    together = engines.model_parallelism(keys, f"{context} tensor_parallel_size")
    keys.needless("sequence_parallel_degree", "context_parallel_size overrides it.")
    # Ranks that share out the experts still have rows of their own.
    engines.model_parallelism(keys, "expert_parallel_size")
    engines.fit_to_engine(keys, "adapter load_in_4bit", has_images="processor_type" in keys)
    if "batch_size" in keys and "gradient_accumulation_steps" not in keys:
        engines.batch(keys, devices, {"batch_size": 1}, together)
        keys.needless("micro_batch_size", hf_trainer.MICRO_BATCHES)
    else:
        engines.batch(keys, devices, {"micro_batch_size": 1, "gradient_accumulation_steps": 1}, together)
        keys.needless("batch_size", "gradient_accumulation_steps overrides it.")


def _model(keys: Keys) -> None:
    hf_trainer.model(keys)
    if (keys.get("model_type", str) or "").endswith("Classification"):
        keys.cannot("model_type", NO_REWARD_MODELS)
    keys.needless("model_type", hf_trainer.OWN_FILES)
    if keys.tree.get("model_quantization_config_kwargs") == {"dequantize": True}:
        keys.needless("model_quantization_config model_quantization_config_kwargs", "The base is always dequantized.")
    if keys.tree.get("model_config") == {"output_router_logits": True}:
        reason = "There, the model's router_aux_loss_coef weighs this loss. Copy it from the model's config.json."
        keys.differs("model_config", reason, {"train.router_loss": 0.001})


def _method(keys: Keys) -> None:
    kind = keys.get("adapter", str)
    bits = 4 if keys.on("load_in_4bit") or kind == "qlora" else 8 if keys.on("load_in_8bit") else 0
    if kind in (None, "lora", "qlora"):
        hf_trainer.method(keys, "adapter load_in_4bit load_in_8bit", has_adapter=bool(kind), bits=bits)
    else:
        keys.cannot("adapter", NO_SUCH_METHOD, {"method.name": MISSING})
    quantization = keys.inner("bnb_config_kwargs")
    if keys.settings.get("method") == "qlora":
        quantization.copy("method.double_quant", key="bnb_4bit_use_double_quant")
    quantization.close({Verdict.DIFFERS: {"*": "A 4-bit base is NF4, and computes in the run's precision."}})
    unfrozen = {name.strip("^$.*") for name in keys.names("unfrozen_parameters")}
    if unfrozen - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        if kind:
            there = "There, these patterns miss it, since peft renames the layers."
            keys.differs("unfrozen_parameters", f"The language model's adapter trains. {there}")
        keys.needless("unfrozen_parameters", "Only the language model is trained.")
    if not kind:
        names = [key for key in keys.tree if key.startswith(("lora_", "peft_use_")) and key != "lora_model_dir"]
        keys.needless(" ".join(names), "No adapter is trained.")
        return
    hf_trainer.adapter(keys)
    named, stacks = keys.name("method.targets"), "lora_target_parameters"
    if keys.on("lora_target_linear"):
        hf_trainer.targets(keys, "lora_target_linear", None, stacks)
        hf_trainer.targets(keys, named, [name for name in keys.names(named) if name in hf_trainer.OUTSIDE_BLOCKS])
        keys.needless(named, "lora_target_linear includes them.")
    elif named in keys and isinstance(keys.tree[named], str):
        hf_trainer.targets_by_pattern(keys, named, stacks)
    elif named in keys or stacks in keys:
        hf_trainer.targets(keys, named, keys.names(named), stacks)
    else:
        keys.differs("", "The config names no layers to adapt. All linear layers of the blocks are adapted.")
    keys.needless("lora_target_linear", OFF)


def _objective(keys: Keys, trl: Keys) -> None:
    kind = keys.get("rl", str)
    if kind == "grpo":
        keys.translate("rl", {"objective": "grpo"})
        if "beta" not in trl:
            keys.copy("objective.beta")
        grpo_objective(trl, None)
        keys.needless("vllm", OWN_SAMPLER)
    elif kind in ("dpo", "orpo", "simpo", "kto"):
        _preferences(keys, trl, kind)
    elif kind:
        keys.cannot("rl rl_beta", hf_trainer.OBJECTIVES, {"objective.name": MISSING})
    if "beta" in trl:
        keys.needless("rl_beta", "trl.beta overrides it.")
    keys.needless(keys.all_names(*hf_trainer.KTO_WEIGHTS), "This loss does not use it.")


def _preferences(keys: Keys, trl: Keys, kind: str) -> None:
    loss = "sigmoid" if kind == "dpo" else kind
    if kind == "kto":
        hf_trainer.kto(keys, "rl")
    else:
        keys.translate("rl", {"objective": "dpo", "objective.loss": loss})
    if "beta" in trl:
        trl.copy("objective.beta", key="beta")
    else:
        keys.copy("objective.beta", 0.1, keys.first("orpo_alpha rl_beta" if kind == "orpo" else "rl_beta dpo_beta"))
    hf_trainer.preference_terms(keys, loss)
    hf_trainer.without_dropout(keys)
    keys.needless("precompute_ref_log_probs", "The reference's scores are always computed once.")


def _data(keys: Keys) -> None:
    key = keys.first("datasets pretraining_dataset")
    items = keys.items(key)
    types = [_dataset_type(item, "pretrain" if key == "pretraining_dataset" else "") for item in items]
    datasets.set_path(keys, key, [_source(item, kind) for item, kind in zip(items, types, strict=True)])
    if held_out := [_source(item, _dataset_type(item, "")) for item in keys.items("test_datasets")]:
        datasets.set_path(keys, "test_datasets", held_out, "data.eval_path")
    if key == "pretraining_dataset" or keys.on("streaming"):
        keys.translate("streaming pretraining_dataset", {"data.streaming": True})
    keys.needless("streaming", OFF)
    datasets.hold_out(keys)
    keys.copy("data.max_length", 512)
    one_order = "train.shuffle alone decides the order of the rows."
    keys.switch("curriculum_sampling", {"train.shuffle": False}, one_order)
    keys.needless("shuffle_merged_datasets", one_order)
    _special_tokens(keys)
    if types and all(kind in _RAW for kind in types):
        chat = keys.all_names("model.chat_template", "data.template_args", "data.system", "data.train_on")
        keys.needless(f"{chat} excess_length_strategy", "Raw text has no template, and is split where it is too long.")
    else:
        _conversations(keys, types)


def _dataset_type(item: Keys, default: str) -> str:
    return "mapped" if isinstance(item.tree.get("type"), dict) else item.get("type", str) or default


def _source(item: Keys, kind: str) -> DatasetSource:
    source: DatasetSource = {"path": _path(item)}
    datasets.taken(item, "path")
    source |= datasets.take(item, {"name": "subset", "split": "split", "revision": "revision"})
    if columns := _columns(item, kind):
        source["columns"] = columns
    datasets.message_fields(item, "message_field_role", "message_field_content")
    mappings, roles = item.inner("message_property_mappings"), item.inner("roles")
    datasets.message_fields(mappings, "role", "content")
    for role in roles.tree:
        datasets.role_names(roles, role, role)
    if item.tree.get("field_thinking") in REASONING_KEYS:
        item.needless("field_thinking", DETECTED)
    _labels(item)
    mappings.close()
    roles.close()
    item.close(_DATASET)
    return source


def _path(item: Keys) -> str:
    path, files = item.get("path", str), item.names("data_files")
    if not path:
        item.cannot("path", "A dataset needs a path.")
        return MISSING
    if not files:
        return item.path(path)
    is_remote = path not in _BUILDERS and is_hub_id(path) and not item.has_file(path)
    if is_remote or files[1:]:
        item.cannot("data_files", datasets.WHOLE_DATASETS)
        return MISSING
    datasets.taken(item, "data_files")
    return item.path(files[0] if path in _BUILDERS or item.has_file(files[0]) else f"{path}/{files[0]}")


def _columns(item: Keys, kind: str) -> dict[str, str]:
    """Translate an Axolotl dataset's column names to data.columns. An empty result means auto-detection."""
    if kind in _RAW:
        datasets.taken(item, "type field text_column")
        return {"text": item.get(item.first("field text_column"), str) or "text"}
    if kind == "mapped":
        return _mapped_columns(item.inner("type"))
    if kind == "chat_template":
        fields = {"field_messages": "messages", "field_tools": "tools", "field_system": "system"}
        defaults = {"messages": "messages"}
    elif kind == "chat_template.default":
        fields = {"field_messages": "prompt", "field_chosen": "chosen", "field_rejected": "rejected"}
        defaults = {"prompt": "messages", "chosen": "chosen", "rejected": "rejected"}
    else:
        if kind.startswith(_OWN_PROMPTS) and kind not in _ALPACA:
            item.differs("type", "The rows' shape is detected, and the chat template replaces this prompt format.")
        elif kind and kind not in _ALPACA and not kind.startswith("chat_template.argilla"):
            advice = "Name the row's parts in data.columns."
            item.cannot("type", f"{brief(kind)} is code of Axolotl's or your own. {advice}")
        item.needless("type", DETECTED)
        return {}
    datasets.taken(item, "type")
    named = datasets.take(item, fields)
    # Detection also finds a row's tools, which naming its messages alone would leave out.
    return {} if named in ({}, {"messages": "messages"}, {"messages": "conversations"}) else defaults | named


def _mapped_columns(kind: Keys) -> dict[str, str]:
    named = datasets.take(kind, {f"field_{name}": role for name, role in _MAPPED_FIELDS.items()})
    kind.copy("data.system", key="system_prompt")
    kind.close({Verdict.DIFFERS: {"format *_format": "The chat template replaces this prompt format."}})
    if kind.settings.get("objective") == "dpo":
        return {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"} | named
    if kind.settings.get("objective") == "kto":
        return {"prompt": "prompt", "answer": "completion", "label": "label"} | named
    return {"prompt": "instruction", "answer": "output"} | named


def _labels(keys: Keys) -> None:
    if keys.names("roles_to_train") not in ([], ["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]):
        keys.cannot("roles_to_train", "data.train_on is answers, last or all.")
    for key in ("train_on_eos", "train_on_eot"):
        if keys.tree.get(key) not in (None, "turn"):
            keys.differs(key, "The token that ends a trained turn is trained, and no other turn's.")
    keys.needless(
        "roles_to_train train_on_eos train_on_eot eot_tokens", "Answers are trained through their last token."
    )


def _conversations(keys: Keys, types: list[str]) -> None:
    template, jinja = keys.get("chat_template", str), keys.get("chat_template_jinja", str)
    both = keys.all_names("model.chat_template")
    if types and all(kind in _ALPACA for kind in types):
        keys.differs("datasets", datasets.ALPACA, {"model.chat_template": "alpaca"})
        keys.needless(both, "No dataset uses it.")
    elif jinja and "{" in jinja:
        advice = "Save the template in a file, and name that in model.chat_template."
        keys.cannot(both, advice, {"model.chat_template": MISSING})
    elif jinja:
        keys.translate(both, {"model.chat_template": keys.path(jinja)})
    elif template == "chatml" or (types and all(kind.startswith("chatml.") for kind in types)):
        keys.translate(both, {"model.chat_template": "chatml"})
    elif template not in (None, "tokenizer_default"):
        keys.differs(both, datasets.OWN_TEMPLATE)
    keys.needless(both, "The model's own chat template is the default.")
    if any(kind in _ALPACA for kind in types) and not all(kind in _ALPACA for kind in types):
        reason = "One chat template serves for all datasets, so the Alpaca rows do not get the Alpaca prompt."
        keys.differs("datasets", reason)
    keys.copy("data.template_args")
    keys.copy("data.system")
    keys.switch(keys.name("data.train_on"), {"data.train_on": "all"}, "Only answers are trained by default.")
    _labels(keys)
    if keys.settings.get("objective") == "grpo":
        keys.differs("excess_length_strategy", datasets.PROMPTS)
        return
    strategy = keys.get("excess_length_strategy", str) or "drop"
    if strategy in ("drop", "truncate") and not any(kind in _RAW for kind in types):
        keys.translate("excess_length_strategy", {"data.overflow": strategy})
    else:
        keys.differs("excess_length_strategy", "A long conversation keeps the turns that fit, and raw text is split.")


def _special_tokens(keys: Keys) -> None:
    special = keys.inner("special_tokens")
    added = special.names("additional_special_tokens")
    # Older configs give roles, such as eos_token, under this name too.
    older = keys.inner("tokens") if isinstance(keys.tree.get("tokens"), dict) else None
    added += [] if older else keys.names("tokens")
    if added:
        keys.translate("tokens", {"model.special_tokens": added}, "Their embedding rows are trained.")
        special.needless("additional_special_tokens", "They are in model.special_tokens.")
    for roles in filter(None, (special, older)):
        roles.close({Verdict.NEEDLESS: {"pad_token": NO_PADDING}, Verdict.DIFFERS: {"*_token": datasets.OWN_TOKENS}})


def _images(keys: Keys) -> None:
    """Translate a vision model's settings. Call it after the method and the data are translated."""
    # Axolotl reads images only if the config names a processor.
    if "processor_type" not in keys:
        keys.needless("freeze_mm_modules", "Only the language model is trained, on text.")
        keys.needless("image_size image_resize_algorithm", "Without processor_type, Axolotl reads no images.")
        return
    datasets.check_vision_family(keys, "processor_type", _FAMILY)
    keys.differs(
        "processor_type",
        "Images are detected in the rows. If they are web addresses, add data.fetch_images=true to the command. "
        "Only answers are trained, also where Axolotl trains a family's prompts, as LLaVA's: data.train_on=all.",
    )
    if keys.on("skip_prepare_dataset"):
        keys.differs("skip_prepare_dataset", "data.max_length holds, and counts images. There, no row is too long.")
    keys.needless("skip_prepare_dataset", OFF)
    if any(isinstance(each, dict) and "columns" in each for each in keys.settings.get("data.path", [])):
        keys.differs("", "Where columns are named, a column of images must be too. Add `images: COLUMN` to them.")
    _image_size(keys)
    _trained_vision_parts(keys)


def _image_size(keys: Keys) -> None:
    if "image_size" in keys:
        size = keys.tree["image_size"]
        sides = size if isinstance(size, list) else [size, size]
        if len(sides) == 2 and all(type(side) is int and side > 0 for side in sides):
            how = "There, an image is padded or stretched to this size."
            datasets.limit_pixels(keys, prod(sides), _FAMILY, how)
        else:
            keys.cannot("image_size", "It must be a number of pixels, or a width and a height.")
    if "image_resize_algorithm" in keys:
        keys.differs("image_resize_algorithm", "The model's processor resamples images in its own way.")


def _trained_vision_parts(keys: Keys) -> None:
    targets = keys.tree.get("lora_target_modules")
    if keys.on("freeze_mm_modules") or "unfrozen_parameters" in keys:
        note = "The projector is frozen too, also where Axolotl misses it by its name, as SmolVLM's."
        keys.translate("freeze_mm_modules", {"method.vision": "frozen"}, note)
    elif "adapter" not in keys:
        keys.translate("freeze_mm_modules", {"method.vision": "tower"}, "If no row has an image, remove it.")
    elif keys.on("lora_target_linear"):
        reason = f"There, the tower and the projector get adapters too. {datasets.PROJECTOR_IN_FULL}"
        keys.differs("lora_target_linear", reason, {"method.vision": "tower"})
    elif not (isinstance(targets, str) and _OF_THE_LANGUAGE_MODEL.match(targets)):
        keys.differs(
            "lora_target_modules",
            "Only the language model is adapted. There, so are a vision tower's layers with these names, if it has "
            "any. method.vision=tower adapts the whole tower.",
        )
    keys.needless("freeze_mm_modules", "No adapter goes on the vision tower.")
