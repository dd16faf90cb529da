"""Translating the settings that Axolotl, LLaMA-Factory and TRL share through transformers' Trainer, peft and TRL."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftpipe.config.recipe_safety import as_typed
from ftpipe.importers.key_report import MISSING, OFF, Keys, Verdict, VerdictRules, brief
from ftpipe.models.experts import may_have_experts
from ftpipe.models.hub import is_hub_id
from ftpipe.pipeline.atomic_files import read_json

MORE_MEMORY = "ftpipe does without. The result is the same, in more memory."
NO_SUCH_METHOD = "ftpipe has no such method."
NO_SUCH_LOSS = "ftpipe has no such loss."
NO_REWARD_MODELS = "ftpipe trains no reward models, and runs none. A reward is a function."
NO_FREEZING = "ftpipe trains an adapter or all weights, and cannot freeze some of them."
KERNELS = "ftpipe picks its kernels for the device."
OWN_ADAPTER = "ftpipe starts from a model or one of its own runs. Merge the adapter, and name the result in model.name."
RECOMPUTED = "Activations are recomputed when memory demands it."
NO_LOADER = "There is no data loader to tune."
ONLY_ADAMW = "ftpipe's optimizers are all forms of AdamW."
SCHEDULES = "train.schedule is cosine, linear, constant or wsd."
OWN_FILES = "The model's own files say how to load it."
MICRO_BATCHES = "Micro-batches are sized to fit the free memory."
NO_PADDING = "Rows are never padded."
OBJECTIVES = "ftpipe's objectives are SFT, DPO, ORPO, SimPO, KTO, GRPO and distillation."
CACHED = "Tokens are always cached, and made on all cores."
NF4 = "A 4-bit base is bitsandbytes' NF4."
AS_SAVED = "ftpipe takes the tokenizer and the config from the model's folder, as they are."
TRAINER_RULES: VerdictRules = {
    Verdict.NEEDLESS: {
        "attn_implementation *liger_kernel* use_cache torch_compile_* optim_target_modules": KERNELS,
        "gradient_checkpointing* activation_checkpointing*": RECOMPUTED,
        "eval_batch_size per_device_eval_batch_size auto_find_batch_size eval_accumulation_steps": MICRO_BATCHES,
        "group_by_length length_column_name padding_free pad_to_multiple_of pad_token": NO_PADDING,
        "resume_from_checkpoint overwrite_output_dir": "The same command resumes, and no run is overwritten.",
        "ddp ddp_* local_rank master_addr master_port accelerator_config device device_map use_cpu low_cpu_mem_usage "
        "max_memory offload_folder torch_empty_cache_steps average_tokens_across_devices ignore_bias_buffers": (
            "ftpipe starts its ranks and places the model itself."
        ),
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers "
        "dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names": NO_LOADER,
        "eval_delay eval_do_concat_batches eval_use_gather_object *_full_eval prediction_loss_only batch_eval_metrics "
        "include_for_metrics": "It tunes the trainer's evaluation.",
        "ignore_data_skip restore_callback_* enable_jit_checkpoint checkpoint_dir full_determinism": (
            "The same command resumes, on the same rows."
        ),
        "hub_token *_hub_token": "Your Hugging Face login is always used.",
        "save_only_model save_safetensors save_on_each_node": "Exports are safetensors, apart from the checkpoints.",
        "do_train do_eval eval_on_start": "A run trains, and evaluates before and after if rows are held out.",
        "debug log_level* log_on_each_node disable_tqdm logging_* run_name project include_*_per_second profile* "
        "include_num_input_tokens_seen skip_memory_metrics": "Each run has its own log, metrics and report.",
    },
    Verdict.DIFFERS: {
        "dataloader_drop_last": "The few rows that an epoch's last step has no room for open the next step.",
        "hub_strategy hub_private_repo hub_*revision hub_always_push *_hub_revision": (
            "Uploads happen once, at the end, and are private by default."
        ),
        "wandb_* mlflow_* hf_mlflow_*": "A tracker takes its settings from its environment: see docs/report.md.",
        "use_swanlab swanlab_* use_trackio trackio_* use_comet comet_* use_otel_metrics otel_*": (
            "ftpipe has no such tracker."
        ),
    },
    Verdict.CANNOT: {
        "neftune_noise_alpha label_smoothing_factor": NO_SUCH_LOSS,
        "fp8 fp8_*": "ftpipe does not train in fp8.",
        "optim_args lr_scheduler_kwargs": "Set what you need by hand: see the train section of docs/config.md.",
    },
}
_OPTIMIZERS = {
    "adamw": "adamw adamw_hf adamw_torch adamw_torch_fused adamw_apex_fused adamw_torch_npu_fused",
    "adamw_8bit": "adamw_8bit adamw_bnb_8bit adamw_torch_8bit ao_adamw_8bit",
    "paged_adamw": "paged_adamw_32bit",
    "paged_adamw_8bit": "paged_adamw_8bit",
}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_CHOICE = re.compile(r"\(([^()]*)\)(\??)")
_ANY_NUMBER = re.compile(r"\[\\d\]\+|\\d\+|\[0-9\]\+")
# A layer of every block of the language model.
_IN_ALL_BLOCKS = re.compile(r"(?:\.\*\.?|(?:(?:language_|text_)?model\.)*layers\.#\.)(?:[a-z_]\w*\.)*([a-z]\w*)")
_MOST_CHOICES = _LONGEST_PATTERN = 500
_OF_EXPERTS = re.compile(
    r"moe|mixtral|jamba|dbrx|gpt.oss|deepseek.(v\d|r1$)|llama.4|glm.[45]\.\d|\bA\d+(\.\d)?B\b", re.IGNORECASE
)
# peft takes these for the layers of stacked experts too.
_MLP_LAYERS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate"}
OUTSIDE_BLOCKS = ("embed_tokens", "lm_head")
KTO_WEIGHTS = ("objective.desirable_weight", "objective.undesirable_weight")


def model(keys: Keys) -> None:
    name, revision = keys.name("model.name"), keys.name("model.revision")
    if keys.get(name, str):
        keys.copy("model.name")
    else:
        keys.cannot(name, f"The config has no {name}.", {"model.name": MISSING})
    if revision in keys:
        keys.translate(revision, {"model.revision": str(keys.tree[revision])})
    if keys.on("trust_remote_code"):
        on_command_line(keys, "trust_remote_code", "model.trust_remote_code", True, "If the model needs its own code")
    keys.needless("trust_remote_code", OFF)


def on_command_line(keys: Keys, names: str, ours: str, value: object, lead: str) -> None:
    """Tell the user to pass `ours=value` on the command line, because a recipe may not contain that setting."""
    keys.differs(names, f"A recipe may not set this. {lead}, add {as_typed(ours, value)} to the command.")


def outputs(keys: Keys, trackers: dict[str, str] | None = None) -> None:
    """Translate the output folder, Hub upload and experiment tracker settings."""
    if folder := keys.get("output_dir", str):
        on_command_line(keys, "output_dir", "output", folder, "To write there and not into runs/")
    if (repo := keys.get("hub_model_id", str)) or keys.on("push_to_hub"):
        on_command_line(keys, "hub_model_id push_to_hub", "export.hub_repo", repo or "OWNER/NAME", "To upload")
    keys.needless("push_to_hub", OFF)
    used = {key: name for key, name in (trackers or {}).items() if keys.tree.get(key)}
    wanted = [name for name in dict.fromkeys([*keys.names("report_to"), *used.values()]) if name != "none"]
    if known := [name for name in wanted if name in ("tensorboard", "mlflow", "wandb")]:
        on_command_line(keys, " ".join(["report_to", *used]), "trackers", known, "To track the run")
    if others := [name for name in wanted if name not in known]:
        keys.differs("report_to", f"ftpipe does not report to {brief(', '.join(others))}. Each run has a report.html.")
    keys.needless(" ".join(["report_to", *(trackers or {})]), OFF)


def optimizer(keys: Keys, lr: float | None) -> None:
    """Translate the optimizer, its hyperparameters and the seed. `lr` is the trainer's default learning rate."""
    key = keys.name("train.optimizer")
    name = keys.get(key, str)
    if ours := next((ours for ours, names in _OPTIMIZERS.items() if name in names.split()), None):
        keys.translate(key, {"train.optimizer": ours})
    elif name in ("adamw_torch_4bit", "ao_adamw_4bit", "ao_adamw_fp8"):
        keys.differs(key, "AdamW's moments are kept as 8-bit integers.", {"train.optimizer": "adamw_8bit"})
    elif name:
        keys.cannot(key, ONLY_ADAMW)
    keys.copy("train.lr", lr)
    for same in ("weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"):
        keys.copy(f"train.{same}")
    if "seed" in keys:
        keys.translate("seed", {"seed": keys.number("seed")}, "It gives another order of rows than it did there.")
    keys.needless("data_seed", "One seed serves for all.")
    if (order := keys.get("train_sampling_strategy", str)) in ("sequential", "random"):
        keys.translate("train_sampling_strategy", {"train.shuffle": order == "random"})
    elif order == "group_by_length":
        keys.needless("train_sampling_strategy", NO_PADDING)


