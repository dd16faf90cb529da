"""Finds modules in a transformers model: its language model, and the layers to quantize or adapt."""

import re
from collections.abc import Iterable
from inspect import signature
from typing import Any


def is_multimodal(config: Any) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def text_modules(model: Any) -> dict[str, Any]:
    """Return the language model's modules by name, without any vision or audio towers."""
    if not is_multimodal(model.config):
        return dict(model.named_modules())
    inside = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def decoder_of(model: Any) -> Any:
    """Return the model without its head. `get_decoder` alone fails where the head is named `decoder`."""
    from transformers import PreTrainedModel

    decoder = model.get_decoder()
    if not hasattr(decoder, "config"):
        return model.base_model
    # Llama 4 gives its language model with the head still on.
    inner = (child for child in decoder.children() if isinstance(child, PreTrainedModel))
    return next(inner, decoder) if hasattr(decoder, "lm_head") else decoder


def fixed_rope_length(config: Any) -> int | None:
    """Return the sequence length beyond which dynamic RoPE or LongRoPE rescales, or None for other RoPE types."""
    # Past this length, the frequencies depend on the batch's longest row, so rows affect each other.
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # Gemma 3 and others have parameters for each type of layer.
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            return int(each.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0))
    return None


def takes(model: Any, argument: str) -> bool:
    return argument in signature(model.forward).parameters


def logits_at(model: Any, inputs: dict[str, Any], places: Any) -> Any:
    """Return the logits at these token positions only, since a long row's full logits would take gigabytes."""
    if takes(model, "logits_to_keep"):
        return model(**inputs, use_cache=False, logits_to_keep=places).logits
    return model(**inputs, use_cache=False).logits[:, places]


def other_modules(model: Any) -> dict[str, Any]:
    inside = text_modules(model)
    return {name: module for name, module in model.named_modules() if name not in inside}


def token_tables(model: Any) -> list[Any]:
    """Return the layers with a row per token: the embedding, the head, and Gemma 4's per-layer embeddings."""
    usual = [model.get_input_embeddings(), model.get_output_embeddings()]
    rows = len(usual[0].weight)
    return usual + [
        module
        for name, module in text_modules(model).items()
        if "token" in name and module not in usual and getattr(module, "num_embeddings", None) == rows
    ]


def is_linear(module: Any) -> bool:
    return any(kind.__name__ == "Linear" for kind in type(module).__mro__) or is_transposed(module)


def is_transposed(module: Any) -> bool:
    """Return whether this is one of GPT-2's linear layers, which store their weight as (inputs, outputs)."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def stays_in_fp32(model: Any, parameter: str, dtype: Any) -> bool:
    """Return whether a parameter, such as a router's, stays in fp32 when the rest are loaded as `dtype`."""
    return any(re.search(part.replace("*", ".*"), parameter) for part in model._get_dtype_plan(dtype))


def quantizable_layers(model: Any) -> set[str]:
    """Return the names of the linear layers that transformers quantizes to 4 bits for QLoRA."""
    # transformers skips subclasses of Linear, tied layers, and layers that are kept in fp32.
    from transformers.quantizers.base import get_keys_to_not_convert
    from transformers.quantizers.quantizers_utils import should_convert_module

    head, spared = model.get_output_embeddings(), list(model._keep_in_fp32_modules or [])
    spared += [] if is_multimodal(model.config) else get_keys_to_not_convert(model)
    return {
        name
        for name, module in text_modules(model).items()
        if type(module).__name__ in ("Linear", "Conv1D") and module is not head and should_convert_module(name, spared)
    }


def adaptable_layers(model: Any) -> list[str]:
    """List the language model's linear layers that LoRA can target."""

    def is_bypassed(name: str) -> bool:
        """Return whether a state-space mixer passes this layer's weight straight to a kernel, bypassing adapters."""
        parent, _, own = name.rpartition(".")
        return own in ("out_proj", "dt_proj") and hasattr(model.get_submodule(parent), "A_log")

    linear = [name for name, module in text_modules(model).items() if is_linear(module)]
    called = delta_net_outputs(linear)
    layers = [name for name in linear if name in called or not is_bypassed(name)]
    # Left out are the layers whose adapters peft could not load under any name.
    tensors = {f"base_model.model.{layer}.lora_A.weight": layer for layer in layers}
    return [tensors[name] for name, saved in loadable_names(model, tensors).items() if saved is not None]


def may_have_delta_net(config: dict[str, Any]) -> bool:
    return "linear_conv_kernel_dim" in config.get("text_config", config)


def delta_net_outputs(layers: Iterable[str]) -> set[str]:
    """Return the `out_proj` names of the Gated DeltaNet blocks whose input projections are among `layers`."""
    return {
        f"{name.rpartition('.')[0]}.out_proj" for name in layers if name.endswith((".in_proj_qkv", ".in_proj_qkvz"))
    }


def loadable_names(model: Any, names: Iterable[str]) -> dict[str, str | None]:
    """Map each adapter tensor's name to an equivalent that peft can load, or to None if there is none."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    # On loading, peft applies transformers' renamings for old checkpoints. A few also match current names, so that
    # `shared_experts.up_proj` becomes `shared_experts..up_proj`, and peft then drops the tensor without an error.
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

    def loaded_as(name: str) -> str:
        return str(rename_source_key(name, rules, [])[0])

    def loadable(name: str) -> str | None:
        # peft itself undoes a renaming that only takes a prefix away.
        if ".lora_" not in name or name.endswith(loaded_as(name)):
            return name
        undone = [rule.reverse_transform() for rule in reversed(rules)]
        older = (rename_source_key(name, each, [])[0] for each in [*([rule] for rule in undone), undone])
        return next((each for each in older if loaded_as(each) == name), None)

    return {name: loadable(name) for name in names}
