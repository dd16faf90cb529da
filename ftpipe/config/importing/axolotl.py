"""An Axolotl config."""

from ftpipe.config.importing import adapters, axolotl_data, axolotl_images, engines, grpo, objectives, training
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict, brief
from ftpipe.config.importing.training import KERNELS, MORE_MEMORY, NO_REWARD_MODELS, NO_SUCH_LOSS, NO_SUCH_METHOD

_ADAPTER = adapters.AdapterNames("lora_r", "lora_modules_to_save", "peft_use_dora", "peft_use_rslora")
# They change how fast a run is, or what it reports.
_HARMLESS_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "SwanLabPlugin", "ExpertParallelPlugin")
_RULES: Rules = {
    Verdict.NEEDLESS: {
        "flash_attention flash_attn_* flash_optimum sdp_attention xformers_attention flex_attention eager_attention "
        "flex_attn_* liger_* lora_*_kernel cut_cross_entropy chunked_cross_entropy* use_kernels use_scattermoe "
        "use_sonicmoe experts_implementation fused_attn_kernel gemma4_hybrid_attn_impl use_*_kernels "
        "unsloth_*": KERNELS,
        "tokenizer_type tokenizer_use_fast tokenizer_legacy tokenizer_use_mistral_common is_*_derived_model "
        "lora_fan_in_fan_out llama4_linearized_experts base_model_ignore_patterns torch_dtype "
        "cls_model_config": training.OWN_FILES,
        "pad_to_sequence_len eval_sample_packing sample_packing_* max_packed_sequence_len pretrain_multipack_attn "
        "streaming_multipack_buffer_size total_num_tokens": "Rows are always packed, and never attend to each other.",
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory": training.CACHED,
        "auto_resume_from_checkpoints": "The same command resumes, and no run is overwritten.",
        "experimental_skip_move_to_device dp_shard_size dp_replicate_size expert_parallel_backend "
        "expert_parallel_num_* expert_parallel_fallback_*": engines.TUNING,
        "tiled_mlp*": "A long row passes each MLP in tiles by itself.",
        "resize_token_embeddings_to_32x": "The embeddings grow only if tokens are added.",
        "quantize_moe_experts": "method=qlora quantizes the experts too.",
        "hf_use_auth_token": "Your Hugging Face login is always used.",
        "strict save_first_step gc_steps": "It tunes Axolotl itself.",
        # Its own examples have these, so they get copied.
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
        "unfrozen_parameters": training.NO_FREEZING,
        "lora_model_dir": training.OWN_ADAPTER,
        "qat": "ftpipe has no quantization-aware training.",
        "gptq gptq_* model_quantization_config* dsv4_* nvfp4_* use_onebitllms": (
            "ftpipe does not train in this quantized format. See docs/models.md for those that it reads."
        ),
        "relora* jagged_restart_* lisa_* peft peft_* loraplus_* llmcompressor spectrum_*": NO_SUCH_METHOD,
        "reinit_weights": "ftpipe starts from a model's weights. Save a random model, and name it in model.name.",
        "reward_model process_reward_model num_labels center_rewards_coefficient": NO_REWARD_MODELS,
        "ebft vllm diffusion use_eaft eaft_* dpo_label_smoothing dpo_use_weighting": NO_SUCH_LOSS,
        "kd_*": "ftpipe reads no stored or served log-probabilities. objective=distill runs the teacher itself.",
        "tokenizer_config base_model_config model_config overrides_of_model_config": training.AS_SAVED,
        "cosine_constant_lr_ratio lr_quadratic_warmup embedding_lr* lr_groups": "ftpipe has no such schedule.",
        "min_sample_len": "ftpipe drops no row for being short.",
        "expert_parallel_token_capacity": "ftpipe drops no tokens from an expert that gets many.",
    },
}


