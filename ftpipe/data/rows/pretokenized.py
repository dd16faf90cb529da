"""Rows that hold token ids already, with the labels or masks that other trainers write beside them."""

from typing import Any

from ftpipe.data.rows.records import Pretokenized, Record, RowError, as_list, take

_NO_LOSS = -100
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")


def read_pretokenized(ids: Any, rest: Record) -> Pretokenized:
    """Read a row's ids, and take from its other columns those that say which are trained."""
    ids = _numbers(ids, "input_ids")

    def column(name: str, default: list[int]) -> list[int]:
        if (given := take(rest, name)) is None:
            return default
        if len(values := _numbers(given, name)) != len(ids):
            raise RowError(f"{name} has {len(values):,} entries, and input_ids {len(ids):,}")
        return values

    ones, labels = [1] * len(ids), column("labels", ids)
    if any(label not in (token, _NO_LOSS) for token, label in zip(ids, labels, strict=True)):
        raise RowError(f"each label must be its own token's id or {_NO_LOSS}; labels must not be shifted")
    attention, masks = column("attention_mask", ones), [column(name, ones) for name in _MASKS]
    kept = [at for at, flag in enumerate(attention) if flag]
    positions = column("position_ids", list(range(len(ids))))
    is_packed = (
        any(positions[at] == 0 for at in kept[1:]) or len(_numbers(take(rest, "seq_lengths"), "seq_lengths")) > 1
    )
    if is_packed or max(attention, default=0) > 1:
        raise RowError("the row is several sequences packed together; give each as a row, and ftpipe packs them")
    if any(value not in (0, 1) for mask in masks for value in mask):
        raise RowError("a mask must hold only 0 and 1")
    trained = [labels[at] != _NO_LOSS and all(mask[at] for mask in masks) for at in kept]
    return Pretokenized([ids[at] for at in kept], trained)


def _numbers(value: Any, name: str) -> list[int]:
    values = as_list(value or [], name)
    if not all(isinstance(each, int) for each in values):
        raise RowError(f"{name} must be a list of whole numbers")
    return values
