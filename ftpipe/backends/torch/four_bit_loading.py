"""Loading a model into 4 bits one tensor at a time: for experts, which transformers leaves out, and for FSDP."""

from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from ftpipe.backends.job import Job
from ftpipe.backends.torch.experts.four_bit import FourBitStack, move_parameter
from ftpipe.backends.torch.tensors import DTYPES
from ftpipe.models.experts import weights_to_quantize
from ftpipe.models.layers import stays_in_fp32
from ftpipe.models.loading import auto_class, explain_model_failures
from ftpipe.pipeline.files import read_json
from ftpipe.weights.base_weights import BaseWeights


def load_in_4_bits(job: Job, config: Any, device: torch.device, home: torch.device, attention: str | None) -> Any:
    """Quantize on `device`, and keep the result at `home`."""
    dtype = DTYPES[job.device.precision]
    with explain_model_failures(job.model_name):
        stored_config = read_json(job.model_folder / "config.json") or {}
        base = BaseWeights(job.model_name, job.model_folder, stored_config, job.trust_remote_code, [], dtype)
        # Buffers that no file holds, such as the rotary frequencies, are computed here.
        with init_empty_weights(include_buffers=False):
            model = auto_class(config).from_config(
                config, trust_remote_code=job.trust_remote_code, dtype=dtype, attn_implementation=attention
            )
        quantized = weights_to_quantize(model, legacy_experts=job.method.legacy_experts)
        for group in base.groups:
            if group.first_parameter not in base.tensors:
                continue
            for name, tensor in base.read(group).items():
                if name not in quantized:
                    _place(model, base.aliases[name], tensor, dtype, home)
                    continue
                if tensor.dim() == 3:
                    _set(model, name, FourBitStack(tensor, dtype, device, job.method.double_quant).as_parameter())
                else:
                    _quantize_layer(model, name, tensor.T if base.is_transposed(name) else tensor, job, device)
                move_parameter(model.get_parameter(name), home)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            _set(model, name, buffer.to(home))
    # peft picks its layers for 4-bit weights by the first. By the second, Jamba calls a layer instead of reading it.
    model.is_loaded_in_4bit = model.config._is_quantized = True
    return model.eval()


def _place(model: Any, names: list[str], tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Give all of a tied tensor's names one copy of it."""
    blank = model.get_parameter_or_buffer(names[0])
    in_fp32 = blank.is_floating_point() and stays_in_fp32(model, names[0], dtype)
    # A copy, since a stored tensor keeps its whole file mapped.
    tensor = tensor.to(device, torch.float32 if in_fp32 else blank.dtype, copy=True)
    value = nn.Parameter(tensor, requires_grad=False) if isinstance(blank, nn.Parameter) else tensor
    for name in names:
        _set(model, name, value)


def _quantize_layer(model: Any, name: str, weight: Tensor, job: Job, device: torch.device) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    owner, dtype = name.removesuffix(".weight"), DTYPES[job.device.precision]
    options: dict[str, Any] = {"compress_statistics": job.method.double_quant, "quant_type": "nf4"}
    layer = Linear4bit(weight.shape[1], len(weight), False, dtype, device="meta", **options)
    layer.bias = model.get_submodule(owner).bias
    layer.weight = Params4bit(weight.to(dtype).contiguous(), requires_grad=False, module=layer, **options).to(device)
    _set(model, owner, layer)


def _set(model: Any, name: str, value: Any) -> None:
    owner, _, own = name.rpartition(".")
    setattr(model.get_submodule(owner), own, value)
