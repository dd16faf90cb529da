"""What loading, checking and exporting a model need to know of its tokens. A run folder keeps it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.images.media import Media, as_prompt
from ftpipe.data.sequences import TokenSequence
from ftpipe.training.batches import TokenRows

# The folder beside the tokenizer's that holds the probe's images.
PROBE_IMAGES = "probe_images"
_PROBE_ROWS, _POSITIONS_IN_A_ROW = 2, 8
_CONTEXT_TOKENS, _ANSWER_TOKENS = 128, 32
# The most tokens of a row that a check runs on the CPU. Of a longer row it takes the end, at its true positions.
LONGEST_PROBE = 2048


@dataclass(frozen=True)
class ProbeRow:
    ids: list[int]
    # The places whose logits are compared. Each predicts a trained token.
    positions: list[int]
    media: tuple[Media, ...] = ()
    # The position that the first of `ids` is given.
    first_position: int = 0

    @property
    def with_images(self) -> list[int]:
        return as_prompt(self.ids, self.media)

    @property
    def text_ids(self) -> list[int]:
        return [
            token for at, token in enumerate(self.ids) if not any(each.start <= at < each.stop for each in self.media)
        ]

    def to_json(self) -> dict[str, Any]:
        media = {"media": [list(each[:3]) for each in self.media]} if self.media else {}
        shift = {"first_position": self.first_position} if self.first_position else {}
        return {"ids": self.ids, "positions": self.positions, **media, **shift}

    @classmethod
    def from_json(cls, saved: dict[str, Any], images: Path) -> "ProbeRow":
        media = (
            Media(start, stop, digest, images / Path(digest).name) for start, stop, digest in saved.get("media", ())
        )
        return cls(saved["ids"], saved["positions"], tuple(media), saved.get("first_position", 0))


@dataclass(frozen=True)
class TokenInfo:
    # With the template in use and any added tokens. For conversations, its EOS is the trained terminator.
    tokenizer_folder: Path
    # The terminators that training labels, the main one first.
    stop_token_ids: list[int]
    # The added tokens that the template emits for these rows.
    chat_token_ids: list[int]
    # The template is not the model's own, so the model has not seen its tokens in these roles.
    template_is_foreign: bool
    is_chat: bool
    # data.system, else the system prompt that the first training rows have in common.
    system: str | None
    longest: int
    probe: list[ProbeRow]
    # Training wrote tools into the text, since the template cannot show them. run.json has this among its counts.
    has_tools_as_text: bool = False
    # Some of the rows have images. The tokenizer's folder then has the processor too.
    has_images: bool = False

    def to_json(self) -> dict[str, Any]:
        left_out = "tokenizer_folder", "has_tools_as_text", *["has_images"] * (not self.has_images)
        saved = {name: value for name, value in vars(self).items() if name not in left_out}
        return saved | {"probe": [row.to_json() for row in self.probe]}

    @classmethod
    def from_json(cls, saved: dict[str, Any], tokenizer_folder: Path, counts: dict[str, Any]) -> "TokenInfo":
        saved = {
            **saved,
            "probe": [ProbeRow.from_json(row, tokenizer_folder.parent / PROBE_IMAGES) for row in saved["probe"]],
        }
        return cls(tokenizer_folder, **saved, has_tools_as_text=bool(counts["tools_as_text"]))


def probe_of(rows: TokenRows, first_with_images: int | None = None, longest: int = 0) -> list[ProbeRow]:
    """Return the start of the first rows' answers, where training changes a model most.

    Where the `longest` trained sequence goes further than those, the end of the longest row stands for the second.
    """
    sequences = [rows.row(index)[0] for index in range(min(_PROBE_ROWS, len(rows)))]
    if first_with_images is not None:
        # One is enough, since an image takes long in fp32 on a CPU.
        pictured = next(each for each in rows.row(first_with_images) if each.media)
        sequences = [pictured, *[each for each in sequences if not each.media][:1]]
    elif longest > _CONTEXT_TOKENS + _ANSWER_TOKENS:
        farthest = max(rows.row(int(rows.lengths().argmax())), key=len)
        # Where training samples its answers, it reaches further than its rows do.
        return [_probe_row(sequences[0]), _end_of(farthest, max(longest - rows.longest, 0))]
    return list(map(_probe_row, sequences))


def _predicting(sequence: TokenSequence) -> NDArray[np.int64]:
    """Return the places that predict a trained token, after the first image if there is one."""
    places = np.flatnonzero(sequence.loss_mask[1:])
    places = places[places >= sequence.media[0].stop] if sequence.media else places
    # A prompt has no answer, so its last tokens stand in.
    return places if len(places) else np.arange(len(sequence))[-_POSITIONS_IN_A_ROW:]


def _spread_over(places: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.unique(places[np.linspace(0, len(places) - 1, _POSITIONS_IN_A_ROW).astype(int)])


def _end_of(sequence: TokenSequence, shift: int) -> ProbeRow:
    places = _predicting(sequence)
    start = max(int(places[-1]) + 1 - LONGEST_PROBE, 0)
    chosen = _spread_over(places[places >= start])
    return ProbeRow(sequence.ids[start : chosen[-1] + 1].tolist(), (chosen - start).tolist(), (), start + shift)


def _probe_row(sequence: TokenSequence) -> ProbeRow:
    places = _predicting(sequence)
    places = places[places < places[0] + _ANSWER_TOKENS]
    start = 0 if sequence.media else max(int(places[0]) - _CONTEXT_TOKENS, 0)
    chosen = _spread_over(places)
    media = tuple(each for each in sequence.media if each.stop <= chosen[-1] + 1)
    return ProbeRow(sequence.ids[start : chosen[-1] + 1].tolist(), (chosen - start).tolist(), media)
