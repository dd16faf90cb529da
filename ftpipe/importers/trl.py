"""Translating a YAML config for TRL's scripts or CLI. Axolotl's importer reuses the part for GRPO."""

from ftpipe.config.recipe_safety import as_typed
from ftpipe.importers import datasets, engines, hf_trainer
from ftpipe.importers.datasets import DatasetSource
from ftpipe.importers.hf_trainer import KERNELS, NO_REWARD_MODELS, NO_SUCH_LOSS
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict, VerdictRules

# The script decides the objective, so the file shows it only by such keys.
_OF_GRPO = "num_generations reward_funcs reward_weights reward_model_name_or_path"
_OF_GKD = "lmbda seq_kd max_new_tokens"
_OF_DPO = "beta max_prompt_length precompute_ref_log_probs rpo_alpha simpo_gamma"
_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "dtype torch_dtype lora_task_type bnb_4bit_quant_storage": hf_trainer.OWN_FILES,
        "dataset_num_proc": hf_trainer.CACHED,
        "packing_strategy eval_packing": "Rows are always packed, and never attend to each other.",
        "precompute_ref_*": "The reference's scores are always computed once.",
    },
    Verdict.DIFFERS: {
        "env": "No environment variable is set. Set those that you need in your shell.",
        "eos_token": datasets.OWN_TOKENS,
        "max_prompt_length max_completion_length truncation_mode": "Only a whole row's length is limited.",
        "accelerate_config": "That file is not read. Choose the engine with engine=, and import with --devices N.",
    },
    Verdict.CANNOT: {
        "label_smoothing use_weighting ld_alpha f_divergence_type sync_ref_model use_vllm vllm_*": NO_SUCH_LOSS,
    },
}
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
        "ref_model_mixup_alpha ref_model_sync_steps": "It counts only with sync_ref_model.",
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
    kind = _objective(keys)
    if keys.on("disable_dropout") if "disable_dropout" in keys else kind in ("dpo", "kto", "gkd"):
        hf_trainer.without_dropout(keys, "disable_dropout")
    keys.needless("disable_dropout", "method.dropout says how much an adapter has.")
    _data(keys, kind)
    datasets.note_possible_images(keys)
    hf_trainer.optimizer(keys, lr=2e-5 if kind in ("sft", "gkd") else 1e-6)
    keys.copy("train.router_loss")
    hf_trainer.length(keys, epochs=3)
    hf_trainer.schedule(keys, "linear")
    hf_trainer.intervals(keys)
    hf_trainer.precision(keys)
    hf_trainer.offloading(keys)
    engines.engine(keys)
    engines.fit_to_engine(keys, "load_in_4bit")
    devices = devices or int(keys.number("num_processes"))
    engines.batch(keys, devices)
    if kind == "grpo":
        grpo_batch(keys, keys.number("gradient_accumulation_steps", 1), devices)
    keys.needless("num_processes", "It is counted in train.batch_size. An engine uses all cards.")
    engines.packing(keys, "packing")
    hf_trainer.outputs(keys)
    keys.close(SAMPLER_RULES if kind in ("grpo", "distill") else {}, _RULES, hf_trainer.TRAINER_RULES)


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
        reason = "peft picks the layers by the model's family. These are its choice for Llama, Qwen and Gemma."
        keys.differs("", reason, {"method.targets": ["q_proj", "v_proj"]})
    elif isinstance(keys.tree.get(named), str) and any(sign in keys.tree[named] for sign in "(*|["):
        hf_trainer.targets_by_pattern(keys, named, stacks)
    else:
        hf_trainer.targets(keys, named, None if layers == ["all-linear"] else layers, stacks)


