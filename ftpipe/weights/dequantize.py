"""Reads tensors from safetensors files one at a time, and dequantizes NF4, MLX 4-bit, FP8 and MXFP4 weights."""

import json
import math
import re
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ftpipe.models.files import weight_files
from ftpipe.models.quantization import four_bit_format, fp8_block, quantization_of, scaled_format
from ftpipe.pipeline.errors import InputError

# The group sizes that the MLX backend tries, in the same order.
_MLX_GROUP_SIZES = 64, 32
# What FP8 checkpoints keep beside a layer for quantizing its inputs and the KV cache, which training does not do.
_FOR_SERVING = re.compile(r"[._](activation_scale|input_scale|input_scale_ub|qscale_act)$|attn\.(k|v|kv)_scale$")
# E2M1: a sign, two bits of exponent and one of mantissa.
_FP4_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_FP4 = [*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)]
_EXPONENT_BIAS = 127


class TensorFiles:
    """The tensors of some safetensors files, exactly as they are stored."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        # As safetensors names them.
        self.types: dict[str, str] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                names = file.keys()
                self._paths |= dict.fromkeys(names, path)
                self.shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in names}
                self.types |= {name: file.get_slice(name).get_dtype() for name in names}

    def read(self, name: str) -> Tensor:
        # Opened anew each time: an open file is mapped, and would keep all that was read from it in memory.
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


class StoredTensors:
    """Reads a model folder's weights by name, dequantizing any that are stored quantized."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._files = TensorFiles(weight_files(folder))
        self._folder, self._settings = folder, quantization_of(config)
        self._format = four_bit_format(config) or scaled_format(config)
        self.shapes = dict(self._files.shapes)
        # Each 4-bit weight, with the names of the tensors that hold its scales.
        self.packed: dict[str, list[str]] = {}
        # Each FP8 weight, with the name of its scales and the size of the blocks that share one.
        self._fp8: dict[str, tuple[str, list[int]]] = {}
        self._mxfp4: set[str] = set()
        if self._format == "FP8":
            self._find_fp8(fp8_block(config))
        elif self._format == "MXFP4":
            self._find_mxfp4()
        elif self._format == "bitsandbytes":
            self._find_bitsandbytes()
        elif self._format == "mlx":
            self._find_mlx()
        for part in (part for parts in self.packed.values() for part in parts):
            del self.shapes[part]

    def read(self, name: str) -> Tensor:
        if name in self._mxfp4:
            return unpack_mxfp4(self._files.read(f"{name}_blocks"), self._files.read(f"{name}_scales"))
        tensor = self._files.read(name)
        if name in self._fp8:
            scales, blocks = self._fp8[name]
            return unpack_fp8(tensor, self._files.read(scales), blocks)
        if name not in self.packed:
            return tensor
        parts = {part: self._files.read(part) for part in self.packed[name]}
        if self._format == "mlx":
            return _unpack_mlx(tensor, *parts.values(), columns=self.shapes[name][-1])
        from bitsandbytes.functional import QuantState

        state = QuantState.from_dict(parts, tensor.device)
        state.dtype = torch.float32
        return unpack_4bit(tensor, state).reshape(self.shapes[name])

    def lazily(self) -> dict[str, Any]:
        """Return a state dict for `from_pretrained`, whose tensors are read only when it asks for each."""
        return {name: _LazyTensor(self, name) for name in self.shapes}

    def _find_fp8(self, block: list[int]) -> None:
        types = self._files.types
        for name in [name for name, kind in types.items() if kind in ("F8_E4M3", "F8_E5M2", "I8")]:
            layer = name.removesuffix(".weight")
            spellings = f"{name}_scale_inv", f"{name}_scale", f"{layer}.scale", f"{layer}.qscale_weight"
            scales = next((each for each in spellings if each in self.shapes), None)
            if scales is None:
                raise self._damaged(name, f"has no scales, such as {spellings[0]}")
            if types[name] == "I8":
                self.shapes[name] = (*self.shapes[name][:-1], self.shapes[name][-1] * 2)
            grid = self.shapes.pop(scales)
            if not (blocks := blocks_of(self.shapes[name], grid, block)):
                raise self._damaged(name, f"has the shape {[*self.shapes[name]]}, and its scales {[*grid]}")
            self._fp8[name] = scales, blocks
        self.shapes = {name: shape for name, shape in self.shapes.items() if not _FOR_SERVING.search(name)}

    def _find_mxfp4(self) -> None:
        for name in [name.removesuffix("_blocks") for name in self.shapes if name.endswith("_blocks")]:
            shape = self.shapes.pop(f"{name}_blocks")
            if len(shape) != 4 or self.shapes.pop(f"{name}_scales", None) != shape[:-1]:
                raise self._damaged(f"{name}_blocks", f"has no {name}_scales with a scale for each block")
            experts, outputs, count, width = shape
            self.shapes[name] = experts, count * width * 2, outputs
            self._mxfp4.add(name)

    def _damaged(self, name: str, fault: str) -> InputError:
        return InputError(
            f"The {self._format} weights in {self._folder} cannot be dequantized: {name} {fault}. "
            "Download the model again, or name the unquantized one."
        )

    def _find_bitsandbytes(self) -> None:
        for state in [name for name in self.shapes if ".quant_state.bitsandbytes__" in name]:
            name = state.partition(".quant_state.")[0]
            scales = [f"{name}.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")]
            self.packed[name] = [state, *(part for part in scales if part in self.shapes)]
            self.shapes[name] = tuple(json.loads(self._files.read(state).numpy().tobytes())["shape"])

    def _find_mlx(self) -> None:
        for layer in [name.removesuffix(".scales") for name in self.shapes if name.endswith(".scales")]:
            own = self._settings.get(layer)
            group_size = {**self._settings, **(own if isinstance(own, dict) else {})}["group_size"]
            *rows, groups = self.shapes[f"{layer}.scales"]
            self.packed[f"{layer}.weight"] = [f"{layer}.scales", f"{layer}.biases"]
            self.shapes[f"{layer}.weight"] = (*rows, groups * group_size)


