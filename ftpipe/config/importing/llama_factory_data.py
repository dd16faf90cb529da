"""LLaMA-Factory's datasets, which it looks up by name in dataset_info.json."""

from pathlib import PurePosixPath
from typing import Any

from ftpipe.config.importing import sources
from ftpipe.config.importing.files import exists, from_here, located, read_config
from ftpipe.config.importing.images import NO_SOUND
from ftpipe.config.importing.ledger import MISSING, Keys, Rules, Verdict, brief
from ftpipe.config.importing.sources import DETECTED, Source
from ftpipe.pipeline.errors import InputError, did_you_mean

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "observation": "tool", "function": "call"}
_ENTRY: Rules = {
    Verdict.NEEDLESS: {"formatting ranking": DETECTED, "ms_hub_url om_hub_url file_sha1": "Another source is named."},
    Verdict.CANNOT: {
        "folder": "data.path takes a whole Hub dataset, or local files. Download the folder, and name it there.",
        "script_url cloud_file_name": "ftpipe reads local files and Hub datasets, and runs no loading script.",
    },
}
_COLUMNS: Rules = {
    Verdict.CANNOT: {"videos audios": NO_SOUND, "kto_tag": "Keep the good rows with data.filter, and use SFT."}
}


def data(keys: Keys) -> None:
    is_raw = keys.tree.get("stage") == "pt"
    if "dataset" in keys or "eval_dataset" in keys:
        _datasets(keys, is_raw)
    else:
        sources.set_path(keys, "dataset", [])
    if keys.on("streaming"):
        keys.translate("streaming", {"data.streaming": True})
        keys.copy_number("buffer_size", "data.shuffle_buffer")
    keys.needless("streaming buffer_size", "Nothing is streamed.")
    sources.hold_out(keys, "val_size")
    keys.copy_number("cutoff_len", "data.max_length", 2048)
    if keys.on("disable_shuffling"):
        keys.translate("disable_shuffling", {"train.shuffle": False})
    keys.needless("disable_shuffling", "Switched off.")
    if added := keys.names("add_special_tokens") + keys.names("add_tokens"):
        keys.translate("add_special_tokens add_tokens", {"model.special_tokens": added})
    if is_raw:
        keys.needless("template default_system train_on_prompt mask_history enable_thinking", "Raw text has no turns.")
    else:
        _conversations(keys)


def _datasets(keys: Keys, is_raw: bool) -> None:
    folder = keys.get("dataset_dir", str) or "data"
    try:
        registry = _registry(keys, folder)
    except InputError as error:
        keys.cannot("dataset eval_dataset dataset_dir max_samples", str(error), {"data.path": MISSING})
        return
    most = int(keys.number("max_samples"))
    found = {
        key: [_source(keys, key, name, registry, folder, most, is_raw) for name in keys.names(key)]
        for key in ("dataset", "eval_dataset")
    }
    strategy = keys.get("mix_strategy", str) or "concat"
    if strategy != "concat" and found["dataset"][1:]:
        _weigh(keys, found["dataset"], strategy)
    sources.set_path(keys, "dataset dataset_dir max_samples", found["dataset"])
    if found["eval_dataset"]:
        sources.set_path(keys, "eval_dataset", found["eval_dataset"], "data.eval_path")
    keys.needless("mix_strategy interleave_probs", "The datasets form one shuffled pool.")


def _registry(keys: Keys, folder: str) -> dict[str, Any]:
    if folder == "ONLINE":
        return {name: {"hf_hub_url": name} for name in keys.names("dataset") + keys.names("eval_dataset")}
    if folder.startswith("REMOTE:"):
        raise InputError("ftpipe import fetches nothing. Download that repository, and name its folder in dataset_dir.")
    if not exists(path := located(f"{folder}/dataset_info.json", keys.ledger.config)):
        raise InputError(
            f"There is no {brief(folder)}/dataset_info.json here, or above the config. {sources.ELSEWHERE}"
        )
    return read_config(path)[0]


