"""From rendered turns to tokens, and which of those are labelled."""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ftpipe.data.chat.turns import Turn, merged
from ftpipe.data.images.expanding import ImageExpander
from ftpipe.data.rows.counts import Tokens
from ftpipe.data.sequences import Spans
from ftpipe.data.tokenizer import Vocabulary

# The ends of a token's offsets in the text.
_START, _END = itemgetter(0), itemgetter(1)


class TurnTokens(NamedTuple):
    ids: list[int]
    # Each turn, with its first token and the one after its last.
    turns: list[tuple[Turn, int, int]]
    spans: Spans

    def labelled(self, max_length: int) -> tuple[Tokens, Spans]:
        # An image is whole, or the sequence ends before it.
        end = min([max_length, *(each.start for each in self.spans if each.stop > max_length)])
        ids = np.array(self.ids[:end], np.int32)
        labelled = np.zeros(len(ids), np.bool_)
        for _, first, stop in self.turns:
            labelled[first:stop] = True
        return (ids, labelled), tuple(each for each in self.spans if each.stop <= end)


def sequences_of(vocabulary: Vocabulary, images: ImageExpander, max_length: int, turns: list[Turn]) -> list[TurnTokens]:
    sequences = []
    for group in merged(turns):
        text, placed = images.expand(group[-1].text, group[-1].images)
        encoded = vocabulary.encode(text, max_length)
        ids, offsets, spans = encoded.ids, encoded.offsets, []
        for turn in group:
            start = len(images.expand(turn.text[: turn.start], turn.images).text)
            first = bisect_right(offsets, start, key=_END)
            # A token that straddles the start holds some of the answer, unless it is a header eating spaces.
            if first < bisect_left(offsets, start, key=_START) and ids[first] in vocabulary.added:
                first += 1
            spans.append((turn, first, bisect_left(offsets, start + turn.end - turn.start, key=_START)))
        sequences.append(TurnTokens(ids, spans, images.located(placed, encoded)))
    return sequences


def label_prompts(row: list[Tokens], media: list[Spans]) -> None:
    """Label all that comes before each sequence's last answer, except images and what an earlier sequence has."""
    previous = np.empty(0, np.int32)
    for (ids, labelled), images in zip(row, media, strict=True):
        common = min(len(ids), len(previous))
        start = next(iter(np.flatnonzero(ids[:common] != previous[:common])), common)
        labelled[start : np.flatnonzero(labelled)[-1]] = True
        for each in images:
            labelled[each.start : each.stop] = False
        previous = ids