def length(keys: Keys, epochs: float) -> None:
    """Translate the number of steps or epochs. `epochs` is the trainer's default."""
    if (steps := keys.number("max_steps")) > 0:
        keys.translate("max_steps", {"train.max_steps": steps})
        keys.needless(keys.name("train.epochs"), "max_steps overrides it.")
    else:
        keys.copy("train.epochs", epochs)
        keys.needless("max_steps", OFF)


def schedule(keys: Keys, default: str, rule: str = "transformers", warmup: Mapping[str, float] | None = None) -> None:
    """Translate the learning rate's schedule and warm-up. `warmup` holds the trainer's default, if it has one."""
    key = keys.name("train.schedule")
    name = keys.get(key, str) or default
    if name in _SCHEDULES:
        keys.translate(key, {"train.schedule": _SCHEDULES[name]})
    elif name == "cosine_with_min_lr":
        arguments = keys.inner("lr_scheduler_kwargs")
        lowest = arguments.number("min_lr") or arguments.number("min_lr_rate") * keys.settings.get("train.lr", 0)
        keys.translate(key, {"train.schedule": "cosine"})
        arguments.translate("min_lr min_lr_rate", {"train.min_lr": rounded(lowest)})
        arguments.close()
    else:
        keys.cannot(key, SCHEDULES)
    both, steps = "warmup_steps warmup_ratio", keys.number("warmup_steps")
    if name == "constant":
        keys.needless(both, "The constant schedule has no warm-up there either.")
    elif steps >= 1:
        keys.translate(both, {"train.warmup_steps": steps, "train.warmup_rule": rule})
    elif warmup and not keys.has_any(both):
        keys.translate(both, {**warmup, "train.warmup_rule": rule})
    else:
        # Axolotl hands a share under warmup_steps on to transformers, and lets a 0 there override the ratio.
        is_off = rule == "axolotl" and "warmup_steps" in keys
        ratio = steps or (0 if is_off else keys.number("warmup_ratio"))
        own_rule = {"train.warmup_rule": "transformers" if steps else rule} if ratio else {}
        keys.translate(both, {"train.warmup_ratio": ratio, **own_rule})