class _LazyTensor:
    """Stands in for a safetensors slice: the tensor is read and dequantized when it is indexed."""

    def __init__(self, stored: StoredTensors, name: str) -> None:
        self._stored, self._name = stored, name

    def __getitem__(self, index: Any) -> Tensor:
        return self._stored.read(self._name)[index]


def through_nf4(weight: Tensor, double_quant: bool) -> Tensor:
    """Quantize an (outputs, inputs) weight to NF4 and back, as QLoRA sees it."""
    from bitsandbytes.functional import quantize_4bit

    return unpack_4bit(*quantize_4bit(weight.contiguous(), quant_type="nf4", compress_statistics=double_quant))


def unpack_4bit(packed: Tensor, state: Any) -> Tensor:
    """Dequantize a bitsandbytes weight, also where a block of it spans two rows."""
    from bitsandbytes.functional import dequantize_4bit

    # The AVX-512 kernel takes the wrong scale for such a block, and a single row has none.
    spans_rows, flat = state.shape[-1] % state.blocksize, copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    unpacked: Tensor = dequantize_4bit(packed, flat if spans_rows else state)
    return unpacked.reshape(state.shape)


def through_affine(weight: Tensor) -> Tensor:
    """Quantize a weight to MLX's 4 bits and back, or return it unchanged if no group size divides its width."""
    import mlx.core as mx

    size = next((size for size in _MLX_GROUP_SIZES if weight.shape[1] % size == 0), None)
    if size is None:
        return weight
    values = mx.array(weight.float().numpy()).astype(getattr(mx, str(weight.dtype).removeprefix("torch.")))
    packed, scales, biases = mx.quantize(values, group_size=size, bits=4)
    unpacked = mx.dequantize(packed, scales.astype(mx.float32), biases.astype(mx.float32), group_size=size, bits=4)
    return torch.from_numpy(np.array(unpacked))


def _unpack_mlx(packed: Tensor, scales: Tensor, biases: Tensor, *, columns: int) -> Tensor:
    """Dequantize an MLX weight, whose rows are packed little-endian. The bit width can differ between layers."""
    bits = packed.shape[-1] * 32 // columns
    # Each `bits` bytes hold eight values.
    octets = packed.view(torch.uint8).unflatten(-1, (-1, bits))
    values = []
    for byte, shift in (divmod(place * bits, 8) for place in range(8)):
        value = octets[..., byte] >> shift
        if shift + bits > 8:
            value |= octets[..., byte + 1] << (8 - shift)
        values.append(value & (2**bits - 1))
    groups = torch.stack(values, -1).view(*scales.shape, -1).float()
    return groups.mul_(scales[..., None]).add_(biases[..., None]).flatten(-2)


def blocks_of(shape: Sequence[int], grid: Sequence[int], block: Sequence[int]) -> list[int] | None:
    """Return a weight's quantization block size per axis, or None if the scales' shape `grid` does not fit."""
    if len(grid) > len(shape):
        return list(shape) if math.prod(grid) == 1 else None
    grid = [*grid, *[1] * (len(shape) - len(grid))]
    # Try the config's block size first: if the last block is partial, the size cannot be inferred from `grid`.
    stated = [*[1] * (len(shape) - len(block)), *block][-len(shape) :]
    if [math.ceil(size / each) for size, each in zip(shape, stated, strict=True)] == grid:
        return stated
    if any(not count or size % count for size, count in zip(shape, grid, strict=True)):
        return None
    return [size // count for size, count in zip(shape, grid, strict=True)]


def unpack_fp8(stored: Tensor, scales: Tensor, blocks: Sequence[int]) -> Tensor:
    """Dequantize a block-scaled FP8 (or packed FP4) weight to fp32."""
    # Some FP8 checkpoints store their experts as FP4 values, two in each byte.
    values = stored.float() if stored.is_floating_point() else _fp4_values(stored)
    factors = _factors(scales).reshape([math.ceil(n / each) for n, each in zip(values.shape, blocks, strict=True)])
    for axis in range(1, values.dim()):
        if factors.shape[axis] > 1:
            factors = factors.repeat_interleave(blocks[axis], axis).narrow(axis, 0, values.shape[axis])
    if blocks[0] == 1:
        return values.mul_(factors)
    # Band by band, so that the scales never take as much memory as the weight.
    for band, factor in zip(values.split(blocks[0]), factors, strict=True):
        band.mul_(factor)
    return values


def unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Dequantize gpt-oss's MXFP4 expert weights losslessly to bf16, in the shape (experts, inputs, outputs)."""
    experts, outputs, count, width = blocks.shape
    weight = torch.empty(experts, count * width * 2, outputs, dtype=torch.bfloat16)
    for expert, packed, exponents in zip(weight, blocks, scales, strict=True):
        expert.copy_(_fp4_values(packed).mul_(_factors(exponents)[..., None]).flatten(1).T)
    return weight


def _fp4_values(packed: Tensor) -> Tensor:
    """Unpack two FP4 values from each byte, the low nibble first."""
    pairs = torch.tensor([[_FP4[byte & 15], _FP4[byte >> 4]] for byte in range(256)], dtype=torch.float32)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def _factors(scales: Tensor) -> Tensor:
    """Return the scales in fp32. Scales stored as bytes are E8M0: the biased exponent of a power of two."""
    return scales.float() if scales.is_floating_point() else (scales.float() - _EXPONENT_BIAS).exp2()
