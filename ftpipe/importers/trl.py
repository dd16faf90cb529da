"""Translating a YAML config for TRL's scripts or CLI. Axolotl's importer reuses the part for GRPO."""

import re

from ftpipe.config.recipe_safety import as_typed
from ftpipe.data.rows.records import Record
from ftpipe.importers import engines, hf_trainer, trl_data
from ftpipe.importers.hf_trainer import KERNELS, NO_REWARD_MODELS, NO_SUCH_LOSS
from ftpipe.importers.key_report import MISSING, Keys, Verdict, VerdictRules, read_config
from ftpipe.pipeline.errors import InputError

# The script decides the objective, so the file shows it only by such keys.
_OF_SAMPLING = "num_generations reward_funcs reward_weights reward_model_name_or_path"
_OF_GRPO_ALONE = f"scale_rewards importance_sampling_level use_bias_correction_kl {trl_data.OF_OPEN_R1}"
_OF_GKD = "lmbda seq_kd max_new_tokens"
_OF_DPO_ALONE = "precompute_ref_log_probs rpo_alpha f_divergence_type ld_alpha use_weighting"
OTHER_PREFERENCES = (
    "TRL's ORPO and CPO trainers tokenize and weigh a pair in ways of their own. ftpipe's are objective=dpo with "
    "objective.loss=orpo or simpo."
)
# peft adapts more than q_proj and v_proj in these families.
_OTHER_DEFAULT_TARGETS = re.compile(r"phi-[12]|^phi$|nemotron", re.IGNORECASE)
_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "dtype torch_dtype lora_task_type bnb_4bit_quant_storage": hf_trainer.OWN_FILES,
        "use_liger": KERNELS,
        "dataset_num_proc": hf_trainer.CACHED,
        "packing_strategy eval_packing shuffle_dataset": "Rows are always packed, and never attend to each other.",
        "ref_model_mixup_alpha ref_model_sync_steps discopop_tau f_alpha_divergence_coef": "This loss does not use it.",
        "precompute_ref_*": "The reference's scores are always computed once.",
    },
    Verdict.DIFFERS: {
        "env": "No environment variable is set. Set those that you need in your shell.",
        "benchmarks callbacks": "Nothing is run after a checkpoint.",
        "cosine_m*_* repetition_n_grams repetition_max_penalty code_* *_router_url ioi_provider max_completion_len "
        "parallel_code_exec_per_proc soft_punish_cache": "It is for a reward function. Write it into that function.",
    },
    Verdict.CANNOT: {
        "label_smoothing use_weighting ld_alpha f_divergence_type sync_ref_model use_vllm vllm_*": NO_SUCH_LOSS,
        "max_prompt_length max_completion_length truncation_mode": (
            "Only a whole row is limited, and keeps its start. Remove this key, and set max_length."
        ),
    },
}
# The devices that each of TRL's own files for Accelerate trains on.
_BUNDLED_PROCESSES = {"single_gpu": 1} | dict.fromkeys(("fsdp1", "fsdp2", "multi_gpu", "zero1", "zero2", "zero3"), 8)
_AVERAGINGS = ("dapo", "grpo", "dr_grpo")
OWN_SAMPLER = "ftpipe samples from the very weights that it trains, without vLLM, and so corrects for no mismatch."
_ONE_UPDATE = "Each batch of samples gives one update, from the weights that drew it."
_WHOLE_DISTRIBUTION = "ftpipe samples from the model's whole distribution, at objective.temperature."
# The values of each key under which TRL does what ftpipe does.
_SAMPLING: dict[str, tuple[object, ...]] = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}
_LOSS: dict[str, tuple[object, ...]] = {
    "scale_rewards": (True, "group"),
    "multi_objective_aggregation": ("sum_then_normalize",),
    "importance_sampling_level": ("token",),
    "top_entropy_quantile": (1,),
    "entropy_coef": (0,),
}
# These hold for GRPO and for distillation, which both sample completions.
SAMPLER_RULES: VerdictRules = {
    Verdict.CANNOT: {
        "generation_kwargs vllm_guided_decoding_regex vllm_structured_outputs_regex": _WHOLE_DISTRIBUTION,
        "rollout_func max_tool_calling_iterations": "ftpipe writes one completion for a prompt, and calls no tools.",
        "async_prefetch use_data_producer replay_buffer_size": _ONE_UPDATE,
        "reward_model_name_or_path reward_processing_classes": NO_REWARD_MODELS,
        "sync_ref_model": "The reference is always the starting model.",
        "delta off_policy_mask_threshold use_adaptive_entropy": NO_SUCH_LOSS,
    },
    Verdict.DIFFERS: {
        "use_vllm": OWN_SAMPLER,
        "num_generations_eval": "Evaluation scores one greedy answer to each prompt.",
    },
    Verdict.NEEDLESS: {
        "epsilon epsilon_high": f"Nothing is clipped. {_ONE_UPDATE}",
        "vllm_* ds3_gather_for_generation cache_implementation use_transformers_* transformers_continuous_*": (
            "ftpipe has a sampler of its own."
        ),
        "log_completions* log_unique_prompts log_multimodal num_completions_to_print": "The report shows completions.",
        "use_liger_loss": KERNELS,
    },
}
_TEACHER = "teacher_model_name_or_path"
_TWO_LOSSES = (
    "ftpipe has the forward KL on the data's answers (lmbda: 0, beta: 0) and the reverse KL on the student's own "
    "(lmbda: 1, beta: 1), and no mixture."
)


