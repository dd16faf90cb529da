"""Rotary position encodings, from either form that transformers has written them in."""

from typing import Any

from ftpipe.backends.mlx.architectures import Architecture
from ftpipe.backends.mlx.library import model_code

_YARN_OPTIONS_THAT_DIFFER = ("attention_factor", "mscale", "mscale_all_dim")


def rope_parameters(architecture: Architecture, layer_type: str) -> dict[str, Any]:
    config = architecture.config
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = config["rope_theta"]
    if architecture.kind == "gemma3_text" and layer_type == "sliding_attention":
        given, theta = given.get(layer_type) or {}, config.get("rope_local_base_freq", 1e4)
    given = given.get(layer_type, given)
    kind = given.get("rope_type") or given.get("type") or "default"
    if architecture.kind == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    original = "original_max_position_embeddings"
    return {
        "rope_theta": theta,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        **{name: value for name, value in given.items() if value is not None},
        original: config.get(original) or given.get(original) or config.get("max_position_embeddings"),
        "type": kind,
    }


def fixed_up_to(architecture: Architecture) -> int | None:
    """Return the length past which transformers changes the encoding with each micro-batch's longest row."""
    rope = rope_parameters(architecture, "full_attention")
    lengths = {
        "longrope": rope["original_max_position_embeddings"],
        "dynamic": architecture.config.get("max_position_embeddings"),
    }
    return lengths.get(rope["type"])


def make_rope(architecture: Architecture, layer_type: str, unscaled: Any) -> Any:
    """Return a rotary encoding to replace mlx-lm's plain one, which knows the width and the order of pairs."""
    code, rope = model_code("rope_utils"), rope_parameters(architecture, layer_type)
    kind, context = rope["type"], architecture.config.get("max_position_embeddings")
    if kind == "longrope":
        original = rope["original_max_position_embeddings"]
        # mlx-lm applies the long factors at every length. Within `fixed_up_to`, the short ones are right.
        return code.SuScaledRoPE(
            unscaled.dims,
            rope["rope_theta"],
            rope["factor"] * original if "factor" in rope else context,
            original,
            long_factor=rope["short_factor"],
            long_mscale=rope.get("attention_factor"),
        )
    if kind not in ("default", "dynamic", "linear", "llama3", "yarn"):
        architecture.refuse(f"the position encoding {kind}")
    if kind == "yarn" and (rope.keys() & _YARN_OPTIONS_THAT_DIFFER or not rope.get("truncate", True)):
        architecture.refuse("a YaRN position encoding with a scale or truncation of its own")
    scaling = None if kind == "dynamic" else rope
    return code.initialize_rope(unscaled.dims, rope["rope_theta"], unscaled.traditional, scaling, context)
