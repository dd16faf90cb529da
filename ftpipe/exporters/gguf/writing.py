"""Writing a GGUF file with one tensor in memory at a time."""

import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from ftpipe.exporters.gguf.architecture import architecture_of
from ftpipe.exporters.gguf.prompting import prompting_of, stop_ids
from ftpipe.exporters.gguf.tensors import EMBEDDING, plan_tensors
from ftpipe.exporters.gguf.vocabulary import add_vocabulary
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.weights.merged_tensors import MergedTensors
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.reporting import Reporter

_LARGEST_F16 = float(np.finfo(np.float16).max)


def write_directly(trained: ExportInputs, path: Path, number_format: str, reporter: Reporter) -> None:
    merged = MergedTensors(trained, reporter)
    architecture = architecture_of(merged.base.model.config)
    planned = plan_tensors(merged, architecture)
    kinds = {name: _kind(tensor.shape, Kind[number_format.upper()]) for name, tensor in planned.items()}
    rows = planned[EMBEDDING].shape[0]
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{number_format.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        types = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
        for key, value in {**architecture.values, "vocab_size": rows}.items():
            writer.add_key_value(f"{architecture.name}.{key}", value, types[type(value)])
        add_vocabulary(writer, prompting_of(trained), rows, stop_ids(trained))
        for name, tensor in planned.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name]))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in planned.items():
            values = tensor.make().contiguous().numpy()
            if kinds[name] == Kind.F16 and max(values.max(), -values.min()) > _LARGEST_F16:
                raise FtpipeError(f"The merged {name} is too large for f16. Use export.quantization=bf16.")
            writer.write_tensor_data(gguf.quantize(values, kinds[name]))


def _kind(shape: tuple[int, ...], wanted: Kind) -> Kind:
    """Choose a tensor's type. llama.cpp needs norms and biases in f32, and a quantized row in whole blocks."""
    if len(shape) == 1:
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if shape[-1] % block else wanted
