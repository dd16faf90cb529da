"""The frozen vision tower's outputs on disk, one file for each image."""

import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ftpipe.pipeline.files import replacing

Tensors = dict[str, Tensor]
_CHECKSUM_BYTES = 4


class StoredFeatures:
    """Ranks and a sweep's trials fill one folder together. A file that is damaged counts as missing."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # A large model's features can outgrow any disk, and checkpoints need room too.
        self._folder, self._reserve = folder, shutil.disk_usage(folder).free // 2

    def get(self, digest: str) -> Tensors | None:
        with suppress(OSError, SafetensorError):
            content = (self._folder / digest).read_bytes()
            if content[:_CHECKSUM_BYTES] == _checksum(body := content[_CHECKSUM_BYTES:]):
                return dict(load(body))
        return None

    def put(self, digest: str, tensors: Tensors) -> None:
        if shutil.disk_usage(self._folder).free > self._reserve:
            body = save({name: each.cpu().contiguous().clone() for name, each in tensors.items()})
            with replacing(self._folder / digest) as scratch:
                scratch.write_bytes(_checksum(body) + body)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
