"""Loads the base model for the torch backend, in the run's precision and quantization."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import BitsAndBytesConfig

from ftpipe.backends.model_cache import cached_base_model, clear_model_cache
from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.backends.torch.nf4_quantization import four_bit_state, load_in_4_bits, mend_scales_on_cpu, move_parameter
from ftpipe.backends.torch.tensor_ops import DTYPES
from ftpipe.models.experts import Experts, may_have_experts
from ftpipe.models.files import weight_files
from ftpipe.models.layers import is_linear, is_multimodal, other_modules, quantizable_layers, stays_in_fp32
from ftpipe.models.loading import empty_model, grow_embeddings, load_causal_lm, load_config
from ftpipe.models.quantization import is_dequantized_on_loading
from ftpipe.models.vision_tower import trained_modules
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import InputError
from ftpipe.weights.dequantize import StoredTensors

_SHARE_FOR_A_SPARE_BASE = 0.05


def trainable_dtype(job: Job) -> torch.dtype:
    return torch.float32 if job.settings.master_weights else torch.bfloat16


def load_base(job: Job, hardware: TorchDevice) -> tuple[Any, list[int]]:
    """Load the base model, or reuse a cached one, and return it with the ids of any newly added tokens."""
    method, files = job.method, weight_files(job.model_folder)
    # A full fine-tune needs a copy of the base for each trial, which is kept only if it takes little memory.
    has_room = sum(each.stat().st_size for each in files) < hardware.free_bytes() * _SHARE_FOR_A_SPARE_BASE
    if job.kept_as is None or not (method.has_adapter or has_room):
        clear_model_cache()
        return _load(job, hardware)
    four_bits = method.build().quantizes_base and (method.double_quant, method.legacy_experts)
    how = _base_dtype(job), job.device.precision, hardware.device, four_bits, job.trust_remote_code, *job.chat_token_ids
    key = job.kept_as, job.model_folder, how, method.has_adapter, method.vision
    model, added = cached_base_model(key, lambda: _load(job, hardware))
    # An adapter changes the modules, and leaves their weights frozen.
    return deepcopy(model, {id(each): each for each in model.parameters() if method.has_adapter}), added


def _load(job: Job, hardware: TorchDevice) -> tuple[Any, list[int]]:
    dtype, device = DTYPES[job.device.precision], hardware.device
    config = load_config(job.model_name, job.model_folder, job.trust_remote_code)
    for part in filter(None, [config.get_text_config(), getattr(config, "vision_config", None)]):
        _switch_off_dropout(part)
    options: dict[str, Any] = {"dtype": _base_dtype(job)}
    stored_quantization = getattr(config, "quantization_config", None)
    quantizes = job.method.build().quantizes_base
    is_4_bit = quantizes or stored_quantization
    if job.engine.shards_weights:
        # The engine takes the weights from the CPU block by block. In their stored dtype, they stay memory-mapped.
        options["dtype"], device = options["dtype"] if is_4_bit else "auto", torch.device("cpu")
    if is_4_bit:
        hardware.prepare_for_4_bits()
    if device.type != "cpu" or is_4_bit:
        options["device_map"] = {"": device}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        # SDPA has no soft cap.
        options["attn_implementation"] = "eager"
    if stored_quantization:
        stored_quantization["bnb_4bit_compute_dtype"] = dtype
    elif quantizes:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=job.method.double_quant,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=_not_to_quantize(job, config),
        )
    if is_dequantized_on_loading(stored := read_json(job.model_folder / "config.json") or {}):
        # transformers' own dequantizing is wrong where a weight's size is no multiple of the block.
        options |= {"state_dict": StoredTensors(job.model_folder, stored).lazily(), "dtype": _base_dtype(job)}
    if quantizes and not stored_quantization and (job.engine.shards_weights or _has_experts_to_quantize(job, config)):
        model = load_in_4_bits(job, config, hardware.device, device, options.get("attn_implementation"))
    else:
        model = load_causal_lm(job.model_name, job.model_folder, job.trust_remote_code, config, **options)
    if stored_quantization:
        _cast_stored_base(model, dtype)
    if is_quantized(model.get_output_embeddings()):
        raise InputError(f"model.name={job.model_name} has a 4-bit output layer. Name the unquantized model.")
    for module in filter(is_quantized, model.modules()):
        # Else bitsandbytes repacks the weights at the first evaluation, into a form that cannot be trained through.
        module.support_avx512bf16_for_cpu = False
    if is_4_bit and hardware.device.type == "cpu":
        mend_scales_on_cpu(model, dtype)
    trained = {} if job.method.freezes_base else trained_modules(model, job.method.vision)
    for name, module in other_modules(model).items():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(name in trained)
    if job.engine.shards_weights and not is_4_bit:
        _prepare_for_sharding(model, job)
    return model, grow_embeddings(model, job.chat_token_ids)


def move_modules(model: Any, modules: Iterable[nn.Module], job: Job, device: torch.device) -> None:
    """Move these modules' direct parameters and buffers to the device, casting the parameters to the run's dtypes."""
    # A 4-bit base was converted as it was loaded.
    frozen = None if getattr(model, "is_loaded_in_4bit", False) else _base_dtype(job)
    for module in modules:
        for parameter in module.parameters(recurse=False):
            move_parameter(parameter, device, trainable_dtype(job) if parameter.requires_grad else frozen)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _base_dtype(job: Job) -> torch.dtype:
    return DTYPES[job.device.precision] if job.method.freezes_base else trainable_dtype(job)


def _prepare_for_sharding(model: Any, job: Job) -> None:
    """Cast the embeddings and buffers to the run's dtype before sharding."""
    # Left in the dtype of the weight files, values such as Gemma's embedding scale could be rounded.
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data = layer.weight.data.to(_base_dtype(job))
    with init_empty_weights(include_buffers=False):
        exact = type(model)._from_config(deepcopy(model.config), dtype=_base_dtype(job))
    stored = model.state_dict().keys()
    for name, buffer in exact.named_buffers():
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, model.get_buffer(name).to(buffer.dtype) if name in stored else buffer)


def is_quantized(module: nn.Module) -> bool:
    return any(map(four_bit_state, module.parameters(recurse=False)))


def _cast_stored_base(model: Any, dtype: torch.dtype) -> None:
    """Cast a pre-quantized 4-bit model to `dtype`. transformers leaves it in the dtype that it was quantized from."""
    for name, parameter in model.named_parameters():
        if state := getattr(parameter, "quant_state", None):
            state.dtype = dtype
        elif parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if stays_in_fp32(model, name, dtype) else dtype)


def _has_experts_to_quantize(job: Job, config: Any) -> bool:
    if job.method.legacy_experts or not may_have_experts(config.to_dict()):
        return False
    return bool(Experts.of(empty_model(job.model_name, config, job.trust_remote_code)).active)


def _not_to_quantize(job: Job, config: Any) -> list[str] | None:
    """List the linear layers that a multimodal model keeps unquantized, or return None for a text model."""
    if not is_multimodal(config):
        return None
    model = empty_model(job.model_name, config, job.trust_remote_code)
    quantized = quantizable_layers(model)
    return [name for name, module in model.named_modules() if is_linear(module) and name not in quantized]


def _switch_off_dropout(config: Any) -> None:
    """Set every dropout rate in a model's config to zero, since not every attention kernel supports dropout."""
    for name, value in list(getattr(config, "__dict__", {}).items()):
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
