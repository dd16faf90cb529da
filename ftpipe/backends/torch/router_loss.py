"""The load-balancing loss of mixture-of-experts routers, computed over a whole optimizer step.

It is E·Σ f·P: for each of the E experts, the share f of tokens that are sent to it times its mean probability P, pooled
over all layers as in transformers. A micro-batch's own f would make the gradient depend on how the step is cut. So a
forward pass over the whole step counts f first, which leaves a loss that is a plain sum over tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensors import to_device
from ftpipe.models.experts import active_experts
from ftpipe.models.layers import decoder_of
from ftpipe.pipeline.errors import InputError
from ftpipe.training.prefix_tree import Segment


class RouterLoss:
    """The load-balancing loss of mixture-of-experts routers, computed over a whole optimizer step.

    It is E·Σ f·P: for each of the E experts, the share f of tokens that are sent to it times its mean probability P,
    pooled over all layers as in transformers. A micro-batch's own f would make the gradient depend on how the step is
    cut. So a forward pass over the whole step counts f first, which leaves a loss that is a plain sum over tokens.
    """

    def __init__(self, model: Any) -> None:
        self._decoder = decoder_of(model)
        self._active = active_experts(model.config.get_text_config().to_dict())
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
        """Compute the step's load-balancing loss from the counting pass, and the coefficients for its gradient."""
        own = torch.stack(self._sums).sum(0)
        sent, probabilities = np.sum(ranks.all_gather(own.tolist()), axis=0)
        # Each token's probabilities add up to one in each layer. A GRPO step of equal groups has no tokens.
        rows = probabilities.sum() or 1.0
        slopes = len(sent) * sent / rows**2
        self.value = float(slopes @ probabilities)
        self._slopes = to_device((weight * slopes).astype(np.float32), own.device)

    def added_to(self, loss: Tensor, segments: Sequence[Segment], *, packed: bool) -> Tensor:
        """Return `loss` with the micro-batch's load-balancing gradient attached. The counting pass only counts."""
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
