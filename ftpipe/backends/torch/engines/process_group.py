"""The few things that ranks do together, apart from their engine's own exchanges."""

import os
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

import torch
from torch import Tensor, distributed

from ftpipe.hardware.table import ACCELERATORS

Value = TypeVar("Value")
# The others wait while the first rank tokenizes or saves. It is the heartbeat that notices a death.
_PATIENCE, _EXCHANGE_LIMIT = timedelta(days=7), timedelta(minutes=30)


class ProcessGroup:
    def __init__(self, meeting_file: Path | None) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank, self.local_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        method = meeting_file.as_uri() if meeting_file else "env://"
        backends = "cpu:gloo"
        for kind, each in ACCELERATORS.items():
            if each.is_expected() and (backend := resolve_name(each.torch_device).collective_backend()):
                backends += f",{kind}:{backend}"
        distributed.init_process_group(backends, method, _EXCHANGE_LIMIT, self.size, self.rank)
        self._commands = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def broadcast(self, value: Value) -> Value:
        box = [value]
        distributed.broadcast_object_list(box, 0, self._commands)
        return box[0]

    def barrier(self) -> None:
        distributed.barrier(self._commands)

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        distributed.all_gather_object(values, value, self._commands)
        return values

    def all_reduce(self, *numbers: float) -> list[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._commands)
        return list(totals.tolist())

    def broadcast_tensor(self, tensor: Tensor | None) -> Tensor:
        shape, dtype = self.broadcast(
            (tensor.shape, tensor.dtype) if tensor is not None else (torch.Size(), torch.uint8)
        )
        shared = (
            tensor.detach().cpu().contiguous()
            if self.rank == 0 and tensor is not None
            else torch.empty(shape, dtype=dtype)
        )
        if shared.numel():
            distributed.broadcast(shared.view(-1).view(torch.uint8), 0, self._commands)
        return shared
