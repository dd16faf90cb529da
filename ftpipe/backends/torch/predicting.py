"""What a model predicts at each labelled token: the label's log-probability, and its likeliest tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ftpipe.training.batching.loss import MicroBatchLoss
from ftpipe.training.policy import Predictions


class PredictionReader:
    """Takes the place of the loss, and keeps what it reads of each micro-batch's logits."""

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self.found: dict[int, Predictions] = {}

    def read(self, loss: MicroBatchLoss, chunks: Iterable[Tensor], labels: Tensor) -> None:
        parts, first = [], 0
        for logits in chunks:
            log_probs = (logits.float() / loss.objective.logit_temperature).log_softmax(-1)
            top = log_probs.topk(min(self._top_k, log_probs.shape[1]))
            own = log_probs.gather(1, labels[first : first + len(logits), None])[:, 0]
            parts.append((own, top.indices.int(), top.values))
            first += len(logits)
        self.found |= loss.split(Predictions(*(torch.cat(each).cpu().numpy() for each in zip(*parts, strict=True))))