def precision(keys: Keys, bf16: str = "bf16", fp16: str = "fp16") -> None:
    """Translate the precision, TF32 and torch.compile. `bf16` and `fp16` list the keys that turn each on."""
    names = f"{bf16} {fp16}"
    values = {name: keys.tree.get(name) for name in names.split()}
    if any(values[name] is True for name in bf16.split()):
        keys.translate(names, {"device.precision": "bf16"})
    elif values["bf16"] != "auto" and any(values[name] is True for name in fp16.split()):
        keys.translate(names, {"device.precision": "fp16"})
    elif values["bf16"] is False:
        keys.translate(names, {"device.precision": "fp32"})
    elif values["bf16"] is None:
        keys.differs(names, "The precision is bf16 where the device has it. device.precision=fp32 rules that out.")
    keys.needless(names, "The precision is bf16 where the device has it.")
    if keys.tree.get("tf32") is True and keys.settings.get("device.precision") == "fp32":
        keys.copy("device.tf32", key="tf32")
    keys.needless("tf32", "It matters in fp32 only, and is off unless asked for.")
    if keys.tree.get("torch_compile") is True:
        keys.copy("device.compile")
    keys.needless("torch_compile", "Nothing is compiled unless asked for.")


def offloading(keys: Keys, key: str = "") -> None:
    key = key or keys.name("device.offload_activations")
    if keys.tree.get(key) in (True, "legacy", "hidden_states", "disk", "offload", "offload_disk"):
        reason = "The blocks' inputs wait in main memory, never on disk. It needs a CUDA GPU."
        keys.translate(key, {"device.offload_activations": True}, reason)
    keys.needless(key, "Activations are offloaded when memory demands it.")