def translate(keys: Keys, devices: int | None) -> None:
    _model(keys)
    _method(keys)
    trl = keys.inner("trl")
    _objective(keys, trl)
    axolotl_data.data(keys)
    axolotl_images.translate(keys)
    training.optimizer(keys, "optimizer", None)
    training.length(keys, "num_epochs", 1)
    training.schedule(keys, "lr_scheduler", "cosine", warmup=0.03)
    if keys.ledger.settings.get("train.schedule") == "cosine" and (ratio := keys.number("cosine_min_lr_ratio")):
        lowest = training.rounded(ratio * keys.ledger.settings.get("train.lr", 0))
        keys.translate("cosine_min_lr_ratio", {"train.min_lr": lowest})
    keys.needless("cosine_min_lr_ratio", "It applies to the cosine schedule only.")
    training.intervals(keys, "early_stopping_patience", ("evals_per_epoch", "saves_per_epoch"))
    training.precision(keys, "bf16 bfloat16", "fp16 float16")
    training.offloading(keys)
    if isinstance(keys.tree.get("gradient_checkpointing"), str):
        training.offloading(keys, "gradient_checkpointing")
    _scale(keys, devices)
    if keys.ledger.settings.get("objective") == "grpo":
        grpo.batch(trl, keys.number("gradient_accumulation_steps", 1), devices)
        trl.close(grpo.RULES)
    trl.close({Verdict.CANNOT: {"*": NO_SUCH_LOSS}})
    engines.packing(keys, "sample_packing")
    trackers = {
        "use_wandb": "wandb",
        "wandb_project": "wandb",
        "use_tensorboard": "tensorboard",
        "use_mlflow": "mlflow",
    }
    training.outputs(keys, trackers)
    if others := [name for name in keys.names("plugins") if not name.endswith(_HARMLESS_PLUGINS)]:
        keys.cannot("plugins", f"ftpipe runs no plugins, and has nothing like {brief(others[0].rpartition('.')[2])}.")
    keys.needless("plugins", KERNELS)
    keys.close(_RULES, training.TRAINER_RULES)


def _scale(keys: Keys, devices: int | None) -> None:
    engines.engine(keys)
    # The second is the first's older name.
    context = keys.first("context_parallel_size sequence_parallel_degree")
    together = engines.model_parallelism(keys, f"{context} tensor_parallel_size")
    keys.needless("sequence_parallel_degree", "context_parallel_size overrides it.")
    # Ranks that share out the experts still have rows of their own.
    engines.model_parallelism(keys, "expert_parallel_size")
    engines.fit_to_engine(keys, "adapter load_in_4bit", "optimizer", has_images=axolotl_images.has_images(keys))
    if "batch_size" in keys and "gradient_accumulation_steps" not in keys:
        engines.batch(keys, {"batch_size": 1}, devices, together)
        keys.needless("micro_batch_size", training.MICRO_BATCHES)
    else:
        engines.batch(keys, {"micro_batch_size": 1, "gradient_accumulation_steps": 1}, devices, together)
        keys.needless("batch_size", "gradient_accumulation_steps overrides it.")


def _model(keys: Keys) -> None:
    training.model(keys, "base_model", "revision_of_model")
    if (keys.get("model_type", str) or "").endswith("Classification"):
        keys.cannot("model_type", NO_REWARD_MODELS)
    keys.needless("model_type", training.OWN_FILES)
    if keys.tree.get("model_quantization_config_kwargs") == {"dequantize": True}:
        keys.needless("model_quantization_config model_quantization_config_kwargs", "The base is always dequantized.")
    if keys.tree.get("model_config") == {"output_router_logits": True}:
        reason = "There, the model's router_aux_loss_coef weighs this loss. Copy it from the model's config.json."
        keys.differs("model_config", reason, {"train.router_loss": 0.001})


