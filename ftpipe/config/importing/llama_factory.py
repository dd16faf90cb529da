"""A LLaMA-Factory config."""

from ftpipe.config.importing import adapters, engines, llama_factory_data, llama_factory_images, objectives, training
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict
from ftpipe.config.importing.training import KERNELS, NO_SUCH_LOSS, NO_SUCH_METHOD

_ADAPTER = adapters.AdapterNames("lora_rank", "additional_target")
RULES: Rules = {
    Verdict.NEEDLESS: {
        "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": KERNELS,
        "disable_gradient_checkpointing use_reentrant_gc": training.RECOMPUTED,
        "overwrite_cache preprocessing_* tokenized_path cache_dir": training.CACHED,
        "plot_loss": "Each run has its own log, metrics and report.",
        "resize_vocab": "The embeddings grow only if tokens are added.",
        "use_fast_tokenizer upcast_layernorm upcast_lmhead_output": training.OWN_FILES,
        "video_* audio_*": "No dataset has such a column.",
    },
    Verdict.DIFFERS: {
        "image_do_pan_and_scan crop_to_patches": "The model's processor crops images as its own files say.",
        "use_swanlab swanlab_*": "ftpipe has no such tracker.",
        "ray_* resources_per_worker placement_strategy": "ftpipe starts its own ranks, without Ray.",
        "compute_accuracy": "Answers are scored with eval.score.",
    },
    Verdict.CANNOT: {
        "adapter_name_or_path create_new_adapter": training.OWN_ADAPTER,
        "freeze_*": training.NO_FREEZING,
        "oft_* use_llama_pro mixture_of_depths loraplus_* pissa_* shift_attn": NO_SUCH_METHOD,
        "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini use_muon": training.ONLY_ADAMW,
        "use_*_loss asft_* eaft_* ppo_* reward_model* dpo_label_smoothing ld_alpha pref_bco_weight": NO_SUCH_LOSS,
        "ref_model*": "The reference is always the starting model.",
        "use_kt kt_*": "ftpipe does not run experts on the CPU beside a GPU, as KTransformers does.",
        "*_parallel_size sequence_parallel use_distributed_optimizer overlap_* *_fusion moe_grouped_gemm "
        "moe_token_dispatcher_type recompute_* use_packed_sequences export_hf_on_finish": (
            "ftpipe does not train through Megatron."
        ),
        "rope_scaling": training.AS_SAVED,
        "export_* infer_* vllm_* do_predict predict_with_generate": (
            "A recipe trains. To use a run, see ftpipe export, predict, chat and serve."
        ),
    },
}


def translate(keys: Keys, devices: int | None) -> None:
    training.model(keys, "model_name_or_path", "model_revision")
    _method(keys)
    objective(keys, keys.get("stage", str) or "sft")
    if keys.ledger.settings.get("objective") in ("dpo", "kto"):
        objectives.without_dropout(keys)
    llama_factory_data.data(keys)
    llama_factory_images.translate(keys)
    training.optimizer(keys, "optim", 5e-5)
    training.length(keys, "num_train_epochs", 3)
    training.schedule(keys, "lr_scheduler_type", "linear")
    training.intervals(keys, "early_stopping_steps")
    keys.copy_number("moe_aux_loss_coef", "train.router_loss")
    training.precision(keys, "bf16 pure_bf16")
    training.offloading(keys, "use_unsloth_gc")
    engines.engine(keys)
    engines.fit_to_engine(keys, "quantization_bit", "optim", has_images=llama_factory_images.has_images(keys))
    if keys.on("pure_bf16") and keys.ledger.settings.get("train.optimizer", "adamw") == "adamw":
        keys.translate("pure_bf16", {"device.master_weights": False})
    split = ("tensor_model", "pipeline_model", "expert_model", "context")
    degrees = [f"{name}_parallel_size" for name in split]
    keys.needless(" ".join(name for name in degrees if keys.number(name) <= 1), "Switched off.")
    factors = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    engines.batch(keys, factors, devices or int(keys.number("ray_num_workers")) or None)
    if keys.tree.get("stage") == "pt" and "packing" not in keys:
        # Pretraining packs by default.
        keys.differs("", engines.PACKED)
    engines.packing(keys, "packing neat_packing")
    training.outputs(keys)
    keys.close(RULES, training.TRAINER_RULES)


def _method(keys: Keys) -> None:
    kind, bits = keys.get("finetuning_type", str) or "lora", keys.number("quantization_bit")
    if kind in ("lora", "full"):
        adapters.method(keys, "finetuning_type quantization_bit", _ADAPTER, has_adapter=kind == "lora", bits=bits)
    else:
        reason = training.NO_FREEZING if kind == "freeze" else NO_SUCH_METHOD
        keys.cannot("finetuning_type quantization_bit", reason, {"method.name": MISSING})
    quantization = "quantization_method quantization_type double_quantization"
    if keys.ledger.settings.get("method") == "qlora":
        keys.copy("double_quantization", "method.double_quant")
        if (
            keys.tree.get("quantization_method") not in (None, "bnb", "bitsandbytes")
            or keys.tree.get("quantization_type") == "fp4"
        ):
            keys.differs("quantization_method quantization_type", training.NF4)
        keys.needless(quantization, training.NF4)
    keys.needless(quantization, "The base is not quantized.")
    if kind == "lora":
        adapters.adapter(keys, _ADAPTER, 8, 2 * keys.number("lora_rank", 8), None)
        named = keys.names("lora_target")
        adapters.targets(keys, "lora_target", None if named in ([], ["all"]) else named)
    adapter = "lora_rank lora_alpha lora_dropout lora_target use_dora use_rslora additional_target"
    keys.needless(adapter, "No adapter is trained.")


def objective(keys: Keys, stage: str) -> None:
    loss = keys.get("pref_loss", str) or "sigmoid"
    if stage in ("sft", "pt"):
        keys.translate("stage", {"objective": "sft"})
    elif stage == "dpo" and loss in ("sigmoid", "orpo", "simpo"):
        keys.translate("stage pref_loss", {"objective": "dpo", "objective.loss": loss})
        keys.copy_number("pref_beta", "objective.beta", 0.1)
        if loss == "simpo":
            keys.copy_number("simpo_gamma", "objective.gamma")
        if keys.number("pref_ftx"):
            # ORPO's own loss holds the chosen answer's already.
            keys.translate("pref_ftx", {"objective.sft_weight": keys.number("pref_ftx") + (loss == "orpo")})
    elif stage == "kto":
        objectives.kto(keys, "stage", "kto_chosen_weight", "kto_rejected_weight")
        keys.copy_number("pref_beta", "objective.beta", 0.1)
        if keys.number("pref_ftx"):
            keys.cannot("pref_ftx", "objective=kto adds no SFT loss.")
    else:
        reason = training.NO_REWARD_MODELS if stage == "rm" else training.OBJECTIVES
        keys.cannot("stage pref_loss pref_beta pref_ftx", reason, {"objective.name": MISSING})
    keys.needless(
        "pref_loss pref_beta pref_ftx simpo_gamma kto_chosen_weight kto_rejected_weight", "This loss does not use it."
    )
