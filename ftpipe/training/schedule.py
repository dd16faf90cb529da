"""What each training step uses: its rows (epochs, shuffling, length groups), learning rate and fp16 loss scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Row
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.seeded_shuffle import permuted, seed_from
from ftpipe.training.settings import TrainSettings


class TokenRows(Protocol):
    """Tokenized rows with random access. A row is one or more token sequences."""

    def __len__(self) -> int: ...

    def row(self, index: int) -> Row: ...

    def lengths(self) -> NDArray[np.int64]: ...

    @property
    def longest(self) -> int: ...


@dataclass(frozen=True)
class MappedRows:
    """A lazily transformed dataset, whose row `i` is `make_row(i)`."""

    source: TokenRows
    make_row: Callable[[int], Row]
    longest: int

    def __len__(self) -> int:
        return len(self.source)

    def row(self, index: int) -> Row:
        return self.make_row(index)

    def lengths(self) -> NDArray[np.int64]:
        return self.source.lengths()


@dataclass(frozen=True)
class SelectedRows:
    """The rows of a dataset that are at `indices`."""

    source: TokenRows
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def row(self, index: int) -> Row:
        return self.source.row(self.indices[index])

    def lengths(self) -> NDArray[np.int64]:
        return self.source.lengths()[list(self.indices)]

    @property
    def longest(self) -> int:
        return self.source.longest


class Batches:
    """Maps each step to its rows' indices. Batches span epochs, so only a run's last batch can be short."""

    def __init__(self, rows: TokenRows, train: TrainSettings, seed: int, unfilled_rows: int = 0) -> None:
        # When continuing earlier runs: how many rows their partial last batches were short of.
        self._unfilled_rows = unfilled_rows
        self._rows, self._batch_size = rows, train.batch_size
        self._seed = seed if train.shuffle else None
        self._groups = _length_groups(rows, train.length_groups) if train.length_groups else None
        self._grouped: tuple[int, NDArray[np.int64]] | None = None
        if train.max_steps is not None:
            self.total_rows = train.max_steps * train.batch_size - unfilled_rows
        else:
            assert train.epochs is not None
            self.total_rows = max(round(train.epochs * len(rows)), 1)
        self.steps = math.ceil((self.total_rows + unfilled_rows) / train.batch_size)

    def rows_read(self, step: int) -> int:
        return min(step * self._batch_size - self._unfilled_rows, self.total_rows)

    def ends_epoch(self, step: int) -> bool:
        return self.rows_read(step) // len(self._rows) > self.rows_read(step - 1) // len(self._rows)

    def indices(self, step: int) -> list[int]:
        return list(self.indices_between(self.rows_read(step - 1), self.rows_read(step)).tolist())

    def indices_between(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the indices of the rows that the run reads from its `start`th to before its `stop`th."""
        epochs, indices = np.divmod(np.arange(start, stop), len(self._rows))
        for epoch in np.unique(epochs).tolist():
            chosen = epochs == epoch
            if self._groups:
                indices[chosen] = self._grouped_order(self._groups, epoch)[indices[chosen]]
            # The first epoch was shuffled before it was tokenized.
            elif epoch and self._seed is not None:
                indices[chosen] = permuted(indices[chosen], len(self._rows), seed_from("epoch", self._seed, epoch))
        return np.asarray(indices)

    def _grouped_order(self, groups: list[NDArray[np.int64]], epoch: int) -> NDArray[np.int64]:
        def shuffled(size: int, *what: object) -> NDArray[np.int64]:
            return permuted(np.arange(size), size, seed_from("length groups", self._seed, epoch, *what))

        if self._grouped is None or self._grouped[0] != epoch:
            order = [groups[at][shuffled(len(groups[at]), at)] for at in shuffled(len(groups)).tolist()]
            self._grouped = epoch, np.concatenate(order)
        return self._grouped[1]


def _length_groups(rows: TokenRows, how_many: int) -> list[NDArray[np.int64]]:
    """Split the rows by length into groups of equal size, with the remainder in the last."""
    if how_many > len(rows):
        raise InputError(f"train.length_groups={how_many} is more than the {len(rows):,} rows to train on. Lower it.")
    return np.split(np.argsort(rows.lengths(), kind="stable"), np.arange(1, how_many) * (len(rows) // how_many))


def _warmup_steps(train: TrainSettings, total_steps: int) -> int:
    steps, is_axolotl = train.warmup_steps, train.warmup_rule == "axolotl"
    if steps is None:
        share = (train.warmup_ratio or 0) * total_steps
        steps = min(int(share) if is_axolotl else math.ceil(round(share, 9)), train.max_warmup_steps or total_steps)
    return 2 if is_axolotl and steps == 1 else steps


def learning_rate(train: TrainSettings, step: int, total_steps: int) -> float:
    """Return the learning rate of a step, counted from 1. By default it is never zero, not even at either end."""
    assert train.lr is not None
    warmup = _warmup_steps(train, total_steps)
    if step <= warmup:
        return train.lr * (step if train.warmup_rule == "ftpipe" else step - 1) / warmup
    if train.schedule == "constant":
        return train.lr
    decay_steps = total_steps - warmup
    if train.schedule == "wsd":
        decay_steps = min(decay_steps, max(round(train.decay_ratio * total_steps), 1) + 1)
    progress = max(1 - (total_steps - step + 1) / decay_steps, 0)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if train.schedule == "cosine" else 1 - progress
    return train.min_lr + (train.lr - train.min_lr) * remaining


@dataclass(frozen=True)
class LossScale:
    """The state of fp16 loss scaling, which keeps small gradients from underflowing."""

    value: float
    # Steps in a row that did not overflow since the scale last changed, and steps in a row that did.
    clean: int = 0
    skipped: int = 0

    @classmethod
    def start(cls, train: TrainSettings) -> "LossScale":
        return cls(train.loss_scale_start if train.loss_scale == "dynamic" else train.loss_scale)

    def after(self, overflowed: bool, train: TrainSettings) -> "LossScale":
        if train.loss_scale != "dynamic":
            return replace(self, skipped=self.skipped + 1 if overflowed else 0)
        if overflowed:
            return LossScale(max(self.value / train.loss_scale_factor, train.loss_scale_min), 0, self.skipped + 1)
        if self.clean + 1 >= train.loss_scale_window:
            return LossScale(min(self.value * train.loss_scale_factor, train.loss_scale_max))
        return LossScale(self.value, self.clean + 1)


def overflow_advice(train: TrainSettings) -> str:
    lower = "train.loss_scale_start" if train.loss_scale == "dynamic" else "train.loss_scale"
    return (
        "Use device.precision=bf16, or fp32 on a GPU without bf16, since many models that were trained in bf16 do not "
        f"fit fp16's range. Or, with device.precision=fp16, lower {lower} or train.lr."
    )
