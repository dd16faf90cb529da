"""A config.json that transformers 5 wrote, with the keys that version 4 reads in place of the new ones."""

from typing import Any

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


def portable_config(value: Any) -> Any:
    """Add the older keys at every depth. Version 4 ignores the newer ones, and would silently use its defaults."""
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
