"""The DDP engine: every rank holds the whole model, and gradients are all-reduced during the last backward."""

from functools import partial
from itertools import groupby

import torch
from torch import Tensor, distributed, nn

from ftpipe.backends.torch.engines.base import Engine
from ftpipe.training.step_plan import OnProgress, StepPlan

_BUCKET_BYTES = 25 << 20


class GradientBuckets:
    """Holds the gradients as views of a few flat tensors, and all-reduces each as soon as it is complete.

    Torch's DistributedDataParallel does the same, but cannot continue after a rank runs out of memory in a backward.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._flat: list[Tensor] = []
        self._sizes: list[int] = []
        # While reducing, how many of each bucket's gradients are still to come.
        self._missing: list[int] = []
        self._started: list[distributed.Work] = []
        # The backward reaches the last parameters first.
        backwards = parameters[::-1]
        ends = torch.tensor([each.nbytes for each in backwards], dtype=torch.int64).cumsum(0).tolist()
        for _, run in groupby(zip(backwards, ends, strict=True), lambda at: (at[1] // _BUCKET_BYTES, at[0].dtype)):
            self._add([parameter for parameter, _ in run])

    def reduce_as_they_come(self) -> None:
        self._missing = list(self._sizes)

    def reduce_the_rest(self) -> None:
        """Start the all-reduce of every gradient bucket that the backward pass left incomplete."""
        # Otherwise an unused weight or a failed backward would leave the other ranks waiting.
        self._missing = [0] * len(self._flat)
        self._start_ready()
        self._missing = []

    def wait(self) -> None:
        while self._started:
            self._started.pop().wait()

    def zero(self) -> None:
        self.wait()
        for each in self._flat:
            each.zero_()

    def _add(self, members: list[nn.Parameter]) -> None:
        sizes = [each.numel() for each in members]
        flat = members[0].new_zeros(sum(sizes))
        for each, gradient in zip(members, flat.split(sizes), strict=True):
            each.grad = gradient.view_as(each)
            each.register_post_accumulate_grad_hook(partial(self._arrived, len(self._flat)))
        self._flat.append(flat)
        self._sizes.append(len(members))

    def _arrived(self, bucket: int, _: Tensor) -> None:
        if self._missing:
            self._missing[bucket] -= 1
            self._start_ready()

    def _start_ready(self) -> None:
        # In one order on all ranks, whichever order their gradients came in.
        while (at := len(self._started)) < len(self._flat) and not self._missing[at]:
            self._started.append(distributed.all_reduce(self._flat[at], async_op=True))


class Ddp(Engine):
    """Data parallelism in which ranks may run different numbers of micro-batches, and retry after out-of-memory."""

    def run_step(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float) -> Tensor:
        try:
            return self.root.run(plan, on_progress, loss_scale, self._buckets.reduce_as_they_come)
        finally:
            self._buckets.reduce_the_rest()

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        self._buckets.wait()
        # Each rank's loss was already divided by the whole step's tokens, so the sum is what is wanted.
        own, norm = super().unscale_gradients(loss, loss_scale)
        return self.ranks.all_reduce(own)[0], self.ranks.broadcast(norm)

    def zero_grad(self) -> None:
        if self.job.trains:
            self._buckets.zero()
        else:
            # A teacher has no buckets, but the checks give it gradients.
            super().zero_grad()

    def _place(self) -> None:
        super()._place()
        trainable = [each for each in self.root.parameters() if each.requires_grad and self.job.trains]
        for each in trainable:
            distributed.broadcast(each.detach(), 0)
        self._buckets = GradientBuckets(trainable)
