"""Feeds give the tokenize stage its rows by position, from a table or from a stream."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from ftpipe.data.order import Indices, Order, held_out_rows
from ftpipe.data.sources import streaming
from ftpipe.data.sources.locating import Source
from ftpipe.data.sources.table import RawRow, Table


class Feed(Protocol):
    @property
    def length(self) -> int | None:
        """Return the number of rows, or None for a stream."""

    @property
    def bytes_per_row(self) -> float: ...

    def read(self, start: int, stop: int) -> list[RawRow]:
        """Return the rows at these positions, as far as there are any."""

    def place(self, position: int) -> str: ...


class TableFeed:
    def __init__(self, table: Table, length: int, rows: Callable[[int, int], Indices] = np.arange) -> None:
        self.length = length
        self._table, self._rows = table, rows

    @property
    def bytes_per_row(self) -> float:
        return self._table.bytes_per_row

    def read(self, start: int, stop: int) -> list[RawRow]:
        return self._table.read(self._rows(min(start, self.length), min(stop, self.length)))

    def place(self, position: int) -> str:
        return self._table.place(int(self._rows(position, position + 1)[0]))


def split_table(table: Table, sources: Sequence[Source], held_out: int, seed: int | None) -> tuple[Feed, Feed]:
    """Return a table's training rows in their order, and its held-out rows."""
    held = held_out_rows(len(table), held_out)
    weights = [source.weight or 1 for source in sources] if any(source.weight for source in sources) else None
    order = Order(table.source_sizes, weights, held, seed)
    return TableFeed(table, len(order), order.rows), TableFeed(table, held_out, lambda start, stop: held[start:stop])


def split_streams(
    sources: Sequence[Source], held_out: int, seed: int | None, buffer: int, train_folder: Path, eval_folder: Path
) -> tuple[Feed, Feed]:
    """Return the streams' training rows in their order, and their held-out rows. The folders keep what is read."""
    return (
        streaming.StreamFeed(partial(streaming.training_rows, sources, held_out, seed, buffer), train_folder, sources),
        streaming.StreamFeed(partial(streaming.held_out_rows, sources, held_out), eval_folder, sources),
    )