def _source(keys: Keys, key: str, name: str, registry: dict[str, Any], folder: str, most: int, is_raw: bool) -> Source:
    if not isinstance(registry.get(name), dict):
        keys.cannot(key, f"dataset_info.json has no entry {brief(name)}.{did_you_mean(name, registry)}")
        return {"path": MISSING}
    entry = Keys(registry[name], keys.ledger, f"dataset_info.{name}.")
    source: Source = {"path": entry.get("hf_hub_url", str) or MISSING}
    if source["path"] == MISSING and (file := entry.get("file_name", str)):
        source["path"] = from_here(str(PurePosixPath(folder, file)), keys.ledger.config)
    elif source["path"] == MISSING:
        entry.cannot("ms_hub_url om_hub_url", f"{brief(name)} is neither a local file nor on the Hugging Face Hub.")
    source |= sources.texts(entry, {"subset": "subset", "split": "split"})
    if sampled := int(entry.number("num_samples")):
        entry.differs("num_samples", sources.FIRST_ROWS)
    if limit := min(filter(None, (most, sampled)), default=0):
        if "[" in source.get("split", ""):
            keys.cannot("max_samples", f"The split of {brief(name)} has a range already. Join the two by hand.")
        else:
            source["split"] = f"{source.get('split', 'train')}[:{limit}]"
    if columns := _columns(entry, is_raw):
        source["columns"] = columns
    sources.taken(entry, "hf_hub_url file_name subset split")
    tags = entry.inner("tags")
    for field in ("role", "content"):
        sources.message_field(tags, f"{field}_tag", field)
    for tag, role in _ROLES.items():
        sources.role_names(tags, f"{tag}_tag", role)
    tags.close()
    entry.close(_ENTRY)
    return source


def _columns(entry: Keys, is_raw: bool) -> dict[str, str]:
    columns = entry.inner("columns")
    is_ranked, is_chat = entry.on("ranking"), entry.tree.get("formatting") in ("sharegpt", "openai")
    roles = {"system": "system", "tools": "tools", "images": "images"}
    if entry.ledger.settings.get("objective") == "kto":
        roles |= {"kto_tag": "label"}
    if is_raw:
        roles = {"prompt": "text"}
    elif is_chat:
        roles |= {"messages": "prompt" if is_ranked else "messages"}
    else:
        roles |= {"prompt": "prompt", "query": "context", "history": "history"}
        roles |= {} if is_ranked else {"response": "answer"}
    roles |= {"chosen": "chosen", "rejected": "rejected"} if is_ranked and not is_raw else {}
    named = sources.texts(columns, roles)
    if named:
        sources.taken(columns, " ".join(roles))
    columns.needless(
        "prompt query response history messages system tools chosen rejected images", "This stage does not read it."
    )
    columns.close(_COLUMNS)
    return named


def _weigh(keys: Keys, mixed: list[Source], strategy: str) -> None:
    try:
        weights = [float(each) for each in keys.names("interleave_probs")] or [1.0] * len(mixed)
        for source, weight in zip(mixed, weights, strict=True):
            source["weight"] = weight
    except ValueError:
        keys.cannot("mix_strategy interleave_probs", "interleave_probs must hold one number for each dataset.")
        return
    if strategy == "interleave_over":
        keys.translate("mix_strategy interleave_probs", {}, "Into the datasets' weights.")
    else:
        keys.differs("mix_strategy interleave_probs", "An epoch lasts until every row has come once, so some repeat.")


def _conversations(keys: Keys) -> None:
    template = keys.get("template", str)
    if template == "chatml":
        keys.copy("template", "model.chat_template")
    elif template == "alpaca":
        keys.differs("template", sources.ALPACA, {"model.chat_template": "alpaca"})
    elif template:
        keys.differs("template", sources.OWN_TEMPLATE)
    keys.copy("default_system", "data.system")
    if keys.get("enable_thinking", bool) is False:
        keys.translate("enable_thinking", {"data.reasoning": "strip"})
    keys.needless("enable_thinking", "Reasoning is trained by default.")
    if keys.on("train_on_prompt") or keys.on("mask_history"):
        keys.translate("train_on_prompt mask_history", {"data.train_on": "last" if keys.on("mask_history") else "all"})
    keys.needless("train_on_prompt mask_history", "Every answer, and nothing else, is trained by default.")
    keys.differs("", "A long row is cut at its end. There, the prompt is shortened too.", {"data.overflow": "truncate"})
