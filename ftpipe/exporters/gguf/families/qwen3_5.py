"""Qwen 3.5, dense or with experts. Most of its layers have linear attention, by the gated delta rule."""

from typing import TYPE_CHECKING, Any

from ftpipe.exporters.gguf.families.common import experts, head_size_of, rope_values, sizes
from ftpipe.exporters.gguf.families.family import Family, Unsupported, Values, require
from ftpipe.exporters.gguf.families.qwen import EXPERTS_APART

if TYPE_CHECKING:
    from torch import Tensor

_SPELLINGS = {"dt_bias": ("dt_proj.bias",), **EXPERTS_APART}
_OWN_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
_BY_VALUE_HEAD = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt")


def _dense(config: Any) -> Values:
    return sizes(config, config.intermediate_size) | _attention(config)


def _with_experts(config: Any) -> Values:
    shared = config.shared_expert_intermediate_size
    routed = experts(config, config.num_experts_per_tok) | {"expert_shared_feed_forward_length": shared}
    return sizes(config, shared) | _attention(config) | routed


def _attention(config: Any) -> Values:
    require(config, "hidden_act", "silu")
    require(config, "attention_bias", False)
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise Unsupported("its linear_key_head_dim and linear_value_head_dim differ")
    return _rope(config) | {
        "full_attention_interval": _interval(config.layer_types),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _interval(layer_types: list[str]) -> int:
    full = [layer for layer, kind in enumerate(layer_types, 1) if kind == "full_attention"]
    if not full or full[0] == 1 or full != list(range(full[0], len(layer_types) + 1, full[0])):
        raise Unsupported("its layer_types are not equal runs of linear layers, each before a full one")
    return full[0]


def _rope(config: Any) -> Values:
    rope = config.rope_parameters
    pairs = int(head_size_of(config) * rope.get("partial_rotary_factor", 1)) // 2
    return rope_values({key: rope[key] for key in rope if key not in _OWN_ROPE_KEYS}, ("linear", "yarn")) | {
        "rope.dimension_count": 2 * pairs,
        # Text has one position for all three axes. With uneven sections, llama.cpp would leave some pairs unrotated.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "rope.mrope_interleaved": True,
    }


def _arranged(config: Any, kind: str, tensor: "Tensor") -> "Tensor":
    import torch

    if kind.endswith("norm") and kind != "ssm_norm":
        # Stored less one.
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
    """Reorder the value heads. transformers keeps those of one key head together; llama.cpp cycles the key heads."""
    keys = config.linear_num_key_heads
    return rows.unflatten(0, (keys, config.linear_num_value_heads // keys, -1)).transpose(0, 1).reshape(rows.shape)


QWEN_3_5 = Family("qwen35", _dense, _arranged, spellings=_SPELLINGS)
QWEN_3_5_MOE = Family("qwen35moe", _with_experts, _arranged, spellings=_SPELLINGS)
