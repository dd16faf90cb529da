"""The model families that can be written as GGUF: each one's metadata keys, and how its tensors are laid out.

Cached runs import this module, so torch is imported inside the functions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# The GGUF file's metadata. Its keys here lack their prefix, which is the family's name.
Values = dict[str, int | float | str | list[int] | list[bool]]


class Unsupported(Exception):
    """Raised when a model cannot be written as GGUF. The message names the unsupported part."""


@dataclass(frozen=True)
class Family:
    """The rules for writing one model architecture as GGUF: its metadata and its tensor layout."""

    # llama.cpp's name for it.
    name: str
    # Returns the metadata, and refuses any option that llama.cpp would compute differently.
    values: Callable[[Any], Values]
    # Lays a tensor out for llama.cpp, given its kind, such as attn_q. It may be a meta tensor.
    arranged: Callable[[Any, str, "Tensor"], "Tensor"] = lambda config, kind, tensor: tensor
    # Returns a divisor for each rotary frequency, for a rope scaling that the metadata cannot express.
    rope_divisors: Callable[[Any], "Tensor | None"] = lambda config: None
    # Ends of parameter names, with how the gguf package's map spells them. Several spellings share the rows evenly.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A tokenizer that llama.cpp has for this family alone: SentencePiece's pieces, merged by rank, always after BOS.
    own_tokenizer: str | None = None
    # Special tokens by which llama.cpp and Ollama find thoughts and calls, so that they must stay in an answer's text.
    shown_tokens: tuple[str, ...] = ()


def _require(config: Any, key: str, usual: Any) -> None:
    value = getattr(config, key, None)
    if (value or None) != (usual or None):
        raise Unsupported(f"its config has {key}={value}")


_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_PLAIN_ROPE_KEYS = ("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings")


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _sizes(config: Any, mlp_size: int | list[int]) -> Values:
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": mlp_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": _head_size(config),
    }


def _experts(config: Any, active: int) -> Values:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": active,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def _rope_values(rope: dict[str, Any], scalings: tuple[str, ...] = ()) -> Values:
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


def _within_window(config: Any) -> Values:
    """Limit the context length to the sliding window, for families where llama.cpp has no sliding attention."""
    window = config.sliding_window
    return {"context_length": min(window, config.max_position_embeddings)} if window else {}


def _llama_values(config: Any) -> Values:
    _require(config, "hidden_act", "silu")
    return _sizes(config, config.intermediate_size) | _rope_values(config.rope_parameters, ("linear", "yarn", "llama3"))


def _llama_tensor(config: Any, kind: str, tensor: "Tensor") -> "Tensor":
    if kind not in ("attn_q", "attn_k"):
        return tensor
    # transformers rotates each row of a head's first half with one of its second; llama.cpp rotates neighbours.
    return tensor.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).reshape(tensor.shape)


def _llama_rope_divisors(config: Any) -> "Tensor | None":
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    size = _head_size(config)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors: Tensor = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size) / scaled
    return divisors


# Ollama, and llama.cpp for Qwen 3, read the experts' gate and up projections only as two tensors.
_SPLIT_EXPERTS = {
    "experts.gate_up_proj": ("experts.gate_proj.weight", "experts.up_proj.weight"),
    "experts.down_proj": ("experts.down_proj.weight",),
}


def _qwen_values(config: Any) -> Values:
    _require(config, "hidden_act", "silu")
    rope = _rope_values(config.rope_parameters, ("linear", "yarn"))
    slides = _SLIDING in (getattr(config, "layer_types", None) or [])
    return _sizes(config, config.intermediate_size) | rope | (_within_window(config) if slides else {})


def _qwen2_values(config: Any) -> Values:
    if _head_size(config) * config.num_attention_heads != config.hidden_size:
        raise Unsupported(f"its config has head_dim={_head_size(config)}")
    return _qwen_values(config)


def _qwen3_values(config: Any) -> Values:
    _require(config, "attention_bias", False)
    return _qwen_values(config)


def _qwen3_moe_values(config: Any) -> Values:
    # llama.cpp gives every layer experts, and makes the chosen ones' weights sum to one.
    _require(config, "mlp_only_layers", None)
    _require(config, "decoder_sparse_step", 1)
    _require(config, "norm_topk_prob", True)
    return _qwen3_values(config) | _within_window(config) | _experts(config, config.num_experts_per_tok)


_QWEN3_5_SPELLINGS = {"dt_bias": ("dt_proj.bias",), **_SPLIT_EXPERTS}
_MROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
_BY_VALUE_HEAD = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt")


def _qwen3_5_values(config: Any) -> Values:
    return _sizes(config, config.intermediate_size) | _qwen3_5_attention(config)


def _qwen3_5_moe_values(config: Any) -> Values:
    shared = config.shared_expert_intermediate_size
    routed = _experts(config, config.num_experts_per_tok) | {"expert_shared_feed_forward_length": shared}
    return _sizes(config, shared) | _qwen3_5_attention(config) | routed


def _qwen3_5_attention(config: Any) -> Values:
    _require(config, "hidden_act", "silu")
    _require(config, "attention_bias", False)
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise Unsupported("its linear_key_head_dim and linear_value_head_dim differ")
    return _qwen3_5_rope(config) | {
        "full_attention_interval": _full_attention_interval(config.layer_types),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _full_attention_interval(layer_types: list[str]) -> int:
    full = [layer for layer, kind in enumerate(layer_types, 1) if kind == _FULL]
    if not full or full[0] == 1 or full != list(range(full[0], len(layer_types) + 1, full[0])):
        raise Unsupported("its layer_types are not equal runs of linear layers, each before a full one")
    return full[0]


def _qwen3_5_rope(config: Any) -> Values:
    rope = config.rope_parameters
    pairs = int(_head_size(config) * rope.get("partial_rotary_factor", 1)) // 2
    return _rope_values({key: rope[key] for key in rope if key not in _MROPE_KEYS}, ("linear", "yarn")) | {
        "rope.dimension_count": 2 * pairs,
        # Text has one position for all three axes. With uneven sections, llama.cpp would leave some pairs unrotated.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "rope.mrope_interleaved": True,
    }


def _qwen3_5_tensor(config: Any, kind: str, tensor: "Tensor") -> "Tensor":
    import torch

    if kind.endswith("norm") and kind != "ssm_norm":
        # transformers stores these weights minus one.
        return tensor.float() + 1
    if kind in ("attn_qkv", "ssm_conv1d"):
        rows, first_value = tensor.flatten(1), 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([rows[:first_value], _tiled(config, rows[first_value:])])
    if kind == "ssm_out":
        return _tiled(config, tensor.T).T
    if kind == "ssm_a":
        return _tiled(config, -tensor.float().exp())
    if kind == "ffn_gate_inp_shexp":
        return tensor.flatten()
    return _tiled(config, tensor) if kind in _BY_VALUE_HEAD else tensor


def _tiled(config: Any, rows: "Tensor") -> "Tensor":
    """Reorder value heads from transformers' order (grouped by key head) to llama.cpp's (cycling through key heads)."""
    keys = config.linear_num_key_heads
    return rows.unflatten(0, (keys, config.linear_num_value_heads // keys, -1)).transpose(0, 1).reshape(rows.shape)


_GEMMA3_PERIOD, _GEMMA3_LOCAL_ROPE = 6, ("default", 10_000)
_GEMMA3_27B_LAYERS = 62


def _gemma3_values(config: Any) -> Values:
    _require(config, "attention_bias", False)
    _require(config, "hidden_activation", "gelu_pytorch_tanh")
    _require(config, "attn_logit_softcapping", None)
    _require(config, "use_bidirectional_attention", False)
    is_global = [kind == _FULL for kind in config.layer_types]
    if is_global != [layer % _GEMMA3_PERIOD == 0 for layer in range(1, len(is_global) + 1)]:
        raise Unsupported("its layer_types are not five sliding layers to each full one")
    local = config.rope_parameters[_SLIDING]
    if (local["rope_type"], local["rope_theta"]) != _GEMMA3_LOCAL_ROPE:
        raise Unsupported(f"its sliding layers' rope is {local}")
    values = _sizes(config, config.intermediate_size)
    values |= _rope_values(config.rope_parameters[_FULL], ("linear",))
    if config.final_logit_softcapping:
        values["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return values | {"attention.sliding_window": config.sliding_window}


def _gemma3_tensor(config: Any, kind: str, tensor: "Tensor") -> "Tensor":
    if not kind.endswith("norm"):
        return tensor
    # transformers stores these weights minus one.
    return (tensor.float() + 1) * (_gemma3_query_scale(config) if kind == "attn_q_norm" else 1)


def _gemma3_query_scale(config: Any) -> float:
    """Return the factor that corrects for llama.cpp guessing Gemma 3's attention scale from the model's size."""
    is_largest = config.num_hidden_layers == _GEMMA3_27B_LAYERS
    assumed = config.hidden_size // config.num_attention_heads if is_largest else _head_size(config)
    return float((assumed / config.query_pre_attn_scalar) ** 0.5)


# Dividing a frequency by this leaves its pair unrotated.
_UNROTATED = 1e30
_GEMMA4_SPELLINGS = {
    "layer_scalar": ("layer_scalar.weight",),
    "experts.gate_up_proj": ("experts.gate_up_proj.weight",),
    "experts.down_proj": ("experts.down_proj.weight",),
    "router.scale": ("router.proj.scale",),
    "router.per_expert_scale": ("experts.down_proj.scale",),
}
_GEMMA4_SHOWN_TOKENS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def _gemma4_values(config: Any) -> Values:
    _require(config, "attention_bias", False)
    _require(config, "hidden_activation", "gelu_pytorch_tanh")
    if config.use_bidirectional_attention == "all":
        raise Unsupported("its config has use_bidirectional_attention=all")
    sliding, full = _layer_config(config, _SLIDING), _layer_config(config, _FULL)
    first_shared, layers = _first_shared_kv_layer(config), range(config.num_hidden_layers)
    widening = 2 if config.use_double_wide_mlp else 1
    widths = [config.intermediate_size * (widening if n >= first_shared else 1) for n in layers]
    has_experts = getattr(config, "enable_moe_block", False)
    return {
        **_sizes(full, widths),
        **_gemma4_rope(config.rope_parameters),
        **(_experts(config, config.top_k_experts) if has_experts else {}),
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


def _layer_config(config: Any, kind: str) -> Any:
    """Return the config of Gemma 4's sliding-window or full-attention layers, whose head sizes and counts differ."""
    layers = [config.per_layer_config[layer] for layer, own in enumerate(config.layer_types) if own == kind]
    if len({(each.head_dim, each.num_key_value_heads) for each in layers}) != 1:
        raise Unsupported(f"its {kind} layers differ in their heads" if layers else f"it has no {kind} layer")
    return layers[0]


