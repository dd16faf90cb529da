"""Selects a few short training excerpts on which logits are compared, to verify training backends and exports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Spans, TokenSequence, spans_from_json, spans_within
from ftpipe.data.tokens.shards import ShardRows

# The folder, next to the tokenizer folder, that holds the probe rows' images.
PROBE_IMAGES = "probe_images"
_PROBE_ROWS, _POSITIONS_IN_A_ROW = 2, 8
_CONTEXT_TOKENS, _ANSWER_TOKENS = 128, 32
# The most tokens of a row that a check runs on the CPU. Of a longer row it takes the end, at its true positions.
LONGEST_PROBE = 2048


@dataclass(frozen=True)
class ProbeRow:
    ids: list[int]
    # The indices into `ids` whose logits are compared. Each predicts a trained token.
    positions: list[int]
    spans: Spans = ()
    # The position id of the first token.
    first_position: int = 0

    @property
    def text_ids(self) -> list[int]:
        """Return the token ids without the images' tokens."""
        in_spans = {at for span in self.spans for at in range(span.start, span.stop)}
        return [token for at, token in enumerate(self.ids) if at not in in_spans]

    def to_json(self) -> dict[str, Any]:
        spans = {"media": [span.to_json() for span in self.spans]} if self.spans else {}
        shift = {"first_position": self.first_position} if self.first_position else {}
        return {"ids": self.ids, "positions": self.positions, **spans, **shift}

    @classmethod
    def from_json(cls, saved: dict[str, Any], tokenizer_folder: Path) -> "ProbeRow":
        spans = spans_from_json(saved.get("media", ()), tokenizer_folder.parent / PROBE_IMAGES)
        return cls(saved["ids"], saved["positions"], spans, saved.get("first_position", 0))


def probe_of(rows: ShardRows, first_with_spans: int | None = None, longest: int = 0) -> list[ProbeRow]:
    """Select up to two short excerpts of the training rows, on which two versions of a model can be compared."""
    # The excerpts end shortly after the answer begins, which is where training changes a model most.
    sequences = [rows.row(index)[0] for index in range(min(_PROBE_ROWS, len(rows)))]
    if first_with_spans is not None:
        # One row with images is enough, since an image takes long in fp32 on a CPU.
        with_spans = next(each for each in rows.row(first_with_spans) if each.spans)
        sequences = [with_spans, *[each for each in sequences if not each.spans][:1]]
    elif longest > _CONTEXT_TOKENS + _ANSWER_TOKENS:
        # Training's sequences (up to `longest` tokens) are longer than an excerpt, so check late positions too.
        farthest = max(rows.row(int(rows.lengths().argmax())), key=len)
        # Where training samples its answers, it reaches further than its rows do.
        return [_start_of_answer(sequences[0]), _end_of(farthest, max(longest - rows.longest, 0))]
    return list(map(_start_of_answer, sequences))


def _predicting_positions(sequence: TokenSequence) -> NDArray[np.int64]:
    """Return the positions at which to compare logits: those that predict an answer token."""
    places = np.flatnonzero(sequence.loss_mask[1:])
    places = places[places >= sequence.spans[0].stop] if sequence.spans else places
    # A prompt has no answer, so its last tokens stand in.
    return places if len(places) else np.arange(len(sequence))[-_POSITIONS_IN_A_ROW:]


def _spread_over(places: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.unique(places[np.linspace(0, len(places) - 1, _POSITIONS_IN_A_ROW).astype(int)])


def _end_of(sequence: TokenSequence, shift: int) -> ProbeRow:
    places = _predicting_positions(sequence)
    start = max(int(places[-1]) + 1 - LONGEST_PROBE, 0)
    chosen = _spread_over(places[places >= start])
    return ProbeRow(sequence.ids[start : chosen[-1] + 1].tolist(), (chosen - start).tolist(), (), start + shift)


def _start_of_answer(sequence: TokenSequence) -> ProbeRow:
    places = _predicting_positions(sequence)
    chosen = _spread_over(places[places < places[0] + _ANSWER_TOKENS])
    start, stop = 0 if sequence.spans else max(int(places[0]) - _CONTEXT_TOKENS, 0), int(chosen[-1]) + 1
    spans = spans_within(sequence.spans, start, stop)
    return ProbeRow(sequence.ids[start:stop].tolist(), (chosen - start).tolist(), spans)
