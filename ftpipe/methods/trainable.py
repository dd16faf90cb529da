"""What is trained and where it starts, by rules that every backend shares."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ftpipe.backends.job import Job
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.permutation import seed_from

Floats = NDArray[np.float32]
# Reads a run of an embedding table's rows. Past the end it gives none.
Table = Callable[[int, int], Floats]

# Tokens that never occurred in training were all pushed the same way, or never moved from zero.
# In SmolLM2, chat tokens have a twin at a cosine of 0.9998 before instruction tuning and 0.993 after it.
_TWIN_SIMILARITY = 0.999
_VANISHED_NORM = 0.05
_ROWS_AT_ONCE = 8192


def down_matrix(seed: int, name: str, shape: tuple[int, ...]) -> Floats:
    """LoRA's A, as (rank, inputs). As peft's own start, but from NumPy, so that every backend begins alike."""
    generator = np.random.Generator(np.random.PCG64(seed_from("adapter", seed, name)))
    return ((generator.random(shape) * 2 - 1) / math.sqrt(shape[1])).astype(np.float32)


def frozen_rank(rank: int, unfreeze_ratio: float) -> int:
    """How many of a weight's singular directions OSFT freezes."""
    # Rounded first, since 10 * (1 - 0.9) falls just short of 1.
    return min(math.floor(round(rank * (1 - unfreeze_ratio), 6)), rank - 1)


def matching(names: Sequence[str], wanted: list[str] | None, key: str, what: str) -> list[str]:
    """The names that end as one of `wanted` does, or all of them."""
    for ending in wanted or []:
        if not any(_ends_with(name, ending) for name in names):
            known = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()})
            raise InputError(
                f"{key} names {ending}, which is no {what}.{did_you_mean(ending, known)} They are: {', '.join(known)}."
            )
    return [name for name in names if not wanted or any(_ends_with(name, ending) for ending in wanted)]


def target_layers(linear: Sequence[str], wanted: list[str] | None) -> list[str]:
    # A block's layers have its number in their names.
    in_blocks = [name for name in linear if any(part.isdigit() for part in name.split("."))]
    return matching(in_blocks, wanted, "method.targets", "linear layer of this model's blocks")


def shortest_names(layers: list[str], all_names: Iterable[str]) -> list[str]:
    """`q_proj` and the like where that selects the same layers, as serving engines expect."""
    endings = {name.rpartition(".")[2] for name in layers}
    return (
        sorted(endings) if {name for name in all_names if name.rpartition(".")[2] in endings} == {*layers} else layers
    )


def token_rows(job: Job, tables: Iterable[Table], added: Iterable[int]) -> list[int]:
    """The tokens whose embedding rows an adapter must train. `tables` are the input's and, if untied, the head's."""
    if job.template_is_foreign:
        return sorted({*job.chat_token_ids, *added})
    return sorted({*added, *(token for table in tables for token in _untrained(table, job.chat_token_ids))})


def _untrained(table: Table, token_ids: list[int]) -> list[int]:
    if not token_ids:
        return []
    rows = np.concatenate([table(token, token + 1) for token in token_ids])
    twins, first = np.zeros(len(rows), np.int64), 0
    while len(block := table(first, first + _ROWS_AT_ONCE)):
        twins += (_directions(rows) @ _directions(block).T > _TWIN_SIMILARITY).sum(1)
        first += len(block)
    typical = np.median(np.linalg.norm(table(0, _ROWS_AT_ONCE), axis=1))
    # Every row is its own twin.
    untrained = (twins > 1) | (np.linalg.norm(rows, axis=1) < _VANISHED_NORM * typical)
    return [token for token, flag in zip(token_ids, untrained.tolist(), strict=True) if flag]


def _directions(rows: Floats) -> Floats:
    lengths: Floats = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows / np.maximum(lengths, 1e-12)).astype(np.float32, copy=False)


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
