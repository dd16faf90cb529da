"""Inspects a loaded model for the run's banner and record: its real dtypes, quantization and trainable layers."""

from collections import Counter
from contextlib import AbstractContextManager
from copy import copy
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper

from ftpipe.backends.torch.four_bit import four_bit_state
from ftpipe.backends.torch.tensors import DTYPES, full_shape
from ftpipe.models.experts import Experts
from ftpipe.models.layers import text_modules

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def observed_info(model: Any, device: torch.device, autocast: AbstractContextManager[Any]) -> dict[str, Any]:
    # peft keeps the frozen original of a module that is trained in full.
    parameters = [each for name, each in model.named_parameters() if ".original_module." not in name]
    states = [state for each in parameters if (state := four_bit_state(each))]
    sizes: Counter[torch.dtype] = Counter()
    for each in parameters:
        if each.is_floating_point() and not four_bit_state(each):
            sizes[each.dtype] += full_shape(each).numel()
    weights = sizes.most_common(1)[0][0]
    with autocast:
        sample = torch.ones(1, 1, dtype=weights, device=device)
        arithmetic = (sample @ sample).dtype
    quantization = states[0].quant_type + (", double quantization" if states[0].nested else "") if states else None
    in_4_bits = sum(state.shape.numel() for state in states)
    return {
        "device": sample.device.type,
        "weights": _DTYPE_NAMES.get(weights, str(weights)),
        "arithmetic": _DTYPE_NAMES.get(arithmetic, str(arithmetic)),
        "quantization": quantization,
        "parameters": sizes.total() + in_4_bits,
        "four_bit_parameters": in_4_bits,
        "trainable_parameters": sum(full_shape(each).numel() for each in parameters if each.requires_grad),
        **_adapters(model),
        "unpacks_4_bits_wrongly": device.type == "cpu" and _unpacks_wrongly(parameters),
    }


def _unpacks_wrongly(parameters: list[Any]) -> bool:
    """Test for a bitsandbytes bug: with AVX-512, a block of 4-bit weights that spans two rows gets a wrong scale."""
    states = filter(None, (getattr(each, "quant_state", None) for each in parameters))
    for state in {each.shape: each for each in states if each.shape[-1] % each.blocksize}.values():
        from bitsandbytes.functional import dequantize_4bit

        as_one_row = copy(state)
        as_one_row.shape = torch.Size([1, as_one_row.shape.numel()])
        # Any codes show the bug, and under FSDP the weight's real codes are sharded.
        codes = torch.full(((as_one_row.shape.numel() + 1) // 2, 1), 0xF0, dtype=torch.uint8)
        usual, right = (dequantize_4bit(codes, each).flatten() for each in (state, as_one_row))
        if not torch.allclose(usual, right, rtol=0.02):
            return True
    return False


def _adapters(model: Any) -> dict[str, Any]:
    """Describe the LoRA adapter: which layer names and blocks it covers, and the ranks of any routed experts."""
    adapted = {name: module for name, module in text_modules(model).items() if isinstance(module, LoraLayer)}
    if not adapted:
        return {}
    experts = Experts.of(model)
    routed = {name for name, module in adapted.items() if isinstance(module, ParamWrapper) or name in experts.layers}
    blocks = {next(int(part) for part in name.split(".") if part.isdigit()) for name in adapted}
    return {
        "adapted_layers": list(dict.fromkeys(name.rpartition(".")[2] for name in adapted if name not in routed)),
        "adapted_blocks": sorted(blocks),
        **(_experts(model, experts, [adapted[name] for name in routed]) if experts.active else {}),
    }


def _experts(model: Any, experts: Experts, adapters: list[Any]) -> dict[str, Any]:
    stacks = [model.get_parameter(name) for name in experts.stacks]
    return {
        "expert_ranks": sorted({each.r["default"] for each in adapters}),
        "adapted_stacks": sorted({each.parameter_name for each in adapters if isinstance(each, ParamWrapper)}),
        "stacks_train_in_full": any(each.requires_grad for each in stacks),
        "stacks_in_4_bits": any(map(four_bit_state, stacks)),
    }