def _method(keys: Keys) -> None:
    kind = keys.get("adapter", str)
    if kind not in (None, "lora", "qlora"):
        keys.cannot("adapter", NO_SUCH_METHOD, {"method.name": MISSING})
    bits = 4 if keys.on("load_in_4bit") or kind == "qlora" else 8 if keys.on("load_in_8bit") else 0
    if kind in (None, "lora", "qlora"):
        adapters.method(keys, "adapter load_in_4bit load_in_8bit", _ADAPTER, has_adapter=bool(kind), bits=bits)
    quantization = keys.inner("bnb_config_kwargs")
    if keys.ledger.settings.get("method") == "qlora":
        quantization.copy("bnb_4bit_use_double_quant", "method.double_quant")
    quantization.close({Verdict.DIFFERS: {"*": "A 4-bit base is NF4, and computes in the run's precision."}})
    unfrozen = {name.strip("^$.*") for name in keys.names("unfrozen_parameters")}
    if unfrozen - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        if kind:
            reason = (
                "The language model's adapter trains. There, these patterns miss it, since peft renames the layers."
            )
            keys.differs("unfrozen_parameters", reason)
        keys.needless("unfrozen_parameters", "Only the language model is trained.")
    if not kind:
        names = [key for key in keys.tree if key.startswith(("lora_", "peft_use_")) and key != "lora_model_dir"]
        keys.needless(" ".join(names), "No adapter is trained.")
        return
    adapters.adapter(keys, _ADAPTER, None, None, None)
    named, stacks = "lora_target_modules", "lora_target_parameters"
    if keys.on("lora_target_linear"):
        adapters.targets(keys, "lora_target_linear", None, stacks)
        adapters.targets(keys, named, [name for name in keys.names(named) if name in adapters.OUTSIDE_BLOCKS])
        keys.needless(named, "lora_target_linear includes them.")
    elif named in keys and isinstance(keys.tree[named], str):
        adapters.targets_by_pattern(keys, named, stacks)
    elif named in keys or stacks in keys:
        adapters.targets(keys, named, keys.names(named), stacks)
    else:
        keys.differs("", "The config names no layers to adapt. All linear layers of the blocks are adapted.")
    keys.needless("lora_target_linear", "Switched off.")


def _objective(keys: Keys, trl: Keys) -> None:
    kind = keys.get("rl", str)
    if kind == "grpo":
        keys.translate("rl", {"objective": "grpo"})
        if "beta" not in trl:
            keys.copy_number("rl_beta", "objective.beta")
        grpo.objective(trl, None)
        keys.needless("vllm", grpo.OWN_SAMPLER)
    elif kind in ("dpo", "orpo", "simpo", "kto"):
        _preferences(keys, trl, kind)
    elif kind:
        keys.cannot("rl rl_beta", training.OBJECTIVES, {"objective.name": MISSING})
    if "beta" in trl:
        keys.needless("rl_beta", "trl.beta overrides it.")
    keys.needless("kto_desirable_weight kto_undesirable_weight", "This loss does not use it.")


def _preferences(keys: Keys, trl: Keys, kind: str) -> None:
    if kind == "kto":
        objectives.kto(keys, "rl", "kto_desirable_weight", "kto_undesirable_weight")
    else:
        keys.translate("rl", {"objective": "dpo", "objective.loss": "sigmoid" if kind == "dpo" else kind})
    if "beta" in trl:
        trl.copy_number("beta", "objective.beta")
    else:
        keys.copy_number(
            keys.first("orpo_alpha rl_beta" if kind == "orpo" else "rl_beta dpo_beta"), "objective.beta", 0.1
        )
    if kind == "simpo":
        keys.copy_number("simpo_gamma", "objective.gamma")
        keys.copy_number("cpo_alpha", "objective.sft_weight", 1)
    elif kind == "dpo":
        keys.copy_number("rpo_alpha", "objective.sft_weight")
    objectives.without_dropout(keys)
    keys.needless("precompute_ref_log_probs", "The reference's scores are always computed once.")
