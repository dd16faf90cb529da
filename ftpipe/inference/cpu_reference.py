"""The reference that a device is checked against: plain transformers on the CPU in fp32, read from the weight files."""

from collections.abc import Hashable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.torch.activation_recorder import Tracer
from ftpipe.backends.torch.forward_overrides import blocks_of
from ftpipe.models.experts import may_have_experts
from ftpipe.models.layers import decoder_of, is_linear, logits_at
from ftpipe.models.quantization import Quantization
from ftpipe.training.backend import EMBEDDINGS, HEAD, DeviceProbe, Trace
from ftpipe.weights.base_weights import BaseWeights
from ftpipe.weights.streamed_model import AsTrained, StreamedModel

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "convolution", "_scaled_dot_product")
# A copy of a larger tensor would take gigabytes. Such a one is a weight, and models of that size store them in 16 bits.
_MOST_TO_ROUND = 1 << 27


class HostReference:
    """The base model on the CPU in fp32, as the ground truth for a device. Its blocks are loaded on demand."""

    def __init__(self, base: BaseWeights, quantization: Quantization | None) -> None:
        streamed = StreamedModel(base, AsTrained(base, quantization))
        self._model, self._blocks = streamed.model.eval(), blocks_of(streamed.model)
        self._streamed, self._head = streamed, self._model.get_output_embeddings()
        self.has_experts = may_have_experts(self._model.config.to_dict())
        for part in streamed.parts:
            if part not in self._blocks:
                # The backward pass needs the output layer's weights, and not the embeddings'.
                streamed.read_when_run(part, keep=part is self._head)

    def block_of_each_kind(self) -> dict[int, int]:
        """Return {index: parameter count} for one transformer block of each architecture in the model."""
        types = getattr(self._model.config.get_text_config(), "layer_types", None) or [None] * len(self._blocks)
        firsts: dict[Hashable, int] = {}
        for number, (block, layer_type) in enumerate(zip(self._blocks, types, strict=False)):
            firsts.setdefault((layer_type, _structure(block)), number)
        return {number: _size(self._blocks[number]) for number in firsts.values()}

    def largest_table(self) -> int:
        """Return the number of weights in the largest module outside the blocks, usually the embeddings."""
        return max((_size(part) for part in self._streamed.parts if part not in self._blocks), default=0)

    def full_name(self, name: str) -> str:
        """Expand a module's short name, relative to the decoder, to its full name in the model."""
        names = {module: name for name, module in self._model.named_modules()}
        ends = {EMBEDDINGS: self._model.get_input_embeddings(), HEAD: self._head}
        return str(names[ends[name]]) if name in ends else f"{names[decoder_of(self._model)]}.{name}"

    def trace(self, probe: DeviceProbe, device: Trace, mantissa_bits: int | None = None) -> Trace:
        """Repeat a device's test pass on the CPU, recording the same activations and gradients."""
        tracer, ids, places = Tracer(self._model, probe), torch.from_numpy(probe.ids), torch.from_numpy(probe.places)
        for block in tracer.blocks:
            self._streamed.read(block)
        with ExitStack() as stack, torch.enable_grad():
            weights: dict[str, Tensor] = {}
            for name, module in tracer.modules().items():
                own = {f"{name}.{key}": each for key, each in module.named_parameters(recurse=False)}
                weights |= {key: each.requires_grad_() for key, each in own.items() if key in device.weight_gradients}
                up_name = f"{name}.lora_B.weight"
                if is_linear(module) and name in device.adapters and up_name in device.weight_gradients:
                    down = torch.from_numpy(device.adapters[name])
                    up = torch.zeros(
                        module.get_parameter("weight").numel() // down.shape[1], len(down), requires_grad=True
                    )
                    stack.enter_context(module.register_forward_hook(partial(_add_adapter, down, up)))
                    weights[up_name] = up
            stack.enter_context(tracer.recording())
            # Optionally round matmuls as a correct 16-bit device would, to measure how much error is normal.
            with _RoundedProducts(mantissa_bits) if mantissa_bits else nullcontext():
                logits = logits_at(self._model, {"input_ids": ids[None, :-1]}, places)[0]
                loss = nn.functional.cross_entropy(logits.float(), ids[places + 1])
                (loss * probe.loss_scale).backward()
        for name, weight in weights.items():
            if weight.grad is not None:
                tracer.note_gradient(name, weight.grad)
            weight.grad = None
        tracer.trace.loss = loss.item()
        return tracer.trace


def _add_adapter(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    """Add an untrained LoRA adapter. It changes no output, but lets the gradient of LoRA's B matrix be compared."""
    # A router that is a linear layer may return more than its product.
    return output + inputs[0] @ down.T @ up.T if isinstance(output, Tensor) else output


def _structure(block: nn.Module) -> tuple[Any, ...]:
    """Return a block's architecture: its modules' classes, parameter shapes and flags."""
    return tuple(
        (
            type(module),
            tuple(each.shape for each in module.parameters(recurse=False)),
            tuple((key, value) for key, value in vars(module).items() if _is_switch(key, value)),
        )
        for module in block.modules()
    )


def _is_switch(key: str, value: Any) -> bool:
    # Other numbers, such as a layer's index, differ between blocks of one kind.
    return isinstance(value, bool | str | None) or key in ("use_rope", "sliding_window")


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


class _RoundedProducts(TorchDispatchMode):
    """Simulates 16-bit matrix products by rounding fp32's bits, so it needs no 16-bit kernel and cannot overflow."""

    def __init__(self, mantissa_bits: int) -> None:
        super().__init__()
        self._spacing = 1 << (23 - mantissa_bits)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        # Some releases of transformers compute rotary angles as an outer product, which must stay exact.
        if not name.startswith(_PRODUCTS) or (name == "bmm" and args[0].shape[-1] == 1):
            return func(*args, **(kwargs or {}))
        if name.startswith("_scaled_dot_product") and name.endswith("backward"):
            # Its saved log-sums stay in fp32.
            return func(*map(self._rounded, args[:5]), *args[5:], **(kwargs or {}))
        result = func(*map(self._rounded, args), **(kwargs or {}))
        return (self._rounded(result[0]), *result[1:]) if isinstance(result, tuple) else self._rounded(result)

    def _rounded(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.numel() > _MOST_TO_ROUND:
            return value
        return (value.view(torch.int32) + self._spacing // 2).bitwise_and_(-self._spacing).view(torch.float32)
