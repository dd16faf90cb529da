"""From a source row to labelled token sequences that fit the length limit."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ftpipe.data.chat.template import ANSWERED
from ftpipe.data.chat.turns import ChatFormat, Turn, check_answer, check_context, group_turns
from ftpipe.data.images import READS_TEXT_ONLY, ImageExpander, ImageSetup
from ftpipe.data.messages import Conversation, Message, MessageDict, images_in
from ftpipe.data.rows.drop_counts import EncodedRow, Flag, Tokens
from ftpipe.data.rows.records import MAX_ROW_BYTES, Record, RowError, RowFilter, parse_record, printable_columns
from ftpipe.data.rows.row_types import Document, Pair, Pretokenized, PromptOnly, Rated
from ftpipe.data.rows.unused_fields import is_new_leftover
from ftpipe.data.sequences import Prompt, Spans, TokenSequence
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.source import RawRow
from ftpipe.data.tokenizer import Vocabulary, any_of
from ftpipe.pipeline.errors import InputError


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        max_length: int,
        own_tokens: Sequence[str] = (),
        images: ImageSetup | None = None,
    ) -> None:
        """`own_tokens` are the special tokens that the user added, and so means to have in the text."""
        self.tokenizer, self.max_length = tokenizer, max_length
        self.vocabulary = Vocabulary(tokenizer)
        self._settings, self._filter = settings, RowFilter(settings.filter)
        self.own_tokens, self.images = own_tokens, ImageExpander(images or ImageSetup())
        self._special = any_of({*self.vocabulary.special} - {*own_tokens})
        # A template can lay turns out differently under each set of variables, so each is probed.
        self._chat_under = lru_cache(64)(self._probed_chat)

    def for_evaluation(self) -> "Encoder":
        """Return the encoder for held-out rows. Their prompts are never labelled, so that answers can be found."""
        if self._settings.train_on != "all":
            return self
        settings = replace(self._settings, train_on="answers")
        return Encoder(self.tokenizer, settings, self.max_length, self.own_tokens, self.images.setup)

    def without_limit(self) -> "Encoder":
        other = copy(self)
        other.max_length = MAX_ROW_BYTES
        return other

    def prompt(self, history: Conversation) -> Prompt:
        """Render a conversation with the generation prompt, under the same settings as a training row."""
        return Prompt.of(*self._prompt(history)[:2])

    def text_prompt(self, text: str) -> Prompt:
        """Encode raw text as the start of a training document: after any BOS, and without EOS."""
        return Prompt.of(self.vocabulary.leading + self._text_ids(text, None))

    def prompt_and_answer(self, conversation: Conversation, at: int) -> tuple[Prompt, list[int]] | None:
        """Return the tokens before the assistant turn `at` and that turn's, as training cuts them, if all fit."""
        alone = replace(conversation, messages=conversation.messages[: at + 1], trained=[False] * at + [True])
        # A caller that cares about a broken row has encoded all of it before.
        with suppress(RowError):
            if (encoded := self.conversation(alone)).rows and Flag.TRUNCATED not in encoded.flags:
                return TokenSequence(*encoded.rows[0][-1], spans=encoded.spans[-1]).split_last_answer()
        return None

    @cached_property
    def chat(self) -> ChatFormat:
        chat = ChatFormat(self.tokenizer, self.vocabulary, self._settings.template_date, self._settings.template_args)
        if self._settings.system and not chat.dialect.has_system:
            raise InputError(
                "data.system is set, but the chat template has no place for a system prompt. Add data.system=null, "
                "or choose another template with model.chat_template."
            )
        return chat

    def encode(self, row: RawRow) -> EncodedRow:
        self.images.begin_row(row.folder)
        encoded = self._encoded(row)
        encoded.outside = self.images.outside
        return encoded

    def _encoded(self, row: RawRow) -> EncodedRow:
        try:
            if not self._filter.keeps(record := parse_record(row.payload)):
                return EncodedRow(flags=Flag.FILTERED)
            content, leftovers = row.shape.read_with_leftovers(record)
            if isinstance(content, Pair):
                encoded = self.pair(content)
            elif isinstance(content, Rated):
                encoded = replace(self.conversation(content.conversation), details={"is_good": content.is_good})
            elif isinstance(content, PromptOnly):
                # The other columns are for the rewards, so none is left over.
                return self.unanswered(content, row.shape.as_given(record, content.history.messages), record)
            elif isinstance(content, Pretokenized):
                encoded = self.pretokenized(content)
            else:
                encoded = self.document(content) if isinstance(content, Document) else self.conversation(content)
        except RowError as error:
            return EncodedRow(flags=Flag.BROKEN, problem=str(error))
        if row.shape.detected and any(is_new_leftover(row.shape.leftovers, *each) for each in leftovers):
            encoded.flags |= Flag.NEW_LEFTOVER
        return encoded

    def pretokenized(self, row: Pretokenized) -> EncodedRow:
        size = len(self.tokenizer)
        if not all(0 <= token < size for token in row.ids):
            raise RowError(f"input_ids are not all among this tokenizer's {size:,}; were they made for another model?")
        if not any(row.loss_mask[1:]):
            return EncodedRow(flags=Flag.NO_ANSWER)
        ids, labelled = np.array(row.ids[: self.max_length], np.int32), np.array(row.loss_mask[: self.max_length])
        if len(ids) == len(row.ids):
            return EncodedRow([[(ids, labelled)]])
        is_kept = self._settings.overflow == "truncate" and labelled[1:].any()
        return EncodedRow([[(ids, labelled)]], Flag.TRUNCATED) if is_kept else EncodedRow(flags=Flag.TOO_LONG)

    def document(self, document: Document) -> EncodedRow:
        leading, eos, overflow = self.vocabulary.leading, self.vocabulary.eos, self._settings.overflow
        if eos is None:
            raise InputError("The tokenizer has no eos_token to end a document with. Set one in tokenizer_config.json.")
        if not document.text.strip():
            return EncodedRow(flags=Flag.EMPTY)
        flags = Flag.CONTROL_TOKENS if self._special.search(document.text) else Flag(0)
        ids = self._text_ids(document.text, None if overflow == "turns" else self.max_length)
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
        chat, flags = self._chat_for(conversation.variables)
        conversation, notes = self._as_trained(chat, conversation)
        flags |= notes
        messages, tools = conversation.messages, conversation.tools
        wanted = [index for index, trained in enumerate(conversation.trained) if trained]
        if not wanted:
            return EncodedRow(flags=Flag.NO_ANSWER)
        wanted = wanted[-1:] if self._settings.train_on == "last" else wanted
        turns = list(self._reachable_turns(chat, messages, wanted, tools))
        for index, turn in zip(wanted, turns, strict=False):
            flags |= check_answer(messages[index], turn)
        if turns:
            check_context(chat, messages[: wanted[len(turns) - 1]], tools, turns[-1])
        located = partial(sequences_of, self.vocabulary, self.images, self.max_length)
        sequences = located(turns)
        fitting = {turn for sequence in sequences for turn, _, stop in sequence.turns if stop <= self.max_length}
        if len(fitting) < len(wanted):
            flags |= Flag.TRUNCATED
            if self._settings.overflow == "drop":
                sequences = []
            elif self._settings.overflow == "turns":
                sequences = located([turn for turn in turns if turn in fitting])
        kept = [own for each in sequences if (own := each.labelled(self.max_length))[0][1].any()]
        row, media = [tokens for tokens, _ in kept], [own for _, own in kept]
        if self._settings.train_on == "all":
            label_prompts(row, media)
        return EncodedRow([row], flags, spans=media) if row else EncodedRow(flags=Flag.TOO_LONG)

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
        return EncodedRow([row], flags, spans=[*first.spans, *second.spans])

    def unanswered(self, row: PromptOnly, given: str | list[MessageDict], record: Record) -> EncodedRow:
        """Encode a prompt, without labels. One that is too long is dropped, since a cut one asks something else."""
        ids, media, flags = self._prompt(row.history)
        if len(ids) > self.max_length:
            return EncodedRow(flags=Flag.TOO_LONG)
        reference: list[int] = []
        if row.reference:
            # Through the template, so that it is read back just as the model's answers are.
            for tokens, labelled in chain(
                *self.without_limit().conversation(_with_answer(row.history, row.reference)).rows
            ):
                reference = tokens[labelled].tolist()
        details = {"prompt": given, "reference": reference, "columns": printable_columns(record)}
        asked = np.array(ids, np.int32), np.zeros(len(ids), np.bool_)
        return EncodedRow([[asked]], flags, details=details, spans=[media])

    def _text_ids(self, text: str, enough: int | None) -> list[int]:
        """Encode raw text, leaving out a BOS that the text itself spells."""
        ids: list[int] = self.vocabulary.encode(text, enough).ids
        leading = self.vocabulary.leading
        return ids[len(leading) :] if ids[: len(leading)] == leading else ids

    def _prompt(self, history: Conversation) -> tuple[list[int], Spans, Flag]:
        chat, flags = self._chat_for(history.variables)
        whole, notes = self._as_trained(chat, _with_answer(history, ANSWERED))
        text, images = self.images.expand(*chat.prompt(whole.messages[:-1], whole.tools))
        encoded = self.vocabulary.encode(text, self.max_length)
        return list(encoded.ids), self.images.located(images, encoded), flags | notes

    def _chat_for(self, variables: dict[str, Any]) -> tuple[ChatFormat, Flag]:
        """Return the chat format under a row's own variables."""
        if not variables:
            return self.chat, Flag(0)
        used = {name: value for name, value in variables.items() if self.chat.renderer.reads(name)}
        flags = Flag(0) if len(used) == len(variables) else Flag.LOST_VARIABLES
        documents = used.pop("documents", None)
        chat = self._chat_under(json.dumps(used, sort_keys=True, default=str)) if used else self.chat
        return chat.with_documents(documents) if documents else chat, flags

    def _probed_chat(self, own: str) -> ChatFormat:
        variables = {**(self._settings.template_args or {}), **json.loads(own)}
        try:
            return ChatFormat(self.tokenizer, self.vocabulary, self._settings.template_date, variables)
        except InputError as error:
            raise RowError(f"its chat_template_kwargs cannot be used. {error}".rstrip(".")) from None

    def _as_trained(self, chat: ChatFormat, conversation: Conversation) -> tuple[Conversation, Flag]:
        """Return the conversation under the data settings, with only those turns marked that can be learnt from."""
        messages, flags = conversation.messages, Flag(0)
        if not self.images.setup.processor and images_in(messages):
            raise RowError(READS_TEXT_ONLY)
        if self._settings.reasoning == "strip":
            messages = [message.without_reasoning() for message in messages]
        is_left_out = (
            m.role == "assistant" and not flag for m, flag in zip(messages, conversation.trained, strict=True)
        )
        if self._settings.train_on == "all" and any(is_left_out):
            raise RowError("an answer in it is not to be trained, but data.train_on=all trains every token")
        trained = [wanted and not m.is_blank for m, wanted in zip(messages, conversation.trained, strict=True)]
        if not any(trained):
            return Conversation(messages, trained), flags
        if any(self._control.search(text) for message in messages for text in _texts(message)):
            flags |= Flag.CONTROL_TOKENS
        if self._settings.system and not any(message.role == "system" for message in messages):
            messages, trained = [Message.of("system", self._settings.system), *messages], [False, *trained]
        conversation = Conversation(messages, trained, conversation.tools)
        if chat.dialect.rewrites(conversation):
            conversation, flags = chat.dialect.with_tools_as_text(conversation), flags | Flag.TOOLS_AS_TEXT
        if conversation.trained[0]:
            conversation.trained[0], flags = False, flags | Flag.UNPROMPTED
        return conversation, flags

    @cached_property
    def _control(self) -> re.Pattern[str]:
        # Not every model marks its role tokens as special. <think> is at home in an answer.
        emitted = [self.vocabulary.added[number] for number in self.vocabulary.added_in(self.chat.plain_sample())]
        return any_of(
            {*self.vocabulary.special, *emitted} - {"<think>", "</think>"} - ({*self.own_tokens} - {*emitted})
        )

    def _reachable_turns(
        self, chat: ChatFormat, messages: list[Message], wanted: list[int], tools: Any
    ) -> Iterator[Turn]:
        """Yield turns until the history alone is too long, since each renders all that came before it."""
        check_from = 4 * self.max_length
        for turn in chat.turns(messages, wanted, tools):
            if turn.start > check_from:
                if len(self.vocabulary.encode(turn.text[: turn.start], self.max_length).ids) > self.max_length:
                    return
                check_from = turn.start * 3 // 2
            yield turn


def _with_answer(history: Conversation, answer: Message) -> Conversation:
    return replace(history, messages=[*history.messages, answer], trained=[False] * len(history.messages) + [True])


def _texts(message: Message) -> list[str]:
    return [message.text, message.reasoning, *(str(call.arguments) for call in message.tool_calls)]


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
    for group in group_turns(turns):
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