def translate(keys: Keys, devices: int | None) -> None:
    hf_trainer.model(keys)
    _method(keys)
    row = trl_data.first_row(trl_data.translate_paths(keys))
    kind = _objective(keys, row)
    if keys.on("disable_dropout") if "disable_dropout" in keys else kind in ("dpo", "kto", "gkd"):
        hf_trainer.without_dropout(keys, "disable_dropout")
    keys.needless("disable_dropout", "method.dropout says how much an adapter has.")
    trl_data.translate_rows(keys, kind, row)
    hf_trainer.optimizer(keys, lr=2e-5 if kind in ("sft", "gkd") else 1e-6)
    keys.copy("train.router_loss", "model")
    hf_trainer.length(keys, epochs=3)
    hf_trainer.schedule(keys, "linear")
    hf_trainer.intervals(keys)
    hf_trainer.precision(keys)
    hf_trainer.offloading(keys)
    engines.engine(keys)
    engines.fit_to_engine(keys, "load_in_4bit")
    devices = devices or _processes(keys)
    engines.batch(keys, devices)
    if kind == "grpo":
        grpo_batch(keys, keys.number("gradient_accumulation_steps", 1), devices)
    keys.needless("num_processes accelerate_config", "The devices count in the batch. engine= says how they work.")
    if keys.on("packing"):
        keys.only({"packing_strategy": ("bfd", "ffd")}, "Rows are packed whole, as under bfd.")
    engines.packing(keys, "packing")
    hf_trainer.outputs(keys)
    preparation = keys.inner("dataset_kwargs")
    preparation.close({Verdict.CANNOT: {"skip_prepare_dataset": "That leaves the rows to a collator of your own."}})
    keys.close(SAMPLER_RULES if kind in ("grpo", "distill") else {}, _RULES, hf_trainer.TRAINER_RULES)


def _processes(keys: Keys) -> int:
    """Return how many devices the config says that it trains on, or 0."""
    if "num_processes" in keys or "accelerate_config" not in keys:
        return int(keys.number("num_processes"))
    if bundled := _BUNDLED_PROCESSES.get(str(keys.tree["accelerate_config"])):
        return bundled
    try:
        tree = read_config(keys.located(str(keys.tree["accelerate_config"])))[0]
    except InputError:
        keys.cannot("accelerate_config", "That file is not here, so the batch is unknown. Import with --devices N.")
        return 0
    return int(Keys(tree, keys.ledger, "accelerate_config.").number("num_processes"))


def _method(keys: Keys) -> None:
    bits = 4 if keys.on("load_in_4bit") else 8 if keys.on("load_in_8bit") else 0
    hf_trainer.method(keys, "use_peft load_in_4bit load_in_8bit", has_adapter=keys.on("use_peft"), bits=bits)
    if keys.settings.get("method") == "qlora":
        keys.copy("method.double_quant", False)
        if keys.tree.get("bnb_4bit_quant_type") == "fp4":
            keys.differs("bnb_4bit_quant_type", hf_trainer.NF4)
        keys.needless("bnb_4bit_quant_type", hf_trainer.NF4)
    keys.needless("use_bnb_nested_quant bnb_4bit_quant_type", "The base is not quantized.")
    named, stacks = keys.name("method.targets"), "lora_target_parameters"
    if not keys.on("use_peft"):
        names = [key for key in keys.tree if key.startswith("lora_")]
        keys.needless(" ".join([*names, "use_dora", "use_rslora"]), "No adapter is trained.")
        return
    hf_trainer.adapter(keys, rank=16, alpha=32, dropout=0.05)
    layers = keys.names(named)
    if not layers and stacks not in keys:
        if hf_trainer.is_of_family(keys, _OTHER_DEFAULT_TARGETS):
            keys.cannot("", f"peft picks other layers for this family than for most. Name them in {named}.")
        keys.translate("", {"method.targets": ["q_proj", "v_proj"]}, "It is peft's choice for a model that has them.")
    elif isinstance(keys.tree.get(named), str) and any(sign in keys.tree[named] for sign in "(*|["):
        hf_trainer.targets_by_pattern(keys, named, stacks)
    else:
        hf_trainer.targets(keys, named, None if layers == ["all-linear"] else layers, stacks)


