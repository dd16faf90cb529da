"""QLoRA in MLX's own 4-bit format: groups of weights, each with a scale and an offset."""

import mlx.core as mx

from ftpipe.backends.mlx.model import Model
from ftpipe.pipeline.errors import InputError

_BITS, _GROUP_SIZES = 4, (64, 32)


def quantize(model: Model) -> None:
    """Quantize the linear layers, except those that already are, or whose width no group size divides."""
    if described_quantization(model):
        return
    for layer in model.linear_layers().values():
        if size := next((size for size in _GROUP_SIZES if layer.inputs % size == 0), None):
            layer.hold_quantized(*mx.quantize(layer.weight, group_size=size, bits=_BITS))
    if not described_quantization(model):
        raise InputError(
            f"method=qlora cannot quantize model.name={model.architecture.model_name} on MLX: the width of none of its "
            f"layers is a multiple of {min(_GROUP_SIZES)}. Use method=lora."
        )


def described_quantization(model: Model) -> str | None:
    bits = [layer.bits for layer in model.linear_layers().values()]
    quantized = [each for each in bits if each]
    if not quantized:
        return None
    share = f" ({len(quantized)} of {len(bits)} layers)" if len(quantized) < len(bits) else ""
    return f"{'/'.join(map(str, sorted({*quantized})))}-bit affine{share}"
