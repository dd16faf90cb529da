"""NF4 quantization that transformers lacks: for stacked experts, and one tensor at a time for FSDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.tensor_ops import DTYPES
from ftpipe.models.experts import QUANTIZATION_BLOCK, weights_to_quantize
from ftpipe.models.layers import stays_in_fp32
from ftpipe.models.loading import auto_class, explain_model_failures
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.dequantize import unpack_4bit

# Double quantization stores one second-level scale for this many scales.
_SCALES_BLOCK = 256
# The fewest weights that bitsandbytes gives a scale of their own.
_SMALLEST_BLOCK = 32


class FourBitStack:
    """A 3D tensor of expert weights in NF4. Each expert is quantized separately, so any slice can be unpacked alone."""

    def __init__(self, stack: Tensor, dtype: torch.dtype, device: torch.device, double_quant: bool) -> None:
        from bitsandbytes.functional import quantize_4bit

        self.shape, self.nested, self.quant_type = stack.shape, double_quant, "nf4"
        self.packed = torch.empty(len(stack), stack[0].numel() // 2, dtype=torch.uint8, device=device)
        states = []
        for expert, row in zip(stack, self.packed, strict=True):
            blocks = expert.to(device, dtype).reshape(-1, QUANTIZATION_BLOCK)
            packed, state = quantize_4bit(
                blocks, blocksize=QUANTIZATION_BLOCK, quant_type="nf4", compress_statistics=double_quant
            )
            row.copy_(packed.flatten())
            states.append(state)
        self._code, self._scales = states[0].code, torch.stack([state.absmax for state in states])
        if double_quant:
            self._scales = functional.pad(self._scales, (0, -self._scales.shape[1] % _SCALES_BLOCK))
            self._outer_code = states[0].state2.code
            self._outer_scales = torch.stack([state.state2.absmax for state in states])
            self._offsets = torch.stack([state.offset for state in states])

    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        packed, scales = self.packed[experts], self._scales[experts]
        blocks = packed.shape[1] * 2 // QUANTIZATION_BLOCK
        if self.nested:
            outer = self._outer_scales[experts].flatten()
            state = QuantState(outer, code=self._outer_code, blocksize=_SCALES_BLOCK, dtype=torch.float32)
            scales = dequantize_blockwise(scales, state).view_as(scales)[:, :blocks] + self._offsets[experts, None]
        shape = torch.Size([len(packed) * blocks, QUANTIZATION_BLOCK])
        state = QuantState(scales.flatten(), shape, self._code, QUANTIZATION_BLOCK, self.quant_type, dtype)
        unpacked: Tensor = dequantize_4bit(packed.view(-1, 1), state)
        return unpacked.view(len(packed), *self.shape[1:])

    def as_parameter(self) -> nn.Parameter:
        parameter: Any = nn.Parameter(self.packed, requires_grad=False)
        parameter.four_bit = self
        return parameter


def four_bit_state(parameter: Tensor) -> Any:
    """Return a 4-bit parameter's quantization state (a `QuantState` or `FourBitStack`), or None if not 4-bit."""
    return getattr(parameter, "quant_state", None) or getattr(parameter, "four_bit", None)


def mend_scales_on_cpu(model: nn.Module, dtype: torch.dtype) -> None:
    """Store anew, with the same values, the 4-bit layers that this CPU would unpack with the wrong scales."""
    from bitsandbytes.functional import dequantize_4bit, dequantize_blockwise

    layer: Any
    for name, layer in list(model.named_modules()):
        weight: Any = getattr(layer, "weight", None)
        state = getattr(weight, "quant_state", None)
        if state is None or state.shape[-1] % state.blocksize == 0:
            continue
        # In bitsandbytes 0.50, the AVX-512 kernel fails where a block spans two rows.
        if torch.equal(dequantize_4bit(weight.data, state), values := unpack_4bit(weight.data, state)):
            continue
        if state.shape[-1] % _SMALLEST_BLOCK:
            unpacked: Any = nn.Linear(layer.in_features, layer.out_features, device="meta")
            unpacked.weight, unpacked.bias = nn.Parameter(values.to(dtype), requires_grad=False), layer.bias
            model.set_submodule(name, unpacked)
            continue
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        state.absmax = scales.float().repeat_interleave(state.blocksize // _SMALLEST_BLOCK)
        state.blocksize, state.nested, state.state2, state.offset = _SMALLEST_BLOCK, False, None, None


def move_parameter(parameter: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Move a parameter to a device in place, along with its quantization scales if it is 4-bit."""
    parameter.data = parameter.data.to(device, dtype)
    if state := getattr(parameter, "quant_state", None):
        state.to(device)
    elif stack := getattr(parameter, "four_bit", None):
        stack.packed = parameter.data
        vars(stack).update({name: each.to(device) for name, each in vars(stack).items() if isinstance(each, Tensor)})


@contextmanager
def unpacked_shapes(model: nn.Module) -> Iterator[None]:
    """Temporarily give 4-bit expert weights their full shapes, without allocating, so peft can size its adapters."""
    stacks = {each: state for each in model.parameters() if (state := getattr(each, "four_bit", None))}
    try:
        for parameter, state in stacks.items():
            parameter.data = torch.zeros((), device=parameter.device).expand(state.shape)
        yield
    finally:
        for parameter, state in stacks.items():
            parameter.data = state.packed


def load_in_4_bits(job: Job, config: Any, device: torch.device, home: torch.device, attention: str | None) -> Any:
    """Load a model one tensor at a time, quantizing to NF4 on `device` and keeping the result on device `home`."""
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
    # `is_loaded_in_4bit` makes peft use 4-bit layers. `_is_quantized` makes Jamba call a layer, not read it.
    model.is_loaded_in_4bit = model.config._is_quantized = True
    return model.eval()


def _place(model: Any, names: list[str], tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Put one unquantized tensor into the model under each of `names`, so that tied weights stay tied."""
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
