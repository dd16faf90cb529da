"""The losses that torch computes: the cross-entropy, and the load-balancing loss of mixture-of-experts routers.

The chunked cross-entropy applies the output layer to a few tokens at a time, so that full logits never exist.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ftpipe.backends.torch.devices.base import Product
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensor_ops import ComputeDtype, to_device
from ftpipe.hardware.devices import DEVICES
from ftpipe.models.experts import active_experts
from ftpipe.models.layers import decoder_of
from ftpipe.pipeline.errors import InputError
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.prefix_tree import Segment
from ftpipe.training.step_plan import MicroBatchLoss

# Either a weight for each target's loss, or a function from the targets' losses to the total loss.
Weights = Tensor | Callable[[Tensor], Tensor]
# For the hidden states, the weight, the bias and the trained token rows. None where no gradient is needed.
Gradients = Sequence[Tensor | None]
_MIN_ROWS_AT_ONCE = 64
# Config fields that transform the logits. The self-check catches a model that has any other.
_MULTIPLIERS = "logit_scale", "lm_head_multiplier", "output_multiplier"
_DIVISORS = "logits_scaling", "logits_mup_width_multiplier"
_SOFT_CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"


class ChunkedHead:
    """Computes a model's logits and cross-entropy a few tokens at a time, to save memory."""

    def __init__(self, model: Any, dtype: ComputeDtype, kernels: Kernels, device: torch.device) -> None:
        head, config = model.get_output_embeddings(), model.config.get_text_config()
        tokens = getattr(head, "token_adapter", None)
        self._layer: nn.Linear = tokens.get_base_layer() if tokens else head
        self._deltas = tokens.trainable_tokens_delta if tokens else {}
        # The token ids whose rows of the weight are replaced by trainable rows.
        self._row_ids = torch.tensor(tokens.token_indices["default"], device=device) if tokens else None
        self._scale = (_setting(config, _MULTIPLIERS) or 1.0) / (_setting(config, _DIVISORS) or 1.0)
        self._softcap = _setting(config, _SOFT_CAPS)
        self._dtype, self._kernels = dtype, kernels

    def loss(self, hidden: Tensor, targets: Tensor, weights: Weights, temperature: float = 1.0) -> Tensor:
        """Return the weighted cross-entropy of final hidden states. `targets` has one token per row, or several."""
        layer, rows = self._layer, self._deltas.get("default")
        dtype, with_gradient = self._dtype(), torch.is_grad_enabled()
        hidden = hidden if self._scale == 1 else hidden * self._scale
        with torch.autocast(hidden.device.type, enabled=False):
            weight = layer.weight.detach().to(dtype)
            sweep = partial(self._sweep, hidden.detach().to(dtype), weight, targets, temperature)
            return _ChunkedLoss.apply(hidden, layer.weight, layer.bias, rows, targets, weights, sweep, with_gradient)

    def logits_in_chunks(self, hidden: Tensor) -> Iterator[Tensor]:
        weight = self._layer.weight.to(self._dtype())
        for chunk in hidden.split(_chunk_size(hidden, weight)):
            yield self.logits(chunk, lambda rows: rows.to(weight.dtype) @ weight.T)

    def logits(self, hidden: Tensor, product: Product) -> Tensor:
        """Return fp32 logits for final hidden states, including trained token rows, without copying the weight."""
        hidden = hidden if self._scale == 1 else hidden * self._scale
        logits = product(hidden).float()
        if self._row_ids is not None:
            logits.index_copy_(1, self._row_ids, (hidden @ self._deltas["default"].to(hidden.dtype).T).float())
        if self._layer.bias is not None:
            logits += self._layer.bias
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def _sweep(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, weights: Tensor, gradients: Gradients
    ) -> Tensor:
        """Compute per-token losses in chunks, and accumulate the gradients of their weighted sum in `gradients`."""
        grad_hidden, grad_weight, grad_bias, grad_rows = gradients
        dtype, with_gradient = hidden.dtype, any(each is not None for each in gradients)
        bias, rows, row_ids = self._layer.bias, self._deltas.get("default"), self._row_ids
        size, losses = _chunk_size(hidden, weight), torch.empty_like(weights)
        kernels, softcap = self._kernels, self._softcap
        for first in range(0, len(hidden), size):
            chunk = slice(first, first + size)
            logits = kernels.matmul(hidden[chunk], weight.T)
            if rows is not None and row_ids is not None:
                logits.index_copy_(1, row_ids, hidden[chunk] @ rows.to(dtype).T)
            if bias is not None:
                logits += bias
            if targets.ndim == 1:
                scales = weights[chunk, None]
                losses[chunk] = kernels.cross_entropy(logits, targets[chunk], softcap, temperature, with_gradient)
            else:
                # Each row's largest weight becomes 1, so that its gradient keeps its digits in 16 bits.
                scales = weights[chunk].abs().amax(1, keepdim=True).clamp_min(torch.finfo(weights.dtype).tiny)
                shares = weights[chunk] / scales if with_gradient else None
                losses[chunk] = kernels.cross_entropies(logits, targets[chunk], softcap, temperature, shares)
            if not with_gradient:
                continue
            # The logits now hold their gradient. The rows' weights go on the narrow side of each product.
            scales = scales / temperature
            if grad_bias is not None:
                grad_bias += scales[:, 0].to(dtype) @ logits
            if grad_weight is not None:
                _add_product(grad_weight, logits.T, (hidden[chunk] * scales).to(dtype))
            if rows is not None and row_ids is not None:
                own = logits.index_select(1, row_ids).float() * scales
                logits.index_fill_(1, row_ids, 0)
                if grad_rows is not None:
                    grad_rows += own.T @ hidden[chunk].float()
                if grad_hidden is not None:
                    grad_hidden[chunk] = own @ rows.float()
            if grad_hidden is not None:
                grad_hidden[chunk] += kernels.matmul(logits, weight) * scales
        return losses


