"""What loading, checking and exporting a model need to know of its tokens. A run folder keeps it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.training.batches import TokenRows

_PROBE_ROWS, _POSITIONS_IN_A_ROW = 2, 8
_CONTEXT_TOKENS, _ANSWER_TOKENS = 128, 32


@dataclass(frozen=True)
class ProbeRow:
    ids: list[int]
    # The places whose logits are compared. Each predicts a trained token.
    positions: list[int]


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

    def to_json(self) -> dict[str, Any]:
        return {
            name: value for name, value in asdict(self).items() if name not in ("tokenizer_folder", "has_tools_as_text")
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], tokenizer_folder: Path, counts: dict[str, Any]) -> "TokenInfo":
        saved = {**saved, "probe": [ProbeRow(**row) for row in saved["probe"]]}
        return cls(tokenizer_folder, **saved, has_tools_as_text=bool(counts["tools_as_text"]))


def probe_of(rows: TokenRows) -> list[ProbeRow]:
    """Return the start of the first rows' answers, where training changes a model most."""
    probe = []
    for index in range(min(_PROBE_ROWS, len(rows))):
        sequence = rows.row(index)[0]
        places = np.flatnonzero(sequence.loss_mask[1:])
        # A prompt has no answer, so its last tokens stand in.
        places = places if len(places) else np.arange(len(sequence))[-_POSITIONS_IN_A_ROW:]
        places = places[places < places[0] + _ANSWER_TOKENS]
        start = max(int(places[0]) - _CONTEXT_TOKENS, 0)
        chosen = np.unique(places[np.linspace(0, len(places) - 1, _POSITIONS_IN_A_ROW).astype(int)])
        probe.append(ProbeRow(sequence.ids[start : chosen[-1] + 1].tolist(), (chosen - start).tolist()))
    return probe
