"""Keys that several families have."""

from typing import Any

from ftpipe.exporters.gguf.families.family import Unsupported, Values

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_PLAIN_ROPE_KEYS = ("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings")


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def sizes(config: Any, mlp_size: int | list[int]) -> Values:
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": mlp_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size_of(config),
        "attention.value_length": head_size_of(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size_of(config),
    }


def experts(config: Any, active: int) -> Values:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": active,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def rope_values(rope: dict[str, Any], scalings: tuple[str, ...] = ()) -> Values:
    kind = rope["rope_type"]
    if kind not in ("default", *scalings) or rope.get("partial_rotary_factor", 1) != 1:
        raise Unsupported(f"its rope is {rope}")
    values: Values = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        if any(key not in _PLAIN_ROPE_KEYS and rope[key] not in (None, _YARN_DEFAULTS.get(key)) for key in rope):
            raise Unsupported(f"its rope is {rope}")
        values["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return values


def within_window(config: Any) -> Values:
    """Cut the context to a sliding window, for a family in which llama.cpp has none. Up to there, none is needed."""
    window = config.sliding_window
    return {"context_length": min(window, config.max_position_embeddings)} if window else {}
