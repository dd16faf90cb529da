"""Tokenizing a conversation's rendered turns, so that each answer follows the tokens that generation begins from."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from operator import itemgetter

from ftpipe.data.chat.assistant_turns import Turn, group_turns
from ftpipe.data.images import ImageExpander
from ftpipe.data.tokenizer import TOKEN_BREAK, Vocabulary
from ftpipe.data.tokens.loss_masks import TokenizedTurns

_START, _END = itemgetter(0), itemgetter(1)


@dataclass(frozen=True)
class TurnTokenizer:
    vocabulary: Vocabulary
    images: ImageExpander
    # How many of a sequence's first tokens are needed, or None for all.
    enough: int | None
    # See `ChatFormat.merges_with_prompt`.
    merges_with_prompt: bool

    def sequences(self, turns: list[Turn]) -> list[TokenizedTurns]:
        """Tokenize the turns, and map each one's character range to token positions."""
        sequences = []
        for group in group_turns(turns):
            whole = self._sequence(group)
            if self.merges_with_prompt and not all(self._keeps_prompt(whole, turn) for turn in group):
                # In a later prompt the turn is tokenized whole, so each needs a sequence of its own.
                sequences += [self._sequence([turn], TOKEN_BREAK) for turn in group]
            else:
                sequences.append(whole)
        return sequences

    def _sequence(self, group: list[Turn], before_answer: str = "") -> TokenizedTurns:
        last = group[-1]
        text = last.text[: last.start] + before_answer + last.text[last.start :]
        text, in_text = self.images.expand(text, last.images)
        encoded = self.vocabulary.encode(text, self.enough)
        ids, offsets, positions = encoded.ids, encoded.offsets, {}
        for turn in group:
            start = len(self._prompt(turn))
            first = bisect_right(offsets, start, key=_END)
            # A token that straddles the start holds some of the answer, unless it is a header eating spaces.
            if first < bisect_left(offsets, start, key=_START) and ids[first] in self.vocabulary.added:
                first += 1
            end = start + len(before_answer) + turn.end - turn.start
            positions[turn] = slice(first, bisect_left(offsets, end, key=_START))
        return TokenizedTurns(ids, self.images.token_spans(in_text, encoded), positions)

    def _keeps_prompt(self, sequence: TokenizedTurns, turn: Turn) -> bool:
        prompt = self.vocabulary.encode(self._prompt(turn), self.enough).ids
        return sequence.ids[: len(prompt)][: self.enough] == prompt[: self.enough]

    def _prompt(self, turn: Turn) -> str:
        return self.images.expand(turn.text[: turn.start], turn.images)[0]