def _objective(keys: Keys, row: Record | str) -> str:
    """Return which of TRL's trainers the file is for: sft, dpo, kto, grpo, distill or gkd, or "" if it is unknown."""
    if _TEACHER in keys:
        is_gkd = keys.has_any(_OF_GKD)
        _distillation(keys, is_gkd)
        return "gkd" if is_gkd else "distill"
    candidates = _possible_trainers(keys, row)
    # Users name the file, its folder or the output after the script.
    names = " ".join(map(str, [*keys.ledger.config.parts[-2:], keys.tree.get("output_dir")])).lower()
    named = [each for each in candidates if each in re.findall("[a-z]+", names)]
    kind = (named or candidates)[0] if len(named or candidates) == 1 else ""
    if kind == "grpo":
        keys.translate("", {"objective": "grpo"})
        grpo_objective(keys, longest=512, corrects_kl=True)
    elif kind == "kto":
        hf_trainer.kto(keys, "loss_type")
        keys.copy("objective.beta", 0.1)
        keys.translate("", {"train.shuffle": False})
    elif kind == "dpo":
        keys.translate("loss_type", {"objective": "dpo", "objective.loss": "sigmoid"})
        keys.copy("objective.beta", 0.1)
        keys.copy("objective.sft_weight")
    elif kind == "sft":
        keys.translate("loss_type", {"objective": "sft"})
    else:
        unsure = (
            f"The file may be for TRL's {', '.join(candidates)} trainers. Say which with loss_type: sigmoid for DPO, "
            "kto for KTO, or dapo for GRPO."
        )
        reasons = {"orpo": OTHER_PREFERENCES, "cpo": OTHER_PREFERENCES, "reward": NO_REWARD_MODELS}
        reason = reasons.get(kind, unsure if candidates[1:] and not kind else NO_SUCH_LOSS)
        keys.cannot(f"loss_type beta cpo_alpha simpo_gamma {_OF_SAMPLING}", reason, {"objective.name": MISSING})
        return ""
    return kind


def _possible_trainers(keys: Keys, row: Record | str) -> list[str]:
    losses, columns = keys.names("loss_type"), row if isinstance(row, dict) else {}
    if keys.has_any(_OF_SAMPLING) or set(losses) & set(_AVERAGINGS):
        return ["grpo"] if losses or keys.has_any(_OF_GRPO_ALONE) else ["grpo", "rloo"]
    if losses == ["simpo"] or keys.has_any("cpo_alpha simpo_gamma"):
        return ["cpo"]
    if losses:
        by_loss = {"nll": "sft", "chunked_nll": "sft", "sigmoid": "dpo", "kto": "kto"}
        return [by_loss[losses[0]]] if losses[0] in by_loss and not losses[1:] else []
    if keys.has_any(keys.all_names(*hf_trainer.KTO_WEIGHTS)) or {"completion", "label"} <= columns.keys():
        return ["kto"]
    if "chosen" in columns and keys.has_any(_OF_DPO_ALONE):
        return ["dpo"]
    if "chosen" in columns or keys.has_any(f"beta max_prompt_length {_OF_DPO_ALONE}"):
        return ["dpo", "orpo", "cpo", "reward" if "chosen" in columns else "kto"]
    return ["sft"]


def grpo_objective(keys: Keys, *, longest: int, corrects_kl: bool) -> None:
    """Translate GRPOTrainer's settings, given its defaults for max_completion_length and use_bias_correction_kl."""
    keys.copy("objective.samples", 8)
    keys.copy("objective.beta", key="beta")
    key = "use_bias_correction_kl"
    if keys.settings.get("objective.beta") and not (keys.on(key) if key in keys else corrects_kl):
        keys.cannot(key, f"The KL term's gradient is that of {key}: true. Set that, or a beta of 0.")
    keys.needless(key, "A KL term is always corrected.")
    averaging = (keys.names("loss_type") or ["dapo"])[0]
    if averaging in _AVERAGINGS:
        keys.translate("loss_type", {"objective.averaging": averaging})
    else:
        keys.cannot("loss_type", f"objective.averaging is one of {', '.join(_AVERAGINGS)}.")
    keys.copy("objective.mask_cut_off")
    keys.only(_LOSS, "Advantages are scaled within a group, after the rewards are summed, and all tokens count.")
    keys.only({"num_iterations": (1,)}, _ONE_UPDATE)
    _sampling(keys, longest)
    _rewards(keys)


