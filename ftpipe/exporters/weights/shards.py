"""Writing safetensors shards one tensor at a time."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ftpipe.models.tensor_files import write_tensors
from ftpipe.pipeline.files import write_json

SHARD_BYTES = 5 * 10**9


def write_shards(
    tensors: Mapping[str, Tensor], blanks: dict[str, Tensor], folder: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write safetensors shards. `blanks` give each tensor's shape and dtype beforehand, for the headers."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, blank in blanks.items():
        if not shards or blank.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = blank
        room -= blank.nbytes
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors(folder / file, shard, tensors.__getitem__)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        size = sum(blank.nbytes for blank in blanks.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})
