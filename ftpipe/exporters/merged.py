"""An ordinary transformers model that holds what was learned. It is never in memory as a whole."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.portable_config import portable_config
from ftpipe.exporters.portable_tokenizer import write_tokenizer
from ftpipe.models.quantized import QUANTIZATION_KEYS
from ftpipe.pipeline.files import clone, read_json, write_json
from ftpipe.pipeline.reporting import Reporter

if TYPE_CHECKING:
    from ftpipe.exporters.weights.merged_tensors import MergedTensors

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def write_merged(trained: ExportInputs, folder: Path, reporter: Reporter, precision: str | None = None) -> None:
    """Write the model in `precision`, or else in the run's."""
    from ftpipe.exporters.weights.merged_tensors import MergedTensors
    from ftpipe.exporters.weights.shards import write_shards

    tensors = MergedTensors(trained, reporter, precision)
    write_shards(tensors, tensors.blanks, folder)
    write_json(folder / "config.json", portable_config(merged_config(trained, tensors)))
    write_json(folder / "generation_config.json", trained.generation_config())
    companions = {"*processor_config.json": not tensors.base.is_cut_to_text, "*.py": trained.trust_remote_code}
    for pattern in (pattern for pattern, is_needed in companions.items() if is_needed):
        for path in trained.base.folder.glob(pattern):
            clone(path, folder / path.name)
    write_tokenizer(trained.tokenizer_folder, folder)


def stored_precision(folder: Path) -> str | None:
    """Return the float format of the merged model in this folder, or None where it holds none."""
    return _PRECISIONS.get(str((read_json(folder / "config.json") or {}).get("dtype")))


def merged_config(trained: ExportInputs, tensors: "MergedTensors") -> dict[str, Any]:
    """The base's config.json with as few changes as possible, so that whatever read the base reads this too."""
    model, dtype = tensors.base.model, str(tensors.dtype).removeprefix("torch.")
    stored = model.config.to_diff_dict() if tensors.base.is_cut_to_text else trained.base.config
    config: dict[str, Any] = _unquantized(stored, dtype) | {"dtype": dtype, "architectures": [type(model).__name__]}
    text = config.get("text_config") or config
    text["vocab_size"] = len(model.get_input_embeddings().weight)
    if text is not config:
        # transformers 4 goes by the language model's value, and 5 by the whole model's.
        text["tie_word_embeddings"] = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for part in (config, text):
        part["eos_token_id"] = trained.generation_config()["eos_token_id"]
        if "vocab_size" in part:
            part["vocab_size"] = text["vocab_size"]
        if tensors.base.was_untied:
            part["tie_word_embeddings"] = False
    return config


def _unquantized(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    return {
        key: dtype
        if key in ("dtype", "torch_dtype")
        else _unquantized(value, dtype)
        if isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }
