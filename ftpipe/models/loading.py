"""Loads a model through transformers, and turns its failures into messages that name the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from ftpipe.models.layers import is_multimodal, token_tables
from ftpipe.models.quantization import QUANTIZATION_KEYS, is_dequantized_on_loading
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import InputError, first_line

# The last is Gaudi's wording.
OUT_OF_MEMORY = (
    "can't allocate",
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "bad_alloc",
    "PT_DEVMEM Allocation failed",
)


def load_config(name: str, folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    with explain_model_failures(name):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # Undo config.json's choice of kernels. Even `flash_attention_2` can mean a download from the Hub.
    config._attn_implementation = config._experts_implementation = None
    if is_dequantized_on_loading(read_json(folder / "config.json") or {}):
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
    return config


def without_quantization(config: Any) -> Any:
    """Remove the quantization settings from a transformers config, and return it."""
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    return config


def auto_class(config: Any) -> Any:
    """Return the transformers Auto class that loads the whole model, including any vision tower."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    # AutoModelForCausalLM rejects some multimodal models, and loads only part of others.
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def empty_model(name: str, config: Any, trust_remote_code: bool, **options: Any) -> Any:
    """Build the model on the meta device, with its modules and shapes but no weights."""
    from accelerate import init_empty_weights

    # With buffers included this is torch's own meta device, and patches nothing.
    with explain_model_failures(name), init_empty_weights(include_buffers=True):
        return auto_class(config).from_config(deepcopy(config), trust_remote_code=trust_remote_code, **options)


def load_causal_lm(name: str, folder: Path, trust_remote_code: bool, config: Any, **options: Any) -> Any:
    """Load a model from `folder`. For FP8 and MXFP4 bases, pass the dequantized weights as `state_dict`."""
    is_given = "state_dict" in options
    # An Auto class takes only a folder.
    kind = type(empty_model(name, config, trust_remote_code)) if is_given else auto_class(config)
    with explain_model_failures(name):
        model, report = kind.from_pretrained(
            None if is_given else folder,
            config=config,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers and carry on.
        raise InputError(
            f"model.name={name} lacks {len(missing)} of the weights that a causal language model needs, such as "
            f"{missing[0]}. Name a complete text-generation model."
        )
    if is_given:
        # peft records it as the adapter's base.
        model.name_or_path = model.config.name_or_path = str(folder)
    return model


def grow_embeddings(model: Any, token_ids: Sequence[int]) -> list[int]:
    """Add embedding rows, set to the mean row, for token ids beyond the model's vocabulary. Return the new ids."""
    known, needed = len(model.get_input_embeddings().weight), max(token_ids, default=0) + 1
    if needed > (predicted := len(model.get_output_embeddings().weight)) and predicted != known:
        raise InputError(
            f"This model's embedding has {known:,} rows and its head {predicted:,}, so no token can be added to it. "
            "Remove model.special_tokens, or use a chat template whose tokens it has."
        )
    if needed > known:
        model.resize_token_embeddings(needed, mean_resizing=False)
        for layer in token_tables(model):
            layer.weight.data[known:] = layer.weight.data[:known].float().mean(0)
    return list(range(known, needed))


@contextmanager
def explain_model_failures(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Errors about kernels name trust_remote_code too, and trusting the model would not help there.
        if "contains custom code" in str(error):
            advice = "comes with Python code of its own. If you trust it, add model.trust_remote_code=true."
        elif isinstance(error, MemoryError) or any(word in str(error) for word in OUT_OF_MEMORY):
            advice = "does not fit in memory. These help: method=qlora, device.precision=bf16, a smaller model."
        elif "ignore_mismatched_sizes" in str(error):
            advice = "has weights of other shapes than its config.json gives them. Check that the two belong together."
        elif isinstance(error, ValueError | OSError | ImportError) or type(error).__name__ == "SafetensorError":
            advice = f"cannot be loaded: {first_line(error)} Check its files, or upgrade transformers."
        else:
            raise
        raise InputError(f"model.name={name} {advice}") from error