def _sampling(keys: Keys, longest: int) -> None:
    keys.copy("objective.temperature", key="temperature")
    if "max_completion_length" in keys.tree and "max_completion_length" not in keys:
        keys.cannot("", "max_completion_length is null, and a completion needs a limit here. Give one.")
    keys.copy("objective.max_new_tokens", longest)
    keys.copy("data.template_args")
    keys.copy("train.shuffle", key="shuffle_dataset")
    keys.only(_SAMPLING, _WHOLE_DISTRIBUTION)


def _rewards(keys: Keys) -> None:
    names, weights = keys.names("reward_funcs"), keys.get("reward_weights", list)
    missing = {"objective.rewards": MISSING}
    if weights and names and len(weights) != len(names):
        keys.cannot("reward_weights", f"It has {len(weights)} weights for {len(names)} reward functions.")
    elif weights:
        keys.copy("objective.reward_weights", key="reward_weights")
    # To Axolotl, a name with a slash is a reward model's folder or Hub id.
    if any("/" in name for name in names):
        keys.cannot("reward_funcs", NO_REWARD_MODELS, missing)
        return
    typed = as_typed("objective.rewards", [_function(keys, name) for name in names] or ["FILE.py:NAME"])
    reason = f"A recipe cannot name code. Add {typed} to the command, or built-in rewards from docs/grpo.md."
    if own := [name for name in names if "." not in name]:
        reason += f" Define {', '.join(own)} in that rewards.py: TRL's own are in trl.rewards."
    keys.differs("reward_funcs", reason, missing)


def _function(keys: Keys, dotted: str) -> str:
    """Convert a reward function's dotted `module.name` to ftpipe's FILE.py:NAME form."""
    module, _, name = dotted.rpartition(".")
    return f"{keys.path((module or 'rewards').replace('.', '/') + '.py')}:{name}"


def grpo_batch(keys: Keys, accumulation: float, devices: int | None) -> None:
    """Convert the batch size from completions, which TRL counts, to prompts, which ftpipe counts."""
    settings = keys.settings
    completions, samples = settings.get("train.batch_size", 1), settings.get("objective.samples", 8)
    for key, of_one_step in (("generation_batch_size", completions), ("steps_per_generation", accumulation)):
        if keys.number(key, of_one_step) != of_one_step:
            keys.cannot(key, f"{_ONE_UPDATE} That needs {key}: {of_one_step}, or the right --devices N.")
        keys.needless(key, _ONE_UPDATE)
    prompts, rest = divmod(completions, samples)
    if not rest:
        reason = f"It counts prompts. There it counts their {completions} completions, {samples} for each."
        keys.translate("num_generations", {"train.batch_size": prompts}, reason)
    else:
        hint = "TRL refuses that too." if devices else "Import with --devices N."
        reason = f"A step's {completions} completions are no whole groups of {samples}. {hint}"
        keys.cannot("num_generations", reason, {"train.batch_size": MISSING})


def _distillation(keys: Keys, is_gkd: bool) -> None:
    """Translate the settings of DistillationTrainer, or of the older GKDTrainer."""
    if not (teacher := keys.get(_TEACHER, str)):
        keys.cannot(_TEACHER, "The config names no teacher.", {"objective.name": MISSING})
        return
    reason = (
        "TRL compares every token's probability. ftpipe compares the teacher's objective.top_k likeliest (32), and the "
        "rest as one. If that will do, use the recipe as it is printed."
    )
    keys.cannot(_TEACHER, reason, {"objective": "distill", "objective.teacher": keys.path(teacher)})
    if "teacher_model_revision" in keys:
        revision = str(keys.tree["teacher_model_revision"])
        keys.translate("teacher_model_revision", {"objective.teacher_revision": revision})
    default = 0.5 if is_gkd else 1
    own_share, beta = keys.number("lmbda", default), keys.number("beta", default)
    if own_share != beta or beta not in (0, 1):
        keys.cannot("lmbda beta", _TWO_LOSSES)
    else:
        keys.translate("lmbda beta", {"objective.on_policy": bool(beta)})
    if is_gkd:
        _gkd(keys, is_on_policy=own_share == 1)
    else:
        _sampling(keys, 512)


def _gkd(keys: Keys, *, is_on_policy: bool) -> None:
    if keys.on("seq_kd") and not is_on_policy:
        keys.cannot("seq_kd", "Let the teacher write the answers with ftpipe predict, and train on those.")
    if is_on_policy:
        keys.copy("objective.max_new_tokens", 128, key="max_new_tokens")
        # GKD's temperature leaves the loss alone, and ours would not.
        if (temperature := keys.number("temperature", 0.9)) != 1:
            why = "since objective.temperature would scale the loss too"
            keys.cannot("temperature", f"Samples are drawn at 1, not at {temperature}, {why}.")
        keys.needless("temperature", "It is 1 by default.")
    else:
        keys.translate("", {"data.train_on": "last"})
        keys.needless("temperature max_new_tokens", "The student writes nothing.")
    keys.needless("seq_kd", "The teacher writes nothing.")
