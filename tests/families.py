"""Tiny random models of the families that people pick today: dense, mixtures of experts, and hybrids."""

from copy import deepcopy

from tests.support import tiny_model

_HEADS = {"head_dim": 8}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GROUPED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
}
_DELTA_RULE = {
    **_HEADS,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_SLIDING = {**_HEADS, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}

FAMILIES = {
    "qwen3": _HEADS,
    "gemma4_text": {
        **_SLIDING,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 384,
        "hidden_size_per_layer_input": 8,
    },
    "ministral3": _HEADS,
    "qwen3_moe": {**_HEADS, **_ROUTED},
    "mixtral": _LOCAL,
    "glm4_moe": {**_HEADS, **_GROUPED, "first_k_dense_replace": 1},
    "deepseek_v3": {
        **_GROUPED,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "qwen3_next": {**_DELTA_RULE, **_ROUTED, "shared_expert_intermediate_size": 16},
    "llama4_text": {
        **_HEADS,
        "num_local_experts": 4,
        "intermediate_size": 16,
        "intermediate_size_mlp": 64,
        "attention_chunk_size": 24,
        "no_rope_layers": [1, 0],
        "floor_scale": 16,
    },
    "qwen3_5_text": _DELTA_RULE,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "falcon_h1": {**_HEADS, **_MAMBA, "mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "qwen3_5_moe_text": {**_DELTA_RULE, **_ROUTED, "shared_expert_intermediate_size": 16},
    "gpt_oss": {**_SLIDING, **_LOCAL, "intermediate_size": 32},
    "nemotron_h": {
        **_HEADS,
        **_GROUPED,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "moe_shared_expert_intermediate_size": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "granitemoehybrid": {
        **_MAMBA,
        **_LOCAL,
        "layer_types": ["mamba", "attention"],
        "intermediate_size": 16,
        "shared_intermediate_size": 16,
    },
}
WITH_EXPERTS = [name for name, settings in FAMILIES.items() if any("experts" in key for key in settings)]


def family_model(folder, name, **overrides):
    """Save a tiny model of this family with a ChatML tokenizer, and return its folder."""
    # transformers writes into the lists and mappings that it is given.
    return tiny_model(folder, name, **deepcopy({**FAMILIES[name], **overrides}))
