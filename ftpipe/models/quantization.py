"""Reads from config.json how a base model is quantized: 4-bit bitsandbytes or MLX, FP8, or MXFP4."""

from dataclasses import dataclass
from typing import Any, Literal

FourBitFormat = Literal["bitsandbytes", "mlx"]
ScaledFormat = Literal["FP8", "MXFP4"]
# The keys of config.json that describe quantization: transformers', and MLX's.
QUANTIZATION_KEYS = ("quantization_config", "quantization")
_USUAL_FP8_BLOCK = [128, 128]


@dataclass(frozen=True)
class Quantization:
    """The 4-bit quantization that training applied to the base model on loading it."""

    format: FourBitFormat
    # The weights were rounded to this first.
    precision: str
    double_quant: bool
    legacy_experts: bool


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the quantization settings, which are empty for an unquantized model."""
    found = (part.get(key) for part in (config, config.get("text_config") or {}) for key in QUANTIZATION_KEYS[::-1])
    return next((each for each in found if each and isinstance(each, dict)), {})


def four_bit_format(config: dict[str, Any]) -> FourBitFormat | None:
    """Return the 4-bit format (bitsandbytes or MLX) that a model's weights are stored in, or None."""
    settings = quantization_of(config)
    if settings is config.get("quantization"):
        # Single layers may have settings of their own.
        parts = [settings, *(each for each in settings.values() if isinstance(each, dict))]
        is_affine = all(part.get("mode", "affine") == "affine" for part in parts)
        return "mlx" if settings.get("bits") == 4 and "group_size" in settings and is_affine else None
    is_bitsandbytes = settings.get("quant_method", "bitsandbytes") == "bitsandbytes" and settings.get("load_in_4bit")
    return "bitsandbytes" if is_bitsandbytes else None


def scaled_format(config: dict[str, Any]) -> ScaledFormat | None:
    """Return "FP8" or "MXFP4" if a model's weights are stored in that format, and otherwise None."""
    settings = quantization_of(config)
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        kinds = {(each.get("type"), each.get("num_bits")) for each in _compressed_weights(settings)}
        is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        # A transform rotates the weights, and has to be undone on the activations.
        return "FP8" if kinds == {("float", 8)} and is_dense and not settings.get("transform_config") else None
    return "FP8" if method in ("fp8", "fbgemm_fp8") else "MXFP4" if method == "mxfp4" else None


def fp8_block(config: dict[str, Any]) -> list[int]:
    """Return [rows, columns] of the weight blocks that share one scale in block-wise FP8."""
    settings = quantization_of(config)
    structures = [each.get("block_structure") for each in _compressed_weights(settings)]
    stated = [settings.get("weight_block_size"), *structures]
    return next((each for each in stated if each and isinstance(each, list)), _USUAL_FP8_BLOCK)


def _compressed_weights(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def is_dequantized_on_loading(config: dict[str, Any]) -> bool:
    """Return whether a model is stored in FP8 or MXFP4, and so must be dequantized for training."""
    return scaled_format(config) is not None


def unquantized(config: dict[str, Any], dtype: str | None = None) -> dict[str, Any]:
    """Return a model's config without its quantization settings, and with any dtype fields set to `dtype`."""
    kept = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    kept |= {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in kept}
    return {key: unquantized(value, dtype) if isinstance(value, dict) else value for key, value in kept.items()}


def format_name(config: dict[str, Any]) -> str:
    settings = quantization_of(config)
    if settings.get("load_in_8bit"):
        return "8-bit bitsandbytes"
    if settings is config.get("quantization") and "bits" in settings:
        return f"{settings['bits']}-bit MLX ({settings.get('mode', 'affine')})"
    return str(settings.get("quant_method") or settings.get("quant_algo") or "an unknown format")