def intervals(keys: Keys, per_epoch: tuple[str, str] = ("", "")) -> None:
    """Translate when to log, evaluate and save. Call it after the data and the run's length are translated."""
    settings, patience = keys.settings, keys.name("train.early_stopping")
    if keys.number("logging_steps") >= 1:
        keys.copy("train.log_every")
    keys.needless("logging_steps", "Every step's metrics are recorded.")
    keys.copy("train.keep_checkpoints")
    _interval(keys, "train.save_every", "save_strategy", per_epoch[1])
    strategy, chosen_by = keys.first("eval_strategy evaluation_strategy"), "metric_for_best_model greater_is_better"
    steering = f"{patience} load_best_model_at_end {chosen_by}"
    if settings.get("data.eval_rows") == 0:
        keys.needless(f"{strategy} eval_steps {per_epoch[0]} {steering}", "No rows are held out.")
        return
    _interval(keys, "train.eval_every", strategy, per_epoch[0])
    steered: dict[str, object] = {"train.early_stopping": keys.number(patience)} if keys.number(patience) else {}
    steered |= {"train.result": "best"} if keys.on("load_best_model_at_end") else {}
    if not steered:
        keys.needless(steering, "The last checkpoint is the result.")
    elif keys.get("metric_for_best_model", str) not in (None, "loss", "eval_loss"):
        keys.cannot(steering, "Only the held-out loss is translated. For a score, see eval.select_by.")
    else:
        keys.translate(steering, {"train.eval_every": settings.get("train.eval_every", "epoch"), **steered})


def _interval(keys: Keys, ours: str, strategy: str, per_epoch: str) -> None:
    steps = keys.name(ours)
    settings, names = keys.settings, f"{strategy} {steps} {per_epoch}"
    every: float | str = keys.number(steps)
    # YAML reads a bare `no` as false.
    if keys.tree.get(strategy) in ("no", False):
        keys.needless(names, "A run evaluates before and after, and saves every few minutes so that it can resume.")
        return
    if keys.tree.get(strategy) == "best":
        keys.differs(strategy, "The last checkpoint is the result. train.result=best picks the best one.")
    # For the trainer, a number below 1 is a share of the whole run.
    share = keys.number(steps) if 0 < keys.number(steps) < 1 else 0
    if keys.tree.get(strategy) == "epoch" or keys.number(per_epoch) == 1:
        every = "epoch"
    elif keys.number(per_epoch) > 1:
        every = rounded(1 / keys.number(per_epoch))
    elif share and "train.max_steps" in settings:
        every = max(1, round(share * settings["train.max_steps"]))
    elif share:
        of_epoch = rounded(share * settings.get("train.epochs", 1))
        every = of_epoch if of_epoch < 1 else "epoch"
    if settings.get("data.streaming") and not isinstance(every, int):
        keys.needless(names, "A stream has no epochs.")
    elif every:
        keys.translate(names, {ours: every})
    keys.needless(names, "No interval is given.")


def rounded(number: float) -> float:
    """Round to 6 significant digits, to remove floating-point noise."""
    return float(f"{number:.6g}")


def method(keys: Keys, chosen_by: str, *, has_adapter: bool, bits: float) -> None:
    """Translate the adapter and quantization settings into full, lora, dora or qlora. `bits` is 0 if unquantized."""
    is_dora = has_adapter and keys.on(keys.name("dora"))
    plain = {"method": "dora" if is_dora else "lora" if has_adapter else "full"}
    chosen_by += f" {keys.name('dora')}" if has_adapter else ""
    if not bits:
        keys.translate(chosen_by, plain)
    elif not has_adapter:
        keys.cannot(chosen_by, "A quantized model trains only through an adapter.", plain)
    elif bits == 8:
        reason = "The base is not quantized, so it takes twice the memory. method=qlora has 4 bits."
        keys.differs(chosen_by, reason, plain)
    elif bits == 4 and not is_dora:
        keys.translate(chosen_by, {"method": "qlora"})
    else:
        keys.cannot(chosen_by, "The only quantized method is LoRA on a base of 4 bits.", plain)


def adapter(keys: Keys, rank: int | None = None, alpha: float | None = None, dropout: float | None = None) -> None:
    """Translate the LoRA settings. The arguments give the other trainer's defaults."""
    keys.copy("method.rank", rank)
    keys.copy("method.alpha", alpha)
    keys.copy("method.dropout", dropout)
    keys.copy("method.rslora")
    keys.translate("", {"method.expert_rank": "full", "method.token_rows": "added"})
    if modules := keys.names(key := keys.name("method.modules_to_save")):
        keys.translate(key, {"method.modules_to_save": modules})


