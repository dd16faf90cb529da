"""What shrinking by the keys' meaning cannot know: sizes that must agree, and settings that have no default."""

_INDEXER = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
_ASSISTED = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [1, 1, 2]}
_DOTS = {"per_layer_config": {}, "head_dim": 16}
_GEMMA_3N = {"num_kv_shared_layers": 0, "intermediate_size": 64}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"]}

SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": _DOTS,
    "dots3_note": {
        "text_config": _DOTS,
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "emu3": {"vocabulary_map": {"<image>": 380, "<|extra_200|>": 381}, "vq_config": {"base_channels": 32}},
    "gemma3n_text": _GEMMA_3N,
    "gemma3n": {"text_config": _GEMMA_3N},
    "gemma4_assistant": {"text_config": {"num_kv_shared_layers": 0, **_ASSISTED}},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_pool_size": 64, "index_topk": 64},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"]},
    "rwkv": {"attention_hidden_size": 32},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
    **{f"qwen4{kind}_text": _INDEXER for kind in ("", "_exp", "_moe")},
    **{f"qwen4{kind}": {"text_config": _INDEXER} for kind in ("", "_exp", "_moe")},
}
# Their default config is not valid, so these are given from the start.
STARTS = {"gemma4_assistant": {"text_config": {"model_type": "gemma4_text", **_ASSISTED}}}
# Their causal language model is built from this part of the config.
PARTS = {"musicgen": "decoder", "musicgen_melody": "decoder"}