def _objective(keys: Keys) -> str:
    """Return which of TRL's trainers the file is for: sft, dpo, kto, grpo, distill or gkd."""
    losses = keys.names("loss_type")
    if _TEACHER in keys:
        is_gkd = keys.has_any(_OF_GKD)
        _distillation(keys, is_gkd)
        return "gkd" if is_gkd else "distill"
    if keys.has_any(_OF_GRPO) or set(losses) & set(_AVERAGINGS):
        reason = "The keys look like GRPO's. RLOO has the same ones, and is not offered."
        keys.differs("", reason, {"objective": "grpo"})
        grpo_objective(keys, 512)
        return "grpo"
    if losses == ["kto"] or (not losses and keys.has_any(keys.all_names(*hf_trainer.KTO_WEIGHTS))):
        hf_trainer.kto(keys, "loss_type")
        keys.copy("objective.beta", 0.1)
        if (order := keys.get("train_sampling_strategy", str)) in (None, "sequential", "random"):
            keys.translate("train_sampling_strategy", {"train.shuffle": order == "random"})
        return "kto"
    is_sft = losses in ([], ["nll"], ["chunked_nll"])
    if not (is_sft or losses in (["sigmoid"], ["simpo"])):
        keys.cannot("loss_type beta", NO_SUCH_LOSS, {"objective.name": MISSING})
        return "sft"
    if is_sft and not keys.has_any(_OF_DPO):
        if losses:
            keys.translate("loss_type", {"objective": "sft"})
        else:
            advice = "For DPO or KTO, add loss_type: sigmoid or kto."
            keys.differs("", f"The file does not say which of TRL's trainers it is for. {advice}", {"objective": "sft"})
        return "sft"
    if losses:
        keys.translate("loss_type", {"objective": "dpo", "objective.loss": losses[0]})
    else:
        reason = "The keys look like DPO's. For ORPO, add objective.loss=orpo; for KTO, import with loss_type: kto."
        keys.differs("", reason, {"objective": "dpo"})
    keys.copy("objective.beta", 0.1)
    hf_trainer.preference_terms(keys, "simpo" if losses == ["simpo"] else "sigmoid")
    return "dpo"


def _data(keys: Keys, kind: str) -> None:
    text = {"text": str(keys.tree["dataset_text_field"]) if "dataset_text_field" in keys else "text"}
    columns = {"columns": text} if text["text"] != "text" else {}
    # TRL evaluates only if it is told when.
    evaluates = keys.tree.get("eval_strategy") not in (None, False, "no")
    if items := keys.items("datasets"):
        datasets.set_path(keys, "datasets dataset_text_field", [_source(item) | columns for item in items])
        keys.needless("dataset_name dataset_config dataset_train_split dataset_test_split", "datasets overrides it.")
    elif name := keys.get("dataset_name", str):
        keys.translate("dataset_name", {"data.path": keys.path(name)})
        keys.copy("data.subset")
        keys.copy("data.split")
        if evaluates:
            keys.copy("data.eval_split", "test")
        keys.needless("dataset_test_split", "No evaluation is asked for.")
        if columns:
            keys.translate("dataset_text_field", {"data.columns": text})
        keys.needless("dataset_text_field", datasets.DETECTED)
    else:
        datasets.set_path(keys, "dataset_name", [])
    keys.switch(keys.first("dataset_streaming streaming"), {"data.streaming": True})
    keys.needless("dataset_streaming streaming", OFF)
    datasets.hold_out(keys, "test_split_size")
    _max_length(keys)
    if template := keys.get("chat_template_path", str):
        if template.endswith((".jinja", ".j2")):
            keys.translate("chat_template_path", {"model.chat_template": keys.path(template)})
        else:
            advice = "Save that tokenizer's template in a file, and name it in model.chat_template."
            keys.cannot("chat_template_path", advice)
    if kind == "sft" and not columns:
        _labels(keys)


def _max_length(keys: Keys) -> None:
    settings, limit = keys.settings, keys.first(keys.all_names("data.max_length"))
    if settings.get("objective") == "grpo" or settings.get("objective.on_policy"):
        limit = keys.first("max_prompt_length max_length")
        keys.differs(limit, datasets.PROMPTS, {"data.max_length": keys.number(limit, 2048)})
        return
    if limit in keys.tree and limit not in keys:
        keys.differs("", "max_length is null, for no limit. Here data.max_length is 2048 unless you raise it.")
    else:
        keys.copy("data.max_length", 1024, limit)
    keys.translate("", {"data.overflow": "truncate"})


