"""Writing a GGUF file with one tensor in memory at a time."""

import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType
from torch import Tensor

from ftpipe.exporters.gguf.architecture import architecture_of
from ftpipe.exporters.gguf.prompting import prompting_of, stop_ids
from ftpipe.exporters.gguf.tensors import EMBEDDING, kind_of, plan_tensors
from ftpipe.exporters.gguf.vocabulary import add_vocabulary
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.weights.merged_tensors import MergedTensors
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.reporting import Reporter

_LARGEST_F16 = float(np.finfo(np.float16).max)
_VALUE_TYPES = {
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    bool: GGUFValueType.BOOL,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
# llama.cpp convolves in f32 only, and a rounded router would pick other experts.
_NEVER_ROUNDED = ("ssm_conv1d", "ffn_gate_inp")
_VALUES_AT_ONCE = 1 << 24


def write_directly(trained: ExportInputs, path: Path, number_format: str, reporter: Reporter) -> None:
    merged = MergedTensors(trained, reporter)
    architecture = architecture_of(merged.base.model.config)
    family, planned = architecture.family, plan_tensors(merged, architecture)
    shapes = {name: shape for each in planned for name, shape in each.shapes.items()}
    kinds = {name: _kind(name, shape, Kind[number_format.upper()]) for name, shape in shapes.items()}
    rows = shapes[EMBEDDING][0]
    with closing(gguf.GGUFWriter(path, family.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{number_format.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in {**architecture.values, "vocab_size": rows}.items():
            writer.add_key_value(f"{family.name}.{key}", value, _VALUE_TYPES[type(value)])
        add_vocabulary(writer, prompting_of(trained), rows, stop_ids(trained), family)
        for name, shape in shapes.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kinds[name]))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for each in planned:
            tensors = each.make()
            for name in each.shapes:
                writer.write_tensor_data(_encoded(name, tensors.pop(name), kinds[name]))


def _kind(name: str, shape: tuple[int, ...], wanted: Kind) -> Kind:
    """Choose a tensor's type. llama.cpp needs norms and biases in f32, and a quantized row in whole blocks."""
    if len(shape) == 1 or kind_of(name) in _NEVER_ROUNDED:
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if shape[-1] % block else wanted


def _encoded(name: str, tensor: Tensor, kind: Kind) -> np.ndarray:
    """Encode some rows at a time, since Gemma 4's per-layer embeddings take up to 11 GB in fp32."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        values = rows[start : start + step].float().contiguous().numpy()
        if kind == Kind.F16 and max(values.max(), -values.min()) > _LARGEST_F16:
            raise FtpipeError(f"The merged {name} is too large for f16. Use export.quantization=bf16.")
        encoded[start : start + step] = gguf.quantize(values, kind).view(np.uint8)
    return encoded
