"""What is trained and where it starts, by rules that every backend shares."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.permutation import seed_from
from ftpipe.training.device_probe import Floats

# Reads a run of an embedding table's rows. Past the end it gives none.
Table = Callable[[int, int], Floats]

# Tokens that never occurred in training were all pushed the same way, or never moved from zero.
# In SmolLM2, chat tokens have a twin at a cosine of 0.9998 before instruction tuning and 0.993 after it.
_TWIN_SIMILARITY = 0.999
_VANISHED_NORM = 0.05
_ROWS_AT_ONCE = 8192


def down_matrix(seed: int, name: str, shape: tuple[int, ...]) -> Floats:
    """Return LoRA's initial A, as (rank, inputs). It is drawn as peft's is, but by NumPy, so all backends agree."""
    generator = np.random.Generator(np.random.PCG64(seed_from("adapter", seed, name)))
    return ((generator.random(shape) * 2 - 1) / math.sqrt(shape[1])).astype(np.float32)


def saved_modules(names: Sequence[str], wanted: list[str] | None) -> list[str]:
    """Return the names that end as one of `wanted` does."""
    for ending in wanted or []:
        if not any(_ends_with(name, ending) for name in names):
            known = sorted({last for name in names if not (last := name.rpartition(".")[2]).isdigit()})
            inside = {ending + f".{name}".partition(f".{ending}")[2] for name in names if f".{ending}." in f".{name}"}
            advice = f" Name what it holds, such as {min(inside)}." if inside else did_you_mean(ending, known)
            raise InputError(
                f"method.modules_to_save names {ending}, which is no layer of this model that has weights."
                f"{advice} They are: {', '.join(known)}."
            )
    return [name for name in names if any(_ends_with(name, ending) for ending in wanted or [])]


def refuse_quantized(saved: list[str]) -> None:
    """Refuse these modules, which are to train in full but have 4-bit weights."""
    if saved:
        raise InputError(
            f"method.modules_to_save names {saved[0]}, whose 4-bit weights cannot be trained. "
            "Remove it, or use method=lora on an unquantized model."
        )


def shortest_names(layers: list[str], all_names: Iterable[str]) -> list[str]:
    """Return `q_proj` and the like where that selects the same layers, as serving engines expect."""
    endings = {name.rpartition(".")[2] for name in layers}
    return (
        sorted(endings) if {name for name in all_names if name.rpartition(".")[2] in endings} == {*layers} else layers
    )


def token_rows(tables: Iterable[Table], chat_tokens: list[int], added: Iterable[int], is_foreign: bool) -> list[int]:
    """Return the tokens whose embedding rows an adapter must train. `tables` are the input's and an untied head's."""
    # Under a template that is not its own, the model has not seen the chat tokens in these roles.
    if is_foreign:
        return sorted({*chat_tokens, *added})
    return sorted({*added, *(token for table in tables for token in _untrained(table, chat_tokens))})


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
