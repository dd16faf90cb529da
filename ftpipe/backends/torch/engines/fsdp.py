"""FSDP2: every weight, gradient and moment is split by rows, and a block is gathered only while it runs."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from ftpipe.backends.torch.engines.distributed import DistributedEngine
from ftpipe.backends.torch.tensors import whole
from ftpipe.training.batching.plan import OnProgress, StepPlan

# From torch 2.8, FSDP can average by summing and then dividing. Before, it can only be made to sum.
_AVERAGES = hasattr(FSDPModule, "set_force_sum_reduction_for_comms")


class Fsdp(DistributedEngine):
    def run(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float = 1.0) -> Tensor:
        try:
            return super().run(plan, on_progress, loss_scale)
        finally:
            # Without a backward, the outer weights would stay gathered, and miss what a restore writes to the shards.
            self._sharded.reshard()

    def with_weights(self, compute: Callable[[], Tensor]) -> Tensor:
        try:
            result: Tensor = self._root(compute)
        finally:
            self._sharded.reshard()
        return result

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        # Each rank's loss was already divided by the whole step's tokens, so the sum is what is wanted.
        own, norm = super().unscale_gradients(loss, loss_scale / self._ranks.size if _AVERAGES else loss_scale)
        total, squares = self._ranks.all_reduce(own, norm * norm)
        return total, math.sqrt(squares)

    def broadcast_scalar(self, number: float) -> float:
        return self._ranks.broadcast(number)

    def save(self, folder: Path) -> None:
        for file, tensors in self._files().items():
            blanks = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
            self._save_gathered(folder / file, blanks, lambda name, tensors=tensors: whole(tensors[name].detach()))  # type: ignore[misc]

    def _place(self) -> None:
        mesh = init_device_mesh(self._hardware.device.type, (self._ranks.size,))
        is_offloaded = self._job.engine.offload != "none"
        offload = CPUOffloadPolicy(pin_memory=self._job.device.type.pins_memory) if is_offloaded else OffloadPolicy()
        for part in self._settled_parts():
            self._sharded: Any = fully_shard(part, mesh=mesh, offload_policy=offload)
            _reduce_by_summing(self._sharded)


def _reduce_by_summing(part: Any) -> None:
    # FSDP would ask for ReduceOp.AVG, which Gaudi's hccl lacks.
    if _AVERAGES:
        part.set_force_sum_reduction_for_comms(True)
    elif group := part._get_fsdp_state()._fsdp_param_group:
        group.reduce_scatter_reduce_op = ReduceOp.SUM
