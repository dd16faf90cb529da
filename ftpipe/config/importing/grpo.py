"""The settings of TRL's GRPOTrainer, which Axolotl passes on from its `trl` mapping."""

from ftpipe.config.importing.files import from_here
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict
from ftpipe.config.importing.training import KERNELS, NO_REWARD_MODELS, NO_SUCH_LOSS
from ftpipe.config.recipe_limits import as_typed

AVERAGINGS = ("dapo", "grpo", "dr_grpo")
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
# For any trainer that samples.
RULES: Rules = {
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


def objective(keys: Keys, longest: int | None) -> None:
    """`longest` is the trainer's default for a completion's length."""
    keys.copy_number("num_generations", "objective.samples", 8)
    keys.copy_number("beta", "objective.beta")
    if keys.ledger.settings.get("objective.beta") and not keys.on("use_bias_correction_kl"):
        reason = "The KL term's gradient is as under use_bias_correction_kl, which older versions of TRL leave off."
        keys.differs("use_bias_correction_kl", reason)
    keys.needless("use_bias_correction_kl", "A KL term is always corrected.")
    averaging = (keys.names("loss_type") or ["dapo"])[0]
    if averaging in AVERAGINGS:
        keys.translate("loss_type", {"objective.averaging": averaging})
    else:
        keys.cannot("loss_type", f"objective.averaging is one of {', '.join(AVERAGINGS)}.")
    keys.copy("mask_truncated_completions", "objective.mask_cut_off")
    _only(keys, _LOSS, "Advantages are scaled within a group, after the rewards are summed, and all tokens count.")
    _only(keys, {"num_iterations": (1,)}, _ONE_UPDATE)
    sampling(keys, longest)
    _rewards(keys)


def sampling(keys: Keys, longest: int | None) -> None:
    keys.copy_number("temperature", "objective.temperature")
    if "max_completion_length" in keys or (longest and "max_completion_length" not in keys.tree):
        keys.copy_number("max_completion_length", "objective.max_new_tokens", longest)
    else:
        keys.differs("", "The config sets no max_completion_length. Here objective.max_new_tokens is 256 by default.")
    keys.copy("chat_template_kwargs", "data.template_args")
    keys.copy("shuffle_dataset", "train.shuffle")
    _only(keys, _SAMPLING, _WHOLE_DISTRIBUTION)


def _only(keys: Keys, allowed: dict[str, tuple[object, ...]], reason: str) -> None:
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
        keys.copy("reward_weights", "objective.reward_weights")
    # Axolotl takes what is no module for a model's folder or Hub id.
    if any("/" in name for name in names):
        keys.cannot("reward_funcs", NO_REWARD_MODELS, missing)
        return
    typed = as_typed("objective.rewards", [_function(keys, name) for name in names] or ["FILE.py:NAME"])
    reason = f"A recipe cannot name code. Add {typed} to the command, or built-in rewards from docs/grpo.md."
    if own := [name for name in names if "." not in name]:
        reason += f" Define {', '.join(own)} in that rewards.py: TRL's own are in trl.rewards."
    keys.differs("reward_funcs", reason, missing)


def _function(keys: Keys, dotted: str) -> str:
    module, _, name = dotted.rpartition(".")
    return f"{from_here((module or 'rewards').replace('.', '/') + '.py', keys.ledger.config)}:{name}"


def batch(keys: Keys, accumulation: float, devices: int | None) -> None:
    """Turn the step's completions, which are what TRL's batch counts, into prompts."""
    settings = keys.ledger.settings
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
