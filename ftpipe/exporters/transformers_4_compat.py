"""Writes config.json and the tokenizer's files so that transformers 4 and 5 both load them alike."""

from pathlib import Path
from typing import Any

from ftpipe.exporters.format import ExportInputs
from ftpipe.models.files import tokenizer_files
from ftpipe.pipeline.atomic_files import clone, read_json, write_json, write_text

# Families with a rope for each kind of layer: version 4's key for each kind's theta.
_GEMMA_THETAS = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_LAYER_THETAS = {
    "gemma3_text": _GEMMA_THETAS,
    "gemma3n_text": _GEMMA_THETAS,
    "olmo3": {"full_attention": "rope_theta"},
    "modernbert-decoder": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
}
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_RENAMED_EXPERTS = ("qwen3_moe", "qwen3_vl_moe_text")
# Version 5 reads these names too.
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
# The second is version 5's name for a vision tower's usual rope.
_UNSCALED = ("default", "axial")
TOKENIZER_CONFIG = "tokenizer_config.json"
# In both versions this class takes tokenizer.json as it is. Version 4 lacks some others, and some rebuild a part.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# These are as safe, and llama.cpp's converter goes by the name.
_KEPT_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")
# What a class sets without its being saved. Version 4 would add token_type_ids, which `generate` refuses.
_CLASS_DEFAULTS = ("padding_side", "truncation_side", "model_input_names")


def portable_config(value: Any) -> Any:
    """Add transformers 4's keys to a config. Version 4 ignores the newer keys, and would silently use its defaults."""
    if isinstance(value, list):
        return [portable_config(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        # Version 5's way to write infinity. It reads the older way too.
        return float(value["__float__"])
    config = {key: portable_config(each) for key, each in value.items()}
    family = config.get("model_type", "")
    # Where both are given, version 5 too goes by rope_scaling.
    if config.get("rope_parameters") and not config.get("rope_scaling"):
        config |= _older_rope_keys(family, config["rope_parameters"])
    if family in _RENAMED_EXPERTS and "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]
    if family == "granitemoehybrid" and config.get("layer_types"):
        config["layer_types"] = [_GRANITE_LAYERS.get(kind, kind) for kind in config["layer_types"]]
    return config


def _older_rope_keys(family: str, rope: dict[str, Any]) -> dict[str, Any]:
    if any(isinstance(each, dict) for each in rope.values()):
        return _per_layer_keys(family, rope)
    keys = {key: each for key, each in rope.items() if key in _BESIDE_SCALING}
    if family.startswith("gpt_neox"):
        keys = {_NEOX_KEYS[key]: each for key, each in keys.items()}
    scaling = _scaling(rope)
    if family == "phi3" and "long_factor" in scaling:
        # Version 4 refuses any other field, and reads the original length from the config itself.
        scaling = {"type": "longrope", **{key: scaling[key] for key in ("short_factor", "long_factor")}}
    return {**keys, "rope_scaling": scaling or None}


def _per_layer_keys(family: str, ropes: dict[str, Any]) -> dict[str, Any]:
    if family not in _LAYER_THETAS:
        # Version 4 has no such model.
        return {}
    thetas = {key: (ropes.get(kind) or {}).get("rope_theta") for kind, key in _LAYER_THETAS[family].items()}
    scaling = _scaling(ropes.get("full_attention") or {})
    return {**{key: theta for key, theta in thetas.items() if theta}, "rope_scaling": scaling or None}


def _scaling(rope: dict[str, Any]) -> dict[str, Any]:
    scaling = {key: each for key, each in rope.items() if key not in _BESIDE_SCALING}
    is_plain = all(key in ("rope_type", "type") and each in _UNSCALED for key, each in scaling.items())
    return {} if is_plain else scaling


def write_tokenizer(source: Path, folder: Path) -> None:
    """Copy a saved tokenizer, adjusting tokenizer_config.json so that transformers 4 can load it too."""
    # A run's folder may also hold the user's notes, and edits that were set aside.
    for path in tokenizer_files(source)[1]:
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
    """Write the export's tokenizer, with a chat template that reproduces training's prompts by default."""
    write_tokenizer(trained.prompt_format.tokenizer_folder, folder)
    if ordinary := trained.answers.ordinary_tokens:
        _mark_as_ordinary(ordinary, folder)
    config = read_json(folder / TOKENIZER_CONFIG) or {}
    # A model's own describes its own chat template.
    has_own = config.get("response_template") and not trained.prompt_format.template_is_foreign
    if (parsing := trained.answers.response_template()) and not has_own:
        write_json(folder / TOKENIZER_CONFIG, config | {"response_template": parsing})
    if trained.prompt_format.is_chat:
        served = trained.served_template(trained.load_tokenizer())
        for name, text in served.items() if isinstance(served, dict) else [("default", served)]:
            file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            write_text(folder / file, text)


def _mark_as_ordinary(token_ids: list[int], folder: Path) -> None:
    """Take the `special` mark off these tokens. They keep their ids, and decoding no longer drops them."""
    rules, config = (read_json(folder / name) or {} for name in ("tokenizer.json", TOKENIZER_CONFIG))
    texts = [token["content"] for token in rules["added_tokens"] if token["id"] in token_ids]
    for token in [*rules["added_tokens"], *config.get("added_tokens_decoder", {}).values()]:
        token["special"] = token["special"] and token["content"] not in texts
    if listed := config.get("additional_special_tokens"):
        config["additional_special_tokens"] = [text for text in listed if text not in texts]
    write_json(folder / "tokenizer.json", rules)
    write_json(folder / TOKENIZER_CONFIG, config)


def _with_older_token_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """Rename the special-token keys for transformers 4, where `extra_special_tokens` must be a dict, not a list."""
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
