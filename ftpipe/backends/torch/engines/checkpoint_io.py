"""Saves and loads a checkpoint's weights and optimizer state, which may be sharded across ranks."""

import json
import math
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensor_ops import first_row, local_shard
from ftpipe.hardware.memory import free_main_memory
from ftpipe.models.safetensors_writer import TYPES, file_content, memory_of
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.digests import write_hashed
from ftpipe.pipeline.locks import run_in_background
from ftpipe.training.checkpoints import SLICES, STATE, WEIGHTS, SavedTensors, check_tensors, part_name

# A smaller checkpoint is written in a moment, so it is not worth a background thread.
_BACKGROUND_FROM_BYTES = 1 << 24
_SHARE_FOR_A_COPY = 0.5
_MESSAGE_BYTES = 1 << 26


class ParameterShard(NamedTuple):
    """The contiguous part of a flattened tensor that one rank holds."""

    # A view of the elements from `start` on. Writing to it changes the tensor.
    values: Tensor
    start: int
    shape: torch.Size
    # Whether every rank holds the whole tensor.
    is_replicated: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "ParameterShard":
        """Return this rank's shard of an FSDP tensor, or the whole of an unsharded tensor."""
        if not hasattr(tensor, "to_local"):
            return cls(tensor.detach(), 0, tensor.shape, True)
        row_size = tensor.numel() // max(len(tensor), 1)
        return cls(local_shard(tensor.detach()), first_row(tensor) * row_size, tensor.shape)


# By checkpoint file, and by name.
Shards = dict[str, dict[str, ParameterShard]]


class CheckpointIO:
    """Saves and restores a checkpoint's tensors. Rank 0 does the I/O for nodes that do not share its file system."""

    def __init__(self, ranks: ProcessGroup, is_sharded: bool) -> None:
        self._ranks, self._has_parts = ranks, is_sharded and ranks.size > 1
        self._writing: Future[dict[str, str]] = Future()

    def save(self, folder: Path, shards: Shards, in_background: bool) -> None:
        rank = self._ranks.rank
        if not self._has_parts:
            self._start(partial(_write, folder, False), {} if rank else shards, in_background)
            return
        parts = {
            part_name(file, rank): {name: each for name, each in own.items() if not (rank and each.is_replicated)}
            for file, own in shards.items()
        }
        self._start(partial(self._write_parts, folder, self._ranks_without_access(folder)), parts, in_background)

    def saved(self, wait: bool) -> dict[str, str] | None:
        """Return the digest of each file that the last `save` wrote, or None while any rank is still writing."""
        written = self._ranks.all_gather(self._writing.result() if wait or self._writing.done() else None)
        return None if None in written else {name: each for own in written for name, each in (own or {}).items()}

    def restore(self, folder: Path, shards: Shards) -> None:
        is_on_every_node = len(set(self._ranks.all_gather(_identity(folder)))) == 1
        reads = is_on_every_node or self._ranks.rank == 0
        if reads:
            check_tensors(folder, {name: each.shape for name, each in shards[WEIGHTS].items()})
        for file, own in shards.items():
            saved = SavedTensors(folder / file) if reads else None
            for name, (values, start, shape, _) in own.items():
                if saved and is_on_every_node:
                    values.copy_(_read(saved, name, start, values.numel()).view(values.shape))
                else:
                    whole = self._ranks.broadcast_tensor(_read(saved, name, 0, math.prod(shape)) if saved else None)
                    values.copy_(whole[start : start + values.numel()].view(values.shape))

    def _start(self, write: Callable[[Shards], dict[str, str]], shards: Shards, in_background: bool) -> None:
        size = sum(each.values.nbytes for own in shards.values() for each in own.values())
        has_room = size * self._ranks.local_size <= free_main_memory() * _SHARE_FOR_A_COPY
        if in_background and has_room and size >= _BACKGROUND_FROM_BYTES:
            copies = {file: {name: _copied(each) for name, each in own.items()} for file, own in shards.items()}
            self._writing = run_in_background(partial(write, copies))
        else:
            self._writing = Future()
            self._writing.set_result(write(shards))

    def _ranks_without_access(self, folder: Path) -> list[int]:
        """Return the ranks that cannot write to rank 0's `folder`. A local folder at the same path does not count."""
        mark = folder / uuid.uuid4().hex
        if self._ranks.rank == 0:
            mark.touch()
        seen = self._ranks.all_gather(_is_writable(self._ranks.broadcast(mark)))
        if self._ranks.rank == 0:
            mark.unlink()
        return [rank for rank, has_it in enumerate(seen) if rank and not has_it]

    def _write_parts(self, folder: Path, remote_ranks: list[int], parts: Shards) -> dict[str, str]:
        ranks = self._ranks
        if ranks.rank in remote_ranks:
            ranks.send_to_first(list(parts))
            for own in parts.values():
                for buffer in _content(own, True):
                    for first in range(0, len(buffer), _MESSAGE_BYTES):
                        ranks.send_to_first(bytes(buffer[first : first + _MESSAGE_BYTES]))
                ranks.send_to_first(None)
            return {}
        digests = _write(folder, True, parts)
        for rank in remote_ranks if ranks.rank == 0 else ():
            for file in ranks.receive(rank):
                digests[file] = write_hashed(folder / file, iter(partial(ranks.receive, rank), None))
        return digests


def _write(folder: Path, are_parts: bool, shards: Shards) -> dict[str, str]:
    return {file: write_hashed(folder / file, _content(own, are_parts)) for file, own in shards.items()}


def _content(shards: dict[str, ParameterShard], is_part: bool) -> Iterator[Any]:
    tensors = {name: each.values.reshape(-1 if is_part else each.shape) for name, each in shards.items()}
    places = {name: [list(each.shape), each.start] for name, each in shards.items()}
    return file_content(tensors, tensors.__getitem__, {SLICES: json.dumps(places)} if is_part else {})


def _copied(shard: ParameterShard) -> ParameterShard:
    return shard._replace(values=shard.values.to("cpu", copy=True))


def _read(saved: SavedTensors, name: str, start: int, count: int) -> Tensor:
    values = torch.empty(count, dtype=getattr(torch, TYPES[saved.kinds[name][0]][0]))
    if count:
        saved.read_into(memory_of(values), name, start)
    return values


def _identity(folder: Path) -> str | None:
    return (read_json(folder / STATE) or {}).get("digest")


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK)
