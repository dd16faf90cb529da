"""The YAML that TRL's scripts and its command read."""

from ftpipe.config.importing import adapters, engines, grpo, images, objectives, sources, training, trl_distill
from ftpipe.config.importing.files import from_here
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict
from ftpipe.config.importing.sources import Source
from ftpipe.config.importing.training import NO_SUCH_LOSS

_ADAPTER = adapters.AdapterNames("lora_r", "lora_modules_to_save")
# The script decides the objective, so the file shows it only by such keys.
_OF_GRPO = "num_generations reward_funcs reward_weights reward_model_name_or_path"
_OF_KTO = "desirable_weight undesirable_weight"
_OF_DPO = "beta max_prompt_length precompute_ref_log_probs rpo_alpha simpo_gamma"
_RULES: Rules = {
    Verdict.NEEDLESS: {
        "dtype torch_dtype lora_task_type bnb_4bit_quant_storage": training.OWN_FILES,
        "dataset_num_proc": training.CACHED,
        "packing_strategy eval_packing": "Rows are always packed, and never attend to each other.",
        "precompute_ref_*": "The reference's scores are always computed once.",
    },
    Verdict.DIFFERS: {
        "env": "No environment variable is set. Set those that you need in your shell.",
        "eos_token": sources.OWN_TOKENS,
        "max_prompt_length max_completion_length truncation_mode": "Only a whole row's length is limited.",
        "accelerate_config": "That file is not read. Choose the engine with engine=, and import with --devices N.",
    },
    Verdict.CANNOT: {
        "label_smoothing use_weighting ld_alpha f_divergence_type sync_ref_model use_vllm vllm_*": NO_SUCH_LOSS,
    },
}


def translate(keys: Keys, devices: int | None) -> None:
    training.model(keys, "model_name_or_path", "model_revision")
    _method(keys)
    kind = _objective(keys)
    _dropout(keys, kind)
    _data(keys, kind)
    images.untold(keys, "model_name_or_path")
    training.optimizer(keys, "optim", 2e-5 if kind in ("sft", "gkd") else 1e-6)
    keys.copy_number("router_aux_loss_coef", "train.router_loss")
    training.length(keys, "num_train_epochs", 3)
    training.schedule(keys, "lr_scheduler_type", "linear")
    training.intervals(keys, "")
    training.precision(keys)
    training.offloading(keys)
    engines.engine(keys)
    engines.fit_to_engine(keys, "load_in_4bit", "optim")
    factors = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    devices = devices or int(keys.number("num_processes")) or None
    engines.batch(keys, factors, devices)
    if kind == "grpo":
        grpo.batch(keys, keys.number("gradient_accumulation_steps", 1), devices)
    keys.needless("num_processes", "It is counted in train.batch_size. An engine uses all cards.")
    engines.packing(keys, "packing")
    training.outputs(keys)
    keys.close(grpo.RULES if kind in ("grpo", "distill") else {}, _RULES, training.TRAINER_RULES)


def _method(keys: Keys) -> None:
    bits = 4 if keys.on("load_in_4bit") else 8 if keys.on("load_in_8bit") else 0
    adapters.method(keys, "use_peft load_in_4bit load_in_8bit", _ADAPTER, has_adapter=keys.on("use_peft"), bits=bits)
    if keys.ledger.settings.get("method") == "qlora":
        keys.copy("use_bnb_nested_quant", "method.double_quant", False)
        if keys.tree.get("bnb_4bit_quant_type") == "fp4":
            keys.differs("bnb_4bit_quant_type", training.NF4)
        keys.needless("bnb_4bit_quant_type", training.NF4)
    keys.needless("use_bnb_nested_quant bnb_4bit_quant_type", "The base is not quantized.")
    named, stacks = "lora_target_modules", "lora_target_parameters"
    if not keys.on("use_peft"):
        names = [key for key in keys.tree if key.startswith("lora_")]
        keys.needless(" ".join([*names, "use_dora", "use_rslora"]), "No adapter is trained.")
        return
    adapters.adapter(keys, _ADAPTER, 16, 32, 0.05)
    layers = keys.names(named)
    if not layers and stacks not in keys:
        reason = "peft picks the layers by the model's family. These are its choice for Llama, Qwen and Gemma."
        keys.differs("", reason, {"method.targets": ["q_proj", "v_proj"]})
    elif isinstance(keys.tree.get(named), str) and any(sign in keys.tree[named] for sign in "(*|["):
        adapters.targets_by_pattern(keys, named, stacks)
    else:
        adapters.targets(keys, named, None if layers == ["all-linear"] else layers, stacks)


