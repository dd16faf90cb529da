"""A teacher's predictions. Those for the data's rows are cached by the rows' tokens, so any student finds them."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.inference.session import Session
from ftpipe.objectives.distill import with_teacher
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.reporting import count, duration
from ftpipe.pipeline.store import Entry, Task, Work
from ftpipe.training.batches import TokenRows
from ftpipe.training.evaluation import OnRows, token_predictions
from ftpipe.training.needs import Predictions, Teacher
from ftpipe.training.objective import need_of

VERSION = 1
# An interruption loses one block. They grow, so that a large data set makes few entries.
_FEWEST_SEQUENCES, _MOST_SEQUENCES, _GROWTH = 128, 2048, 0.25
_OPEN_BLOCKS = 32
# A block's folder, and the first and the last of a sequence's tokens in its arrays.
Place = tuple[Path, int, int]


def taught(session: Session, sequences: Sequence[TokenSequence], check: Callable[[], None]) -> list[TokenSequence]:
    """Give sequences the teacher's predictions, unless they come with them from the cache."""
    if all(each.values for each in sequences):
        return list(sequences)
    found = _predictions(session, sequences, lambda _: check())
    return [with_teacher(*pair, _vocabulary(session)) for pair in zip(sequences, found, strict=True)]


def with_cached_teacher(session: Session, rows: TokenRows) -> TokenRows:
    """Return the rows with the teacher's predictions. It is loaded only for rows that it has never seen."""
    store = session.context.store
    wanted = {_digest(each): (at, n) for at in range(len(rows)) for n, each in enumerate(rows.row(at))}
    index = ["the teacher's blocks", _task(session, "").key]
    # With the lock, trials that run side by side ask the teacher once.
    with store.lock(digest_of(index)[:32], "the teacher's predictions"):
        known = (store.get(index) or {}).get("blocks", [])
        blocks = [each for each in known if store.peek(_task(session, each))[0] == "cached"]
        places: dict[str, Place] = {}
        for each in blocks:
            places |= _places(store.get_or_build(_task(session, each), lambda _: {}))
        for block, entry in _new_blocks(session, rows, {key: wanted[key] for key in wanted if key not in places}):
            store.put(index, {"blocks": (blocks := [*blocks, block])})
            places |= _places(entry)
    return _Taught(rows, {digest: places[digest] for digest in wanted}, _vocabulary(session))


def _new_blocks(session: Session, rows: TokenRows, missing: dict[str, tuple[int, int]]) -> Iterator[tuple[str, Entry]]:
    """Ask the teacher. `missing` gives each sequence's row, and its number in that row."""
    if not missing:
        return
    context, digests, done, started = session.context, list(missing), 0, time.perf_counter()
    with context.reporter.progress("asking the teacher about row", len(digests)) as bar:

        def show(more: float) -> None:
            bar.update(done + more)

        while block := digests[done : done + min(max(_FEWEST_SEQUENCES, int(done * _GROWTH)), _MOST_SEQUENCES)]:
            build = partial(_build, session, [rows.row(at)[n] for at, n in map(missing.__getitem__, block)], show)
            yield digest_of(block), context.store.get_or_build(_task(session, digest_of(block)), build, says_why=False)
            done += len(block)
    context.reporter.info(f"  the teacher read {count(done, 'row')} in {duration(time.perf_counter() - started)}")


@dataclass(frozen=True)
class _Taught:
    rows: TokenRows
    places: dict[str, Place]
    vocabulary: int
    arrays: Callable[[Path], Predictions] = field(default_factory=lambda: lru_cache(_OPEN_BLOCKS)(_mapped))

    def __len__(self) -> int:
        return len(self.rows)

    def row(self, index: int) -> Row:
        return [with_teacher(each, self._of(each), self.vocabulary) for each in self.rows.row(index)]

    def lengths(self) -> NDArray[np.int64]:
        return self.rows.lengths()

    @property
    def longest(self) -> int:
        return self.rows.longest

    def _of(self, sequence: TokenSequence) -> Predictions:
        folder, start, stop = self.places[_digest(sequence)]
        return Predictions._make(np.array(each[start:stop]) for each in self.arrays(folder))


def _mapped(folder: Path) -> Predictions:
    return Predictions(*(np.load(folder / f"{name}.npy", mmap_mode="r") for name in Predictions._fields))


def _build(session: Session, sequences: Row, on_rows: OnRows, work: Work) -> dict[str, Any]:
    found = _predictions(session, sequences, on_rows)
    for name, arrays in zip(Predictions._fields, zip(*found, strict=True), strict=True):
        np.save(work.folder / f"{name}.npy", np.concatenate(arrays))
    return {"sequences": list(map(_digest, sequences)), "tokens": [len(each.log_probs) for each in found]}


def _places(entry: Entry) -> dict[str, Place]:
    bounds = pairwise([0, *accumulate(entry.result["tokens"])])
    return {digest: (entry.folder, *each) for digest, each in zip(entry.result["sequences"], bounds, strict=True)}


def _predictions(session: Session, sequences: Sequence[TokenSequence], on_rows: OnRows) -> list[Predictions]:
    need, retry = _need(session), session.teacher.oom_retry
    return token_predictions(retry, sequences, need.temperature, on_rows, top_k=need.top_k)


def _task(session: Session, block: str) -> Task:
    """Nothing of the student is in it."""
    teacher, need = session.teacher.context, _need(session)
    spec = {"top k": need.top_k, "temperature": need.temperature}
    arithmetic = {"device": teacher.device.kind, "precision": teacher.device.precision}
    return Task("teacher", VERSION, spec | arithmetic, {"the teacher": teacher.model.weights_digest, "rows": block})


def _need(session: Session) -> Teacher:
    need = need_of(session.context.config.objective.build(), Teacher)
    assert need
    return need


def _digest(sequence: TokenSequence) -> str:
    return hashlib.blake2b(sequence.ids.tobytes() + sequence.loss_mask.tobytes(), digest_size=12).hexdigest()


def _vocabulary(session: Session) -> int:
    config = session.context.model.config
    return int(config.get("text_config", config).get("vocab_size") or session.tokens.vocabulary_size)