def _setting(config: Any, names: Sequence[str]) -> float | None:
    return next((value for name in names if (value := getattr(config, name, None))), None)


class _ChunkedLoss(torch.autograd.Function):
    """Output layer plus cross-entropy. It computes gradients in the forward, while each chunk's logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        targets: Tensor,
        weights: Weights,
        sweep: Callable[[Tensor, Gradients], Tensor],
        with_gradient: bool,
    ) -> Tensor:
        gradients = ctx.gradients = [
            torch.zeros_like(tensor) if tensor is not None and needed and with_gradient else None
            for tensor, needed in zip((hidden, weight, bias, rows), ctx.needs_input_grad, strict=False)
        ]
        if isinstance(weights, Tensor):
            return sweep(weights, gradients) @ weights
        # The weights are known only once all losses are. A frozen head's gradient is row by row, and is scaled then.
        is_frozen = targets.ndim == 1 and all(each is None for each in gradients[1:])
        losses = sweep(torch.ones_like(targets, dtype=torch.float32), gradients if is_frozen else [None] * 4)
        if not with_gradient:
            return weights(losses)
        with torch.enable_grad():
            total = weights(losses.requires_grad_())
            (slopes,) = torch.autograd.grad(total, losses)
        if not is_frozen:
            sweep(slopes, gradients)
        elif gradients[0] is not None:
            gradients[0].mul_(slopes[:, None])
        return total.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(each if each is None else each.mul_(grad) for each in gradients), None, None, None, None


def _chunk_size(hidden: Tensor, weight: Tensor) -> int:
    most_rows = max(DEVICES[hidden.device.type].logits_at_once // len(weight), _MIN_ROWS_AT_ONCE)
    chunks = max(-(-len(hidden) // most_rows), 1)
    return max(-(-len(hidden) // chunks), 1)


def plain_losses(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return each target's cross-entropy from full logits, with ordinary autograd."""
    scores = logits.float() if temperature == 1 else logits.float() / temperature
    if targets.ndim == 1:
        return nn.functional.cross_entropy(scores, targets, reduction="none")
    return -scores.log_softmax(-1).gather(1, targets)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class PredictionReader:
    """Collects each label's log-probability and the top-k tokens from the logits, in place of computing a loss."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self.found: dict[int, Predictions] = {}

    def read(self, loss: MicroBatchLoss, chunks: Iterable[Tensor], labels: Tensor) -> None:
        parts, first = [], 0
        for logits in chunks:
            log_probs = (logits.float() / loss.temperature).log_softmax(-1)
            top = log_probs.topk(min(self._top_k, log_probs.shape[1]))
            own = log_probs.gather(1, labels[first : first + len(logits), None])[:, 0]
            parts.append((own, top.indices.int(), top.values))
            first += len(logits)
        self.found |= loss.split(Predictions(*(torch.cat(each).cpu().numpy() for each in zip(*parts, strict=True))))


class RouterLoss:
    """The load-balancing loss of mixture-of-experts routers, computed over a whole optimizer step.

    The loss is E·Σ f·P over the E experts, where f is the fraction of tokens routed to an expert and P is its mean
    router probability, pooled over all layers as in transformers. Computing f per micro-batch would make the gradient
    depend on how the step is split. So a first forward pass over the whole step (the counting pass) measures f, after
    which the loss is a plain sum over tokens.
    """

    def __init__(self, model: Any) -> None:
        self._decoder = decoder_of(model)
        config = model.config.get_text_config().to_dict()
        self._active = active_experts(config)
        self.own_weight: float = config.get("router_aux_loss_coef", 0) if "output_router_logits" in config else 0
        self._logits: Sequence[Tensor] = ()
        # For each expert: how many tokens were sent to it, and the sum of its probabilities.
        self._sums: list[Tensor] = []
        # What each expert's summed probability is multiplied by, once the step is counted.
        self._slopes: Tensor | None = None
        self.value: float | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Capture the router logits of every forward pass inside the context, which spans one step."""

        def keep(module: Any, args: Any, outputs: Any) -> None:
            self._logits = getattr(outputs, "router_logits", None) or ()
            if not self._logits:
                raise InputError("train.router_loss cannot be computed: this model gives no router logits. Remove it.")

        def ask(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, {**kwargs, "output_router_logits": True}

        decoder = self._decoder
        try:
            with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(keep):
                yield
        finally:
            self._logits, self._sums, self._slopes = (), [], None

    def finish_counting(self, weight: float, ranks: ProcessGroup) -> None:
        """Sum the step's routing statistics over all ranks, and compute the load-balancing loss from them."""
        own = torch.stack(self._sums).sum(0)
        sent, probabilities = np.sum(ranks.all_gather(own.tolist()), axis=0)
        # Each token's probabilities add up to one in each layer. A GRPO step of equal groups has no tokens.
        rows = probabilities.sum() or 1.0
        slopes = len(sent) * sent / rows**2
        self.value = float(slopes @ probabilities)
        self._slopes = to_device((weight * slopes).astype(np.float32), own.device)

    def added_to(self, loss: Tensor, segments: Sequence[Segment], *, packed: bool) -> Tensor:
        """Add the MoE load-balancing gradient to `loss` without changing its value."""
        layers, self._logits = self._logits, ()
        if not layers:
            return loss
        layers = [each.flatten(0, -2) for each in layers]
        weights = to_device(_token_weights(segments, len(layers[0]), packed), loss.device)[:, None]
        probabilities = [torch.softmax(each, -1, dtype=torch.float32) for each in layers]
        summed = torch.stack([(each * weights).sum(0) for each in probabilities]).sum(0)
        if self._slopes is not None:
            term = (summed * self._slopes).sum()
            return loss + (term - term.detach())
        # This is the counting pass, which only tallies the routing.
        chosen = (torch.zeros_like(each).scatter_(1, each.topk(self._active).indices, 1.0) for each in probabilities)
        self._sums.append(torch.stack([torch.stack([(each * weights).sum(0) for each in chosen]).sum(0), summed]))
        return loss


def _token_weights(segments: Sequence[Segment], size: int, packed: bool) -> np.ndarray:
    """Return how many sequences each token belongs to: 0 for padding, and more than 1 in a shared prefix."""
    weights, start = np.zeros(size, np.float32), 0
    for segment in segments:
        weights[start : start + len(segment.tokens)] = segment.sequences
        start += len(segment.tokens) if packed else size // len(segments)
    return weights
