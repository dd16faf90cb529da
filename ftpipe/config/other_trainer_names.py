"""What Axolotl, LLaMA-Factory and TRL call ftpipe's settings.

The hints for unknown keys, the importers and docs/migrating.md all read this table.
"""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal


@dataclass(frozen=True)
class Equivalent:
    """One setting's names in ftpipe, Axolotl, LLaMA-Factory and TRL."""

    # Each trainer's names, separated by spaces. The usual one comes first.
    axolotl: str
    llama_factory: str
    trl: str
    # ftpipe's setting or group. None where nothing needs to be set, or nothing can be.
    ours: str | None
    # What a user must know besides the name.
    note: str = ""
    # The importers look a row up by this, or else by `ours`. Of rows that share one, they get the first.
    topic: str = ""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(f"{self.axolotl} {self.llama_factory} {self.trl}".split()))


def _all(names: str, ours: str | None, note: str = "") -> Equivalent:
    """Return a table row for a setting that has the same name in Axolotl, LLaMA-Factory and TRL."""
    return Equivalent(names, names, names, ours, note)


_BATCH = (
    "`train.batch_size` is the rows of a whole optimizer step: rows per device × accumulation steps × devices. "
    "ftpipe cuts a step into micro-batches by itself, of at most `device.max_tokens` tokens."
)
_EVERY = "It takes steps, `epoch`, or a share of an epoch."
_E = Equivalent

