"""The base's weights as training held them: quantized, and with rows for added tokens."""

import torch
from torch import Tensor

from ftpipe.models.experts import QUANTIZATION_BLOCK, weights_to_quantize
from ftpipe.models.quantized import Quantization
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.dequantize import through_affine, through_nf4

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class AsTrained:
    def __init__(self, base: BaseWeights, quantization: Quantization | None) -> None:
        self._base, self._quantization = base, quantization
        self._quantized = (
            weights_to_quantize(base.model, legacy_experts=quantization.legacy_experts) if quantization else set()
        )

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if self._quantization and name in self._quantized:
            tensor = self._through_4_bits(name, tensor.to(DTYPES[self._quantization.precision]), self._quantization)
        like = self._base.tensors.get(name, tensor)
        return tensor if tensor.shape == like.shape else _grown(tensor, len(like))

    def _through_4_bits(self, name: str, tensor: Tensor, quantization: Quantization) -> Tensor:
        if tensor.dim() == 3:
            blocks = tensor.reshape(len(tensor), -1, QUANTIZATION_BLOCK)
            return torch.stack([through_nf4(each, quantization.double_quant) for each in blocks]).view(tensor.shape)
        is_transposed = self._base.is_transposed(name)
        weight = tensor.T if is_transposed else tensor
        if quantization.format == "bitsandbytes":
            weight = through_nf4(weight, quantization.double_quant)
        else:
            weight = through_affine(weight)
        return weight.T if is_transposed else weight


def _grown(table: Tensor, rows: int) -> Tensor:
    """Add rows, each the mean of the others, or zeros to a bias."""
    new = table.mean(0, dtype=torch.float32).to(table.dtype) if table.dim() > 1 else table.new_zeros(())
    return torch.cat([table, new.expand(rows - len(table), *new.shape)])
