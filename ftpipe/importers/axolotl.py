"""Translating an Axolotl config."""

import re

from ftpipe.importers import engines, hf_trainer
from ftpipe.importers.axolotl_data import translate_data
from ftpipe.importers.hf_trainer import KERNELS, MORE_MEMORY, NO_REWARD_MODELS, NO_SUCH_LOSS, NO_SUCH_METHOD
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict, VerdictRules, brief
from ftpipe.importers.trl import OTHER_PREFERENCES, OWN_SAMPLER, SAMPLER_RULES, grpo_batch, grpo_objective

# These plugins change only how fast a run is, or what it reports.
_HARMLESS_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "SwanLabPlugin", "ExpertParallelPlugin")
_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "flash_attention flash_attn_* flash_optimum sdp_attention xformers_attention flex_attention eager_attention "
        "flex_attn_* liger_* lora_*_kernel cut_cross_entropy chunked_cross_entropy* use_kernels use_scattermoe "
        "use_sonicmoe experts_implementation fused_attn_kernel gemma4_hybrid_attn_impl use_*_kernels "
        "unsloth_* sage_attention large_head_attention sdpa_varlen deepcompile dpo_use_liger_kernel "
        "dpo_use_logits_to_keep": KERNELS,
        "tokenizer_type tokenizer_use_fast tokenizer_save_jinja_files is_*_derived_model type_of_model fp32_norm* "
        "lora_fan_in_fan_out llama4_linearized_experts base_model_ignore_patterns torch_dtype "
        "cls_model_config": hf_trainer.OWN_FILES,
        "pad_to_sequence_len eval_sample_packing sample_packing_* max_packed_sequence_len pretrain_multipack_attn "
        "*_multipack_buffer_size total_*_tokens multipack_real_batches batch_flattening dpo_padding_free": (
            "Rows are always packed, and never attend to each other."
        ),
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory "
        "num_dataset_shards_to_save is_preprocess preprocess_iterable": hf_trainer.CACHED,
        "auto_resume_from_checkpoints": "The same command resumes, and no run is overwritten.",
        "experimental_skip_move_to_device dp_shard_size dp_replicate_size expert_parallel_backend "
        "expert_parallel_num_* expert_parallel_fallback_* world_size gpu_memory_limit lora_on_cpu "
        "qlora_sharded_model_loading fsdp_final_state_dict_type heads_k_stride ring_attn_func": engines.TUNING,
        "selective_checkpointing layer_offloading": hf_trainer.RECOMPUTED,
        "freeze_mm_modules image_size image_resize_algorithm": "Without processor_type, Axolotl reads no images.",
        "tiled_mlp*": "A long row passes each MLP in tiles by itself.",
        "resize_token_embeddings_to_32x mean_resizing_embeddings": "The embeddings grow only if tokens are added.",
        "quantize_moe_experts": "method=qlora quantizes the experts too.",
        "hf_use_auth_token": "Your Hugging Face login is always used.",
        "strict save_first_step gc_*steps include_tkps dynamic_checkpoint gradio_* merge_* axolotl_config_path": (
            "It tunes Axolotl itself."
        ),
        # Axolotl's own examples hold these keys, so users copy them.
        "adam_eps eta_min full_finetune test_value eval_table_max_new_tokens": "Axolotl ignores it too.",
    },
    Verdict.DIFFERS: {
        "loss_watchdog_*": "A run stops if its loss is not finite, but not because it is high.",
        "embeddings_skip_upcast": MORE_MEMORY,
        "eval_table_size eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics eval_sequence_len *bench_* "
        "generate_samples generation_* num_generation_samples dpo_generate_during_eval": (
            "Answers are scored with eval.score, and shown with train.show_answers."
        ),
        "use_ray ray_* resources_per_worker": "ftpipe starts its own ranks, without Ray.",
        "push_dataset_to_hub": "Tokens stay in the cache.",
    },
    Verdict.CANNOT: {
        "processor_type": "Axolotl sizes images and labels their rows by rules of its own for each family. Remove this "
        "key to import the rest, and see docs/images.md.",
        "skip_prepare_dataset": "That leaves the rows to a collator, or to code of your own.",
        "tokenizer_use_mistral_common tokenizer_legacy": "That tokenizer splits text otherwise than the model's "
        "tokenizer.json and Jinja template, which ftpipe uses. Remove this key to use those.",
        "dataset_exact_deduplication": "ftpipe trains repeated rows. Remove them from the data, and then this key.",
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
# The families of experts whose only linear layers are those of attention, so that lora_target_linear finds no more.
_WITHOUT_DENSE_MLP = re.compile(r"mixtral|gpt.oss|qwen3_moe|qwen3-\d+b-a\d", re.IGNORECASE)
_DEFAULT_WARMUP, _MOST_WARMUP_STEPS = 0.03, 100


def translate(keys: Keys, devices: int | None) -> None:
    _model(keys)
    _method(keys)
    trl = keys.inner("trl")
    _objective(keys, trl)
    translate_data(keys)
    hf_trainer.optimizer(keys, lr=None)
    if "train.lr" not in keys.settings:
        keys.cannot("learning_rate", "The config has no learning_rate, and Axolotl has no default. Add one.")
    hf_trainer.length(keys, epochs=1)
    _warmup(keys)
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


def _warmup(keys: Keys) -> None:
    steps = keys.settings.get("train.max_steps")
    default: dict[str, float] = {"train.warmup_ratio": _DEFAULT_WARMUP, "train.max_warmup_steps": _MOST_WARMUP_STEPS}
    if isinstance(steps, int):
        default = {"train.warmup_steps": min(int(_DEFAULT_WARMUP * steps), _MOST_WARMUP_STEPS)}
    hf_trainer.schedule(keys, "cosine", "axolotl", default)
    if steps and "warmup_steps" not in keys and keys.tree.get("lr_scheduler") != "constant":
        reason = "If max_steps outlasts num_epochs, Axolotl counts only those epochs' steps for the warm-up."
        keys.differs("", f"{reason} Set warmup_steps to be sure of it.")


def _engine_and_batch(keys: Keys, devices: int | None) -> None:
    engines.engine(keys)
    # sequence_parallel_degree is the older name.
    context = keys.first("context_parallel_size sequence_parallel_degree")
    together = engines.model_parallelism(keys, f"{context} tensor_parallel_size")
    keys.needless("sequence_parallel_degree", "context_parallel_size overrides it.")
    # Ranks that share out the experts still have rows of their own.
    engines.model_parallelism(keys, "expert_parallel_size")
    engines.fit_to_engine(keys, "adapter load_in_4bit")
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
    for key in ("model_config", "overrides_of_model_config"):
        if isinstance(changes := keys.tree.get(key), dict) and changes.keys() <= {"use_cache", "pretraining_tp"}:
            keys.needless(key, KERNELS)
    if keys.tree.get("model_quantization_config_kwargs") == {"dequantize": True}:
        keys.needless("model_quantization_config model_quantization_config_kwargs", "The base is always dequantized.")
    if keys.tree.get("model_config") == {"output_router_logits": True}:
        keys.translate("model_config", {"train.router_loss": "model"})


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
    if not kind and unfrozen - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        keys.needless("unfrozen_parameters", "Only the language model is trained.")
    if not kind:
        names = [key for key in keys.tree if key.startswith(("lora_", "peft_use_")) and key != "lora_model_dir"]
        keys.needless(" ".join(names), "No adapter is trained.")
        return
    hf_trainer.adapter(keys)
    named, stacks = keys.name("method.targets"), "lora_target_parameters"
    if keys.on("lora_target_linear"):
        reaches_experts = not hf_trainer.is_of_family(keys, _WITHOUT_DENSE_MLP)
        hf_trainer.targets(keys, "lora_target_linear", None, stacks, reaches_experts=reaches_experts)
        hf_trainer.targets(keys, named, [name for name in keys.names(named) if name in hf_trainer.OUTSIDE_BLOCKS])
        keys.needless(named, "lora_target_linear includes them.")
    elif named in keys and isinstance(keys.tree[named], str):
        hf_trainer.targets_by_pattern(keys, named, stacks)
    elif named in keys or stacks in keys:
        hf_trainer.targets(keys, named, keys.names(named), stacks)
    else:
        keys.cannot("", "The config names no layers to adapt. Add lora_target_linear: true, or lora_target_modules.")
    keys.needless("lora_target_linear", OFF)


def _objective(keys: Keys, trl: Keys) -> None:
    kind = keys.get("rl", str)
    if kind == "grpo":
        keys.translate("rl", {"objective": "grpo"})
        if "beta" not in trl:
            keys.copy("objective.beta")
        grpo_objective(trl, longest=256, corrects_kl=False)
        keys.needless("vllm", OWN_SAMPLER)
    elif kind in ("dpo", "kto"):
        _preferences(keys, trl, kind)
    elif kind in ("orpo", "simpo"):
        keys.cannot("rl rl_beta orpo_alpha simpo_gamma cpo_alpha", OTHER_PREFERENCES, {"objective.name": MISSING})
    elif kind:
        keys.cannot("rl rl_beta", hf_trainer.OBJECTIVES, {"objective.name": MISSING})
    if "beta" in trl:
        keys.needless("rl_beta", "trl.beta overrides it.")
    keys.needless(keys.all_names(*hf_trainer.KTO_WEIGHTS), "This loss does not use it.")


def _preferences(keys: Keys, trl: Keys, kind: str) -> None:
    if kind == "kto":
        hf_trainer.kto(keys, "rl")
    else:
        keys.translate("rl", {"objective": "dpo", "objective.loss": "sigmoid"})
        keys.only({"dpo_loss_type": (["sigmoid"], "sigmoid")}, "The loss is DPO's sigmoid.")
        keys.copy("objective.sft_weight")
    if "beta" in trl:
        trl.copy("objective.beta", key="beta")
    else:
        keys.copy("objective.beta", 0.1, keys.first("rl_beta dpo_beta"))
    hf_trainer.without_dropout(keys)
    keys.needless("precompute_ref_log_probs", "The reference's scores are always computed once.")
