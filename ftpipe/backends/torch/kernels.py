"""Plain torch kernels for the fused layers and the loss, and a check that device-specific versions match them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ftpipe.backends.torch.tensor_ops import all_close
from ftpipe.pipeline.errors import first_line

# bf16 rounds to about 0.5%.
_TRIAL_TOLERANCE = 0.02


def matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return the product of two matrices, added in place to `total` if there is one."""
    return left @ right if total is None else total.addmm_(left, right)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _activated(gates, activation).mul_(values)


def gate_backward(
    grad: Tensor, gates: Tensor, values: Tensor, activation: str, with_output: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of `activation(gates) * values` for both inputs, and that product if `with_output`."""
    if activation == "silu":
        grad_gates = torch.ops.aten.silu_backward(grad, gates)
    else:
        grad_gates = torch.ops.aten.gelu_backward(grad, gates, approximate="tanh")
    activated = _activated(gates, activation)
    output = activated * values if with_output else None
    return grad_gates.mul_(values), activated.mul_(grad), output


def rotate(inputs: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    """Apply the rotary embedding to (batch, heads, tokens, head size). `transposed` gives its backward."""
    outputs, sign = inputs * cos[:, None], 1 if transposed else -1
    halves, sines = inputs.chunk(2, -1), sin[:, None].chunk(2, -1)
    first, second = outputs.chunk(2, -1)
    first.addcmul_(halves[1], sines[1 if transposed else 0], value=sign)
    second.addcmul_(halves[0], sines[0 if transposed else 1], value=-sign)
    return outputs


def norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = widened(inputs)
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.rsqrt(length * length / inputs.shape[-1] + epsilon)
    return wide.mul_(scale).mul_(weight.float()).to(inputs.dtype), scale


def norm_backward(grad: Tensor, unit: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Return RMSNorm's input gradient. `unit` is the input scaled to a mean square of one."""
    weighted = widened(grad).mul_(weight.float())
    along = (weighted * unit).mean(-1, keepdim=True)
    return weighted.addcmul_(unit, along, value=-1).mul_(scale).to(grad.dtype)


def cross_entropy(
    logits: Tensor, targets: Tensor, softcap: float | None, temperature: float, with_gradient: bool
) -> Tensor:
    """Return each row's cross-entropy, optionally overwriting `logits` with their gradient times `temperature`."""
    log_probabilities, capped = _log_softmax(logits, softcap, temperature)
    losses = -log_probabilities.gather(1, targets[:, None])
    if with_gradient:
        torch.exp(log_probabilities, out=logits)
        # Worked out in fp32, since a probability near one has few digits left in bf16.
        logits.scatter_(1, targets[:, None], torch.expm1(-losses).to(logits.dtype))
        if capped is not None:
            logits.mul_(1 - capped.square_())
    return losses.squeeze(1)


def cross_entropies(
    logits: Tensor, targets: Tensor, softcap: float | None, temperature: float, weights: Tensor | None
) -> Tensor:
    """Return the cross-entropy of each of several target tokens per row."""
    log_probabilities, capped = _log_softmax(logits, softcap, temperature)
    losses = -log_probabilities.gather(1, targets)
    if weights is not None:
        # Overwrite the logits with the gradient of the weighted sum.
        gradient = log_probabilities.exp_().mul_(weights.sum(1, keepdim=True)).scatter_add_(1, targets, -weights)
        logits.copy_(gradient if capped is None else gradient.mul_(1 - capped.square_()))
    return losses


def widened(tensor: Tensor) -> Tensor:
    """Return an fp32 copy for in-place arithmetic."""
    # On a CPU, mixing dtypes would cost a copy in every operation.
    return tensor.to(torch.float32, copy=True)


def _log_softmax(logits: Tensor, softcap: float | None, temperature: float) -> tuple[Tensor, Tensor | None]:
    capped = logits.float().div(softcap).tanh_() if softcap else None
    scores = capped * softcap if capped is not None and softcap else logits
    scores = scores if temperature == 1 else scores.float() / temperature
    return torch.log_softmax(scores, -1, dtype=torch.float32), capped


def _activated(gates: Tensor, activation: str) -> Tensor:
    return functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")


@dataclass(frozen=True)
class Kernels:
    matmul: Callable[..., Tensor] = matmul
    gate: Callable[..., Tensor] = gate
    gate_backward: Callable[..., tuple[Tensor, Tensor, Tensor | None]] = gate_backward
    rotate: Callable[..., Tensor] = rotate
    norm: Callable[..., tuple[Tensor, Tensor]] = norm
    norm_backward: Callable[..., Tensor] = norm_backward
    cross_entropy: Callable[..., Tensor] = cross_entropy
    cross_entropies: Callable[..., Tensor] = cross_entropies


@cache
def compiled_kernels(matmul: Callable[..., Tensor]) -> Kernels:
    """Compile every kernel except `matmul` with torch.compile."""
    names = [each.name for each in fields(Kernels) if each.name != "matmul"]
    return Kernels(matmul, **{name: torch.compile(getattr(Kernels, name), dynamic=True) for name in names})


def tried_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> tuple[Kernels, dict[str, str]]:
    """Test the device's kernels, falling back to plain torch for any that fail, and report why each failed."""
    reasons, trials = {}, trial_arguments()
    for name in (each.name for each in fields(Kernels) if getattr(kernels, each.name) is not each.default):
        calls = trials[name]
        try:
            if not all(_agrees(getattr(kernels, name), getattr(Kernels, name), each, device, dtype) for each in calls):
                reasons[name] = "gave a wrong answer"
        # Triton has errors of its own: it needs a C compiler, and has dropped the oldest GPUs.
        except Exception as error:
            reasons[name] = f"failed: {first_line(error)}"
    return replace(kernels, **{name: getattr(Kernels, name) for name in reasons}), reasons


def trial_arguments() -> dict[str, list[tuple[Any, ...]]]:
    """Return test inputs for each replaceable kernel, in sizes that are not multiples of Triton's block sizes."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return 3 * torch.randn(shape, generator=generator)

    grad, gates, values = random(3, 1, 11, 112)
    heads, (cos, sin) = random(1, 5, 3, 80).transpose(1, 2), random(2, 1, 5, 80)
    return {
        "gate": [(gates, values, activation) for activation in ("silu", "gelu")],
        "gate_backward": [(grad, gates, values, "silu", True), (grad, gates, values, "gelu", False)],
        "rotate": [(heads, cos, sin, transposed) for transposed in (False, True)],
        "cross_entropy": [(random(3, 9001), torch.tensor([0, 4000, 9000]), None, 0.7, True)],
    }


def _agrees(kernel: Any, plain: Any, given: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> bool:
    def results(function: Callable[..., Any], computes_in: torch.dtype) -> list[Tensor]:
        def placed(tensor: Tensor) -> Tensor:
            is_float = tensor.is_floating_point()
            return tensor.to(dtype).to(device, computes_in, copy=True) if is_float else tensor.to(device)

        arguments = [placed(each) if isinstance(each, Tensor) else each for each in given]
        returned = function(*arguments)
        outputs = returned if isinstance(returned, tuple) else [returned]
        # The loss leaves its gradient in its first argument.
        return [each.float() for each in (*outputs, arguments[0]) if each is not None]

    return all_close(results(kernel, dtype), results(plain, torch.float32), _TRIAL_TOLERANCE)
