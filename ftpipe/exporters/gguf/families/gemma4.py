"""Gemma 4, with or without per-layer embeddings, shared KV layers and experts."""

from typing import TYPE_CHECKING, Any

from ftpipe.exporters.gguf.families.common import experts, rope_values, sizes
from ftpipe.exporters.gguf.families.family import Family, Unsupported, Values, require

if TYPE_CHECKING:
    from torch import Tensor

_SLIDING, _FULL = "sliding_attention", "full_attention"
# Dividing a frequency by this leaves its pair unrotated.
_UNROTATED = 1e30
_SPELLINGS = {
    "layer_scalar": ("layer_scalar.weight",),
    "experts.gate_up_proj": ("experts.gate_up_proj.weight",),
    "experts.down_proj": ("experts.down_proj.weight",),
    "router.scale": ("router.proj.scale",),
    "router.per_expert_scale": ("experts.down_proj.scale",),
}
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')


def _values(config: Any) -> Values:
    require(config, "attention_bias", False)
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    if config.use_bidirectional_attention == "all":
        raise Unsupported("its config has use_bidirectional_attention=all")
    sliding, full = _config_of(config, _SLIDING), _config_of(config, _FULL)
    first_shared, layers = _first_shared(config), range(config.num_hidden_layers)
    widths = [config.intermediate_size * (1 + (config.use_double_wide_mlp and n >= first_shared)) for n in layers]
    has_experts = getattr(config, "enable_moe_block", False)
    return {
        **sizes(full, widths),
        **_rope(config.rope_parameters),
        **(experts(config, config.top_k_experts) if has_experts else {}),
        "attention.head_count_kv": [config.per_layer_config[n].num_key_value_heads for n in layers],
        "attention.key_length_swa": sliding.head_dim,
        "attention.value_length_swa": sliding.head_dim,
        "rope.dimension_count_swa": sliding.head_dim,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": _per_layer_width(config),
        # Without this key, llama.cpp caps at 30.
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


def _config_of(config: Any, kind: str) -> Any:
    """Return the config of the layers of this kind, which have heads of their own."""
    layers = [config.per_layer_config[layer] for layer, own in enumerate(config.layer_types) if own == kind]
    if len({(each.head_dim, each.num_key_value_heads) for each in layers}) != 1:
        raise Unsupported(f"its {kind} layers differ in their heads" if layers else f"it has no {kind} layer")
    return layers[0]


def _first_shared(config: Any) -> int:
    first: int = config.num_hidden_layers - config.num_kv_shared_layers
    # llama.cpp takes the shared keys and values from the last two layers that have their own, whatever their kind.
    if config.num_kv_shared_layers and config.layer_types[:first][-2:] != [_SLIDING, _FULL]:
        raise Unsupported("its shared KV layers do not follow a sliding layer and a full one")
    return first


def _per_layer_width(config: Any) -> int:
    width = getattr(config, "hidden_size_per_layer_input", None) or 0
    if width and config.vocab_size_per_layer_input != config.vocab_size:
        raise Unsupported("its vocab_size_per_layer_input and vocab_size differ")
    return width


def _rope(ropes: dict[str, dict[str, Any]]) -> Values:
    # A proportional rope is the default one with divisors.
    full = ropes[_FULL]
    plain = {"rope_type": "default", "rope_theta": full["rope_theta"]} if full["rope_type"] == "proportional" else full
    return rope_values(plain) | {"rope.freq_base_swa": rope_values(ropes[_SLIDING])["rope.freq_base"]}


def _rope_divisors(config: Any) -> "Tensor":
    import torch

    rope, size = config.rope_parameters[_FULL], _config_of(config, _FULL).head_dim
    divisors = torch.full((size // 2,), _UNROTATED)
    rotated = int(rope.get("partial_rotary_factor", 1) * size // 2)
    divisors[:rotated] = rope.get("factor", 1) if rope["rope_type"] == "proportional" else 1
    return divisors


GEMMA_4 = Family(
    "gemma4", _values, rope_divisors=_rope_divisors, spellings=_SPELLINGS, own_tokenizer="gemma4", shown_tokens=_SHOWN
)
