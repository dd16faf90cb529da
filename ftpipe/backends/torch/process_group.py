"""Sets up torch.distributed, and provides the collectives on Python objects that ranks use outside the engine."""

import ipaddress
import os
import socket
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

import psutil
import torch
from torch import Tensor, distributed

from ftpipe.hardware.devices import ACCELERATORS
from ftpipe.pipeline.errors import FtpipeError, first_line

Value = TypeVar("Value")
# Other ranks wait while rank 0 tokenizes or saves, so the timeout is long. The heartbeat notices a dead rank.
_PATIENCE, _EXCHANGE_LIMIT = timedelta(days=7), timedelta(minutes=30)
_KEY = "ftpipe/address of the last rank"


class ProcessGroup:
    """The ranks that train together. Before `join` is called, the group is just this process."""

    rank = local_rank = 0
    size = local_size = 1

    def join(self, meeting_file: Path | None) -> None:
        """Rendezvous with the other ranks, through `meeting_file` or else at MASTER_ADDR."""
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank, self.local_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        backends = "cpu:gloo"
        for kind, each in ACCELERATORS.items():
            if each.is_expected() and (backend := resolve_name(each.torch_device).collective_backend()):
                backends += f",{kind}:{backend}"
        store = distributed.PrefixStore("ftpipe", self._meet(meeting_file))
        distributed.init_process_group(backends, None, _EXCHANGE_LIMIT, self.size, self.rank, store)
        self._commands = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        # Background threads need separate groups: the checkpoint writer, and the one that prefetches the next step.
        self._point_to_point = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        self._scattering = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def _meet(self, file: Path | None) -> distributed.Store:
        method = file.as_uri() if file else "env://"
        try:
            store, *_ = next(distributed.rendezvous(method, self.rank, self.size, timeout=_EXCHANGE_LIMIT))
            if file is None:
                choose_interface(store, self.rank == self.size - 1)
        except (distributed.DistError, OSError) as error:
            place = file or f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            raise FtpipeError(
                f"Rank {self.rank} could not meet the others at {place}: {first_line(error).rstrip('.')}. "
                "Check that every rank has started, and that each node can reach that port."
            ) from None
        return cast(distributed.Store, store)

    def broadcast(self, value: Value) -> Value:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, 0, self._commands)
        return box[0]

    def scatter(self, values: list[Value]) -> Value:
        """Scatter a list from rank 0, and return this rank's item."""
        box: list[Any] = [None]
        distributed.scatter_object_list(box, None if self.rank else values, 0, self._scattering)
        return cast(Value, box[0])

    def send_to_first(self, value: object) -> None:
        distributed.send_object_list([value], 0, self._point_to_point, torch.device("cpu"))

    def receive(self, rank: int) -> Any:
        box = [None]
        distributed.recv_object_list(box, rank, self._point_to_point, torch.device("cpu"))
        return box[0]

    def barrier(self) -> None:
        distributed.barrier(self._commands)

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self._commands)
        return values

    def all_reduce(self, *numbers: float) -> list[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._commands)
        return list(totals.tolist())

    def broadcast_tensor(self, tensor: Tensor | None) -> Tensor:
        """Return rank 0's tensor on every rank's CPU. The other ranks pass None."""
        shape, dtype = self.broadcast((torch.Size(), torch.uint8) if tensor is None else (tensor.shape, tensor.dtype))
        shared = torch.empty(shape, dtype=dtype) if tensor is None else tensor.detach().cpu().contiguous()
        if self.size > 1 and shared.numel():
            distributed.broadcast(shared.view(-1).view(torch.uint8), 0, self._commands)
        return shared


def choose_interface(store: Any, is_last_rank: bool) -> None:
    """Point gloo at the network interface that reaches the other nodes. Its default can be 127.0.1.1 on Ubuntu."""
    own = _address_towards(os.environ["MASTER_ADDR"])
    if is_last_rank:
        store.set(_KEY, own)
    if ipaddress.ip_address(own).is_loopback:
        # This is node 0, whose route to itself does not show the right interface.
        own = _address_towards(store.get(_KEY).decode())
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)[0]
    # Connecting a datagram socket only looks the route up. Nothing is sent.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0]).partition("%")[0]