EQUIVALENTS = {
    "Model and method": [
        _E("base_model", "model_name_or_path", "model_name_or_path", "model.name"),
        _E("revision_of_model", "model_revision", "model_revision", "model.revision"),
        _all("trust_remote_code", "model.trust_remote_code"),
        _E("chat_template chat_template_jinja", "template", "chat_template_path", "model.chat_template",
           "Unset, the tokenizer's own template is used. It takes a bundled one's name, a Jinja file or Jinja text."),
        _E("adapter", "finetuning_type", "use_peft", "method", "Write `method=lora`, `qlora`, `dora` or `full`."),
        _E("load_in_4bit", "quantization_bit", "load_in_4bit", "method", "Write `method=qlora`."),
        _E("load_in_8bit", "", "load_in_8bit", None, "There is no 8-bit base. `method=qlora` uses 4 bits."),
        _E("peft_use_dora", "use_dora", "use_dora", "method", "Write `method=dora`.", "dora"),
        _E("lora_r", "lora_rank", "lora_r r", "method.rank"),
        _all("lora_alpha", "method.alpha"),
        _all("lora_dropout", "method.dropout"),
        _E("peft_use_rslora", "use_rslora", "use_rslora", "method.rslora"),
        _E("lora_target_modules lora_target_linear", "lora_target", "lora_target_modules target_modules",
           "method.targets", "It is a list, such as `[q_proj,v_proj]`. Unset, the blocks' linear layers and experts."),
        _E("lora_modules_to_save", "additional_target", "lora_modules_to_save", "method.modules_to_save"),
        _E("", "double_quantization", "use_bnb_nested_quant", "method.double_quant"),
        _E("freeze_mm_modules", "freeze_vision_tower freeze_multi_modal_projector", "", "method.vision",
           "It says what trains for images: `frozen`, `projector` or `tower`."),
        _E("lora_model_dir", "adapter_name_or_path", "", "model.name", "Give it a finished run's folder."),
    ],
    "Data": [
        _E("datasets", "dataset dataset_dir", "dataset_name", "data.path",
           "Give a file, folder, glob or Hub id, or a list. The rows' shape is detected; nothing is registered."),
        _E("", "", "dataset_config", "data.subset"),
        _E("", "", "dataset_train_split", "data.split"),
        _E("", "", "dataset_test_split", "data.eval_split"),
        _E("test_datasets", "eval_dataset", "", "data.eval_path"),
        _E("val_set_size", "val_size", "", "data.eval_rows"),
        _E("", "max_samples", "", "data.split", "Write `data.split=train[:1000]`."),
        _E("", "interleave_probs mix_strategy", "", "data.path", "Give each item of its list a `weight`."),
        _E("pretraining_dataset", "streaming", "dataset_streaming", "data.streaming"),
        _E("field_messages", "", "dataset_text_field", "data.columns", "It maps roles to columns: `{text: body}`."),
        _E("sequence_len", "cutoff_len", "max_length max_seq_length", "data.max_length"),
        _E("default_system_message", "default_system", "system_prompt", "data.system"),
        _E("train_on_inputs", "train_on_prompt mask_history", "assistant_only_loss completion_only_loss",
           "data.train_on", "It is `answers`, `last` or `all`."),
        _E("chat_template_kwargs", "enable_thinking", "chat_template_kwargs", "data.template_args"),
        _E("processor_type", "", "", None, "Images are detected."),
        _E("", "media_dir", "", "data.images_dir"),
        _E("image_size", "image_max_pixels", "", "data.max_pixels", "It is an area: 512 × 512 is 262144."),
        _E("tokens", "add_tokens", "", "model.added_tokens"),
        _E("special_tokens", "add_special_tokens", "", "model.special_tokens",
           "For a role such as `eos_token`, see `model.token_roles`."),
        _E("eot_tokens", "", "", "data.turn_end_tokens", "By default the token that ends a turn is found and trained."),
        _E("excess_length_strategy", "", "truncation_mode", "data.overflow"),
        _E("sample_packing pad_to_sequence_len", "packing neat_packing", "packing padding_free",
           "train.batch_tokens", "Rows are always packed. This sizes a step in tokens, as a packed batch does."),
        _E("dataset_processes", "preprocessing_num_workers", "dataset_num_proc", "data.workers"),
        _E("dataset_prepared_path", "tokenized_path overwrite_cache", "", "cache",
           "Tokens are always cached, and made anew when the data or the tokenizer changes."),
    ],
    "Training": [
        _E("micro_batch_size", "per_device_train_batch_size", "per_device_train_batch_size", "train.batch_size",
           _BATCH),
        _all("gradient_accumulation_steps", "train.batch_size", _BATCH),
        _E("eval_batch_size", "per_device_eval_batch_size", "per_device_eval_batch_size", "device.max_tokens",
           "Micro-batches are sized in tokens, by default to fit the free memory."),
        _all("learning_rate", "train.lr"),
        _E("num_epochs", "num_train_epochs", "num_train_epochs", "train.epochs"),
        _all("max_steps", "train.max_steps"),
        _E("lr_scheduler", "lr_scheduler_type", "lr_scheduler_type", "train.schedule"),
        _all("warmup_steps", "train.warmup_steps"),
        _all("warmup_ratio", "train.warmup_ratio"),
        _all("weight_decay", "train.weight_decay"),
        _all("max_grad_norm", "train.max_grad_norm"),
        _E("optimizer", "optim", "optim", "train.optimizer"),
        _all("adam_beta1", "train.adam_beta1"),
        _all("adam_beta2", "train.adam_beta2"),
        _all("adam_epsilon", "train.adam_epsilon"),
        _E("", "moe_aux_loss_coef", "router_aux_loss_coef", "train.router_loss"),
        _all("neftune_noise_alpha", None, "NEFTune is not offered."),
        _all("group_by_length", "train.length_groups", "Packed rows need no grouping; it serves static shapes."),
        _E("rl", "stage", "", "objective",
           "It is `sft`, `dpo`, `kto`, `grpo` or `distill`. Raw text is detected, so pretraining is `sft` too."),
        _E("rl_beta", "pref_beta", "beta", "objective.beta"),
        _E("", "pref_loss", "loss_type", "objective.loss", "For GRPO, it is `objective.averaging`."),
        _E("simpo_gamma", "simpo_gamma", "simpo_gamma", "objective.gamma"),
        _E("rpo_alpha", "pref_ftx", "rpo_alpha", "objective.sft_weight"),
        _E("kto_desirable_weight", "kto_chosen_weight", "desirable_weight", "objective.desirable_weight",
           "With both weights unset, good and bad rows count equally in all."),
        _E("kto_undesirable_weight", "kto_rejected_weight", "undesirable_weight", "objective.undesirable_weight"),
        _E("reward_funcs", "", "reward_funcs", "objective.rewards", "It lists built-in rewards, or `FILE.py:NAME`."),
        _E("num_generations", "", "num_generations", "objective.samples",
           "`train.batch_size` counts prompts, and not their completions."),
        _E("max_completion_length", "", "max_completion_length", "objective.max_new_tokens"),
        _E("mask_truncated_completions", "", "mask_truncated_completions", "objective.mask_cut_off"),
        _E("use_vllm", "", "use_vllm", None, "ftpipe samples from the weights that it trains."),
        _E("", "", "teacher_model_name_or_path", "objective.teacher"),
        _E("", "", "lmbda", "objective.on_policy", "It is true or false; the two kinds of answers are not mixed."),
        _E("precompute_ref_log_probs", "ref_model", "precompute_ref_log_probs", None,
           "The reference is always the starting model, and its scores are computed once."),
        _all("logging_steps", "train.log_every"),
        _all("eval_steps", "train.eval_every"),
        _E("evals_per_epoch", "eval_strategy", "eval_strategy", "train.eval_every", _EVERY),
        _all("save_steps", "train.save_every"),
        _E("saves_per_epoch", "save_strategy", "save_strategy", "train.save_every", _EVERY),
        _all("save_total_limit", "train.keep_checkpoints"),
        _E("early_stopping_patience", "early_stopping_steps", "", "train.early_stopping"),
        _all("load_best_model_at_end", "train.result", "Write `train.result=best`."),
        _E("resume_from_checkpoint auto_resume_from_checkpoints", "resume_from_checkpoint", "resume_from_checkpoint",
           None, "Run the same command again, and it resumes."),
    ],
    "Devices and output": [
        _all("bf16 fp16", "device.precision", "Write `device.precision=bf16` or `fp16`; the default picks for you."),
        _all("gradient_checkpointing", "device.gradient_checkpointing"),
        _E("activation_offloading", "use_unsloth_gc", "activation_offloading", "device.offload_activations"),
        _E("tiled_mlp", "", "", None, "A long row passes each MLP in tiles by itself."),
        _all("torch_compile", "device.compile"),
        _E("flash_attention", "flash_attn enable_liger_kernel", "attn_implementation use_liger_kernel", None,
           "Kernels are chosen for the device. `device.fast_paths=false` runs the plain model."),
        _all("deepspeed", "engine", "Write `engine=zero2` or `zero3`. No JSON file is needed."),
        _all("fsdp fsdp_config", "engine", "Write `engine=fsdp`."),
        _E("tensor_parallel_size context_parallel_size expert_parallel_size", "cp_size ep_size", "", "engine",
           "`engine=fsdp` shards the weights. No row, matrix product or layer of experts is split."),
        _all("output_dir", "output"),
        _E("", "overwrite_output_dir", "", None, "ftpipe never overwrites another run. Each gets its own folder."),
        _E("wandb_project use_tensorboard use_mlflow", "report_to", "report_to", "trackers",
           "It is a list, such as `[wandb]`."),
        _E("", "plot_loss", "", None, "Every run writes its curves to report.html."),
        _E("", "export_dir", "", "export.formats", "Write `export.formats=[merged]`."),
        _E("hub_model_id", "export_hub_model_id", "hub_model_id push_to_hub", "export.hub_repo"),
    ],
}  # fmt: skip

_ROWS = [row for rows in EQUIVALENTS.values() for row in rows]
_BY_NAME = {name: row for row in _ROWS for name in row.names}


def names_in(trainer: Literal["axolotl", "llama_factory", "trl"]) -> dict[str, str]:
    """Map each of ftpipe's settings to a trainer's names for it, separated by spaces."""
    return {row.topic or row.ours: getattr(row, trainer) for row in reversed(_ROWS) if row.ours}


def equivalent_of(key: str) -> Equivalent | None:
    """Find the ftpipe equivalent of an Axolotl, LLaMA-Factory or TRL setting name."""
    return _BY_NAME.get(key.rpartition(".")[2].lstrip("-").replace("-", "_"))


def misspelt_equivalent(key: str) -> Equivalent | None:
    close = get_close_matches(key.rpartition(".")[2], _BY_NAME, n=1, cutoff=0.9)
    return _BY_NAME[close[0]] if close else None


def advice(equivalent: Equivalent) -> str:
    question = f"Did you mean {equivalent.ours}?" if equivalent.ours else ""
    return f"{question} {equivalent.note.replace('`', '')}".strip()
