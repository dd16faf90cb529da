"""Turning a conversation's tokens into training sequences with a loss mask, within a length limit."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ftpipe.data.sequences import Row, Spans, TokenSequence, spans_within


class TokenizedTurns(NamedTuple):
    """A tokenized conversation, with the token positions of its images and of the assistant turns to train on."""

    ids: list[int]
    spans: Spans
    # Each turn's token positions.
    turns: dict[Any, slice]

    def labelled(self, max_length: int) -> TokenSequence:
        # An image is whole, or the sequence ends before it.
        end = min([max_length, *(span.start for span in self.spans if span.stop > max_length)])
        ids = np.array(self.ids[:end], np.int32)
        loss_mask = np.zeros(len(ids), np.bool_)
        for positions in self.turns.values():
            loss_mask[positions] = True
        return TokenSequence(ids, loss_mask, spans=spans_within(self.spans, 0, end))

    def shortened(self, max_length: int) -> TokenSequence:
        """Keep whole exchanges while they fit, and then the starts of the next prompt and of its answer."""
        whole = self.labelled(len(self.ids))
        exchanges = pairwise([slice(0), *self.turns.values()])
        start, answer = next(((last.stop, own) for last, own in exchanges if own.stop > max_length), (0, None))
        if answer is None:
            return self.labelled(max_length)
        prompt_end = start + _prompt_share(answer.start - start, answer.stop - answer.start, max_length - start)
        if any(span.stop > prompt_end for span in self.spans if span.start < answer.start):
            return self.labelled(start)
        kept = np.r_[:prompt_end, answer][:max_length]
        return TokenSequence(whole.ids[kept], whole.loss_mask[kept], spans=spans_within(self.spans, 0, prompt_end))


def shortened_pair(sides: Row, max_length: int) -> Row:
    """Shorten a pair so that both answers keep the same prompt. Return no sequence if that would cut an image."""
    prompt = sides[0].prompt_length
    end = min(prompt, _prompt_share(prompt, max(map(len, sides)) - prompt, max_length))
    if any(span.stop > end for span in sides[0].spans):
        return []
    kept = [np.r_[:end, prompt : len(side)][:max_length] for side in sides]
    return [replace(side, ids=side.ids[at], loss_mask=side.loss_mask[at]) for side, at in zip(sides, kept, strict=True)]


def _prompt_share(prompt: int, answer: int, room: int) -> int:
    """Return how many tokens a prompt keeps. A side under half of the room stays whole, or else both shrink alike."""
    if 2 * answer < room:
        return room - answer
    return prompt if 2 * prompt < room else room - int(room * (answer / (prompt + answer)))


def label_prompts(row: Row) -> None:
    """Extend the loss mask to the prompts' text tokens, for data.train_on=all."""
    previous = np.empty(0, np.int32)
    for sequence in row:
        ids, loss_mask = sequence.ids, sequence.loss_mask
        # Skip the prefix shared with the row's previous sequence, so that it is trained on only once.
        common = min(len(ids), len(previous))
        start = next(iter(np.flatnonzero(ids[:common] != previous[:common])), common)
        loss_mask[start : np.flatnonzero(loss_mask)[-1]] = True
        for span in sequence.spans:
            loss_mask[span.start : span.stop] = False
        previous = ids
