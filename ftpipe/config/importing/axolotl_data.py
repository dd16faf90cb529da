"""Axolotl's datasets, and how it turns their rows into tokens."""

from ftpipe.config.importing import sources
from ftpipe.config.importing.files import exists, from_here, located
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict, brief
from ftpipe.config.importing.sources import DETECTED, Source
from ftpipe.config.importing.training import NO_PADDING
from ftpipe.data.rows.message_formats import REASONING_KEYS
from ftpipe.models.hub import is_hub_id

_RAW = ("completion", "pretrain")
_ALPACA = ("alpaca", "alpaca:instruct")
# Shapes of rows that ftpipe detects, with a prompt format of Axolotl's own.
_OWN_PROMPTS = ("alpaca:", "alpaca_chat", "alpaca_instruct", "gpteacher", "sharegpt", "chatml.", "llama3.", "zephyr.")
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_DATASET: Rules = {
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


def data(keys: Keys) -> None:
    key = keys.first("datasets pretraining_dataset")
    items = keys.items(key)
    types = [_type(item, "pretrain" if key == "pretraining_dataset" else "") for item in items]
    sources.set_path(keys, key, [_source(item, kind) for item, kind in zip(items, types, strict=True)])
    if held_out := [_source(item, _type(item, "")) for item in keys.items("test_datasets")]:
        sources.set_path(keys, "test_datasets", held_out, "data.eval_path")
    if key == "pretraining_dataset" or keys.on("streaming"):
        keys.translate("streaming pretraining_dataset", {"data.streaming": True})
    keys.needless("streaming", "Switched off.")
    sources.hold_out(keys, "val_set_size")
    keys.copy_number("sequence_len", "data.max_length", 512)
    if keys.on("curriculum_sampling"):
        keys.translate("curriculum_sampling", {"train.shuffle": False})
    keys.needless("curriculum_sampling shuffle_merged_datasets", "train.shuffle alone decides the order of the rows.")
    _tokens(keys)
    if types and all(kind in _RAW for kind in types):
        chat = "chat_template chat_template_jinja chat_template_kwargs default_system_message train_on_inputs"
        keys.needless(f"{chat} excess_length_strategy", "Raw text has no template, and is split where it is too long.")
    else:
        _conversations(keys, types)


def _type(item: Keys, default: str) -> str:
    return "mapped" if isinstance(item.tree.get("type"), dict) else item.get("type", str) or default


def _source(item: Keys, kind: str) -> Source:
    source: Source = {"path": _path(item)}
    names = {"name": "subset", "split": "split", "revision": "revision"}
    source |= sources.texts(item, names)
    if columns := _columns(item, kind):
        source["columns"] = columns
    sources.taken(item, " ".join(["path", *names]))
    for field in ("role", "content"):
        sources.message_field(item, f"message_field_{field}", field)
    mappings, roles = item.inner("message_property_mappings"), item.inner("roles")
    for field in ("role", "content"):
        sources.message_field(mappings, field, field)
    for role in roles.tree:
        sources.role_names(roles, role, role)
    if item.tree.get("field_thinking") in REASONING_KEYS:
        item.needless("field_thinking", DETECTED)
    _labels(item)
    for each in (mappings, roles):
        each.close()
    item.close(_DATASET)
    return source


def _path(item: Keys) -> str:
    path, files, config = item.get("path", str), item.names("data_files"), item.ledger.config
    if not path:
        item.cannot("path", "A dataset needs a path.")
        return MISSING
    if not files:
        return from_here(path, config)
    is_remote = path not in _BUILDERS and is_hub_id(path) and not exists(located(path, config))
    if is_remote or files[1:]:
        item.cannot("data_files", sources.WHOLE_DATASETS)
        return MISSING
    sources.taken(item, "data_files")
    is_whole = path in _BUILDERS or exists(located(files[0], config))
    return from_here(files[0] if is_whole else f"{path}/{files[0]}", config)


def _columns(item: Keys, kind: str) -> dict[str, str]:
    """Return the columns that the config names. Without any, the rows' shape is detected."""
    if kind in _RAW:
        sources.taken(item, "type field text_column")
        return {"text": item.get(item.first("field text_column"), str) or "text"}
    if kind == "mapped":
        return _mapped(item.inner("type"))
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
            item.cannot(
                "type", f"{brief(kind)} is code of Axolotl's or your own. Name the row's parts in data.columns."
            )
        item.needless("type", DETECTED)
        return {}
    named = sources.texts(item, fields)
    sources.taken(item, " ".join(["type", *fields]))
    # Detection also finds a row's tools, which naming its messages alone would leave out.
    return {} if named in ({}, {"messages": "messages"}, {"messages": "conversations"}) else defaults | named


def _mapped(kind: Keys) -> dict[str, str]:
    fields = {
        "field_system": "system",
        "field_instruction": "prompt",
        "field_prompt": "prompt",
        "field_input": "context",
    }
    fields |= {"field_output": "answer", "field_chosen": "chosen", "field_rejected": "rejected"}
    fields |= {"field_completion": "answer", "field_label": "label"}
    named = sources.texts(kind, fields)
    sources.taken(kind, " ".join(fields))
    kind.copy("system_prompt", "data.system")
    kind.close({Verdict.DIFFERS: {"format *_format": "The chat template replaces this prompt format."}})
    if kind.ledger.settings.get("objective") == "dpo":
        return {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"} | named
    if kind.ledger.settings.get("objective") == "kto":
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
    both = "chat_template chat_template_jinja"
    if types and all(kind in _ALPACA for kind in types):
        keys.differs("datasets", sources.ALPACA, {"model.chat_template": "alpaca"})
        keys.needless(both, "No dataset uses it.")
    elif jinja and "{" in jinja:
        keys.cannot(
            both, "Save the template in a file, and name that in model.chat_template.", {"model.chat_template": MISSING}
        )
    elif jinja:
        keys.translate(both, {"model.chat_template": from_here(jinja, keys.ledger.config)})
    elif template == "chatml" or (types and all(kind.startswith("chatml.") for kind in types)):
        keys.translate(both, {"model.chat_template": "chatml"})
    elif template not in (None, "tokenizer_default"):
        keys.differs(both, sources.OWN_TEMPLATE)
    keys.needless(both, "The model's own chat template is the default.")
    if any(kind in _ALPACA for kind in types) and not all(kind in _ALPACA for kind in types):
        keys.differs(
            "datasets", "One chat template serves for all datasets, so the Alpaca rows do not get the Alpaca prompt."
        )
    keys.copy("chat_template_kwargs", "data.template_args")
    keys.copy("default_system_message", "data.system")
    if keys.on("train_on_inputs"):
        keys.translate("train_on_inputs", {"data.train_on": "all"})
    keys.needless("train_on_inputs", "Only answers are trained by default.")
    _labels(keys)
    if keys.ledger.settings.get("objective") == "grpo":
        keys.differs("excess_length_strategy", sources.PROMPTS)
        return
    strategy = keys.get("excess_length_strategy", str) or "drop"
    if strategy in ("drop", "truncate") and not any(kind in _RAW for kind in types):
        keys.translate("excess_length_strategy", {"data.overflow": strategy})
    else:
        keys.differs("excess_length_strategy", "A long conversation keeps the turns that fit, and raw text is split.")


def _tokens(keys: Keys) -> None:
    special = keys.inner("special_tokens")
    added = special.names("additional_special_tokens")
    # Older configs give roles, such as eos_token, under this name too.
    older = keys.inner("tokens") if isinstance(keys.tree.get("tokens"), dict) else None
    added += [] if older else keys.names("tokens")
    if added:
        keys.translate("tokens", {"model.special_tokens": added}, "Their embedding rows are trained.")
        special.needless("additional_special_tokens", "They are in model.special_tokens.")
    for roles in filter(None, (special, older)):
        roles.close({Verdict.NEEDLESS: {"pad_token": NO_PADDING}, Verdict.DIFFERS: {"*_token": sources.OWN_TOKENS}})
