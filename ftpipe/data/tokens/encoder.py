"""From a source row to labelled token sequences that fit the length limit."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ftpipe.data.chat.template_checks import check_answer, check_context
from ftpipe.data.chat.turns import ChatFormat, Turn, merged
from ftpipe.data.rows.counts import EncodedRow, Flag, Tokens
from ftpipe.data.rows.messages import without_reasoning
from ftpipe.data.rows.records import Conversation, Document, Message, Pair, RowError, parse_record
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.table import RawRow
from ftpipe.data.tokenizer import Vocabulary, any_of
from ftpipe.pipeline.errors import InputError

# The ends of a token's offsets in the text.
_START, _END = itemgetter(0), itemgetter(1)


class _Sequence(NamedTuple):
    ids: list[int]
    # Each turn, with its first token and the one after its last.
    spans: list[tuple[Turn, int, int]]


class Encoder:
    def __init__(self, tokenizer: Any, settings: DataSettings, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.vocabulary = Vocabulary(tokenizer)
        self._settings = settings
        self._special = any_of(self.vocabulary.special)

    @cached_property
    def chat(self) -> ChatFormat:
        chat = ChatFormat(self.tokenizer, self.vocabulary, self._settings.template_date)
        if self._settings.system and not chat.dialect.has_system:
            raise InputError(
                "data.system is set, but the chat template has no place for a system prompt. Add data.system=null, "
                "or choose another template with model.chat_template."
            )
        return chat

    def encode(self, row: RawRow) -> EncodedRow:
        try:
            content = row.shape.read(parse_record(row.payload))
            if isinstance(content, Pair):
                return self.pair(content)
            return self.document(content) if isinstance(content, Document) else self.conversation(content)
        except RowError as error:
            return EncodedRow(flags=Flag.BROKEN, problem=str(error))

    def document(self, document: Document) -> EncodedRow:
        leading, eos, overflow = self.vocabulary.leading, self.vocabulary.eos, self._settings.overflow
        if eos is None:
            raise InputError("The tokenizer has no eos_token to end a document with. Set one in tokenizer_config.json.")
        if not document.text.strip():
            return EncodedRow(flags=Flag.EMPTY)
        flags = Flag.CONTROL_TOKENS if self._special.search(document.text) else Flag(0)
        ids = self.vocabulary.encode(document.text, None if overflow == "turns" else self.max_length).ids
        if ids[: len(leading)] == leading:
            ids = ids[len(leading) :]
        if document.ends and ids[-1:] != [eos]:
            ids.append(eos)
        if len(leading) + len(ids) < 2:
            return EncodedRow(flags=Flag.EMPTY)
        room = self.max_length - len(leading)
        cuts = [*range(0, len(ids), room), len(ids)]
        if len(ids) > room:
            if overflow == "drop":
                return EncodedRow(flags=Flag.TOO_LONG)
            flags |= Flag.SPLIT if overflow == "turns" else Flag.TRUNCATED
            if overflow == "truncate":
                cuts = cuts[:2]
            elif cuts[-1] - cuts[-2] == 1:
                # A token alone has nothing to be predicted from.
                cuts[-2] -= 1
        chunks = [np.array(leading + ids[start:stop], np.int32) for start, stop in pairwise(cuts)]
        return EncodedRow([[(chunk, np.ones(len(chunk), np.bool_))] for chunk in chunks], flags)

    def conversation(self, conversation: Conversation) -> EncodedRow:
        conversation, flags = self._as_trained(conversation)
        messages, tools = conversation.messages, conversation.tools
        wanted = [index for index, trained in enumerate(conversation.trained) if trained]
        if not wanted:
            return EncodedRow(flags=Flag.NO_ANSWER)
        turns = list(self._reachable_turns(self.chat.dialect.spell(messages), wanted, tools))
        for index, turn in zip(wanted, turns, strict=False):
            flags |= check_answer(messages[index], turn)
        if turns:
            check_context(self.chat, messages[: wanted[len(turns) - 1]], tools, turns[-1])
        sequences = self._sequences(turns)
        fitting = {turn for sequence in sequences for turn, _, stop in sequence.spans if stop <= self.max_length}
        if len(fitting) < len(wanted):
            flags |= Flag.TRUNCATED
            if self._settings.overflow == "drop":
                sequences = []
            elif self._settings.overflow == "turns":
                sequences = self._sequences([turn for turn in turns if turn in fitting])
        row = [tokens for tokens in map(self._labelled, sequences) if tokens[1].any()]
        return EncodedRow([row], flags) if row else EncodedRow(flags=Flag.TOO_LONG)

    def pair(self, pair: Pair) -> EncodedRow:
        """Encode a pair as one row of two sequences. It is dropped if either side has nothing to learn from."""
        if pair.chosen.messages == pair.rejected.messages:
            return EncodedRow(flags=Flag.SAME_ANSWERS)
        first, second = sides = [self.conversation(side) for side in (pair.chosen, pair.rejected)]
        if dropped := next((side for side in sides if not side.rows), None):
            return dropped
        row = [*first.rows[0], *second.rows[0]]
        if len(row) > 2:
            raise RowError("an answer has several turns, and the chat template cannot show them in one sequence")
        flags = first.flags | second.flags
        if np.array_equal(row[0][0], row[1][0]):
            return EncodedRow(flags=Flag.TOO_LONG if Flag.TRUNCATED in flags else Flag.SAME_ANSWERS)
        return EncodedRow([row], flags)

    def _as_trained(self, conversation: Conversation) -> tuple[Conversation, Flag]:
        """Return the conversation under the data settings, with only those turns marked that can be learnt from."""
        messages, flags = conversation.messages, Flag(0)
        if self._settings.reasoning == "strip":
            messages = [without_reasoning(message) for message in messages]
        trained = [wanted and _says_something(m) for m, wanted in zip(messages, conversation.trained, strict=True)]
        if not any(trained):
            return Conversation(messages, trained), flags
        if any(self._control.search(text) for message in messages for text in _texts(message)):
            flags |= Flag.CONTROL_TOKENS
        if self._settings.system and not any(message["role"] == "system" for message in messages):
            messages, trained = [{"role": "system", "content": self._settings.system}, *messages], [False, *trained]
        conversation = Conversation(messages, trained, conversation.tools)
        if self.chat.dialect.rewrites(conversation):
            conversation, flags = self.chat.dialect.with_tools_as_text(conversation), flags | Flag.TOOLS_AS_TEXT
        if conversation.trained[0]:
            conversation.trained[0], flags = False, flags | Flag.UNPROMPTED
        return conversation, flags

    @cached_property
    def _control(self) -> re.Pattern[str]:
        # Not every model marks its role tokens as special. <think> is at home in an answer.
        emitted = [self.vocabulary.added[number] for number in self.vocabulary.added_in(self.chat.plain_sample())]
        return any_of(text for text in {*self.vocabulary.special, *emitted} if text not in ("<think>", "</think>"))

    def _reachable_turns(self, messages: list[Message], wanted: list[int], tools: Any) -> Iterator[Turn]:
        """Yield turns until the history alone is too long, since each renders all that came before it."""
        check_from = 4 * self.max_length
        for index in wanted:
            turn = self.chat.turn(messages, index, tools)
            if turn.start > check_from:
                if len(self.vocabulary.encode(turn.text[: turn.start], self.max_length).ids) > self.max_length:
                    return
                check_from = turn.start * 3 // 2
            yield turn

    def _sequences(self, turns: list[Turn]) -> list[_Sequence]:
        sequences = []
        for group in merged(turns):
            encoded = self.vocabulary.encode(group[-1].text, self.max_length)
            ids, offsets, spans = encoded.ids, encoded.offsets, []
            for turn in group:
                first = bisect_right(offsets, turn.start, key=_END)
                # A token that straddles the start holds some of the answer, unless it is a header eating spaces.
                if first < bisect_left(offsets, turn.start, key=_START) and ids[first] in self.vocabulary.added:
                    first += 1
                spans.append((turn, first, bisect_left(offsets, turn.end, key=_START)))
            sequences.append(_Sequence(ids, spans))
        return sequences

    def _labelled(self, sequence: _Sequence) -> Tokens:
        ids = np.array(sequence.ids[: self.max_length], np.int32)
        labelled = np.zeros(len(ids), np.bool_)
        for _, first, stop in sequence.spans:
            labelled[first:stop] = True
        return ids, labelled


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def _texts(message: Message) -> Iterator[str]:
    yield message["content"]
    if "reasoning_content" in message:
        yield message["reasoning_content"]
    for call in message.get("tool_calls", ()):
        yield str(call["function"]["arguments"])
