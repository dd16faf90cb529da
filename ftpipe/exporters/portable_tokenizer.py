"""The trained tokenizer, written so that transformers 4 and 5 both load it and give the same ids."""

from pathlib import Path
from typing import Any

from ftpipe.data.tokenizer import load_saved_tokenizer
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.pipeline.files import clone, files_under, read_json, write_json, write_text

TOKENIZER_CONFIG = "tokenizer_config.json"
# In both versions this class takes tokenizer.json as it is. Version 4 lacks some others, and some rebuild a part.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# These are as safe, and llama.cpp's converter goes by the name.
_KEPT_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")
# What a class sets without its being saved. Version 4 would add token_type_ids, which `generate` refuses.
_CLASS_DEFAULTS = ("padding_side", "truncation_side", "model_input_names")


def write_tokenizer(source: Path, folder: Path) -> None:
    """Copy a tokenizer that transformers 5 saved. Only its tokenizer_config.json changes."""
    for path in files_under(source):
        clone(path, folder / path.relative_to(source))
    config = _with_older_token_keys(read_json(source / TOKENIZER_CONFIG) or {})
    # A tokenizer with code of its own is saved along with it.
    if not any(source.glob("*.py")):
        config = _with_portable_class(config)
    pre_tokenizer = (read_json(source / "tokenizer.json") or {}).get("pre_tokenizer") or {}
    if "add_prefix_space" in pre_tokenizer:
        # Version 4 overwrites the pre-tokenizer's value with this one.
        config["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    write_json(folder / TOKENIZER_CONFIG, config)


def write_served_tokenizer(trained: ExportInputs, folder: Path) -> None:
    """Write the run's tokenizer, with a template that gives the run's own prompts by default."""
    write_tokenizer(trained.tokenizer_folder, folder)
    if trained.is_chat:
        served = trained.served_template(load_saved_tokenizer(trained.tokenizer_folder, trained.trust_remote_code))
        for name, text in served.items() if isinstance(served, dict) else [("default", served)]:
            file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            write_text(folder / file, text)


def _with_older_token_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """Rename the special tokens' keys: in version 4, `extra_special_tokens` holds only the named ones."""
    config = dict(saved)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    named = {**(config.pop("extra_special_tokens", None) or {}), **config.pop("model_specific_special_tokens", {})}
    if named:
        config["extra_special_tokens"] = named
    return config


def _with_portable_class(saved: dict[str, Any]) -> dict[str, Any]:
    import transformers

    name = saved.get("tokenizer_class", _PLAIN_CLASS)
    trained_with = getattr(transformers, name, transformers.PreTrainedTokenizerFast)
    config = {**{key: getattr(trained_with, key) for key in _CLASS_DEFAULTS}, **saved}
    # It names code that training did not use, and that the export does not hold.
    config.pop("auto_map", None)
    return {**config, "tokenizer_class": name if name in _KEPT_CLASSES else _PLAIN_CLASS}