def _first_shared_kv_layer(config: Any) -> int:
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


def _gemma4_rope(ropes: dict[str, dict[str, Any]]) -> Values:
    # A proportional rope is the default one with divisors.
    full = ropes[_FULL]
    plain = {"rope_type": "default", "rope_theta": full["rope_theta"]} if full["rope_type"] == "proportional" else full
    return _rope_values(plain) | {"rope.freq_base_swa": _rope_values(ropes[_SLIDING])["rope.freq_base"]}


def _gemma4_rope_divisors(config: Any) -> "Tensor":
    import torch

    rope, size = config.rope_parameters[_FULL], _layer_config(config, _FULL).head_dim
    divisors = torch.full((size // 2,), _UNROTATED)
    rotated = int(rope.get("partial_rotary_factor", 1) * size // 2)
    divisors[:rotated] = rope.get("factor", 1) if rope["rope_type"] == "proportional" else 1
    return divisors


_LLAMA = Family("llama", _llama_values, _llama_tensor, _llama_rope_divisors)
_GEMMA_4 = Family(
    "gemma4",
    _gemma4_values,
    rope_divisors=_gemma4_rope_divisors,
    spellings=_GEMMA4_SPELLINGS,
    own_tokenizer="gemma4",
    shown_tokens=_GEMMA4_SHOWN_TOKENS,
)
# By the language model's `model_type`.
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, values=lambda config: _llama_values(config) | _within_window(config)),
    "qwen2": Family("qwen2", _qwen2_values),
    "qwen3": Family("qwen3", _qwen3_values),
    "qwen3_moe": Family("qwen3moe", _qwen3_moe_values, spellings=_SPLIT_EXPERTS),
    "qwen3_5_text": Family("qwen35", _qwen3_5_values, _qwen3_5_tensor, spellings=_QWEN3_5_SPELLINGS),
    "qwen3_5_moe_text": Family("qwen35moe", _qwen3_5_moe_values, _qwen3_5_tensor, spellings=_QWEN3_5_SPELLINGS),
    "gemma3_text": Family("gemma3", _gemma3_values, _gemma3_tensor),
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
}
# Multimodal models whose language model runs alone, unchanged.
_WRAPPERS = ("mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified")
_IN_WORDS = "Llama, Mistral, Qwen 2, 3 or 3.5, or Gemma 3 or 4"


@dataclass(frozen=True)
class Architecture:
    family: Family
    # The language model's config.
    config: Any
    values: Values


def architecture_of(whole: Any) -> Architecture:
    config = whole.get_text_config()
    if config.model_type not in _FAMILIES or whole.model_type not in (config.model_type, *_WRAPPERS):
        raise Unsupported(f"its family is {whole.model_type}, not {_IN_WORDS}")
    family = _FAMILIES[config.model_type]
    return Architecture(family, config, family.values(config))


def family_of(config: dict[str, Any]) -> Family | None:
    """Return the GGUF conversion rules for the architecture in a config.json, without importing transformers."""
    own = config.get("model_type", "")
    return _FAMILIES.get((config.get("text_config") or {}).get("model_type", own)) or _FAMILIES.get(f"{own}_text")