def targets(keys: Keys, key: str, wanted: list[str] | None, stacks: str = "", *, reaches_experts: bool = True) -> None:
    """Translate the LoRA target modules. `wanted=None` means all linear layers.

    `stacks` is the config key for peft's target parameters, which name experts' weights. `reaches_experts` says whether
    the trainer's peft also finds them by the names of an MLP's layers.
    """
    parameters = keys.names(stacks)
    if any("experts" not in name for name in parameters):
        keys.cannot(stacks, "Of plain parameters, only the experts' can be adapted.")
    elif parameters:
        keys.translate(stacks, {}, "Part of the targets.")
    meets_experts = (wanted is None or _MLP_LAYERS.intersection(wanted)) and _has_experts(keys)
    if meets_experts and reaches_experts:
        keys.cannot(
            key,
            "In a mixture of experts, peft takes these for the experts too, doubles the rank of their fused layers, "
            "and may adapt the routers. Name the attention layers here, and the experts in lora_target_parameters.",
        )
    without_experts = ["-experts"] if meets_experts and not (reaches_experts or parameters) else []
    if wanted is None:
        settings = {"method.targets": without_experts} if without_experts else {}
        keys.translate(key, settings, "By default all linear layers of the blocks are adapted.")
        return
    if outside := [name for name in wanted if name in OUTSIDE_BLOCKS]:
        keys.cannot(key, f"No adapter goes on {' or '.join(outside)}. method.modules_to_save trains such layers whole.")
    if inside := [name for name in wanted if name not in outside] + parameters:
        keys.translate(key, {"method.targets": inside + without_experts})


def is_of_family(keys: Keys, pattern: re.Pattern[str]) -> bool:
    """Match the model's name, and its model_type where that is known."""
    # An owner's or a parent folder's name says nothing about the model.
    name = str(keys.settings.get("model.name")).rstrip("/").rpartition("/")[2]
    return bool(pattern.search(name) or pattern.search(str(_model_config(keys).get("model_type"))))


def _has_experts(keys: Keys) -> bool:
    config = _model_config(keys)
    return may_have_experts(config) if config else is_of_family(keys, _OF_EXPERTS)


def _model_config(keys: Keys) -> dict[str, Any]:
    """Return the model's config.json if it is on this machine, and otherwise {}."""
    from huggingface_hub import try_to_load_from_cache

    name = str(keys.settings.get("model.name"))
    file: object = keys.located(f"{name}/config.json")
    if not keys.has_file(str(file)):
        file = is_hub_id(name) and try_to_load_from_cache(name, "config.json")
    return (read_json(Path(file)) or {}) if isinstance(file, str | Path) else {}


def targets_by_pattern(keys: Keys, key: str, stacks: str = "") -> None:
    """Translate a LoRA target-modules regex, if it selects the same layers in every transformer block."""
    # The regex is expanded as text and never executed.
    patterns = [_ANY_NUMBER.sub("#", str(keys.tree[key])).replace("\\.", ".").replace("(?:", "(").strip("^$")]
    is_short = len(patterns[0]) <= _LONGEST_PATTERN
    while is_short and len(patterns) < _MOST_CHOICES and any(map(_CHOICE.search, patterns)):
        patterns = [each for pattern in patterns for each in _with_one_choice_made(pattern)]
    found = [_IN_ALL_BLOCKS.fullmatch(part) for pattern in patterns for part in pattern.split("|")]
    if is_short and all(found):
        targets(keys, key, list(dict.fromkeys(match[1] for match in found if match)), stacks)
    else:
        keys.cannot(f"{key} {stacks}", "method.targets takes names, wildcards and ranges such as layers.8-15.")


def _with_one_choice_made(pattern: str) -> list[str]:
    """Expand one innermost regex group, such as (a|b)?, returning one regex per alternative."""
    if not (match := _CHOICE.search(pattern)):
        return [pattern]
    choices = [*match[1].split("|"), ""] if match[2] else match[1].split("|")
    return [pattern[: match.start()] + choice + pattern[match.end() :] for choice in choices]


def kto(keys: Keys, chosen_by: str) -> None:
    reason = "KTO's baseline is the same estimate, from the whole step's rows here and from a micro-batch's there."
    keys.differs(chosen_by, reason, {"objective": "kto"})
    # Left unset, ftpipe's weights would balance the good and the bad rows.
    for weight in KTO_WEIGHTS:
        keys.copy(weight, 1)


def without_dropout(keys: Keys, switch: str = "") -> None:
    """Set the adapter's dropout to 0, for a trainer that disables all dropout. Call it after `adapter`."""
    if keys.settings.get("method.dropout"):
        keys.translate(f"lora_dropout {switch}", {"method.dropout": 0}, "This trainer switches dropout off.")
