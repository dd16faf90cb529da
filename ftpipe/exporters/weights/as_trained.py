"""The base's weights as training held them: quantized, and with rows for added tokens."""

import torch
from torch import Tensor

from ftpipe.exporters.inputs import ExportInputs
from ftpipe.models.experts import QUANTIZATION_BLOCK, weights_to_quantize
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.dequantize import through_affine, through_nf4

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class AsTrained:
    def __init__(self, base: BaseWeights, trained: ExportInputs) -> None:
        self._base, self._trained = base, trained
        self._quantized = (
            weights_to_quantize(base.model, legacy_experts=trained.legacy_experts) if trained.quantized_to else set()
        )

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._quantized and tensor.dim() == 3:
            blocks = tensor.to(DTYPES[self._trained.precision]).reshape(len(tensor), -1, QUANTIZATION_BLOCK)
            tensor = torch.stack([through_nf4(each, self._trained.double_quant) for each in blocks]).view(tensor.shape)
        elif name in self._quantized:
            is_transposed = self._base.is_transposed(name)
            weight = (tensor.T if is_transposed else tensor).to(DTYPES[self._trained.precision])
            if self._trained.quantized_to == "bitsandbytes":
                weight = through_nf4(weight, self._trained.double_quant)
            else:
                weight = through_affine(weight)
            tensor = weight.T if is_transposed else weight
        like = self._base.tensors.get(name, tensor)
        return tensor if tensor.shape == like.shape else _grown(tensor, len(like))


def _grown(table: Tensor, rows: int) -> Tensor:
    """Add rows, each the mean of the others, or zeros to a bias."""
    new = table.mean(0, dtype=torch.float32).to(table.dtype) if table.dim() > 1 else table.new_zeros(())
    return torch.cat([table, new.expand(rows - len(table), *new.shape)])
