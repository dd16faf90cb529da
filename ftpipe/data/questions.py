"""Rows as questions: the prompt as training has it, and the data's answer to score the model's against."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.data.chat.replies import Reply, ReplyFormat
from ftpipe.data.chat.template import ASKED
from ftpipe.data.images.media import Media, as_prompt, split_prompt
from ftpipe.data.messages import Conversation, Message, MessageDict
from ftpipe.data.rows.counts import Flag
from ftpipe.data.rows.records import Record, RowError, RowFilter, parse_record, printable_columns
from ftpipe.data.rows.row_types import PROMPT, Rated
from ftpipe.data.sequences import TokenSequence
from ftpipe.data.sources.source import Feed, RawRow
from ftpipe.data.tokens.decoder import Decoder
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.pipeline.errors import InputError

MOST_LABELS, LONGEST_LABEL = 1000, 200
_ROWS_AT_ONCE = 1024
_OPENING_TOKENS = 32


@dataclass(frozen=True)
class Question:
    prompt_ids: list[int]
    # As the row has it: a text, or the messages before the answer.
    prompt: str | list[MessageDict]
    reference: Reply
    # 0 where the row has no answer to compare with.
    reference_tokens: int
    columns: Record
    media: tuple[Media, ...] = ()

    @property
    def with_images(self) -> list[int]:
        """Return the prompt as a model is given it."""
        return as_prompt(self.prompt_ids, self.media)

    @property
    def asked(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @classmethod
    def of(cls, prompt: TokenSequence, decoder: Decoder, markup: ReplyFormat) -> "Question":
        """Return the question of a tokenized row that is a prompt."""
        given, tokens = prompt.details["prompt"], prompt.details["reference"]
        reference = decoder.reply(tokens, markup) if tokens else Reply("")
        return cls(prompt.ids.tolist(), given, reference, len(tokens), prompt.details["columns"], prompt.media)

    @classmethod
    def from_json(cls, saved: dict[str, Any], copies: Path) -> "Question":
        media = tuple(Media(start, stop, digest, copies / digest) for start, stop, digest, _ in saved.get("media", ()))
        return cls(**{**saved, "reference": Reply(**saved["reference"]), "media": media})


def last_answer_in(sequence: TokenSequence) -> tuple[list[int], list[int]]:
    """Return all that precedes a sequence's last answer, and that answer. Raw text's prompt is its opening."""
    ids, loss_mask = sequence.ids, sequence.loss_mask
    end = int(np.flatnonzero(loss_mask)[-1]) + 1
    before = np.flatnonzero(~loss_mask[:end])
    start = int(before[-1]) + 1 if len(before) else max(min(len(ids) // 2, _OPENING_TOKENS), 1)
    return as_prompt(ids[:start].tolist(), sequence.media), ids[start:end].tolist()


def rows_of(feed: Feed, most: int | None = None) -> Iterator[RawRow]:
    start = 0
    while rows := feed.read(start, min(start + _ROWS_AT_ONCE, most or start + _ROWS_AT_ONCE)):
        yield from rows
        if (start := start + len(rows)) == most:
            return


@dataclass(frozen=True)
class QuestionReader:
    encoder: Encoder
    decoder: Decoder
    format: ReplyFormat
    # Ask for a conversation's last tool call, and not for the answer that follows its result.
    prefers_calls: bool = False

    def questions(self, row: RawRow) -> list[Question | None]:
        """Return one for each row that tokenizing makes of this one. None stands for an answer that does not fit."""
        if not (encoded := (outcome := self.encoder.encode(row)).rows):
            return []
        if row.shape.kind == PROMPT:
            prompt = TokenSequence(*encoded[0][0], media=outcome.media[0], details=outcome.details or {})
            return [Question.of(prompt, self.decoder, self.format)]
        record = parse_record(row.payload)
        content = row.shape.read(record)
        if isinstance(content, Rated) and not content.is_good:
            # A bad answer is nothing to compare with.
            question = self._answer_in(content.conversation, row, record)
            return [question and replace(question, reference=Reply(""), reference_tokens=0)]
        conversation = getattr(content, "chosen", None) or getattr(content, "conversation", content)
        if not isinstance(conversation, Conversation):
            return [self._question(TokenSequence(*each[0]), None, record) for each in encoded]
        return [self._answer_in(conversation, row, record)]

    def _answer_in(self, conversation: Conversation, row: RawRow, record: Record) -> Question | None:
        messages = conversation.messages
        wanted = [at for at in reversed(range(len(messages))) if conversation.trained[at]]
        for at in sorted(wanted, key=lambda at: self.prefers_calls and not messages[at].tool_calls):
            if tokens := _answered(self.encoder, conversation, at):
                return self._question(tokens, row.shape.as_given(record, messages[:at]), record)
        return None

    def _question(self, tokens: TokenSequence, prompt: str | list[MessageDict] | None, record: Record) -> Question:
        asked, answer = last_answer_in(tokens)
        ids, media = split_prompt(asked)
        reference, columns = self.decoder.reply(answer, self.format), printable_columns(record)
        given = self.decoder.text(ids) if prompt is None else prompt
        return Question(ids, given, reference, len(answer), columns, media)


def _answered(encoder: Encoder, conversation: Conversation, at: int) -> TokenSequence | None:
    """Return the sequence that trains this one turn, if all of it fits."""
    alone = replace(conversation, messages=conversation.messages[: at + 1], trained=[False] * at + [True])
    # Those of earlier answers have passed already, and a later turn's faults are no concern of this one.
    with suppress(RowError):
        if (encoded := encoder.conversation(alone)).rows and Flag.TRUNCATED not in encoded.flags:
            return TokenSequence(*encoded.rows[0][-1], media=encoded.media[-1])
    return None


def with_answer(encoder: Encoder, history: Conversation, answer: str) -> tuple[list[int], list[int]] | None:
    """Return the prompt's and the answer's tokens, cut where training cuts them."""
    answered = replace(history, messages=[*history.messages, Message.of("assistant", answer)])
    tokens = _answered(encoder, answered, len(history.messages))
    return last_answer_in(tokens) if tokens else None


def label_tokens(encoder: Encoder, labels: Sequence[str]) -> list[list[int]]:
    """Return each label as a whole turn, through its stop token."""
    encoder = encoder.without_limit()
    found = {label: with_answer(encoder, Conversation([ASKED], [False]), label) for label in labels}
    if lost := [label for label, tokens in found.items() if not tokens]:
        raise InputError(f"The chat template cannot show the label {lost[0]!r} as an answer. Remove or rename it.")
    return [tokens[1] for tokens in found.values() if tokens]


def count_labels(rows: Iterator[RawRow], keep: RowFilter) -> dict[str, int] | None:
    """Count the rows of each distinct last answer, or return None as soon as these are clearly no labels."""
    counts: dict[str, int] = {}
    for row in rows:
        with suppress(RowError):
            if not keep.keeps(record := parse_record(row.payload)):
                continue
            answers = [each for each in getattr(row.shape.read(record), "messages", []) if each.role == "assistant"]
            if answers and (label := answers[-1].without_reasoning().text.strip()):
                counts[label] = counts.get(label, 0) + 1
                if len(counts) > MOST_LABELS or len(label) > LONGEST_LABEL:
                    return None
    return counts or None
