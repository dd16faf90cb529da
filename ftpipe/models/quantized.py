"""Bases that are already quantized, as their config.json describes them."""

from typing import Any, Literal

FourBitFormat = Literal["bitsandbytes", "mlx"]
# The keys of config.json that describe quantization: transformers', and MLX's.
QUANTIZATION_KEYS = ("quantization_config", "quantization")


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the quantization settings, which are empty for an unquantized model."""
    found = (part.get(key) for part in (config, config.get("text_config") or {}) for key in QUANTIZATION_KEYS[::-1])
    return next((each for each in found if each and isinstance(each, dict)), {})


def four_bit_format(config: dict[str, Any]) -> FourBitFormat | None:
    """Return the base's 4-bit format, or None if it has none that ftpipe can read."""
    settings = quantization_of(config)
    if settings is config.get("quantization"):
        # Single layers may have settings of their own.
        parts = [settings, *(each for each in settings.values() if isinstance(each, dict))]
        is_affine = all(part.get("mode", "affine") == "affine" for part in parts)
        return "mlx" if settings.get("bits") == 4 and "group_size" in settings and is_affine else None
    is_bitsandbytes = settings.get("quant_method", "bitsandbytes") == "bitsandbytes" and settings.get("load_in_4bit")
    return "bitsandbytes" if is_bitsandbytes else None


def is_dequantized_on_loading(config: dict[str, Any]) -> bool:
    """Return whether the base is stored in FP8 or MXFP4, in which nothing trains. It is then used as a plain model."""
    return quantization_of(config).get("quant_method") in ("fp8", "mxfp4")


def unquantized(config: dict[str, Any], dtype: str | None = None) -> dict[str, Any]:
    """Return a model's config without its quantization, and with `dtype` wherever it names one."""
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