def _objective(keys: Keys) -> str:
    """Return which of TRL's trainers the file is for: sft, dpo, kto, grpo, distill or gkd."""
    losses = keys.names("loss_type")
    if trl_distill.TEACHER in keys:
        trl_distill.objective(keys)
        return "gkd" if trl_distill.is_gkd(keys) else "distill"
    if any(key in keys for key in _OF_GRPO.split()) or set(losses) & set(grpo.AVERAGINGS):
        keys.differs(
            "", "The keys look like GRPO's. RLOO has the same ones, and is not offered.", {"objective": "grpo"}
        )
        grpo.objective(keys, 512)
        return "grpo"
    if losses == ["kto"] or (not losses and any(key in keys for key in _OF_KTO.split())):
        objectives.kto(keys, "loss_type", *_OF_KTO.split())
        keys.copy_number("beta", "objective.beta", 0.1)
        if (order := keys.get("train_sampling_strategy", str)) in (None, "sequential", "random"):
            keys.translate("train_sampling_strategy", {"train.shuffle": order == "random"})
        return "kto"
    is_sft = losses in ([], ["nll"], ["chunked_nll"])
    if not (is_sft or losses in (["sigmoid"], ["simpo"])):
        keys.cannot("loss_type beta", NO_SUCH_LOSS, {"objective.name": MISSING})
        return "sft"
    if is_sft and not any(key in keys for key in _OF_DPO.split()):
        reason = (
            "The file does not say which of TRL's trainers it is for. For DPO or KTO, add loss_type: sigmoid or kto."
        )
        if losses:
            keys.translate("loss_type", {"objective": "sft"})
        else:
            keys.differs("", reason, {"objective": "sft"})
        return "sft"
    if losses:
        keys.translate("loss_type", {"objective": "dpo", "objective.loss": losses[0]})
    else:
        keys.differs(
            "",
            "The keys look like DPO's. For ORPO, add objective.loss=orpo; for KTO, import with loss_type: kto.",
            {"objective": "dpo"},
        )
    keys.copy_number("beta", "objective.beta", 0.1)
    if losses == ["simpo"]:
        keys.copy_number("simpo_gamma", "objective.gamma")
        keys.copy_number("cpo_alpha", "objective.sft_weight", 1)
    else:
        keys.copy_number("rpo_alpha", "objective.sft_weight")
    return "dpo"


def _dropout(keys: Keys, kind: str) -> None:
    if keys.on("disable_dropout") if "disable_dropout" in keys else kind in ("dpo", "kto", "gkd"):
        objectives.without_dropout(keys, "disable_dropout")
    keys.needless("disable_dropout", "method.dropout says how much an adapter has.")


def _data(keys: Keys, kind: str) -> None:
    text = sources.texts(keys, {"dataset_text_field": "text"})
    columns = {"columns": text} if text not in ({}, {"text": "text"}) else {}
    # TRL evaluates only if it is told when.
    evaluates = keys.tree.get("eval_strategy") not in (None, False, "no")
    if items := keys.items("datasets"):
        sources.set_path(keys, "datasets dataset_text_field", [_source(item) | columns for item in items])
        keys.needless("dataset_name dataset_config dataset_train_split dataset_test_split", "datasets overrides it.")
    elif name := keys.get("dataset_name", str):
        keys.translate("dataset_name", {"data.path": from_here(name, keys.ledger.config)})
        keys.copy("dataset_config", "data.subset")
        keys.copy("dataset_train_split", "data.split")
        if evaluates:
            keys.copy("dataset_test_split", "data.eval_split", "test")
        keys.needless("dataset_test_split", "No evaluation is asked for.")
        if columns:
            keys.translate("dataset_text_field", {"data.columns": text})
        keys.needless("dataset_text_field", sources.DETECTED)
    else:
        sources.set_path(keys, "dataset_name", [])
    if keys.on(streaming := keys.first("dataset_streaming streaming")):
        keys.translate(streaming, {"data.streaming": True})
    keys.needless("dataset_streaming streaming", "Switched off.")
    sources.hold_out(keys, "test_split_size")
    _length(keys)
    if template := keys.get("chat_template_path", str):
        if template.endswith((".jinja", ".j2")):
            keys.translate("chat_template_path", {"model.chat_template": from_here(template, keys.ledger.config)})
        else:
            keys.cannot(
                "chat_template_path", "Save that tokenizer's template in a file, and name it in model.chat_template."
            )
    if kind == "sft" and not columns:
        _labels(keys)


def _length(keys: Keys) -> None:
    settings, limit = keys.ledger.settings, keys.first("max_length max_seq_length")
    if settings.get("objective") == "grpo" or settings.get("objective.on_policy"):
        limit = keys.first("max_prompt_length max_length")
        keys.differs(limit, sources.PROMPTS, {"data.max_length": keys.number(limit, 2048)})
        return
    if limit in keys.tree and limit not in keys:
        keys.differs("", "max_length is null, for no limit. Here data.max_length is 2048 unless you raise it.")
    else:
        keys.copy_number(limit, "data.max_length", 1024)
    keys.translate("", {"data.overflow": "truncate"})


def _labels(keys: Keys) -> None:
    both = "assistant_only_loss completion_only_loss"
    if keys.on("assistant_only_loss") or keys.on("completion_only_loss"):
        keys.needless(both, "Only answers are trained by default.")
    elif keys.tree.get("completion_only_loss") is False:
        keys.translate(both, {"data.train_on": "all"})
    else:
        keys.differs(both, "Only answers are trained. TRL also trains the prompts in `messages`: data.train_on=all.")


def _source(item: Keys) -> Source:
    path = item.get("path", str)
    source: Source = {"path": from_here(path, item.ledger.config) if path else MISSING}
    source |= sources.texts(item, {"name": "subset", "split": "split"})
    sources.taken(item, "path name split")
    item.close({
        Verdict.DIFFERS: {"columns": "The columns are detected, and those that are not used are listed."},
        Verdict.CANNOT: {
            "data_dir data_files": sources.WHOLE_DATASETS,
            "fraction": "Take a part of the rows with a range, such as split: train[:10%].",
        },
    })  # fmt: skip
    return source
