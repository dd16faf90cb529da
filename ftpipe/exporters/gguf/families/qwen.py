"""Qwen 2, Qwen 3 and Qwen 3 MoE."""

from typing import Any

from ftpipe.exporters.gguf.families.common import experts, head_size_of, rope_values, sizes, within_window
from ftpipe.exporters.gguf.families.family import Family, Unsupported, Values, require

# Ollama, and llama.cpp for Qwen 3, read the experts' gate and up projections only as two tensors.
EXPERTS_APART = {
    "experts.gate_up_proj": ("experts.gate_proj.weight", "experts.up_proj.weight"),
    "experts.down_proj": ("experts.down_proj.weight",),
}


def _values(config: Any) -> Values:
    require(config, "hidden_act", "silu")
    rope = rope_values(config.rope_parameters, ("linear", "yarn"))
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or [])
    return sizes(config, config.intermediate_size) | rope | (within_window(config) if slides else {})


def _qwen2(config: Any) -> Values:
    if head_size_of(config) * config.num_attention_heads != config.hidden_size:
        raise Unsupported(f"its config has head_dim={head_size_of(config)}")
    return _values(config)


def _qwen3(config: Any) -> Values:
    require(config, "attention_bias", False)
    return _values(config)


def _qwen3_moe(config: Any) -> Values:
    # llama.cpp gives every layer experts, and makes the chosen ones' weights sum to one.
    require(config, "mlp_only_layers", None)
    require(config, "decoder_sparse_step", 1)
    require(config, "norm_topk_prob", True)
    return _qwen3(config) | within_window(config) | experts(config, config.num_experts_per_tok)


QWEN_2 = Family("qwen2", _qwen2)
QWEN_3 = Family("qwen3", _qwen3)
QWEN_3_MOE = Family("qwen3moe", _qwen3_moe, spellings=EXPERTS_APART)