def _labels(keys: Keys) -> None:
    both = keys.all_names("data.train_on")
    if keys.on(both):
        keys.needless(both, "Only answers are trained by default.")
    elif keys.tree.get("completion_only_loss") is False:
        keys.translate(both, {"data.train_on": "all"})
    else:
        keys.differs(both, "Only answers are trained. TRL also trains the prompts in `messages`: data.train_on=all.")


def _source(item: Keys) -> DatasetSource:
    source = datasets.plain_source(item, {"name": "subset", "split": "split"})
    item.close({
        Verdict.DIFFERS: {"columns": "The columns are detected, and those that are not used are listed."},
        Verdict.CANNOT: {
            "data_dir data_files": datasets.WHOLE_DATASETS,
            "fraction": "Take a part of the rows with a range, such as split: train[:10%].",
        },
    })  # fmt: skip
    return source


def grpo_objective(keys: Keys, longest: int | None) -> None:
    """Translate GRPOTrainer's settings. `longest` is the trainer's default for max_completion_length."""
    keys.copy("objective.samples", 8)
    keys.copy("objective.beta", key="beta")
    if keys.settings.get("objective.beta") and not keys.on("use_bias_correction_kl"):
        reason = "The KL term's gradient is as under use_bias_correction_kl, which older versions of TRL leave off."
        keys.differs("use_bias_correction_kl", reason)
    keys.needless("use_bias_correction_kl", "A KL term is always corrected.")
    averaging = (keys.names("loss_type") or ["dapo"])[0]
    if averaging in _AVERAGINGS:
        keys.translate("loss_type", {"objective.averaging": averaging})
    else:
        keys.cannot("loss_type", f"objective.averaging is one of {', '.join(_AVERAGINGS)}.")
    keys.copy("objective.mask_cut_off")
    _only(keys, _LOSS, "Advantages are scaled within a group, after the rewards are summed, and all tokens count.")
    _only(keys, {"num_iterations": (1,)}, _ONE_UPDATE)
    _sampling(keys, longest)
    _rewards(keys)


def _sampling(keys: Keys, longest: int | None) -> None:
    keys.copy("objective.temperature", key="temperature")
    if "max_completion_length" in keys or (longest and "max_completion_length" not in keys.tree):
        keys.copy("objective.max_new_tokens", longest)
    else:
        keys.differs("", "The config sets no max_completion_length. Here objective.max_new_tokens is 256 by default.")
    keys.copy("data.template_args")
    keys.copy("train.shuffle", key="shuffle_dataset")
    _only(keys, _SAMPLING, _WHOLE_DISTRIBUTION)


def _only(keys: Keys, allowed: dict[str, tuple[object, ...]], reason: str) -> None:
    """Report each config key in `allowed` as unsupported, unless its value is one of those listed for it."""
    for key, values in allowed.items():
        if key in keys and keys.tree[key] not in values:
            keys.cannot(key, reason)
        keys.needless(key, reason)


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
    reason = "The loss covers the teacher's objective.top_k likeliest tokens (32), and the rest as one."
    keys.differs(_TEACHER, reason, {"objective": "distill", "objective.teacher": keys.path(teacher)})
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
        keys.differs("", "The keys look like DistillationTrainer's. If the file is for GKDTrainer, add lmbda to it.")
        _sampling(keys, 512)


def _gkd(keys: Keys, *, is_on_policy: bool) -> None:
    if keys.on("seq_kd") and not is_on_policy:
        keys.cannot("seq_kd", "Let the teacher write the answers with ftpipe predict, and train on those.")
    if is_on_policy:
        keys.copy("objective.max_new_tokens", 128, key="max_new_tokens")
        # GKD's temperature leaves the loss alone, and ours would not.
        if (temperature := keys.number("temperature", 0.9)) != 1:
            why = "since objective.temperature would scale the loss too"
            keys.differs("temperature", f"Samples are drawn at 1, not at {temperature}, {why}.")
        keys.needless("temperature", "It is 1 by default.")
    else:
        keys.translate("", {"data.train_on": "last"})
        keys.needless("temperature max_new_tokens", "The student writes nothing.")
    keys.needless("seq_kd", "The teacher writes nothing.")
