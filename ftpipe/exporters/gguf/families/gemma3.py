"""Gemma 3."""

from typing import TYPE_CHECKING, Any

from ftpipe.exporters.gguf.families.common import head_size_of, rope_values, sizes
from ftpipe.exporters.gguf.families.family import Family, Unsupported, Values, require

if TYPE_CHECKING:
    from torch import Tensor

_PERIOD, _LOCAL_ROPE = 6, ("default", 10_000)
_LAYERS_OF_THE_LARGEST = 62


def _values(config: Any) -> Values:
    require(config, "attention_bias", False)
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    require(config, "attn_logit_softcapping", None)
    require(config, "use_bidirectional_attention", False)
    is_global = [kind == "full_attention" for kind in config.layer_types]
    if is_global != [layer % _PERIOD == 0 for layer in range(1, len(is_global) + 1)]:
        raise Unsupported("its layer_types are not five sliding layers to each full one")
    local = config.rope_parameters["sliding_attention"]
    if (local["rope_type"], local["rope_theta"]) != _LOCAL_ROPE:
        raise Unsupported(f"its sliding layers' rope is {local}")
    values = sizes(config, config.intermediate_size)
    values |= rope_values(config.rope_parameters["full_attention"], ("linear",))
    if config.final_logit_softcapping:
        values["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return values | {"attention.sliding_window": config.sliding_window}


def _arranged(config: Any, kind: str, tensor: "Tensor") -> "Tensor":
    if not kind.endswith("norm"):
        return tensor
    # Stored less one.
    return (tensor.float() + 1) * (_query_scale(config) if kind == "attn_q_norm" else 1)


def _query_scale(config: Any) -> float:
    """Return the factor that corrects the attention's scale, which llama.cpp infers from the model's size."""
    is_largest = config.num_hidden_layers == _LAYERS_OF_THE_LARGEST
    assumed = config.hidden_size // config.num_attention_heads if is_largest else head_size_of(config)
    return float((assumed / config.query_pre_attn_scalar) ** 0.5)


GEMMA_3 = Family("gemma3", _values, _arranged)
